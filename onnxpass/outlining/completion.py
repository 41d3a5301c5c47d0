"""Giving an instance back the nodes that were pruned because nothing read one of its outputs.

The last layer of a stack often differs from the others only in that. With stand-ins for those nodes, copied
from a template instance, it can share their body, and computes an output that goes unused.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.calls import references_of
from onnxpass.graph.roles import Roles
from onnxpass.graph.scopes import absolute_scope, relative_scope, scope_of, set_scope
from onnxpass.graph.walking import subgraphs
from onnxpass.ops.traits import MOVES
from onnxpass.outlining.wiring import Instance, Wiring

# A stand-in must not fail where the model ran before. These accept a tensor of any shape...
_ANY_SHAPE = frozenset(
    "Abs Cast DynamicQuantizeLinear Erf Exp Gelu Identity Neg Relu Shape Sigmoid Size Sqrt Tanh".split()
)
# ...these accept what has their template's shapes, and give its shapes again, whatever the numbers...
_ONLY_DATA_OPERANDS = frozenset("Add Concat Einsum Gemm MatMul Max Min Mul Pow Sub Sum Where".split())
# ...and so do these, if only their first operand varies. NonZero and Range are among those that do not.
_ONE_DATA_OPERAND = MOVES | frozenset(
    """And ArgMax ArgMin AveragePool Ceil Clip Cos CumSum DequantizeLinear Div Elu Equal Floor
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log LogSoftmax LpNormalization MaxPool Mish Not Or Pad QuantizeLinear Reciprocal ReduceL1
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Resize Round Selu Sign Sin Softmax Softplus
    Swish TopK Trilu""".split()
)  # fmt: skip


def complete_instances(groups: Sequence[Sequence[Instance]], wiring: Wiring) -> list[ir.Node]:
    """Add the missing nodes to each instance that equals the first part of a larger one. Return them."""
    outputs = _outputs_by_expression([group[0] for group in groups], wiring)
    stand_ins: list[ir.Node] = []
    for instance in (instance for group in groups for instance in group):
        trees = wiring.trees(instance)
        sinks = set(instance.sinks())
        offers = [outputs.get(trees[node], {}) for node in instance.order if node in sinks]
        template = _first_in_all(offers)
        if template is None or len(template.core) <= len(instance.core):
            continue
        part = template.order_from([offer[template] for offer in offers])
        own_key = wiring.key(instance, instance.order, with_sizes=False)
        if wiring.key(template, part, with_sizes=False) == own_key:
            stand_ins += _add_stand_ins(instance, template, part, wiring)
    return stand_ins


def _outputs_by_expression(templates: list[Instance], wiring: Wiring) -> dict[int, dict[Instance, ir.Node]]:
    """For each expression's number, return the templates that output it, largest first, with its node."""
    outputs: dict[int, dict[Instance, ir.Node]] = {}
    for template in sorted(templates, key=lambda instance: -len(instance.core)):
        for node, tree in wiring.trees(template).items():
            if _is_read_outside(node, template):
                outputs.setdefault(tree, {}).setdefault(template, node)
    return outputs


def _first_in_all(offers: Sequence[Mapping[Instance, ir.Node]]) -> Instance | None:
    candidates = offers[0] if offers else ()
    return next((template for template in candidates if all(template in offer for offer in offers)), None)


def _is_read_outside(node: ir.Node, instance: Instance) -> bool:
    is_output = any(value.is_graph_output() for value in node.outputs)
    return is_output or any(consumer not in instance.core for consumer in node.successors())


