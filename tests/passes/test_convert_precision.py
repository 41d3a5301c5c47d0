import subprocess
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.errors import InputError
from onnxpass.graph.walking import PINNED, all_nodes
from onnxpass.measure.run import pieces
from tests.passes.lossy import apply_within, build, floats, in_reference, ops_of, stack, types_of
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, needs, results, serialized

HALF = "convert-precision{float16}"
UNARY = "(float[N,64] x) => (float[N,64] y)"
F, LOWEST = np.float32, np.finfo(np.float32).min
ROWS = floats(3, 64) * F([[1], [1], [0]])
KEEP = np.arange(64) < np.array([[64], [9], [0]])


def survives(model, feeds, text=HALF, limit=0.01):
    return apply_within(limit, text, model, feeds, judge=in_reference)["convert-precision"]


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


@pytest.mark.parametrize(
    "norm",
    [
        "p = Pow(x, two) m = ReduceMean(p, last) e = Add(m, tiny) s = Sqrt(e) r = Div(two, s) n = Mul(x, r)",
        "p = Mul(x, x) m = ReduceSum(p, last) e = Max(m, tiny) s = Sqrt(e) n = Div(x, s)",
        "m = ReduceL2(x, last) e = Clip(m, tiny) n = Div(x, e)",
        "m = ReduceSumSquare(x, last) e = Add(m, tiny) r = Pow(e, root) n = Mul(r, x)",
        "a = Abs(x) m = ReduceMax(a, last) e = Add(m, tiny) n = Div(x, e)",
        "p = Mul(x, x) c = Mul(p, x) d = Add(c, x) t = Tanh(d) z = Sub(c, c) s = Sigmoid(z) n = Mul(t, s)",
    ],
)
@pytest.mark.parametrize("in_function", [False, True])
def test_squares_and_epsilons_stay_in_float32(norm, in_function):
    constants = """two = Constant<value_float=2.0>() root = Constant<value_float=-0.5>()
        tiny = Constant<value_float=1e-12>() last = Constant<value_ints=[-1]>()"""
    steps, functions = f"{constants} {norm}", ()
    if in_function:
        steps, functions = "n = m.Norm(x)", (f"Norm (x) => (n) {{ {steps} }}",)
    model = build(
        "(float[N,64] i) => (float[N,64] y)",
        f"x = MatMul(i, v) {steps} y = MatMul(n, w)",
        *functions,
        v=(64, 64),
        w=(64, 64),
    )
    survives(model, {"i": ROWS * 1000})
    assert types_of(model)["v"] == types_of(model)["w"] == "float16"


@pytest.mark.parametrize(
    "mask",
    [
        "b = Where(keep, zero, low) t = Add(s, b)",
        "t = Where(keep, s, low)",
        "b = Where(keep, zero, low) c = Add(b, s) t = Add(c, b)",
        "n = Not(keep) f = Cast<to=1>(n) b = Mul(f, low) t = Add(s, b)",
        "z = Shape(s) b = ConstantOfShape<value=float[1]{-1e9}>(z) t = Where(keep, s, b)",
        "d = Constant<value=double{-1e30}>() b = CastLike(d, s) t = Where(keep, s, b)",
        "b = Where(keep, zero, low) l = Constant<value_float=-1e30>() e = Equal(b, l) t = Where(e, l, s)",
    ],
)
def test_a_mask_stays_finite_and_in_half_precision(mask):
    scores = "zero = Constant<value_float=0.0>() low = Constant<value_float=-1e30>() s = MatMul(x, w)"
    signature = "(float[N,64] x, bool[N,64] keep) => (float[N,64] y)"
    model = build(signature, f"{scores} {mask} p = Softmax(t) y = MatMul(p, v)", w=(64, 64), v=(64, 64))
    survives(model, {"x": ROWS * 6, "keep": KEEP})
    (softmax,) = (node for node in model.graph if node.op_type == "Softmax")
    assert softmax.outputs[0].consumers()[0].op_type == "MatMul"
    assert types_of(model)["v"] == "float16"


def test_a_mask_that_the_caller_gives_stays_finite():
    signature = "(float[N,64] x, float[N,64] mask) => (float[N,64] y)"
    model = build(signature, "s = MatMul(x, w) t = Add(s, mask) y = Softmax(t)", w=(64, 64))
    survives(model, {"x": ROWS, "mask": np.where(KEEP, F(0), LOWEST)})


