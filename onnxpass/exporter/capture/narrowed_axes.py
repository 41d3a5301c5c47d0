"""Finding the sizes at which a captured program is wrong, and warning of them.

    if x.shape[1] > 512: ...   ->   "captured assuming length <= 512 (model.py:9), which is false at size 513"

Capture follows one side of a branch on a size. The conditions that it assumed are returned in terms of the
axes' names, and `size_checks.py` makes the model fail where one is false.
"""

import bisect
import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from onnxpass.exporter.blocks.unrolling import unroll_program
from onnxpass.exporter.capture.flat_module import flat_inputs
from onnxpass.exporter.capture.torch_export import Captured
from onnxpass.exporter.inputs.example import DynamicAxis
from onnxpass.exporter.inputs.example_sizes import Resizer, Sizes, varied
from onnxpass.exporter.inputs.request import Request
from onnxpass.exporter.messages import ExportWarning, is_library_file, warn
from onnxpass.exporter.verify.eager import as_array, run_eagerly
from onnxpass.measure.compare import compare

# A bound above this is an artefact, such as the end of an open slice.
_HUGE = 2**30
_LARGEST_TRIAL, _LARGEST_PERIOD = 4097, 64
# The sides of a branch on a remainder may agree by chance at the first size that takes the other.
_SPECIAL_TRIALS = 3


class NarrowedAxis(ExportWarning):
    """A warning that the model does not take every size of an axis that was asked to be dynamic."""

    def __init__(self, axis: str, reason: str) -> None:
        super().__init__(axis, reason)
        self.axis = axis
        self.reason = reason

    def __str__(self) -> str:
        return f"axis {self.axis!r} was asked to be dynamic, but {self.reason}"


def size_conditions(request: Request, captured: Captured, decomposed: Any) -> list[Any]:
    """Return what must hold of the axes for the program to be right, and warn of each narrowed axis."""
    search = _ConditionFilter(request, captured, decomposed)
    for name, size in captured.fixed.items():
        cause = f"{captured.static[name]} it, which " if name in captured.static else ""
        search.warn(name, f"the model {cause}fixes it at {size}")
    for size, names in captured.squeezed_axes():
        search.add_squeeze(size, names)
    for condition, file, line in captured.branches:
        if file and not is_library_file(file):
            search.add(condition, f"{file}:{line}", is_branch=True)
    for condition, file, line in captured.assumptions:
        search.add(condition, f"{file}:{line}" if file and not is_library_file(file) else "")
    return list(search.conditions.values())


