"""Rolling runs of calls into loops, so that a compiler sees each block once.

1. `sizes.py` finds which shapes must be equal, and `runs.py` the stretches of calls that repeat.
2. `equal_sizes.py` and `attributes.py` make the calls alike, and `columns.py` sorts their operands.
3. `objections.py` leaves the runs that a loop would get wrong or run too slowly.
4. `weights.py` stacks the weights, `loops.py` builds the loops, and `stacked_state.py` stacks the caches.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Result
from onnxpass.framework.options import Selectors, read_selectors
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.framework.traits import Goal
from onnxpass.graph.builder import Builder
from onnxpass.graph.calls import setting
from onnxpass.graph.dead_code import remove_dead
from onnxpass.graph.editing import METADATA_IR_VERSION, detach, replace_values
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.names import Names
from onnxpass.graph.purity import Purity
from onnxpass.graph.rolled import rolled_loops
from onnxpass.graph.scopes import MODULE_CALL, module_of, scope_of, without_indices
from onnxpass.graph.unrolling import unstack
from onnxpass.graph.walking import all_nodes, sorted_nodes
from onnxpass.modules.selectors import matching_paths, means_auto
from onnxpass.modules.tree import module_tree
from onnxpass.ops.shapes.facts import known
from onnxpass.opsets.conversion import align
from onnxpass.passes.roll.attributes import ConstantAttributes, settings_of
from onnxpass.passes.roll.columns import Columns, inputs_of
from onnxpass.passes.roll.equal_sizes import Change, equal_sizes
from onnxpass.passes.roll.loops import LoopBuilder
from onnxpass.passes.roll.objections import Objections, why_unlike
from onnxpass.passes.roll.runs import Chain, Run
from onnxpass.passes.roll.sizes import Sizes
from onnxpass.passes.roll.stacked_state import stack_state
from onnxpass.passes.roll.weights import WeightStacks
from onnxpass.passes.to_functions import ToFunctions
from onnxpass.rewrite.functions.inlining import find_functions
from onnxpass.targets.registry import consumer_of

_SLOWER = "a loop compiles faster than its layers, and runs somewhat slower; --unroll gives them back"
_MERGED = "sizes that the model's ops force to be equal were made one before the proof"


@dataclasses.dataclass(frozen=True)
class RolledLoop:
    """A loop that stands for the modules from `first` to `last`. `functions` are the calls of its body."""

    op: str
    iterations: int
    functions: tuple[str, ...]
    first: str
    last: str


@dataclasses.dataclass(frozen=True)
class LeftCalls:
    """Calls of one function that stay as they are. `module` has a `*` for the numbers of several."""

    module: str
    calls: int
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class RollReport(ProvedReport):
    """`stacks` has the inputs and outputs that `stack_state` made, each with the names of its rows."""

    loops: tuple[RolledLoop, ...]
    left: tuple[LeftCalls, ...]
    stacks: dict[str, list[str]]

    def summary(self) -> dict[str, object]:
        loops = (
            f"{x.first} to {x.last} as a {x.op} of {x.iterations} x {' + '.join(x.functions)}"
            for x in self.loops
        )
        return {"rolled": tuple(loops)}

    def printed_notes(self) -> list[str]:
        left = (f"{each.module} stays as calls, since {each.reason}" for each in self.left)
        stacks = (f"{name} has {len(rows)} rows: {_listed(rows)}" for name, rows in self.stacks.items())
        return [*left, *stacks, *self.notes]


class Roll(Pass, built_in=True, runs_late=True):
    """Turn each run of calls into one loop over stacked weights, which compiles faster.

    A model without functions gets them first. The result is proved to compute the same.

    Example:
        passes.Roll("layers.1..3")(model)
    """

    select: Annotated[Selectors, "the functions or modules to roll; by default, all that repeat"] = ()
    _: dataclasses.KW_ONLY
    stack_state: Annotated[
        bool, "give the model one input and one output for all layers' keys, and values"
    ] = False

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=self.stack_state, rolls=True)

    def _needs_layers(self) -> bool:
        """A selector adds loops to those that the model has."""
        return False

    def call(self, model: ir.Model) -> Result[RollReport]:
        warnings, is_modified = align(model), False
        if self.stack_state and not rolled_loops(model):
            unstack(model)  # Another pass may have unrolled a model whose caches were stacked.
        if _lacks_layer_functions(model):
            outlined = ToFunctions(self.select if self.select and not model.functions else "auto")(model)
            warnings += outlined.report.warnings
            is_modified = outlined.modified
        model.graph.extend(sorted_nodes(model.graph))
        roller = _Roller(model, self._wanted_calls(model))
        with proved(model) as proof:
            loops = roller.roll()
        stacks = stack_state(model) if self.stack_state else {}
        if not loops and not roller.left and not rolled_loops(model):
            warnings.append("nothing was rolled, since no function is called twice in a row")
        report = RollReport(
            loops=loops,
            left=roller.left,
            stacks=stacks,
            proof=proof,
            notes=(_SLOWER,) * bool(loops) + (_MERGED,) * bool(roller.merged_sizes),
            warnings=tuple(warnings),
        )
        return Result(model, is_modified or bool(loops) or self.stack_state, report)

    def _wanted_calls(self, model: ir.Model) -> Callable[[ir.Node], bool]:
        root, paths, functions = module_tree(model), set[str](), set[ir.OperatorIdentifier]()
        patterns = [pattern.partition("=")[0] for pattern in read_selectors(self.select)]
        if not patterns or any(means_auto(pattern, root) for pattern in patterns):
            return lambda call: True
        for pattern in patterns:
            try:
                paths |= matching_paths(root, [pattern])
            except InputError as error:
                try:
                    functions.update(function.identifier() for function in find_functions(model, [pattern]))
                except InputError:
                    raise error from None
        return lambda call: (
            call.op_identifier() in functions or any(frame.path in paths for frame in scope_of(call))
        )


class _Roller:
    """Finds the runs of one model, and rolls them.

    Attributes:
        merged_sizes: The sizes that calls no longer read, since they equal the first call's.
        left: The calls that repeat and stay.
    """

    def __init__(self, model: ir.Model, is_wanted: Callable[[ir.Node], bool]) -> None:
        self._model, self._is_wanted, self._consumer = model, is_wanted, consumer_of(model)
        self._attributes, self._sizes, self._purity = ConstantAttributes(model), Sizes(model), Purity(model)
        self._objections = Objections(model, self._sizes, self._consumer)
        varies_integers = not self._consumer.needs_fixed_loops
        chain = Chain(model, self._sizes, self._attributes, is_wanted, varies_integers=varies_integers)
        self._runs: list[Run] = []
        self.merged_sizes: list[ir.Value] = []
        reasons: dict[ir.Node, str] = {}
        runs = list(chain.runs())
        self._in_runs = {node for run in runs for nodes in run.iterations for node in nodes}
        for run in runs:
            undoing = _apply(list(equal_sizes(run, self._sizes, model.functions)))
            if reason := self._objections.to(self._columns(run)):
                reasons |= {node: reason for nodes in run.iterations for node in nodes}
                _apply(undoing)
            else:
                self._runs.append(run)
                self.merged_sizes += [value for _, _, value in undoing if value is not None]
        self.left = tuple(self._left_calls(chain, reasons))

    def roll(self) -> tuple[RolledLoop, ...]:
        for run in self._runs:
            self._promote_attributes(run)
        return self._replace(list(map(self._columns, self._runs))) if self._runs else ()

    def _columns(self, run: Run) -> Columns:
        return Columns(run, self._sizes, self._purity, self._in_runs)

    def _promote_attributes(self, run: Run) -> None:
        for calls in zip(*run.iterations, strict=True):
            function = self._model.functions.get(calls[0].op_identifier())
            for name in settings_of(calls[0], function) if function else ():
                if len({attribute_key(known(setting(call, known(function), name))) for call in calls}) > 1:
                    self._attributes.promote(known(function), name)

    def _replace(self, runs: Sequence[Columns]) -> tuple[RolledLoop, ...]:
        model, graph = self._model, self._model.graph
        names, node_names = Names.of_values(model), Names(node.name for node in all_nodes(model))
        weights = WeightStacks(
            graph, (column for run in runs for column in run.weights), Builder(names, node_names)
        )
        read = [value for run in runs for row in run.nodes for column in inputs_of(row) for value in column]
        loops, replacements = [], dict[ir.Value, ir.Value]()
        for run in runs:
            as_scan = self._consumer.prefers_scan and self._objections.keeps_shapes(run)
            loop = LoopBuilder(run, self._sizes, names, node_names).build(
                weights, replacements, as_scan=as_scan
            )
            calls = [row for row in run.nodes if row[0].op_identifier() in model.functions]
            functions = tuple(row[0].op_type for row in calls)
            loops.append(
                RolledLoop(loop.op_type, run.count, functions, _label(calls[0][0]), _label(calls[-1][-1]))
            )
        nodes = [node for run in runs for row in run.nodes for node in row]
        detach(nodes)
        replace_values(graph, replacements)
        graph.remove(nodes)
        weights.serve_other_readers()
        graph.extend(sorted_nodes(graph))
        remove_dead([graph], Purity(model), read)
        model.ir_version = max(model.ir_version, METADATA_IR_VERSION)
        return tuple(loops)

    def _left_calls(self, chain: Chain, reasons: dict[ir.Node, str]) -> Iterator[LeftCalls]:
        rolled = {node for run in self._runs for nodes in run.iterations for node in nodes}
        by_function: dict[ir.OperatorIdentifier, list[ir.Node]] = defaultdict(list)
        for call in chain.links:
            if call.op_identifier() in self._model.functions and self._is_wanted(call):
                by_function[call.op_identifier()].append(call)
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for calls in (calls for calls in by_function.values() if len(calls) > 1):
            for index, call in enumerate(calls):
                if call not in rolled:
                    reason = reasons.get(call) or why_unlike(chain, call, calls[index - 1 if index else 1])
                    groups[without_indices(_label(call)), reason].append(_label(call))
        for (pattern, reason), labels in groups.items():
            yield LeftCalls(pattern if len(labels) > 1 else labels[0], len(labels), reason)


def _lacks_layer_functions(model: ir.Model) -> bool:
    """Whether the model has no functions, or only such as an exporter writes for an op inside a module."""
    if rolled_loops(model):
        return False
    calls = [node for node in model.graph if node.op_identifier() in model.functions]
    node_counts = Counter(scope for node in model.graph if (scope := scope_of(node)))
    return all(node_counts[scope_of(call)] > 1 and MODULE_CALL not in call.metadata_props for call in calls)


def _apply(changes: Sequence[Change]) -> list[Change]:
    """Change operands, and return the changes that undo it."""
    undoing = [(node, index, node.inputs[index]) for node, index, _ in changes]
    for node, index, value in changes:
        node.replace_input_with(index, value)
    return undoing


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:2], "...", names[-1]] if len(names) > 3 else names)


def _label(call: ir.Node) -> str:
    return module_of(call) or call.name or call.op_type
