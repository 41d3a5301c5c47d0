import json
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.errors import InputError, PassError
from onnxpass.graph.rolled import ITERATIONS, rolled_loops
from onnxpass.graph.scopes import scope_of
from onnxpass.graph.weights import stored_bytes
from onnxpass.passes.roll import weights
from onnxpass.rewrite import rule
from tests.passes.lossy import build, floats
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, results

PLAIN = "a{i} = MatMul(h{i}, w{i}); h{j} = Tanh(a{i})"
CACHED = """a{i} = MatMul(h{i}, w{i}); q{i} = Concat<axis=0>(p{i}, a{i}); t{i} = Transpose(q{i});
    s{i} = MatMul(a{i}, t{i}); m{i} = Add(s{i}, mask); e{i} = Softmax(m{i}); h{j} = MatMul(e{i}, q{i})"""
ROWS = {"h0": floats(3, 8)}
CACHES = ROWS | {f"p{i}": floats(5, 8, seed=i) for i in range(4)} | {"mask": floats(3, 8, seed=9)}


def layers(block=PLAIN, inputs="", outputs="", tail="", *, count=4, opset=21, **weights):
    """`count` blocks that turn `h{i}` into `h{j}`. A list gives each its own text."""
    blocks = block if isinstance(block, list) else [block] * count
    steps = (
        f'["blocks.{i}"] {step.format(i=i, j=i + 1)}'
        for i, each in enumerate(blocks)
        for step in each.split(";")
    )
    body = f"{' '.join(steps)} {tail}"
    weights = {f"w{i}": (8, 8) for i in range(len(blocks)) if f"w{i})" in body} | weights
    signature = f"(float[N,8] h0{inputs}) => (float[?,?] h{len(blocks)}{outputs})"
    return build(signature, body, opset=opset, **weights)


def with_caches(block=CACHED):
    inputs = "".join(f", float[P{i},8] p{i}" for i in range(4)) + ", float[N,T] mask"
    return layers(block, inputs, "".join(f", float[Q{i},8] q{i}" for i in range(4)))


def roll(model, feeds=ROWS, text="to-functions{Block},roll", atol=1e-5):
    """Run the pipeline, hold the results to what they were, and return the report of `roll`."""
    before = results(model, feeds)
    steps = Pipeline(text)(model).report.steps
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    for old, new in zip(before, results(model, feeds), strict=True):
        np.testing.assert_allclose(new, old, atol=atol, strict=True)
    return next((step.report for step in steps if step.name == "roll"), None)


def outline_of(model):
    """What unrolling has to give back."""
    calls = (node for node in model.graph if node.op_identifier() in model.functions)
    return [(n.name, n.op_type, scope_of(n), [v.name for v in (*n.inputs, *n.outputs)]) for n in calls]


@pytest.mark.parametrize("source", [LLAMA, RAW_LLAMA], ids=["optimized", "raw"])
@pytest.mark.parametrize(("target", "op"), [("", "Scan"), (",target{tensorrt}", "Loop")])
def test_a_llama_becomes_one_loop(source, target, op):
    (loop,) = roll(onnxpass.load(source), LLAMA_FEEDS, "roll" + target).loops
    assert (loop.op, loop.iterations, loop.functions) == (op, 4, ("LlamaDecoderLayer",))


@pytest.mark.parametrize("target", ["", ",target{tensorrt}"])
def test_unrolling_a_saved_file_gives_back_the_calls_names_and_modules(target, tmp_path):
    Pipeline("to-functions{auto}" + target)(model := onnxpass.load(LLAMA))
    expected, size = outline_of(model), stored_bytes(model)
    Pipeline("roll" + target)(model)
    onnxpass.save(model, tmp_path / "m.onnx")
    roll(model := onnxpass.load(tmp_path / "m.onnx"), LLAMA_FEEDS, "unroll")
    assert (outline_of(model), stored_bytes(model)) == (expected, size)


