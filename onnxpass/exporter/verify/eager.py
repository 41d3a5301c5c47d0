"""Running the user's module on real tensors, for the results that an export is compared with."""

from collections.abc import Mapping
from typing import Any

import torch

from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.flat_module import flat_outputs
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import Example
from onnxpass.measure.compare import Array


def run_eagerly(
    module: Any, example: Example, values: Mapping[trees.Path, Any], training: bool | None
) -> list[Array]:
    """Return the module's outputs for the example with these leaves. The module is left as it was."""
    args, kwargs = example.call(values)
    with (
        torch.no_grad(),
        torch_private.without_fast_attention(),
        preserved(module, training=training, runs=True),
    ):
        return [as_array(tensor) for tensor in flat_outputs(module(*args, **kwargs))]


def as_array(tensor: torch.Tensor) -> Array:
    """Copy a tensor to an array in the ONNX model's form, where a complex number is a pair of reals."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return torch_private.onnx_tensor(real.detach().cpu().clone()).numpy()
