"""Describing a transformers model to a target, as plain data."""

import contextlib
import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from onnxpass.errors import InputError, one_line
from onnxpass.exporter.hf.capture import rope
from onnxpass.exporter.hf.capture.input_specs import InputFactory, parameters
from onnxpass.exporter.hf.folder.side_files import holds_checkpoint, write
from onnxpass.exporter.hf.folder.tokenizer import describe_tokenizer
from onnxpass.exporter.hf.loading.source import ModelSource
from onnxpass.exporter.hf.loading.tokenizer_files import parse_settings, read_settings, tokenizer_files
from onnxpass.framework.export_folder import Pretrained, Tokenizer
from onnxpass.storage.options import SaveOptions

_LENGTH_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "max_target_positions",
    "seq_length",
    "n_ctx",
)
# The share of the logits' spread by which rounding may move them.
_ROUNDING = 1e-4


def describe(
    source: ModelSource, output: Path, side_files: Mapping[Path, bytes], layout: Mapping[str, Any]
) -> Pretrained:
    """Return what a target may know of the model. `side_files` are those that any export writes."""
    model = source.model
    options = SaveOptions.of(layout)
    text_config = model.config.get_text_config()
    generation = getattr(model, "generation_config", None)
    files = {path.relative_to(output).as_posix(): content for path, content in side_files.items()}
    return Pretrained(
        task=source.task.name,
        generates=bool(source.task.generates and model.can_generate()),
        dtype=source.dtype_name,
        config=_as_dict(model.config),
        text_config=_as_dict(text_config),
        generation={name: getattr(generation, name, None) for name in vars(transformers.GenerationConfig())},
        context_length=context_length(text_config),
        cache_switches=frozenset(rope.switches_of(text_config)),
        output=output,
        holds_checkpoint=holds_checkpoint(output),
        layout=dataclasses.asdict(options),
        wants_data_files=options.asks_for_data_files,
        files=files,
        settings=functools.partial(_settings, output, files),
        earlier_settings=lambda name: read_settings(output / name),
        load_processor_settings=functools.partial(_processor_settings, source, output, files),
        load_tokenizer=functools.partial(_load_tokenizer, source, output, files),
        ignores_gap=functools.partial(_ignores_gap, model),
        refuse=source.ignored.refuse_others,
    )


def _as_dict(config: Any) -> dict[str, Any]:
    """Return the settings, also under the common names that stand for a family's own."""
    settings: dict[str, Any] = config.to_dict()
    aliases = {alias: settings[name] for alias, name in config.attribute_map.items() if name in settings}
    return aliases | settings


def context_length(config: Any) -> int | None:
    """Return the most tokens that the config allows, or None if it names no limit."""
    lengths = (getattr(config, name, None) for name in _LENGTH_NAMES)
    length = next((n for n in lengths if isinstance(n, int) and n > 0), 0)
    for settings in rope.settings_of(config, "yarn"):
        original = settings.get(rope.FIRST_CONTEXT) or length
        length = max(length, int(original * (settings.get("factor") or 1)))
    return length or None


def _settings(output: Path, files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    return parse_settings(files.get(name, b"")) if files else read_settings(output / name)


@contextlib.contextmanager
def _staged(output: Path, files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield a folder that holds the side files as the output will."""
    with tempfile.TemporaryDirectory() as staging:
        write({Path(staging, name): content for name, content in files.items()})
        yield Path(staging) if files else output


def _processor_settings(
    source: ModelSource, output: Path, files: Mapping[str, bytes]
) -> dict[str, Any] | None:
    """Load the image processor or feature extractor, and return its settings with its class's defaults."""
    joint = _settings(output, files, PROCESSOR_NAME)
    own = _settings(output, files, IMAGE_PROCESSOR_NAME)
    if not (own or joint.keys() & {"image_processor", "feature_extractor"}):
        return None
    takes_images = "pixel_values" in parameters(source.model)
    loader = AutoImageProcessor if takes_images else transformers.AutoFeatureExtractor
    with _staged(output, files) as folder:
        try:
            text = loader.from_pretrained(folder, trust_remote_code=source.trusts_code).to_json_string()
        except Exception as error:  # Its packages' errors and those of the model's own code share no base.
            raise InputError(one_line(error, 200)) from error
    named = {"processor_class": joint["processor_class"]} if "processor_class" in joint else {}
    return own | named | dict(json.loads(text))


def _load_tokenizer(source: ModelSource, output: Path, files: Mapping[str, bytes]) -> Tokenizer | None:
    """Load the tokenizer from the files that the folder will hold."""
    with _staged(output, files) as folder:
        if tokenizer_files(folder, source.model.config).keys() <= {IMAGE_PROCESSOR_NAME, PROCESSOR_NAME}:
            return None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=source.model.config, trust_remote_code=source.trusts_code
            )
            return describe_tokenizer(tokenizer, folder)
        except Exception as error:  # Its packages' errors and those of the model's own code share no base.
            raise InputError(one_line(error, 200)) from error


def _ignores_gap(model: Any, takes_positions: bool) -> bool:
    """Whether PyTorch gives a token the same logits after a gap of padding as it does without one."""
    mask = torch.tensor([[1, 1, 1, 0, 0, 0, 1], [1, 1, 1, 1, 0, 0, 0]])
    positions = mask.cumsum(1) - 1
    inputs = {"input_ids": InputFactory(model).tokens(4)[positions], "attention_mask": mask}
    if takes_positions:
        inputs["position_ids"] = positions
    logits = model(**inputs, use_cache=False, return_dict=True).logits.float()
    after_gap, plain = logits[0, 6], logits[1, 3]
    return bool((after_gap - plain).std() <= _ROUNDING * plain.std())
