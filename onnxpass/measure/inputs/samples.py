"""Finding inputs on which a model runs, by trying them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.walking import all_nodes
from onnxpass.measure.compare import arrays_in, is_float
from onnxpass.measure.inputs.arrays import Style, is_flag, make_array, padded, with_special_tokens
from onnxpass.measure.inputs.axis_roles import AxisRole
from onnxpass.measure.inputs.sizes import SizePlan, SizePlanner
from onnxpass.measure.inputs.usage import InputKind, Usage, usages
from onnxpass.measure.interface import Axis
from onnxpass.measure.judging import relative_error
from onnxpass.measure.run.runtime import RuntimeFailure, Session
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds

_MOST_PLANS = 60
_MOST_ELEMENTS = 2**30
# Conditions tend to test a sign or a magnitude.
_BRANCH_FACTORS = (-1, 0.01)
# A model is stable if rounding its inputs to float16 gives a relative error under this.
_STABLE = 2e-3
_SCALES = (1.0, 0.25, 0.0625)


class Sample(NamedTuple):
    """One set of inputs, and the model's outputs for it."""

    feeds: dict[str, Any]
    outputs: Mapping[str, Any]

    @property
    def finite_share(self) -> float:
        """The least share of finite elements in any output."""
        arrays = (array for result in self.outputs.values() for array in arrays_in(result))
        shares = (np.isfinite(array).mean() for array in arrays if is_float(array) and array.size)
        return float(min(shares, default=1))


@dataclasses.dataclass(frozen=True)
class _Trial:
    """A sample that ran, and how its inputs were generated."""

    plan: SizePlan
    style: Style
    sample: Sample


def _is_scalable(usage: Usage) -> bool:
    """Whether the input is filled with float noise, which may as well be smaller."""
    is_noise = usage.kind in (InputKind.DATA, InputKind.CACHE) and not usage.port.is_sequence
    return is_noise and usage.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


