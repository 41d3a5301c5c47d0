"""PyTorch modules in, ONNX models out. The only package that imports torch.

`api.py` runs the stages: inputs/, capture/, translate/, functions/, then `finishing.py` and verify/.
"""

from onnxpass.errors import InputError
from onnxpass.lazy import require


def check_torch(oldest: tuple[int, int] = (2, 9)) -> None:
    require("torch", extra="torch", purpose="exporting", hint=", or [hf] for Hugging Face models")
    from torch import __version__ as version

    if tuple(map(int, version.split(".")[:2])) < oldest:
        raise InputError(
            f"exporting needs torch {oldest[0]}.{oldest[1]} or later, and this is {version}; "
            "run `pip install --upgrade torch`, or export with torch.onnx.export and rewrite the file"
        )


check_torch()

from onnxpass.exporter.api import export  # noqa: E402
from onnxpass.exporter.inputs.dynamic_dims import axes_to_shapes, shapes_to_axes  # noqa: E402
from onnxpass.exporter.translate.custom_ops import custom_op  # noqa: E402

__all__ = ["axes_to_shapes", "custom_op", "export", "shapes_to_axes"]
