"""The text of `tokenizer.json`, also for two kinds of tokenizer for which transformers makes none."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import import_protobuf

_UNIGRAM = 1
# The score of a token that only the target language has. A text is split into one only as a last resort.
_UNLIKELY = -1e4
_TRIAL = "  The ﬁrst tide, at 6:45, came in  past Zoë's café!"


def definition_of(tokenizer: Any) -> str | None:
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
    return str(made.to_str()) if made.encode(_TRIAL).ids == tokenizer(_TRIAL)["input_ids"] else None
