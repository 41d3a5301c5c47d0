"""How many multiply-adds a node takes."""

import math

import onnx_ir as ir

from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import UnknownError, known
from onnxpass.analysis.shapes.inference import Inference


def multiply_adds(node: ir.Node, inference: Inference) -> int | None:
    """Those of matrix products, convolutions and attention. None if a size that counts is unknown."""

    def shape(value: ir.Value | None) -> tuple[int, ...]:
        return known(as_ints(inference.fact(known(value)).shape))

    def results() -> int:
        return math.prod(shape(node.outputs[0]))

    try:
        match node.op_type:
            case "MatMul" | "MatMulInteger" | "MatMulNBits" | "QLinearMatMul":
                return results() * shape(node.inputs[0])[-1]
            case "Gemm":
                return math.prod(shape(node.inputs[0])) * shape(node.outputs[0])[-1]
            case "Conv" | "ConvInteger":
                return results() * math.prod(shape(node.inputs[1])[1:])
            case "ConvTranspose":
                return math.prod(shape(node.inputs[0])) * math.prod(shape(node.inputs[1])[1:])
            case "Attention" if not node.domain:
                keys = sum(shape(value)[-2] for value in node.inputs[1:5:3] if value is not None)
                return (math.prod(shape(node.inputs[0])) + results()) * keys
            case "Einsum":
                terms = (
                    str(node.attributes.get_string("equation")).replace(" ", "").partition("->")[0].split(",")
                )
                sizes = {
                    label: size
                    for term, value in zip(terms, node.inputs, strict=True)
                    for label, size in zip(term, shape(value), strict=True)
                }
                return math.prod(sizes.values()) * (len(terms) > 1)
    except (UnknownError, IndexError, ValueError):
        return None
    return 0
