import dataclasses
import importlib.util
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.measure import Baseline
from tests.measure.building import model, unary
from tests.passes.fuse.test_consumers import causal
from tests.support import LLAMA, RAW_LLAMA, serialized

NEG = "y = Neg(x)"


def test_an_export_equals_its_optimized_form_and_neither_is_changed():
    first, second = onnxpass.load(RAW_LLAMA), onnxpass.load(LLAMA)
    before = serialized(first), serialized(second)
    result = onnxpass.verify(first, second)
    assert (result.verdict, result.exit_status, bool(result)) == ("equal", 0, True)
    assert (serialized(first), serialized(second)) == before
    assert json.loads(json.dumps(dataclasses.asdict(result)))["outputs"][0]["close"]


def test_rounding_is_equal_but_not_identical_and_tolerances_decide():
    first, second = unary("y = Div(x, c)", c=np.float32(3)), unary("y = Mul(x, c)", c=np.float32(1 / 3))
    result = onnxpass.verify(first, second)
    assert (result.verdict, result.identical) == ("equal", False)
    strict = onnxpass.verify(first, second, atol=0, rtol=0)
    assert (strict.verdict, strict.first_difference.op_type) == ("different", "Mul")


@pytest.mark.parametrize(
    ("signature", "body", "reason"),
    [
        ("(float[n, 4] z) => (float[n, 4] y)", "y = Neg(z)", "only the first model has the input 'x'"),
        ("(float[n, 4] x) => (float[n, 4] z)", "z = Neg(x)", "only the second model has the output 'z'"),
        ("(double[n, 4] x) => (double[n, 4] y)", NEG, "FLOAT in the first model and DOUBLE"),
        ("(float[n, 5] x) => (float[n, 5] y)", NEG, "[n, 4] in the first model and [n, 5] in the second"),
        ("(float[2, 4] x) => (float[2, 4] y)", NEG, "pass --dim n=2"),
    ],
)
def test_another_interface_is_a_difference(signature, body, reason):
    result = onnxpass.verify(unary(NEG), model(signature, body))
    assert (result.verdict, bool(result)) == ("different", False)
    assert reason in result.reason


def test_a_fixed_axis_is_compared_at_its_size_on_request():
    fixed = model("(float[5, 4] x) => (float[5, 4] y)", NEG)
    assert onnxpass.verify(unary(NEG), fixed, dims={"n": 5}).verdict == "equal"


def test_a_baseline_follows_renames_and_fixed_sizes():
    baseline = Baseline(unary(NEG))
    signature = "(float[5, 4] a) => (float[5, 4] b)"
    result = baseline.check(model(signature, "b = Neg(a)"), names={"x": "a", "y": "b"})
    assert (result.verdict, result.samples[0]) == ("equal", {"x": (5, 4)})
    wrong = baseline.check(model(signature, "b = Abs(a)"), names={"x": "a", "y": "b"})
    assert wrong.first_difference.op_type == "Abs"
    assert baseline.check(unary(NEG)).verdict == "equal"


def test_a_model_that_the_checker_rejects_is_different(tmp_path):
    unsorted = unary("a = Abs(x) y = Neg(a)")
    unsorted.graph.append(unsorted.graph[0])
    ir.save(unsorted, tmp_path / "b.onnx")
    result = onnxpass.verify(unary("a = Abs(x) y = Neg(a)"), tmp_path / "b.onnx")
    assert result.verdict == "different"
    assert "checker" in result.reason


def test_a_size_that_was_baked_in_fails_at_the_second_size():
    baked = unary("a = Reshape(x, s) y = Neg(a)", s=[2, 4], scopes={"a": "head"})
    result = onnxpass.verify(unary(NEG), baked)
    assert (result.verdict, result.first_difference.module) == ("different", "head")
    assert "fails where the first runs" in result.reason


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("z = Sub(x, x) y = Div(z, z)", "only NaN"),
        ("y = Reshape(x, s)", "--dim NAME=N for n"),
    ],
)
def test_a_first_model_that_gives_no_evidence_is_never_equal(body, reason):
    first = unary(body, s=[1009, 4])
    result = onnxpass.verify(first, first)
    assert (result.verdict, result.exit_status) == ("could not verify", 2)
    assert reason in result.reason
    assert "--inputs" in result.reason


