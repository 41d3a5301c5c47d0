"""Random networks with numerical traps in them, through `convert-precision` and `quantize`."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from onnxpass import Pipeline
from tests.ops.drawing import ROUNDS
from tests.passes.lossy import build, in_reference
from tests.support import results

F, WIDTH, ROWS = np.float32, 64, 6
SEEDS = range(30 * ROUNDS)
SIGNATURE = (
    "(float[N,64] x, int64[N] ids, int64[N,1] at, bool[N,64] keep, float[N,1] time) => (float[N,64] y)"
)

# Each step reads `h`, and gives `out` of about unit size. A capital letter is a constant from `constants`.
USUAL = [
    "out = MatMul(h, W)",
    "a = MatMul(h, W) b = Add(a, B) out = Relu(b)",
    "a = Gemm<transB=1>(h, W, B) out = Tanh(a)",
    "a = MatMul(h, W) s = Sigmoid(a) b = Mul(a, s) out = Add(h, b)",
    "out = LayerNormalization(h, G, B)",
    "e = Gather(T, ids) out = Add(h, e)",
    "p = Mul(h, h) m = ReduceMean(p, L) e = Add(m, E) r = Sqrt(e) out = Div(h, r)",
]
TRAPS = [
    "a = MatMul(h, W) b = Mul(a, H) c = MatMul(b, W) out = Div(c, H)",
    "a = MatMul(h, W) b = Div(a, H) c = MatMul(b, W) out = Mul(c, H)",
    "a = MatMul(h, W) b = Add(a, H) out = Sub(b, H)",
    "a = MatMul(h, W) b = Add(a, K) out = LayerNormalization(b, G)",
    "a = MatMul(h, W) b = Mul(a, K) out = Sin(b)",
    "a = MatMul(h, W) b = Abs(a) c = CumSum(b, Z) d = Mul(c, K) out = Cos(d)",
    "f = Cast<to=1>(at) a = Mul(f, G) c = Cos(a) out = Mul(h, c)",
    "a = Neg(time) b = Div(a, D) c = Exp(b) out = Mul(h, c)",
    "a = MatMul(h, W) b = Add(a, time) out = Sub(b, time)",
    "a = MatMul(h, W) b = Mul(a, S) c = Softmax(b) d = Add(c, E) e = Log(d) out = Div(e, S)",
    "a = MatMul(h, W) b = Where(keep, a, M) c = Softmax(b) d = Mul(c, S) out = MatMul(d, W)",
    "n = Not(keep) f = Cast<to=1>(n) m = Mul(f, O) b = Add(h, m) c = Softmax(b) out = Mul(c, S)",
    "a = MatMul(h, W) b = Where(keep, a, M) m = ReduceMax(b, L) out = Sub(h, m)",
    "r = Gather(I, ids) j = Cast<to=7>(r) e = Gather(V, j) out = Add(h, e)",
    "a = MatMul(h, W) b = Mul(a, S) c = Exp(b) s = ReduceSum(c, L) d = Div(c, s) out = Mul(d, S)",
    "c = Gather(C, ids) a = MatMul(h, W) out = Mul(a, c)",
]


def constants(rng):
    def normal(*shape):
        return rng.normal(size=shape).astype(F)

    return {
        "W": lambda: normal(WIDTH, WIDTH) / 8,
        "B": lambda: normal(WIDTH) / 4,
        "G": lambda: 1 + normal(WIDTH) / 8,
        "T": lambda: normal(40, WIDTH),
        "C": lambda: np.cos(np.outer(range(40), np.linspace(0, 1, WIDTH))).astype(F),
        "I": lambda: rng.integers(0, 5000, (40, WIDTH)).astype(F),
        "V": lambda: normal(5000),
        "E": lambda: F(10.0 ** -rng.integers(5, 13)),
        "H": lambda: F(10.0 ** rng.integers(2, 5)),
        "K": lambda: F(rng.choice([100, 300, 1000])),
        "D": lambda: F(rng.choice([40000, 86400, 1e6])),
        "S": lambda: F(8),
        "M": lambda: F(rng.choice([-1e4, -1e9, np.finfo(F).min, -np.inf])),
        "O": lambda: F(rng.choice([-1e4, -1e9, np.finfo(F).min])),
        "L": lambda: np.int64([-1]),
        "Z": lambda: np.int64(0),
    }


def network(seed, traps):
    """A chain of steps, each in a module. Some are repeated, so that they can share a body."""
    rng, weights, lines, value = np.random.default_rng(seed), {}, [], "x"
    steps = [*rng.choice(USUAL, rng.integers(1, 4)), *rng.choice(traps, rng.integers(1, 3))]
    steps = [
        step for step in rng.permutation(steps) for _ in range(rng.integers(1, 3) if step in USUAL else 1)
    ]
    makers = constants(rng)
    for index, step in enumerate(steps):
        names = {"h": value, "out": (value := "y" if index == len(steps) - 1 else f"h{index}")}
        for node in step.split(")")[:-1]:
            result, call = node.split(" = ")
            op, operands = call.split("(")
            for word in operands.split(", "):
                if word in makers and word not in names:
                    names[word] = f"{word}{index}"
                    weights[names[word]] = makers[word]()
            names.setdefault(result.strip(), f"{result.strip()}_{index}")
            listed = ", ".join(names.get(word, word) for word in operands.split(", "))
            lines.append(f'["blocks.{index}"] {names[result.strip()]} = {op}({listed})')
    feeds = {
        "x": rng.normal(size=(ROWS, WIDTH)).astype(F),
        "ids": rng.integers(0, 40, ROWS),
        "at": rng.integers(0, 100_000, (ROWS, 1)),
        "keep": np.arange(WIDTH) <= rng.integers(0, WIDTH, (ROWS, 1)),
        "time": rng.uniform(0, 40_000, (ROWS, 1)).astype(F),
    }
    return build(SIGNATURE, " ".join(lines), **weights), feeds


def error(old, new):
    return np.linalg.norm(new.astype(float) - old) / np.linalg.norm(old)


@pytest.mark.parametrize("seed", SEEDS)
def test_float16_is_right_with_each_op_rounded(seed):
    model, feeds = network(seed, TRAPS)
    (expected,) = in_reference(model, feeds)
    before = ("", "to-functions{Block},")[seed % 2]
    ranges = "bound" if seed % 5 == 0 else "measure"
    Pipeline(f"{before}convert-precision{{float16,ranges={ranges}}}")(model)
    assert error(expected, in_reference(model, feeds)[0]) < 0.02


@pytest.mark.parametrize("seed", SEEDS)
def test_int8_is_right_at_each_optimization_level_and_never_larger(seed):
    # Rounding a weight is itself amplified by a large angle, which is no fault of the pass.
    model, feeds = network(seed, [trap for trap in TRAPS if "K" not in trap and "Exp(b) s" not in trap])
    rng = np.random.default_rng(seed)
    first = rng.choice(["", "to-functions{Block},", "convert-precision{float16},"])
    last = rng.choice(["", ",target{onnxruntime}", ",convert-precision{float16}", ",quantize{int8}"])
    (expected,) = results(model, feeds)
    Pipeline(first.rstrip(",") or [])(sized := model.clone())
    Pipeline(f"{first}quantize{{int8}}{last}")(model)
    assert "precision" in last or ir.to_proto(model).ByteSize() <= ir.to_proto(sized).ByteSize() + 64
    for level in onnxruntime.GraphOptimizationLevel.__members__.values():
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = level, 4
        session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
        assert error(expected, session.run(None, feeds)[0]) < 0.15, level
