"""transformers' generation settings, special tokens and context length, in genai's terms."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import transformers

from onnxpass.exporter.hf.capture import rope
from onnxpass.exporter.hf.loading.source import Source

# The settings that mean the same in genai, with the values that `generate` gives them if they are unset.
_SHARED = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
}
# These say how long, how fast or in what form to generate, which in genai is up to the caller.
_NO_EFFECT_ON_TOKENS = frozenset(
    """max_length max_new_tokens max_time bos_token_id eos_token_id pad_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    continuous_batching_config prefill_chunk_size output_attentions output_hidden_states output_scores
    output_logits return_dict_in_generate renormalize_logits remove_invalid_values use_mtp is_assistant
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit
    assistant_lookbehind target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size speculation_type
    transformers_version _from_model_config""".split()
)
_ONLY_IN_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_OFF_AT_ONE = ("typical_p", "guidance_scale", "encoder_repetition_penalty", "num_beam_groups")
# In a beam search, transformers applies these to log-probabilities, and genai to logits or not at all.
_NOT_WITH_BEAMS = ("do_sample", "repetition_penalty", "no_repeat_ngram_size", "min_length")

_LENGTH_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "max_target_positions",
    "seq_length",
    "n_ctx",
)
_LENGTH_WITHOUT_A_LIMIT = 4096
# For this type of model, genai fills the cache again when the text grows past this length.
_REFILLING_TYPE, _REFILLED_LENGTH = "phi3", 4096


class Context(NamedTuple):
    length: int
    model_type: str = "decoder"
    notes: tuple[str, ...] = ()


def search(source: Source) -> dict[str, Any]:
    """The `search` settings. One that changes the tokens, and that genai lacks, is refused."""
    generation = source.model.generation_config
    given = {name: value for name in _SHARED if (value := getattr(generation, name, None)) is not None}
    chosen = _SHARED | given
    lacking = list(_lacking(generation, chosen))
    source.ignored.refuse_others(
        lacking,
        "genai cannot follow these settings of the model's generation config",
        "use --target onnxruntime",
    )
    chosen |= {name: _SHARED[name] for name in lacking if name in _SHARED}
    # To transformers a top_k of 0 means every token, and to genai none.
    vocabulary_size = source.model.config.get_text_config().vocab_size
    chosen["top_k"] = min(chosen["top_k"], vocabulary_size) if chosen["top_k"] > 0 else vocabulary_size
    chosen["early_stopping"] = chosen["early_stopping"] is True
    return chosen


def max_length(source: Source, context: Context) -> int:
    """`max_new_tokens` overrides `max_length` in transformers, and genai has no such setting."""
    generation = source.model.generation_config
    stated = None if generation.max_new_tokens else generation.max_length
    return min(stated or context.length, context.length)


def _lacking(generation: Any, chosen: Mapping[str, Any]) -> Iterator[str]:
    harmless = {*_SHARED, *_NO_EFFECT_ON_TOKENS, *(() if chosen["do_sample"] else _ONLY_IN_SAMPLING)}
    # An entry that transformers does not define has no effect there either.
    for name in vars(transformers.GenerationConfig()).keys() - harmless:
        value = getattr(generation, name, None)
        is_token = name.endswith("token_id")
        if value is not None and (is_token or (value != 1 if name in _OFF_AT_ONE else value)):
            yield name
    if chosen["num_beams"] > 1:
        yield from (name for name in _NOT_WITH_BEAMS if chosen[name] != _SHARED[name])


def tokens(source: Source, vocabulary_size: int, tokenizer_end: int | None) -> dict[str, Any]:
    """The special tokens. Ids outside the vocabulary are never generated, and genai refuses them."""
    owners = (source.model.generation_config, source.model.config.get_text_config())

    def valid(ids: Any) -> list[int]:
        listed = ids if isinstance(ids, list | tuple) else [ids]
        return [token for token in listed if token is not None and 0 <= token < vocabulary_size]

    def named(kind: str) -> list[int]:
        found = (valid(getattr(owner, f"{kind}_token_id", None)) for owner in owners)
        return next(filter(None, found), [])

    # A chat model's config may name only the end of a text, and its tokenizer the end of a turn.
    ends = list(dict.fromkeys(named("eos") + valid(tokenizer_end)))
    return {
        "eos_token_id": ends,
        "pad_token_id": [*named("pad"), *ends, 0][0],
        **({"bos_token_id": named("bos")[0]} if named("bos") else {}),
    }


def context_of(config: Any) -> Context:
    lengths = (getattr(config, name, None) for name in _LENGTH_NAMES)
    length = next((n for n in lengths if isinstance(n, int) and n > 0), _LENGTH_WITHOUT_A_LIMIT)
    for settings in rope.settings_of(config, "yarn"):
        original = settings.get(rope.FIRST_CONTEXT) or length
        length = max(length, int(original * (settings.get("factor") or 1)))
    switches = {switch for switch in rope.switches_of(config) if switch < length}
    if not switches:
        return Context(length)
    if switches == {_REFILLED_LENGTH}:
        return Context(length, _REFILLING_TYPE)
    note = f"the context ends at {min(switches):,} tokens, since genai cannot follow longrope's switch there"
    return Context(min(switches), notes=(note,))
