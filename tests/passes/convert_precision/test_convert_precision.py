import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.graph.walking import PINNED
from tests.passes.convert_precision.converting import (
    HALF,
    ROWS,
    UNARY,
    F,
    scaled_down,
    survives,
)
from tests.passes.lossy import apply_within, build, ops_of, stack, types_of
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, results, serialized


def test_a_plain_stack_gets_one_cast_at_each_end():
    model = stack()
    report = survives(model, {"h0": ROWS}, "to-functions{Block}," + HALF)
    assert (report.casts, report.bytes_after * 2) == (2, report.bytes_before)
    assert [node.op_type for node in model.graph] == ["Cast", "Block", "Block", "Block", "Cast"]


@pytest.mark.parametrize("source", [LLAMA, RAW_LLAMA], ids=["optimized", "raw"])
@pytest.mark.parametrize("text", [f"to-functions{{auto}},{HALF}", f"{HALF},to-functions{{auto}}"])
def test_a_llama_keeps_one_body(source, text):
    report = apply_within(0.005, text, model := onnxpass.load(source), LLAMA_FEEDS)["convert-precision"]
    assert len(model.functions) == 1
    assert report.bytes_after < 0.55 * report.bytes_before


def test_a_second_run_changes_no_result():
    Pipeline("to-functions{auto}," + HALF)(model := onnxpass.load(RAW_LLAMA))
    before = serialized(model)
    Pipeline(HALF)(model)
    assert serialized(model) == before


def test_control_flow_carries_half_precision():
    model = build(
        "(float[3,64] x, bool c, int64 n) => (float[3,64] y, float[T,3,64] all, float[3,64] rows)",
        """a = If(c) <then_branch = t () => (float[3,64] p) { p = MatMul(x, w) },
                      else_branch = e () => (float[3,64] q) { q = CumSum(x, zero) }>
        g0 = Tanh(a) first = MatMul(g0, w)
        y, all = Loop(n, , first) <body = b (int64 i, bool go, float[3,64] h)
            => (bool on, float[3,64] k, float[3,64] s) {
            on = Identity(go) g = MatMul(h, w) k = Tanh(g) s = Neg(k) }>
        last, rows = Scan(start, a) <num_scan_inputs = 1, body = s (float[64] u, float[64] r)
            => (float[64] v, float[64] o) {
            z = MatMul(u, w) t = Add(z, r) v = Tanh(t) o = Relu(v) }>""",
        w=(64, 64),
        zero=np.int64(0),
        start=(64,),
    )
    for flag in (True, False):
        copy = model.clone()
        apply_within(0.005, HALF, copy, {"x": ROWS, "c": np.array(flag), "n": np.array(2)})
    assert types_of(copy)["w"] == "float16"
    (loop,) = (node for node in copy.graph if node.op_type == "Loop")
    assert "Cast" not in [node.op_type for node in loop.attributes["body"].value]


def test_a_body_that_serves_two_types_and_an_unknown_op_keep_float32():
    model = build(
        "(float[N,64] x, int64[2] i) => (float[N,64] y, int64[2] j)",
        "a = MatMul(x, w) b = m.Twice(a) j = m.Twice(i) c = com.microsoft.QuickGelu(b) y = Neg(c)",
        "Twice (v) => (o) { o = Add(v, v) }",
        w=(64, 64),
    )
    apply_within(0.005, HALF, model, {"x": ROWS, "i": np.int64([3, 4099])})
    assert types_of(model)["w"] == "float16"


def test_constants_that_differ_between_calls():
    model = build(
        UNARY,
        "a = MatMul(x, w) b = m.F<k=0.5>(a) y = m.F<k=1e6>(b)",
        "F <k> (v) => (o) { c = Constant<value_float: float = @k>() s = Mul(v, c) o = Tanh(s) }",
        w=(64, 64),
    )
    survives(model, {"x": ROWS})


def test_named_inputs_and_outputs_change_type():
    model = build(
        "(float[N,64] x, float[P,64] past) => (float[N,64] y, float[T,64] present)",
        "y = MatMul(x, w) present = Concat<axis=0>(past, y)",
        w=(64, 64),
    )
    Pipeline("convert-precision{float16, io=[past*, present]}")(model)
    y, present = results(model, {"x": ROWS, "past": ROWS.astype(np.float16)})
    assert (y.dtype, present.dtype, ops_of(model).count("Cast")) == (np.float32, np.float16, 2)


