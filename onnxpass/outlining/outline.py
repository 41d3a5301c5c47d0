"""Replacing regions by calls to shared functions."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.graph.dead_code import remove_dead
from onnxpass.graph.editing import METADATA_IR_VERSION, detach, replace_values, successor_of
from onnxpass.graph.names import Names
from onnxpass.graph.roles import Roles
from onnxpass.graph.scopes import MODULE_CALL, set_scope
from onnxpass.graph.walking import (
    PINNED,
    all_nodes,
    nested_graphs,
    nested_nodes,
    root_graphs,
    sorted_nodes,
    subgraphs,
)
from onnxpass.modules.regions import Region
from onnxpass.ops.traits import is_standard_op
from onnxpass.outlining.body import Body
from onnxpass.outlining.share import Column, Group, share
from onnxpass.outlining.wiring import Instance, Strictness


@dataclasses.dataclass(frozen=True)
class MadeFunction:
    """One new function. `difference` says why it could not share the first body of its name."""

    name: str
    domain: str
    calls: tuple[str, ...]
    nodes: int
    inputs: tuple[str, ...]
    outputs: int
    attributes: tuple[str, ...]
    difference: str | None


class Outliner:
    """Outlines regions of one model, a level at a time from the inside out."""

    def __init__(
        self, model: ir.Model, *, strictness: Strictness = "parameters", separator: str = "_"
    ) -> None:
        """Start on a model. Further bodies of one name will be called `Name{separator}1` and so on."""
        self.model = model
        self._strictness = strictness
        self.made: list[MadeFunction] = []
        self.functions: list[ir.Function] = []
        self.warnings: list[str] = []
        custom_ops = (
            node.op_type for node in all_nodes(model) if not is_standard_op(node.domain, node.op_type)
        )
        self._function_names = Names(
            (*(f.name for f in model.functions.values()), *custom_ops), separator=separator
        )
        self._value_names = Names.of_values(model)
        self._node_names = Names(node.name for node in all_nodes(model))
        self._input_names: dict[ir.OperatorIdentifier, set[str]] = {}

    def outline(self, regions: Sequence[Region], roles: Roles | None = None) -> dict[Region, ir.Node]:
        """Replace the regions, which must not overlap or make a cycle, and return their calls."""
        roles = roles or Roles(self.model)
        sharing = share(regions, roles, self._strictness)
        instances = [instance for group in sharing.groups for instance in group.instances]
        _refuse_sharded(instances)
        needed = _values_needed_outside(root_graphs(self.model), sharing.groups, roles)
        owners = {graph: root for root in root_graphs(self.model) for graph in nested_graphs(root)}
        read_before = [v for graph in owners for v in graph.initializers.values() if v.uses()]

        calls: dict[Instance, ir.Node] = {}
        successors: dict[ir.Graph, dict[ir.Value, ir.Value]] = {i.region.graph: {} for i in instances}
        for group in sharing.groups:
            outputs = _outputs_of(group, needed)
            function, body = self._add_function(group, outputs, roles, owners[group.template.region.graph])
            for index, instance in enumerate(group.instances):
                graph = instance.region.graph
                returned = [column[index] for column in outputs]
                calls[instance] = self._call(function, body, index, instance, returned, successors[graph])
                owners[graph].opset_imports.setdefault(
                    function.domain, self.model.opset_imports[function.domain]
                )
            self._record(function, group)

        detach(sharing.stand_ins)
        _put_in_place(calls, successors)
        remove_dead(dict.fromkeys(owners[graph] for graph in successors), roles.purity, read_before)
        if calls:
            self.model.ir_version = max(self.model.ir_version, METADATA_IR_VERSION)
        return {instance.region: call for instance, call in calls.items()}

    def _add_function(
        self, group: Group, outputs: Sequence[Column], roles: Roles, owner: ir.Graph
    ) -> tuple[ir.Function, Body]:
        """Build a group's function and add it to the model. `owner` is the graph or body that calls it."""
        region = group.template.region
        imports = self.model.opset_imports | owner.opset_imports
        # TensorRT confuses a body's inputs with equal names in the graphs around it.
        inner_inputs = {
            name for row in group.rows for name in self._input_names.get(row[0].op_identifier(), ())
        }
        names = Names(inner_inputs, outer=self._value_names)
        body = Body(group, outputs, roles, self.model.functions, names, imports.get("", 0))
        domains = {node.domain for node in nested_nodes(body.graph)}
        body.graph.opset_imports.update(
            {domain: imports[domain] for domain in sorted(domains & imports.keys())}
        )
        function = ir.Function(
            region.domain,
            self._function_names.fresh(region.name),
            graph=body.graph,
            attributes=[ir.Attr(name, settings[0].type, None) for name, settings in body.parameters.items()],
        )
        if region.signature is not None:
            function.metadata_props[PINNED] = "true"
        self.model.functions[function.identifier()] = function
        self.model.opset_imports.setdefault(function.domain, 1)
        self._input_names[function.identifier()] = inner_inputs | {
            value.name or "" for value in function.inputs
        }
        return function, body

    def _call(
        self,
        function: ir.Function,
        body: Body,
        index: int,
        instance: Instance,
        returned: Sequence[ir.Value],
        successors: dict[ir.Value, ir.Value],
    ) -> ir.Node:
        """Create the call for one instance, and note in `successors` which values its outputs replace."""
        name = self._node_names.fresh(instance.region.path or function.name)
        outputs = []
        for value in returned:
            outputs.append(successor_of(value))
            producer = value.producer()
            is_in_graph = producer is not None and producer.graph is not None  # A stand-in is not.
            if is_in_graph and producer in instance.core and value not in successors:
                successors[value] = outputs[-1]
            else:
                outputs[-1].name = self._value_names.fresh(f"{name}.unused")
        attributes = [
            ir.Attr(key, settings[index].type, settings[index].value, settings[index].ref_attr_name)
            for key, settings in body.parameters.items()
        ]
        inputs = [column[index] for column in body.inputs]
        call = ir.Node(function.domain, function.name, inputs, attributes, outputs=outputs, name=name)
        set_scope(call, instance.region.scope)
        call.metadata_props[MODULE_CALL] = "true"
        return call

    def _record(self, function: ir.Function, group: Group) -> None:
        self.made.append(
            MadeFunction(
                name=function.name,
                domain=function.domain,
                calls=tuple(instance.region.path for instance in group.instances),
                nodes=len(function),
                inputs=tuple(value.name or "" for value in function.inputs),
                outputs=len(function.outputs),
                attributes=tuple(function.attributes),
                difference=group.difference,
            )
        )
        self.functions.append(function)


