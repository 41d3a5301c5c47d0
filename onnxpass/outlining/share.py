"""Deciding which instances share a body, and lining them up node by node.

1. Give each instance a key (wiring.py). Instances of one name with equal keys form a group.
2. If that leaves several groups, try to make them equal: take a Cast of a literal for the literal that it
   gives, and give a layer back the nodes that it lost with an unused output (completion.py).
3. Line each group up. A row holds one node of each instance, and a column one value. A column that comes from
   outside becomes an input, and one of literals a constant or an attribute. A column of sizes is followed
   backwards for as long as all compute it alike, and those rows join the body.

    layer 0                 layer 1                 the body
    a = MatMul(x, w0)       c = MatMul(b, w1)       t = MatMul(input, weight)
    b = Mul(a, 0.5)         d = Mul(c, 0.25)        output = Mul(t, @mul_value)
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import exact_cast, tensor_key
from onnxpass.graph.fingerprints import node_key
from onnxpass.graph.roles import Roles
from onnxpass.modules.regions import Region
from onnxpass.outlining.completion import complete_instances
from onnxpass.outlining.wiring import Instance, Strictness, Wiring, differ_in_shapes

# One node, or one value, of the shared body: what it is in each instance.
Row = tuple[ir.Node, ...]
Column = tuple[ir.Value, ...]


class Group:
    """Instances with the same wiring, which share one body.

    Attributes:
        rows: The body's nodes in running order: the instances' own, and size arithmetic that is cloned in.
        arguments: The recorded arguments, if the instances have signatures.
        results: The recorded results, likewise.
        slots: The other outside values, each with the first instance's node that reads it.
        difference: How the group first differs from the first one of its name.
    """

    def __init__(self, instances: Sequence[Instance], wiring: Wiring) -> None:
        self.instances = instances
        self.template = instances[0]
        self.wiring = wiring
        signatures = [i.region.signature for i in instances if i.region.signature is not None]
        self.arguments: list[Column] = list(zip(*(s.arguments.values() for s in signatures), strict=True))
        self.results: list[Column] = list(zip(*(s.results for s in signatures), strict=True))
        self.rows: list[Row] = []
        self.slots: dict[Column, ir.Node | None] = {}
        self.difference: str | None = None
        self._seen = set(self.arguments)
        rows = {row[0]: row for row in zip(*(instance.order for instance in instances), strict=True)}
        for node in self.template.core:
            self._add_row(rows[node])
        for column in self.results:
            self._add_operand(column, None)

    def operands_of(self, row: Row) -> list[Column | None]:
        """Return a column for each operand of a row, or None for an omitted one."""
        lists = (i.core.get(node) or node.inputs for i, node in zip(self.instances, row, strict=True))
        return [None if column[0] is None else column for column in zip(*lists, strict=True)]

    def is_literal(self, column: Column) -> bool:
        return all(value in self.wiring.literals for value in column)

    def count_outside_arithmetic(self) -> int:
        """Count the size arithmetic that stays outside because the instances compute it in different ways."""
        stranded: set[ir.Value] = set()
        pending: list[ir.Value | None] = [value for column in self.slots for value in column]
        while pending:
            value = pending.pop()
            if value is not None and value not in stranded and self.wiring.roles.is_arithmetic(value):
                stranded.add(value)
                pending.extend(node.inputs if (node := value.producer()) else ())
        return len(stranded)

    def _add_row(self, row: Row) -> None:
        for column in self.operands_of(row):
            if column is not None:
                self._add_operand(column, row[0])
        self.rows.append(row)

    def _add_operand(self, column: Column, consumer: ir.Node | None) -> None:
        """Make an outside column an input of the body, or copy in the size arithmetic that computes it."""
        if column[0].producer() in self.template.core or column in self._seen or self.is_literal(column):
            return
        self._seen.add(column)
        row = tuple(node for value in column if (node := value.producer()) is not None)
        if len(row) == len(column) and self._is_cloned(column, row):
            self._add_row(row)
        else:
            self.slots[column] = consumer

    def _is_cloned(self, column: Column, row: Row) -> bool:
        """Whether to copy a row of size nodes into the body.

        Equal arithmetic is copied, whoever owns it. A read of a size only if most instances own theirs.
        """
        roles = self.wiring.roles
        if all(map(roles.is_arithmetic, column)):
            return len({self._arithmetic_key(node) for node in row}) == 1
        if not all(map(roles.is_size_read, column)):
            return False
        own = sum(node in instance.owned for instance, node in zip(self.instances, row, strict=True))
        reads = {
            (node_key(n), *(tensor_key(roles.literals[v]) for v in n.inputs if v in roles.literals))
            for n in row
        }
        return 2 * own > len(row) and len(reads) == 1

    def _arithmetic_key(self, node: ir.Node) -> Hashable:
        literals = self.wiring.literals
        parts = (
            self.wiring.literal(v) if v is not None and v in literals else v is None for v in node.inputs
        )
        return self.wiring.label(node), *parts


@dataclasses.dataclass
class Sharing:
    """The groups, and the nodes made to complete their instances, which belong to no graph."""

    groups: list[Group]
    stand_ins: list[ir.Node]


def share(regions: Iterable[Region], roles: Roles, strictness: Strictness) -> Sharing:
    """Sort the regions into groups that can each share one body."""
    wiring = Wiring(roles, strictness)
    families: dict[tuple[str, str], list[Instance]] = {}
    for region in regions:
        instance = Instance(region, roles)
        wiring.arrange(instance)
        families.setdefault((region.name, region.domain), []).append(instance)
    sharing = Sharing([], [])
    for family in families.values():
        alike, stand_ins = _fewest_parts(family, wiring)
        groups = [group for instances in alike for group in _groups_of(instances, wiring)]
        for group in groups[1:]:
            group.difference = _first_difference(groups[0].template, group.template, wiring)
        sharing.groups += groups
        sharing.stand_ins += stand_ins
    return sharing


def _fewest_parts(family: list[Instance], wiring: Wiring) -> tuple[list[list[Instance]], list[ir.Node]]:
    """Partition the instances of one name by key, after trying to make them equal. Also return stand-ins."""
    is_recorded = any(instance.region.signature for instance in family)
    with_sizes = is_recorded or wiring.strictness != "parameters"
    parts = _partition(family, wiring, with_sizes=with_sizes)
    if len(parts) > 1 and (casts := _cast_literals(family, wiring)):
        wiring.literals |= casts
        with_casts = _partition(family, wiring, with_sizes=with_sizes)
        if len(with_casts) < len(parts):
            parts = with_casts
        else:
            for value in casts:
                del wiring.literals[value]
    stand_ins = complete_instances(parts, wiring) if len(parts) > 1 and not is_recorded else []
    if stand_ins:
        parts = _partition(family, wiring, with_sizes=with_sizes)
    return parts, stand_ins


def _groups_of(instances: list[Instance], wiring: Wiring) -> list[Group]:
    """Return one group, or several if one would leave too much size arithmetic outside."""
    group = Group(instances, wiring)
    if len(instances) > 1 and 2 * group.count_outside_arithmetic() > len(group.rows):
        return [Group(part, wiring) for part in _partition(instances, wiring, with_sizes=True)]
    return [group]


def _cast_literals(instances: Iterable[Instance], wiring: Wiring) -> dict[ir.Value, ir.TensorProtocol]:
    """Return the operands that are lossless Casts of literals, with their values. `x / 1` exports so."""
    found: dict[ir.Value, ir.TensorProtocol] = {}
    for value in (v for instance in instances for read in instance.core.values() for v in read):
        node = None if value is None or value in wiring.literals else value.producer()
        if value is not None and node is not None and node.op_identifier() == ("", "Cast", ""):
            source, to = node.inputs[0], node.attributes.get("to")
            tensor = None if source is None else wiring.roles.literals.get(source)
            if tensor is not None and to is not None and (cast := exact_cast(tensor, to.value)) is not None:
                found[value] = cast
    return found


def _partition(instances: Iterable[Instance], wiring: Wiring, *, with_sizes: bool) -> list[list[Instance]]:
    parts: dict[Hashable, list[Instance]] = {}
    for instance in instances:
        parts.setdefault(wiring.key(instance, instance.order, with_sizes=with_sizes), []).append(instance)
    return list(parts.values())


def _first_difference(first: Instance, other: Instance, wiring: Wiring) -> str:
    """Say in words where `other` first differs from `first`."""
    here, there = (instance.region.path or "the root" for instance in (other, first))
    if here == there:
        here, there = f"this call of {here}", "its first call"
    for with_sizes in (False, True):
        keys = (wiring.key(instance, instance.order, with_sizes=with_sizes) for instance in (first, other))
        for theirs, ours, their_step, our_step in zip(first.order, other.order, *keys, strict=False):
            if their_step == our_step:
                continue
            sub_path = other.region.sub_path(ours)
            node = f"{ours.op_type} in {sub_path}" if sub_path else ours.op_type
            if theirs.op_type != ours.op_type:
                return f"{here} has {node} where {there} has {theirs.op_type}"
            if their_step[0] != our_step[0]:
                return f"in {here}, {node} has other attributes, inputs or outputs than in {there}"
            what = "gives other operands to"
            if with_sizes:
                what = "computes the sizes for"
            elif differ_in_shapes(their_step, our_step):
                what = "gives inputs of other shapes to"
            return f"{here} {what} {node}, unlike {there}"
        if len(first.order) != len(other.order):
            return f"{here} has {len(other.order)} nodes where {there} has {len(first.order)}"
    return f"{here} has other arguments, results or attributes than {there}"
