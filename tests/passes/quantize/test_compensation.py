"""Weights that are rounded with data, and the searches for a budget and for an error."""

import numpy as np
import pytest

import onnxpass
from onnxpass import Pipeline, passes
from onnxpass.errors import InputError, PassError
from onnxpass.measure.calibrate import generating
from onnxpass.measure.calibrate.observing import Calibration
from onnxpass.measure.settings import Settings
from tests.passes.lossy import build, floats, ops_of, types_of
from tests.passes.quantize.calibrated import correlated, error_after, feeds_of, linear, residual, static
from tests.support import LLAMA, serialized

DATA = feeds_of("h0", correlated(8))
UNSEEN = feeds_of("h0", correlated(3, seed=50))
BLOCK = "a{i} = MatMul(h{i}, w{i}); h{j} = Add(a{i}, h{i})"


@pytest.mark.parametrize("target", [[], ["target{onnxruntime}"]], ids=["standard", "onnxruntime"])
def test_data_halves_the_error_of_int4_in_the_same_form(target):
    plain, model, again = (residual(BLOCK, w=linear()) for _ in range(3))
    rounded, _ = error_after(plain, UNSEEN, "to-functions{Block},quantize{int4}", target)
    steps = "to-functions{Block}", passes.Quantize("int4", data=iter(DATA)), target
    error, report = error_after(model, UNSEEN, *steps)
    assert error < 0.5 * rounded
    assert (ops_of(model), types_of(model)) == (ops_of(plain), types_of(plain))
    assert (report.compensated, report.held_back.samples) == (3, 1)
    assert report.held_back.relative_error == pytest.approx(error, rel=0.3)
    Pipeline(*steps)(again)
    assert serialized(again) == serialized(model)


@pytest.mark.parametrize(
    ("signature", "body", "shape", "arrange"),
    [
        ("float[N,64] x", "y = Gemm<transB=1>(x, w)", (40, 64), lambda x: x),
        ("float[64,N] x", "y = Gemm<transA=1>(x, w)", (64, 40), np.transpose),
        ("float[64,N] x", "y = MatMul(w, x)", (40, 64), np.transpose),
        ("float[N,64] x", "y = Gemm<transB=1>(w, x)", (40, 64), lambda x: x),
        ("float[1,64,N] x", "y = Conv<pads=[2,2], dilations=[2]>(x, w)", (16, 64, 3), lambda x: x.T[None]),
    ],
)
def test_each_kind_of_product_is_compensated(signature, body, shape, arrange):
    result = "float[?,?,?] y" if "Conv" in body else "float[?,?] y"
    data, unseen = ([{"x": arrange(feeds["h0"]).copy()} for feeds in some] for some in (DATA, UNSEEN))
    errors = [
        error_after(build(f"({signature}) => ({result})", body, w=shape), unseen, step)[0]
        for step in (passes.Quantize("int4"), passes.Quantize("int4", data=data))
    ]
    assert errors[1] < 0.7 * errors[0]


def test_a_matrix_that_the_held_back_samples_do_not_bear_out_is_rounded_plainly():
    data = [*DATA[:7], {"h0": floats(200, 64)}]
    plain, model = (residual(BLOCK, 1, w=linear()) for _ in range(2))
    Pipeline("quantize{int4}")(plain)
    assert passes.Quantize("int4", data=data)(model).report.compensated == 0
    assert serialized(model) == serialized(plain)


def test_a_tied_table_is_compensated_for_its_head_and_stored_once():
    def tied():
        body = "e = Gather(table, ids) h = Add(e, x) t = Transpose(table) y = MatMul(h, t)"
        return build(
            "(int64[N] ids, float[N,64] x) => (float[N,96] y)", body, table=floats(96, 64, scale=0.02)
        )

    data, unseen = ([{"ids": np.arange(48), "x": f["h0"]} for f in some] for some in (DATA, UNSEEN))
    error, report = error_after(tied(), unseen, passes.Quantize("int4", data=data))
    assert error < 0.6 * error_after(tied(), unseen, "quantize{int4}")[0]
    assert report.quantized == {"int4": 1}
    assert report.bytes_after < 0.17 * report.bytes_before


def test_the_text_of_a_pass_holds_none_of_its_samples():
    assert len(str(Pipeline(passes.Quantize("int4", data=DATA)))) < 100


def test_a_weight_in_a_branch_is_rounded_plainly():
    body = """h = MatMul(h0, a) y = If(c) <then_branch = t () => (float[N,64] p) { p = MatMul(h, b) },
        else_branch = e () => (float[N,64] q) { q = Neg(h) }>"""
    model = build("(float[N,64] h0, bool c) => (float[N,64] y)", body, a=(64, 64), b=(64, 64))
    data = [feeds | {"c": np.array(True)} for feeds in DATA]
    error, report = error_after(model, data, static(data))
    assert error < 0.03
    assert (report.quantized, report.activations) == ({"int8": 2}, 1)


