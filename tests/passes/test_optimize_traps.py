"""Models on which a plausible rewrite gives wrong results."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.graph.axes import FIXED_DIMS, RANGE_CONSTRAINTS
from onnxpass.graph.scopes import Frame, set_scope
from onnxpass.passes import FoldConstants, InferShapes, Optimize, SetDims
from onnxpass.passes.fold_constants.growth import SPENT
from onnxpass.tensors.files import SparseTensor
from tests.passes.optimizing import as_bytes, assert_same, floats, ops, parse, rewritten, session
from tests.support import apply_exactly, needs

STATISTICS = {"s": floats(2), "o": floats(2), "m": floats(2), "v": floats(2) ** 2}


def test_a_loop_input_does_not_capture_a_reader_of_the_outer_value_of_its_name():
    model = parse("""(float[2] x) => (float[2] y) <int64 n = {3}, bool c = {1}> {
        outer = Identity(x)
        y = Loop(n, c, x) <body = b (int64 i, bool go, float[2] x) => (bool more, float[2] o) {
            more = Identity(go) o = Add(x, outer) }> }""")
    assert "renamed" in rewritten(Optimize(), model).notes[0]


def test_an_output_that_becomes_a_constant_does_not_clash_with_a_name_in_a_branch():
    model = parse("""(bool c, float[2] x) => (int64[1] y) {
        z = If(c) <then_branch = a () => (float[2] y) { y = Neg(x) },
                   else_branch = b () => (float[2] t) { t = RandomUniformLike(x) }>
        y = Shape(z) }""")
    rewritten(FoldConstants(), model, {"c": np.array(True), "x": floats(2)})
    assert "Shape" not in ops(model)


@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        ("int32 y", "y = Mod(product, five)"),
        ("bool y", "more = Add(product, most) less = Sub(more, most) y = Greater(less, more)"),
        ("int64 y, int64 z", "y = Cast<to=7>(product) w = Cast<to=7>(x) z = Mul(w, wide)"),
    ],
)
def test_integer_data_may_overflow(outputs, nodes):
    model = parse(f"""(int32 x) => ({outputs})
        <int32 factor = {{1103515245}}, int64 wide = {{1103515245}}, int32 five = {{5}},
         int32 most = {{2147483647}}> {{ product = Mul(x, factor) {nodes} }}""")
    rewritten(Optimize(), model, {"x": np.array(7, np.int32)}, {"x": np.array(1, np.int32)}, tolerance=0)


def test_a_size_declared_after_an_unknown_op_is_not_believed():
    model = parse("(float[N,6] x) => (int64[2] y) <float[1,6] t> { t = com.microsoft.Gelu(x) y = Shape(t) }")
    model.opset_imports["com.microsoft"] = 1
    rewritten(Optimize(), model)


def test_a_stale_number_is_corrected():
    model = parse("(float[N,6] x) => (float[N,6] y) <float[1,6] t> { t = Tanh(x) y = Neg(t) }")
    rewritten(InferShapes(), model)
    assert model.graph[0].outputs[0].shape == ir.Shape(["N", 6])


@pytest.mark.parametrize(
    ("graph", "body"),
    [
        (
            "(float[2,3] y, float[2,3] z) { d = Cast<to=11>(x) y = local.F(x) z = local.F(d) }",
            "F (a) => (b) <float[2,3] t> { t = Neg(a) b = Cast<to=1>(t) }",
        ),
        (
            "(int64[2] y, int64[2] z) { y = local.F<p=[0,1]>(x) z = local.F<p=[1,0]>(x) }",
            "F <p> (a) => (b) <float[2,3] t> { t = Transpose<perm: ints = @p>(a) b = Shape(t) }",
        ),
        (
            "(int64[1] y, int64[1] z) { y = local.F<p=[0,1]>(x) z = local.F<p=[1,0,2]>(x) }",
            "F <p> (a) => (b) <int64[2] t> { t = Constant<value_ints: ints = @p>() b = Shape(t) }",
        ),
    ],
)
def test_what_a_body_declares_may_be_true_of_only_one_call(graph, body):
    model, feed = parse(f"(float[2,3] x) => {graph}", body), {"x": floats(2, 3)}
    expected = session(as_bytes(model)).run(None, feed)
    assert_same(session(as_bytes(Optimize()(model).model)).run(None, feed), expected, 0)


def test_shapes_are_followed_past_a_constant_that_each_call_sets():
    model = parse(
        "(float[2,3] x) => (float[2,3] y) { h = local.Outer<k=2.0>(x) y = local.Outer<k=3.0>(h) }",
        "Outer <k> (a) => (b) { b = local.Inner<j: float = @k>(a) }",
        """Inner <j> (a) => (b) {
            c = Constant<value_float: float = @j>() m = Mul(c, a) s = Shape(a) b = Reshape(m, s) }""",
    )
    rewritten(Optimize(), model)
    assert ops(model) == {"Outer": 2, "Inner": 1, "Mul": 1}


def test_no_integer_constant_is_made_in_a_branch_before_opset_9():
    graph = """(bool c, float[2] x) => (int64[1] y) {
        y = If(c) <then_branch = a () => (int64[1] t) { t = Shape(x) },
                   else_branch = b () => (int64[1] e) { e = Shape(x) }> }"""
    rewritten(Optimize(), parse(graph, opset=8), {"c": np.array(True), "x": floats(2)})


def folded_like_onnxruntime(nodes, opset=21):
    """Fold a graph that ends in `y`, and return what was skipped."""
    weights = {
        "special": np.float32([1, np.inf, -np.inf, np.nan]),
        "one": np.float32(1),
        "least": np.int64([-(2**63)]),
        "large": np.int32([2**30] * 3),
        "hundred": np.float32(100),
        "step": np.float32(0.7),
        "image": floats(1, 2, 10),
        "scale": np.float32([0.7]),
        "scales": np.float32([1, 1, 0.7]),
    }
    model = parse(f"() => (y) {{ {nodes} }}", opset=opset, **weights)
    expected = session(as_bytes(model)).run(None, {})
    report = FoldConstants()(model).report
    assert_same(session(as_bytes(model)).run(None, {}), expected, 1e-6)
    return set(report.skipped)


@pytest.mark.parametrize("nodes", ["y = Neg(least)", "y = Clip(special, , one)", "y = Clip(special)"])
def test_extreme_numbers_fold(nodes):
    assert not folded_like_onnxruntime(nodes)


@pytest.mark.parametrize(
    ("op_type", "nodes"),
    [
        ("ArgMax", "y = ArgMax(special)"),
        ("Cast", "y = Cast<to=7>(special)"),
        ("Cast", "a = Cast<to=22>(scale) y = Cast<to=1>(a)"),
        ("NonZero", "y = NonZero(one)"),
        ("Range", "y = Range(one, hundred, step)"),
        ("ReduceMean", "y = ReduceMean(large)"),
    ],
)
def test_values_on_which_runtimes_differ_are_skipped(op_type, nodes):
    assert folded_like_onnxruntime(nodes) == {f"{op_type}: no kernel for these values"}


@pytest.mark.parametrize(
    ("call", "opset"),
    [("Resize<axes=[2]>(image, , scale)", 21), ("Resize(image, scales)", 10)],
)
def test_a_scaled_size_that_depends_on_precision_is_not_folded(call, opset):
    reason = "size of the result unknown" if opset > 10 else "no kernel for version 10"
    assert folded_like_onnxruntime(f"r = {call} y = Shape(r)", opset) == {f"Resize: {reason}"}


def with_sparse_weight(graph, shape, **weights):
    model = parse(graph, w=floats(1), **weights)
    weight = model.graph.initializers["w"]
    values, indices = ir.tensor(floats(1), name="w"), ir.tensor(np.int64([0]))
    weight.const_value = SparseTensor(values, indices, ir.Shape(shape), is_attribute=False)
    weight.shape = ir.Shape(shape)
    return model


@pytest.mark.parametrize(
    ("op_type", "side", "reason"),
    [("Transpose", 2**10, "would exceed max_growth"), ("ReduceSum", 2**13, "too slow to evaluate")],
)
def test_a_sparse_weight_is_not_made_dense(op_type, side, reason):
    model = with_sparse_weight(f"() => (y) {{ y = {op_type}(w) }}", [side, side])
    assert FoldConstants()(model).report.skipped == {f"{op_type}: {reason}": 1}


def test_a_sparse_constant_stays_valid(tmp_path):
    proto = ir.to_proto(parse("(float[9] x) => (float[9] y) { c = Constant() y = Add(x, c) }"))
    parts = (onnx.numpy_helper.from_array(array) for array in (floats(1), np.int64([4])))
    sparse = onnx.helper.make_sparse_tensor(*parts, [9])
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("sparse_value", sparse))
    onnx.save(proto, tmp_path / "in.onnx")
    onnxpass.save(Optimize()(onnxpass.load(tmp_path / "in.onnx")).model, tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_batch_norm_is_not_fused_into_a_sparse_weight():
    graph = "(float[N,512,512] x) => (y) { c = Conv(x, w) y = BatchNormalization(c, s, o, m, v) }"
    model = Optimize()(with_sparse_weight(graph, [2, 512, 512], **STATISTICS)).model
    assert isinstance(model.graph.initializers["w"].const_value, SparseTensor)


@pytest.mark.parametrize(("limit", "left"), [("10KB", 8), ("25KB", 4), ("40KB", 0)])
def test_layers_stay_alike_when_growth_runs_out(limit, left):
    layers = " ".join(
        f"a{i} = ConstantOfShape<value=float[1] {{{i}}}>(s) b{i} = ConstantOfShape<value=float[1] {{9}}>(s) "
        f"h{i + 1} = Sum(h{i}, a{i}, b{i})"
        for i in range(4)
    )
    model = parse(f"(float[1000] h0) => (float[1000] h4) {{ {layers} }}", s=np.int64([1000]))
    for index, node in enumerate(model.graph):
        set_scope(node, (Frame("", "Net"), Frame(f"layers.{index // 3}", "Block")))
    rewritten(FoldConstants(max_growth=limit), model)
    fills = [node.outputs[0].name[0] for node in model.graph if node.op_type == "ConstantOfShape"]
    assert fills == {8: ["a", "b"] * 4, 4: ["b"] * 4, 0: []}[left]


@pytest.mark.parametrize("junk", ["", "[", "[1]", "-5", "9" * 5000, '{"other": null}', '{"n": [1]}'])
def test_malformed_records_are_ignored(junk):
    model = parse(
        """(float[n] a, float[n] b) => (float[n] y, float[1000] z) {
            size = Shape(b) y = Expand(a, size) z = ConstantOfShape(s) }""",
        s=np.int64([1000]),
    )
    model.metadata_props.update({FIXED_DIMS: junk, SPENT: junk})
    model.graph.metadata_props[RANGE_CONSTRAINTS] = "{s0: VR[0, int_oo], s1: VR[0, int_oo]}"
    rewritten(Optimize(), model, {"a": floats(1), "b": floats(3)})
    assert "ConstantOfShape" not in ops(model)
    onnx.checker.check_model(as_bytes(SetDims("n=2")(model).model), full_check=True)


EMPTY = [{"x": floats(*shape)} for shape in [(2, 0, 2, 3), (2, 0, 0, 3), (0, 0, 2, 3), (2, 1, 2, 3)]]


@pytest.mark.parametrize("result", ["y = Identity(r)", "s = Shape(r) y = ConstantOfShape(s)"])
@needs("onnxruntime", "1.32")  # 1.23 cannot run the original.
def test_minus_one_beside_a_size_that_may_be_zero_keeps_allowzero(result):
    nodes = f"n = Shape<end=2>(x) t = Concat<axis=0>(n, rest) r = Reshape<allowzero=1>(x, t) {result}"
    model = parse(f"(float[b,s,h,3] x) => (float[?,?,?] y) {{ {nodes} }}", rest=np.int64([-1]))
    rewritten(Optimize(), model, *EMPTY)


@pytest.mark.parametrize("rewrite", [FoldConstants(), Optimize()])
@needs("onnxruntime", "1.32")  # 1.23 cannot run the original.
def test_a_target_of_zero_and_minus_one_stays_computed(rewrite):
    nodes = "n = Shape<end=1>(x) t = Concat<axis=0>(n, rest) c = Cast<to=7>(t) y = Reshape<allowzero=1>(x, c)"
    model = parse(f"(float[0,h,3] x) => (float[?,?] y) {{ {nodes} }}", rest=np.int64([-1]))
    rewritten(rewrite, model, {"x": floats(0, 2, 3)})


def test_a_negative_axis_in_an_old_opset_gets_no_shape_that_the_checker_rejects():
    graph = "(float[2] x) => (float y) { u = Unsqueeze<axes=[-1]>(x) y = ReduceSum<keepdims=0>(u) }"
    rewritten(InferShapes(), parse(graph, opset=9))


def test_a_resolved_branch_leaves_its_axis_names_behind():
    model = parse("""(float[N] x, float[M] z) => (float y) <bool c = {1}> {
        r = If(c) <then_branch = a () => (float t) <float[N] p, float[N] q> {
                       p = Sin(z) q = Cos(p) t = ReduceSum<keepdims=0>(q) },
                   else_branch = b () => (float e) { e = ReduceSum<keepdims=0>(z) }>
        u = Add(x, r) v = Exp(u) y = ReduceSum<keepdims=0>(v) }""")
    apply_exactly(FoldConstants(), model, {"x": floats(2), "z": floats(5)})
    assert [list(node.outputs[0].shape) for node in model.graph[:2]] == [[ir.SymbolicDim(None)]] * 2
