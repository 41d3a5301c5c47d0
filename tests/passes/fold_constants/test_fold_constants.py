import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.graph.walking import PINNED
from onnxpass.passes import FoldConstants
from onnxpass.tensors.layouts import transposed
from tests.passes.optimizing import as_bytes, assert_same, floats, ops, parse, rewritten, session

PROJECT = "Project (a, w) => (b) { t = Transpose(w) b = MatMul(a, t) }"
TWO_CALLS = "(float[N,8] x) => (float[N,8] y) { h = local.Project(x, v) y = local.Project(h, w) }"


def ints(*numbers):
    return np.array(numbers, np.int64)


def unreadable(*shape):
    def read():
        raise AssertionError("the weight was read")

    return ir.LazyTensor(read, ir.DataType.FLOAT, ir.Shape(shape))


@pytest.mark.parametrize(
    ("opset", "call", "weights"),
    [
        (11, "Softmax<axis=1>(w)", {}),
        (13, "Softmax<axis=1>(w)", {}),
        (11, "LogSoftmax(w)", {}),
        (11, "Hardmax(w)", {}),
        (9, "Slice<starts=[1], ends=[9], axes=[2]>(w)", {}),
        (13, "Slice(w, s, e, a, s)", {"s": ints(-1), "e": ints(-9), "a": ints(1)}),
        (9, "Clip<min=-0.5, max=0.5>(w)", {}),
        (11, "ReduceSum<axes=[1]>(w)", {}),
        (18, "ReduceL2(w, a)", {"a": ints(-1)}),
        (9, "BatchNormalization<momentum=0.5>(w, c, c, c, c)", {"c": np.float32([1, 2, 3])}),
        (13, "LpNormalization<p=1>(w)", {}),
        (13, "GatherND<batch_dims=1>(w, i)", {"i": ints([[2], [-1]], [[0], [1]])}),
        (
            13,
            "OneHot<axis=0>(i, d, v)",
            {"i": np.float32([-1, 1, 9]), "d": np.float32(3), "v": np.float32([2, 5])},
        ),
        (13, "Div(w, z)", {"z": np.float32(0)}),
    ],
)
def test_an_op_is_folded_by_the_rules_of_its_opset(opset, call, weights):
    model = parse(f"() => (y) {{ y = {call} }}", opset=opset, w=floats(2, 3, 4), **weights)
    expected = session(as_bytes(model)).run(None, {})
    FoldConstants()(model)
    assert not ops(model)
    assert_same([model.graph.outputs[0].const_value.numpy()], expected, 1e-5)


def test_integers_divide_towards_zero_and_several_outputs_fold():
    model = parse(
        "() => (int64[2] q, int64[2] r, int64[2] m) { a, b = Split<num_outputs=2>(w) "
        "q = Div(a, b) r = Mod(a, b) m = Mod<fmod=1>(a, b) }",
        w=ints(-7, 7, 2, -2),
    )
    rewritten(FoldConstants(), model)
    assert not ops(model)


def test_a_long_sum_of_halves_does_not_drift():
    model = parse(
        "() => (float16[2] y) { y = ReduceSum<keepdims=0>(w, a) }", w=np.ones((4096, 2), "f2"), a=ints(0)
    )
    FoldConstants()(model)
    assert model.graph.outputs[0].const_value.numpy().tolist() == [4096, 4096]


def test_only_the_known_part_of_a_shape_is_folded():
    model = parse(
        """(float[N,4,6] x) => (int64[2] known, int64 open) <int64 zero = {0}> {
            t = Tanh(x) s = Shape(t) known = Slice(s, one, end) open = Gather(s, zero) }""",
        one=ints(1),
        end=ints(9),
    )
    rewritten(FoldConstants(), model)
    assert ops(model) == {"Tanh": 1, "Shape": 1, "Gather": 1}


def test_a_stale_declared_shape_is_not_believed():
    model = parse("(float[N,4] x) => (int64[2] y) <float[1,4] t> { t = Tanh(x) y = Shape(t) }")
    FoldConstants()(model)
    assert ops(model)["Shape"] == 1


def test_a_resolved_branch_keeps_names_apart_and_takes_its_function_along():
    branch = """If(c) <
        then_branch = a () => (float[N] t) <float k = {{2}}> {{ u = Mul({x}, k) t = Tanh(u) }},
        else_branch = b () => (float[N] t) {{ t = local.Other({x}) }}>"""
    model = parse(
        f"""(float[N] x) => (float[N] y) <bool c = {{1}}> {{
            h = {branch.format(x="x")} y = {branch.format(x="h")} }}""",
        "Other (a) => (b) { b = Neg(a) }",
    )
    rewritten(FoldConstants(), model)
    assert ops(model) == {"Mul": 2, "Tanh": 2}


