"""Every value that a model computes on one set of inputs, searchable by its numbers."""

import bisect
import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.graph.branches import hoist_branch, taken_branch
from onnxpass.graph.constants import constant_value
from onnxpass.graph.editing import detach, replace_values
from onnxpass.graph.names import Names
from onnxpass.graph.purity import is_random
from onnxpass.graph.scopes import Scope, scope_of, set_scope
from onnxpass.graph.walking import operands, producers
from onnxpass.measure.compare import (
    FILL_MAGNITUDE,
    Array,
    arrays_in,
    default_rtol,
    is_text,
    stretches,
    typical_magnitude,
    widened,
)
from onnxpass.measure.run.pieces import observe
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds
from onnxpass.ops.shapes.facts import known

_PROBES = 32
_PROBE_WEIGHTS = np.linspace(1, 2, _PROBES)
# How many operands these ops read the elements of. The others give only a shape or a type.
_OPERANDS_READ = {"CastLike": 1, "Shape": 0, "Size": 0}


def rounding(result: Array, working_rtol: float) -> float:
    """The distance up to which a value is taken to be the same, but for rounding."""
    rtol = default_rtol(result.dtype)
    return rtol and max(rtol, working_rtol)


@np.errstate(all="ignore")
def distance(a: Array, b: Array) -> float:
    """The largest difference of two elements, relative to their size. The shapes do not matter."""
    if a.size != b.size:
        return math.inf
    if is_text(a) or is_text(b):
        return 0.0 if np.array_equal(a.reshape(-1), b.reshape(-1)) else math.inf
    if (a.dtype.kind == "c") != (b.dtype.kind == "c"):
        return math.inf
    largest, typical = 0.0, typical_magnitude(a)
    for old, new in zip(stretches(a), stretches(b), strict=True):
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
        errors = np.abs(old - new)[differs] / (np.abs(old[differs]) + typical)
        largest = max(largest, float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max(initial=0)))
    return largest


