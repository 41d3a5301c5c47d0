"""PyTorch modules in, ONNX models out. The only package that imports torch."""

from onnxpass.lazy import require

require("torch", extra="torch", purpose="exporting", hint=", or [hf] for Hugging Face models")

from onnxpass.exporter.torch_version import check_torch  # noqa: E402

check_torch()

from onnxpass.exporter.api import export  # noqa: E402
from onnxpass.exporter.inputs.dynamic_dims import axes_to_shapes, shapes_to_axes  # noqa: E402
from onnxpass.exporter.translate.custom_ops import custom_op  # noqa: E402

__all__ = ["axes_to_shapes", "custom_op", "export", "shapes_to_axes"]
