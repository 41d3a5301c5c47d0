"""The types of weights that transformers.js knows as `dtype`, and which of them a model has."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.walking import all_nodes
from onnxpass.graph.weights import stored_tensors
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.recipes import uncast

SUFFIXES = {"fp32": "", "fp16": "_fp16", "q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16"}
# Without `repack`, a quantized checkpoint would keep its own codes.
PASSES = {
    "fp32": "repack{float}",
    "fp16": "repack{float},convert-precision{float16}",
    "q8": "quantize{int8}",
    "q4": "quantize{int4}",
    "q4f16": "convert-precision{float16},quantize{int4}",
}
# What each device loads unasked, the best first. Not every GPU has float16.
PREFERENCES = {"wasm": ("q8", "fp32", "fp16", "q4", "q4f16"), "webgpu": ("fp32", "q4", "q8", "q4f16", "fp16")}


def weight_bits(model: ir.Model) -> int | None:
    """Return the bits of the model's narrowest integer weights, or None if it has none."""
    return min(_code_widths(model), default=None)


def _code_widths(model: ir.Model) -> Iterator[int]:
    nodes = list(all_nodes(model))
    tensors = [tensor for _, tensor in stored_tensors(model)]
    products = (node for node in nodes if node.op_type == "MatMulNBits")
    yield from (getattr(node.attributes.get("bits"), "value", None) or 4 for node in products)
    # Without scales, a matrix of bytes is a mask or a table of indices.
    has_scales = any(isinstance(uncast(tensor), Scales) for tensor in tensors)
    if has_scales or any(node.op_type == "DequantizeLinear" for node in nodes):
        dtypes = (tensor.dtype for tensor in tensors if len(tensor.shape) > 1)
        yield from (dtype.bitwidth for dtype in dtypes if dtype.is_integer() and dtype.bitwidth <= 8)


def weight_type(parts: Collection[ir.Model]) -> str:
    """Return the type of a model that has these parts.

    Raises:
        InputError: transformers.js has no name for it.
    """
    bits = min(filter(None, map(weight_bits, parts)), default=None)
    dtypes = {tensor.dtype for part in parts for _, tensor in stored_tensors(part)}
    floats = {dtype for dtype in dtypes if dtype.is_floating_point() and dtype.bitwidth < 32}
    if others := sorted(dtype.name.lower() for dtype in floats - {ir.DataType.FLOAT16}):
        raise InputError(f"transformers.js has no type for {others[0]}; use float16, int8 or int4")
    is_half = bool(floats)
    if bits is None:
        return "fp16" if is_half else "fp32"
    if bits <= 4:
        return "q4f16" if is_half else "q4"
    if is_half:
        raise InputError("transformers.js has no type for int8 with float16; leave out --precision")
    return "q8"
