"""Choosing sizes for dynamic axes.

Exporters give related axes unrelated names, so each axis gets a role from what the graph does with its input,
and axes with one role get one size. That is a guess: the caller tries the plans in turn until the model runs.
"""

import dataclasses
import enum
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.axes import RANGE_CONSTRAINTS
from onnxpass.graph.formulas import evaluate_formula, names_in
from onnxpass.measure.inputs.interface import Axis
from onnxpass.measure.inputs.usage import Kind, Usage, position_counts


class Role(enum.Enum):
    BATCH = enum.auto()
    LENGTH = enum.auto()  # The new tokens, and any axis about which nothing is known.
    SOURCE = enum.auto()  # The encoder's length, beside a decoder's.
    PAST = enum.auto()
    TOTAL = enum.auto()  # PAST + LENGTH, unless a plan says otherwise.
    HEIGHT = enum.auto()  # What a convolution slides along: also the samples of a sound.
    WIDTH = enum.auto()


# Unequal, so that a model that confuses two axes gives itself away.
_FIRST = {Role.BATCH: 2, Role.LENGTH: 7, Role.SOURCE: 9, Role.PAST: 5}
_IMAGE_SIDES: Sequence[int] = (64, 224, 32, 256, 384, 512, 448, 518, 640, 1024)
_SIGNAL_LENGTHS = (640, 4000, 16000, 3000, 64)
_OTHER_LENGTHS = (16, 64, 128, 512)
_RANGE = re.compile(r"(\w+): VR\[(\d{1,9}), (\d{1,9}|int_oo)\]")


@dataclasses.dataclass(frozen=True)
class Plan:
    """A size for each role. Unless `trusts_names`, axes of one name may differ."""

    sizes: Mapping[Role, int]
    trusts_names: bool = True

    def changed(self, sizes: Mapping[Role, int]) -> "Plan":
        return Plan({**self.sizes, **sizes}, self.trusts_names)

    @property
    def total(self) -> int:
        return self.sizes.get(Role.TOTAL, self.sizes[Role.PAST] + self.sizes[Role.LENGTH])


