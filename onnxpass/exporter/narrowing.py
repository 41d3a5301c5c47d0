"""Telling the user where the model fixed or narrowed an axis that was asked to be dynamic."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from onnxpass.exporter import internals
from onnxpass.exporter.blame import is_library_file
from onnxpass.exporter.capture import Captured
from onnxpass.exporter.example import Axis
from onnxpass.exporter.warning import warn

# A bound above this is an artefact, such as the end of an open slice.
_HUGE = 2**30


def warn_of_narrowed_axes(captured: Captured, agrees_at_size_one: Callable[[str], bool]) -> None:
    axes = {axis.name: axis for leaf in captured.inputs for axis in leaf.axes.values() if axis.required}
    traced = captured.traced_sizes()
    symbolic = {name: size for name, size in traced.items() if not isinstance(size, int)}
    # Where axes share a symbol, the first one stands for all; one that is a sum follows from its terms.
    names: dict[Any, str] = {}
    for name in sorted(symbolic, key=lambda name: name not in axes):
        if internals.expression(symbolic[name]).is_Symbol:
            names.setdefault(internals.expression(symbolic[name]), name)
    example = {symbol: captured.sizes[name] for symbol, name in names.items()}
    conditions = dict.fromkeys(internals.assumptions(next(iter(symbolic.values())))) if symbolic else {}

    for name in axes:
        if name not in symbolic:
            _warn(name, f"the model fixes it at {traced[name]}")
    for symbol, name in names.items():
        is_harmless_at_one = functools.cache(functools.partial(agrees_at_size_one, name))
        for condition, file, line in conditions if name in axes else ():
            from_model = bool(file) and not is_library_file(file)
            if symbol not in condition.free_symbols or not (from_model or _is_a_limit(condition)):
                continue
            sizes = _excluded_sizes(condition, symbol, example, axes[name])
            size = next((s for s in sizes if s > 1 or (from_model and not is_harmless_at_one())), None)
            if size is not None:
                text = condition.xreplace({s: type(s)(n) for s, n in names.items()})
                place = f" ({file}:{line})" if from_model else ""
                _warn(name, f"the model was captured assuming {text}{place}, which is false at size {size}")
                break


def _is_a_limit(condition: Any) -> bool:
    """PyTorch's own kernels also compare sizes with each other to pick a layout, which limits nothing."""
    return len(condition.free_symbols) == 1 and getattr(condition, "rel_op", "!=") != "!="


def _excluded_sizes(condition: Any, symbol: Any, example: dict[Any, int], axis: Axis) -> Iterator[int]:
    """Of a few likely sizes within the declared range, those at which the condition fails."""
    if not condition.free_symbols <= example.keys():
        return
    near = [abs(int(atom)) for atom in condition.atoms() if atom.is_Integer] + list(example.values())
    likely = {1, 2, 2 * max(near), *(size + step * axis.step for size in near for step in (-1, 0, 1))}
    for size in sorted(likely):
        if max(axis.least, 1) <= size <= (axis.most or _HUGE) and (size - example[symbol]) % axis.step == 0:
            with contextlib.suppress(ZeroDivisionError, TypeError, AssertionError):  # sympy's, on no value.
                if not condition.subs(example | {symbol: size}):
                    yield size


def _warn(name: str, reason: str) -> None:
    warn(f"axis {name!r} was asked to be dynamic, but {reason}")
