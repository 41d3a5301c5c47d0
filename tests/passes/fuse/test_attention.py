import random

import numpy as np
import pytest

import onnxpass
from tests.passes.fuse.fusing import LOWEST, fused, reasons
from tests.passes.optimizing import floats, ops, parse
from tests.support import LLAMA_FEEDS, RAW_LLAMA, needs, results

pytestmark = needs("onnxruntime", "1.28")

NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "three": 3,
    "minus": -0.5,
    "lowest": LOWEST,
    "never": -np.inf,
    "low": -1e9,
    "high": -3,
    "huge": 1e30,
}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
CONSTANTS |= {
    "by_head": abs(floats(4, 1, 1)),
    "i2": np.int64([2]),
    "last": np.int64([-1]),
    "i0": np.int64([0]),
}
CONSTANTS |= {"groups": np.int64([1, 1, 2, 1, 1]), "heads": np.int64([0, 4, -1, 8])}
INPUTS = "float[B,4,S,8] q, float[B,4,T,8] k, float[B,4,T,8] v, "
INPUTS += "bool[B,1,S,T] mask, bool[B,1,1,T] pad, float[4,S,T] bias"
PRODUCT = "t = Transpose<perm=[0,1,3,2]>(k) s0 = MatMul(q, t)"
FINISH = "p = Softmax(s) y = MatMul(p, v)"
GUARDED = "w = Softmax(s) nan = IsNaN(w) p = Where(nan, zero, w) y = MatMul(p, v)"
# Each takes the scores `{a}` and gives `{b}`.
SCALES = ["{b} = Mul(half, {a})", "{b} = Div({a}, three)", "{b} = Mul({a}, by_head)", "{b} = Mul({a}, minus)"]
CAP = "{b}1 = Div({a}, three) {b}2 = Tanh({b}1) {b} = Mul({b}2, three)"
MASKS = [
    "{b} = Add({a}, bias)",
    "{b} = Sub({a}, bias)",
    "{b}1 = Where(mask, zero, lowest) {b} = Add({b}1, {a})",
    "{b}1 = Where(pad, zero, lowest) {b} = Add({a}, {b}1)",
    "{b} = Where(mask, {a}, lowest)",
    "{b}1 = Not(pad) {b} = Where({b}1, never, {a})",
    "{b} = Max({a}, lowest)",
    "{b} = Mul({a}, half)",
]


def model(nodes, inputs=INPUTS, outputs="float[B,4,S,8] y", *functions, opset=21):
    return parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", *functions, opset=opset, **CONSTANTS)


def chained(steps):
    names = [*(f"s{index}_" if index else "s0" for index in range(len(steps))), "s"]
    return " ".join(step.format(a=a, b=b) for step, a, b in zip(steps, names, names[1:], strict=False))


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_scales_and_masks_keeps_even_the_wholly_hidden_rows(seed):
    draw = random.Random(seed)
    steps = [
        *draw.sample(SCALES, draw.randint(1, 2)),
        *[CAP] * draw.randint(0, 1),
        *draw.sample(MASKS, draw.randint(0, 3)),
    ]
    attention = model(f"{PRODUCT} {chained(steps)} {GUARDED}")
    assert fused(attention).fused == {"attention": 1}, steps
    assert not ops(attention).keys() & {"Softmax", "MatMul", "IsNaN", "Tanh"}


