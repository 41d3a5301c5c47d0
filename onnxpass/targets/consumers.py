"""What each consumer of a model takes. `docs/guides/targets.md` has the evidence."""

import dataclasses
from collections.abc import Container


@dataclasses.dataclass(frozen=True, kw_only=True)
class Consumer:
    """The defaults are those of standard ONNX.

    Attributes:
        may_be_onnxruntime: The installed onnxruntime may be what runs the model.
        has_onnxruntime_ops: It runs the `com.microsoft` ops, and those faster than the standard forms.
        shares_cache: It wants one buffer for the past and present keys and values.
        needs_whole_blocks: A quantized axis must be a multiple of the block size.
        int4_blocks: The sizes of a block of int4 that it is known to take, the best first.
        attention_types: The types that its Attention takes, or None for all.
        attention_head_sizes: The sizes of a head that it has a kernel for, or None for all.
        merges_heads: Its Attention and RotaryEmbedding take `[batch, positions, heads * size]` too.
        zeroes_hidden_rows: Its Attention is known to give zeros for a row that a mask hides wholly.
        attention_takes_cache: Whether its Attention may also extend the cache.
    """

    name: str = "standard ONNX"
    may_be_onnxruntime: bool = True
    has_onnxruntime_ops: bool = False
    shares_cache: bool = False
    needs_whole_blocks: bool = False
    int4_blocks: tuple[int, ...] = (32,)
    attention_types: Container[str] | None = None
    attention_head_sizes: Container[int] | None = None
    merges_heads: bool = True
    zeroes_hidden_rows: bool = True
    attention_takes_cache: bool = True
    attention_takes_softcap: bool = True


_CONSUMERS = (
    Consumer(name="onnxruntime", has_onnxruntime_ops=True),
    Consumer(name="genai", has_onnxruntime_ops=True, shares_cache=True),
    Consumer(
        name="tensorrt",
        may_be_onnxruntime=False,
        needs_whole_blocks=True,
        int4_blocks=(64, 32),
        attention_types=("FLOAT16", "BFLOAT16"),
        attention_head_sizes=range(16, 257, 8),
        attention_takes_softcap=False,
        merges_heads=False,
        zeroes_hidden_rows=False,
        attention_takes_cache=False,
    ),
    Consumer(name="openvino", may_be_onnxruntime=False, needs_whole_blocks=True),
)


def consumer_named(name: str | None) -> Consumer:
    return next((consumer for consumer in _CONSUMERS if consumer.name == name), Consumer())
