"""Choosing sizes for dynamic axes.

Axes with one role (see `axis_roles.py`) get one size. That is a guess, so the caller tries the plans in turn
until the model runs.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.axes import RANGE_CONSTRAINTS
from onnxpass.graph.formulas import evaluate_formula, names_in
from onnxpass.measure.inputs.axis_roles import AxisRole, axis_roles
from onnxpass.measure.inputs.usage import InputKind, Usage, position_counts
from onnxpass.measure.interface import Axis

# Unequal, so that a model that confuses two axes gives itself away.
_FIRST = {AxisRole.BATCH: 2, AxisRole.LENGTH: 7, AxisRole.SOURCE: 9, AxisRole.PAST: 5}
_IMAGE_SIDES: Sequence[int] = (64, 224, 32, 256, 384, 512, 448, 518, 640, 1024)
_SIGNAL_LENGTHS = (640, 4000, 16000, 3000, 64)
_OTHER_LENGTHS = (16, 64, 128, 512)
_RANGE = re.compile(r"(\w+): VR\[(\d{1,9}), (\d{1,9}|int_oo)\]")


@dataclasses.dataclass(frozen=True)
class SizePlan:
    """A size for each role. Unless `trusts_names`, axes of one name may differ."""

    sizes: Mapping[AxisRole, int]
    trusts_names: bool = True

    def changed(self, sizes: Mapping[AxisRole, int]) -> "SizePlan":
        return SizePlan({**self.sizes, **sizes}, self.trusts_names)

    @property
    def total(self) -> int:
        """The length of the past and the new tokens together."""
        return self.sizes.get(AxisRole.TOTAL, self.sizes[AxisRole.PAST] + self.sizes[AxisRole.LENGTH])


class SizePlanner:
    """Plans the shapes of a model's inputs. `pins` has the axes whose size is prescribed."""

    def __init__(self, model: ir.Model, usages: Sequence[Usage], pins: Mapping[Axis, int]) -> None:
        self._usages = usages
        declared = {Axis(u.port.name, i): size for u in usages for i, size in enumerate(u.port.shape or ())}
        self._names = {axis: size for axis, size in declared.items() if isinstance(size, str)}
        self._static = {axis: size for axis, size in declared.items() if isinstance(size, int)}
        self._roles = axis_roles(usages)
        required = {Axis(u.port.name, i): size for u in usages for i, size in u.required.items()}
        self._pins = {axis: size for axis, size in (required | dict(pins)).items() if axis in self._names}
        self._leaders = self._find_leaders()
        # The roles whose size is not free.
        self._settled = self._static_lengths() | self._pinned_roles(pins)
        self._ranges = _exported_ranges(model)
        self._sides = self._plausible_sides(model)

    def restrict_batches(self) -> None:
        """Plan from now on either a batch of one or, if a larger batch is prescribed, one new token."""
        caches = {usage.port.name for usage in self._usages if usage.kind is InputKind.CACHE}
        batches = (
            n
            for axis, n in self._static.items()
            if axis.input in caches and self._roles[axis] is AxisRole.BATCH
        )
        if self._settled.setdefault(AxisRole.BATCH, max(batches, default=1)) > 1:
            self._settled.setdefault(AxisRole.LENGTH, 1)

    def plans(self) -> Iterator[SizePlan]:
        """Yield plans for the first inputs, the likeliest first."""
        length = AxisRole.LENGTH
        batches = [size for axis, size in self._static.items() if self._roles[axis] is AxisRole.BATCH]
        variants: list[dict[AxisRole, int]] = [
            {},
            {AxisRole.SOURCE: self._settled.get(length, _FIRST[length])},
            {length: 1},
            *({AxisRole.BATCH: size} for size in dict.fromkeys((1, *batches))),
            {AxisRole.BATCH: 1, length: 1},
            {AxisRole.PAST: 0, AxisRole.SOURCE: _FIRST[length]},
            {AxisRole.PAST: 16, AxisRole.TOTAL: 16},  # A cache of fixed length, which is written in place.
        ]
        lengths = dict.fromkeys((*_OTHER_LENGTHS, *self._static.values(), *self._pins.values(), *self._sides))
        longer = [{length: size, AxisRole.SOURCE: size} for size in lengths]
        squares = [{AxisRole.HEIGHT: side, AxisRole.WIDTH: side} for side in self._sides]
        changes = [
            *(variant | square for variant in variants for square in squares),
            *(batch | squares[0] | sizes for batch in ({}, {AxisRole.BATCH: 1}) for sizes in longer),
        ]
        for some in (changes[:1], changes[1:]):
            for settled, trusts_names in ((self._settled, True), (self._settled, False), ({}, True)):
                yield from (
                    self._completed(SizePlan(_FIRST | change | settled, trusts_names)) for change in some
                )

    def changes(self, plan: SizePlan) -> list[list[dict[AxisRole, int]]]:
        """Return, for each role that is free, other sizes for it, the likeliest first."""
        batch, length, source, past, side = (plan.sizes[r] for r in (*_FIRST, AxisRole.HEIGHT))
        wider = side + max(32, side // 64 * 32)
        options = {
            AxisRole.BATCH: [{AxisRole.BATCH: size} for size in (batch + 1, 1)],
            AxisRole.LENGTH: [
                {AxisRole.LENGTH: size, AxisRole.SOURCE: size if source == length else source}
                for size in (length + 4, length * 2, length - 1)
            ],
            AxisRole.SOURCE: [{AxisRole.SOURCE: source + 4}] if source != length else [],
            AxisRole.PAST: [{AxisRole.PAST: past + 3}] if AxisRole.TOTAL not in plan.sizes else [],
            AxisRole.HEIGHT: [
                {AxisRole.HEIGHT: height, AxisRole.WIDTH: width}
                for height, width in ((wider, side * 2), (wider, wider), (side * 2, side * 2))
            ],
        }
        is_tied = AxisRole.TOTAL in self._settled
        fixed = {*self._settled, *((AxisRole.LENGTH, AxisRole.PAST) if is_tied else ())}
        return [choices for role, choices in options.items() if choices and role not in fixed]

    def shapes(self, plan: SizePlan) -> dict[str, tuple[int, ...]]:
        """Return the shape of each input. One of unknown rank gets a batch and a length."""
        sizes = self._static | {axis: self._size(axis, plan) for axis in self._names}
        if plan.trusts_names:
            sizes |= self._sizes_by_formula(sizes)
        unranked = plan.sizes[AxisRole.BATCH], plan.sizes[AxisRole.LENGTH]
        return {
            port.name: unranked
            if port.shape is None
            else tuple(sizes[Axis(port.name, i)] for i in range(len(port.shape)))
            for port in (usage.port for usage in self._usages)
        }

    def within_ranges(self, plan: SizePlan) -> SizePlan:
        """Return the plan with each size clamped to the range for which the model was exported."""
        sizes = dict(plan.sizes)
        for name, (low, high) in self._ranges.items():
            role = self._roles.get(self._leaders.get(name, Axis("", 0)))
            if role in sizes and role not in self._settled:
                sizes[role] = int(min(max(sizes[role], low), high))
        return plan.changed(sizes)

    def _find_leaders(self) -> dict[str, Axis]:
        """Return, for each name, the axis that the others follow: a pinned one first, and a mask's last."""
        leaders: dict[str, Axis] = {}
        for axis in sorted(
            self._names, key=lambda a: (a not in self._pins, self._roles[a] is AxisRole.TOTAL)
        ):
            leaders.setdefault(self._names[axis], axis)
        return leaders

    def _size(self, axis: Axis, plan: SizePlan) -> int:
        name = self._names[axis]
        if plan.trusts_names and name.isidentifier() and axis not in self._pins:
            axis = self._leaders[name]
        if axis in self._pins:
            return self._pins[axis]
        role = self._roles[axis]
        return plan.total if role is AxisRole.TOTAL else plan.sizes[role]

    def _sizes_by_formula(self, sizes: Mapping[Axis, int]) -> dict[Axis, int]:
        """Return the sizes of the axes whose names are formulas, such as `2*s0`."""
        known = {name: sizes[axis] for name, axis in self._leaders.items()}
        return {
            axis: _evaluate(name, known, sizes[axis])
            for axis, name in self._names.items()
            # Hubs call a mask's length `past + 1`, whatever the number of new tokens.
            if not name.isidentifier() and axis not in self._pins and self._roles[axis] is not AxisRole.TOTAL
        }

    def _completed(self, plan: SizePlan) -> SizePlan:
        """Make past and new lengths add up to a total that was given."""
        if AxisRole.TOTAL in self._settled and plan.total == self._settled[AxisRole.TOTAL]:
            if AxisRole.PAST not in self._settled:
                length = min(plan.sizes[AxisRole.LENGTH], plan.total)
                plan = plan.changed({AxisRole.LENGTH: length, AxisRole.PAST: plan.total - length})
            elif AxisRole.LENGTH not in self._settled:
                plan = plan.changed({AxisRole.LENGTH: max(1, plan.total - plan.sizes[AxisRole.PAST])})
        return self.within_ranges(plan)

    def _static_lengths(self) -> dict[AxisRole, int]:
        """Return the length of the tokens, and that of the past, where all their axes are static."""
        tokens = [Axis(u.port.name, 1) for u in self._usages if u.rows and len(u.port.shape or ()) == 2]
        lengths = {}
        for role, candidates in ((AxisRole.LENGTH, tokens), (AxisRole.PAST, list(self._roles))):
            axes = [axis for axis in candidates if self._roles[axis] is role]
            if axes and all(axis in self._static for axis in axes):
                lengths[role] = self._static[axes[0]]
        return lengths

    def _pinned_roles(self, pins: Mapping[Axis, int]) -> dict[AxisRole, int]:
        """Return the size that each role takes from its first pinned dynamic axis."""
        return {self._roles[axis]: pins[axis] for axis in reversed(list(pins)) if axis in self._names}

    def _plausible_sides(self, model: ir.Model) -> list[int]:
        """Return sizes for an image or a sound: common ones, and those that match a table of positions."""
        strides = [usage.stride for usage in self._usages if usage.stride]
        dynamic = {self._roles[axis] for axis in self._names if axis not in self._pins}
        if not dynamic & {AxisRole.HEIGHT, AxisRole.WIDTH}:
            return [_IMAGE_SIDES[0]]
        counts = position_counts(model)[:4]
        stride = max(strides, default=1)
        if AxisRole.WIDTH in self._roles.values():
            usual = _IMAGE_SIDES
            derived = [math.isqrt(count) * stride for count in counts]
        else:
            usual = _SIGNAL_LENGTHS
            derived = [count * step for count in counts for step in (stride, 2, 4)]
        return list(dict.fromkeys((usual[0], *derived, *usual)))


def _exported_ranges(model: ir.Model) -> dict[str, tuple[int, float]]:
    """Return the least and the greatest size that the exporter recorded for each axis name."""
    found = _RANGE.findall(model.graph.metadata_props.get(RANGE_CONSTRAINTS, ""))
    return {name: (int(low), int(high) if high.isdigit() else math.inf) for name, low, high in found}


def _evaluate(formula: str, known: Mapping[str, int], default: int) -> int:
    """Return the positive value of an axis's name such as `2*s0 + 1`. `default` stands for unknowns."""
    size = evaluate_formula(formula, {name: known.get(name, default) for name in names_in(formula)})
    return size if size is not None and size > 0 else default