@pytest.mark.parametrize(
    "nodes",
    [
        f"{PRODUCT} s = Where(mask, s0, lowest) {FINISH}",
        f"{PRODUCT} m = ReduceMax(s0, last) s = Sub(s0, m) {FINISH}",
        f"a = Mul(q, half) t = Transpose<perm=[0,1,3,2]>(k) b = Div(t, three) s = MatMul(a, b) {FINISH}",
        's = Einsum<equation="bhqd,bhkd->bhqk">(q, k) p = Softmax(s) '
        'y = Einsum<equation="...kd,...qk->...qd">(v, p)',
        f"{PRODUCT} w = Softmax(s0) r = ReduceMax(mask, last) p = Where(r, w, zero) y = MatMul(p, v)",
    ],
)
def test_other_spellings(nodes):
    assert fused(model(nodes)).fused == {"attention": 1}


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"{PRODUCT} p = Softmax<axis=2>(s0) y = MatMul(p, v)", "not over the keys"),
        (f"{PRODUCT} s = Where(mask, s0, high) {FINISH}", "too high"),
        (f"{PRODUCT} a = Where(mask, s0, low) s = Add(a, bias) {FINISH}", "only scores above it"),
        (f"{PRODUCT} a = Add(s0, bias) s = Tanh(a) {FINISH}", "soft cap"),
        (f"{PRODUCT} s = Mul(s0, bias) {FINISH}", "each row"),
        (f"{PRODUCT} s = Max(s0, high) {FINISH}", "clamped"),
        (f"{PRODUCT} s = Add(s0, s0) {FINISH}", "elsewhere"),
        (f"{PRODUCT} a = Mul(s0, half) s = Add(s0, a) {FINISH}", "elsewhere"),
        (f"{PRODUCT} w = Softmax(s0) p = Where(mask, w, zero) y = MatMul(p, v)", "masked again"),
        (f"{PRODUCT} m = ReduceMax(s0, last) a = Sub(s0, m) s = Tanh(a) {FINISH}", "peak"),
        (f"{PRODUCT} a = Div(s0, huge) s = Div(a, huge) {FINISH}", "too small"),
    ],
)
def test_a_near_miss_is_left_and_explained(nodes, reason):
    report = fused(model(nodes))
    assert not report.fused
    assert reason in reasons(report)


def test_a_fill_that_a_score_can_fall_below_is_fused_only_on_trust():
    nodes = f"{PRODUCT} a = Mul(s0, large) s = Where(mask, a, low) {FINISH}"
    steep = parse(f"({INPUTS}) => (float[B,4,S,8] y) {{ {nodes} }}", large=np.float32(1e10), **CONSTANTS)
    assert "trust_fill=true" in reasons(fused(steep))
    trusting = "fuse{trust_fill=true}"
    assert fused(model(f"{PRODUCT} s = Where(mask, s0, low) {FINISH}"), text=trusting).fused
    biased = model(f"{PRODUCT} a = Where(mask, s0, low) s = Add(a, bias) {FINISH}")
    assert "may not hide" in reasons(fused(biased, text=trusting))


def test_attention_stays_if_a_cast_makes_its_mask_infinite():
    narrowed = "m = Where(mask, zero, low) a = Add(s0, m) b = Cast<to=10>(a) s = Cast<to=1>(b)"
    assert "minus infinity" in reasons(fused(model(f"{PRODUCT} {narrowed} {GUARDED}"), tolerance=1e-2))


HIDDEN = f"{PRODUCT} s = Where(mask, s0, never) p = Softmax(s) o = MatMul(p, v)"
IN_A_LOOP = """two = Constant<value_int=2>() y, last_seen = Loop(two, , q, o) <body = b (int64 i, bool c,
    float[B,4,S,8] kept, float[B,4,S,8] seen) => (bool d, float[B,4,S,8] mended, float[B,4,S,8] next) {
    d = Identity(c) n = IsNaN(seen) mended = Where(n, kept, seen) next = Neg(seen) }>"""


@pytest.mark.parametrize(
    "check",
    [
        "a = Tanh(o) n = IsNaN(a) y = Where(n, q, a)",
        "n = Equal(o, o) y = Where(n, o, q)",
        "a = Abs(o) n = Less(a, huge) y = Where(n, o, q)",
        "a = Add(o, q) y = ThresholdedRelu(a)",
        "a = local.Pass(o) y = local.Mend(a, q)",
        IN_A_LOOP,
    ],
)
def test_attention_stays_if_a_later_op_finds_the_nans_of_a_hidden_row(check):
    bodies = "Pass (a) => (b) { b = Neg(a) }", "Mend (a, c) => (b) { n = IsNaN(a) b = Where(n, c, a) }"
    assert "NaNs" in reasons(fused(model(f"{HIDDEN} {check}", INPUTS, "float[B,4,S,8] y", *bodies)))


