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
from onnxpass.graph.state import CONV_STATE, KEYS_AND_VALUES, RECURRENT_STATE, StatePiece, recorded_state
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.facts import known

_TOKENS = "input_ids"
_MASK = "attention_mask"
_POSITIONS = "position_ids"
# What genai's config calls each kind of state that it can keep.
_CONFIG_WORDS = {"key": "key", "value": "value", CONV_STATE: "conv", RECURRENT_STATE: "recurrent"}
# Only this type of model may have convolution states without recurrent ones.
_CONVOLUTION_TYPE = "lfm2"
_WINDOW_SETTING = re.compile(r"(window|window_size|chunk_size)$")


class DecoderGraph:
    """A causal model's graph. `ports` has its inputs and outputs by the names that the exporter gave them."""

    def __init__(self, model: ir.Model, ports: Mapping[str, ir.Value]) -> None:
        self._model = model
        self._ports = ports
        self._state = recorded_state(model) or []
        _require_known_state(self._state)
        self._values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        self._cache = [piece for piece in self._state if piece.kind in KEYS_AND_VALUES]
        self._past = [self._values[piece.input] for piece in self._cache]
        self._present = [self._values[piece.output] for piece in self._cache]
        self._layer_count = 1 + max(piece.layer for piece in self._state)
        self._require_even_state()

    def _layers_with(self, kind: str) -> list[int]:
        return [piece.layer for piece in self._state if piece.kind == kind]

    def _shapes_of(self, kind: str) -> set[tuple[Any, ...]]:
        """Return the shapes of this kind of state, without the batch."""
        return {tuple(known(self._values[p.input].shape)[1:]) for p in self._state if p.kind == kind}

    def _require_even_state(self) -> None:
        """Refuse the mixes of convolution and recurrent states that genai has no buffers for."""
        convolving, recurring = map(self._layers_with, (CONV_STATE, RECURRENT_STATE))
        if self.model_type is None:
            fits = convolving == recurring
        else:
            fits = sorted(convolving + self._layers_with("key")) == list(range(self._layer_count))
        if not fits or any(len(self._shapes_of(kind)) > 1 for kind in (CONV_STATE, RECURRENT_STATE)):
            raise InputError(
                "genai needs each layer's convolution and recurrent states to be alike, and this model's "
                "differ; use --target onnxruntime"
            )

    @property
    def is_recurrent(self) -> bool:
        """Whether some state has no axis of positions, from which a token could be hidden or removed."""
        return len(self._state) > len(self._cache)

    @property
    def has_cache(self) -> bool:
        return bool(self._cache)

    @property
    def model_type(self) -> str | None:
        """The type of model that genai must assume for this state, or None if any will do."""
        return _CONVOLUTION_TYPE if self.is_recurrent and not self._layers_with(RECURRENT_STATE) else None

    def _port(self, name: str) -> ir.Value:
        if name not in self._ports:
            raise InputError(f"genai needs {name}, which a pass has removed; keep it")
        return self._ports[name]

    @property
    def vocabulary_size(self) -> int:
        return int(str(known(self._port("logits").shape)[-1]))

    def settings(self) -> dict[str, Any]:
        """Return the entries of `model.decoder` in genai's config."""
        _, heads, _, head_size = known(self._past[0].shape) if self._past else (0, 0, 0, 0)
        inputs = {
            name: self._ports[name].name for name in (_TOKENS, _MASK, _POSITIONS) if name in self._ports
        }
        outputs = {"logits": self._port("logits").name}
        for kind, word in _CONFIG_WORDS.items():
            if pieces := [piece for piece in self._state if piece.kind == kind]:
                inputs[f"past_{word}_names"] = _name_format({p.layer: str(p.input) for p in pieces})
                outputs[f"present_{word}_names"] = _name_format({p.layer: str(p.output) for p in pieces})
        return {
            "head_size": head_size,
            "num_hidden_layers": self._layer_count,
            "num_key_value_heads": heads,
            "inputs": inputs,
            "outputs": outputs,
            **(self._convolution_settings() if self.model_type else {}),
        }

    def _convolution_settings(self) -> dict[str, Any]:
        ((channels, length),) = self._shapes_of(CONV_STATE)
        convolving = self._layers_with(CONV_STATE)
        types = ["conv" if layer in convolving else "full_attention" for layer in range(self._layer_count)]
        return {"hidden_size": channels, "conv_cache_size": length, "layer_types": types}

    def require_dynamic_lengths(self) -> None:
        axes = [(self._port(_TOKENS), 1), (self._port(_MASK), 1)]
        axes += [(self._values[piece.input], known(piece.axis)) for piece in self._cache[:1]]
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
        return self.has_cache and all(
            node is not None and node.op_type == "GroupQueryAttention" for node in nodes
        )

    def survives_padding_gaps(self, source: Pretrained) -> bool:
        """Whether the model is right on a batch of prompts of different lengths.

        genai pads a prompt on the right and generates after the padding, which leaves a gap in the cache.
        GroupQueryAttention closes that gap. Other attention hides it, but a window or position may count it.
        A convolution or a recurrence takes it in.
        """
        if self.is_recurrent:
            return False
        takes_positions = _POSITIONS in self._ports and bool(self._ports[_POSITIONS].uses())
        flow = Dataflow(self._model)
        if all(_comes_from_grouped_query(flow, value) for value in self._present):
            return takes_positions or source.ignores_gap(False)
        return not _has_window(source.text_config) and source.ignores_gap(takes_positions)

    def reject_padding_gaps(self) -> None:
        """Make the graph fail if a padding position has tokens on both sides."""
        mask = self._port(_MASK)
        if self.is_recurrent and any(
            node.op_type == "GroupQueryAttention" for node in all_nodes(self._model)
        ):
            return  # `fuse` has made it fail on all padding.

        def has_gap(build: Builder) -> ir.Value:
            real = build.op("Cast", mask, to=ir.DataType.INT64)
            axis = build.constant(1)
            before = build.op("CumSum", real, axis)
            after = build.op("CumSum", real, axis, reverse=1)
            is_between = build.op("Greater", build.op("Mul", before, after), build.constant(0))
            return build.op("And", is_between, build.op("Equal", real, build.constant(0)))

        assert_before(self._model, mask, has_gap, "the prompts of a batch must be equally long")


def _require_known_state(state: Sequence[StatePiece]) -> None:
    if not state:
        raise InputError("genai needs a model with a cache; use --target onnxruntime")
    if other := [piece.kind for piece in state if piece.kind not in _CONFIG_WORDS]:
        raise InputError(f"genai cannot keep a state of the kind {other[0]}; use --target onnxruntime")
    if not all(piece.input and piece.output for piece in state):
        raise InputError("genai needs the whole cache, some of which a pass has removed; keep it")


def _name_format(names: Mapping[int, str]) -> str:
    """Return the `printf` format that makes each layer's name from its number."""
    first_layer, first = next(iter(names.items()))
    for number in re.finditer(str(first_layer), first):
        start, end = first[: number.start()], first[number.end() :]
        if "%" not in first and all(name == f"{start}{layer}{end}" for layer, name in names.items()):
            return f"{start}%d{end}"
    raise InputError(
        f"genai needs the cache's names to differ only in the layer's number, and {first!r} does not fit; "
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
