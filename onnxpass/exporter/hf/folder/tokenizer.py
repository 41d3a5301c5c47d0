"""Describing a tokenizer to a target, with a `tokenizer.json` also where transformers makes none."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import import_protobuf
from transformers.tokenization_utils_base import FULL_TOKENIZER_FILE, TOKENIZER_CONFIG_FILE

from onnxpass.exporter.hf.loading.tokenizer_files import read_settings
from onnxpass.framework.export_folder import Tokenizer

_UNIGRAM = 1
# The score of a token that only the target language has. A text is split into one only as a last resort.
_UNLIKELY = -1e4
_TRIAL = "  The ﬁrst tide, at 6:45, came in  past Zoë's café!"


def describe_tokenizer(tokenizer: Any, folder: Path) -> Tokenizer:
    """Return the facts of a tokenizer that was loaded from this folder."""
    file = folder / FULL_TOKENIZER_FILE
    return Tokenizer(
        class_name=type(tokenizer).__name__,
        special_tokens=dict(tokenizer.special_tokens_map),
        end_token=tokenizer.eos_token_id,
        definition=_definition(tokenizer),
        has_definition_file=file.is_file(),
        is_file_outdated=file.is_file() and tokenizer.is_fast and _encodes_otherwise(file, tokenizer),
        config=read_settings(folder / TOKENIZER_CONFIG_FILE),
        effective_config=_effective_config(tokenizer),
        input_names=tuple(tokenizer.model_input_names),
        chat_template=tokenizer.chat_template,
    )


def _encodes_otherwise(file: Path, tokenizer: Any) -> bool:
    """Whether the file alone gives other ids, as when the config changes the case or adds a start token."""
    alone = tokenizers.Tokenizer.from_file(str(file))
    alone.no_padding()
    alone.no_truncation()
    return any(alone.encode(text).ids != tokenizer(text)["input_ids"] for text in (_TRIAL, _TRIAL.strip()))


def _effective_config(tokenizer: Any) -> dict[str, Any]:
    """Return the settings that show in its results, whatever its config says."""
    spaced = tokenizer("a . b , c", add_special_tokens=False)["input_ids"]
    is_cleaned = tokenizer.decode(spaced) != tokenizer.decode(spaced, clean_up_tokenization_spaces=False)
    config = {
        "clean_up_tokenization_spaces": is_cleaned,
        "model_max_length": tokenizer.model_max_length,
        "padding_side": tokenizer.padding_side,
    }
    # Other patterns of special tokens cannot be said with this setting.
    return config | (
        {"add_bos_token": True} if tokenizer("")["input_ids"] == [tokenizer.bos_token_id] else {}
    )


def _definition(tokenizer: Any) -> str | None:
    """Return the tokenizer in the format of the tokenizers library, or None if that would differ from it."""
    if tokenizer.is_fast:
        return str(tokenizer.backend_tokenizer.to_str())
    if hasattr(tokenizer, "word_delimiter_token") and not hasattr(tokenizer, "phonemize"):
        return _for_speech(tokenizer)
    if hasattr(tokenizer, "spm_source") and not tokenizer.separate_vocabs:
        return _for_translation(tokenizer)
    return None


def _for_speech(tokenizer: Any) -> str:
    """Define the letters of a CTC model, which are only ever decoded."""
    made = tokenizers.Tokenizer(models.BPE(tokenizer.get_vocab(), []))
    made.decoder = decoders.CTC(tokenizer.pad_token, tokenizer.word_delimiter_token)
    # The pad token parts repeated letters, so it must reach the decoder, and cannot be special.
    made.add_special_tokens(list(filter(None, (tokenizer.bos_token, tokenizer.eos_token))))
    return str(made.to_str())


def _for_translation(tokenizer: Any) -> str | None:
    """Define a tokenizer that splits by the source language's SentencePiece model, and has its own ids."""
    source = import_protobuf().ModelProto.FromString(tokenizer.spm_source.serialized_model_proto())
    ids = tokenizer.get_vocab()
    if source.trainer_spec.model_type != _UNIGRAM or sorted(ids.values()) != list(range(len(ids))):
        return None
    scores = {piece.piece: piece.score for piece in source.pieces}
    vocabulary = [(token, scores.get(token, _UNLIKELY)) for token in sorted(ids, key=ids.get)]
    made = tokenizers.Tokenizer(models.Unigram(vocabulary, tokenizer.unk_token_id))
    if table := source.normalizer_spec.precompiled_charsmap:
        made.normalizer = normalizers.Precompiled(table)
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    made.decoder = decoders.Metaspace()
    end = (tokenizer.eos_token, tokenizer.eos_token_id)
    made.post_processor = processors.TemplateProcessing(["$A", tokenizer.eos_token], special_tokens=[end])
    made.add_special_tokens(tokenizer.all_special_tokens)
    made.add_tokens([token for token in ids if re.fullmatch(">>.+<<", token)])  # The target languages.
    return str(made.to_str()) if made.encode(_TRIAL).ids == tokenizer(_TRIAL)["input_ids"] else None
