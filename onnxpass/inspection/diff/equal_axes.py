"""Which input axes must be equally long. `roll` lets all layers read one of those, which is no change."""

from collections.abc import Hashable

import onnx_ir as ir

from onnxpass.passes.roll.sizes import Sizes


def axis_classes(model: ir.Model) -> dict[str, tuple[Hashable, ...]]:
    """Return a key for each axis of each input. Axes that the model's ops force to be equal share theirs."""
    sizes = Sizes(model)
    shapes = {value.name or "": sizes.shape(value) for value in model.graph.inputs}
    return {name: shape for name, shape in shapes.items() if shape is not None}
