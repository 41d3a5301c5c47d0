"""Fix dynamic axes, so that folding can finish the job."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Annotated

import onnx_ir as ir

from onnxpass.analysis.shapes.axes import FIXED_DIMS, axis_names, fixed_dims, read_position
from onnxpass.errors import InputError, did_you_mean
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import NAMES_PARTS
from onnxpass.framework.traits import Goal
from onnxpass.passes.infer_shapes import InferShapes

_Axis = tuple[ir.Value, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SetDimsReport(Report):
    axes_fixed: int
    still_dynamic: tuple[str, ...]


class SetDims(Pass, built_in=True):
    """Give dynamic axes of the inputs a fixed size, and infer the shapes that follow."""

    dims: Annotated[Mapping[str, int], NAMES_PARTS, "sizes by axis name, or by position as INPUT[AXIS]"]

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=True)

    def call(self, model: ir.Model) -> Result[SetDimsReport]:
        sizes, inputs = self._sizes(model), model.graph.inputs
        named = {name: self.dims[name] for name in axis_names(inputs) if name in self.dims}
        if sizes:
            _fix(sizes)
            InferShapes().call(model)
            # Where inference cannot see through an op, an output's own word for its size decides.
            _fix({axis: size for name, size in named.items() for axis in _named(model.graph.outputs, name)})
        if named:
            model.metadata_props[FIXED_DIMS] = json.dumps(fixed_dims(model) | named, sort_keys=True)
        report = SetDimsReport(axes_fixed=len(sizes), still_dynamic=_dynamic_axes(model))
        return Result(model, bool(sizes), report)

    def _sizes(self, model: ir.Model) -> dict[_Axis, int]:
        if not self.dims:
            raise InputError(f"give sizes such as batch=1; {_choices(model)}")
        sizes: dict[_Axis, int] = {}
        for key, size in self.dims.items():
            if not 0 <= size < 2**63:
                raise InputError(f"{key}={size} is not a size; give a number from 0 to 2**63 - 1")
            for value, axis in _axes_for(model, key, size):
                if sizes.setdefault((value, axis), size) != size:
                    raise InputError(f"axis {axis} of {value.name!r} is given two sizes; keep one")
        return sizes


def _named(values: Iterable[ir.Value], name: str) -> list[_Axis]:
    return [(value, axis) for value in values for axis, dim in enumerate(value.shape or ()) if dim == name]


def _axes_for(model: ir.Model, key: str, size: int) -> list[_Axis]:
    """The axes that are still to be fixed for `key`."""
    inputs = model.graph.inputs
    if axes := _named(inputs, key):
        return axes
    present: object = fixed_dims(model).get(key)
    name, axis = read_position(key) or (None, 0)
    if (value := next((value for value in inputs if value.name == name), None)) is not None:
        dims = list(value.shape or ())
        if not -len(dims) <= axis < len(dims):
            raise InputError(f"input {value.name!r} has no axis {axis}; its shape is {value.shape}")
        present = dims[axis]
        if not isinstance(present, int) or present < 0:
            return [(value, axis % len(dims))]
    if present is None:
        hint = did_you_mean(key, axis_names(inputs)) or f"; {_choices(model)}"
        raise InputError(f"no input has an axis called {key!r}{hint}")
    if present != size:
        raise InputError(f"{key} is already fixed at {present}; start from a model in which it is dynamic")
    return []


def _fix(sizes: Mapping[_Axis, int]) -> None:
    for (value, axis), size in sizes.items():
        if value.shape is not None:
            value.shape = value.shape.copy()
            value.shape[axis] = size


def _dynamic_axes(model: ir.Model) -> tuple[str, ...]:
    labels = (
        f"{value.name}[{axis}]" if isinstance(dim, int) or not dim.value else dim.value
        for value in model.graph.inputs
        for axis, dim in enumerate(value.shape or ())
        if not isinstance(dim, int) or dim < 0
    )
    return tuple(dict.fromkeys(labels))


def _choices(model: ir.Model) -> str:
    axes = _dynamic_axes(model)
    listed = ", ".join(map(repr, axes[:8])) + (", ..." if len(axes) > 8 else "")
    return f"the dynamic axes are {listed}" if axes else "the inputs have no dynamic axis"
