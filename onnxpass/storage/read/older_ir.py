"""What onnx-ir before 1.2 would lose in silence. With such a release, a model that has it is refused."""

import onnx
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.storage.map_types import leaf_types
from onnxpass.storage.slots import Parts

IS_OLDER = not hasattr(ir, "OpaqueType")
_DTYPES = frozenset(ir.DataType)


def refuse_what_is_lost(model: onnx.ModelProto, parts: Parts) -> None:
    if IS_OLDER and (lost := _first_loss(model, parts)):
        raise InputError(
            f"the model has {lost}, which onnx-ir {ir.__version__} cannot keep; "
            "run `pip install --upgrade onnx-ir`"
        )


def _first_loss(model: onnx.ModelProto, parts: Parts) -> str | None:
    if any(leaf.WhichOneof("value") in ("map_type", "opaque_type") for leaf in leaf_types(model, parts)):
        return "a map or an opaque type"
    for tensor, _ in parts.tensors():
        if tensor.data_type not in _DTYPES:
            return f"a tensor of element type {tensor.data_type}"
        if any(text.endswith(b"\0") for text in tensor.string_data):
            return "a string that ends in a zero byte"
    return None
