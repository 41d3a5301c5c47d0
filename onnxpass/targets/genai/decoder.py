"""What genai must be told of the finished graph, and the checks for the inputs that it would get wrong."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import Pretrained
from onnxpass.graph.assertions import assert_before
from onnxpass.graph.builder import Builder
from onnxpass.graph.dataflow import OUTSIDE, Dataflow
from onnxpass.graph.state import recorded_state
from onnxpass.ops.shapes.facts import known

_TOKENS = "input_ids"
_MASK = "attention_mask"
_POSITIONS = "position_ids"
_CACHE_KINDS = ("key", "value")
_WINDOW_SETTING = re.compile(r"(window|window_size|chunk_size)$")


class Decoder:
    """A causal model's graph. `ports` has its inputs and outputs by the names that the exporter gave them."""

    def __init__(self, model: ir.Model, ports: Mapping[str, ir.Value]) -> None:
        self._model = model
        self._ports = ports
        self._cache = [piece for piece in recorded_state(model) or () if piece.kind in _CACHE_KINDS]
        if not self._cache:
            raise InputError("genai needs a model with a cache of keys and values; use --target onnxruntime")
        if not all(piece.input and piece.output for piece in self._cache):
            raise InputError("genai needs the whole cache, some of which a pass has removed; keep it")
        values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        self._past = [values[piece.input] for piece in self._cache]
        self._present = [values[piece.output] for piece in self._cache]

    def _port(self, name: str) -> ir.Value:
        if name not in self._ports:
            raise InputError(f"genai needs {name}, which a pass has removed; keep it")
        return self._ports[name]

    @property
    def vocabulary_size(self) -> int:
        return int(str(known(self._port("logits").shape)[-1]))

    def settings(self) -> dict[str, Any]:
        """Return the entries of `model.decoder` in genai's config."""
        _, heads, _, head_size = known(self._past[0].shape)
        inputs = {
            name: self._ports[name].name for name in (_TOKENS, _MASK, _POSITIONS) if name in self._ports
        }
        outputs = {"logits": self._port("logits").name}
        for kind in _CACHE_KINDS:
            pieces = [piece for piece in self._cache if piece.kind == kind]
            inputs[f"past_{kind}_names"] = _name_format([str(piece.input) for piece in pieces])
            outputs[f"present_{kind}_names"] = _name_format([str(piece.output) for piece in pieces])
        return {
            "head_size": head_size,
            "num_hidden_layers": len({piece.layer for piece in self._cache}),
            "num_key_value_heads": heads,
            "inputs": inputs,
            "outputs": outputs,
        }

    def require_dynamic_lengths(self) -> None:
        axes = ((self._port(_TOKENS), 1), (self._port(_MASK), 1), (self._past[0], known(self._cache[0].axis)))
        for value, axis in axes:
            if isinstance(length := known(value.shape)[axis], int):
                raise InputError(
                    f"genai gives {value.name} another length at each step, and a pass has fixed it at "
                    f"{length}; leave that axis out of --set-dims"
                )

    def shares_buffer(self) -> bool:
        """Whether nothing but GroupQueryAttention touches the cache, so that it can be extended in place."""
        flow = Dataflow(self._model)
        origins = flow.origins(self._present)
        ops = flow.consumers_through_calls([*self._past, *origins])
        consumers = (op.node for op in ops if op.op_type != OUTSIDE)
        nodes = itertools.chain(consumers, (value.producer() for value in origins))
        return all(node is not None and node.op_type == "GroupQueryAttention" for node in nodes)

    def survives_padding_gaps(self, source: Pretrained) -> bool:
        """Whether the model is right on a batch of prompts of different lengths.

        genai pads a prompt on the right and generates after the padding, which leaves a gap in the cache.
        GroupQueryAttention closes that gap. Other attention hides it, but a window or position may count it.
        """
        takes_positions = _POSITIONS in self._ports and bool(self._ports[_POSITIONS].uses())
        flow = Dataflow(self._model)
        if all(_comes_from_grouped_query(flow, value) for value in self._present):
            return takes_positions or source.ignores_gap(False)
        return not _has_window(source.text_config) and source.ignores_gap(takes_positions)

    def reject_padding_gaps(self) -> None:
        """Make the graph fail if a padding position has tokens on both sides."""
        mask = self._port(_MASK)

        def has_gap(build: Builder) -> ir.Value:
            real = build.op("Cast", mask, to=ir.DataType.INT64)
            axis = build.constant(1)
            before = build.op("CumSum", real, axis)
            after = build.op("CumSum", real, axis, reverse=1)
            is_between = build.op("Greater", build.op("Mul", before, after), build.constant(0))
            return build.op("And", is_between, build.op("Equal", real, build.constant(0)))

        assert_before(self._model, mask, has_gap, "the prompts of a batch must be equally long")


def _name_format(names: Sequence[str]) -> str:
    """Return the `printf` format that makes each layer's name from its number."""
    for zero in re.finditer("0", names[0]):
        start, end = names[0][: zero.start()], names[0][zero.end() :]
        if "%" not in names[0] and list(names) == [f"{start}{layer}{end}" for layer in range(len(names))]:
            return f"{start}%d{end}"
    raise InputError(
        f"genai needs the cache's names to differ only in the layer's number, and {names[0]!r} does not fit; "
        "rename all layers alike"
    )


def _comes_from_grouped_query(flow: Dataflow, value: ir.Value) -> bool:
    """Whether only GroupQueryAttention produces the value. A Cast may stand between."""
    for origin in flow.origins([value]):
        producer = origin.producer()
        if producer is None or producer.op_type not in ("Cast", "GroupQueryAttention"):
            return False
        if producer.op_type == "Cast" and not _comes_from_grouped_query(flow, known(producer.inputs[0])):
            return False
    return True


def _has_window(config: Mapping[str, Any]) -> bool:
    """Whether the config sets an attention window, which may be far longer than any trial could show."""
    return any(value for name, value in config.items() if _WINDOW_SETTING.search(name))