@pytest.mark.parametrize(
    "steps",
    [
        "y = Where(keep, s, low)",
        "t = Where(keep, s, low) m = ReduceMax(t) y = Sub(s, m)",
        "t = Div(s, low) y = Mul(t, low)",
        "b = Where(keep, s, low) l = Constant<value_float=-1e9>() e = Less(b, l) y = Where(e, x, s)",
    ],
)
def test_a_large_constant_that_shows_is_not_shrunk(steps):
    signature = "(float[N,64] x, bool[N,64] keep) => (float[N,64] y)"
    model = build(signature, f"s = MatMul(x, w) {steps}", w=(64, 64), low=F(-1e12))
    survives(model, {"x": ROWS, "keep": KEEP})
    assert (model.graph.initializers["low"].const_value.numpy(), types_of(model)["w"]) == (
        F(-1e12),
        "float16",
    )


@pytest.mark.parametrize("positions", [np.int64([[4099], [9001], [70001]]), F([[4099], [9001], [70001]])])
def test_angles_stay_in_float32(positions):
    kind = {"int64": "int64", "float32": "float"}[positions.dtype.name]
    model = build(
        f"(float[N,64] x, {kind}[N,1] at) => (float[N,64] y)",
        "f = Cast<to=1>(at) a = MatMul(f, rates) c = Cos(a) h = MatMul(x, w) y = Mul(h, c)",
        w=(64, 64),
        rates=F(1e4 ** -np.linspace(0, 1, 64))[None],
    )
    survives(model, {"x": ROWS, "at": positions})


@needs("onnx", "1.24")  # The reference Resize of 1.19 takes minutes.
def test_sizes_and_scales_stay_in_float32():
    model = build(
        "(float[N,32] x) => (float[M,64] y)",
        """n = Shape<end=1>(x) f = Cast<to=1>(n) g = Mul(f, half) l = Floor(g) e = Cast<to=7>(l)
        h = MatMul(x, w) s = Slice(h, zero, e) y = Resize(s, , scales)""",
        w=(32, 32),
        half=F(0.5),
        zero=np.int64([0]),
        scales=F([1, 2]),
    )
    survives(model, {"x": floats(8203, 32)})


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


@pytest.mark.parametrize(
    ("keep", "kept", "bodies"),
    [
        ("blocks.1", {"u1", "d1"}, 2),
        ("Linear", {"u0", "u1", "u2"}, 1),
        ("matmul", {"u0", "u1", "u2", "d0", "d1", "d2"}, 1),
        ("[blocks.0..1:Relu, LSTM]", set(), 2),
    ],
)
def test_keep_takes_modules_and_op_types(keep, kept, bodies):
    survives(
        model := stack(), {"h0": ROWS}, f"to-functions{{Block}},convert-precision{{float16,keep={keep}}}"
    )
    assert {name for name, kind in types_of(model).items() if kind == "float"} == kept
    assert len(model.functions) == bodies


@pytest.mark.parametrize(
    ("keep", "message"),
    [("Blocc", "nearest.*Block"), ("Block:Rellu", "no op type.*Relu"), ("Rellu", "no op type.*Relu")],
)
def test_a_wrong_entry_is_refused(keep, message):
    with pytest.raises(InputError, match=message):
        Pipeline(f"convert-precision{{float16,keep={keep}}}")(stack())


@pytest.mark.parametrize("before", ["", "to-functions{Block},", "quantize{int8},"])
def test_a_weight_that_overflows_keeps_its_module(before):
    model = stack(gains=(1, 1e6, 1))
    (warning,) = survives(model, {"h0": ROWS / 1000}, before + HALF, limit=0.03).warnings
    assert "'u1" in warning
    assert "blocks.1.fc stays in float32" in warning
    assert {kind for name, kind in types_of(model).items() if name[1] != "1"} <= {"float16", "int8"}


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


def test_a_llama_in_bfloat16_has_only_finite_constants():
    Pipeline("to-functions{auto},convert-precision{bfloat16}")(model := onnxpass.load(RAW_LLAMA))
    assert onnxpass.verify(RAW_LLAMA, model, max_error=0.03)
    tensors = [node.attributes["value"].value for node in all_nodes(model) if "value" in node.attributes]
    assert all(np.isfinite(t.numpy().astype(F)).all() for t in tensors if t.dtype == ir.DataType.BFLOAT16)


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


def scaled_down(body, feeds, **weights):
    """Convert a model of `x` and further inputs, and hold it to float32's result."""
    kinds = {"float32": "float", "int64": "int64", "bool": "bool"}
    ports = ", ".join(f"{kinds[a.dtype.name]}{list(a.shape)} {name}" for name, a in feeds.items())
    model = build(f"({ports}) => (float[?,?] y)".replace("[] ", " "), body, **weights)
    return survives(model, feeds), types_of(model)