def test_ops_that_the_runtime_lacks_are_all_named():
    custom = unary("a = local.Swirl(x) y = local.Twirl(a)")
    for pair in ((custom, unary(NEG)), (unary(NEG), custom)):
        result = onnxpass.verify(*pair)
        assert (result.verdict, result.unsupported_ops) == (
            "could not verify",
            ("local.Swirl", "local.Twirl"),
        )


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_extensions"), reason="it is not installed")
def test_custom_ops_reach_the_runtime():
    # Found without importing the package, which would import torch.
    folder = Path(importlib.util.find_spec("onnxruntime_extensions").origin).parent
    library = max(folder.glob("_extensions_pydll*"), key=lambda file: file.stat().st_size)
    upper = model("(string[n] x) => (string[n] y)", "y = local.StringUpper(x)")
    upper.graph[0].domain = "ai.onnx.contrib"
    upper.opset_imports["ai.onnx.contrib"] = 1
    assert onnxpass.verify(upper, upper).verdict == "could not verify"
    assert onnxpass.verify(upper, upper, custom_ops=[library], provider="cpu")


NOISY = "r = RandomNormalLike(x) y = Add(x, r)"


def test_random_ops_are_named_and_draw_alike():
    noise = '<domain: "local", opset_import: ["": 21]> Noise (a) => (b) { b = RandomNormalLike(a) }'
    called = unary("dead = RandomUniformLike(x) r = local.Noise(x) y = Add(r, x)", functions=noise)
    result = onnxpass.verify(unary(NOISY), called)
    assert (result.verdict, result.random_ops) == ("equal", ("RandomNormalLike", "RandomUniformLike"))


def test_a_fault_beside_a_random_op_is_found_but_other_noise_is_not_judged():
    wrong = onnxpass.verify(unary(NOISY), unary(NOISY.replace("Add", "Sub")))
    assert (wrong.verdict, wrong.first_difference.op_type) == ("different", "Sub")
    reseeded = onnxpass.verify(unary(NOISY), unary(NOISY.replace("Like", "Like<seed=77.0>")))
    assert reseeded.verdict == "could not verify"
    assert "RandomNormalLike" in reseeded.reason


def test_bfloat16_arithmetic_runs_in_float32_where_the_provider_lacks_it():
    def make(op):
        signature = "(bfloat16[n, 4] x) => (bfloat16[n, 4] y)"
        return model(signature, f"a = MatMul(x, w) b = Sin(a) y = {op}(b, x)", opset=22, w=weight)

    weight = np.arange(16).reshape(4, 4).astype(ml_dtypes.bfloat16)
    result = onnxpass.verify(make("Add"), make("Add"))
    assert result.verdict == "equal"
    assert onnxpass.verify(make("Add"), make("Sub")).first_difference.op_type == "Sub"


