import contextlib
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import InputError, PassError, Pipeline
from onnxpass.graph.walking import root_graphs
from onnxpass.opsets.conversion import OpsetError
from onnxpass.passes import ConvertOpset, ToFunctions
from tests.ops.drawing import NO_KERNEL, ROUNDS
from tests.opsets import sweep
from tests.passes.optimizing import assert_same, floats, ops, parse, session
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, apply_exactly, needs, results, serialized

# Each of these was once converted to an invalid or a wrong model.
MENDED = ("attention_4d", "attention_local_window", "castlike_FLOAT_to_FLOAT8E4M3FN", "mvn")


def outcomes_of(case, form, targets):
    found = list(sweep.outcomes(case, form, targets)) if sweep.is_valid(case, form) else []
    faults = [entry for entry in found if entry[2] not in (sweep.RIGHT, sweep.REFUSED, sweep.UNJUDGED)]
    assert not faults, (case.name, form)
    return [outcome for *_, outcome in found]


def test_onnxs_cases_are_converted_and_right_or_refused():
    chance, found = random.Random(0), []
    for case in sweep.onnx_cases():
        _, targets = sweep.targets_of(case)
        if case.name.removeprefix("test_") in MENDED:
            found += outcomes_of(case, "plain", targets)
        elif targets and chance.random() < 0.15:
            found += outcomes_of(case, chance.choice(sweep.FORMS), [chance.choice(targets)])
    assert found.count(sweep.RIGHT) > len(found) / 2


@pytest.mark.parametrize("op_type", sweep.DRAWN_OPS)
@needs("onnxruntime", "1.32")  # 1.23 crashes on some of the drawn nodes.
def test_each_version_of_an_op_with_steps_reaches_both_ends(op_type):
    chance, found = random.Random(op_type), []
    for case in sweep.drawn_cases(op_type, range(2)):
        _, targets = sweep.targets_of(case)
        found += outcomes_of(case, chance.choice(sweep.FORMS), {targets[0], chance.choice(targets)})
    assert sweep.RIGHT in found


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("opset", [11, 17, pytest.param(24, marks=needs("onnxruntime", "1.24"))])
def test_a_model_keeps_its_functions_its_modules_and_its_results(path, opset):
    model = ToFunctions("LlamaDecoderLayer")(onnxpass.load(path)).model
    paths = {module.path for module in onnxpass.module_tree(model).walk()}
    ConvertOpset(opset)(model)
    assert [root.opset_imports[""] for root in root_graphs(model)] == [opset] * 2
    assert {module.path for module in onnxpass.module_tree(model).walk()} == paths
    np.testing.assert_allclose(results(model, LLAMA_FEEDS)[0], results(path, LLAMA_FEEDS)[0], atol=1e-5)


def test_an_attribute_that_each_call_sets_becomes_an_operand_and_back():
    model = parse(
        "(float[2,3] x) => (float[1,3] y, float[2,1] z) { y = local.F<on=[0]>(x) z = local.F<on=[1]>(x) }",
        "F <on> (a) => (b) { b = ReduceMean<axes: ints = @on>(a) }",
        opset=13,
    )
    before = results(model)
    for opset in (18, 11):
        assert len(ConvertOpset(opset)(model).model.functions) == 1
        for old, new in zip(before, results(model), strict=True):
            np.testing.assert_array_equal(old, new)


def test_a_refusal_names_the_op_and_its_module_and_changes_nothing(command):
    model = onnxpass.load(LLAMA)
    (*_, node) = (node for node in model.graph if node.op_type == "Sigmoid")
    node.op_type = "Celu"
    before = serialized(model)
    with pytest.raises(PassError, match=r"Celu has no path from opset \d+ to 11.*layers\.3\.mlp"):
        ConvertOpset(11)(model)
    assert serialized(model) == before
    onnxpass.save(model, "m.onnx")
    outcome = command("run", "m.onnx", "--opset", 11)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)


def test_a_type_that_only_a_call_sets_must_exist_in_the_opset():
    model = parse(
        "(float[2] x) => (int4[2] y) { y = local.F<to=22>(x) }",
        "F <to> (a) => (b) { b = Cast<to: int = @to>(a) }",
    )
    with pytest.raises(PassError, match=r"no path to opset 20.*Cast"):
        ConvertOpset(20)(model)


