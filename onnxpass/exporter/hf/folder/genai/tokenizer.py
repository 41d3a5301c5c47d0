"""The tokenizer in the form that genai reads: `tokenizer.json`, with its class in `tokenizer_config.json`."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.tokenization_utils_base import FULL_TOKENIZER_FILE, TOKENIZER_CONFIG_FILE

from onnxpass.errors import one_line
from onnxpass.exporter.hf.loading.source import Source
from onnxpass.exporter.hf.loading.tokenizer_files import read_settings, tokenizer_files
from onnxpass.storage.options import output_file

# The normalizers and pre-tokenizers of the families that genai's tokenizer is written for.
_USUAL_STEPS = frozenset("Sequence NFC Prepend Replace ByteLevel Split Digits Punctuation Metaspace".split())


def complete_tokenizer(
    source: Source, output: Path, side_files: Mapping[Path, bytes]
) -> tuple[dict[Path, bytes], int | None]:
    """The files that genai needs besides the copied ones, and the tokenizer's end token."""
    with tempfile.TemporaryDirectory() as staging:
        # Without side files the output is the model's own folder.
        folder = Path(staging) if side_files else output
        for path, content in side_files.items():
            if path.parent == output:
                (folder / path.name).write_bytes(content)
        if not tokenizer_files(folder, source.model.config):
            return {}, None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=source.model.config, trust_remote_code=source.trusts_code
            )
            files = _missing_files(tokenizer, folder, output)
        except Exception as error:  # Its packages' errors and those of the model's own code share no base.
            problem = f"the tokenizer cannot be prepared for genai ({one_line(error, 200)})"
            source.ignored.refuse_others(["tokenizer"], problem, "install what it needs")
            return {}, None
    if skipped := _skipped_steps(tokenizer):
        problem = f"genai would encode texts without the steps {', '.join(skipped)}"
        source.ignored.refuse_others(["tokenizer"], problem, "use --target onnxruntime")
    return files, tokenizer.eos_token_id


def _skipped_steps(tokenizer: Any) -> list[str]:
    """What the tokenizer does to a text before byte-pair encoding, and genai silently does not."""
    settings = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    if settings.get("model", {}).get("type") != "BPE":
        return []
    steps, skipped = [settings["normalizer"], settings["pre_tokenizer"]], []
    for step in filter(None, steps):
        steps += step.get("normalizers") or step.get("pretokenizers") or []
        if step["type"] not in _USUAL_STEPS:
            skipped.append(step["type"])
        elif step.get("add_prefix_space"):
            skipped.append("add_prefix_space")
    return skipped


def _missing_files(tokenizer: Any, folder: Path, output: Path) -> dict[Path, bytes]:
    files = {}
    if not (folder / FULL_TOKENIZER_FILE).is_file():
        if not tokenizer.is_fast:
            raise ValueError(f"a {type(tokenizer).__name__} has no {FULL_TOKENIZER_FILE}")
        files[FULL_TOKENIZER_FILE] = tokenizer.backend_tokenizer.to_str()
    # transformers takes these from the tokenizer's class, which genai does not know.
    implied = {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
    stated = read_settings(folder / TOKENIZER_CONFIG_FILE)
    # A checkpoint's own file is added to only if genai could not read it otherwise.
    if ({"tokenizer_class"} if folder == output else implied.keys()) - stated.keys():
        files[TOKENIZER_CONFIG_FILE] = json.dumps(implied | stated, indent=2)
    return {output_file(output / name): text.encode() for name, text in files.items()}
