"""Reading a model."""

import os

import onnx_ir as ir

from onnxpass.analysis.graphs import check_limits


def load(path: str | os.PathLike[str], *, check_data: bool = True) -> ir.Model:
    model = ir.load(os.path.abspath(path), format="protobuf")
    check_limits(model)
    return model


def missing_data(model: ir.Model) -> list[str]:
    return []
