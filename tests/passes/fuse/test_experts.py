"""QMoE and MoE give what the standard form of routed experts does, in onnxruntime."""

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import Pipeline, passes
from onnxpass.errors import InputError
from onnxpass.graph import experts
from onnxpass.tensors import quantizing, tiles
from tests.passes.lossy import build, floats, ops_of, types_of
from tests.support import needs, results

pytestmark = needs("onnxruntime", "1.32")

COUNT, CHOSEN, WIDTH, INNER = 5, 2, 64, 128
HALVES = "g, u = Split<axis=1, num_outputs=2>(a)"
ALTERNATING = """g = Slice(a, zero, end, one, two) u = Slice(a, one, end, one, two)"""
SILU = "s = Sigmoid(g) t = Mul(g, s) h = Mul(t, u)"
LIMITED = """gc = Clip(g, , limit) uc = Clip(u, floor, limit) ga = Mul(alpha, gc) s = Sigmoid(ga)
    t = Mul(s, gc) ub = Add(uc, beta) h = Mul(ub, t)"""
NUMBERS = {"limit": 0.75, "floor": -0.75, "alpha": 1.702, "beta": 1.0}
INDICES = {"zero": 0, "one": 1, "two": 2, "end": 1 << 40}


def mixture(activation=f"{HALVES} {SILU}", *, has_bias=False, is_by_rows=True, inner=INNER, gates=2):
    weights = {name: np.float32(number) for name, number in NUMBERS.items() if name in activation}
    weights |= {name: np.int64([number]) for name, number in INDICES.items() if name in activation}
    lists = []
    for side, shape in (("up", (gates * inner, WIDTH)), ("down", (WIDTH, inner))):
        own = {f"{side}{e}": shape if is_by_rows else shape[::-1] for e in range(COUNT)}
        own |= {f"{side}_bias{e}": floats(shape[0], seed=e) for e in range(COUNT * has_bias)}
        weights |= own
        lists.append(", ".join(own))
    body = f"""tokens, sizes, places = m.SortByExpert(choices) rows = Gather(x, tokens)
        a = m.GroupedGemm(rows, sizes, {lists[0]}) {activation}
        b = m.GroupedGemm(h, sizes, {lists[1]}) y = Gather(b, places)"""
    signature = f"(float[T,{WIDTH}] x, int64[T,{CHOSEN}] choices) => (float[T,{CHOSEN},{WIDTH}] y)"
    model = build(signature, body, **weights)
    for function in (
        experts.sort_function(experts.SORT, COUNT, CHOSEN, 21),
        experts.grouped_gemm_function(experts.GROUPED_GEMM, COUNT, has_bias, is_by_rows, 21),
    ):
        model.functions[function.identifier()] = function
    for node in model.graph:
        node.domain = node.domain and experts.DOMAIN
    model.opset_imports[experts.DOMAIN] = 1
    return model


def feeds(tokens):
    """One expert is never chosen, and a token may choose another twice."""
    choices = np.random.default_rng(tokens).integers(1, COUNT, (tokens, CHOSEN))
    return {"x": floats(tokens, WIDTH), "choices": choices}


def assert_kernel_agrees(model, target, kernel, limit):
    samples = [feeds(1), feeds(37)]
    before = [results(model, sample)[0] for sample in samples]
    target(model)
    assert kernel in ops_of(model) and not model.functions
    for old, sample in zip(before, samples, strict=True):
        assert np.linalg.norm(results(model, sample)[0] - old) <= limit * np.linalg.norm(old)


def quantized(model, text):
    """Quantize into onnxruntime's ops, for a version of it that gets no QMoE."""
    Pipeline(f"{text},target{{onnxruntime,version=1.31}}")(model)
    assert "MatMulNBits" in ops_of(model) and "QMoE" not in ops_of(model)
    return model


def test_the_standard_form_gives_each_choice_its_experts_result():
    model = mixture("h = Relu(a)", has_bias=True, gates=1)
    weights = {name: value.const_value.numpy() for name, value in model.graph.initializers.items()}
    sample = feeds(9)
    (actual,) = results(model, sample)
    for (token, rank), e in np.ndenumerate(sample["choices"]):
        inner = np.maximum(weights[f"up{e}"] @ sample["x"][token] + weights[f"up_bias{e}"], 0)
        expected = weights[f"down{e}"] @ inner + weights[f"down_bias{e}"]
        np.testing.assert_allclose(actual[token, rank], expected, atol=1e-4)


