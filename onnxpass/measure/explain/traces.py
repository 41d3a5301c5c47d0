"""Every value that a model computes on one set of inputs, searchable by its numbers."""

import bisect
import collections
import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.purity import is_random
from onnxpass.graph.scopes import Scope, scope_of
from onnxpass.graph.walking import operands, producers
from onnxpass.measure.compare import (
    FILL_MAGNITUDE,
    Array,
    arrays_in,
    distance,
    is_text,
    rounding_distance,
    typical_magnitude,
    widened,
)
from onnxpass.measure.explain.taken_branches import take_branches
from onnxpass.measure.run.pieces import observe
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds
from onnxpass.ops.shapes.facts import known

_PROBES = 32
_PROBE_WEIGHTS = np.linspace(1, 2, _PROBES)
# How many operands these ops read the elements of. The others give only a shape or a type.
_OPERANDS_READ = {"CastLike": 1, "Shape": 0, "Size": 0}


class Trace:
    """The results of one run of a flattened model. It replaces the model's Ifs by the taken branches.

    What follows from the weights alone is left out: it would double the memory, and a wrong weight is better
    reported at the node that uses it.

    Attributes:
        computed: The traced results of nodes, in the order in which they run.
    """

    def __init__(self, runtime: Runtime, model: ir.Model, feeds: Feeds) -> None:
        inputs = [value for value in model.graph.inputs if value.name in feeds]
        take_branches(runtime, model, feeds)
        self.outputs = list(model.graph.outputs)
        self.computed = list(_varying_results(model.graph, inputs))
        self._data = _depending_on_data(model.graph, inputs)
        self._values = list(dict.fromkeys((*inputs, *self.computed, *self.outputs)))
        self._positions = {value: position for position, value in enumerate(self._values)}
        self._results = Spill[ir.Value]()
        self._sizes: dict[ir.Value, int] = {}
        # For each number of elements, the sums of `_probes` with their values' positions, sorted.
        self._by_size: dict[int, list[tuple[float, int]]] = collections.defaultdict(list)
        for value, result in _results(runtime, model, feeds, self._values):
            self._results[value] = result
            self._sizes[value] = result.size
            self._by_size[result.size].append((float(_probes(result).sum()), self._positions[value]))
        for entries in self._by_size.values():
            entries.sort()

    def knows(self, value: ir.Value) -> bool:
        """Whether the value was traced."""
        return value in self._results

    def result(self, value: ir.Value) -> Array:
        result: Array = self._results[value]
        return result

    def size(self, value: ir.Value) -> int:
        return self._sizes[value]

    def position(self, value: ir.Value) -> int:
        """Return the value's place in the order of the run."""
        return self._positions[value]

    def carries_data(self, value: ir.Value) -> bool:
        """Whether the value depends on the inputs' elements, and not just on their shapes."""
        return value in self._data

    def node(self, value: ir.Value) -> ir.Node:
        """Return the producer of a computed value."""
        node = value.producer()
        assert node is not None
        return node

    def origin(self, value: ir.Value) -> tuple[str | None, str | None]:
        """Return the module path and the op type of the value's producer."""
        node = value.producer()
        scope = scope_of(node) if node else ()
        return scope[-1].path if scope else None, node.op_type if node else None

    def operands(self, value: ir.Value) -> list[ir.Value]:
        """Return the traced operands of the value's producer."""
        node = value.producer()
        return [operand for operand in (operands(node) if node else ()) if operand and self.knows(operand)]

    def computed_operands(self, value: ir.Value) -> list[ir.Value]:
        return [operand for operand in self.operands(value) if operand.producer()]

    def repeats_operand(self, value: ir.Value) -> bool:
        """Whether the value's producer was a no-op on these inputs."""
        return any(
            distance(self.result(operand), self.result(value)) == 0 for operand in self.operands(value)
        )

    def same_operand(self, value: ir.Value, other: "Trace", partner: ir.Value) -> bool:
        """Whether the value may hold the same numbers as `partner` in the other trace. Unknown ones may."""
        a, b = self._numbers(value), other._numbers(partner)
        return a is None or b is None or distance(a, b) <= rounding_distance(a)

    def scope(self, node: ir.Node) -> Scope:
        """Return the node's scope or, where a rewrite lost it, that of the nearest node before it."""
        pending = [node]
        seen = {node}
        for current in pending:
            if scope := scope_of(current):
                return scope
            pending.extend(producer for producer in producers(current) if producer not in seen)
            seen.update(producers(current))
        return ()

    def find(self, result: Array, tolerance: float) -> ir.Value | None:
        """Return the first value whose numbers are within the tolerance of these."""
        entries = self._by_size.get(result.size, [])
        probes = _probes(result)
        scale = 0.0 if is_text(result) else min(typical_magnitude(result), FILL_MAGNITUDE)
        slack = tolerance * (np.abs(probes).sum() + scale * _PROBE_WEIGHTS.sum())
        low = bisect.bisect_left(entries, (probes.sum() - slack,))
        high = bisect.bisect_right(entries, (probes.sum() + slack, math.inf))
        near = (self._values[position] for position in sorted(position for _, position in entries[low:high]))
        return next((value for value in near if distance(result, self._results[value]) <= tolerance), None)

    def _numbers(self, value: ir.Value) -> Array | None:
        tensor = constant_value(value)
        if tensor is not None:
            return tensor.numpy()
        return self.result(value) if self.knows(value) else None


def _varying_results(graph: ir.Graph, inputs: Iterable[ir.Value]) -> Iterator[ir.Value]:
    """Yield the used results that depend on the inputs or on a random op, and the computed outputs."""
    varying = set(inputs)
    for node in graph:
        gives_output = any(value.is_graph_output() for value in node.outputs)
        if gives_output or is_random(node) or not varying.isdisjoint(operands(node)):
            varying.update(node.outputs)
            yield from (value for value in node.outputs if value.uses() or value.is_graph_output())


def _depending_on_data(graph: ir.Graph, inputs: Iterable[ir.Value]) -> set[ir.Value]:
    """Return the values that depend on the inputs' elements or on a random op."""
    found = set(inputs)
    for node in graph:
        if is_random(node) or not found.isdisjoint(operands(node)[: _OPERANDS_READ.get(node.op_type)]):
            found.update(node.outputs)
    return found


def _probes(result: Array) -> Array:
    """Return a few weighted elements of the array. Arrays that are close have close sums of these."""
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
        result = feeds[value.name or ""] if value.name in feeds else known(value.const_value).numpy()
        yield value, _as_array(result)


def _as_array(result: object) -> Array:
    """Return a tensor as it is, and a sequence's tensors joined in one row."""
    arrays = arrays_in(result)
    return arrays[0] if len(arrays) == 1 else np.concatenate([a.reshape(-1) for a in arrays] or [np.zeros(0)])
