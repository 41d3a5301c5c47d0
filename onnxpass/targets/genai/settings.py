"""transformers' generation settings, special tokens and context length, in genai's terms."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onnxpass.framework.export_folder import Pretrained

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

_LENGTH_WITHOUT_A_LIMIT = 4096
# For this type of model, genai fills the cache again when the text grows past this length.
_REFILLING_TYPE = "phi3"
_REFILLED_LENGTH = 4096


class Context(NamedTuple):
    """The most tokens that genai may generate up to, and the type of model that it must assume for that."""

    length: int
    model_type: str = "decoder"
    notes: tuple[str, ...] = ()


def search_settings(source: Pretrained) -> dict[str, Any]:
    """Return the `search` entries of genai's config. Refuse a setting that it lacks and that matters."""
    given = {name: value for name in _SHARED if (value := source.generation.get(name)) is not None}
    chosen = _SHARED | given
    lacking = list(_lacking(source.generation, chosen))
    source.refuse(
        lacking,
        "genai cannot follow these settings of the model's generation config",
        "use --target onnxruntime",
    )
    chosen |= {name: _SHARED[name] for name in lacking if name in _SHARED}
    # To transformers a top_k of 0 means every token, and to genai none.
    vocabulary_size = source.text_config["vocab_size"]
    chosen["top_k"] = min(chosen["top_k"], vocabulary_size) if chosen["top_k"] > 0 else vocabulary_size
    chosen["early_stopping"] = chosen["early_stopping"] is True
    return chosen


def max_length(source: Pretrained, context: Context) -> int:
    """Return the length at which generation stops."""
    # In transformers `max_new_tokens` overrides `max_length`, and genai has no such setting.
    stated = None if source.generation["max_new_tokens"] else source.generation["max_length"]
    return min(stated or context.length, context.length)


def _lacking(generation: Mapping[str, Any], chosen: Mapping[str, Any]) -> Iterator[str]:
    """Yield the settings that change the generated tokens, and that genai does not have."""
    harmless = {*_SHARED, *_NO_EFFECT_ON_TOKENS, *(() if chosen["do_sample"] else _ONLY_IN_SAMPLING)}
    yield from (name for name, value in generation.items() if name not in harmless and _is_on(name, value))
    if chosen["num_beams"] > 1:
        yield from (name for name in _NOT_WITH_BEAMS if chosen[name] != _SHARED[name])


def _is_on(name: str, value: object) -> bool:
    if value is None:
        return False
    if name in _OFF_AT_ONE:
        return value != 1
    return name.endswith("token_id") or bool(value)


def special_tokens(source: Pretrained, vocabulary_size: int, tokenizer_end: int | None) -> dict[str, Any]:
    """Return the ids of the end, pad and start tokens. genai refuses ids outside the vocabulary."""

    def valid(ids: Any) -> list[int]:
        listed = ids if isinstance(ids, list | tuple) else [ids]
        return [token for token in listed if token is not None and 0 <= token < vocabulary_size]

    def named(kind: str) -> list[int]:
        key = f"{kind}_token_id"
        return valid(source.generation.get(key)) or valid(source.text_config.get(key))

    # A chat model's config may name only the end of a text, and its tokenizer the end of a turn.
    ends = list(dict.fromkeys(named("eos") + valid(tokenizer_end)))
    return {
        "eos_token_id": ends,
        "pad_token_id": [*named("pad"), *ends, 0][0],
        **({"bos_token_id": named("bos")[0]} if named("bos") else {}),
    }


def context_of(source: Pretrained, *, can_refill: bool = True) -> Context:
    """Return the model's context, cut short where it needs a new cache that genai would not compute."""
    length = source.context_length or _LENGTH_WITHOUT_A_LIMIT
    switches = {switch for switch in source.cache_switches if switch < length}
    if not switches:
        return Context(length)
    if can_refill and switches == {_REFILLED_LENGTH}:
        return Context(length, _REFILLING_TYPE)
    note = f"the context ends at {min(switches):,} tokens, since genai cannot follow longrope's switch there"
    return Context(min(switches), notes=(note,))
