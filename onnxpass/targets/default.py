"""What the passes assume when no target is named."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxpass.targets.onnxruntime import DEFAULT_VERSION, OnnxRuntime
from onnxpass.targets.tensorrt.functions import hazards


class NoTarget(OnnxRuntime):
    """Standard ops only, in the forms that the default version of onnxruntime runs rightly."""

    name = "standard ONNX"
    domains = ()
    extra_fusions = ()
    table_note = (
        "in the standard form onnxruntime dequantizes a whole embedding table on each run; "
        "--target onnxruntime avoids that"
    )

    def function_warnings(self, function: ir.Function, model: ir.Model) -> Iterable[str]:
        """Return TensorRT's warnings: the file may still go there, and it misreads some valid functions."""
        return hazards(function, model)


NO_TARGET = NoTarget(DEFAULT_VERSION)