@pytest.mark.parametrize(
    ("inputs", "call", "reason"),
    [
        ("", "RandomUniformLike(w)", "RandomUniformLike: random"),
        ("", "Dropout(w, half, yes)", "Dropout: random"),
        ("", "local.Mystery(w)", "Mystery: unknown op"),
        ("", "DequantizeLinear(q, half)", "DequantizeLinear: keeps a weight quantized"),
        ("", "Gather(w, far)", "Gather: evaluation failed"),
        ("", "Div(far, zero)", "Div: no kernel for these values"),
        ("", "Det(w)", "Det: no kernel"),
        ("", "Neg(w, w)", "Neg: does not fit its schema"),
        ("", "Cast<to=8>(w)", "Cast: no kernel for to=8"),
        ("", "Erf(far)", "Erf: no kernel for int64"),
        (
            "",
            'ScatterElements<reduction="add">(w, zero, w)',
            "ScatterElements: no kernel for reduction='add'",
        ),
        ("", "ConstantOfShape(far)", "ConstantOfShape: would exceed max_growth"),
        ("float[4] w", "Neg(w)", "Neg: a caller can override its operand"),
    ],
)
def test_what_is_left_alone_is_reported(inputs, call, reason):
    weights = {"w": floats(4), "q": np.int8([1]), "half": np.float32(0.5), "yes": np.bool_(True)}
    model = parse(f"({inputs}) => (y) {{ y = {call} }}", far=ints(2**40), zero=ints(0), **weights)
    before, result = as_bytes(model), FoldConstants()(model)
    assert result.report.skipped == {reason: 1}
    assert not result.modified
    assert as_bytes(model) == before


def test_growth_is_limited_in_total_and_across_runs():
    fills = " ".join(f"c{i} = ConstantOfShape<value=float[1] {{{i}}}>(s)" for i in range(5))
    model = parse(
        f"(float[1000] x) => (float[1000] y) {{ {fills} y = Sum(x, c0, c1, c2, c3, c4) }}", s=ints(1000)
    )
    report = rewritten(FoldConstants(max_growth="10KB"), model)
    assert ops(model)["ConstantOfShape"] == 3
    assert 7000 < report.grown_bytes <= 10_000


def test_a_tied_weight_is_not_stored_twice():
    model = parse(
        "(float[N,32] x) => (float[N,32] y) { t = Transpose(w) h = MatMul(x, t) y = MatMul(h, w) }",
        w=floats(64, 32),
    )
    assert rewritten(FoldConstants(max_growth=0), model).skipped == {"Transpose: would exceed max_growth": 1}


@pytest.mark.parametrize(
    ("readers", "stored"),
    [("a = Transpose(w) b = Transpose(w)", 1), ("a = Slice(w, zero, half) b = Slice(w, half, end)", 2)],
)
def test_readers_that_together_replace_a_weight_cost_nothing(readers, stored):
    model = parse(
        f"(float[64] x) => (float[R,64] y) {{ {readers} h = Add(x, a) y = Mul(h, b) }}",
        w=floats(64, 64),
        zero=ints(0),
        half=ints(32),
        end=ints(64),
    )
    rewritten(FoldConstants(max_growth=0), model)
    assert ops(model) == {"Add": 1, "Mul": 1}
    assert sum(value.const_value.size > 1 for value in model.graph.initializers.values()) == stored


def test_a_large_weight_is_not_read_and_keeps_a_readable_name():
    model = parse(
        "(float[N,8] x) => (y) { t = Transpose(w) r = Reshape(t, s) y = MatMul(x, r) }",
        w=floats(1),
        s=ints(8, -1),
    )
    model.graph.initializers["w"].const_value = unreadable(2**16, 2**16)
    model.graph.initializers["w"].name = "fc.weight"
    FoldConstants()(model)
    assert list(model.graph.initializers) == ["fc.weight_reshape"]


def test_folded_weights_can_be_saved_over_the_file_that_they_come_from(tmp_path):
    model = parse(TWO_CALLS.replace("8", "600"), PROJECT, v=floats(600, 600), w=-floats(600, 600))
    expected = session(as_bytes(model)).run(None, {"x": floats(2, 600)})
    path = str(tmp_path / "model.onnx")
    onnx.save(ir.to_proto(model), path, save_as_external_data=True, location="model.onnx.data")
    onnxpass.save(FoldConstants()(onnxpass.load(path)).model, path)
    assert ops(onnxpass.load(path))["Transpose"] == 0
    assert_same(session(path).run(None, {"x": floats(2, 600)}), expected, 1e-2)


def test_a_deep_chain_of_large_folds_neither_recurses_nor_doubles():
    chain = " ".join(f"w{i + 1} = Max(w{i}, w{i})" for i in range(1200))
    model = FoldConstants()(parse(f"() => (w1200) {{ {chain} }}", w0=floats(5000))).model
    np.testing.assert_array_equal(model.graph.outputs[0].const_value.numpy(), floats(5000))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.complex128])
@pytest.mark.parametrize(
    ("shape", "permutation"),
    [((700, 513), (1, 0)), ((300, 3, 300), (2, 1, 0)), ((70, 70, 70), (1, 0, 2)), ((300, 300, 3), (2, 0, 1))],
)
def test_the_tiled_transpose_equals_numpys(dtype, shape, permutation):
    array = (floats(*shape) * 50 + 128).clip(0, 255).astype(dtype)
    np.testing.assert_array_equal(
        transposed(ir.Tensor(array), permutation).numpy(), array.transpose(permutation), strict=True
    )


