import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.inspection.summary import summarize
from tests.measure.building import model, unary
from tests.support import LLAMA, RAW_LLAMA, with_functions


def by_path(module):
    return {module["path"]: module} | {p: m for c in module["children"] for p, m in by_path(c).items()}


@pytest.mark.parametrize("source", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("flags", [(), ("--to-functions", "LlamaDecoderLayer,Linear")])
def test_modules_have_parameters_and_multiply_adds(command, source, flags):
    command("run", source, *flags, "-o", "m.onnx")
    found = json.loads(command("inspect", "m.onnx", "--json", "--dim", "input_ids[0]=2,input_ids[1]=7").out)
    mlps = [m for m in by_path(found["modules"]).values() if m["class_name"] == "LlamaMLP"]
    assert [(m["parameters"], m["multiply_adds"]) for m in mlps] == [(3 * 32 * 48, 14 * 3 * 32 * 48)] * 4
    assert found["multiply_adds"] == found["modules"]["multiply_adds"] > 4 * 14 * 3 * 32 * 48


def test_multiply_adds_are_those_that_pytorch_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down = torch.nn.Conv2d(4, 6, 3, stride=2, groups=2)
            self.up = torch.nn.ConvTranspose2d(6, 2, 2, stride=2)
            self.head = torch.nn.Linear(8, 5)

        def forward(self, x):
            rows = self.head(self.up(self.down(x)).reshape(-1, 8))
            return rows @ rows.T

    net, x = Net().eval(), torch.randn(3, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        net(x)
    summary = summarize(onnxpass.export(net, (x,)).model, [], {})
    assert summary.multiply_adds == counter.get_total_flops() // 2
    assert summary.parameters == sum(p.numel() for p in net.parameters())


@pytest.mark.parametrize(
    ("node", "weights", "expected"),
    [
        ('y = Einsum<equation="...d,de->...e">(x, wa)', {"wa": (8, 5)}, 2 * 3 * 8 * 5),
        ('y = Einsum<equation="bsd->bs">(x)', {}, 0),
        ("y = GRU<hidden_size=4>(x, wa, wb)", {"wa": (1, 12, 8), "wb": (1, 12, 4)}, 2 * 3 * 12 * (8 + 4)),
        ("y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", {}, 2 * (2 * 3 * 3 * 8)),
        ("t = local.Swirl(x) y = MatMul(t, wa)", {"wa": (8, 5)}, None),
    ],
)
def test_the_multiply_adds_of_an_op(node, weights, expected):
    made = model("(float[2, 3, 8] x) => (float[] y)", node, opset=23, **weights)
    made.graph.outputs[0].shape = None
    assert summarize(made, [], {}).multiply_adds == expected


def test_each_call_counts_with_its_own_sizes():
    made = with_functions(
        "y = m.Square(a) z = m.Square(b) w = m.Square(a)",
        "Square (x) => (y) { y = MatMul(x, x) }",
        inputs="float[2, 2] a, float[3, 3] b",
        outputs="float[2, 2] y, float[3, 3] z, float[2, 2] w",
    )
    assert summarize(made, [], {}).multiply_adds == 8 + 27 + 8


def test_an_axis_that_is_named_by_a_formula_follows_the_others():
    made = unary(
        "y = MatMul(x, w)", "(float[n, 4] x, float[past] p, float[seq] s) => (float[n, 4] y)", w=(4, 4)
    )
    made.graph.inputs[0].shape = ir.Shape(["past + 2*seq - 1", 4])
    assert summarize(made, [], {"past": 5, "seq": 3}).multiply_adds == 10 * 16


def test_the_sizes_are_named_and_a_wrong_name_is_refused(command):
    onnxpass.save(unary("y = MatMul(x, w)", w=(4, 4)), "m.onnx")
    out = command("inspect", "m.onnx", "--dim", "n=1000").out
    assert "16 parameters, 16.0K multiply-adds" in out and "multiply-adds at n=1000" in out
    outcome = command("inspect", "m.onnx", "--dim", "rows=2")
    assert outcome.status == 2 and "the dynamic axes are 'n'" in outcome.err


def test_the_weights_need_not_be_there(command):
    body = "a = MatMul(x, w) b = Reshape(a, target) c = Mul(half, half) d = Mul(b, c) y = MatMul(d, w)"
    made = unary(body, w=(4, 4), target=np.int64([-1, 4]), half=np.float32(0.5))
    onnxpass.save(made, "m.onnx", external_data=True, size_threshold=0)
    Path("m.onnx.data").unlink()
    outcome = command("inspect", "m.onnx")
    assert outcome.status == 0 and "16 parameters" in outcome.out and "m.onnx.data" in outcome.out


def test_a_function_shows_its_attributes_and_its_body(command):
    made = with_functions(
        "a = m.Leak<slope=0.25>(x) y = m.Leak<slope=0.5>(a)",
        """Leak <slope> (x) => (y) {
            c = Constant<value = bool {1}>()
            y = If(c) <then_branch = t () => (p) { p = LeakyRelu<alpha: float = @slope>(x) },
                       else_branch = e () => (q) { q = Neg(x) }>
        }""",
    )
    made.functions["m", "Leak", ""].inputs[0].name = "x\x1b"
    onnxpass.save(made, "m.onnx")
    assert json.loads(command("inspect", "m.onnx", "--json").out)["functions"][0]["attributes"] == ["slope"]
    assert any("Leak" in line and "slope" in line for line in command("inspect", "m.onnx").out.splitlines())
    lines = [line.strip() for line in command("inspect", "m.onnx", "--function", "Leak").out.splitlines()]
    assert lines[:2] == [r"m.Leak<slope>(x\x1b) => (y) {", "c = Constant<value=bool {True}>()"]
    assert r"p = LeakyRelu<alpha=@slope>(x\x1b)" in lines
    assert [line.rpartition(" ")[2] for line in lines[-2:]] == ["slope=0.25", "slope=0.5"]
    assert json.loads(command("inspect", "m.onnx", "--function", "Leak", "--json").out)["functions"][0][
        "text"
    ]
    outcome = command("inspect", "m.onnx", "--function", "Leek")
    assert outcome.status == 2 and "did you mean 'Leak'" in outcome.err


def test_the_table_after_a_run_shows_the_functions_as_they_were_saved(command):
    out = command("run", RAW_LLAMA, "--to-functions", "LlamaMLP", "--optimize", "-o", "m.onnx").out
    (function,) = onnxpass.load("m.onnx").functions.values()
    (row,) = (line.split() for line in out.splitlines() if line.startswith("LlamaMLP"))
    assert row[1:4] == ["4", str(len(function)), str(len(function.inputs))]
    out = command("run", RAW_LLAMA, "--to-functions", "LlamaMLP", "--inline-functions", "--dry-run").out
    assert "Calls" not in out


def test_separate_bodies_and_splits_get_a_note(command):
    body = "a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Tanh(c) e = MatMul(d, w) y = Sin(e)"
    scopes = dict.fromkeys("abcd", "twice") | dict.fromkeys("ey", "other")
    onnxpass.save(unary(body, scopes=scopes, w=(4, 4)), "m.onnx")
    out = command("run", "m.onnx", "--to-functions", "Block", "--dry-run").out
    assert "Block_1 is a separate body" in out and "twice was taken to be 2 calls" in out


def test_the_sizes_are_those_that_verify_tries_first():
    signature = "(float[batch, 3, height, width] x) => (float[batch, 5, height, width] y)"
    made = unary("y = Conv(x, w)", signature, w=(5, 3, 1, 1))
    batch, _, height, width = onnxpass.verify(made, made).samples[0]["x"]
    summary = onnxpass.inspect(made)
    assert summary.dims == {"batch": batch, "height": height, "width": width}
    assert summary.multiply_adds == batch * height * width * 15 > 15


def test_depth_sort_types_and_ops(command):
    scopes = {"a": "small", "h": "large", "b": "large", "y": "large"}
    body = "a = MatMul(x, wa) h = Cast<to=1>(wb) b = MatMul(a, h) y = Neg(b)"
    made = unary(
        body, "(float[n, 4] x) => (float[n, 64] y)", scopes=scopes, wa=(4, 4), wb=np.ones((4, 64), "f2")
    )
    onnxpass.save(made, "m.onnx")
    out = command("inspect", "m.onnx", "--sort", "Weights").out
    assert out.index("large") < out.index("small")
    assert "weights: 512 B float16, 64 B float" in out and "ops: 2 MatMul, 1 Cast, 1 Neg" in out
    assert "large" not in command("inspect", "m.onnx", "--depth", 0).out


def test_axes_that_a_body_computes_with_range_are_followed():
    body = """
        one = Constant<value_int=1>() three = Constant<value_int=3>() axes = Range(one, three, one)
        column = Unsqueeze(s, axes) scaled = Mul(p, column) q = MatMul(scaled, k)
    """
    function = f'<domain: "local", opset_import: ["": 21]> F(p, s, k) => (q) {{ {body} }}'
    signature = "(float[2, 3, 4] x) => (float[2, 3, 5] y)"
    made = unary("y = local.F(x, gain, w)", signature, functions=function, gain=(2,), w=(4, 5))
    assert onnxpass.inspect(made).multiply_adds == 2 * 3 * 4 * 5
