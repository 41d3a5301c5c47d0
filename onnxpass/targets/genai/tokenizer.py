"""The tokenizer in the form that genai reads: `tokenizer.json`, with its class in `tokenizer_config.json`."""

import json

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import Pretrained, Tokenizer, as_json

# The normalizers and pre-tokenizers of the families that genai's tokenizer is written for.
_USUAL_STEPS = frozenset("Sequence NFC Prepend Replace ByteLevel Split Digits Punctuation Metaspace".split())


def complete_tokenizer(source: Pretrained) -> tuple[dict[str, bytes], int | None]:
    """Return the files that genai needs besides the copied ones, and the tokenizer's end token."""
    try:
        tokenizer = source.load_tokenizer()
        if tokenizer is None:
            return {}, None
        files = _missing_files(tokenizer, is_own_folder=not source.files)
    except InputError as error:
        problem = f"the tokenizer cannot be prepared for genai ({error})"
        source.refuse(["tokenizer"], problem, "install what it needs")
        return {}, None
    if skipped := _skipped_steps(tokenizer):
        problem = f"genai would encode texts without the steps {', '.join(skipped)}"
        source.refuse(["tokenizer"], problem, "use --target onnxruntime")
    return files, tokenizer.end_token


def _skipped_steps(tokenizer: Tokenizer) -> list[str]:
    """Return what the tokenizer does to a text before byte-pair encoding, and genai silently does not."""
    definition = json.loads(tokenizer.definition or "{}")
    if definition.get("model", {}).get("type") != "BPE":
        return []
    steps = [definition["normalizer"], definition["pre_tokenizer"]]
    skipped = []
    for step in filter(None, steps):
        steps += step.get("normalizers") or step.get("pretokenizers") or []
        if step["type"] not in _USUAL_STEPS:
            skipped.append(step["type"])
        elif step.get("add_prefix_space"):
            skipped.append("add_prefix_space")
    return skipped


def _missing_files(tokenizer: Tokenizer, *, is_own_folder: bool) -> dict[str, bytes]:
    files = tokenizer.definition_file()
    implied = tokenizer.implied_config
    # A checkpoint's own file is added to only if genai could not read it otherwise.
    needed = ["tokenizer_class"] if is_own_folder else implied
    if any(key not in tokenizer.config for key in needed):
        files["tokenizer_config.json"] = as_json({**implied, **tokenizer.config})
    return files