def test_a_body_is_folded_except_where_a_call_sets_the_attribute():
    model = parse(
        "(float[N] x) => (float[N] y) { h = local.Leak<slope=0.5>(x) y = local.Leak<slope=2.0>(h) }",
        """Leak <slope> (a) => (b) { k = Constant<value_float=1.0>() n = Neg(k)
            s = LeakyRelu<alpha: float = @slope>(n) b = Mul(a, s) }""",
    )
    assert rewritten(FoldConstants(), model).skipped == {"LeakyRelu: each call sets its attribute": 1}
    assert ops(model) == {"Leak": 2, "LeakyRelu": 1, "Mul": 1}


def test_a_size_is_folded_in_a_body_only_if_every_call_agrees():
    body = "Sizes (a) => (r, c) { r = Shape<end=1>(a) c = Shape<start=1>(a) }"
    model = parse(
        """(float[2,4] x, float[3,4] z) => (int64[1] a, int64[1] b, int64[1] c, int64[1] d) {
            a, b = local.Sizes(x) c, d = local.Sizes(z) }""",
        body,
    )
    rewritten(FoldConstants(), model)
    assert ops(model) == {"Sizes": 2, "Shape": 1}


def test_a_weight_is_folded_through_nested_calls():
    model = parse(
        "(float[N,8] x) => (float[N,2] y) { h = local.Layer(x, v) y = local.Layer(h, w) }",
        """Project (a, w) => (b) { s = Constant<value_ints=[-1, 8]>()
            r = Reshape(w, s) t = Transpose(r) b = MatMul(a, t) }""",
        "Layer (a, w) => (b) { p = local.Project(a, w) b = Tanh(p) }",
        v=floats(64),
        w=floats(16),
    )
    rewritten(FoldConstants(max_growth=0), model)
    assert ops(model) == {"Layer": 2, "Project": 1, "MatMul": 1, "Tanh": 1}
    assert list(model.graph.initializers) == ["v_transpose", "w_transpose"]


def test_a_pinned_function_keeps_the_layout_of_its_weights():
    model = parse(TWO_CALLS, PROJECT, v=floats(8, 8), w=-floats(8, 8))
    next(iter(model.functions.values())).metadata_props[PINNED] = "true"
    assert rewritten(FoldConstants(), model).skipped == {"Transpose: the function is pinned": 1}


@pytest.mark.parametrize(
    ("graph", "body"),
    [
        (TWO_CALLS.replace("x) =>", "x, float[8,8] v) =>"), PROJECT),
        (TWO_CALLS, "Project (a, w) => (b) { t = Transpose(w) m = MatMul(a, t) b = MatMul(m, w) }"),
    ],
)
def test_a_transpose_stays_in_a_body_that_needs_the_weight_as_it_is(graph, body):
    model = parse(graph, body, v=floats(8, 8), w=-floats(8, 8))
    rewritten(FoldConstants(), model)
    assert ops(model)["Transpose"] == 1


def test_the_weights_of_an_old_file_are_constant_though_listed_as_inputs():
    model = parse(
        "(float[4] x, float[4] w) => (float[4] y) { n = Neg(w) y = Add(x, n) }",
        opset=8,
        ir_version=3,
        w=floats(4),
    )
    assert rewritten(FoldConstants(), model).notes
    assert ops(model) == {"Add": 1}


@pytest.mark.parametrize(("old", "new"), [(14, 34), (31, 17), (25, 15), (37, 16)])
@pytest.mark.parametrize(
    "settings",
    [
        'mode="nearest", coordinate_transformation_mode="asymmetric"',
        'mode="linear", coordinate_transformation_mode="half_pixel"',
        'mode="linear", coordinate_transformation_mode="align_corners"',
        'mode="cubic", coordinate_transformation_mode="pytorch_half_pixel", cubic_coeff_a=-0.75',
        'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5',
        'mode="linear", antialias=1, exclude_outside=1',
    ],
)
def test_a_table_of_positions_is_resized_as_pytorch_exports_it(settings, old, new):
    graph = f'() => (float[1,8,{new},{new}] y) {{ y = Resize<{settings}, nearest_mode="floor">(w, , , s) }}'
    model = parse(graph, w=floats(1, 8, old, old), s=ints(1, 8, new, new))
    rewritten(FoldConstants(), model, tolerance=1e-4)
    assert not ops(model)


def test_each_large_part_of_a_split_is_a_recipe_of_its_own():
    model = parse(
        "() => (float[2,5000] a, float[1,5000] b) { a, b = Split(w, s) }", w=floats(3, 5000), s=ints(2, 1)
    )
    rewritten(FoldConstants(), model, tolerance=0)
    assert all(isinstance(value.const_value, ir.LazyTensor) for value in model.graph.outputs)
