"""Giving an instance back the nodes that it lost because nobody read one of its outputs.

The last layer of a stack often differs from the others only in that. With stand-ins for those nodes it can
share their body, and computes an output that goes unused.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.analysis.graphs import subgraphs
from onnxpass.analysis.scopes import absolute_scope, relative_scope, scope_of, set_scope
from onnxpass.passes.editing import successor_of
from onnxpass.passes.to_functions.wiring import Instance, Wiring

# A stand-in must not fail where the model ran before. These accept a tensor of any shape...
_ANY_SHAPE = frozenset(
    "Abs Cast DynamicQuantizeLinear Erf Exp Gelu Identity Neg Relu Shape Sigmoid Size Sqrt Tanh".split()
)
# ...and the rest accept what has their template's shapes, unless other values than literals steer them.
_ONLY_DATA_OPERANDS = frozenset("Add Concat Einsum Gemm MatMul Max Min Mul Pow Sub Sum Where".split())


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
    twins: dict[ir.Value | None, ir.Value | None] = {None: None}
    for theirs, ours in zip(part, instance.order, strict=True):
        twins.update(zip(template.core[theirs], instance.core[ours], strict=True))
        twins.update(zip(theirs.outputs, ours.outputs, strict=True))
    present = set(part)
    missing = [node for node in template.core if node not in present]
    for node in missing:
        twins.update({value: value for value in node.inputs if value in wiring.roles.literals})
        if not _is_safe(node, twins, wiring):
            return []
        alike = all(_looks_alike(value, twins[value]) for value in node.inputs if value is not None)
        twins.update({v: successor_of(v) if alike else ir.Value(name=v.name) for v in node.outputs})

    added = []
    for node in missing:
        outputs = [twin for value in node.outputs if (twin := twins[value]) is not None]
        added.append(
            ir.Node("", node.op_type, [twins[v] for v in node.inputs], node.attributes, outputs=outputs)
        )
        relative = relative_scope(scope_of(node), template.region.scope)
        set_scope(added[-1], absolute_scope(relative, instance.region.scope))
        instance.core[added[-1]] = added[-1].inputs
    wiring.arrange(instance)
    return added


def _is_safe(node: ir.Node, twins: dict[ir.Value | None, ir.Value | None], wiring: Wiring) -> bool:
    if node.domain != "" or subgraphs(node) or not wiring.roles.purity.is_pure(node):
        return False
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return False
    for index, value in enumerate(node.inputs):
        if value is None or value in wiring.roles.literals:
            continue
        twin = twins.get(value)
        if twin is None or (None not in (twin.dtype, value.dtype) and twin.type != value.type):
            return False
        if node.op_type not in _ANY_SHAPE:
            known = value.shape is not None and not value.shape.has_unknown_dim()
            if (
                not known
                or not _looks_alike(value, twin)
                or (index > 0 and node.op_type not in _ONLY_DATA_OPERANDS)
            ):
                return False
    return True


def _looks_alike(value: ir.Value, twin: ir.Value | None) -> bool:
    return twin is not None and (twin.type, twin.shape) == (value.type, value.shape)
