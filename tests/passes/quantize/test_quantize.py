import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.errors import InputError
from onnxpass.graph.scopes import STACK_TRACE, scope_of
from onnxpass.graph.walking import PINNED
from tests.passes.lossy import apply_within, build, floats, ops_of, stack, types_of
from tests.support import LLAMA_FEEDS, RAW_LLAMA, needs, results, serialized

LIMITS = {"int8": 0.02, "int4": 0.15}
TARGETS = pytest.mark.parametrize("target", ["", ",target{onnxruntime}"], ids=["standard", "onnxruntime"])
IDS = {"ids": np.array([[3, 0, -1]])}


def tied(steps="t = Transpose(table) y = MatMul(h, t)", **weights):
    body = f'["embed"] e = Gather(table, ids) h = Tanh(e) {steps}'
    return build("(int64[1,N] ids) => (float[1,N,96] y)", body, table=floats(96, 64, scale=0.1), **weights)


@TARGETS
@pytest.mark.parametrize("kind", LIMITS)
@pytest.mark.parametrize(
    ("x", "y", "body", "shape"),
    [
        ("2,5,64", "2,5,48", "y = MatMul(x, w)", (64, 48)),
        ("64", "48", "y = MatMul(x, w)", (64, 48)),
        ("5,71", "5,33", "y = MatMul(x, w)", (71, 33)),
        ("5,64", "5,48", "t = Transpose(w) y = MatMul(x, t)", (48, 64)),
        ("64,5", "48,5", "y = MatMul(w, x)", (48, 64)),
        ("5,64", "5,48", "b = Constant<value_float=0.5>() y = Gemm<transB=1>(x, w, b)", (48, 64)),
        ("64,5", "5,48", "y = Gemm<transA=1, alpha=2.0>(x, w)", (64, 48)),
        ("64,5", "48,5", "y = Gemm<transA=1>(w, x)", (64, 48)),
    ],
)
def test_a_product_keeps_its_results(x, y, body, shape, kind, target):
    model = build(f"(float[{x}] x) => (float[{y}] y)", body, w=shape)
    report = apply_within(LIMITS[kind], f"quantize{{{kind}}}{target}", model)["quantize"]
    assert (report.quantized, report.left) == ({kind: 1}, ())
    assert report.bytes_after < 0.5 * report.bytes_before


@TARGETS
@pytest.mark.parametrize("kind", LIMITS)
@pytest.mark.parametrize(("axis", "shape", "y"), [(0, (40, 71), "1,N,71"), (1, (64, 40), "64,1,N")])
def test_a_lookup_keeps_its_results(axis, shape, y, kind, target):
    model = build(f"(int64[1,N] ids) => (float[{y}] y)", f"y = Gather<axis={axis}>(w, ids)", w=shape)
    assert apply_within(LIMITS[kind], f"quantize{{{kind}}}{target}", model, IDS)["quantize"].quantized


@TARGETS
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_tied_table_is_stored_once(is_copied, target):
    model = tied("y = MatMul(h, head)", head=floats(96, 64, scale=0.1).T.copy()) if is_copied else tied()
    report = apply_within(0.2, f"quantize{{int4}}{target}", model, IDS)["quantize"]
    assert report.quantized == {"int4": 1}
    assert sum(v.const_value.nbytes for v in model.graph.initializers.values()) < 96 * 64 * 0.63 + 20


def test_a_head_that_only_resembles_the_table_keeps_its_own_weights():
    head = floats(96, 64, scale=0.1).T.copy()
    head[:, 90] = 5
    model = tied("y = MatMul(h, head)", head=head)
    assert apply_within(0.02, "quantize{int8}", model, IDS)["quantize"].quantized == {"int8": 2}


@pytest.mark.parametrize(("option", "quantized"), [("int8=embed", {"int8": 1}), ("skip=embed", {})])
def test_the_readers_of_a_tied_table_agree(option, quantized):
    assert apply_within(0.02, f"quantize{{int4,{option}}}", tied(), IDS)["quantize"].quantized == quantized


@TARGETS
@pytest.mark.parametrize("order", ["to-functions{auto},quantize{int8}", "quantize{int8},to-functions{auto}"])
def test_a_llama_keeps_one_body(order, target):
    model = onnxpass.load(RAW_LLAMA)
    report = apply_within(0.03, order + target, model, LLAMA_FEEDS)["quantize"]
    assert len(model.functions) == 1
    assert report.bytes_after < 0.5 * report.bytes_before
    assert ("MatMulNBits" in ops_of(model)) == bool(target)