class _ConditionFilter:
    """Picks the assumptions of a capture that limit the model. Most only come from a choice of kernel."""

    def __init__(self, request: Request, captured: Captured, decomposed: Any) -> None:
        self._resizer = Resizer(request.example)
        self._sizes = captured.sizes
        self._agrees = functools.cache(functools.partial(_agrees_at, request, captured, decomposed))
        self._unwarned = {name for name, axis in self._resizer.axes.items() if axis.required}
        self._seen: set[Any] = set()
        self.conditions: dict[Any, Any] = {}
        named = {name: _symbol(name) for name in captured.names.values()} | captured.fixed
        for name, total in self._resizer.declared.items():
            named[name] = total.of(named) if named.keys() >= total.factors.keys() else _symbol(name)
        self._named = {symbol: sympy.sympify(named[name]) for symbol, name in captured.names.items()}

    def warn(self, name: str, reason: str) -> None:
        if name in self._unwarned:
            self._unwarned.remove(name)
            warn(NarrowedAxis(name, reason))

    def add_squeeze(self, size: Any, names: Sequence[str]) -> None:
        """Require a squeezed size not to be 1.

        PyTorch would remove that axis, and a graph's ranks are fixed.
        """
        if not names or not size.free_symbols <= self._named.keys():
            return
        for name in names:
            self.warn(name, "the model squeezes it, and the ONNX model keeps it also at size 1")
        self._keep(sympy.Ne(size.xreplace(self._named), 1))

    def add(self, condition: Any, place: str, *, is_branch: bool = False) -> None:
        """Keep an assumption if it limits the model. `place` is the model's own line that made it, if any."""
        if not condition.free_symbols <= self._named.keys():
            return
        condition = _not_strict(condition.xreplace(self._named))
        if not condition.free_symbols or (condition, bool(place)) in self._seen:
            return
        self._seen.add((condition, bool(place)))
        is_shortcut = bool(place) and self._is_harmless_shortcut(condition)
        is_needed = is_branch and not is_shortcut and not _holds_from_two(condition)
        for name in self._axes_in(condition):
            sizes = _excluded_sizes(condition, name, self._sizes, self._resizer, is_in_range=not is_branch)
            doubtful = (size for size in sizes if size < 2 or not is_shortcut)
            is_needed |= self._narrows(condition, name, doubtful, place)
        if is_needed:
            self._keep(condition)

    def _narrows(self, condition: Any, name: str, sizes: Iterator[int], place: str) -> bool:
        """Whether the program is wrong at one of these sizes. Warns if that size is in the axis's range."""
        bad = next((size for size in sizes if self._matters(condition, name, size, bool(place))), None)
        if bad is not None and _is_in_range(self._resizer.axes[name], bad):
            assumed = f"{condition} ({place})" if place else condition
            self.warn(name, f"the model was captured assuming {assumed}, which is false at size {bad}")
        return bad is not None

    def _is_harmless_shortcut(self, condition: Any) -> bool:
        """Whether the branch not taken is for special sizes, at which the captured one is right too.

        An example is a table of positions that is resized unless it fits already.
        """
        if getattr(condition, "rel_op", "") != "!=":
            return False
        axes = self._axes_in(condition)
        groups = dict.fromkeys([tuple(axes), *((name,) for name in axes)])
        trials = [c for group in groups if group for c in _first_failures(condition, group, self._sizes)]
        return bool(trials) and all(self._agrees(*changes.items()) for changes in trials)

    def _matters(self, condition: Any, name: str, size: int, from_model: bool) -> bool:
        """Whether the condition's failure at this size of the axis makes the program wrong."""
        # Models and kernels branch on 0 and 1 all the time, mostly to take a shortcut.
        if size == 0:
            return from_model and self._agrees((name, 0)) is False
        if size == 1:
            return from_model and not self._agrees((name, 1))
        return from_model or _is_size_limit(condition)

    def _keep(self, condition: Any) -> None:
        """Add a condition, relaxed to admit the sizes 0 and 1 where the program gives PyTorch's results."""
        harmless = [
            sympy.Eq(_symbol(name), size)
            for name in self._axes_in(condition)
            for size in (0, 1)
            if _fails(condition, self._sizes | {name: size}) and self._agrees((name, size))
        ]
        if ~condition not in harmless:
            self.conditions.setdefault(condition, sympy.Or(condition, *harmless))

    def _axes_in(self, condition: Any) -> list[str]:
        return sorted(symbol.name for symbol in condition.free_symbols if symbol.name in self._resizer.axes)


def _symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True)


def _not_strict(condition: Any) -> Any:
    """Rewrite `n < 5` as `n <= 4`, so that a guard and the range that follows from it are one condition."""
    if getattr(condition, "rel_op", "") not in ("<", ">") or not all(
        side.is_integer for side in condition.args
    ):
        return condition
    left, right = condition.args
    return left <= right - 1 if condition.rel_op == "<" else left >= right + 1


def _holds_from_two(condition: Any) -> bool:
    """Whether the condition is sure to hold if no size is 0 or 1."""
    larger = {symbol: sympy.Dummy(integer=True, nonnegative=True) + 2 for symbol in condition.free_symbols}
    return condition.xreplace(larger) is sympy.true