FORMS = [
    {},
    {"inner": WIDTH},
    {"activation": f"{HALVES} {LIMITED}", "has_bias": True, "inner": WIDTH // 2},
    {"activation": f"{ALTERNATING} {LIMITED}", "has_bias": True, "is_by_rows": False},
]


@pytest.mark.parametrize("form", FORMS)
def test_moe_agrees(form):
    assert_kernel_agrees(mixture(**form), passes.Target("onnxruntime", moe=True), "MoE", 1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("text", ["quantize{int4}", "quantize{int8}", "quantize{int4,block=16}"])
def test_qmoe_agrees(form, text):
    # Both round the activations to int8, so a last bit can flip a code.
    assert_kernel_agrees(quantized(mixture(**form), text), passes.Target("onnxruntime"), "QMoE", 2e-3)


@pytest.mark.parametrize("text", ["quantize{int4,block=64}", "convert-precision{float16},quantize{int4}"])
def test_qmoe_agrees_in_other_blocks_and_in_float16(text):
    assert_kernel_agrees(quantized(mixture(), text), passes.Target("onnxruntime"), "QMoE", 3e-3)


def test_stacks_are_written_in_tiles_and_each_matrix_is_quantized_once(tmp_path, monkeypatch):
    whole = mixture(has_bias=True)
    Pipeline("quantize{int4},target{onnxruntime}")(whole)
    expected = results(whole, feeds(5))
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 3000)
    Pipeline("quantize{int4},target{onnxruntime}")(model := mixture(has_bias=True))
    sizes = []
    quantize = quantizing._quantize_tile
    monkeypatch.setattr(
        quantizing, "_quantize_tile", lambda w, form: sizes.append(w.size) or quantize(w, form)
    )
    onnxpass.save(model, tmp_path / "m.onnx", external_data=True)
    assert sum(sizes) == COUNT * 3 * WIDTH * INNER and max(sizes) <= 3000
    np.testing.assert_array_equal(results(tmp_path / "m.onnx", feeds(5)), expected)


@pytest.mark.parametrize(
    "activation",
    [
        f"{HALVES} t = Gelu(g) h = Mul(t, u)",
        f"{HALVES} s = Sigmoid(u) t = Mul(g, s) h = Mul(t, u)",
        f"u, g = Split<axis=1, num_outputs=2>(a) {SILU}",
        f"{HALVES} gc = Clip(g, , limit) s = Sigmoid(gc) t = Mul(gc, s) h = Mul(t, u)",
        f"""{HALVES} s = Sigmoid(g) t = Mul(g, s) tc = Clip(t, , limit) uc = Clip(u, floor, limit)
            h = Mul(tc, uc)""",
    ],
)
def test_another_activation_keeps_the_standard_form(activation):
    Pipeline("quantize{int4},target{onnxruntime,moe=true}")(model := mixture(activation))
    assert "MatMulNBits" in ops_of(model) and not {"MoE", "QMoE"} & set(ops_of(model))


def test_rows_of_partial_blocks_keep_the_standard_form():
    Pipeline("quantize{int4},target{onnxruntime}")(model := mixture(inner=48))
    assert "MatMulNBits" in ops_of(model) and "QMoE" not in ops_of(model)


def test_experts_in_floats_keep_the_standard_form_unless_asked():
    passes.Target("onnxruntime")(model := mixture())
    assert "Gemm" in ops_of(model)
    with pytest.raises(InputError, match="MoE; leave out moe=true"):
        passes.Target("openvino", moe=True)


def test_an_expert_that_no_sample_reaches_is_bounded_for_float16():
    model = mixture()
    model.graph.inputs.pop().replace_all_uses_with(choices := ir.val("same", const_value=ir.tensor([[1, 2]])))
    model.graph.register_initializer(choices)
    Pipeline("convert-precision{float16}")(model)
    assert "float" not in types_of(model).values()