def _add_stand_ins(
    instance: Instance, template: Instance, part: list[ir.Node], wiring: Wiring
) -> list[ir.Node]:
    """Copy the template's nodes beyond `part` into the instance, and return them; [] if one may fail."""
    counterparts: dict[ir.Value, ir.Value] = {}
    for theirs, ours in zip(part, instance.order, strict=True):
        pairs = zip(
            (*template.core[theirs], *theirs.outputs), (*instance.core[ours], *ours.outputs), strict=True
        )
        counterparts |= {
            old: new
            for old, new in pairs
            if old is not None and new is not None and old not in wiring.roles.literals
        }
    present = set(part)
    missing = [node for node in template.core if node not in present]
    if not _can_all_run(missing, counterparts, instance.region.graph, wiring):
        return []

    added = []
    for node in missing:
        inputs = [None if value is None else counterparts.get(value, value) for value in node.inputs]
        counterparts |= {value: ir.Value(name=value.name, type=value.type) for value in node.outputs}
        added.append(
            ir.Node(
                "", node.op_type, inputs, node.attributes, outputs=[counterparts[v] for v in node.outputs]
            )
        )
        relative = relative_scope(scope_of(node), template.region.scope)
        set_scope(added[-1], absolute_scope(relative, instance.region.scope))
        instance.core[added[-1]] = added[-1].inputs
    wiring.arrange(instance)
    return added


def _can_all_run(
    missing: Sequence[ir.Node], counterparts: Mapping[ir.Value, ir.Value], graph: ir.Graph, wiring: Wiring
) -> bool:
    """Whether the template's `missing` nodes are sure to run on the instance's values too."""
    same_shape: dict[ir.Value, bool] = {}
    for node in missing:
        if not _is_copyable(node, wiring.roles):
            return False
        data = _varying_inputs(node, counterparts, graph, wiring.roles)
        for value in set(data.values()).difference(same_shape):
            if value not in counterparts or not _have_one_dtype(value, counterparts[value], wiring.roles):
                return False
            theirs, ours = (wiring.roles.inference.fact(v).shape for v in (value, counterparts[value]))
            same_shape[value] = ours is not None and ours == theirs
        fits = all(same_shape[value] for value in data.values())
        is_safe = _needs_only_shapes(node, data) and (fits or _is_safe_slice(node, counterparts, wiring))
        if not is_safe and node.op_type not in _ANY_SHAPE:
            return False
        same_shape |= dict.fromkeys(node.outputs, fits)
    return True


def _is_copyable(node: ir.Node, roles: Roles) -> bool:
    return (
        node.domain == "" and not subgraphs(node) and roles.purity.is_pure(node) and not references_of(node)
    )


def _varying_inputs(
    node: ir.Node, counterparts: Mapping[ir.Value, ir.Value], graph: ir.Graph, roles: Roles
) -> dict[int, ir.Value]:
    """Return, by index, the inputs for which a stand-in would read another value than the node does."""
    given = ((index, v) for index, v in enumerate(node.inputs) if v is not None)
    return {i: v for i, v in given if counterparts.get(v, v) is not v or not _is_fixed(v, graph, roles)}


def _have_one_dtype(first: ir.Value, second: ir.Value, roles: Roles) -> bool:
    """Whether both values are known to have the same dtype, other than string."""
    dtype = roles.inference.fact(second).dtype
    return dtype not in (None, ir.DataType.STRING) and dtype == roles.inference.fact(first).dtype


def _needs_only_shapes(node: ir.Node, varying: Mapping[int, ir.Value]) -> bool:
    """Whether the node runs on any numbers in its varying inputs, as long as their shapes stay."""
    return node.op_type in _ONLY_DATA_OPERANDS or (
        node.op_type in _ONE_DATA_OPERAND and varying.keys() <= {0}
    )


def _is_fixed(value: ir.Value, graph: ir.Graph, roles: Roles) -> bool:
    """Whether every layer can read this very value: a literal, or a size of the graph's inputs."""
    if value in roles.literals:
        return True
    node = value.producer()
    if (
        node is None
        or node.graph is not graph
        or not (roles.is_arithmetic(value) or roles.is_size_read(value))
    ):
        return False
    read = (operand for operand in node.inputs if operand is not None)
    return all(operand.is_graph_input() or _is_fixed(operand, graph, roles) for operand in set(read))


def _is_safe_slice(node: ir.Node, counterparts: Mapping[ir.Value, ir.Value], wiring: Wiring) -> bool:
    """Whether the node is a Slice whose input keeps its rank. Slice clamps its bounds, so that is enough."""
    if node.op_type != "Slice" or (source := node.inputs[0]) is None or source not in counterparts:
        return False
    theirs, ours = map(wiring.static_shape, (source, counterparts[source]))
    return theirs is not None and ours is not None and len(theirs) == len(ours)
