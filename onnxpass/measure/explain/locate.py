"""Finding the first node at which two models differ.

Both are run with every value exposed. Passes rename, fuse and drop values, so values are paired by their
numbers first: a value has a *match* if the other model computes the same numbers anywhere, up to rounding.

1. Walk back from the outputs through the values without a match. These are the *suspects*. A harmless rewrite
   is not among them, since the values after it have matches again.
2. Take the first suspect that depends on the inputs' data and has a *counterpart*: a value of the other model
   with the same origin. That is where the fault first shows.
3. While the two nodes have the same op and a pair of their operands differs enough to explain their
   difference, step back to that pair. This reaches a fault in a mask or a table that many layers share.
"""

import collections
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnxpass.graph.fingerprints import node_key
from onnxpass.graph.scopes import Scope, scope_of, source_line
from onnxpass.graph.walking import all_nodes, operands, subgraphs
from onnxpass.measure.compare import compare, distance, rounding_distance
from onnxpass.measure.explain.traces import Trace
from onnxpass.measure.report import Difference
from onnxpass.measure.run.flattening import FUNCTION, NAME_IN_FUNCTION
from onnxpass.measure.run.runtime import Runtime, RuntimeFailure
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Feeds
from onnxpass.ops.traits import PERMUTES

Side = Literal["first", "second"]
Suspects = dict[ir.Value, None]

# A difference explains one that is up to this many times larger.
_GAIN = 10
_NODE_IN_MESSAGE = re.compile(r"Name:'([^']+)'|[Nn]ode \(([^)]+)\)|node with name '([^']+)'")


class _Pair(NamedTuple):
    """A value of the first model, and one of the second."""

    old: ir.Value
    new: ir.Value


def first_difference(
    runtime: Runtime, models: Sequence[ir.Model], feeds: Sequence[Feeds], working_rtol: float
) -> Difference | None:
    """Return where the second model departs from the first on these inputs, if that can be found."""
    try:
        old, new = (Trace(runtime, model, given) for model, given in zip(models, feeds, strict=True))
    except RuntimeFailure:
        return None
    return _DifferenceSearch(old, new, working_rtol).run()


def failing_node(runtime: Runtime, subject: Subject, feeds: Sequence[Feeds]) -> Difference | None:
    """Return the node at which the second model fails.

    A flattened copy runs again for this, since onnxruntime renames the nodes that it inlines itself.
    """
    model = subject.runnable(runtime)
    try:
        runtime.run(model, feeds)
    except RuntimeFailure as failure:
        names = {name for groups in _NODE_IN_MESSAGE.findall(str(failure)) for name in groups if name}
        for node in all_nodes(model):
            if node.name in names:
                return difference_at("second", node, scope_of(node), "onnxruntime fails here")
    return None