def _refuse_sharded(instances: Iterable[Instance]) -> None:
    for instance in instances:
        if any(node.device_configurations for node in instance.core):
            raise PassError(
                f"{instance.region.path!r} has multi-device annotations, which a shared body cannot keep; "
                "make functions before annotating"
            )


def _values_needed_outside(roots: list[ir.Graph], groups: Sequence[Group], roles: Roles) -> set[ir.Value]:
    """Return the values that will still be read once the calls have replaced their regions."""
    inside = {node for group in groups for instance in group.instances for node in instance.core}
    pending: list[ir.Value | None] = [
        value for group in groups for column in (*group.slots, *group.arguments) for value in column
    ]
    graphs = list(roots)
    for graph in graphs:
        pending.extend(graph.outputs)
        for node in graph:
            if node not in inside:
                graphs += subgraphs(node)
                pending += () if roles.purity.is_droppable(node) else node.inputs
    needed = set()
    while pending:
        if (value := pending.pop()) is not None and value not in needed:
            needed.add(value)
            if (producer := value.producer()) is not None and producer not in inside:
                pending += producer.inputs
    return needed


def _outputs_of(group: Group, needed: set[ir.Value]) -> list[Column]:
    """Return a function's outputs: the recorded results, then what any caller uses, final values first."""
    sinks = set(group.template.sinks())
    rows = sorted(
        (row for row in group.rows if row[0] in group.template.core), key=lambda r: r[0] not in sinks
    )
    columns = [column for row in rows for column in zip(*(node.outputs for node in row), strict=True)]
    used = [column for column in columns if not needed.isdisjoint(column) and column not in group.results]
    return group.results + used or columns[:1]


def _put_in_place(
    calls: Mapping[Instance, ir.Node], successors: Mapping[ir.Graph, Mapping[ir.Value, ir.Value]]
) -> None:
    """Replace each region by its call, which takes the place of its last node.

    `successors` maps, for each graph, the regions' values to the calls' outputs that replace them.
    """
    replaced: dict[ir.Graph, list[ir.Node]] = {graph: [] for graph in successors}
    for instance, call in calls.items():
        graph = instance.region.graph
        nodes = [node for node in instance.core if node.graph is graph]
        if nodes:
            graph.insert_after(nodes[-1], call)
        else:
            graph.append(call)
        detach(nodes)
        replaced[graph] += nodes
    for graph, nodes in replaced.items():
        replace_values(graph, successors[graph])
        graph.remove(nodes)
    for graph in successors:
        graph.extend(sorted_nodes(graph))