def test_a_large_divisor_is_no_mask():
    body = "a = Div(t, day) b = Exp(a) h = MatMul(x, w) y = Mul(h, b)"
    scaled_down(body, {"x": ROWS, "t": F([[-100], [-9e3], [-5e4]])}, w=(64, 64), day=F(86400))


def test_a_guard_of_a_logarithm_stays_with_the_ops_before_it():
    body = "h = MatMul(x, w) r = Relu(h) g = Add(r, tiny) y = Log(g)"
    scaled_down(body, {"x": ROWS}, w=(64, 64), tiny=np.full(64, 1e-10, F))


def test_a_table_of_indices_stays():
    body = "r = Gather(table, i) j = Cast<to=7>(r) y = Gather(values, j)"
    table = F(np.arange(4001, 4201).reshape(50, 4))
    _, types = scaled_down(body, {"i": np.int64([0, 7, 31])}, table=table, values=(4300,))
    assert types["table"] == "float"


def test_a_sum_in_a_loop_stays_and_its_terms_are_halved():
    body = """t = MatMul(x, w) y = Loop(n, yes, t) <body = b (int64 i, bool c, float[3,64] s)
        => (bool d, float[3,64] o) { d = Identity(c) o = Add(s, t) }>"""
    _, types = scaled_down(body, {"x": ROWS, "n": np.array(3000)}, w=(64, 64), yes=np.array(True))
    assert types["w"] == "float16"


def test_sums_of_integers_stay_until_they_are_scaled():
    body = """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, codes, z) f = Cast<to=1>(i)
        k = Mul(s, step) h = Mul(f, k) y = MatMul(h, w)"""
    codes = np.full((64, 64), 200, np.uint8)
    scaled_down(body, {"x": np.abs(ROWS)}, codes=codes, step=F(1e-4), w=(64, 64))


def test_all_that_a_running_phase_depends_on_stays():
    body = "a = MatMul(x, v) b = Relu(a) p = MatMul(b, w) c = CumSum(p, zero) t = Mul(c, rate) y = Sin(t)"
    _, types = scaled_down(body, {"x": floats(99, 64)}, v=(64, 64), w=(64, 64), zero=np.int64(0), rate=F(300))
    assert types["v"] == "float"


def test_a_small_angle_lets_the_layers_before_it_shrink():
    body = "a = MatMul(x, v) b = Relu(a) p = MatMul(b, w) s = Sin(p) y = Add(p, s)"
    _, types = scaled_down(body, {"x": ROWS}, v=(64, 64), w=(64, 64))
    assert set(types.values()) == {"float16"}


def test_a_row_of_minus_infinity_stays_hidden():
    body = "s = MatMul(x, w) t = Add(s, m) p = Softmax(t) n = IsNaN(p) z = Where(n, zero, p) y = MatMul(z, w)"
    scaled_down(body, {"x": floats(3, 64), "m": np.where(KEEP, F(0), -np.inf)}, w=(64, 64), zero=F(0))


def test_an_if_on_a_constant_may_read_an_outer_value():
    body = """e = If(flag) <then_branch = a () => (float p) { p = Neg(t) }, else_branch = b () => (float q) {
        q = Abs(t) }> h = MatMul(x, w) k = Abs(h) y = Pow(k, e)"""
    scaled_down(body, {"x": ROWS, "t": np.array(-2, F)}, w=(64, 64), flag=np.array(True))


def test_activations_that_overflow_or_underflow_are_found_by_default():
    for gain in (3e4, 1e-6):
        weights = {"u": floats(64, 64, scale=gain**0.5 / 8), "g": np.ones(64, F)}
        body = "a = MatMul(x, u) b = MatMul(a, u) y = LayerNormalization<epsilon=1e-20>(b, g)"
        assert scaled_down(body, {"x": floats(3, 64)}, **weights)[0].kept


def test_an_overflow_inside_a_loop_is_found():
    body = """y = Loop(n, yes, x) <body = b (int64 i, bool c, float[3,64] s) => (bool d, float[3,64] o) {
        d = Identity(c) a = MatMul(s, u) b = MatMul(a, u) o = LayerNormalization(b, g) }>"""
    weights = {"u": floats(64, 64, scale=40), "g": np.ones(64, F), "yes": np.array(True)}
    assert scaled_down(body, {"x": floats(3, 64), "n": np.array(2)}, **weights)[0].kept


