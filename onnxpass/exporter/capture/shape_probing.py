"""Shape inference for code that cannot run on fake tensors, by running it on real ones of three sizes.

Each axis of a result is fitted to a formula in the arguments' axes. One that fits none depends on data.

    (3, 5) gives (3, 10), (6, 10) gives (6, 20), (9, 20) gives (9, 40)   ->   (a, b) gives (a, 2 * b)
"""

import concurrent.futures
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onnxpass.errors import ExportError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.inputs import trees

# The example's sizes, then sizes that keep its sums and multiples, then sizes that differ from each other.
_SIZES: tuple[Callable[[int, int], int], ...] = (
    lambda size, rank: size,
    lambda size, rank: 2 * size,
    lambda size, rank: size * (3 + rank % 5) if size < 64 else size + 64 * (1 + rank % 5),
)


def probe(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return what `function` would return during capture, with fake tensors of the right shapes."""
    leaves = trees.leaves((args, kwargs))
    sizes = [size for leaf in leaves for size in _sizes_of(leaf.value) if isinstance(size, torch.SymInt)]
    runs: list[list[int]] = []
    results = []
    for rule in _SIZES if sizes else _SIZES[:1]:
        factories = {leaf.path: _factory(leaf.value, rule) for leaf in leaves}
        # Another thread has none of the capture's modes.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                results.append(pool.submit(_run, function, (args, kwargs), factories).result())
            except Exception as error:
                if runs:
                    continue
                raise ExportError(
                    f"{name} cannot be traced, and failed on made-up inputs when run to learn the shapes of "
                    f"its results ({one_line(error)})"
                ) from None
        runs.append([torch_private.size_with(size, rule) for size in sizes])
    return _fitted(results, sizes, runs)


def _fitted(results: list[Any], sizes: Sequence[Any], runs: list[list[int]]) -> Any:
    """Return a result of fake tensors whose shapes fit all the real ones. `runs` has `sizes` in each run."""
    is_certain = len(runs) > 1 or not sizes
    fakes = {}
    for column in zip(*map(trees.tensors, results), strict=True):
        shapes = [leaf.value.shape for leaf in column]
        first = column[0].value
        shape = [_fit_size(seen, sizes, runs, is_certain) for seen in zip(*shapes, strict=True)]
        fakes[column[0].path] = torch.empty(shape, dtype=first.dtype, device=first.device)
    return trees.rebuild(results[0], fakes)


def _sizes_of(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else (value,)


def _factory(value: Any, rule: Callable[[int, int], int]) -> Callable[[], Any]:
    """Return a function that makes a real value like this fake one, at the sizes that `rule` gives."""
    if not isinstance(value, torch.Tensor):
        known = torch_private.size_with(value, rule)
        return lambda: known
    shape = [torch_private.size_with(size, rule) for size in value.shape]
    dtype, device = value.dtype, value.device
    # Zero is a valid index, and ones divide and leave a mask open.
    fill = 1 if dtype.is_floating_point or dtype == torch.bool else 0
    return lambda: torch.full(shape, fill, dtype=dtype, device=device)


def _run(function: Callable[..., Any], arguments: Any, factories: dict[trees.Path, Callable[[], Any]]) -> Any:
    args, kwargs = trees.rebuild(arguments, {path: make() for path, make in factories.items()})
    with torch.no_grad():
        return function(*args, **kwargs)


def _fit_size(seen: Sequence[int], sizes: Sequence[Any], runs: list[list[int]], is_certain: bool) -> Any:
    """Return a constant or a formula in `sizes` that gives the size `seen` in each run, or a new symbol."""
    if is_certain and len(set(seen)) == 1:
        return seen[0]
    for rule in _candidate_formulas(len(sizes), seen[0], runs[0]) if is_certain else ():
        if all(rule(run) == size for run, size in zip(runs, seen, strict=True)):
            return rule(sizes)
    return torch_private.fresh_size()


def _candidate_formulas(
    count: int, size: int, example: list[int]
) -> Iterator[Callable[[Sequence[Any]], Any]]:
    """Yield ways to compute a size from the arguments' sizes, the simplest first."""
    for a in range(count):
        yield lambda s, a=a: s[a]  # type: ignore[misc]
    for a in (a for a in range(count) if example[a] and size):
        yield lambda s, a=a: s[a] + (size - example[a])  # type: ignore[misc]
        yield lambda s, a=a: s[a] * (size // example[a])  # type: ignore[misc]
        yield lambda s, a=a: s[a] // max(example[a] // size, 1)  # type: ignore[misc]
    for a, b in itertools.combinations(range(count), 2):
        yield lambda s, a=a, b=b: s[a] + s[b]  # type: ignore[misc]
        yield lambda s, a=a, b=b: s[a] * s[b]  # type: ignore[misc]