@pytest.mark.parametrize(
    ("nodes", "count"),
    [
        (f"{PRODUCT} p = Softmax(s0) o = MatMul(p, v) n = IsNaN(o) y = Where(n, q, o)", 1),
        (
            f"{PRODUCT} s = Add(s0, bias) p = Softmax(s) o = MatMul(p, v) n = IsNaN(q) y = Where(n, zero, o)",
            1,
        ),
        (f"{PRODUCT} a = Add(s0, bias) b = Softmax(a) o = MatMul(b, v) s = MatMul(o, t) {GUARDED}", 2),
    ],
)
def test_other_tests_for_nan_do_not_stand_in_the_way(nodes, count):
    assert fused(model(nodes)).fused == {"attention": count}


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_mask_whose_key_axis_turns_out_to_be_one(has_cache):
    inputs = "float[B,4,S,8] q, float[B,1,S,M] m, " + ", ".join(f"float[B,4,T,8] {n}" for n in ("k0", "v0"))
    join = "k = Concat<axis=2>(k0, q) v = Concat<axis=2>(v0, q)" if has_cache else "k = Neg(k0) v = Neg(v0)"
    attention = model(f"{join} {PRODUCT} s = Add(s0, m) {FINISH}", inputs, opset=24 if has_cache else 21)
    trials = [{"B": 2, "S": 3, "T": 4, "M": keys} for keys in (1, 4 + 3 * has_cache)]
    assert fused(attention, *trials).fused == {"attention": 1}
    assert len(attention.graph[-1].inputs) == (6 if has_cache else 4)


REGROUP = "a = Reshape({}, regrouped) b = Mul(a, by_pair) {} = Reshape(b, square)"


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"{PRODUCT} {REGROUP.format('s0', 's')} {FINISH}", "another layout"),
        (f"{PRODUCT} w = Softmax(s0) {REGROUP.format('w', 'p')} y = MatMul(p, v)", "another layout"),
        (f'{PRODUCT} s = Einsum<equation="bhqd,bhkq->bhqk">(q, k) {FINISH}', "no plain matrix product"),
        (f'a = ReduceSum(k, last) s = Einsum<equation="bhqd,bhkd->bhqk">(q, a) {FINISH}', "broadcasts"),
        (f"{PRODUCT} s = Max(s0, deep) p = Softmax(s) o = MatMul(p, v) y = Squeeze(o, i0)", "rank"),
    ],
)
def test_axes_that_only_look_alike(nodes, reason):
    inputs = ", ".join(f"float[2,4,8,8] {name}" for name in "qkv")
    shapes = {"regrouped": np.int64([4, 2, 8, 8]), "square": np.int64([2, 4, 8, 8])}
    numbers = {"by_pair": floats(2, 1, 1), "deep": np.full([1] * 5, LOWEST), **shapes, **CONSTANTS}
    assert reason in reasons(fused(parse(f"({inputs}) => (float[2,4,8,8] y) {{ {nodes} }}", **numbers)))


@pytest.mark.parametrize(
    ("q", "k"), [("B,4", "1,4"), ("1,4", "B,4"), ("B,4", "C,1"), ("B,1", "B,4"), ("B", "B"), ("B", "1")]
)
def test_what_matmul_broadcast_still_runs(q, k):
    swap = "0,1,3,2" if "," in q else "0,2,1"
    nodes = f"t = Transpose<perm=[{swap}]>(k) s = MatMul(q, t) {FINISH}"
    result = "float[A,H,S,6] y" if "," in q else "float[A,S,6] y"
    attention = model(nodes, f"float[{q},S,8] q, float[{k},T,8] k, float[{k},T,6] v", result)
    trials = [{"B": b, "C": c, "S": 2, "T": 3} for b, c in ((2, 1), (1, 2), (2, 2))]
    assert fused(attention, *trials).fused == {"attention": 1}


def test_heads_that_were_folded_into_the_batch():
    nodes = """shape = Shape(q) b = Shape<end=1>(q) n = Shape<start=2, end=3>(q) m = Shape<start=2, end=3>(k)
        four = Constant<value_ints=[4]>() eight = Constant<value_ints=[8]>() rows = Mul(b, four)
        qs = Concat<axis=0>(rows, n, eight) ks = Concat<axis=0>(rows, last, eight)
        ss = Concat<axis=0>(b, four, n, m)
        fs = Concat<axis=0>(rows, n, m) q3 = Reshape(q, qs) k3 = Reshape(k, ks) v3 = Reshape(v, ks)
        t = Transpose<perm=[0,2,1]>(k3) s0 = MatMul(q3, t) s1 = Reshape(s0, ss) s2 = Where(pad, s1, lowest)
        s = Reshape(s2, fs) p = Softmax(s) o = MatMul(p, v3) y = Reshape(o, shape)"""
    assert fused(model(nodes)).fused == {"attention": 1}


