"""Planted faults must get their own address: not an earlier rewrite's, and not a later victim's."""

import random

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.graph.scopes import scope_of
from onnxpass.measure import Baseline
from onnxpass.passes import Optimize, ToFunctions
from tests.measure.building import change_weight, model, unary
from tests.support import LLAMA, RAW_LLAMA


@pytest.fixture(scope="module")
def llama():
    return Baseline(RAW_LLAMA)


def anonymous(subject):
    """The model with no inner name that another has."""
    for number, node in enumerate(subject.graph):
        for index, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"v{number}_{index}"
    return subject


@pytest.mark.parametrize("seed", range(6))
def test_a_changed_weight_is_found_in_an_optimized_model_with_other_names(llama, seed):
    broken = onnxpass.load(RAW_LLAMA)
    Optimize()(broken)
    products = [n for n in anonymous(broken).graph if n.op_type == "MatMul" and n.inputs[1].is_initializer()]
    node = random.Random(seed).choice(products)
    change_weight(node.inputs[1], lambda weight: weight[::-1].copy())
    where = llama.check(broken).first_difference
    assert (where.module, where.node, where.model) == (scope_of(node)[-1].path, node.name, "second")
    assert where.module_class.endswith("Linear")
    assert node.inputs[1].name in where.cause


def test_a_fault_in_one_call_of_a_function_names_that_instance_and_its_source_line(llama):
    broken = onnxpass.load(LLAMA)
    node = next(n for n in broken.graph if scope_of(n) and scope_of(n)[-1].path.endswith("1.mlp.up_proj"))
    path = scope_of(node)[-1].path
    change_weight(node.inputs[1], np.negative)
    ToFunctions(select="LlamaDecoderLayer")(broken)
    where = llama.check(broken).first_difference
    assert (where.module, where.function, where.op_type) == (path, "LlamaDecoderLayer", "MatMul")
    assert "modeling_llama.py:" in where.source


def test_two_fused_conv_biases_that_share_one_name():
    signature = "(float[n, 2, h, w] x) => (float[n, 2, h, w] y)"
    scopes = {"c1": "one.conv", "n1": "one.norm", "r": "one.act", "c2": "two.conv", "y": "two.norm"}
    original = model(
        signature,
        """
        c1 = Conv(x, w1) n1 = BatchNormalization(c1, scale, b1, mean, var) r = Relu(n1)
        c2 = Conv(r, w2) y = BatchNormalization(c2, scale, b2, mean, var)
        """,
        scopes=scopes,
        **dict.fromkeys(("w1", "w2"), (2, 2, 1, 1)),
        **dict.fromkeys(("scale", "b1", "b2", "mean"), (2,)),
        var=np.float32([2, 3]),
    )
    fused = original.clone()
    Optimize()(fused)
    assert onnxpass.verify(original, fused)
    first, second = (node for node in fused.graph if node.op_type == "Conv")
    second.replace_input_with(2, first.inputs[2])
    where = onnxpass.verify(original, fused).first_difference
    assert where.op_type == "Conv"
    assert where.module.startswith("two.")


CHAIN = "a = Div(x, three) b = Tanh(a) c = MatMul(b, w) d = Relu(c) e = MatMul(d, w) y = Add(e, b)"
SCOPES = {name: f"m{name}" for name in "abcdey"}


def chain(*edits, scopes=SCOPES):
    body = CHAIN
    for old, new in edits:
        body = body.replace(old, new)
    return unary(body, scopes=scopes, three=np.float32(3), third=np.float32(1 / 3), w=(4, 4))


