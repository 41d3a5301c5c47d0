"""The names of a model's dynamic axes, and how far they can be believed."""

import json
import re
from collections.abc import Iterable

import onnx_ir as ir

RANGE_CONSTRAINTS = "pkg.torch.export.ExportedProgram.range_constraints"
# On a model, as JSON: the axes that set-dims fixed, whose names are gone from the shapes.
FIXED_DIMS = "onnxpass.fixed_dims"

# A key of that record, such as `s20` or `2*s7 + 1`. Sizes that depend on data are called `u0`.
_RECORDED_SIZE = re.compile(r"\bs\d+[^:,s]*:")


def axis_names(values: Iterable[ir.Value]) -> list[str]:
    """The name of each named axis, repeats included."""
    dims = (dim for value in values for dim in value.shape or ())
    return [dim.value for dim in dims if not isinstance(dim, int) and dim.value]


def fixed_dims(model: ir.Model) -> dict[str, int]:
    """The record, less whatever in it is not a name with a size."""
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
    """The input and the axis that `image[2]` or `image:2` names."""
    match = re.fullmatch(r"(.+?)\s*(?:\[\s*(-?\d{1,3})\s*\]|:\s*(-?\d{1,3}))", label)
    return match and (match[1], int(match[2] or match[3]))