@pytest.mark.parametrize(
    "between", ["optimize", "strip-metadata", "inline-functions", "target{openvino}", "convert-opset{23}"]
)
def test_a_loop_unrolls_after_other_passes(between):
    roll(model := with_caches(), CACHES, f"to-functions{{Block}},roll,{between},unroll")
    assert not rolled_loops(model) and "Concat" not in [
        node.op_type for node in model.graph if len(node.inputs) > 2
    ]


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_results_from_the_middle_and_several_carried_values(opset):
    block = "a{i} = MatMul(h{i}, w{i}); g{j} = Add(g{i}, a{i}); h{j} = Tanh(g{j})"
    model = layers(block, ", float[N,8] g0", ", float[N,8] y, float[N,8] g2", "y = Add(h1, g4)", opset=opset)
    assert roll(model, ROWS | {"g0": floats(3, 8, seed=1)}).loops[0].iterations == 4


def test_caches_that_one_mask_ties_together_are_stacked():
    assert roll(with_caches(), CACHES).loops[0].iterations == 4


@pytest.mark.parametrize("name", ["P{i}", "P"], ids=["own names", "one name"])
def test_caches_of_unrelated_lengths_stay_apart(name):
    block = """a{i} = MatMul(h{i}, w{i}); q{i} = Concat<axis=0>(p{i}, a{i}); m{i} = ReduceMax(q{i});
        h{j} = Sub(a{i}, m{i})"""
    model = layers(block, "".join(f", float[{name},8] p{{i}}".format(i=i) for i in range(4)))
    report = roll(model, ROWS | {f"p{i}": floats(i, 8) for i in range(4)})
    assert not report.loops and "need not have the shapes" in report.left[0].reason


def test_a_carried_value_that_grows_is_not_rolled():
    assert not roll(layers("a{i} = MatMul(h{i}, w{i}); h{j} = Concat<axis=0>(a{i}, h{i})")).loops


def test_a_carried_value_of_unknown_size_gets_a_loop_and_no_scan():
    block = """s{i} = ReduceMax<keepdims=0>(h{i}, one); k{i} = Greater(s{i}, cut);
        c{i} = Compress<axis=0>(h{i}, k{i}); h{j} = MatMul(c{i}, w{i})"""
    model = layers(block, one=np.int64([1]), cut=np.float32(0.9))
    assert [loop.op for loop in roll(model, {"h0": floats(40, 8)}).loops] == ["Loop"]


@pytest.mark.parametrize("target", ["", ",target{tensorrt}"])
def test_an_empty_batch_and_an_empty_cache_run(target):
    text = "to-functions{Block},roll" + target
    assert roll(layers(PLAIN, "", ", float[N,8] h2"), {"h0": floats(0, 8)}, text).loops
    assert roll(
        with_caches(), CACHES | {f"p{i}": floats(0, 8) for i in range(4)} | {"mask": floats(3, 3)}, text
    ).loops


def test_constants_that_differ_between_calls_are_stacked():
    block = "a{i} = MatMul(h{i}, w{i}); k{i} = Constant<value_float={i}.5>(); h{j} = Mul(a{i}, k{i})"
    model = layers(block)
    assert roll(model).loops[0].iterations == 4
    roll(model, text="unroll")


def test_an_attribute_that_no_tensor_can_carry_makes_a_period():
    block = [
        f"a{{i}} = MatMul(h{{i}}, w{{i}}); h{{j}} = LeakyRelu<alpha=0.{1 + i % 2}>(a{{i}})" for i in range(7)
    ]
    report = roll(layers(block))
    assert [(loop.iterations, len(loop.functions)) for loop in report.loops] == [(3, 2)]
    assert [(left.module, "alpha" in left.reason) for left in report.left] == [("blocks.6", True)]


def test_a_first_layer_that_differs_and_two_stacks():
    other = "a{i} = MatMul(h{i}, w{i}); h{j} = Sin(a{i})"
    report = roll(layers(["a{i} = MatMul(h{i}, w{i}); h{j} = Cos(a{i})", *[PLAIN] * 3, *[other] * 2]))
    assert [(loop.first, loop.last) for loop in report.loops] == [
        ("blocks.1", "blocks.3"),
        ("blocks.4", "blocks.5"),
    ]