def _agrees_at(
    request: Request, captured: Captured, decomposed: Any, *changes: tuple[str, int]
) -> bool | None:
    """Whether the program gives the eager module's results at these sizes. None if the module fails."""
    resizer = Resizer(request.example)
    sizes = resizer.changed(dict(changes)) | dict(changes)  # Also outside an axis's declared range.
    values, copies = (varied(resizer.values(sizes)) for _ in range(2))  # The module may edit its inputs.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            expected = run_eagerly(request.model, request.example, values, request.training)
        except Exception:  # The module may reject these sizes in any way.
            return None
        program = unroll_program(decomposed)
        inputs = flat_inputs(captured.inputs, copies)
        try:
            results = [as_array(tensor) for tensor in _run(program, inputs)]
        except Exception:  # So may torch's kernels and the program's own assertions.
            return False
        return compare(expected, results).close


def _run(program: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run a decomposed program without its checks of the inputs' sizes, and return the user's outputs."""
    signature = program.graph_signature
    weights = program.state_dict | program.constants
    given = iter(inputs)
    values = [next(given) if spec.target is None else weights[spec.target] for spec in signature.input_specs]
    results = zip(signature.output_specs, program.graph_module(*values), strict=True)
    return [result for spec, result in results if spec.kind.name == "USER_OUTPUT"]


def _is_size_limit(condition: Any) -> bool:
    """Whether the condition bounds one axis.

    Kernels also compare sizes to pick a layout, which limits nothing.
    """
    return len(condition.free_symbols) == 1 and getattr(condition, "rel_op", "!=") != "!="


def _excluded_sizes(
    condition: Any, name: str, example: Sizes, resizer: Resizer, *, is_in_range: bool
) -> Iterator[int]:
    """Yield those of a few likely sizes of the axis at which the condition fails. Size 0 comes last."""
    axis = resizer.axes[name]
    for size in _likely_sizes(condition, axis, example):
        if (_is_in_range(axis, size) or not is_in_range) and (size - example[name]) % axis.step == 0:
            sizes = example | {name: size}
            if _fails(condition, resizer.changed(sizes) if len(condition.free_symbols) > 1 else sizes):
                yield size


def _likely_sizes(condition: Any, axis: DynamicAxis, example: Sizes) -> list[int]:
    """Return small sizes, and those around the example's sizes and the condition's numbers."""
    near = [abs(int(atom)) for atom in condition.atoms() if atom.is_Number and atom.is_finite]
    near += example.values()
    likely = {1, 2, 2 * max(near), *(size + step * axis.step for size in near for step in (-1, 0, 1))}
    return [*sorted(size for size in likely if size > 0), 0]


def _first_failures(inequality: Any, axes: Sequence[str], example: Sizes) -> list[Sizes]:
    """Return a few sizes from 2 on that, given to all these axes, make the inequality's sides equal."""

    def difference(size: int) -> Any:
        sizes = example | dict.fromkeys(axes, size)
        return (inequality.lhs - inequality.rhs).subs({_symbol(name): n for name, n in sizes.items()})

    sizes = range(2, _LARGEST_TRIAL)
    crossing = list[int]()
    # Most such sizes only grow or only shrink with the axes. A remainder comes round soon.
    with contextlib.suppress(ZeroDivisionError, TypeError, AssertionError):
        start = difference(2)
        place = bisect.bisect_left(sizes, True, key=lambda n: bool(difference(n) * start <= 0))
        crossing += sizes[place : place + 1]
    tries = (dict.fromkeys(axes, size) for size in (*sizes[:_LARGEST_PERIOD], *crossing))
    return list(itertools.islice((c for c in tries if _fails(inequality, example | c)), _SPECIAL_TRIALS))


def _is_in_range(axis: DynamicAxis, size: int) -> bool:
    return axis.least <= size <= (axis.most or _HUGE)


def _fails(condition: Any, sizes: Sizes) -> bool:
    """Whether the condition is false at these sizes."""
    with contextlib.suppress(ZeroDivisionError, TypeError, AssertionError):  # sympy's, where it has no value.
        return not condition.subs({_symbol(name): size for name, size in sizes.items()})
    return False
