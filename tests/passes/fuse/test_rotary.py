import numpy as np
import pytest

from tests.passes.fuse.fusing import fused, reasons
from tests.passes.optimizing import ops, parse
from tests.support import needs

CONSTANTS = {f"i{n}".replace("-", "_"): np.int64([n]) for n in (-2, -1, 0, 1, 2, 4, 8, 12)}
CONSTANTS |= {"flat": np.int64([0, 0, 0, -1]), "twice": np.int64([1, 1, 1, 1, 2])}
HALVES = "a = Slice(x, i0, i4, i_1) b = Slice(x, i4, i8, i_1)"
PAIRS = "a = Slice(x, i0, i8, i_1, i2) b = Slice(x, i1, i8, i_1, i2)"
TABLES = "cos = Cos(t) sin = Sin(t)"
DOUBLED = f"t = Concat<axis=-1>(angles, angles) {TABLES}"
ROTATE = "n = Neg(b) r = Concat<axis=-1>(n, a) p = Mul(x, cos) q = Mul(sin, r) y = Add(p, q)"
TURN = "ac = Mul(a, cos) bs = Mul(b, sin) bc = Mul(b, cos) sa = Mul(a, sin) u = Sub(ac, bs) v = Add(bc, sa)"
BACK = TURN.replace("u = Sub", "u = Add").replace("v = Add", "v = Sub")


def stacked(result, first, second):
    return f"""s0 = Unsqueeze({first}, i_1) s1 = Unsqueeze({second}, i_1)
        s2 = Concat<axis=-1>(s0, s1) {result} = Reshape(s2, flat)"""


SPELLINGS = {
    "rotated halves": f"{DOUBLED} {HALVES} {ROTATE}",
    "split halves": f"{DOUBLED} a, b = Split<axis=-1, num_outputs=2>(x) {ROTATE}",
    "turned halves": f"t = Identity(angles) {TABLES} {HALVES} {TURN} y = Concat<axis=-1>(u, v)",
    "turned backwards": f"t = Identity(angles) {TABLES} {HALVES} {BACK} y = Concat<axis=-1>(u, v)",
    "turned pairs": f"t = Identity(angles) {TABLES} {PAIRS} {TURN} {stacked('y', 'u', 'v')}",
    "pairs turned into halves": f"t = Identity(angles) {TABLES} {PAIRS} {TURN} y = Concat<axis=-1>(u, v)",
    "rotated pairs": f"""t0 = Unsqueeze(angles, i_1) t1 = Expand(t0, twice) t = Reshape(t1, flat)
        {TABLES} {PAIRS}
        n = Neg(b) {stacked("r", "n", "a")} p = Mul(x, cos) q = Mul(r, sin) y = Add(q, p)""",
}


def model(nodes, x="B,2,S,8", angles="B,1,S,4", *functions):
    return parse(
        f"(float[{x}] x, float[{angles}] angles) => (float[{x}] y) {{ {nodes} }}", *functions, **CONSTANTS
    )


@pytest.mark.parametrize(
    ("x", "angles"), [("B,2,S,8", "B,1,S,4"), ("B,S,2,8", "1,S,1,4"), ("B,2,S,8", "1,1,S,4")]
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_in_each_layout(spelling, x, angles):
    rotary = model(SPELLINGS[spelling], x, angles)
    assert fused(rotary).fused == {"rotary": 1}
    assert not ops(rotary).keys() & {"Mul", "Add", "Sub"}


@pytest.mark.parametrize(("x", "angles"), [("S,2,8", "S,1,4"), ("B,S,8", "S,4"), ("B,2,S,8", "4")])
def test_fewer_axes(x, angles):
    assert fused(model(SPELLINGS["rotated halves"], x, angles)).fused == {"rotary": 1}


def test_a_table_that_reads_each_step_twice():
    steps = " ".join(f"c{n} = Cos(t{n}) t{n + 1} = Add(t{n}, c{n})" for n in range(20))
    nodes = f"t0 = Concat<axis=-1>(angles, angles) {steps} t = Identity(t20) {TABLES} {HALVES} {ROTATE}"
    assert fused(model(nodes)).fused == {"rotary": 1}


@needs("onnxruntime", "1.24")
def test_lanes_that_do_not_rotate_are_part_of_the_op():
    turning = ROTATE.replace("(x,", "(part,").replace("y =", "z =")
    nodes = f"{DOUBLED} part = Slice(x, i0, i8, i_1) rest = Slice(x, i8, i12, i_1) {HALVES} {turning}"
    rotary = model(f"{nodes} y = Concat<axis=-1>(z, rest)", x="B,2,S,12")
    fused(rotary)
    (node,) = (node for node in rotary.graph if node.op_type == "RotaryEmbedding")
    assert (node.inputs[0].name, node.attributes.get_int("rotary_embedding_dim")) == ("x", 8)


@pytest.mark.parametrize(
    ("nodes", "angles", "reason"),
    [
        (f"t = Identity(angles) {TABLES} {HALVES} {ROTATE}", "B,1,S,8", "two different angles"),
        (f"{DOUBLED} {HALVES} {ROTATE.replace('Neg', 'Identity')}", "B,1,S,4", "signs"),
        (f"{DOUBLED} {PAIRS} {ROTATE}", "B,1,S,4", "pairs"),
        (SPELLINGS["rotated halves"], "B,2,S,4", "each head"),
    ],
)
def test_a_near_miss_is_left_and_explained(nodes, angles, reason):
    report = fused(model(nodes, angles=angles))
    assert not report.fused
    assert reason in reasons(report)


@pytest.mark.parametrize(("second", "count"), [("cos, sin", 2), ("other, sin", 0)])
def test_tables_are_proved_through_every_call_and_halved_once(second, count):
    body = f"Rope (x, cos, sin) => (y) {{ a, b = Split<axis=-1, num_outputs=2>(x) {ROTATE} }}"
    nodes = f"{DOUBLED} e = Exp(angles) other = Concat<axis=-1>(angles, e) "
    nodes += f"h = local.Rope(x, cos, sin) y = local.Rope(h, {second})"
    rotary = model(nodes, "B,2,S,8", "B,1,S,4", body)
    assert fused(rotary).fused.get("rotary", 0) == count
    if count:
        assert [node.op_type for f in rotary.functions.values() for node in f] == ["RotaryEmbedding"]
        assert ops(rotary)["Slice"] == 2


def test_a_table_that_widens_the_batch_in_one_call_only():
    body = f"Rope (x, cos, sin) => (y) {{ a, b = Split<axis=-1, num_outputs=2>(x) {ROTATE} }}"
    nodes = f"{DOUBLED} one = ReduceMax(x, i0) h = local.Rope(one, cos, sin) y = local.Rope(h, cos, sin)"
    assert "larger" in reasons(fused(model(nodes, "B,2,S,8", "B,1,S,4", body)))