def test_heads_are_not_split_only_to_be_merged_again():
    """The optimizer cannot drop these Reshapes, as it does not take axes of one name to be equal."""
    nodes = """four = Constant<value_ints=[0,0,4,8]>() a = Reshape(x, four) q = Transpose<perm=[0,2,1,3]>(a)
        t = Transpose<perm=[0,2,3,1]>(a) s = MatMul(q, t) p = Softmax(s) o = MatMul(p, q)
        b = Transpose<perm=[0,2,1,3]>(o) lead = Shape<end=2>(other) flat = Concat<axis=0>(lead, last)
        y = Reshape(b, flat)"""
    fused(attention := model(nodes, "float[B,S,32] x, float[B,S] other", "float[B,S,32] y"))
    assert ops(attention) == {"Attention": 1}


def test_a_mask_for_each_window():
    nodes = f"""{PRODUCT} five = Constant<value_ints=[-1,2,4,3,3]>() four = Constant<value_ints=[-1,4,3,3]>()
        a = Reshape(s0, five) b = Add(a, shift) s = Reshape(b, four) {FINISH}"""
    inputs = ", ".join(f"float[B,4,3,8] {name}" for name in "qkv") + ", float[1,2,1,3,3] shift"
    assert fused(model(nodes, inputs, "float[B,4,3,8] y"), {"B": 2}, {"B": 6}).fused == {"attention": 1}


def test_grouped_heads_and_the_cache_go_into_the_op():
    inputs = "float[B,4,S,8] q, float[B,2,S,8] k0, float[B,2,S,8] v0, float[B,2,P,8] kp, float[B,2,P,8] vp"
    nodes = " ".join(
        f"""{n}1 = Concat<axis=2>({n}p, {n}0) {n}2 = Unsqueeze({n}1, i2) {n}3 = Expand({n}2, groups)
        {n} = Reshape({n}3, heads)"""
        for n in "kv"
    )
    outputs = "float[B,4,S,8] y, float[B,2,L,8] k1, float[B,2,L,8] v1"
    fused(attention := model(f"{nodes} {PRODUCT} s = Mul(s0, half) {FINISH}", inputs, outputs))
    assert ops(attention) == {"Attention": 1}


def test_keys_and_values_with_pasts_of_two_lengths():
    inputs = "float[B,4,S,8] q, float[B,4,2,8] kp, float[B,4,3,8] k0, float[B,4,3,8] vp, float[B,4,2,8] v0"
    nodes = f"k = Concat<axis=2>(kp, k0) v = Concat<axis=2>(vp, v0) {PRODUCT} s = Mul(s0, half) {FINISH}"
    assert fused(model(nodes, inputs)).fused == {"attention": 1}


def test_a_bias_that_a_branch_computes_from_the_cache():
    inputs = "float[B,4,3,8] q, float[B,4,5,8] kp, float[B,4,3,8] k0, float[B,4,5,8] vp, float[B,4,3,8] v0"
    nodes = f"""k = Concat<axis=2>(kp, k0) v = Concat<axis=2>(vp, v0) total = ReduceSum<keepdims=0>(q)
        is = Less(total, three) m = If(is)
        <then_branch = a () => (float[B,4,1,8] z) {{ z = ReduceSum(k, i2) }},
         else_branch = b () => (float[B,4,1,8] n) {{ n = ReduceMax(k, i2) }}>
        {PRODUCT} s = Add(s0, m) {FINISH}"""
    assert fused(model(nodes, inputs, "float[B,4,3,8] y")).fused == {"attention": 1}