@pytest.mark.parametrize("callee", ["Norm", "Outer"])
def test_an_operand_that_a_call_omits_is_not_given_to_an_op_that_needs_it(callee):
    model = parse(
        f"(float[2,3] x) => (float[2,3] y) {{ h = local.{callee}(x, w, w) y = local.{callee}(h, w) }}",
        "Norm (a, scale, bias) => (b) { b = LayerNormalization(a, scale, bias) }",
        *["Outer (a, scale, bias) => (b) { b = local.Norm(a, scale, bias) }"] * (callee == "Outer"),
        w=floats(3),
    )
    (before,) = results(model, {"x": floats(2, 3)})
    with pytest.raises(PassError, match="a call omits its operand 'bias', so it must be inlined first"):
        ConvertOpset(13)(model)
    Pipeline("inline-functions", ConvertOpset(13))(model)
    np.testing.assert_allclose(results(model, {"x": floats(2, 3)})[0], before, atol=1e-5)


def test_the_mask_of_an_old_dropout_is_not_given_a_meaning():
    with pytest.raises(PassError, match="Dropout has no path"):
        ConvertOpset(13)(parse("(float[2] x) => (float[2] y, bool[2] m) { y, m = Dropout(x) }", opset=11))


def test_an_output_that_nothing_reads_does_not_stand_in_the_way():
    model = parse("(float[2] x) => (float[2] y) { y, mask = Dropout(x) }", opset=9)
    apply_exactly(ConvertOpset(13), model)
    assert len(model.graph[-1].outputs) == 1


@pytest.mark.parametrize(
    ("shape", "target"),
    [((3, 0), [0, 0]), ((0, 2), [4, 0, 5]), ((2, 0), [0]), ((2, 3), [3, -1]), ((1, 1), [])],
)
@pytest.mark.parametrize("opset", [11, 13])
def test_a_reshape_keeps_its_zeros_without_allowzero(shape, target, opset):
    result = f"float[{','.join('?' * len(target))}]" if target else "float"
    model = parse(f"(float[a,b] x, int64[n] s) => ({result} y) {{ y = Reshape<allowzero=1>(x, s) }}")
    apply_exactly(ConvertOpset(opset), model, {"x": floats(*shape), "s": np.array(target, np.int64)})


@pytest.mark.parametrize(
    ("sizes", "added"),
    [("a, b, two, four", set()), ("ab, four, two", set()), ("b, a, two, four", {"Expand"})],
)
def test_only_a_reshape_that_needs_it_pays_for_empty_axes(sizes, added):
    model = parse(
        f"""(float[A,B,8] x) => (float[{",".join("?" for _ in sizes.split())}] y) {{
            a = Shape<end=1>(x) b = Shape<start=1,end=2>(x) ab = Mul(a, b)
            s = Concat<axis=0>({sizes}) y = Reshape<allowzero=1>(x, s) }}""",
        two=np.int64([2]),
        four=np.int64([4]),
    )
    feeds = [{"x": floats(*shape, 8)} for shape in ((2, 3), (0, 3), (2, 0), (0, 0))]
    before = [results(model, feed)[0] for feed in feeds]
    report = ConvertOpset(13)(model).report
    assert ops(model).keys() & {"Expand"} == added
    assert bool(report.warnings) == bool(added)
    for feed, old in zip(feeds, before, strict=True):
        np.testing.assert_array_equal(results(model, feed)[0], old, strict=True)


@pytest.mark.parametrize("op_type", sweep.DRAWN_OPS)
@needs("onnxruntime", "1.32")
def test_steps_are_right_on_dynamic_axes_that_turn_out_empty(op_type):
    for case in sweep.drawn_cases(op_type, range(2 * ROUNDS), sizes=[0, 2, 3]):
        if all(array.size for array in case.feeds.values()) or op_type == "Dropout":
            continue
        _, targets = sweep.targets_of(case)
        for target in {targets[0], min(targets[-1], 23)}:
            model = sweep.in_form(case, "plain")
            model.graph.inputs[0].shape = ir.Shape([None] * case.feeds["in0"].ndim)
            with contextlib.suppress(OpsetError, NO_KERNEL):
                found = session(serialized(ConvertOpset(target)(model).model)).run(None, case.feeds)
                assert all(map(sweep.is_close, found, case.expected)), (case.name, target)


@pytest.mark.parametrize("op_type", ["QuantizeLinear", "DequantizeLinear"])
def test_opset_12_gets_one_scale_and_never_one_for_each_channel(op_type):
    ports = "(uint8[2,3] x) => (float[2,3] y)" if op_type[0] == "D" else "(float[2,3] x) => (uint8[2,3] y)"
    text = f"{ports} {{ y = {op_type}<axis=-1>(x, s) }}"
    with pytest.raises(PassError, match="a scale for each channel"):
        ConvertOpset(12)(parse(text, opset=13, s=np.float32([1, 2, 4])))
    x = np.arange(6, dtype=np.uint8 if op_type[0] == "D" else np.float32).reshape(2, 3)
    apply_exactly(ConvertOpset(12), parse(text, opset=13, s=np.array(2, np.float32)), {"x": x})


