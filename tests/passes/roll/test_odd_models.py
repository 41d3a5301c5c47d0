"""Models that `roll` must get right or leave alone."""

import sys

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.graph.rolled import rolled_loops
from tests.passes.lossy import build, floats
from tests.passes.roll.test_roll import CACHED, ROWS, layers, reasons, roll, with_caches

WEIGHTS = {f"w{i}": (8, 8) for i in range(4)}
LAYER = "F (h, w) => (o) { a = MatMul(h, w) o = Tanh(a) }"
IN_AND_OUT = "(float[N,8] h0) => (float[N,8] h4)"


def repeated(text, count=4):
    return " ".join(text.format(i=i, j=i + 1) for i in range(count))


def test_one_name_does_not_make_the_layers_own_inputs_equally_long():
    body = "F (h, w, n) => (o) { a = MatMul(h, w) f = Cast<to=1>(n) o = Add(a, f) }"
    inputs = "".join(f", int64[P] p{i}" for i in range(4))
    steps = repeated("n{i} = Shape(p{i}) h{j} = m.F(h{i}, w{i}, n{i})")
    model = build(f"(float[N,8] h0{inputs}) => (float[N,8] h4)", steps, body, **WEIGHTS)
    assert roll(model, ROWS | {f"p{i}": np.zeros(i + 1, np.int64) for i in range(4)}, "roll").loops


def test_only_a_softmax_over_the_keys_ties_caches_to_its_mask():
    model = with_caches(CACHED.replace("Softmax", "Softmax<axis=0>"))
    caches = {f"p{i}": floats(i + 1, 8) for i in range(4)}
    assert not roll(model, ROWS | caches | {"mask": floats(3, 1)}).loops


@pytest.mark.parametrize("width", [24, 1100])
def test_long_lists_of_numbers_that_differ_between_calls(width):
    body = "F <k> (h) => (o) { w = Constant<value_floats: floats = @k>() a = Mul(h, w) o = Tanh(a) }"
    lists = [", ".join(f"{number:.3f}" for number in floats(width, seed=i)) for i in range(4)]
    steps = " ".join(f"h{i + 1} = m.F<k=[{text}]>(h{i})" for i, text in enumerate(lists))
    model = build(f"(float[N,{width}] h0) => (float[N,{width}] h4)", steps, body)
    assert roll(model, {"h0": floats(3, width)}, "roll").loops[0].iterations == 4


def test_a_call_that_takes_an_attributes_default_is_like_the_others():
    body = """F <k: float = 2.0> (h, w) => (o) {
        c = Constant<value_float: float = @k>() a = MatMul(h, w) o = Mul(a, c) }"""
    steps = "h1 = m.F(h0, w0) h2 = m.F<k=0.5>(h1, w1) h3 = m.F(h2, w2) h4 = m.F(h3, w3)"
    (loop,) = roll(build(IN_AND_OUT, steps, body, **WEIGHTS), text="roll").loops
    assert loop.iterations == 4


def test_a_node_that_one_run_makes_and_another_reads_is_in_one_loop():
    first = repeated("h{j} = m.F(h{i}, w{i}) c{i} = Cast<to=11>(h{j})")
    second = repeated("g{j} = m.G(g{i}, c{i})")
    functions = LAYER, "G (g, c) => (o) { o = Sub(c, g) }"
    steps = f"{first} g0 = Cast<to=11>(h4) {second}"
    model = build("(float[N,8] h0) => (double[N,8] g4)", steps, *functions, **WEIGHTS)
    assert len(roll(model, text="roll").loops) == 2


def test_calls_whose_results_nothing_reads_stay():
    model = build(IN_AND_OUT, repeated("d{i} = m.F(h0, w{i})") + " h4 = Relu(h0)", LAYER, **WEIGHTS)
    assert set(reasons(model, "roll")) == {"nothing reads its results"}


def test_a_carried_sequence_is_named_as_the_reason():
    body = "F (h, w, s) => (o, t) { o = MatMul(h, w) t = SequenceInsert(s, o) }"
    calls = repeated("h{j}, s{j} = m.F(h{i}, w{i}, s{i})")
    steps = f"s0 = SequenceEmpty() {calls} y = ConcatFromSequence<axis=0>(s4)"
    model = build("(float[N,8] h0) => (float[M,8] y)", steps, body, **WEIGHTS)
    assert "'s0', which is no tensor" in reasons(model, "roll")[0]


