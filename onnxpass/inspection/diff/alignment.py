"""Pairing the steps of two models.

Steps with a key that is unique in both models are *anchors*. Pairs spread from those to neighbours that look
alike. Sure keys come first and vague ones last, and each round takes linear time.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence

from onnxpass.inspection.diff.steps import Constant, Step, StepOutput
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# Gives None for a step about which it says nothing.
Key = Callable[[Step], Hashable]


def align(first: Sequence[Step], second: Sequence[Step]) -> dict[Step, Step]:
    """Return each step's partner, in both directions. A step that was added or removed has none."""
    aligner = _Aligner(first, second)
    aligner.anchor(lambda step: step.op if step.is_port else (step.number, step.path))
    aligner.spread(lambda step: step.outline, forward_key=lambda _: None)
    aligner.anchor(lambda step: step.number)
    aligner.anchor(lambda step: None if step.path is None else (step.outline, step.path))
    for key in (_by_weights, lambda step: step.outline, _by_module):
        aligner.anchor(key)
        aligner.spread(_look, forward_key=aligner.by_producers)
    aligner.spread(_look)
    aligner.spread(lambda step: (step.op, step.path_pattern))
    for key in (_by_shapes, _by_module):
        aligner.anchor(key, in_order=True)
        aligner.spread(_look)
    aligner.spread(lambda step: (_form(step), tuple(constant.number for constant in step.constants)))
    if not _share_modules(first, second):
        aligner.spread(_form)
        aligner.spread(lambda step: step.op)
    return aligner.partners


def _form(step: Step) -> Hashable:
    """Return the step's op, its attributes, and which of its operands are constant."""
    settings = frozenset((name, setting.key) for name, setting in step.settings.items())
    return step.op, settings, tuple(isinstance(operand, Constant) for operand in step.operands)


def _look(step: Step) -> Hashable:
    return _form(step), step.path_pattern


def _by_weights(step: Step) -> Hashable:
    numbers = tuple(constant.number for constant in step.constants if constant.tensor.size > SMALL_ELEMENTS)
    return (step.op, numbers) if numbers else None


def _by_module(step: Step) -> Hashable:
    return None if step.path is None else (step.op, step.path)


def _by_shapes(step: Step) -> Hashable:
    shapes = tuple(constant.tensor.shape.numpy() for constant in step.constants)
    return step.op, shapes, step.path


def _share_modules(first: Sequence[Step], second: Sequence[Step]) -> bool:
    """Whether most of the modules that one model records are in the other too."""
    ours, theirs = ({step.path for step in steps if step.path} for steps in (first, second))
    return 2 * len(ours & theirs) > max(1, min(len(ours), len(theirs)))


class _Aligner:
    def __init__(self, first: Sequence[Step], second: Sequence[Step]) -> None:
        self.partners: dict[Step, Step] = {}
        self._sides = first, second
        self._pairs: list[tuple[Step, Step]] = []
        self._consumers: dict[Step, list[Step]] = collections.defaultdict(list)
        for step in (*first, *second):
            for producer in dict.fromkeys(step.producers):
                self._consumers[producer].append(step)

    def anchor(self, key: Key, *, in_order: bool = False) -> None:
        """Pair the free steps whose key is unique or, with `in_order`, equally frequent on both sides."""
        self._pair_by(key, *self._sides, in_order=in_order)

    def by_producers(self, step: Step) -> Hashable:
        """Return a key that alike steps share if all their producers are paired with each other."""
        pairs = [frozenset((producer, self.partners.get(producer))) for producer in step.producers]
        return _look(step), *pairs

    def spread(self, key: Key, *, forward_key: Key | None = None) -> None:
        """Pair the free producers of paired steps by `key`, and their consumers by that or `forward_key`."""
        for a, b in self._pairs:  # It grows meanwhile.
            for x, y in zip(a.operands, b.operands, strict=False):
                if isinstance(x, StepOutput) and isinstance(y, StepOutput):
                    self._pair_by(key, [x.step], [y.step])
            self._pair_by(forward_key or key, self._consumers[a], self._consumers[b])

    def _pair_by(
        self, key: Key, first: Iterable[Step], second: Iterable[Step], *, in_order: bool = False
    ) -> None:
        ours = self._free_by_key(key, first)
        theirs = self._free_by_key(key, second) if ours else {}
        for shared, group in ours.items():
            others = theirs.get(shared, [])
            if len(group) == len(others) and (in_order or len(group) == 1):
                for a, b in zip(group, others, strict=True):
                    self.partners.update({a: b, b: a})
                    self._pairs.append((a, b))

    def _free_by_key(self, key: Key, steps: Iterable[Step]) -> dict[Hashable, list[Step]]:
        groups: dict[Hashable, list[Step]] = {}
        for step in steps:
            if step not in self.partners and (found := key(step)) is not None:
                groups.setdefault(found, []).append(step)
        return groups