def test_work_between_the_calls_joins_the_loop():
    call = '["blocks.{i}"] a{i} = MatMul(h{i}, w{i}) ["blocks.{i}"] b{i} = Tanh(a{i})'
    steps = " ".join(f"{call.format(i=i)} h{i + 1} = Add(b{i}, h{i})" for i in range(5))
    model = build("(float[N,8] h0) => (float[N,8] h5)", steps, **{f"w{i}": (8, 8) for i in range(5)})
    assert roll(model).loops[0].iterations == 4


@pytest.mark.parametrize("names", ["u u u u", "u v u v", "u v v t"])
def test_a_tied_weight_is_stored_once(names):
    blocks = [f"a{{i}} = MatMul(h{{i}}, {name}); h{{j}} = Tanh(a{{i}})" for name in names.split()]
    model = layers(blocks, "", ", float[N,8] y", "y = MatMul(h4, u)", **dict.fromkeys(names.split(), (8, 8)))
    size = stored_bytes(model)
    assert roll(model).loops and stored_bytes(model) < size + 64
    roll(model, text="unroll")
    assert stored_bytes(model) == size


def test_a_selector_chooses_the_layers():
    (loop,) = roll(layers(count=6), text="to-functions{Block},roll{blocks.1..4}").loops
    assert (loop.first, loop.last) == ("blocks.1", "blocks.4")
    with pytest.raises(InputError, match="no module matches"):
        Pipeline("to-functions{Block},roll{Blocc}")(layers())


def test_random_and_quantized_layers_stay_as_calls():
    noisy = layers("a{i} = MatMul(h{i}, w{i}); r{i} = RandomNormalLike(a{i}); h{j} = Add(a{i}, r{i})")
    assert (
        "RandomNormalLike"
        in Pipeline("to-functions{Block},roll")(noisy).report.steps[1].report.left[0].reason
    )
    steps = Pipeline("to-functions{auto},quantize{int4},roll,target{onnxruntime}")(
        onnxpass.load(LLAMA)
    ).report.steps
    assert "MatMulNBits" in steps[2].report.left[0].reason


def test_the_proof_catches_a_stack_in_the_wrong_order(monkeypatch):
    stack = weights.Stack
    monkeypatch.setattr(weights, "Stack", lambda parts: stack(parts[::-1]))
    with pytest.raises(PassError, match="the proof failed"):
        Pipeline("to-functions{Block},roll")(layers())


def test_half_precision_casts_move_into_the_loop():
    Pipeline("to-functions{Block},convert-precision{float16}")(model := with_caches())
    roll(model, CACHES, "roll", atol=0.01)
    assert [node.op_type for node in model.graph].count("Cast") <= 3


def test_stacked_state_is_one_input_and_one_output_and_still_verifies(command):
    onnxpass.save(model := with_caches(), "in.onnx")
    np.savez("given.npz", **CACHES)
    flags = ("--to-functions", "Block", "-p", "roll{stack_state=true}", "--verify", "--inputs", "given.npz")
    assert command("run", "in.onnx", *flags, "-o", "out.onnx").status == 0
    stacked = onnxpass.load("out.onnx")
    names = [value.name for value in (*stacked.graph.inputs, *stacked.graph.outputs)]
    assert names == ["h0", "p0_stack", "mask", "h4", "q0_stack"]
    _, present = results(
        stacked,
        {"h0": CACHES["h0"], "mask": CACHES["mask"], names[1]: np.stack([CACHES[f"p{i}"] for i in range(4)])},
    )
    np.testing.assert_allclose(present, results(model, CACHES)[1:], atol=1e-5)
    Pipeline("unroll")(stacked)
    assert onnxpass.verify(model, stacked, inputs=CACHES)


