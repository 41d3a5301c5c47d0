"""Giving an instance back the nodes that it lost because nobody read one of its outputs.

The last layer of a stack often differs from the others only in that. With stand-ins for those nodes it can
share their body, and computes an output that goes unused.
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


def complete(groups: Sequence[Sequence[Instance]], wiring: Wiring) -> list[ir.Node]:
    """Add stand-ins to the instances that are the start of a larger one, and return those nodes."""
    largest_first = sorted((group[0] for group in groups), key=lambda instance: -len(instance.core))
    outputs: dict[int, dict[Instance, ir.Node]] = {}
    for candidate in largest_first:
        for node, tree in wiring.trees(candidate).items():
            if _is_read_outside(node, candidate):
                outputs.setdefault(tree, {}).setdefault(candidate, node)

    stand_ins: list[ir.Node] = []
    for instance in (instance for group in groups for instance in group):
        trees, sinks = wiring.trees(instance), set(instance.sinks())
        offers = [outputs.get(trees[node], {}) for node in instance.order if node in sinks]
        template = (
            next((t for t in offers[0] if all(t in offer for offer in offers)), None) if offers else None
        )
        if template is None or len(template.core) <= len(instance.core):
            continue
        part = template.order_from([offer[template] for offer in offers])
        if wiring.key(template, part, with_sizes=False) == wiring.key(
            instance, instance.order, with_sizes=False
        ):
            stand_ins += _add_stand_ins(instance, template, part, wiring)
    return stand_ins


def _is_read_outside(node: ir.Node, instance: Instance) -> bool:
    is_output = any(value.is_graph_output() for value in node.outputs)
    return is_output or any(reader not in instance.core for reader in node.successors())


def _add_stand_ins(
    instance: Instance, template: Instance, part: list[ir.Node], wiring: Wiring
) -> list[ir.Node]:
    twins: dict[ir.Value, ir.Value] = {}
    for theirs, ours in zip(part, instance.order, strict=True):
        pairs = zip(
            (*template.core[theirs], *theirs.outputs), (*instance.core[ours], *ours.outputs), strict=True
        )
        twins |= {
            old: new
            for old, new in pairs
            if old is not None and new is not None and old not in wiring.roles.literals
        }
    present = set(part)
    missing = [node for node in template.core if node not in present]
    if not _can_all_run(missing, twins, instance.region.graph, wiring):
        return []

    added = []
    for node in missing:
        inputs = [None if value is None else twins.get(value, value) for value in node.inputs]
        twins |= {value: ir.Value(name=value.name, type=value.type) for value in node.outputs}
        added.append(
            ir.Node("", node.op_type, inputs, node.attributes, outputs=[twins[v] for v in node.outputs])
        )
        relative = relative_scope(scope_of(node), template.region.scope)
        set_scope(added[-1], absolute_scope(relative, instance.region.scope))
        instance.core[added[-1]] = added[-1].inputs
    wiring.arrange(instance)
    return added


def _can_all_run(
    missing: Sequence[ir.Node], twins: Mapping[ir.Value, ir.Value], graph: ir.Graph, wiring: Wiring
) -> bool:
    """Whether the template's `missing` nodes, which ran on its values, also run on those values' twins."""
    roles = wiring.roles
    same_shape: dict[ir.Value, bool] = {}
    for node in missing:
        if node.domain != "" or subgraphs(node) or not roles.purity.is_pure(node) or references_of(node):
            return False
        given = ((index, v) for index, v in enumerate(node.inputs) if v is not None)
        data = {i: v for i, v in given if twins.get(v, v) is not v or not _is_fixed(v, graph, roles)}
        for value in set(data.values()).difference(same_shape):
            if value not in twins:
                return False
            theirs, ours = roles.inference.fact(value), roles.inference.fact(twins[value])
            if ours.dtype in (None, ir.DataType.STRING) or ours.dtype != theirs.dtype:
                return False
            same_shape[value] = ours.shape is not None and ours.shape == theirs.shape
        fits = all(same_shape[value] for value in data.values())
        needs_only_shapes = node.op_type in _ONLY_DATA_OPERANDS or (
            node.op_type in _ONE_DATA_OPERAND and data.keys() <= {0}
        )
        is_safe = needs_only_shapes and (fits or _is_safe_slice(node, twins, wiring))
        if not is_safe and node.op_type not in _ANY_SHAPE:
            return False
        same_shape |= dict.fromkeys(node.outputs, fits)
    return True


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


def _is_safe_slice(node: ir.Node, twins: Mapping[ir.Value, ir.Value], wiring: Wiring) -> bool:
    """Slice clamps its bounds, so it needs only its axes."""
    if node.op_type != "Slice" or (source := node.inputs[0]) is None or source not in twins:
        return False
    theirs, ours = map(wiring.static_shape, (source, twins[source]))
    return theirs is not None and ours is not None and len(theirs) == len(ours)
