"""The names of a model's dynamic axes: listing them, choosing sizes by them, and whether to believe them."""

import fnmatch
import json
import re
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean

# A value, and the index of one of its axes.
ValueAxis = tuple[ir.Value, int]

RANGE_CONSTRAINTS = "pkg.torch.export.ExportedProgram.range_constraints"
# On a model, as JSON: the axes that set-dims fixed, whose names are gone from the shapes.
FIXED_DIMS = "onnxpass.fixed_dims"

# A key of the range constraints, such as `s20` or `2*s7 + 1`. Sizes that depend on data are called `u0`.
_RECORDED_SIZE = re.compile(r"\bs\d+[^:,s]*:")
_FORMULA = re.compile(r"[+*(]|//| - ")


def axis_names(values: Iterable[ir.Value]) -> list[str]:
    """Return the name of each named axis of the values, repeats included."""
    dims = (dim for value in values for dim in value.shape or ())
    return [dim.value for dim in dims if not isinstance(dim, int) and dim.value]


def fixed_dims(model: ir.Model) -> dict[str, int]:
    """Return the sizes that `set-dims` recorded in the model, ignoring malformed entries."""
    try:
        recorded = json.loads(model.metadata_props.get(FIXED_DIMS, "{}"))
    except (ValueError, RecursionError):
        return {}
    entries = recorded.items() if isinstance(recorded, dict) else ()
    return {name: size for name, size in entries if type(size) is int and size >= 0}


def names_tie_axes(model: ir.Model) -> bool:
    """Whether input axes that share a name are surely equal.

    No runtime enforces that, and many files call unrelated axes `seq` or `?`. It is believed only if
    torch.export recorded its symbols, and naming them did not give two of them one name.
    """
    recorded = _RECORDED_SIZE.findall(model.graph.metadata_props.get(RANGE_CONSTRAINTS, ""))
    names = {*axis_names(model.graph.inputs), *fixed_dims(model)}
    return len(names) == len(recorded) > 0


def read_position(label: str) -> tuple[str, int] | None:
    """Parse `image[2]` or `image:2` into the input's name and the axis, or return None."""
    match = re.fullmatch(r"(.+?)\s*(?:\[\s*(-?\d{1,3})\s*\]|:\s*(-?\d{1,3}))", label)
    return match and (match[1], int(match[2] or match[3]))


def size_or_name(dim: int | ir.SymbolicDim) -> int | str:
    """Return a fixed axis's size, or a dynamic one's name, which may be empty."""
    if isinstance(dim, int):
        return dim if dim >= 0 else ""  # Some converters write -1 for a dynamic axis.
    return dim.value or ""


def expand_globs(
    dims: Mapping[str, int], shapes: Mapping[str, Sequence[object]], fixed: Iterable[str] = ()
) -> dict[str, int]:
    """Replace each glob among the keys by the dynamic axes that it matches. One that matches none stays.

    `*seq*` matches axes by name, but no formula such as `past + seq`, and `past.*[2]` matches inputs.
    A plain key wins over a glob, and a later glob over an earlier one.

    Args:
        shapes: Each input's shape, in which a dynamic axis is its name, or "".
        fixed: The names of axes that are no longer dynamic.
    """
    labels = [
        size or f"{name}[{axis}]"
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
        if isinstance(size, str)
    ]
    labels = list(dict.fromkeys((*labels, *fixed)))
    matched: dict[str, int] = {}
    plain = {}
    for key, size in dims.items():
        is_glob = key not in labels and ("*" in key or "?" in key)
        if is_glob and (matches := _matches(key, labels, shapes)):
            matched |= dict.fromkeys(matches, size)
        else:
            plain[key] = size
    return matched | plain


def _matches(glob: str, labels: Sequence[str], shapes: Mapping[str, Sequence[object]]) -> list[str]:
    pattern, axis = read_position(glob) or (glob, None)
    pattern = pattern.replace("[", "[[]")
    if axis is None:
        return [label for label in fnmatch.filter(labels, pattern) if not _FORMULA.search(label)]
    sizes = {name: shapes[name][axis:][:1] for name in fnmatch.filter(shapes, pattern)}
    dynamic = (name for name, size in sizes.items() if size and isinstance(size[0], str))
    return [f"{name}[{axis}]" for name in dynamic if -axis <= len(shapes[name])]


def plain_dims(model: ir.Model, dims: Mapping[str, int]) -> dict[str, int]:
    """Return the user's sizes with their globs expanded to this model's axes."""
    shapes = {value.name or "": list(map(size_or_name, value.shape or ())) for value in model.graph.inputs}
    return expand_globs(dims, shapes, fixed_dims(model))


def axes_named(values: Iterable[ir.Value], name: str) -> list[ValueAxis]:
    return [(value, axis) for value in values for axis, dim in enumerate(value.shape or ()) if dim == name]


def dynamic_axes(model: ir.Model) -> dict[ValueAxis, str]:
    """Map each dynamic axis of the inputs to its name, or to its position (`x[0]`) if it has none."""
    return {
        (value, axis): f"{value.name}[{axis}]" if isinstance(dim, int) or not dim.value else dim.value
        for value in model.graph.inputs
        for axis, dim in enumerate(value.shape or ())
        if not isinstance(dim, int) or dim < 0
    }


def axis_choices(model: ir.Model) -> str:
    """List the dynamic axes, for the end of an error message."""
    axes = list(dict.fromkeys(dynamic_axes(model).values()))
    listed = ", ".join(map(repr, axes[:8])) + (", ..." if len(axes) > 8 else "")
    return f"the dynamic axes are {listed}" if axes else "the inputs have no dynamic axis"


def chosen_sizes(model: ir.Model, dims: Mapping[str, int]) -> dict[ValueAxis, int]:
    """Resolve the user's sizes, keyed by axis name, position or glob, to the inputs' axes.

    Raises:
        InputError: A key names no dynamic axis, or a size is invalid or contradicts another.
    """
    sizes: dict[ValueAxis, int] = {}
    for key, size in plain_dims(model, dims).items():
        if not 0 <= size < 2**63:
            raise InputError(f"{key}={size} is not a size; give a number from 0 to 2**63 - 1")
        for value, axis in _axes_for(model, key, size):
            if sizes.setdefault((value, axis), size) != size:
                raise InputError(f"axis {axis} of {value.name!r} is given two sizes; keep one")
    return sizes


def _axes_for(model: ir.Model, key: str, size: int) -> list[ValueAxis]:
    """Return the dynamic axes that a key names, or none if the axis is already fixed at this size."""
    inputs = model.graph.inputs
    if axes := axes_named(inputs, key):
        return axes
    present: object = fixed_dims(model).get(key)
    name, axis = read_position(key) or (None, 0)
    value = next((value for value in inputs if value.name == name), None)
    if value is not None:
        dims = list(value.shape or ())
        if not -len(dims) <= axis < len(dims):
            raise InputError(f"input {value.name!r} has no axis {axis}; its shape is {value.shape}")
        present = dims[axis]
        if not isinstance(present, int) or present < 0:
            return [(value, axis % len(dims))]
    if present is None:
        hint = did_you_mean(key, axis_names(inputs)) or f"; {axis_choices(model)}"
        raise InputError(f"no input has an axis called {key!r}{hint}")
    if present != size:
        raise InputError(f"{key} is already fixed at {present}; start from a model in which it is dynamic")
    return []
