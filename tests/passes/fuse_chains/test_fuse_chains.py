import pytest

from onnxpass import passes
from tests.passes.optimizing import ops, parse, rewritten, simplified


@pytest.mark.parametrize(
    ("nodes", "rank", "left"),
    [
        ("a = Transpose<perm=[1,2,0]>(x) r = Transpose<perm=[0,2,1]>(a)", 3, "Transpose"),
        ("a = Transpose<perm=[1,2,0]>(x) r = Transpose<perm=[2,0,1]>(a)", 3, ""),
        ("a = Unsqueeze(x, a1) r = Squeeze(a, a1)", 3, ""),
        ("a = Unsqueeze(x, a1) r = Unsqueeze(a, a0)", 5, "Unsqueeze"),
        ("a = Flatten(x) r = Reshape(a, m1)", 1, "Reshape"),
        ("s = Shape<end=2>(x) t = Concat<axis=0>(s, pair) r = Reshape(x, t)", 4, "Reshape"),
        ("a = Cast<to=11>(x) r = Cast<to=1>(a)", 3, ""),
        ("a = Cast<to=6>(x) r = Cast<to=1>(a)", 3, "Cast Cast"),
        ("a = Slice(x, a0, a1, a0) r = Slice(a, a1, end, a2)", 3, "Slice"),
        ("s = SplitToSequence<axis=2>(x, i1) r = SequenceAt(s, i1)", 3, "Split"),
        ("s = SequenceConstruct(x, x) r = ConcatFromSequence<axis=1>(s)", 3, "Concat"),
    ],
)
def test_fuse_chains(nodes, rank, left):
    assert simplified(passes.FuseChains(), nodes, rank) == left


def test_the_exporters_batched_transpose_becomes_one_node():
    model = parse(
        """(float[B,2,T,4] x) => (float[B,2,4,T] y) <int64[1] m1 = {-1}> {
            lead = Shape<end=2>(x) rows = Shape<start=2, end=3>(x) columns = Shape<start=3>(x)
            flat = Concat<axis=0>(m1, rows, columns) a = Reshape(x, flat) b = Transpose<perm=[0,2,1]>(a)
            back = Concat<axis=0>(lead, columns, rows) y = Reshape(b, back) }"""
    )
    rewritten(passes.Optimize(), model)
    assert ops(model) == {"Transpose": 1}


def test_a_body_that_chunks_its_input_is_split_also_when_its_calls_follow_each_other():
    body = """F (x) => (y) { n = Constant<value_int=3>() i = Constant<value_int=0>()
        j = Constant<value_int=-1>()
        s = SplitToSequence<axis=-1>(x, n) a = SequenceAt(s, i) b = SequenceAt(s, j)
        y = Concat<axis=1>(b, a) }"""
    model = parse("(float[N,5] x) => (float[N,5] y) { h = local.F(x) y = local.F(h) }", body)
    rewritten(passes.Optimize(), model)
    assert ops(model) == {"F": 2, "Split": 1, "Concat": 1}