def test_a_mask_is_not_prepared_for_a_branch_that_is_not_taken():
    branch = f"{PRODUCT} s = Add(s0, m) p = Softmax(s) z = MatMul(p, v)"
    body = f"""Layer (q, k, v, m, is) => (y) {{ y = If(is)
        <then_branch = a () => (float[B,4,3,8] z) {{ {branch} }},
         else_branch = b () => (float[B,4,3,8] n) {{ n = Neg(q) }}> }}"""
    calls = """total = ReduceSum<keepdims=0>(q) is = Less(total, low)
        h = local.Layer(q, k, v, m, is) y = local.Layer(h, k, v, m, is)"""
    inputs = "float[B,4,3,8] q, float[B,4,T,8] k, float[B,4,T,8] v, float[B,1,P,T] m"
    assert fused(model(calls, inputs, "float[B,4,3,8] y", body)).fused == {"attention": 2}


def test_heads_that_take_turns_are_not_groups():
    inputs = "float[B,4,S,8] q, float[B,2,T,8] k0, float[B,2,T,8] v0"
    nodes = "i1 = Constant<value_ints=[1]>() turns = Constant<value_ints=[1,2,1,1,1]>() " + " ".join(
        f"{n}2 = Unsqueeze({n}0, i1) {n}3 = Expand({n}2, turns) {n} = Reshape({n}3, heads)" for n in "kv"
    )
    fused(attention := model(f"{nodes} {PRODUCT} s = Mul(s0, half) {FINISH}", inputs))
    assert (ops(attention)["Attention"], ops(attention)["Expand"]) == (1, 2)


def test_calls_keep_their_scales_and_share_the_mask():
    body = f"""Layer <scale> (q, k, v, pad) => (y) {{ c = Constant<value_float: float = @scale>() {PRODUCT}
        zero = Constant<value_float=0.0>() low = Constant<value_float=-3.4028235e38>()
        m = Where(pad, zero, low) a = Mul(s0, c) s = Add(a, m) {FINISH} }}"""
    calls = "h = local.Layer<scale=0.5>(q, k, v, pad) y = local.Layer<scale=0.25>(h, k, v, pad)"
    layers = model(calls, INPUTS, "float[B,4,S,8] y", body)
    assert fused(layers).fused == {"attention": 2}
    assert [node.op_type for function in layers.functions.values() for node in function] == ["Attention"]
    assert (ops(layers)["Where"], ops(layers)["Expand"]) == (1, 1)


@pytest.mark.parametrize(
    ("first", "count"),
    [
        ("r = ReduceMax(mask, last) h = local.Layer(q, k, v, r, lowest)", 2),
        ("a = ReduceMax(q, i0) b = ReduceMax(k, i0) h = local.Layer(a, b, b, mask, lowest)", 0),
    ],
)
def test_an_axis_that_is_broadcast_in_one_call_only(first, count):
    body = f"Layer (q, k, v, m, fill) => (y) {{ {PRODUCT} s = Where(m, s0, fill) {FINISH} }}"
    layers = model(f"{first} y = local.Layer(h, k, v, mask, lowest)", INPUTS, "float[B,4,S,8] y", body)
    assert fused(layers).fused.get("attention", 0) == count


def test_in_a_branch_of_an_old_opset():
    branch = f"{PRODUCT} s = Where(pad, s0, lowest) p = Softmax<axis=3>(s) z = MatMul(p, v)"
    nodes = f"""total = ReduceSum<keepdims=0>(q) is = Less(total, three) y = If(is)
        <then_branch = a () => (float[B,4,S,8] z) {{ {branch} }},
         else_branch = b () => (float[B,4,S,8] n) {{ n = Neg(q) }}>"""
    assert fused(model(nodes, opset=11)).fused == {"attention": 1}


@pytest.mark.parametrize(
    "text", ["fuse,to-functions{DecoderLayer}", "to-functions{[DecoderLayer,Attention]},fuse"]
)
def test_a_raw_export_keeps_its_bodies_shared(text):
    llama = onnxpass.Pipeline(text)(onnxpass.load(RAW_LLAMA)).model
    padded = LLAMA_FEEDS | {"attention_mask": np.int64([[1] * 7, [0] * 3 + [1] * 4])}
    np.testing.assert_allclose(results(llama, padded)[0], results(RAW_LLAMA, padded)[0], atol=1e-5)
    assert [ops(llama)[op] for op in ("Attention", "RotaryEmbedding", "Softmax", "ReduceMean")] == [
        1,
        2,
        0,
        0,
    ]
