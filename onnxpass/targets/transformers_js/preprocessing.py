"""The tokenizer and the processor, in the files and the form that transformers.js reads."""

import json
from collections.abc import Mapping
from typing import Any

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import Pretrained, as_json

_TOKENIZER_CONFIG = "tokenizer_config.json"


def tokenizer_files(source: Pretrained) -> dict[str, bytes]:
    """Return `tokenizer.json` if it is missing, and a config that holds the chat template."""
    try:
        tokenizer = source.load_tokenizer()
        if tokenizer is None:
            return {}
        files = tokenizer.definition_file()
    except InputError as error:
        problem = f"the tokenizer cannot be prepared for transformers.js ({error})"
        source.refuse(
            ["tokenizer"], problem, "install what it needs, or put a tokenizer.json beside the model"
        )
        return {}
    config: dict[str, Any] = {**tokenizer.implied_config, **tokenizer.config}
    if isinstance(tokenizer.chat_template, str):
        config["chat_template"] = tokenizer.chat_template
    elif tokenizer.chat_template:
        config["chat_template"] = [{"name": n, "template": t} for n, t in tokenizer.chat_template.items()]
    return files if config == tokenizer.config else files | {_TOKENIZER_CONFIG: as_json(config)}


def has_chat_template(source: Pretrained, written: Mapping[str, bytes]) -> bool:
    """Whether the folder has a chat template, once it has the files that `tokenizer_files` gave."""
    own = written.get(_TOKENIZER_CONFIG)
    return bool((json.loads(own) if own else source.settings(_TOKENIZER_CONFIG)).get("chat_template"))


def processor_files(source: Pretrained) -> dict[str, bytes]:
    """Return a `preprocessor_config.json` with every setting written out.

    transformers.js reads no other file for them, and its defaults are not those of transformers' classes.
    """
    try:
        settings = source.load_processor_settings()
    except InputError as error:
        problem = f"the processor cannot be prepared for transformers.js ({error})"
        source.refuse(["processor"], problem, "install what it needs")
        return {}
    return {} if settings is None else {"preprocessor_config.json": as_json(settings)}
