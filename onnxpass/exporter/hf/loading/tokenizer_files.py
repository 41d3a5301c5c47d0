"""Which files make up a tokenizer or processor, according to transformers.

They are copied and not loaded, since loading can need more packages, or run the model's own code.
"""

import ast
import contextlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import dynamic_module_utils, utils
from transformers import tokenization_utils_base as base
from transformers.models.auto import tokenization_auto

from onnxpass.exporter.hf import transformers_private

_SETTINGS = (
    base.TOKENIZER_CONFIG_FILE,
    utils.PROCESSOR_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
)
_OF_ANY_CLASS = {
    *_SETTINGS,
    *(
        base.FULL_TOKENIZER_FILE,
        base.SPECIAL_TOKENS_MAP_FILE,
        base.ADDED_TOKENS_FILE,
        utils.AUDIO_TOKENIZER_NAME,
    ),
    *(
        utils.CHAT_TEMPLATE_FILE,
        utils.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
        f"{utils.CHAT_TEMPLATE_DIR}/*.jinja",
    ),
    # Any class converts these if there is no tokenizer.json. transformers has no constants for them.
    *("tokenizer.model*", "tekken.json", "tiktoken.model"),
}


def tokenizer_files(folder: Path, config: Any) -> dict[str, Path]:
    """Return the tokenizer's or processor's files that exist, by their relative paths."""
    files = (file for name in sorted(tokenizer_file_names(folder, config)) for file in folder.glob(name))
    return {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}


def tokenizer_file_names(folder: Path, config: Any) -> set[str]:
    """Return the names and globs that transformers would look for, given the folder's settings so far."""
    settings = [read_settings(folder / name) for name in _SETTINGS]
    names = {*_OF_ANY_CLASS, *settings[0].get("fast_tokenizer_files", ())}
    classes = {settings[0].get("tokenizer_class"), getattr(config, "tokenizer_class", None)}
    classes.add(tokenization_auto.TOKENIZER_MAPPING_NAMES.get(config.model_type))
    for class_name in filter(None, classes):
        names.update(_vocabulary_of(class_name.removesuffix("Fast")))
    for module in filter(_is_plain_name, _own_modules([*settings, vars(config)])):
        names.add(module)
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            names.update(
                f"{other}.py" for other in dynamic_module_utils.get_relative_imports(folder / module)
            )
            names.update(_vocabulary_in_source(folder / module))
    return {name for name in names if name in _OF_ANY_CLASS or _is_plain_name(name)}


def _is_plain_name(name: object) -> bool:
    """Whether a name from a model's settings stays in its folder, and cannot be read as a pattern."""
    return (
        isinstance(name, str)
        and PurePosixPath(name).name == name
        and name.strip(".") != ""
        and not {*name} & {*"\\*?[:"}
    )


def read_settings(file: Path) -> dict[str, Any]:
    """Read a JSON object. A file that is missing or malformed counts as empty."""
    with contextlib.suppress(OSError):
        return parse_settings(file.read_bytes())
    return {}


def parse_settings(content: bytes) -> dict[str, Any]:
    """Parse a JSON object. Anything else counts as empty."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}


def _own_modules(settings: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the Python files that the settings name as the model's own code."""
    for mapping in (own.get("auto_map") or [] for own in settings):
        for entry in mapping.values() if isinstance(mapping, dict) else mapping:
            for reference in filter(None, entry if isinstance(entry, list) else [entry]):
                yield f"{reference.rpartition('.')[0]}.py"


def _vocabulary_of(class_name: str) -> list[str]:
    """Return the names of the vocabulary files that a tokenizer class reads."""
    try:
        tokenizer = tokenization_auto.tokenizer_class_from_name(class_name)
        return list(getattr(tokenizer, "vocab_files_names", {}).values())
    except ImportError:  # It needs a package such as sentencepiece.
        module = importlib.util.find_spec(transformers_private.module_of_class(class_name))
        return _vocabulary_in_source(Path(module.origin)) if module and module.origin else []


def _vocabulary_in_source(file: Path) -> list[str]:
    """Parse `vocab_files_names` from a source file, for a class that cannot or must not be imported."""
    return [
        name.value
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).lower() == "vocab_files_names"
        for name in getattr(node.value, "values", ())
        if isinstance(name, ast.Constant) and isinstance(name.value, str)
    ]