@TARGETS
def test_nested_calls_and_branches_with_weights_of_other_shapes(target):
    model = build(
        "(float[3,64] x, bool c) => (float[3,32] y)",
        """h = m.Outer(x, a) y = If(c) <then_branch = t () => (float[3,32] p) { p = Gemm<transB=1>(h, b) },
            else_branch = e () => (float[3,32] q) { q = m.Outer(h, b) }>""",
        "Outer (i, w) => (o) { t = Transpose(w) o = m.Inner(i, t) }",
        "Inner (i, w) => (o) { o = MatMul(i, w) }",
        a=(96, 64),
        b=(32, 96),
    )
    apply_within(0.03, "quantize{int8}" + target, model, {"x": floats(3, 64), "c": np.array(False)})
    assert len(model.functions) == 2
    assert not {"a", "b"} & types_of(model).keys()


def optimized(model, feeds):
    """The results with onnxruntime's default optimizations, which fuse the standard form."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(serialized(model), options).run(None, feeds)


def branching(then):
    return f"""y = If(c) <then_branch = t () => (float[3,64] p) {{ {then} }},
        else_branch = e () => (float[3,64] q) {{ q = Neg(x) }}>"""


@TARGETS
@pytest.mark.parametrize("kind", LIMITS)
@pytest.mark.parametrize(
    "body",
    [
        branching("p = MatMul(x, a)"),
        branching("p = Gemm(x, a)"),
        branching("p = m.Outer(x, a)"),
        "h = MatMul(x, a) " + branching("p = MatMul(h, a)"),
        "u = Transpose(a) " + branching("p = MatMul(x, u)"),
        """n = Constant<value_int=2>() y = Loop(n, c, x) <body = g (int64 i, bool k, float[3,64] s) =>
            (bool k2, float[3,64] s2) { k2 = Identity(k) s2 = MatMul(s, a) }>""",
    ],
    ids=["MatMul", "Gemm", "call", "shared", "transposed", "Loop"],
)
def test_onnxruntime_optimizes_a_subgraph_that_reads_an_outer_weight(body, kind, target):
    functions = "Outer (i, w) => (o) { o = m.Inner(i, w) }", "Inner (i, w) => (o) { o = MatMul(i, w) }"
    model = build(
        "(float[3,64] x, bool c) => (float[3,64] y)", body, *functions * ("Outer" in body), a=(64, 64)
    )
    feeds, text = {"x": floats(3, 64), "c": np.array(True)}, f"quantize{{{kind}}}{target}"
    report = apply_within(LIMITS[kind], text, model, feeds, judge=optimized)["quantize"]
    assert report.bytes_after < 0.3 * report.bytes_before


@TARGETS
def test_a_call_may_leave_out_the_bias(target):
    calls, function = "h = m.F(x, a, v) y = m.F(h, b)", "F (i, w, bias) => (o) { o = Gemm(i, w, bias) }"
    model = build("(float[3,64] x) => (float[3,64] y)", calls, function, a=(64, 64), b=(64, 64), v=(64,))
    assert apply_within(0.03, "quantize{int8}" + target, model)["quantize"].quantized == {"int8": 2}


@pytest.mark.parametrize(
    "text", ["convert-precision{float16},quantize{int8}", "quantize{int8},convert-precision{float16}"]
)
def test_a_product_in_float16_is_right_without_onnxruntimes_optimizations(text):
    model = build(
        "(float[3,64] x) => (float[3,64] y)", "g = Tanh(x) h = MatMul(g, a) y = Tanh(h)", a=(64, 64)
    )
    apply_within(0.02, text + ",target{onnxruntime}", model)


@TARGETS
def test_a_pinned_function_stays_as_it_is(target):
    model = build(
        "(float[3,64] x) => (float[3,64] y)",
        "h = m.F(x, a) y = m.F(h, b)",
        "F (i, w) => (o) { t = Transpose(w) o = MatMul(i, t) }",
        a=(64, 64),
        b=(64, 64),
    )
    (function,) = model.functions.values()
    function.metadata_props[PINNED] = "1"
    before = str(function)
    apply_within(0.03, "quantize{int8}" + target, model)
    assert str(function) == before
    assert [node.op_type for node in model.graph] == ["DequantizeLinear", "F"] * 2


def test_options_pick_modules_and_widths():
    model = stack()
    text = "to-functions{Block},quantize{int4, select=[blocks.0, blocks.1], int8=blocks.1, skip=blocks.1.fc}"
    report = apply_within(0.2, text, model)["quantize"]
    assert {name for name in types_of(model) if "scales" not in name} == {
        "u0_int4",
        "d0_int4",
        "u1",
        "d1_int8",
        "u2",
        "d2",
    }
    assert {(weight.name, weight.reason) for weight in report.left} == {
        (name, "it was not selected") for name in ("u1", "u2", "d2")
    }


def test_what_is_left_is_named_with_the_reason():
    model = build(
        "(float[1,16,8,8] x, int64[8] at) => (float[1,16,8,8] y, float[1,16,8,64] z)",
        "y = Add(x, offsets) p = MatMul(x, narrow) c = Gather(cos, at) z = Mul(p, c)",
        offsets=(1, 16, 8, 8),
        narrow=floats(8, 64).repeat(1, 0),
        cos=(32, 64),
    )
    report = Pipeline("quantize{int4}")(model).report.steps[0].report
    assert {weight.name: weight.reason for weight in report.left} == {
        "offsets": "it is no matrix, and feeds Add",
        "cos": "it is a table of factors or angles, and no embedding",
    }
    assert report.warnings == ("no weight was quantized",)


@TARGETS
def test_a_second_run_changes_nothing(target):
    Pipeline("quantize{int4}" + target)(model := tied())
    before = serialized(model)
    Pipeline("quantize{int8}" + target)(model)
    assert serialized(model) == before


@pytest.mark.parametrize("text", ["quantize{int4}", "convert-precision{float16},quantize{int4}"])
def test_a_named_opset_is_not_exceeded(text):
    model = tied()
    reports = apply_within(0.03, f"convert-opset{{17}},{text}", model, IDS)
    assert (model.opset_imports[""], reports["quantize"].quantized) == (17, {"int8": 1})
    assert "opset 17" in reports["quantize"].warnings[0]


def test_an_older_opset_is_raised():
    model = build(
        "(float[3,64] x) => (float[3] y)",
        "h = MatMul(x, w) y = ReduceMax<axes=[1], keepdims=0>(h)",
        opset=12,
        w=(64, 64),
    )
    apply_within(0.02, "quantize{int8}", model)
    assert model.opset_imports[""] == 21


@TARGETS
def test_precision_and_quantize_give_the_same_weights_in_either_order(target):
    stored = []
    for text in ("quantize{int4},convert-precision{float16}", "convert-precision{float16},quantize{int4}"):
        apply_within(0.2, text + target, model := tied(), IDS)
        stored.append({name: v.const_value.tobytes() for name, v in model.graph.initializers.items()})
        assert types_of(model)["table_scales"] == "float16"
    assert stored[0] == stored[1]


@pytest.mark.parametrize("kind", LIMITS)
@needs("onnxruntime", "1.26")
def test_onnxruntime_fuses_the_standard_form(kind, tmp_path):
    Pipeline(f"to-functions{{auto}},quantize{{{kind},block=16}}")(model := onnxpass.load(RAW_LLAMA))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    onnxruntime.InferenceSession(serialized(model), options)
    fused = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert fused.count("MatMulNBits") == ops_of(model).count("DequantizeLinear") - 1 > 6  # But the table.


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    model = build("(float[3,64] x) => (float[3,N] y)", "y = MatMul(x, w)", w=np.full((64, 999), -np.inf, "f"))
    Pipeline("quantize{int8}")(model)
    with pytest.raises(InputError, match=r"'w' is not finite.*skip="):
        onnxpass.save(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


@TARGETS
def test_a_weight_of_zeros_gives_zeros(target):
    model = build("(float[3,64] x) => (float[3,64] y)", "y = MatMul(x, w)", w=np.zeros((64, 64), "f"))
    Pipeline("quantize{int4},convert-precision{float16}" + target)(model)
    assert not results(model)[0].any()


def test_a_weight_that_a_caller_may_override_is_left():
    model = build("(float[3,64] x, float[64,64] w) => (float[3,64] y)", "y = MatMul(x, w)", w=(64, 64))
    (weight,) = Pipeline("quantize{int8}")(model).report.steps[0].report.left
    assert "override" in weight.reason
    assert model.graph.initializers["w"].dtype == ir.DataType.FLOAT


TABLE = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


@pytest.mark.parametrize(
    ("body", "table"),
    [
        ("j = Cast<to=7>(r) y = Gather(values, j)", np.abs(TABLE) * 9),
        ("y = Identity(r)", np.round(TABLE * 300)),
        ("s = Add(h, r) p = Softmax(s) y = MatMul(p, w)", TABLE),
        ("c = Cos(r) y = Add(h, c)", TABLE),
        ("n = LayerNormalization(h, values) y = Mul(n, r)", TABLE),
        ("n = Neg(r) y = Mul(h, n)", TABLE),
        ("y = Add(h, r)", TABLE + np.triu(np.full((64, 64), -1e4, np.float32))),
        ("s = Add(h, r) y = LogSoftmax(s)", TABLE),
    ],
    ids=["indices", "whole numbers", "scores", "angles", "factors", "negated", "masks", "log scores"],
)
def test_a_table_that_is_no_embedding_stays_also_on_a_second_run(body, table):
    signature = "(float[N,64] x, int64[N] i) => (float[N,64] y)"
    model = build(
        signature, f"h = MatMul(x, w) r = Gather(table, i) {body}", table=table, w=(64, 64), values=(64,)
    )
    Pipeline("quantize{int8},quantize{int4}")(model)
    assert types_of(model)["table"] == "float"


def test_a_matrix_of_frequencies_stays():
    model = build("(float[N,64] x) => (float[N,64] y)", "a = MatMul(x, w) y = Sin(a)", w=(64, 64))
    assert not Pipeline("quantize{int8}")(model).modified


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("a = MatMul(x, w) y = Add(a, w)", np.float32),
        ("a = MatMul(x, w) y = Gemm<transB=1>(a, w)", np.float16),
        ("n = Neg(w) a = MatMul(x, n) y = MatMul(a, w)", np.float16),
    ],
    ids=["a float reader", "two layouts", "a computed copy"],
)
def test_a_file_never_grows(body, dtype):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    model = build(f"({kind}[64,64] x) => ({kind}[64,64] y)", body, w=TABLE.astype(dtype))
    (step,) = Pipeline("quantize{int8}")(model).report.steps
    assert not step.modified and step.report.left[0].name == "w"


@pytest.mark.parametrize(("depth", "block"), [(128, 64), (96, 32)])
def test_int4_for_tensorrt_takes_blocks_of_64_where_the_rows_allow(depth, block):
    model = build(f"(float[N,{depth}] x) => (float[N,64] y)", "y = MatMul(x, w)", w=(depth, 64))
    Pipeline("quantize{int4},target{tensorrt}")(model)
    assert model.graph[0].attributes.get_int("block_size") == block


def test_openvino_loads_rows_that_are_not_whole_blocks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    openvino = pytest.importorskip("openvino")
    body = "h = MatMul(x, v) y = MatMul(h, w)"
    model = build("(float[N,80] x) => (float[N,48] y)", body, v=(80, 64), w=(64, 48))
    Pipeline("quantize{int4},target{openvino}")(model)
    onnxpass.save(model, tmp_path / "m.onnx")
    openvino.Core().read_model(tmp_path / "m.onnx")
    assert types_of(model)["w_int4"] == "int4"


def test_a_table_with_a_partial_block_is_valid_at_an_old_opset():
    model = build("(int64[2] i) => (float[2,50] y)", "y = Gather(w, i)", opset=9, w=floats(49, 50))
    apply_within(0.02, "quantize{int8},target{onnxruntime}", model, {"i": np.int64([1, 48])})


def test_a_stack_trace_is_not_copied_to_the_dequantizer():
    model = build("(float[N,64] x) => (float[N,64] y)", '["blocks.0"] y = MatMul(x, w)', w=(64, 64))
    model.graph[0].metadata_props[STACK_TRACE] = "a long trace " * 2000
    before = ir.to_proto(model).ByteSize()
    assert Pipeline("quantize{int8}")(model).modified
    assert ir.to_proto(model).ByteSize() < before and scope_of(model.graph[0]) == scope_of(model.graph[1])


def test_the_checker_takes_a_call_whose_body_gets_onnxruntimes_op():
    body, function = "h = m.F(x, w) y = Relu(h)", "F (a, b) => (c) { c = MatMul(a, b) }"
    model = build("(float[N,64] x) => (float[N,64] y)", body, function, w=(64, 64))
    assert Pipeline("quantize{int8},target{onnxruntime}")(model).modified
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
