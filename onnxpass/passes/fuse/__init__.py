"""Not built yet."""

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result


class Fuse(Pass, built_in=True):
    """Not built yet."""

    def call(self, model: ir.Model) -> Result[Report]:
        raise InputError("this pass is not built yet")