@pytest.mark.slow
def test_inspect_extract_and_verify_speak_of_single_layers(command):
    command("run", LLAMA, "--roll", "-o", "rolled.onnx")
    flat, rolled = (json.loads(command("inspect", path, "--json").out) for path in (LLAMA, "rolled.onnx"))
    assert rolled["multiply_adds"] == flat["multiply_adds"] and rolled["functions"][0]["calls"] == 4
    assert command("extract", "rolled.onnx", "--module", "layers.2").status == 0
    model = onnxpass.load("rolled.onnx")
    stack = next(v for v in model.graph.initializers.values() if len(v.shape) == 3 and v.shape[1] > 1)
    stack.const_value = ir.tensor(stack.const_value.numpy() * np.float32([1, 1, 2, 1])[:, None, None])
    assert ".layers.2." in onnxpass.verify(LLAMA, model).first_difference.module


def test_a_pass_that_needs_a_layer_unrolls():
    Pipeline("roll")(model := onnxpass.load(LLAMA))
    seen = []
    Pipeline(rule(modules="LlamaMLP")(lambda rewriter, module: seen.append(module.path)))(
        copy := model.clone()
    )
    assert seen and not rolled_loops(copy)
    (step,) = Pipeline("add-outputs{layers.2}")(model).report.steps
    assert "unrolled" in step.report.notes[0] and len(model.graph.outputs) == 2


@pytest.mark.parametrize("record", ["[", '{"paths": {"a": 3}}', '{"other": {}}'])
def test_a_malformed_record_costs_only_the_names(record):
    Pipeline("to-functions{Block},roll")(model := layers())
    rolled_loops(model)[0].metadata_props[ITERATIONS] = record
    roll(model, text="unroll")


@pytest.mark.slow
def test_the_flag_runs_after_the_passes_that_need_layers(command):
    flags = ("--target", "tensorrt", "--roll", "--precision", "float16", "--verify", "--json")
    summary = json.loads(command("run", LLAMA, "--to-functions", "auto", *flags, "-o", "out.onnx").out)
    assert [step["name"] for step in summary["passes"]][1:] == ["convert-precision", "roll", "target"]
    assert summary["verification"]["verdict"] == "equal" and rolled_loops(onnxpass.load("out.onnx"))


def test_tensorrt_builds_a_file_that_was_rolled_without_a_target():
    from tests.targets.tensorrt.network import Network

    roll(model := with_caches(), CACHES)
    roll(model, CACHES, "target{tensorrt}")
    network = Network(model)
    assert not network.error and network.builds(CACHES)