ROUNDING = ("Div(x, three)", "Mul(x, third)")


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("Relu", "Abs"), ("second", "md", "Abs")),
        (("Relu", "Identity"), ("second", "md", "Identity")),
        (("d = Relu(c) e = MatMul(d", "e = MatMul(c"), ("first", "md", "Relu")),
        (("Add(e, b)", "Add(e, c)"), ("second", "my", "Add")),
        (("e = MatMul(d", "n = Neg(d) e = MatMul(n"), ("second", "md", "Neg")),
    ],
)
@pytest.mark.parametrize("has_scopes", [True, False])
def test_the_fault_is_named_and_not_the_rounding_before_it(edit, expected, has_scopes):
    scopes = SCOPES if has_scopes else None
    broken = anonymous(chain(ROUNDING, edit, scopes=scopes))
    where = onnxpass.verify(chain(scopes=scopes), broken).first_difference
    side, module, op_type = expected
    assert (where.model, where.module, where.op_type) == (side, module if has_scopes else None, op_type)


def test_a_difference_that_heals_is_not_blamed():
    swapped = ("b = Tanh(a)", "p = Neg(a) q = Tanh(p) b = Neg(q)")
    broken = chain(swapped, ("Relu", "Abs"), scopes=SCOPES | {"p": "mb", "q": "mb"})
    assert onnxpass.verify(chain(), broken).first_difference.module == "md"


def test_a_constant_that_only_takes_its_type_from_the_data_is_not_blamed():
    scopes = {"zero": "conv", "a": "conv", "y": "norm"}
    first = unary("zero = CastLike(c, x) a = Add(zero, x) y = Neg(a)", scopes=scopes, c=np.float32(0.5))
    where = onnxpass.verify(first, unary("y = Add(x, c)", scopes=scopes, c=np.float32(3))).first_difference
    assert (where.model, where.op_type) == ("second", "Add")


def test_a_fault_in_what_only_shapes_decide_is_traced_back():
    def make(step):
        body = """
            n = Shape<end=1>(x) count = Squeeze(n) places = Range(zero, count, one) f = Cast<to=1>(places)
            angles = Mul(f, step) column = Unsqueeze(angles, axes) t = Tanh(x) y = Add(t, column)
        """
        scopes = {"angles": "rotary", "column": "layer", "y": "layer"}
        return unary(body, scopes=scopes, zero=0, one=1, axes=[1], step=np.float32(step))

    assert onnxpass.verify(make(1), make(2)).first_difference.module == "rotary"


def test_a_fault_hidden_beside_the_fill_of_a_mask_is_found():
    def make(scale):
        body = "s = Mul(x, scale) m = Add(s, mask) y = Softmax(m)"
        mask = np.float32([0, 0, -3e38, -3e38])
        return unary(body, scopes={"s": "q", "m": "core", "y": "core"}, scale=np.float32(scale), mask=mask)

    assert onnxpass.verify(make(1), make(2)).first_difference.module == "q"


def test_a_wrong_transpose_is_found_though_it_keeps_its_numbers():
    def make(perm):
        return model("(float[3, 3, 3] x) => (float[3, 3, 3] y)", f"t = Transpose<perm={perm}>(x) y = Tanh(t)")

    where = onnxpass.verify(make([1, 0, 2]), make([0, 2, 1])).first_difference
    assert (where.op_type, where.cause) == ("Transpose", "its attributes differ")


def test_a_fault_inside_a_branch_names_its_own_module():
    def make(op):
        taken = f"t () => (float[n, 4] b) {{ a = {op}(x) b = Tanh(a) }}"
        other = "e () => (float[n, 4] c) { c = Neg(x) }"
        body = f"r = If<then_branch = {taken}, else_branch = {other}>(yes) y = Neg(r)"
        return unary(body, scopes={"r": "gate", "a": "gate.expert"}, yes=True)

    assert onnxpass.verify(make("Sin"), make("Cos")).first_difference.module == "gate.expert"


def test_a_long_chain_needs_no_recursion():
    def make(last):
        value = x = ir.val("x", ir.DataType.FLOAT, [4])
        nodes = []
        for number in range(1500):
            nodes.append(ir.node("Sin" if number else last, [value], name=f"n{number}"))
            value = nodes[-1].outputs[0]
        value.name, value.type, value.shape = "y", x.type, x.shape
        return ir.Model(ir.Graph([x], [value], nodes=nodes, opset_imports={"": 21}, name="g"), ir_version=10)

    assert onnxpass.verify(make("Sin"), make("Neg")).first_difference.node == "n0"
