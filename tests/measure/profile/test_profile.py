"""Which module each kernel gets. No test here depends on how long one took."""

import json

import numpy as np
import pytest

import onnxpass
from onnxpass import passes
from onnxpass.measure.profile.trace import kernel_times, read_runs
from onnxpass.views.trees import Branch, folded
from tests.measure.building import model, unary
from tests.support import LLAMA, serialized


def profile(source, second=None, **options):
    return onnxpass.profile(source, second, threads=1, runs=1, **options)


def kernels(module):
    own = {module.path: {op.op: op.calls for op in module.ops}} if module.ops else {}
    return own | {path: ops for child in module.children for path, ops in kernels(child).items()}


def test_a_fused_kernel_counts_for_its_convolution():
    body = "a = Conv(x, wa) b = Relu(a) c = Conv(b, wb) y = Relu(c)"
    scopes = {"a": "first", "b": "act", "c": "second", "y": "last"}
    signature = "(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y)"
    made = unary(body, signature, scopes=scopes, wa=(16, 16, 1, 1), wb=(16, 16, 1, 1))
    before = serialized(made)
    result = profile(made)
    found = kernels(result.modules)
    assert all(any("Conv" in op for op in found[path]) for path in ("first", "second"))
    assert "Relu" not in {op.op for op in result.ops} and result.unattributed_seconds == 0
    assert serialized(made) == before


@pytest.mark.parametrize("steps", [(), (passes.ToFunctions("auto"),), (passes.Roll(),)], ids=len)
def test_each_layer_has_its_own_kernels_in_every_form(steps):
    made = onnxpass.load(LLAMA)
    for step in steps:
        step(made)
    result = profile(made)
    found = kernels(result.modules)
    assert all(found[f"model.layers.{i}.mlp.down_proj"]["MatMul"] == 1 for i in range(4))
    assert result.unattributed_seconds == 0
    assert result.modules.seconds == pytest.approx(sum(op.seconds for op in result.ops))


def test_a_loop_counts_the_kernels_of_all_its_iterations():
    body = """y = Loop(count, "", x) <body = b (int64 i, bool go, float[n, 4] h) => (bool on, float[n, 4] s) {
        on = Identity(go) s = Sin(h) }>"""
    found = kernels(profile(unary(body, scopes={"y": "outer", "s": "inner"}, count=np.int64(3))).modules)
    assert found["inner"]["Sin"] == 3 and found["outer"]["Loop"] == 1


def test_an_op_that_onnxruntime_expands_keeps_its_module():
    result = profile(unary("a = Sin(x) b = Mish(a) y = Cos(b)", scopes={"a": "in", "b": "mish", "y": "out"}))
    found = kernels(result.modules)
    assert (found["in"], found["out"], result.unattributed_seconds) == ({"Sin": 1}, {"Cos": 1}, 0)


def test_a_decoder_has_a_prompt_and_a_step(command):
    made = model(
        """(int64[batch, seq] input_ids, float[batch, 1, past, 4] past_key)
        => (float[batch, 1, total, 4] present_key)""",
        "e = Gather(table, input_ids) k = Unsqueeze(e, one) present_key = Concat<axis=2>(past_key, k)",
        table=(9, 4),
        one=np.int64([1]),
    )
    onnxpass.save(made, "m.onnx")
    flags = ("--dim", "s*=12,batch=1", "--runs", 1, "--threads", 1)
    result = json.loads(command("profile", "m.onnx", "m.onnx", *flags, "--json").out)
    assert (result["phase"], result["dims"]) == ("prompt", {"batch": 1, "seq": 12, "past": 0})
    assert result["step"]["dims"] == result["step"]["second"]["dims"] == {"batch": 1, "seq": 1, "past": 12}
    assert profile(made, inputs={"input_ids": np.ones((1, 3), np.int64)}).step is None


def test_names_do_not_reach_the_trace_and_errors_have_them_back(command):
    made = unary(
        "a = Reshape(x, size) y = Neg(a)", scopes={"a": "[red]\x1b", "y": "b"}, size=np.int64([3, 4])
    )
    made.graph[0].name = made.graph.inputs[0].name = 'say "no"\\'
    onnxpass.save(made, "m.onnx")
    outcome = command("profile", "m.onnx", "--dim", "n=3", "--runs", 1, "--threads", 1)
    assert outcome.status == 0 and r"[red]\x1b" in outcome.out
    outcome = command("profile", "m.onnx", "--inputs", _saved({'say "no"\\': np.ones((2, 4), np.float32)}))
    assert outcome.status == 2 and 'say "no"' in outcome.err and "--dim" in outcome.err


def _saved(arrays):
    np.savez("in.npz", **arrays)
    return "in.npz"


@pytest.mark.parametrize("flags", [("--threads", 0), ("--runs", -1), ("--depth", "x"), ("--dim", "z*=1")])
def test_a_bad_flag_is_refused(command, flags):
    onnxpass.save(unary("y = Neg(x)"), "m.onnx")
    outcome = command("profile", "m.onnx", *flags)
    assert outcome.status == 2 and outcome.err.count("\n") == 1


def test_a_loop_is_charged_neither_its_body_nor_the_profiler(tmp_path):
    events = [("Sin", 110, 200), ("Sin", 320, 300), ("Loop", 100, 570), ("Cos", 680, 40)]
    entries = [
        {"cat": "Node", "name": f"{op}_kernel_time", "ts": start, "dur": duration, "args": {"op_name": op}}
        for op, start, duration in events
    ]
    lines = map(json.dumps, [*entries, {"cat": "Session", "name": "model_run"}])
    (tmp_path / "trace").write_text("[\n" + ",\n".join(lines) + "\n]\n")
    times = kernel_times(read_runs(tmp_path / "trace"))
    found = [(kernel.op, kernel.iteration, int(time.seconds * 1e6)) for kernel, time in times.items()]
    assert found == [("Loop", 0, 50), ("Sin", 0, 200), ("Sin", 1, 300), ("Cos", 0, 40)]


def test_repeats_are_folded_but_for_one_that_stands_out():
    costs = [1, 1.2, 9, 0.8, 1]
    layers = [Branch(f"h.{i}", "Block", [c], [Branch(f"h.{i}.mlp", "MLP", [c])]) for i, c in enumerate(costs)]
    root = folded(Branch("", "Net", [13], layers), [sum])
    rows = [(each.children[0].path, each.count, each.values[0]) for each in root.children]
    assert rows == [("h.0-1,3-4.mlp", 4, 4), ("h.2.mlp", 1, 9)]