def test_a_sequence_is_not_given_to_an_op_that_took_only_tensors():
    text = "(float[2] x) => (float[2] y) { s = SequenceConstruct(x) t = Identity(s) y = SequenceAt(t, i) }"
    with pytest.raises(PassError, match=r"no path to opset 13.*Identity"):
        ConvertOpset(13)(parse(text, opset=16, i=np.array(0)))


def test_a_scalar_axis_becomes_a_list():
    model = parse("(float[3,2] x) => (float[3,1,2] y) { y = Unsqueeze(x, a) }", opset=13, a=np.array(1))
    apply_exactly(ConvertOpset(12), model)


def test_the_statistics_of_a_float64_norm_stay_float32():
    ports = "(double[2,4] x) => (double[2,4] y, float[2,1] mean, float[2,1] inverse)"
    model = parse(f"{ports} {{ y, mean, inverse = LayerNormalization(x, w) }}", opset=17, w=np.ones(4))
    before = results(model, feeds := {"x": floats(2, 4, dtype=np.float64)})
    assert_same(results(ConvertOpset(16)(model).model, feeds), before, 1e-5)


@needs("onnx", "1.24")
def test_a_shift_past_the_width_still_gives_zero():
    text = '(uint32[3] x, uint32[3] n) => (uint32[3] y) { y = BitShift<direction="LEFT">(x, n) }'
    model = ConvertOpset(21)(parse(text, opset=28)).model
    assert results(model, {"x": np.uint32([1, 1, 1]), "n": np.uint32([3, 32, 33])})[0].tolist() == [8, 0, 0]


@pytest.mark.parametrize(
    ("nodes", "functions", "opset", "version"),
    [
        ("y = Relu(x)", [], 17, 8),
        ("y = Relu(x)", [], 13, 7),
        ("y = local.F(x)", ["F (a) => (b) { b = Relu(a) }"], 13, 8),
        ("y = local.F(x)", ["F <k: float = 0.5> (a) => (b) { b = Elu<alpha: float = @k>(a) }"], 17, 9),
    ],
)
def test_the_ir_version_falls_as_far_as_the_model_allows(nodes, functions, opset, version):
    model = parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}", *functions)
    report = apply_exactly(ConvertOpset(opset), model)
    assert model.ir_version == version
    assert bool(report.notes) == bool(functions)


def test_metadata_holds_the_ir_version_and_a_note_names_the_way_out():
    model = onnxpass.load(LLAMA)
    (note,) = ConvertOpset(17)(model).report.notes
    assert model.ir_version == 10 and "--strip-metadata" in note
    assert Pipeline("strip-metadata", ConvertOpset(17))(model).model.ir_version == 8


@pytest.mark.parametrize("opset", [10, onnx.defs.onnx_opset_version() + 1])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(InputError, match="from 11 to"):
        ConvertOpset(opset)


def test_no_later_pass_exceeds_an_opset_that_was_named():
    @onnxpass.rewrite.rule("Mul")
    def normalize(rewriter, node):
        is_scaled = node.inputs[1].name == "w" and node.inputs[0].name == "x"
        return is_scaled and rewriter.replace(node, rewriter.op("RMSNormalization", *node.inputs))

    free, held = (parse("(float[2,4] x) => (float[2,4] y) { y = Mul(x, w) }", w=floats(4)) for _ in range(2))
    Pipeline(normalize)(free)
    Pipeline(ConvertOpset(17), normalize)(held)
    assert (free.opset_imports[""], held.opset_imports[""]) == (23, 17)
    assert "RMSNormalization" in ops(free).keys() - ops(held).keys()
    np.testing.assert_allclose(results(held)[0], results(free)[0], rtol=1e-5)


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [0, 4])
@needs("onnxruntime", "1.28")
def test_a_rotary_embedding_is_decomposed_also_for_empty_axes(is_merged, interleaved, rotated):
    shape, half = "B,S,12" if is_merged else "B,2,S,6", (rotated or 6) // 2
    settings = f"interleaved={interleaved}, rotary_embedding_dim={rotated}" + ", num_heads=2" * is_merged
    node = f"y = RotaryEmbedding<{settings}>(x, cos, sin, at)"
    tables = dict(zip(("cos", "sin"), floats(2, 7, half), strict=True))
    model = parse(f"(float[{shape}] x, int64[B,S] at) => (float[{shape}] y) {{ {node} }}", opset=23, **tables)
    trials = [
        {"x": floats(*((b, s, 12) if is_merged else (b, 2, s, 6))), "at": np.arange(b * s).reshape(b, s)}
        for b, s in ((2, 3), (0, 3), (2, 0))
    ]
    expected = [results(model, feeds) for feeds in trials]
    ConvertOpset(11 if interleaved else 22)(model)
    for feeds, old in zip(trials, expected, strict=True):
        assert_same(results(model, feeds), old, 1e-5)
