"""Outlining the nodes between each pair of markers into a function, innermost calls first.

The markers give the order of the inputs and outputs, unused arguments included.

    Mark(x, mask);  a = MatMul(x, w);  y = Relu(a);  Mark(x, mask, y)   ->   y = Block(x, mask, w)
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxpass.exporter.functions import markers
from onnxpass.exporter.functions.markers import ARGUMENT, RESULT, RETURNED_STATE, STATE
from onnxpass.exporter.functions.selection import SelectedModule, annotated_members
from onnxpass.framework.proof import proved
from onnxpass.graph.dead_code import remove_dead
from onnxpass.graph.names import Names
from onnxpass.graph.purity import Purity
from onnxpass.graph.scopes import Frame, Scope, scope_of
from onnxpass.graph.walking import nested_graphs, nested_nodes, operands, subgraphs
from onnxpass.modules.regions import CallSignature, Region
from onnxpass.outlining.outline import Outliner

_INDEX = re.compile(r"\.\d+(?=\.|$)")


@dataclasses.dataclass(eq=False)
class MarkedCall:
    """The nodes between an opening and a closing marker. `own_nodes` excludes those of nested calls."""

    path: str
    graph: ir.Graph
    opening: ir.Node
    closing: ir.Node | None = None
    own_nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    inner: list["MarkedCall"] = dataclasses.field(default_factory=list)

    def nodes(self) -> Iterator[ir.Node]:
        yield from self.own_nodes
        for call in self.inner:
            yield from call.nodes()

    def height(self) -> int:
        """Return the number of levels of calls in this one, itself included."""
        return 1 + max((call.height() for call in self.inner), default=0)


def recorded_at(mark: ir.Node | None, *kinds: str) -> list[markers.Recorded]:
    """Return the tensors of these kinds that a marker recorded."""
    recorded = markers.recorded_tensors(mark.attributes["labels"].as_string(), mark.inputs) if mark else []
    return [item for item in recorded if item.kind in kinds]


def recorded_calls(graph: ir.Graph) -> list[MarkedCall]:
    """Return the calls in the graph and its subgraphs, in the order in which they return."""
    calls: list[MarkedCall] = []
    stack: list[MarkedCall] = []
    for node in graph:
        if not markers.is_mark(node):
            inside = [call for inner in subgraphs(node) for call in recorded_calls(inner)]
            calls += inside
            if stack:
                stack[-1].own_nodes.append(node)
                stack[-1].inner += _outermost(inside)
            continue
        path = node.attributes["path"].as_string()
        if not node.attributes["closes"].as_int():
            stack.append(MarkedCall(path, graph, node))
            continue
        while stack[-1].path != path:  # Its forward raised, and its caller went on.
            abandoned = stack.pop()
            stack[-1].own_nodes += abandoned.own_nodes
            stack[-1].inner += abandoned.inner
        calls.append(stack.pop())
        calls[-1].closing = node
        if stack:
            stack[-1].inner.append(calls[-1])
    return calls


def form_functions(model: ir.Model, selected: Mapping[str, SelectedModule]) -> set[str]:
    """Outline each recorded call and remove the markers. Return the paths that got a function."""
    levels: dict[int, list[_PendingCall]] = {}
    for call in recorded_calls(model.graph):
        if call.path in selected and _has_real_nodes(call, selected[call.path]):
            levels.setdefault(call.height(), []).append(_PendingCall(call, selected[call.path]))
    calls = list(itertools.chain.from_iterable(levels.values()))
    holders = {pending.holder for pending in calls}
    markers.remove_marks(
        [node for node in nested_nodes(model.graph) if markers.is_mark(node) and node not in holders]
    )
    model.opset_imports.pop(markers.DOMAIN, None)

    outliner = Outliner(model, separator=".")
    for _, level in sorted(levels.items()):
        _outline(model, outliner, level)
    remove_dead([model.graph], Purity(model), list(model.graph.initializers.values()))
    return {pending.call.path for pending in calls}


def _outline(model: ir.Model, outliner: Outliner, calls: Sequence["_PendingCall"]) -> None:
    """Outline calls of one height. Each one's new node then counts among the nodes of its caller."""
    places = {node: place for graph in nested_graphs(model.graph) for place, node in enumerate(graph)}
    regions = [pending.region(places) for pending in calls]
    markers.remove_marks([pending.holder for pending in calls])
    with proved(model):
        made = outliner.outline(regions)
    for pending, region in zip(calls, regions, strict=True):
        if region in made:
            pending.call.own_nodes.append(made[region])


