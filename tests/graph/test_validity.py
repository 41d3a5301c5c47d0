import onnx_ir as ir

from onnxpass.graph.validity import first_rejected_node, objection_to, without_weights

_ROWS = 2**20


def with_a_large_weight(result):
    """The weight has 4 GiB, and reading it fails the test."""
    model = ir.from_onnx_text(
        f"""<ir_version: 10, opset_import: ["": 20]>
        g (float[1, {_ROWS}] x, float[{_ROWS}, 1024] w) => ({result} y) {{
            a = Relu(x)
            b = MatMul(a, w)
            y = Neg(b)
        }}"""
    )
    weight = model.graph.inputs.pop()
    weight.const_value = ir.LazyTensor(lambda: 1 / 0, ir.DataType.FLOAT, weight.shape, name="w")
    model.graph.initializers.add(weight)
    return model


def test_a_valid_model_above_two_gibibytes_passes():
    model = with_a_large_weight("float[1, 1024]")
    assert (objection_to(model), first_rejected_node(without_weights(model))) == (None, None)


def test_a_wrong_shape_is_traced_to_its_node():
    model = with_a_large_weight("float[1, 5]")
    node, objection = first_rejected_node(without_weights(model))
    assert (node.op_type, objection) == ("Neg", objection_to(model))