def test_openvino_does_not_compute_in_the_memory_of_an_outer_value(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    openvino = pytest.importorskip("openvino")
    steps = """x = Shape<end=1>(h0) n = Squeeze(x) z = Shape<start=1>(h0) m = Squeeze(z)
        y = Loop(three, yes, h0) <body = b (int64 i, bool c, float[?,?] h) => (bool d, float[?,?] k) {
            d = Identity(c) s = Add(n, m) r = Reshape(s, one) f = Cast<to=1>(r) k = Add(h, f) }>"""
    model = build(
        "(float[N,M] h0) => (float[N,M] y)", steps, three=np.int64(3), yes=np.array(True), one=np.int64([1])
    )
    roll(model, text="target{openvino}")
    compiled = openvino.compile_model(
        openvino.Core().read_model(ir.to_proto(model).SerializeToString()), "CPU"
    )
    np.testing.assert_allclose(compiled(ROWS)[0], ROWS["h0"] + 33, atol=0.3)


@pytest.mark.parametrize("seed", range(25))
def test_random_stacks_roll_and_unroll_to_the_same_results(seed):
    rng = np.random.default_rng(seed)
    kinds = [
        PLAIN,
        "a{i} = MatMul(h{i}, w0); h{j} = Tanh(a{i})",
        "a{i} = MatMul(h{i}, w{i}); h{j} = Add(a{i}, h0)",
        "a{i} = MatMul(h{i}, w{i}); h{j} = Add(a{i}, h1)",
        "a{i} = MatMul(h{i}, w{i}); h{j} = Sub(h{i}, a{i})",
    ]
    period = list(rng.choice(kinds, rng.integers(1, 4)))
    blocks = [PLAIN, *period * rng.integers(2, 4), *rng.choice(kinds, rng.integers(0, 3))]
    read = "".join(
        f", float[N,8] {name}{i}" for name in "ah" for i in range(1, len(blocks)) if rng.random() < 0.15
    )
    model = layers(blocks, "", read)
    roll(model, text="to-functions{Block},roll" + rng.choice(["", ",target{tensorrt}", ",target{openvino}"]))
    roll(model, text="unroll")


def test_each_layers_own_size_becomes_one_for_tensorrt():
    from tests.targets.tensorrt.network import Network

    body = """F (h, w, p, mask, z) => (o, q) { a = MatMul(h, w) c = Concat<axis=0>(p, a) q = Reshape(c, z)
        t = Transpose(q) s = MatMul(a, t) m = Add(s, mask) e = Softmax(m) o = MatMul(e, q) }"""
    call = """n{i} = Shape<end=1>(p{i}) t{i} = Add(n{i}, rows) z{i} = Concat<axis=0>(t{i}, width)
        h{j}, q{i} = m.F(h{i}, w{i}, p{i}, mask, z{i})"""
    steps = "rows = Shape<end=1>(h0) " + " ".join(call.format(i=i, j=i + 1) for i in range(4))
    inputs = "".join(f", float[P{i},8] p{i}" for i in range(4))
    signature = f"(float[N,8] h0{inputs}, float[N,T] mask) => (float[N,8] h4, int64[2] z1)"
    model = build(signature, steps, body, width=np.int64([8]), **{f"w{i}": (8, 8) for i in range(4)})
    report = roll(model, CACHES, "roll,target{tensorrt}")
    assert report.loops[0].iterations == 4 and "made one" in report.notes[-1]
    assert Network(model).builds(CACHES)


def reasons(model, text):
    (report,) = (step.report for step in Pipeline(text)(model).report.steps if step.name == "roll")
    return [each.reason for each in report.left]


def attending():
    block = """q{i} = MatMul(h{i}, w{i}); k{i} = Transpose<perm=[0,1,3,2]>(q{i}); s{i} = MatMul(q{i}, k{i});
        e{i} = Softmax(s{i}); h{j} = MatMul(e{i}, q{i})"""
    steps = (f'["blocks.{i}"] {step.format(i=i, j=i + 1)}' for i in range(3) for step in block.split(";"))
    signature = "(float16[1,2,16,32] h0) => (float16[1,2,16,32] h3)"
    return build(
        signature, " ".join(steps), **{f"w{i}": np.float16(floats(32, 32, seed=i)) for i in range(3)}
    )


def test_attention_stays_out_of_tensorrts_loops_where_it_does_not_build():
    from tests.targets.tensorrt.network import Network

    assert not reasons(model := attending(), "to-functions{Block},fuse,roll,target{tensorrt}")
    assert rolled_loops(model) and Network(model).builds()
    Pipeline("to-functions{Block},fuse,target{tensorrt}")(model := attending())
    assert reasons(model, "roll,target{tensorrt}") == ["tensorrt cannot build Attention in a loop"]
    assert Network(model).builds()
    assert not reasons(model, "roll")
    (warning,) = onnxpass.passes.Target("tensorrt")(model).report.warnings
    assert "Attention in a Loop" in warning and not Network(model).builds()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("quantize{int8},roll", ""),
        ("quantize{int8},roll,target{openvino}", ""),
        ("quantize{int8},roll,target{tensorrt}", "DequantizeLinear"),
        ("quantize{int4},roll", "int4"),
    ],
)
def test_standard_int8_weights_roll_where_the_target_takes_them(text, reason):
    Pipeline(f"to-functions{{auto}},{text.replace(',roll', '')}")(calls := onnxpass.load(LLAMA))
    found = reasons(model := onnxpass.load(LLAMA), f"to-functions{{auto}},{text}")
    assert reason in "".join(found) and bool(found) == bool(reason) != bool(rolled_loops(model))
    np.testing.assert_allclose(results(model, LLAMA_FEEDS)[0], results(calls, LLAMA_FEEDS)[0], atol=0.02)