class _DifferenceSearch:
    """The search that this module's docstring describes, over the traces of two models."""

    def __init__(self, old: Trace, new: Trace, working_rtol: float) -> None:
        self._old, self._new = old, new
        self._working_rtol = working_rtol
        outputs = [_Pair(*pair) for pair in zip(old.outputs, new.outputs, strict=True)]
        # With tolerances below rounding, rounding is the difference that the user asks about.
        self._ceiling = max(map(self._distance, outputs), default=0.0) / _GAIN
        self._wrong = [pair for pair in outputs if self._distance(pair) > self._noise(pair.old, old)]

    def run(self) -> Difference | None:
        if not self._wrong:
            return None
        old_suspects = self._suspects(self._old, self._new, [pair.old for pair in self._wrong])
        new_suspects = self._suspects(self._new, self._old, [pair.new for pair in self._wrong])
        pairs = [*self._counterparts(old_suspects, new_suspects), *self._wrong]
        pair = min(pairs, key=lambda p: (not self._old.carries_data(p.old), self._old.position(p.old)))
        while earlier := self._explanation(pair):
            pair = earlier
        return self._blame(pair, old_suspects, new_suspects)

    def _distance(self, pair: _Pair) -> float:
        return distance(self._old.result(pair.old), self._new.result(pair.new))

    def _noise(self, value: ir.Value, trace: Trace) -> float:
        """Return the distance from this value that still counts as rounding."""
        return min(rounding_distance(trace.result(value), self._working_rtol), self._ceiling)

    def _has_match(self, value: ir.Value, trace: Trace, other: Trace) -> bool:
        return other.find(trace.result(value), self._noise(value, trace)) is not None

    def _suspects(self, trace: Trace, other: Trace, outputs: list[ir.Value]) -> Suspects:
        """Return the outputs and the unmatched values that lead to them, in the order in which they run."""
        pending = list(outputs)
        seen = set(outputs)
        for value in pending:
            for operand in trace.computed_operands(value):
                if operand not in seen:
                    seen.add(operand)
                    if not self._has_match(operand, trace, other):
                        pending.append(operand)
        return dict.fromkeys(sorted(pending, key=trace.position))

    def _counterparts(self, old: Suspects, new: Suspects) -> Iterator[_Pair]:
        """Yield the pairs of values of one origin that differ, and of which at least one is a suspect."""
        new_keys = self._keys(self._new)
        for key, value in self._keys(self._old).items():
            if key in new_keys and (value in old or new_keys[key] in new):
                pair = _Pair(value, new_keys[key])
                differs = self._distance(pair) > self._noise(value, self._old)
                if differs and self._is_plausible(pair, old, new):
                    yield pair
        # Without names or scopes: suspects that the same op computes from the same numbers.
        frontier = {self._sources(value, self._old): value for value in reversed(old)}
        for value in new:
            sources = self._sources(value, self._new)
            if sources and sources in frontier:
                yield _Pair(frontier[sources], value)

    def _is_plausible(self, pair: _Pair, old: Suspects, new: Suspects) -> bool:
        """Whether each value is a suspect or a no-op's result. Any other has its counterpart elsewhere."""
        sides = ((pair.old, self._old, old), (pair.new, self._new, new))
        return all(value in suspects or trace.repeats_operand(value) for value, trace, suspects in sides)

    def _keys(self, trace: Trace) -> dict[Hashable, ir.Value]:
        """Index the values by origin: by name, and by their place among the same ops of their module."""
        keys: dict[Hashable, ir.Value] = {}
        alike: dict[Hashable, list[ir.Value]] = collections.defaultdict(list)
        for value in trace.computed:
            node = trace.node(value)
            scope = scope_of(node)
            if scope:
                keys["name", value.name, scope[-1].path] = value
                alike[scope[-1].path, node.op_type, value.index()].append(value)
            else:
                keys["name", value.name, trace.size(value)] = value
        for key, values in alike.items():
            keys |= {("place", key, len(values), place): value for place, value in enumerate(values)}
        return keys

    def _sources(self, value: ir.Value, trace: Trace) -> Hashable:
        """Return a key of the value's op and its operands' matches in the first model, if all have one."""
        data = [operand for operand in trace.operands(value) if trace.carries_data(operand)]
        matches = [self._old.find(trace.result(operand), self._noise(operand, trace)) for operand in data]
        if not matches or None in matches:
            return None
        return frozenset(matches), trace.origin(value), trace.size(value)

    def _operand_pairs(self, pair: _Pair) -> list[_Pair] | None:
        """Return the producers' operands in pairs, or None unless the producers have the same op."""
        old, new = pair.old.producer(), pair.new.producer()
        if (
            old is None
            or new is None
            or old.op_type != new.op_type
            or len(operands(old)) != len(operands(new))
        ):
            return None
        orders = [operands(new), operands(new)[::-1]] if old.op_type in ("Add", "Mul") else [operands(new)]
        pairings = [[_Pair(a, b) for a, b in zip(operands(old), o, strict=True) if a and b] for o in orders]
        return max(pairings, key=lambda pairs: sum(map(self._agreement, pairs)))

    def _agreement(self, pair: _Pair) -> int:
        """Rate a pairing of operands: 2 for equal numbers, 1 if both or neither were traced, else 0."""
        if self._old.knows(pair.old) and self._new.knows(pair.new):
            return 1 + (self._distance(pair) <= self._noise(pair.old, self._old))
        return self._old.knows(pair.old) == self._new.knows(pair.new)

    def _explanation(self, pair: _Pair) -> _Pair | None:
        """Return the pair of operands whose difference accounts for that of the results, if there is one."""
        pairs = self._operand_pairs(pair) or []
        pairs = [p for p in pairs if self._old.knows(p.old) and self._new.knows(p.new)]
        least = self._distance(pair) / _GAIN
        for earlier in sorted(pairs, key=lambda p: not self._old.carries_data(p.old)):
            if self._distance(earlier) <= min(least, self._noise(earlier.old, self._old)):
                continue
            is_lost = not self._has_match(earlier.old, self._old, self._new)
            is_new = not self._has_match(earlier.new, self._new, self._old)
            same_node = self._old.origin(earlier.old) == self._new.origin(earlier.new)
            # Otherwise both values are right, and this node reads the wrong one.
            if is_lost or is_new or same_node:
                return earlier
        return None

    def _blame(self, pair: _Pair, old: Suspects, new: Suspects) -> Difference | None:
        """Describe the node that is at fault for the difference between the pair's values."""
        before, after = pair.old.producer(), pair.new.producer()
        error = compare(self._old.result(pair.old), self._new.result(pair.new))
        start = pair
        if self._operand_pairs(pair) is None:
            # In a rewritten stretch nothing pairs up, so the fault is somewhere from its first step on.
            start = _Pair(_first_step(pair.old, self._old, old), _first_step(pair.new, self._new, new))
            if after is None or self._is_dropped(start):
                lost = start.old.producer()
                if lost is None:
                    return None
                cause = "the second model lacks this step"
                return difference_at("first", lost, self._old.scope(lost), cause, error.max_abs_error)
        node = self._new.node(start.new)
        scope = scope_of(node) or (scope_of(before) if before else ()) or self._new.scope(node)
        cause = self._cause(start.old.producer(), node)
        return difference_at("second", node, scope, error.mismatch or cause, error.max_abs_error)

    def _is_dropped(self, start: _Pair) -> bool:
        """Whether the first model's node at `start` has no counterpart in the second.

        That is so if the second's node there is right, or is another op in another module.
        """
        if self._has_match(start.old, self._old, self._new):
            return False
        if self._has_match(start.new, self._new, self._old):
            return not self._new.repeats_operand(start.new)
        old_module, old_op = self._old.origin(start.old)
        new_module, new_op = self._new.origin(start.new)
        return old_op != new_op and new_module is not None and old_module not in (None, new_module)

    def _cause(self, before: ir.Node | None, after: ir.Node) -> str:
        """Say in words how the second model's node differs from the first one's."""
        if before is None or before.op_type != after.op_type:
            return f"the first model has {before.op_type if before else 'no node'} here"
        if subgraphs(after):
            return "its subgraph gives another result"
        if changed := self._changed_operand(before, after):
            return changed
        if node_key(before) != node_key(after):
            return "its attributes differ"
        weights = [repr(v.name) for v in after.inputs if v is not None and not self._new.knows(v)]
        return (
            f"its other inputs agree, so suspect {' and '.join(weights)}" if weights else "its inputs differ"
        )

    def _changed_operand(self, before: ir.Node, after: ir.Node) -> str | None:
        for old, new in zip(before.inputs, after.inputs, strict=False):
            if old is not None and new is not None and not self._old.same_operand(old, self._new, new):
                renamed = f" than from {old.name!r}" if old.name != new.name else ""
                return f"it reads other numbers from {new.name!r}{renamed}"
        return None


def _first_step(value: ir.Value, trace: Trace, suspects: Suspects) -> ir.Value:
    """Return the earliest suspect on the way to `value` that does more than permute elements."""
    first = value
    while earlier := [v for v in trace.computed_operands(value) if v in suspects and trace.carries_data(v)]:
        value = earlier[0]
        first = first if trace.node(value).op_type in PERMUTES else value
    return first


def difference_at(
    side: Side, node: ir.Node, scope: Scope, cause: str, error: float | None = None
) -> Difference:
    """Return the report of a difference at a node of a flattened model."""
    name = node.metadata_props.get(NAME_IN_FUNCTION, node.name)
    return Difference(
        model=side,
        node=name or next((value.name or "" for value in node.outputs), ""),
        op_type=node.op_type,
        module=scope[-1].path if scope else None,
        module_class=(scope[-1].class_name or None) if scope else None,
        function=node.metadata_props.get(FUNCTION),
        source=source_line(node),
        cause=cause,
        max_abs_error=error,
    )