class Planner:
    """Plans the shapes of a model's inputs, around the sizes in `pins`."""

    def __init__(self, model: ir.Model, usages: Sequence[Usage], pins: Mapping[Axis, int]) -> None:
        self._usages = usages
        declared = {Axis(u.port.name, i): size for u in usages for i, size in enumerate(u.port.shape or ())}
        self._names = {axis: size for axis, size in declared.items() if isinstance(size, str)}
        self._static = {axis: size for axis, size in declared.items() if isinstance(size, int)}
        self._roles = _roles(usages)
        required = {Axis(u.port.name, i): size for u in usages for i, size in u.required.items()}
        self._pins = {axis: size for axis, size in (required | dict(pins)).items() if axis in self._names}
        # An axis that shares its name takes the role of the first, and a mask's comes last.
        self._leaders: dict[str, Axis] = {}
        for axis in sorted(self._names, key=lambda a: (a not in self._pins, self._roles[a] is Role.TOTAL)):
            self._leaders.setdefault(self._names[axis], axis)
        self._settled = self._settled_roles(pins)
        self._ranges = {
            name: (int(low), int(high) if high.isdigit() else math.inf)
            for name, low, high in _RANGE.findall(model.graph.metadata_props.get(RANGE_CONSTRAINTS, ""))
        }
        self._sides = self._plausible_sides(model)

    def restrict_batches(self) -> None:
        """From now on, several new tokens come only in a batch of one."""
        caches = {usage.port.name for usage in self._usages if usage.kind is Kind.CACHE}
        batches = (
            n for axis, n in self._static.items() if axis.input in caches and self._roles[axis] is Role.BATCH
        )
        if self._settled.setdefault(Role.BATCH, max(batches, default=1)) > 1:
            self._settled.setdefault(Role.LENGTH, 1)

    def plans(self) -> Iterator[Plan]:
        """Plans for the first inputs, the likeliest first."""
        length = Role.LENGTH
        batches = [size for axis, size in self._static.items() if self._roles[axis] is Role.BATCH]
        variants: list[dict[Role, int]] = [
            {},
            {Role.SOURCE: self._settled.get(length, _FIRST[length])},
            {length: 1},
            *({Role.BATCH: size} for size in dict.fromkeys((1, *batches))),
            {Role.BATCH: 1, length: 1},
            {Role.PAST: 0, Role.SOURCE: _FIRST[length]},
            {Role.PAST: 16, Role.TOTAL: 16},  # A cache of fixed length, which is written in place.
        ]
        lengths = dict.fromkeys((*_OTHER_LENGTHS, *self._static.values(), *self._pins.values(), *self._sides))
        longer = [{length: size, Role.SOURCE: size} for size in lengths]
        squares = [{Role.HEIGHT: side, Role.WIDTH: side} for side in self._sides]
        changes = [
            *(variant | square for variant in variants for square in squares),
            *(batch | squares[0] | sizes for batch in ({}, {Role.BATCH: 1}) for sizes in longer),
        ]
        for some in (changes[:1], changes[1:]):
            for settled, trusts_names in ((self._settled, True), (self._settled, False), ({}, True)):
                yield from (self._completed(Plan(_FIRST | change | settled, trusts_names)) for change in some)

    def changes(self, plan: Plan) -> list[list[dict[Role, int]]]:
        """For each role that is free, other sizes for it, the likeliest first."""
        batch, length, source, past, side = (plan.sizes[r] for r in (*_FIRST, Role.HEIGHT))
        wider = side + max(32, side // 64 * 32)
        options = {
            Role.BATCH: [{Role.BATCH: size} for size in (batch + 1, 1)],
            Role.LENGTH: [
                {Role.LENGTH: size, Role.SOURCE: size if source == length else source}
                for size in (length + 4, length * 2, length - 1)
            ],
            Role.SOURCE: [{Role.SOURCE: source + 4}] if source != length else [],
            Role.PAST: [{Role.PAST: past + 3}] if Role.TOTAL not in plan.sizes else [],
            Role.HEIGHT: [
                {Role.HEIGHT: height, Role.WIDTH: width}
                for height, width in ((wider, side * 2), (wider, wider), (side * 2, side * 2))
            ],
        }
        is_tied = Role.TOTAL in self._settled
        fixed = {*self._settled, *((Role.LENGTH, Role.PAST) if is_tied else ())}
        return [choices for role, choices in options.items() if choices and role not in fixed]

    def shapes(self, plan: Plan) -> dict[str, tuple[int, ...]]:
        sizes = dict(self._static)
        for axis, name in self._names.items():
            is_shared = plan.trusts_names and name.isidentifier()
            leader = self._leaders[name] if is_shared and axis not in self._pins else axis
            sizes[axis] = (
                self._pins[leader] if leader in self._pins else self._size(self._roles[leader], plan)
            )
        if plan.trusts_names:
            known = {name: sizes[axis] for name, axis in self._leaders.items()}
            for axis, name in self._names.items():
                # Hubs call a mask's length `past + 1`, whatever the number of new tokens.
                if not name.isidentifier() and axis not in self._pins and self._roles[axis] is not Role.TOTAL:
                    sizes[axis] = _evaluate(name, known, sizes[axis])
        return {
            u.port.name: (plan.sizes[Role.BATCH], plan.sizes[Role.LENGTH])
            if u.port.shape is None
            else tuple(sizes[Axis(u.port.name, i)] for i in range(len(u.port.shape)))
            for u in self._usages
        }

    def within_ranges(self, plan: Plan) -> Plan:
        """The plan, with each size in the range for which the model was exported."""
        sizes = dict(plan.sizes)
        for name, (low, high) in self._ranges.items():
            role = self._roles.get(self._leaders.get(name, Axis("", 0)))
            if role in sizes and role not in self._settled:
                sizes[role] = int(min(max(sizes[role], low), high))
        return plan.changed(sizes)

    def _size(self, role: Role, plan: Plan) -> int:
        return plan.total if role is Role.TOTAL else plan.sizes[role]

    def _completed(self, plan: Plan) -> Plan:
        """Make past and new lengths add up to a total that was given."""
        if Role.TOTAL in self._settled and plan.total == self._settled[Role.TOTAL]:
            if Role.PAST not in self._settled:
                length = min(plan.sizes[Role.LENGTH], plan.total)
                plan = plan.changed({Role.LENGTH: length, Role.PAST: plan.total - length})
            elif Role.LENGTH not in self._settled:
                plan = plan.changed({Role.LENGTH: max(1, plan.total - plan.sizes[Role.PAST])})
        return self.within_ranges(plan)

    def _settled_roles(self, pins: Mapping[Axis, int]) -> dict[Role, int]:
        """The sizes that roles take from a pinned axis, or from tokens and caches of a static length."""
        tokens = [Axis(u.port.name, 1) for u in self._usages if u.rows and len(u.port.shape or ()) == 2]
        lengths = {
            Role.LENGTH: [axis for axis in tokens if self._roles[axis] is Role.LENGTH],
            Role.PAST: [axis for axis, role in self._roles.items() if role is Role.PAST],
        }
        static = {
            role: self._static[axes[0]]
            for role, axes in lengths.items()
            if axes and all(axis in self._static for axis in axes)
        }
        pinned = (axis for axis in reversed(list(pins)) if axis in self._names)
        return static | {self._roles[axis]: pins[axis] for axis in pinned}

    def _plausible_sides(self, model: ir.Model) -> list[int]:
        """Common sizes, and those at which the patches would match a table of positions."""
        strides = [usage.stride for usage in self._usages if usage.stride]
        dynamic = {self._roles[axis] for axis in self._names if axis not in self._pins}
        if not dynamic & {Role.HEIGHT, Role.WIDTH}:
            return [_IMAGE_SIDES[0]]
        counts, stride = position_counts(model)[:4], max(strides, default=1)
        if Role.WIDTH in self._roles.values():
            usual, derived = _IMAGE_SIDES, [math.isqrt(count) * stride for count in counts]
        else:
            usual, derived = _SIGNAL_LENGTHS, [count * step for count in counts for step in (stride, 2, 4)]
        return list(dict.fromkeys((usual[0], *derived, *usual)))


def _roles(usages: Sequence[Usage]) -> dict[Axis, Role]:
    has_decoder = any("decoder" in u.port.name.lower() and u.kind is not Kind.CACHE for u in usages)
    has_past = any(u.kind is Kind.CACHE for u in usages)
    roles = {}
    for usage in usages:
        name = usage.port.name.lower()
        if usage.state:
            is_source = usage.state.first == "computed"
        else:
            is_source = bool(re.search("encoder|cross", name)) or (has_decoder and "decoder" not in name)
        for position, role in enumerate(
            _roles_of(usage, Role.SOURCE if is_source else Role.LENGTH, has_past)
        ):
            roles[Axis(usage.port.name, position)] = role
    return roles


def _roles_of(usage: Usage, length: Role, has_past: bool) -> list[Role]:
    shape = usage.port.shape or ()
    dynamic = [position for position, size in enumerate(shape) if isinstance(size, str)]
    roles = [length] * len(shape)
    if len(shape) > 1 or usage.kind in (Kind.LENGTHS, Kind.LAST_POSITION):
        roles[:1] = [Role.BATCH][: len(shape)]
    if usage.state:
        if len(dynamic) > 1:
            roles[dynamic[0]] = Role.BATCH
        if usage.state.axis is not None and shape:
            roles[usage.state.axis] = Role.PAST
    elif usage.kind is Kind.MASK and has_past and length is Role.LENGTH:
        roles[-1] = Role.TOTAL
    elif usage.stride and len(shape) > 1:
        # Channels come first, unless the last axis is as short as only they are.
        last = len(shape) - (2 if len(shape) > 3 and shape[-1] in (1, 3, 4) else 1)
        roles[last] = Role.HEIGHT
        if len(shape) > 3:
            roles[last - 1 : last + 1] = Role.HEIGHT, Role.WIDTH
    for position in dynamic:
        if "batch" in str(shape[position]).lower():
            roles[position] = Role.BATCH
        elif roles[position] is Role.BATCH and re.search("seq|len|time", str(shape[position]).lower()):
            roles[position] = length
    return roles


def _evaluate(formula: str, known: Mapping[str, int], default: int) -> int:
    """Return the positive value of an axis's name such as `2*s0 + 1`. `default` stands for unknowns."""
    size = evaluate_formula(formula, {name: known.get(name, default) for name in names_in(formula)})
    return size if size is not None and size > 0 else default
