"""The example at other sizes, for capture and for verification. Axes that are sums of others follow them.

ids (1, 5), cache (1, 3), mask (1, 8)   ->   ids (2, 10), cache (2, 6), mask (2, 16)
"""

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import DynamicAxis, Example
from onnxpass.graph.formulas import evaluate_formula, names_in

Sizes = dict[str, int]

# Searching for sums, or for the one axis that cannot move, takes a power of the number of axes.
_MAX_SEARCHED_AXES = 8


class Sum(NamedTuple):
    """A size that follows from other axes: a constant, plus a multiple of each."""

    constant: int
    factors: dict[str, int]

    def of(self, sizes: Mapping[str, Any]) -> Any:
        return sum([factor * sizes[name] for name, factor in self.factors.items()], self.constant)


class Resizer:
    """Changes the sizes of the example's dynamic axes, and keeps related ones in step.

    Attributes:
        sizes: The example's size for each axis name.
        declared: The axes whose names are sums of other names, such as `past + sequence`.
    """

    def __init__(self, example: Example, fixed: Container[str] = ()) -> None:
        self._example = example
        self.axes: dict[str, DynamicAxis] = {}
        self.sizes: Sizes = {}
        inner = set()
        for leaf in example.inputs:
            for index, axis in leaf.axes.items():
                if axis.name in fixed:
                    continue
                self.axes.setdefault(axis.name, axis)
                self.sizes[axis.name] = leaf.value.shape[index]
                if index:  # A first axis is a batch, which is no part of a sum.
                    inner.add(axis.name)
        self.declared = {name: total for name in self.sizes if (total := _declared_sum(name, self.sizes))}
        free = [name for name in self.sizes if name in inner and name not in self.declared]
        self._guessed = _guessed_sums(free, self.sizes) if len(free) <= _MAX_SEARCHED_AXES else {}

    def for_capture(self) -> list[Sizes]:
        """Return the sizes to capture at, best first. torch specializes on 0 and 1, so those grow to 2."""
        small = [name for name, size in self.sizes.items() if size < 2 and name not in self.declared]
        groups = [small]
        if 1 < len(small) <= _MAX_SEARCHED_AXES:
            groups += [[name for name in small if name != kept] for kept in small]
        grown = [
            self.changed(dict.fromkeys(group, 2), guess=guess) for group in groups for guess in (True, False)
        ]
        return _distinct([*grown, self.sizes])

    def larger(self) -> list[Sizes]:
        """Return larger sizes to verify at, best first.

        Doubling keeps sums and multiples, so most models take it.
        """
        sizes = self.sizes.items()
        tries = [
            self.changed({name: 2 * size + 1 + rank for rank, (name, size) in enumerate(sizes)}),
            self.changed({name: max(2 * size, 2) for name, size in sizes}),
            self.changed({name: size + self.axes[name].step for name, size in sizes}),
        ]
        tries += [self.changed({name: max(2 * size, 2)}) for name, size in self._searched()]
        return [sizes for sizes in _distinct(tries) if sizes != self.sizes]

    def ones(self) -> list[Sizes]:
        """Return the sizes with all axes at 1, and then those with each axis alone at 1."""
        alone = [self.changed({name: 1}) for name, _ in self._searched()]
        return [s for s in _distinct([self.changed(dict.fromkeys(self.sizes, 1)), *alone]) if s != self.sizes]

    def values(self, sizes: Sizes) -> dict[trees.Path, Any]:
        """Return copies of the example's tensors, cut or repeated to size so that ids stay valid."""
        values = {}
        for leaf in self._example.inputs:
            if leaf.is_tensor:
                tensor = leaf.value.detach()
                for index, axis in leaf.axes.items():
                    tensor = _resized(tensor, index, sizes.get(axis.name, tensor.shape[index]))
                values[leaf.path] = tensor.clone(memory_format=torch.contiguous_format)
        return values

    def _searched(self) -> Iterator[tuple[str, int]]:
        return itertools.islice(self.sizes.items(), _MAX_SEARCHED_AXES)

    def changed(self, changes: Sizes, *, guess: bool = True) -> Sizes:
        """Return the example's sizes with these changes, as near as the axes' ranges allow.

        Axes that are declared as sums follow. With `guess`, so do those that look like sums in the example.
        """
        sizes = dict(self.sizes)
        for name, size in changes.items():
            axis = self.axes[name]
            size = max(axis.least, size if axis.most is None else min(size, axis.most))
            sizes[name] = size + (self.sizes[name] - size) % axis.step
        for name, total in ((self._guessed if guess else {}) | self.declared).items():
            if all(term in sizes for term in total.factors):
                sizes[name] = total.of(sizes)
        return sizes


def varied(values: Mapping[trees.Path, Any]) -> dict[trees.Path, Any]:
    """Add noise to the floats, since two computations may agree only on zeros or on repeated rows."""
    generator = torch.Generator().manual_seed(0)
    return {
        path: x + torch.rand(x.shape, generator=generator).to(x) / 2 if x.is_floating_point() else x
        for path, x in values.items()
    }


def _declared_sum(name: str, sizes: Sizes) -> Sum | None:
    """Read an axis's name such as `past + seq` as a sum of other axes, if the example's sizes bear it out."""
    zero = dict.fromkeys(names_in(name), 0)
    constant = evaluate_formula(name, zero)
    if name.isidentifier() or constant is None or not zero or not zero.keys() <= sizes.keys():
        return None
    total = Sum(constant, {term: (evaluate_formula(name, zero | {term: 1}) or 0) - constant for term in zero})
    return total if total.of(sizes) == sizes[name] else None


def _guessed_sums(names: list[str], sizes: Sizes) -> dict[str, Sum]:
    """Find the axes that look like the sum of two others, as a mask's is of the past and the new tokens."""
    sums = {}
    ascending = sorted(names, key=sizes.__getitem__)
    for rank, name in enumerate(ascending):
        for first, second in itertools.combinations(ascending[:rank], 2):
            if sizes[first] + sizes[second] == sizes[name]:
                sums[name] = Sum(0, {first: 1, second: 1})
    return sums


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    if tensor.shape[axis] == size:
        return tensor
    if tensor.shape[axis] == 0:
        return tensor.new_ones([*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]])
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def _distinct(tries: list[Sizes]) -> list[Sizes]:
    return list({tuple(sizes.values()): sizes for sizes in tries}.values())