def test_sequences_are_compared():
    signature = "(float[n, 4] x) => (seq(float[n, 4]) y)"
    first, second = (model(signature, f"a = {op}(x) y = SequenceConstruct(x, a)") for op in ("Neg", "Abs"))
    assert onnxpass.verify(first, first).verdict == "equal"
    assert onnxpass.verify(first, second).first_difference.op_type == "Abs"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atol": -1}, "--atol"),
        ({"rtol": float("nan")}, "--rtol"),
        ({"dims": {"nn": 3}}, "did you mean 'n'"),
        ({"inputs": {"xx": np.ones((1, 4))}}, "did you mean 'x'"),
        ({"inputs": {"x": np.ones((1, 5))}}, r"shape \[n, 4\], not \[1, 5\]"),
        ({"inputs": {"x": np.full((1, 4), "a")}}, "must be float32"),
        ({"inputs": "absent.npz"}, "numpy.savez"),
        ({"inputs": __file__}, "not an .npz file"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        onnxpass.verify(unary(NEG), unary(NEG), **options)


def test_a_pickle_among_the_inputs_is_not_loaded(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="cannot read"):
        onnxpass.verify(unary(NEG), unary(NEG), inputs=tmp_path / "in.npz")


def test_two_draws_are_not_one_draw_used_twice():
    two = unary("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Add(a, b)")
    assert not onnxpass.verify(two, unary("a = RandomNormalLike(x) y = Add(a, a)"))


def test_a_false_output_shape_is_a_difference():
    result = onnxpass.verify(unary("y = Neg(x)"), unary("y = Neg(x)", "(float[n, 4] x) => (float[2, 4] y)"))
    assert (result.verdict, "declares output 'y' as [2, 4]" in result.reason) == ("different", True)


@pytest.mark.parametrize("test", ["s = ReduceSum<keepdims=0>(x)", "s = ReduceL1<keepdims=0>(x)"])
@pytest.mark.parametrize("changed", [("Sin", "Neg"), ("Abs", "Sin")])
def test_both_branches_of_a_test_on_the_data_are_reached(test, changed):
    def branching(then, otherwise):
        branches = (
            f"then_branch = a() => (float[8] u) {{ u = {then}(x) }},"
            f"else_branch = b() => (float[8] v) {{ v = {otherwise}(x) }}"
        )
        body = f"{test} c = Greater(s, limit) y = If<{branches}>(c)"
        return unary(body, "(float[8] x) => (float[8] y)", limit=np.float32(0.2))

    assert "only the branches" in onnxpass.verify(branching("Abs", "Neg"), branching("Abs", "Neg")).notes[-1]
    assert onnxpass.verify(branching("Abs", "Neg"), branching(*changed)).verdict == "different"


def test_an_output_that_stays_zero_is_pointed_out():
    dead = unary("y = Mul(x, zero)", zero=np.float32(0))
    assert "'y' stayed empty or zero" in onnxpass.verify(dead, dead).notes[0]


def test_a_function_that_cannot_be_inlined_counts_as_one_node():
    older = '<domain: "local", opset_import: ["": 11]> F(a) => (b) { b = Relu(a) }'
    assert onnxpass.verify(unary("y = local.F(x)", functions=older), unary("y = Relu(x)"))


@pytest.mark.parametrize("kind", ["seq(float[n, 4])", "optional(seq(float[n, 4]))"])
def test_made_sequences_have_several_tensors(kind):
    def pick(index):
        unwrap = "OptionalGetElement" if "optional" in kind else "Identity"
        body = f"s = {unwrap}(x) y = SequenceAt(s, index)"
        return unary(body, f"({kind} x) => (float[n, 4] y)", index=index)

    assert onnxpass.verify(pick(0), pick(-1)).verdict == "different"


def test_ragged_inputs_are_refused():
    with pytest.raises(InputError, match="must be a numpy array"):
        onnxpass.verify(unary("y = Neg(x)"), unary("y = Neg(x)"), inputs={"x": [[1], [1, 2]]})


def test_malformed_module_metadata_does_not_hide_the_verdict():
    broken = unary("y = Abs(x)")
    broken.graph[0].metadata_props["pkg.torch.onnx.name_scopes"] = "[1,"
    where = onnxpass.verify(unary("y = Neg(x)"), broken).first_difference
    assert (where.op_type, where.module) == ("Abs", None)


@pytest.mark.parametrize(("gain", "verdict"), [(3e-5, "different"), (1e-7, "equal")])
def test_a_fault_that_later_layers_damp_is_found_down_to_rounding(gain, verdict):
    numbers = {"gain": np.array(gain, np.float32), "one": np.array(1, np.float32)}
    right, wrong = (
        unary(f"a = {op}(x) b = Mul(a, gain) y = Add(b, one)", **numbers) for op in ("Sin", "Cos")
    )
    result = onnxpass.verify(right, wrong)
    assert result.verdict == verdict
    assert result or result.first_difference.op_type == "Cos"


@pytest.mark.parametrize("between", ["Identity", "Transpose", "Relu"])
def test_float16_overflows_as_the_model_says(between):
    steps = f"p = MatMul(a, a) q = {between}(p) b = Div(q, a)"
    first = model("(float[4,4] a) => (float[4,4] b)", steps)
    second = model("(float[4,4] x) => (float[4,4] y)", f"a = Cast<to=10>(x) {steps} y = Cast<to=1>(b)")
    second.graph[0].outputs[0].name, second.graph[-2].outputs[0].name = "half", "quotient"
    second.graph.inputs[0].name, second.graph.outputs[0].name = "a", "b"
    result = onnxpass.verify(first, second, inputs={"a": np.full((4, 4), 200, np.float32)})
    assert (result.verdict, result.outputs[0].nan_mismatches) == ("different", 16)
    assert onnxpass.verify(first, second, inputs={"a": np.full((4, 4), 2, np.float32)}).identical


@pytest.mark.parametrize("axis", ["n", "x:0", "x[0]", "x[-2]"])
def test_an_axis_has_the_same_spellings_in_both_options(axis):
    assert onnxpass.verify(unary(NEG), unary(NEG), dims={axis: 5}).samples[0] == {"x": (5, 4)}
    assert onnxpass.passes.SetDims({axis: 5})(unary(NEG)).model.graph.inputs[0].shape == [5, 4]


@pytest.mark.parametrize(
    ("dims", "sizes"), [({}, [(1, 7), (1, 11)]), ({"B": 3}, [(3, 1), (3, 1)])], ids=["free", "batch"]
)
def test_made_inputs_keep_to_what_group_query_attention_takes(dims, sizes):
    plain, fused = causal(hides_padding=True), causal(hides_padding=True)
    onnxpass.Pipeline("fuse,target{genai}")(fused)
    assert "GroupQueryAttention" in [node.op_type for node in fused.graph]
    for first, second in ((plain, fused), (fused, plain)):
        result = onnxpass.verify(first, second, dims=dims)
        assert result, result.reason
        assert [sample["x"][:2] for sample in result.samples] == sizes
        assert any("no padding" in note for note in result.notes)