def test_outputs_that_are_inputs_or_weights_keep_their_names_and_types():
    model = build(
        "(float[N,64] x) => (float[N,64] y, float[N,64] x, float[64,64] w)", "y = MatMul(x, w)", w=(64, 64)
    )
    apply_within(0.005, HALF, model)
    assert [value.name for value in model.graph.outputs] == ["y", "x", "w"]


def test_a_pinned_function_changes_only_its_types():
    Pipeline("to-functions{Block}")(model := stack())
    (function,) = model.functions.values()
    function.metadata_props[PINNED], names = "1", [value.name for value in function.inputs]
    (note,) = survives(model, {"h0": ROWS}).notes
    assert "pinned function Block now takes or gives float16" in note
    assert [value.name for value in function.inputs] == names


@pytest.mark.parametrize(
    ("more", "opset", "kind"), [("", 22, "bfloat16"), (",convert-opset{21}", 21, "float")]
)
def test_a_convolution_needs_a_newer_opset_for_bfloat16(more, opset, kind):
    model = build("(float[1,4,8,8] x) => (float[1,4,6,6] y)", "c = Conv(x, w) y = Relu(c)", w=(4, 4, 3, 3))
    before = model.clone()
    Pipeline("convert-precision{bfloat16}" + more)(model)
    assert (model.opset_imports[""], types_of(model)["w"]) == (opset, kind)
    assert onnxpass.verify(before, model, max_error=0.01)


def test_a_body_whose_calls_set_the_strides_is_converted():
    model = build(
        "(float[1,4,8,8] x) => (float[1,4,2,2] y)",
        "h = m.F<s=[1,1]>(x, a) y = m.F<s=[2,2]>(h, b)",
        "F <s> (i, w) => (o) { c = Conv<strides: ints = @s>(i, w) o = Relu(c) }",
        a=(4, 4, 3, 3),
        b=(4, 4, 3, 3),
    )
    assert apply_within(0.005, HALF, model)["convert-precision"].casts == 2
    assert set(types_of(model).values()) == {"float16"}


def test_a_body_that_splits_through_a_sequence_is_converted():
    model = build(
        UNARY,
        "y = m.F(x, v, w)",
        """F (i, v, w) => (o) { h = MatMul(i, v) n = Constant<value_int=32>() one = Constant<value_int=1>()
            s = SplitToSequence<axis=1>(h, n) part = SequenceAt(s, one) o = MatMul(part, w) }""",
        v=(64, 64),
        w=(32, 64),
    )
    apply_within(0.005, HALF, model)
    assert types_of(model)["w"] == "float16"


def test_an_if_on_a_constant_may_read_an_outer_value():
    body = """e = If(flag) <then_branch = a () => (float p) { p = Neg(t) }, else_branch = b () => (float q) {
        q = Abs(t) }> h = MatMul(x, w) k = Abs(h) y = Pow(k, e)"""
    scaled_down(body, {"x": ROWS, "t": np.array(-2, F)}, w=(64, 64), flag=np.array(True))


def test_a_quantized_file_in_float16_gives_no_zeros_at_the_extended_level():
    Pipeline("quantize{int8}")(model := stack())
    (expected,) = results(model, {"h0": ROWS})
    Pipeline(HALF)(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    (found,) = onnxruntime.InferenceSession(serialized(model), options).run(None, {"h0": ROWS})
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_a_function_that_nothing_calls_is_no_obstacle():
    unused = "F <k> (a) => (b) { b = Clip<min:float=@k>(a) }"
    model = build(UNARY, "y = MatMul(x, w)", unused, opset=10, w=(64, 64))
    assert Pipeline(HALF)(model).modified


def test_onnxruntime_loads_a_transposed_batch_before_a_product_of_two_ranks(tmp_path):
    body = "r = Gather(table, i) t = Transpose<perm=[1,0,2]>(r) h = MatMul(x, w) y = MatMul(t, h)"
    model = build("(int64[A,B] i, float[8,8] x) => (float[B,A,8] y)", body, table=(9, 8), w=(8, 8))
    Pipeline(HALF)(model)
    onnxpass.save(model, path := tmp_path / "m.onnx")
    # In a process of its own, since the failure is a segmentation fault.
    script = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert set(types_of(model).values()) == {"float16"}
