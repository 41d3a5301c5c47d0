"""Export PyTorch modules to ONNX. This is the only package that imports torch.

`api.py` runs the stages in this order: inputs/, capture/ (with blocks/ and weights/), translate/, functions/,
`finishing.py` and verify/. hf/ builds on them to export transformers models.
"""

import importlib

from onnxpass.errors import InputError, one_line
from onnxpass.lazy import require_package

_OLDEST_TORCH = (2, 9)


def check_torch() -> None:
    """Raise `InputError` unless torch is installed, new enough, and has the private modules that we use."""
    require_package("torch", extra="torch", purpose="exporting", hint=", or [hf] for Hugging Face models")
    from torch import __version__ as version

    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        raise InputError(
            f"exporting needs torch {_OLDEST_TORCH[0]}.{_OLDEST_TORCH[1]} or later, and this is {version}; "
            "run `pip install --upgrade torch`, or export with torch.onnx.export and rewrite the file"
        )
    try:
        importlib.import_module("onnxpass.exporter.torch_private")
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"exporting cannot use torch {version} ({one_line(error, 200)}); "
            "run `pip install 'onnxpass[torch]'` for a release that it can"
        ) from error


check_torch()

from onnxpass.exporter.api import export  # noqa: E402
from onnxpass.exporter.inputs.dynamic_dims import axes_to_shapes, shapes_to_axes  # noqa: E402
from onnxpass.exporter.translate.custom_ops import custom_op  # noqa: E402

__all__ = ["axes_to_shapes", "custom_op", "export", "shapes_to_axes"]
