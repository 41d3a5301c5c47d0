"""The `set-dims` pass."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import NAMES_PARTS
from onnxpass.framework.traits import Goal
from onnxpass.graph.axes import (
    FIXED_DIMS,
    ValueAxis,
    axes_named,
    axis_choices,
    axis_names,
    chosen_sizes,
    dynamic_axes,
    fixed_dims,
    plain_dims,
)
from onnxpass.passes.infer_shapes import InferShapes


@dataclasses.dataclass(frozen=True, kw_only=True)
class SetDimsReport(Report):
    axes_fixed: int
    still_dynamic: tuple[str, ...]


class SetDims(Pass, built_in=True):
    """Give dynamic axes of the inputs a fixed size, and infer the shapes that follow.

    A later `optimize` then folds the shape arithmetic.

    Raises:
        InputError: No input has such a dynamic axis, or the sizes contradict each other.

    Example:
        passes.SetDims({"batch": 1, "sequence": 128})(model)
    """

    dims: Annotated[Mapping[str, int], NAMES_PARTS, "sizes by axis name or as INPUT[AXIS]; both take globs"]

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=True, sizes=tuple(self.dims.items()))

    def call(self, model: ir.Model) -> Result[SetDimsReport]:
        if not self.dims:
            raise InputError(f"give sizes such as batch=1; {axis_choices(model)}")
        sizes, inputs = chosen_sizes(model, self.dims), model.graph.inputs
        dims = plain_dims(model, self.dims)
        named = {name: dims[name] for name in axis_names(inputs) if name in dims}
        if sizes:
            _fix_axes(sizes)
            InferShapes().call(model)
            # Where inference cannot see through an op, an output's axis is fixed by its declared name.
            _fix_axes(
                {axis: size for name, size in named.items() for axis in axes_named(model.graph.outputs, name)}
            )
        if named:
            model.metadata_props[FIXED_DIMS] = json.dumps(fixed_dims(model) | named, sort_keys=True)
        report = SetDimsReport(
            axes_fixed=len(sizes), still_dynamic=tuple(dict.fromkeys(dynamic_axes(model).values()))
        )
        return Result(model, bool(sizes), report)


def _fix_axes(sizes: Mapping[ValueAxis, int]) -> None:
    for (value, axis), size in sizes.items():
        if value.shape is not None:
            value.shape = value.shape.copy()
            value.shape[axis] = size
