"""The nodes that other tools added join the module whose work they do."""

import functools

import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxpass
from onnxpass.passes import AsPlugin, ToFunctions
from onnxpass.passes.extract import extract
from tests.outlining.test_regions import model_of
from tests.support import LLAMA, LLAMA_FEEDS, apply_exactly, op_types

PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul")


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.remaining = iter([LLAMA_FEEDS])

    def get_next(self):
        return next(self.remaining, None)


def to_half(model, path):
    onnx.save(convert_float_to_float16(model, keep_io_types=True, op_block_list=["Softmax", "Pow"]), path)


TOOLS = {
    "dynamic": quantization.quantize_dynamic,
    "pairs": lambda model, path: quantization.quantize_static(model, path, Samples()),
    "integer products": lambda model, path: quantization.quantize_static(
        model,
        path,
        Samples(),
        quant_format=quantization.QuantFormat.QOperator,
        op_types_to_quantize=["MatMul"],
    ),
    "half": to_half,
}


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    @functools.cache
    def path_of(tool):
        model, path = onnx.load(LLAMA), tmp_path_factory.mktemp("tools") / "m.onnx"
        del model.graph.value_info[:]
        TOOLS[tool](model, path)
        return path

    return lambda tool: onnxpass.load(path_of(tool))


def count_products(graph):
    return sum(op_type in PRODUCTS for op_type in op_types(graph))


@pytest.mark.parametrize(("select", "products"), [("MLP", 3), ("Attention", 6), ("auto", 9)])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_module_has_one_body_with_all_its_products(rewritten, tool, select, products):
    model = rewritten(tool)
    report = apply_exactly(ToFunctions(select), model, LLAMA_FEEDS)
    assert [len(function.calls) for function in report.functions] == [4]
    assert count_products(*model.functions.values()) == products
    assert not [warning for warning in report.warnings if "incomplete" in warning]


def test_extract_and_plugins_use_the_same_edges(rewritten):
    part = extract(rewritten("dynamic"), "layers.1.mlp").model
    plugged = AsPlugin("MLP")(rewritten("dynamic")).model
    assert count_products(part.graph) == 3
    assert sorted(op_types(part.graph)) == sorted(op_types(*plugged.functions.values()))
    assert [value.dtype for value in (*part.graph.inputs, *part.graph.outputs)] == [ir.DataType.FLOAT] * 2


def blocks(nodes):
    model = model_of(nodes)
    for node in model.graph:
        if node.outputs[0].name.startswith("lost"):
            node.metadata_props.clear()
    return model


def test_a_cast_that_only_one_layer_has_stays_outside():
    model = blocks('s = Sin(x) lost = Cast<to=1>(s) ["b.0"] a = MatMul(lost, v) ["b.1"] y = MatMul(a, w)')
    apply_exactly(ToFunctions("Block"), model)
    assert op_types(model.graph) == ["Sin", "Cast", "Block", "Block"]


def test_an_activation_between_two_modules_joins_neither():
    model = blocks('["b.0"] a = MatMul(x, v) lost = Relu(a) ["b.1"] y = MatMul(lost, w)')
    apply_exactly(ToFunctions("Block"), model)
    assert op_types(model.graph) == ["Block", "Relu", "Block"]


def test_warns_when_a_modules_weight_is_read_outside_its_function():
    model = blocks('["b.0"] a = Sin(x) b = MatMul(a, v) ["b.1"] c = Sin(b) y = MatMul(c, w)')
    model.graph.initializers["v"].name = "b.0.fc.weight"
    (warning,) = ToFunctions("Block")(model).report.warnings
    assert "'b.0.fc.weight' is read outside" in warning