def test_layers_get_their_function_although_they_call_one_for_an_op():
    call = '["blocks.{i}"] a{i} = m.F(h{i}, w{i}) ["blocks.{i}"] h{j} = Add(a{i}, h{i})'
    (loop,) = roll(build(IN_AND_OUT, repeated(call), LAYER, **WEIGHTS), text="roll").loops
    assert (loop.iterations, loop.functions) == (4, ("Block",))


def test_calls_that_are_whole_modules_get_no_function_around_them():
    model = build(IN_AND_OUT, repeated('["blocks.{i}"] h{j} = m.F(h{i}, w{i})'), LAYER, **WEIGHTS)
    assert roll(model, text="roll").loops[0].functions == ("F",)


def test_a_second_selector_keeps_the_first_loop():
    roll(model := layers(count=8), text="to-functions{Block},roll{blocks.0..2},roll{blocks.5..7}")
    assert len(rolled_loops(model)) == 2


@pytest.mark.parametrize("sharing", [1, 10], ids=["distinct", "equal"])
def test_some_small_rows_of_a_stored_stack_roll_again(sharing, tmp_path):
    biases = {f"b{i}": floats(64, seed=i // sharing) for i in range(20)}
    steps = repeated('["blocks.{i}"] a{i} = Add(h{i}, b{i}) ["blocks.{i}"] h{j} = Tanh(a{i})', 20)
    Pipeline("to-functions{Block},roll")(
        model := build("(float[N,64] h0) => (float[N,64] h20)", steps, **biases)
    )
    onnxpass.save(model, tmp_path / "m.onnx")
    assert roll(onnxpass.load(tmp_path / "m.onnx"), {"h0": floats(2, 64)}, "unroll,roll{blocks.1..3}").loops


def fewer_iterations(loop):
    loop.inputs[0].producer().attributes["value"] = ir.AttrTensor("value", ir.tensor(np.int64(2)))


def an_early_end(loop):
    loop.attributes["body"].value.outputs[0].producer().op_type = "Not"


def backwards(scan):
    scan.attributes["scan_input_directions"] = ir.AttrInt64s("scan_input_directions", [1])


def more_layers(scan):
    scan.inputs[1].const_value = ir.tensor(floats(6, 8, 8))
    scan.inputs[1].shape = ir.Shape([6, 8, 8])


@pytest.mark.parametrize(
    ("target", "edit"),
    [
        (",target{openvino}", fewer_iterations),
        (",target{openvino}", an_early_end),
        ("", backwards),
        ("", more_layers),
    ],
)
def test_a_loop_that_was_edited_is_an_ordinary_loop(target, edit):
    Pipeline("to-functions{Block},roll" + target)(model := layers())
    edit(*rolled_loops(model))
    roll(model, text="keep-outputs{h4}")
    assert "no loop" in onnxpass.passes.Unroll()(model).report.notes[0]


def normalizing_or_convolving(op, shape, weight):
    sizes = ",".join(map(str, shape))
    weights = {f"{name}{i}": kind for i in range(3) for name, kind in (("w", weight), ("b", (8,)))}
    steps = repeated("h{j} = m.F(h{i}, w{i}, b{i})", 3)
    body = f"F (h, w, b) => (o) {{ o = {op}(h, w, b) }}"
    return build(f"(float[{sizes}] h0) => (float[{sizes}] h3)", steps, body, **weights)


@pytest.mark.parametrize("axes", [1, 2])
def test_tensorrt_builds_convolutions_with_a_bias(axes):
    from tests.targets.tensorrt.network import Network

    model = normalizing_or_convolving("Conv", (1, 8, *[6] * axes), (8, 8, *[1] * axes))
    assert bool(reasons(model, "roll,target{tensorrt}")) == (axes == 1)
    assert Network(model).builds()


def test_openvino_compiles_group_normalization(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    openvino = pytest.importorskip("openvino")
    model = normalizing_or_convolving("GroupNormalization<num_groups=2>", (1, 8, 6, 6), (8,))
    assert "GroupNormalization" in reasons(model, "roll,target{openvino}")[0]
    openvino.compile_model(openvino.Core().read_model(ir.to_proto(model).SerializeToString()), "CPU")
