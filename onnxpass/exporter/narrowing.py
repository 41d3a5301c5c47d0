"""Telling the user where the model fixed or narrowed an axis that was asked to be dynamic."""

from typing import Any

from onnxpass.exporter import internals
from onnxpass.exporter.blame import is_library_file
from onnxpass.exporter.capture import Captured
from onnxpass.exporter.example import Axis
from onnxpass.exporter.warning import warn

# A bound above this is an artefact, such as the end of an open slice.
_HUGE = 2**30


def warn_of_narrowed_axes(captured: Captured) -> None:
    axes = {axis.name: axis for leaf in captured.inputs for axis in leaf.axes.values() if axis.required}
    traced = captured.traced_sizes()
    symbols: dict[Any, str] = {}
    for name, size in traced.items():
        if not isinstance(size, int) and internals.expression(size).is_Symbol:
            symbols.setdefault(internals.expression(size), name)
    example = {symbol: captured.sizes[name] for symbol, name in symbols.items()}
    any_size = next((size for size in traced.values() if not isinstance(size, int)), None)
    conditions = [] if any_size is None else list(dict.fromkeys(internals.assumptions(any_size)))

    for name, axis in axes.items():
        if isinstance(traced[name], int):
            _warn(name, f"the model fixes it at {traced[name]}")
            continue
        symbol = internals.expression(traced[name])
        if symbols.get(symbol, name) in axes and symbols.get(symbol) != name:
            continue  # It follows from other axes, which are reported.
        for condition, file, line in conditions:
            if symbol in condition.free_symbols and condition.free_symbols <= example.keys():
                from_model = bool(file) and not is_library_file(file)
                size = _excluded_size(condition, symbol, example, axis, smallest=1 if from_model else 2)
                if size is not None and (from_model or _is_a_limit(condition)):
                    text = condition.xreplace({s: type(s)(n) for s, n in symbols.items()})
                    place = f" ({file}:{line})" if from_model else ""
                    _warn(
                        name, f"the model was captured assuming {text}{place}, which is false at size {size}"
                    )
                    break


def _is_a_limit(condition: Any) -> bool:
    """PyTorch's own kernels also compare sizes with each other to pick a layout, which limits nothing."""
    return len(condition.free_symbols) == 1 and getattr(condition, "rel_op", "!=") != "!="


def _excluded_size(
    condition: Any, symbol: Any, example: dict[Any, int], axis: Axis, *, smallest: int
) -> int | None:
    """A size within the declared range at which the condition fails, if a few likely ones hold one."""
    near = [abs(int(atom)) for atom in condition.atoms() if atom.is_Integer] + list(example.values())
    likely = {1, 2, 2 * max(near), *(size + step * axis.step for size in near for step in (-1, 0, 1))}
    for size in sorted(likely):
        declared = max(axis.least, smallest) <= size <= (axis.most or _HUGE)
        if declared and (size - example[symbol]) % axis.step == 0:
            try:
                if not condition.subs(example | {symbol: size}):
                    return size
            except (ZeroDivisionError, TypeError, AssertionError):
                continue
    return None


def _warn(name: str, reason: str) -> None:
    warn(f"axis {name!r} was asked to be dynamic, but {reason}")
