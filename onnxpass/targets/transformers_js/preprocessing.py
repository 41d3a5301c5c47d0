"""The tokenizer and the processor, in the files and the form that transformers.js reads.

It knows none of the defaults of transformers' classes, so the settings in effect are written out.
"""

from typing import Any

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import Pretrained, Tokenizer, as_json

_PLAIN_TOKENIZERS = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend")
# It has these image processors only under their older names.
_FEATURE_EXTRACTORS = {
    f"{name}ImageProcessor": f"{name}FeatureExtractor" for name in ("Beit", "ChineseCLIP", "GLPN")
}


def load_tokenizer(source: Pretrained) -> Tokenizer | None:
    """Return the model's tokenizer, if it has one. One without a `tokenizer.json` is refused."""
    try:
        tokenizer = source.load_tokenizer()
        if tokenizer is not None:
            tokenizer.definition_file()
    except InputError as error:
        problem = f"the tokenizer cannot be prepared for transformers.js ({error})"
        source.refuse(["tokenizer"], problem, "install what it needs, or give it a tokenizer.json")
        return None
    return tokenizer


def tokenizer_files(source: Pretrained, tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the files with which transformers.js encodes and decodes as transformers does."""
    files = tokenizer.definition_file()
    if tokenizer.is_file_outdated:
        files["tokenizer.json"] = str(tokenizer.definition).encode()
    config: dict[str, Any] = {**tokenizer.implied_config, **tokenizer.config, **tokenizer.effective_config}
    if isinstance(tokenizer.chat_template, str):
        config["chat_template"] = tokenizer.chat_template
    elif tokenizer.chat_template:
        config["chat_template"] = [{"name": n, "template": t} for n, t in tokenizer.chat_template.items()]
    if "token_type_ids" in tokenizer.input_names and config["tokenizer_class"] in _PLAIN_TOKENIZERS:
        if source.holds_checkpoint:
            raise InputError(
                "transformers.js needs another tokenizer class than this checkpoint's; choose another output"
            )
        config["tokenizer_class"] = "BertTokenizer"  # There it only adds the token types to the plain one.
    longest = source.settings("sentence_bert_config.json").get("max_seq_length")
    if isinstance(longest, int) and not source.holds_checkpoint:
        config["model_max_length"] = longest
    return files if config == tokenizer.config else files | {"tokenizer_config.json": as_json(config)}


def processor_files(source: Pretrained) -> dict[str, bytes]:
    """Return `preprocessor_config.json`, the only file in which it looks for a processor's settings."""
    try:
        settings = source.load_processor_settings()
    except InputError as error:
        problem = f"the processor cannot be prepared for transformers.js ({error})"
        source.refuse(["processor"], problem, "install what it needs")
        return {}
    if settings is None:
        return {}
    if settings.get("image_processor_type") in _FEATURE_EXTRACTORS:
        settings["feature_extractor_type"] = _FEATURE_EXTRACTORS[settings.pop("image_processor_type")]
    return {"preprocessor_config.json": as_json(settings)}
