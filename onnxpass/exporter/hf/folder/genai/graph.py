"""What genai must know of the finished graph, and the checks for the inputs that it would get wrong."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.errors import InputError
from onnxpass.exporter.hf.capture.caches import PAST_NAME, PRESENT_NAME
from onnxpass.exporter.hf.capture.inputs import Maker
from onnxpass.graph.assertions import assert_before
from onnxpass.graph.builder import Builder
from onnxpass.graph.dataflow import OUTSIDE, Dataflow
from onnxpass.ops.shapes.facts import known

_MASK, _POSITIONS = "attention_mask", "position_ids"
_INPUTS = ("input_ids", _MASK, _POSITIONS)
_WINDOW_SETTING = re.compile(r"(window|window_size|chunk_size)$")
# The share of the logits' spread by which rounding may move them.
_ROUNDING = 1e-4


class Ports:
    """The graph's inputs and outputs, by the names that the plan gave them."""

    def __init__(self, model: ir.Model, renamed: Mapping[str, str] | None) -> None:
        values = {value.name or "": value for value in (*model.graph.inputs, *model.graph.outputs)}
        self._values = values if renamed is None else {first: values[now] for first, now in renamed.items()}
        self.layers = sum(name.startswith(PAST_NAME) and name.endswith(".key") for name in self._values)
        if not self.layers:
            raise InputError("genai needs a model with a cache of keys and values; use --target onnxruntime")

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> ir.Value:
        if name not in self._values:
            raise InputError(f"genai needs {name}, which a pass has removed; keep it")
        return self._values[name]

    @property
    def vocabulary_size(self) -> int:
        return int(str(known(self["logits"].shape)[-1]))

    def cache(self, side: str, kinds: Sequence[str] = ("key", "value")) -> list[ir.Value]:
        return [self[f"{side}.{layer}.{kind}"] for kind in kinds for layer in range(self.layers)]

    def decoder_settings(self) -> dict[str, Any]:
        _, heads, _, head_size = known(self.cache(PAST_NAME)[0].shape)
        inputs = {name: self[name].name for name in _INPUTS if name in self}
        outputs = {"logits": self["logits"].name}
        for kind in ("key", "value"):
            inputs[f"past_{kind}_names"] = _pattern_of(self.cache(PAST_NAME, [kind]))
            outputs[f"present_{kind}_names"] = _pattern_of(self.cache(PRESENT_NAME, [kind]))
        return {
            "head_size": head_size,
            "num_hidden_layers": self.layers,
            "num_key_value_heads": heads,
            "inputs": inputs,
            "outputs": outputs,
        }


def _pattern_of(layers: Sequence[ir.Value]) -> str:
    """The `printf` format that makes each layer's name from its number."""
    names = [value.name or "" for value in layers]
    places = (found.start() for found in re.finditer("0", names[0]))
    for start, end in ((names[0][:place], names[0][place + 1 :]) for place in places):
        if "%" not in names[0] and names == [f"{start}{layer}{end}" for layer in range(len(names))]:
            return f"{start}%d{end}"
    raise InputError(
        f"genai needs the cache's names to differ only in the layer's number, and {names[0]!r} does not fit; "
        "rename all layers alike"
    )


def require_dynamic_lengths(ports: Ports) -> None:
    for value, axis in ((ports["input_ids"], 1), (ports[_MASK], 1), (ports.cache(PAST_NAME)[0], 2)):
        if isinstance(length := known(value.shape)[axis], int):
            raise InputError(
                f"genai gives {value.name} another length at each step, and a pass has fixed it at {length}; "
                "leave that axis out of --set-dims"
            )


def shares_buffer(model: ir.Model, ports: Ports) -> bool:
    """Whether nothing but GroupQueryAttention touches the cache."""
    flow = Dataflow(model)
    origins = flow.origins(ports.cache(PRESENT_NAME))
    ops = flow.consumers_through_calls([*ports.cache(PAST_NAME), *origins])
    consumers = (op.node for op in ops if op.op_type != OUTSIDE)
    nodes = itertools.chain(consumers, (value.producer() for value in origins))
    return all(node is not None and node.op_type == "GroupQueryAttention" for node in nodes)


def reject_padding_gaps(graph: ir.Model, ports: Ports, model: Any) -> list[str]:
    """Make the graph fail on a padded batch if the model would count the padding. Returns a note if so.

    genai pads a prompt on the right and generates after the padding, which leaves a gap in the cache.
    GroupQueryAttention closes that gap. Other attention hides it, but a window or a position may count it.
    """
    takes_positions = _POSITIONS in ports and bool(ports[_POSITIONS].uses())
    flow = Dataflow(graph)
    if all(_comes_from_grouped_query(flow, value) for value in ports.cache(PRESENT_NAME)):
        is_safe = takes_positions or _ignores_a_gap(model, takes_positions=False)
    else:
        is_safe = not _has_window(model.config) and _ignores_a_gap(model, takes_positions=takes_positions)
    if is_safe:
        return []
    mask = ports[_MASK]

    def has_gap(build: Builder) -> ir.Value:
        """Whether a padding position has tokens on both sides."""
        real, axis = build.op("Cast", mask, to=ir.DataType.INT64), build.constant(1)
        around = build.op("Mul", build.op("CumSum", real, axis), build.op("CumSum", real, axis, reverse=1))
        is_between = build.op("Greater", around, build.constant(0))
        return build.op("And", is_between, build.op("Equal", real, build.constant(0)))

    assert_before(graph, mask, has_gap, "the prompts of a batch must be equally long")
    return ["the model would count padding, so a batch of prompts of different lengths is an error"]


def _comes_from_grouped_query(flow: Dataflow, value: ir.Value) -> bool:
    """Also through a Cast, which a cache in another precision has."""
    return all(
        node is not None
        and (
            _comes_from_grouped_query(flow, known(node.inputs[0]))
            if node.op_type == "Cast"
            else node.op_type == "GroupQueryAttention"
        )
        for node in (origin.producer() for origin in flow.origins([value]))
    )


def _has_window(config: Any) -> bool:
    """A window may be far longer than any trial, so the config has to tell."""
    settings = config.get_text_config().to_dict()
    return any(value for name, value in settings.items() if _WINDOW_SETTING.search(name))


def _ignores_a_gap(model: Any, *, takes_positions: bool) -> bool:
    """Whether PyTorch gives a token the same logits after a gap as it does without one."""
    mask = torch.tensor([[1, 1, 1, 0, 0, 0, 1], [1, 1, 1, 1, 0, 0, 0]])
    positions = mask.cumsum(1) - 1
    inputs = {"input_ids": Maker(model).tokens(4)[positions], _MASK: mask}
    inputs |= {_POSITIONS: positions} if takes_positions else {}
    logits = model(**inputs, use_cache=False, return_dict=True).logits.float()
    after_gap, plain = logits[0, 6], logits[1, 3]
    return bool((after_gap - plain).std() <= _ROUNDING * plain.std())