def test_a_language_model_samples_its_own_text(monkeypatch):
    monkeypatch.setattr(generating, "_TOKENS_WITHOUT_CACHE", 16)
    models = [onnxpass.load(LLAMA) for _ in range(2)]
    reports = [passes.Quantize("int4", calibrate=True)(model).report for model in models]
    assert reports[0].compensated and reports[0].held_back.kl_divergence > 0
    assert serialized(models[0]) == serialized(models[1])


def test_a_model_that_sees_later_tokens_samples_no_text():
    body = "e = Gather(table, ids) m = ReduceMean(e, one) h = Add(e, m) logits = MatMul(h, w)"
    weights = {"table": (64, 64), "w": (64, 64), "one": np.array([1])}
    model = build("(int64[B,T] ids) => (float[B,T,64] logits)", body, **weights)
    with pytest.raises(InputError, match="only a causal language model"):
        passes.Quantize("int4", calibrate=True)(model)


def test_no_other_model_is_calibrated_on_noise():
    with pytest.raises(InputError, match=r"only a causal language model.*--calibration-data"):
        passes.Quantize("int4", calibrate=True)(residual(BLOCK, w=linear()))


def uneven():
    """The second of four blocks adds far more to the result than the others."""
    return residual(BLOCK, 4, w=lambda i: floats(64, 64, scale=0.2 if i == 1 else 0.01, seed=i))


@pytest.mark.parametrize("data", [DATA, None], ids=["data", "no data"])
def test_a_budget_goes_to_the_module_that_loses_most_and_can_be_replayed(data):
    smallest = uneven()
    passes.Quantize("int4")(smallest)
    sizes = range(len(serialized(smallest)), 30_000, 700)
    for budget in sizes:
        model = uneven()
        try:
            result = passes.Quantize("int4", budget=budget, data=data)(model)
        except InputError:
            continue
        assert len(serialized(model)) <= budget
        if result.report.chosen:
            break
    assert (result.report.chosen, result.report.quantized) == (("blocks.1",), {"int4": 3, "int8": 1})
    result.replay(again := uneven())
    assert serialized(again) == serialized(model)


def test_a_budget_below_int4_is_refused():
    with pytest.raises(InputError, match="raise the budget"):
        Pipeline("quantize{int4,budget=1KB}")(uneven())


def test_max_error_keeps_the_worst_module_in_floats():
    free, _ = error_after(uneven(), UNSEEN, "to-functions{Block}", static(DATA))
    model = uneven()
    error, report = error_after(model, UNSEEN, "to-functions{Block}", static(DATA, max_error=free / 2))
    assert report.chosen == ("blocks.1",) and "blocks.1" in report.notes[0]
    assert max(error, report.held_back.relative_error) < free / 2
    assert types_of(model)["w1"] == "float"


def test_max_error_names_nodes_where_there_are_no_modules():
    body = "a = MatMul(h0, u) b = MatMul(h0, v) y = Add(a, b)"
    model = build("(float[N,64] h0) => (float[N,64] y)", body, u=linear(0.001)(0), v=linear(1)(1))
    name = model.graph[1].name
    assert passes.Quantize("int4", data=DATA, max_error=0.001)(model).report.chosen == (name,)


def test_numbered_nodes_are_chosen_by_their_own_names():
    body = "a = MatMul(h0, u) y = MatMul(a, v)"
    model = build("(float[N,64] h0) => (float[N,64] y)", body, u=(64, 64), v=(64, 64))
    for number, node in enumerate(model.graph):
        node.name = f"fc.{number}"
    assert passes.Quantize("int4", budget="1MB", data=DATA)(model).report.chosen == ("fc.0", "fc.1")


@pytest.mark.parametrize(
    ("select", "chosen"), [((), ("blocks.*",)), ("blocks.0,blocks.1", ("blocks.0", "blocks.1"))]
)
def test_a_budget_goes_only_to_the_selected_modules(select, chosen):
    assert passes.Quantize("int4", budget="1MB", select=select, data=DATA)(uneven()).report.chosen == chosen


def test_max_kl_is_met_beside_max_error():
    model = uneven()
    model.graph.outputs[0].name = "logits"
    Calibration(Settings(max_error=0.9, max_kl=1e-5)).attach(model)
    report = passes.Quantize("int4", data=DATA)(model).report
    assert "blocks.1" in report.chosen and report.held_back.kl_divergence <= 1e-5


def test_a_result_that_is_ruined_is_refused():
    model = residual("h{j} = MatMul(h{i}, w{i})", 1, w=linear())
    before = serialized(model)
    with pytest.raises(PassError, match=r"held-back.*--max-error"):
        static([*DATA[:7], {"h0": DATA[7]["h0"] * 50}])(model)
    assert serialized(model) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quantize{int4,activations=int8}", "use --quantize int8"),
        ("quantize{int8,activations=fp8}", "use --quantize fp8"),
        ("quantize{fp8,block=64}", "leave out block="),
        ("quantize{int8,budget=1MB}", "type int4"),
        ("quantize{int8,max_error=0.1}", "--calibration-data"),
        ("quantize{int8,activations=int8}", "--calibration-data"),
        ("quantize{int8,activations=dynamic},target{tensorrt}", "use int8 or fp8"),
    ],
)
def test_options_that_cannot_work_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        Pipeline(text)(uneven())