@pytest.mark.parametrize("ranges", ["measure", "bound"])
def test_without_a_run_only_what_is_bounded_is_halved(ranges):
    body = "a = m.Unknown(x) b = MatMul(a, u) n = LayerNormalization(b, g) c = MatMul(n, v) y = MatMul(c, w)"
    weights = {"u": (64, 64), "v": floats(64, 64, scale=9), "w": floats(64, 64, scale=9), "g": np.ones(64, F)}
    model = build(UNARY, body, **weights)
    model.graph[0].outputs[0].type, model.graph[0].outputs[0].shape = (
        ir.TensorType(ir.DataType.FLOAT),
        ir.Shape(["N", 64]),
    )
    (step,) = Pipeline(f"convert-precision{{float16,ranges={ranges}}}")(model).report.steps
    assert [types_of(model)[name] for name in "uvw"] == ["float", "float16", "float"]
    assert "was not run" in step.report.warnings[0] and "ranges=assume" in step.text


def test_a_weight_larger_than_a_piece_is_measured_in_parts(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 3000)
    model = stack(gains=(1, 3e4, 1))
    assert "blocks.1.fc" in survives(model, {"h0": ROWS}).kept


def test_a_quantized_file_in_float16_gives_no_zeros_at_the_extended_level():
    Pipeline("quantize{int8}")(model := stack())
    (expected,) = results(model, {"h0": ROWS})
    Pipeline(HALF)(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    (found,) = onnxruntime.InferenceSession(serialized(model), options).run(None, {"h0": ROWS})
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


HALF_FAINT = np.where(np.arange(64) % 2, 1e-9, 1).astype(F)
COUNTS = np.int64([[3], [70001], [2049]])


@pytest.mark.parametrize("guard", ["g = Add(r, tiny)", "g = Max(r, tiny)", "g = Clip<min=1e-10>(r)"])
def test_a_guard_stays_also_with_a_layer_before_the_logarithm(guard):
    body = f"h = MatMul(x, w) r = Relu(h) {guard} m = MatMul(g, v) y = Log(m)"
    rows = floats(3, 64) * F([[0], [1], [1]])
    model = build(UNARY, body, opset=10, w=(64, 64), v=np.abs(floats(64, 64)), tiny=F(1e-10))
    survives(model, {"x": rows})


@pytest.mark.parametrize("step", ["y = Div(h, s)", "y = Mul(h, t)"])
def test_channels_that_would_underflow_before_they_are_scaled_up_stay(step):
    weights = {"w": floats(64, 64) * HALF_FAINT, "s": HALF_FAINT, "t": 3e-5 / HALF_FAINT}
    scaled_down(f"h = MatMul(x, w) {step}", {"x": floats(3, 64) * 30}, **weights)


def test_a_tiny_variance_stays_unless_epsilon_hides_it():
    for epsilon, dtype in ((1e-12, "float"), (1e-3, "float16")):
        body = f"h = MatMul(x, w) y = BatchNormalization<epsilon={epsilon}>(h, g, b, b, v)"
        weights = {"w": floats(64, 64) * HALF_FAINT**0.5, "g": np.ones(64, F), "b": np.zeros(64, F)}
        assert scaled_down(body, {"x": ROWS}, v=HALF_FAINT, **weights)[1]["v"] == dtype


@pytest.mark.parametrize("signs", [1, np.tile([1, -1], 32)])
def test_a_large_bias_of_a_layer_stays(signs):
    body = "h = Gemm(x, w, b) c = Sub(h, b) y = Relu(c)"
    _, types = scaled_down(body, {"x": floats(3, 64)}, w=(64, 64), b=np.full(64, 900, F) * F(signs))
    assert types["b"] == "float"
    scaled_down("h = Gemm(x, w, b) y = Softmax(h)", {"x": floats(3, 64)}, w=(64, 64), b=np.full(64, 900, F))


@pytest.mark.parametrize("join", ["Add(h, f)", "Concat<axis=1>(h, f)"])
def test_a_layer_that_reads_integers_beside_activations_stays(join):
    body = f"h = MatMul(x, w) f = Cast<to=1>(n) c = {join} y = MatMul(c, v)"
    v = floats(64 if "Add" in join else 65, 8, scale=0.01)
    _, types = scaled_down(body, {"x": ROWS, "n": COUNTS}, w=(64, 64), v=v)
    assert (types["w"], types["v"]) == ("float16", "float")


def test_a_layer_behind_an_integer_mask_is_halved():
    body = "h = MatMul(x, w) f = Cast<to=1>(n) c = Mul(h, f) y = MatMul(c, v)"
    _, types = scaled_down(body, {"x": ROWS, "n": COUNTS % 2}, w=(64, 64), v=(64, 8))
    assert set(types.values()) == {"float16"}


def test_a_table_of_large_integers_stays_whatever_reads_it():
    table = F(np.arange(40001, 40201).reshape(50, 4))
    body = "r = Gather(table, i) j = ArgMax<axis=1>(r) y = Cast<to=1>(j)"
    assert scaled_down(body, {"i": np.int64([0, 7, 31])}, table=table)[1]["table"] == "float"


def test_a_scatter_that_adds_stays_since_onnxruntime_has_none_in_float16():
    body = 'h = MatMul(x, w) y = ScatterND<reduction="add">(start, i, h)'
    model = build(UNARY.replace("N", "3"), body, w=(64, 64), start=floats(3, 64), i=np.int64([[0], [0], [2]]))
    apply_within(0.005, HALF, model, {"x": ROWS})
    assert types_of(model)["w"] == "float16"


def test_small_steps_in_a_loop_stay_also_if_a_norm_follows():
    body = """h = MatMul(x, w) t = Mul(h, dt) s0 = MatMul(x, v)
        y = Loop(n, yes, s0) <body = b (int64 i, bool c, float[3,64] s) => (bool d, float[3,64] o) {
        d = Identity(c) a = Add(s, t) o = LayerNormalization(a, g) }>"""
    weights = {"w": (64, 64), "v": (64, 64), "g": np.ones(64, F), "dt": F(2e-4), "yes": np.array(True)}
    scaled_down(body, {"x": floats(3, 64), "n": np.array(1000)}, **weights)


@pytest.mark.parametrize(
    "steps",
    [
        "s = SplitToSequence(h, three) a = SequenceAt(s, zero)",
        """m = ReduceMean(h, last) c = Sub(h, m) p = Mul(h, h) q = ReduceMean(p, last) k = Mul(m, m)
        d = Sub(q, k) e = Add(d, eps) r = Sqrt(e) a = Div(c, r)""",
        """p = Softmax(h) t, j = TopK(p, two) s = ReduceSum(t, last) d = Div(t, s) m = ReduceSum(d, last)
        a = Mul(h, m)""",
    ],
    ids=["a sequence", "a norm from two moments", "a router"],
)
def test_a_residual_sum_is_halved_behind(steps):
    body = f"h = MatMul(x, w) {steps} b = Add(a, bias) y = MatMul(b, v)"
    sizes = {"zero": np.int64(0), "three": np.int64([3]), "two": np.int64([2]), "last": np.int64([-1])}
    _, types = scaled_down(body, {"x": ROWS}, w=(64, 64), v=(64, 64), bias=(64,), eps=F(1e-6), **sizes)
    assert {types[name] for name in ("w", "v", "bias")} == {"float16"}


def test_bfloat16_needs_no_run_and_no_bounds():
    (step,) = Pipeline("convert-precision{bfloat16,ranges=bound}")(model := stack()).report.steps
    assert set(types_of(model).values()) == {"bfloat16"} and not step.report.warnings


@pytest.mark.parametrize("count", ["", "most"])
def test_a_loop_that_would_never_end_on_noise_is_measured(count):
    body = f"""y = Loop({count}, yes, x)
        <body = b (int64 i, bool c, float[3,64] s) => (bool d, float[3,64] o) {{
        m = ReduceMin<keepdims=0>(x) d = Less(m, zero) a = MatMul(s, w) o = Tanh(a) }}>"""
    constants = {"yes": np.array(True), "zero": F(0), "most": np.int64(2**63 - 1)}
    report, types = scaled_down(body, {"x": np.abs(ROWS)}, w=(64, 64), **constants)
    assert types["w"] == "float16" and not report.warnings


@pytest.mark.parametrize(
    "rare",
    [
        "c = Sub(x, k) r = Relu(c)",
        "m = ReduceMax<keepdims=0>(x, last) c = Greater(m, k) r = Compress<axis=0>(x, c)",
    ],
    ids=["zeros", "no rows"],
)
def test_layers_that_noise_does_not_reach_are_bounded(rare):
    body = f"{rare} t = Tanh(r) h = MatMul(t, w) j = MatMul(h, v) y = LayerNormalization(j, g)"
    weights = {"w": floats(64, 64, scale=40), "v": floats(64, 64, scale=90), "g": np.ones(64, F)}
    assert scaled_down(body, {"x": floats(3, 64) * 9}, k=F(6), last=np.int64([-1]), **weights)[0].kept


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