class Sampler:
    """Generates the inputs that `given` leaves out. It keeps only facts about the model, not the model.

    Args:
        pins: The axes whose size is prescribed.
        for_lossy: Stay near real use: with special tokens, the model's own cache, and floats no larger than
            it is stable on.
        for_lengths: Keep to what GroupQueryAttention takes after a past: no padding, and either one row or
            one new token.

    Attributes:
        scale: The factor by which the generated floats were shrunk.
    """

    def __init__(
        self,
        model: ir.Model,
        given: Feeds,
        pins: Mapping[Axis, int],
        seed: int,
        *,
        for_lossy: bool = False,
        for_lengths: bool = False,
    ) -> None:
        self.scale = 1.0
        self._given = given
        self._seed = seed
        self._for_lossy = for_lossy
        every = usages(model)
        self._usages = [usage for usage in every if usage.port.name not in given]
        self._has_past = any(usage.kind is InputKind.CACHE for usage in every)
        self._has_branches = any(node.op_type == "If" for node in all_nodes(model))
        sizes = {
            Axis(name, i): size for name, a in given.items() for i, size in enumerate(getattr(a, "shape", ()))
        }
        self._planner = SizePlanner(model, every, {**pins, **sizes})
        self._may_pad = not (for_lengths and self._has_past)
        if not self._may_pad:
            self._planner.restrict_batches()
        self._failure: RuntimeFailure | None = None

    def samples(self, session: Session) -> list[Sample]:
        """Run the model on inputs of two sizes, then on some that reach other parts of it.

        Raises:
            RuntimeFailure: The model runs on none. It is the failure of the likeliest inputs.
        """
        if not self._usages:
            return [Sample(dict(self._given), Spill(session.run(self._given)))]
        first = self._first(session)
        first = self._stable(session, first) if self._for_lossy else first
        edge_cases = self._edge_cases(first.plan, first.style, first.sample.feeds)
        extras = (self._extra(session, first, candidates) for candidates in edge_cases)
        return [first.sample, *filter(None, (self._second(session, first), *extras))]

    def candidates(self) -> Iterator[list[Feeds]]:
        """Yield lists of inputs that bring out the largest activations, the likeliest to run first.

        No trial is needed to make them, so a list can go through a large model in one pass.
        """
        if not self._usages:
            yield [self._given]
            return
        for plan, style in itertools.product(self._plans(), self._styles()):
            if not self._is_too_large(plan):
                # The first token of a text often has the largest activations.
                starts = self._distinct(iter((plan, plan.changed({AxisRole.PAST: 0}))))
                usual = [self._feeds(start, style, round_) for round_, start in enumerate(starts)]
                edges = (cases[0] for feeds in usual for cases in self._edge_cases(plan, style, feeds))
                yield [*usual, *edges]

    def _first(self, session: Session) -> _Trial:
        """Return the first trial that runs, trying each plan of sizes with each style of values."""
        plans = self._plans()
        styles = self._styles()
        for index, style in enumerate(styles):
            for plan in plans:
                if best := self._try(session, plan, style):
                    return self._most_finite(session, best, styles[index + 1 :])
        raise self._failure or RuntimeFailure(f"its inputs would have more than {_MOST_ELEMENTS:,} elements")

    def _most_finite(self, session: Session, best: _Trial, tamer_styles: Sequence[Style]) -> _Trial:
        """Retry with tamer values while the outputs hold NaN or infinity. Return the most finite trial."""
        for style in tamer_styles:
            if best.sample.finite_share < 1 and (other := self._try(session, best.plan, style)):
                best = max(best, other, key=lambda trial: trial.sample.finite_share)
        return best

    def _stable(self, session: Session, first: _Trial) -> _Trial:
        """Shrink the floats until rounding them barely moves the outputs, and set `scale`.

        Noise can saturate attention, and a model then amplifies any rounding as it never does in use.
        """
        names = [usage.port.name for usage in self._usages if _is_scalable(usage)]
        if not names:
            return first
        for scale in _SCALES:
            self.scale = scale
            trial = first if scale == 1 else self._try(session, first.plan, first.style)
            if trial is None:
                break
            if self._bears_rounding(session, trial.sample, names):
                return trial
        self.scale = 1.0
        return first

    def _bears_rounding(self, session: Session, sample: Sample, names: Sequence[str]) -> bool:
        """Whether rounding these inputs to float16 leaves the outputs nearly as they are."""
        feeds = sample.feeds
        rounded = {name: feeds[name].astype(np.float16).astype(feeds[name].dtype) for name in names}
        moved = self._run(session, feeds | rounded) or sample
        pairs = zip(arrays_in([*sample.outputs.values()]), arrays_in([*moved.outputs.values()]), strict=False)
        return all(a.shape != b.shape or not is_float(a) or relative_error(a, b) < _STABLE for a, b in pairs)

    def _second(self, session: Session, first: _Trial) -> Sample | None:
        """Return a sample with other values, and another size for as many axes as the model allows."""

        def attempt(plan: SizePlan) -> _Trial | None:
            trial = self._try(session, self._planner.within_ranges(plan), first.style, round_=1)
            return trial if trial and (trial.sample.finite_share or not first.sample.finite_share) else None

        changes = self._planner.changes(first.plan)
        at_once = {role: size for choices in changes for role, size in choices[0].items()}
        best = attempt(first.plan.changed(at_once))
        if best and (not at_once or self._planner.shapes(best.plan) != self._planner.shapes(first.plan)):
            return best.sample
        for choices in changes:
            current = (best or first).plan
            plans = (self._planner.within_ranges(current.changed(choice)) for choice in choices)
            others = (plan for plan in plans if self._planner.shapes(plan) != self._planner.shapes(current))
            best = next(filter(None, map(attempt, others)), best)
        best = best or attempt(first.plan)
        return best.sample if best else None

    def _edge_cases(self, plan: SizePlan, style: Style, feeds: dict[str, Any]) -> Iterator[list[Feeds]]:
        """Yield variants of the feeds that reach other parts of the model, each followed by its fallbacks."""
        if self._may_pad and (masks := self._of_kind(InputKind.MASK)):
            yield [feeds | {mask.port.name: padded(feeds[mask.port.name]) for mask in masks}]
        if cleared := {u.port.name: np.asarray(~feeds[u.port.name]) for u in self._usages if is_flag(u)}:
            yield [self._feeds(plan.changed({AxisRole.PAST: 0}), style, 0) | cleared, feeds | cleared]
        if self._for_lossy and (special := self._special_tokens(feeds)):
            yield [feeds | special]
        if self._has_branches:
            for scaled in self._scaled_data(feeds):
                yield [feeds | scaled]

    def _of_kind(self, kind: InputKind) -> list[Usage]:
        return [usage for usage in self._usages if usage.kind is kind]

    def _special_tokens(self, feeds: Feeds) -> dict[str, Any]:
        rows = {u.port.name: u.rows for u in self._of_kind(InputKind.DATA) if u.dtype.is_integer() and u.rows}
        return {name: with_special_tokens(feeds[name], count) for name, count in rows.items()}

    def _scaled_data(self, feeds: Feeds) -> Iterator[dict[str, Any]]:
        """Yield the float tensors times each factor that may make an If take its other branch."""
        names = (
            usage.port.name for usage in self._of_kind(InputKind.DATA) if usage.dtype.is_floating_point()
        )
        arrays = {name: feeds[name] for name in names if isinstance(feeds[name], np.ndarray)}
        for factor in _BRANCH_FACTORS if arrays else ():
            yield {name: np.asarray(array * factor).astype(array.dtype) for name, array in arrays.items()}

    def _extra(self, session: Session, first: _Trial, candidates: Sequence[Feeds]) -> Sample | None:
        """Return the first candidate that runs and is no less finite than the first sample."""
        samples = (self._run(session, feeds) for feeds in candidates)
        return next((s for s in samples if s and s.finite_share >= first.sample.finite_share), None)

    def _styles(self) -> list[Style]:
        has_integers = any(not usage.dtype.is_floating_point() for usage in self._usages)
        return [style for style in Style if has_integers or style is not Style.ZERO_INTEGERS]

    def _plans(self) -> list[SizePlan]:
        return list(itertools.islice(self._distinct(self._planner.plans()), _MOST_PLANS))

    def _distinct(self, plans: Iterator[SizePlan]) -> Iterator[SizePlan]:
        """Yield the plans that give other shapes than all before them."""
        seen = set()
        for plan in plans:
            shapes = tuple(self._planner.shapes(plan).values())
            if shapes not in seen:
                seen.add(shapes)
                yield plan

    def _is_too_large(self, plan: SizePlan) -> bool:
        return sum(map(math.prod, self._planner.shapes(plan).values())) > _MOST_ELEMENTS

    def _try(self, session: Session, plan: SizePlan, style: Style, round_: int = 0) -> _Trial | None:
        if self._is_too_large(plan):
            return None
        feeds = self._feeds(plan, style, round_)
        if self._for_lossy:
            feeds |= self._own_cache(session, plan, style)
        sample = self._run(session, feeds)
        return _Trial(plan, style, sample) if sample else None

    def _own_cache(self, session: Session, plan: SizePlan, style: Style) -> dict[str, Any]:
        """Return the cache that the model gives for earlier tokens. Noise shows ten times the real error."""
        shapes = self._planner.shapes(plan)
        pieces = [(u.port, u.state) for u in self._usages if u.state and u.state.first != "computed"]
        caches = [(port, piece.output) for port, piece in pieces if piece.output]
        earlier = plan.changed({AxisRole.PAST: 0, AxisRole.LENGTH: plan.sizes[AxisRole.PAST]})
        if not caches or self._planner.shapes(earlier) == shapes:
            return {}
        feeds = self._feeds(earlier, style, round_=2)
        feeds |= {port.name: np.zeros_like(feeds[port.name]) for port, p in pieces if p.first == "zeros"}
        try:
            outputs = session.run(feeds)
        except RuntimeFailure:
            return {}
        found = {port.name: port.converted(outputs[output]) for port, output in caches}
        return found if all(array.shape == shapes[name] for name, array in found.items()) else {}

    def _feeds(self, plan: SizePlan, style: Style, round_: int) -> dict[str, Any]:
        """Generate all inputs. Each `round_` draws other numbers."""
        shapes = self._planner.shapes(plan)
        rng = np.random.default_rng([self._seed, round_])
        plan = plan if self._has_past else plan.changed({AxisRole.PAST: 0})
        feeds: dict[str, Any] = dict(self._given)
        for usage in self._usages:
            make = functools.partial(make_array, usage, shapes[usage.port.name], plan, style, rng)
            feeds[usage.port.name] = [make(), make()] if usage.port.is_sequence else make()
            if self.scale != 1 and _is_scalable(usage):
                feeds[usage.port.name] *= self.scale
        return feeds

    def _run(self, session: Session, feeds: Feeds) -> Sample | None:
        try:
            return Sample(dict(feeds), Spill(session.run(feeds)))
        except RuntimeFailure as failure:
            self._failure = self._failure or failure
            return None