class _PendingCall:
    """A call that is not yet outlined. Its closing marker keeps the signature's values as inputs.

    Outlining an inner call replaces values and drops dead nodes. As inputs of a node, the signature's values
    follow those replacements, and an argument that nothing else reads stays.
    """

    def __init__(self, call: MarkedCall, selected: SelectedModule) -> None:
        assert call.closing is not None
        self.call = call
        self.holder = call.closing
        self._selected = selected
        self._scope = _scope(call, selected)
        arguments, results = _signature(call)
        self._names = list(arguments)
        values = [*arguments.values(), *results]
        self.holder.resize_inputs(len(values))
        for index, value in enumerate(values):
            self.holder.replace_input_with(index, value)

    def region(self, places: Mapping[ir.Node, int]) -> Region:
        call, selected = self.call, self._selected
        values = [value for value in self.holder.inputs if value is not None]
        arguments = dict(zip(self._names, values, strict=False))
        signature = CallSignature(arguments, values[len(arguments) :], annotated_members(selected.module))
        nodes = sorted((node for node in call.nodes() if node.graph is call.graph), key=places.__getitem__)
        return Region(call.graph, self._scope, nodes, selected.name, selected.domain, signature)


def _signature(call: MarkedCall) -> tuple[dict[str, ir.Value], list[ir.Value]]:
    """Return a call's arguments by name, and its results, which include the arguments that it edited.

    Of a cache, only the tensors that the call reads or produces count, so that all layers are alike.
    """
    nodes = set(call.nodes())
    read = {value for node in nodes for value in operands(node)}
    passed = recorded_at(call.opening, ARGUMENT, STATE)
    names = Names()
    arguments = {}
    for kind, name, value in passed:
        if kind == ARGUMENT or value in read:
            arguments[names.fresh(name if kind == ARGUMENT else _INDEX.sub("", name))] = value

    returned = recorded_at(call.closing, RESULT, RETURNED_STATE)
    results = [value for kind, _, value in returned if kind == RESULT or value.producer() in nodes]
    for _, _, value in recorded_at(call.closing, ARGUMENT, STATE):
        if value.producer() in nodes and value not in results:
            results.append(value)
    return arguments, results


def _has_real_nodes(call: MarkedCall, selected: SelectedModule) -> bool:
    """Whether the call computes enough to become a function.

    An Identity alone, as from Dropout in eval mode, counts only in a plugin or a user's class selected by
    name.
    """
    is_placeholder = selected.is_plugin or (selected.is_named and not selected.domain.startswith("torch."))
    idle = ("Constant",) if is_placeholder else ("Constant", "Identity")
    return any(node.domain != "" or node.op_type not in idle for node in call.nodes())


def _scope(call: MarkedCall, selected: SelectedModule) -> Scope:
    """Return the call's scope, which ends in the selected module."""
    scope = scope_of(call.opening)
    if scope and scope[-1].path == call.path:
        return scope
    kind = type(selected.module)
    return (*scope, Frame(call.path, f"{kind.__module__}.{kind.__qualname__}"))


def _outermost(calls: Sequence[MarkedCall]) -> list[MarkedCall]:
    inner = {inner for call in calls for inner in call.inner}
    return [call for call in calls if call not in inner]