class Trace:
    """Runs a flattened model, which it takes over, with each If replaced by the branch that is taken.

    What follows from the weights alone is left out: it would double the memory, and a wrong weight is better
    reported at the node that uses it.
    """

    def __init__(self, runtime: Runtime, model: ir.Model, feeds: Feeds) -> None:
        graph = model.graph
        inputs = [value for value in graph.inputs if value.name in feeds]
        take_branches(runtime, model, feeds)
        self.outputs = list(graph.outputs)
        self.computed: list[ir.Value] = []
        self._data, varying = set(inputs), set(inputs)
        for node in graph:
            reads = operands(node)
            if (
                is_random(node)
                or not varying.isdisjoint(reads)
                or any(v.is_graph_output() for v in node.outputs)
            ):
                varying.update(node.outputs)
                self.computed.extend(
                    value for value in node.outputs if value.uses() or value.is_graph_output()
                )
            if is_random(node) or not self._data.isdisjoint(reads[: _OPERANDS_READ.get(node.op_type)]):
                self._data.update(node.outputs)
        values = list(dict.fromkeys((*inputs, *self.computed, *self.outputs)))
        self._positions = {value: position for position, value in enumerate(values)}
        self._results, self._sizes = Spill[ir.Value](), dict[ir.Value, int]()
        self._by_size: dict[int, list[tuple[float, int]]] = collections.defaultdict(list)
        for value, result in _results(runtime, model, feeds, self._positions):
            self._results[value] = result
            self._sizes[value] = result.size
            self._by_size[result.size].append((float(_probes(result).sum()), self._positions[value]))
        for entries in self._by_size.values():
            entries.sort()
        self._values = values

    def knows(self, value: ir.Value) -> bool:
        return value in self._results

    def result(self, value: ir.Value) -> Array:
        result: Array = self._results[value]
        return result

    def size(self, value: ir.Value) -> int:
        return self._sizes[value]

    def position(self, value: ir.Value) -> int:
        return self._positions[value]

    def carries_data(self, value: ir.Value) -> bool:
        """Whether the value depends on the inputs' elements, and not just on their shapes."""
        return value in self._data

    def node(self, value: ir.Value) -> ir.Node:
        node = value.producer()
        assert node is not None
        return node

    def origin(self, value: ir.Value) -> tuple[str | None, str | None]:
        """The module and the op that make the value."""
        node = value.producer()
        scope = scope_of(node) if node else ()
        return scope[-1].path if scope else None, node.op_type if node else None

    def operands(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [operand for operand in (operands(node) if node else ()) if operand and self.knows(operand)]

    def computed_operands(self, value: ir.Value) -> list[ir.Value]:
        return [operand for operand in self.operands(value) if operand.producer()]

    def repeats_operand(self, value: ir.Value) -> bool:
        return any(
            distance(self.result(operand), self.result(value)) == 0 for operand in self.operands(value)
        )

    def same_operand(self, value: ir.Value, other: "Trace", partner: ir.Value) -> bool:
        """False only if the two are known to hold other numbers."""
        a, b = self._numbers(value), other._numbers(partner)
        return a is None or b is None or distance(a, b) <= rounding(a, 0)

    def scope(self, node: ir.Node) -> Scope:
        """The node's scope or, where a rewrite lost it, that of the nearest node before it."""
        pending, seen = [node], {node}
        for current in pending:
            if scope := scope_of(current):
                return scope
            pending.extend(producer for producer in producers(current) if producer not in seen)
            seen.update(producers(current))
        return ()

    def find(self, result: Array, tolerance: float) -> ir.Value | None:
        """The first value with these numbers."""
        entries, probes = self._by_size.get(result.size, []), _probes(result)
        scale = 0.0 if is_text(result) else min(typical_magnitude(result), FILL_MAGNITUDE)
        key, slack = probes.sum(), tolerance * (np.abs(probes).sum() + scale * _PROBE_WEIGHTS.sum())
        low, high = (
            bisect.bisect_left(entries, (key - slack,)),
            bisect.bisect_right(entries, (key + slack, math.inf)),
        )
        near = (self._values[position] for position in sorted(position for _, position in entries[low:high]))
        return next((value for value in near if distance(result, self._results[value]) <= tolerance), None)

    def _numbers(self, value: ir.Value) -> Array | None:
        tensor = constant_value(value)
        if tensor is not None:
            return tensor.numpy()
        return self.result(value) if self.knows(value) else None


def _probes(result: Array) -> Array:
    """A few weighted elements. Arrays that are close have close sums of these."""
    if is_text(result) or not result.size:
        return np.zeros(1)
    picked = widened(result.reshape(-1)[np.linspace(0, result.size - 1, _PROBES).astype(int)])[:_PROBES]
    return np.asarray(np.clip(np.nan_to_num(picked), -FILL_MAGNITUDE, FILL_MAGNITUDE) * _PROBE_WEIGHTS)


def _results(
    runtime: Runtime, model: ir.Model, feeds: Feeds, wanted: Iterable[ir.Value]
) -> Iterator[tuple[ir.Value, Array]]:
    """Yield the arrays of these values, a piece of the model at a time."""
    pending = dict.fromkeys(wanted)
    for _, arrays in observe(runtime, model, [feeds]):
        for value in [value for value in arrays if value in pending]:
            del pending[value]
            yield value, _as_array(arrays[value])
    for value in pending:  # An input that nothing reads, or a weight that is an output.
        yield (
            value,
            _as_array(feeds[value.name or ""] if value.name in feeds else known(value.const_value).numpy()),
        )


def _fetch(runtime: Runtime, model: ir.Model, feeds: Feeds, values: list[Any]) -> list[Array]:
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend(v for v in dict.fromkeys(values) if not v.is_graph_output() and v.name not in feeds)
    (results,) = runtime.run(model, [feeds])
    while len(outputs) > count:
        outputs.pop()
    return [_as_array(feeds[v.name] if v.name in feeds else results[v.name]) for v in values]


def _as_array(result: object) -> Array:
    arrays = arrays_in(result)
    return arrays[0] if len(arrays) == 1 else np.concatenate([a.reshape(-1) for a in arrays] or [np.zeros(0)])


def take_branches(runtime: Runtime, model: ir.Model, feeds: Feeds) -> None:
    """Replace each If of the main graph by the branch that these inputs take."""
    while branching := [node for node in model.graph if node.op_type == "If" and not node.domain]:
        conditions = _fetch(runtime, model, feeds, [node.inputs[0] for node in branching])
        names = Names.of_values(model)
        for node, condition in zip(branching, conditions, strict=True):
            _take_branch(model.graph, node, known(taken_branch(node, bool(condition.all()))), names)


def _take_branch(graph: ir.Graph, node: ir.Node, branch: ir.Graph, names: Names) -> None:
    def move_weight(weight: ir.Value) -> ir.Value:
        del branch.initializers[weight.name or ""]
        weight.name = names.fresh(weight.name or "")
        graph.register_initializer(weight)
        return weight

    for inner in branch:
        for value in (value for value in inner.outputs if value.name):
            value.name = names.fresh(value.name or "")
        if len(scope_of(inner)) < len(scope_of(node)):
            set_scope(inner, scope_of(node))
    _, results = hoist_branch(node, branch, move_weight)
    copies = [
        ir.Node("", "Identity", [result], metadata_props=dict(node.metadata_props)) for result in results
    ]
    for copy, value in zip(copies, node.outputs, strict=True):
        copy.outputs[0].name, copy.outputs[0].type = value.name, value.type
    graph.insert_before(node, copies)
    replace_values(graph, {value: copy.outputs[0] for copy, value in zip(copies, node.outputs, strict=True)})
    detach([node])
    graph.remove(node)
