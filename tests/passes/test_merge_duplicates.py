import pytest

from onnxpass import passes
from tests.passes.optimizing import ops, parse, rewritten, simplified


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Mul(x, near) b = Mul(x, near) r = Add(a, b)", "Add Mul"),
        ("a = Elu<alpha=0.5>(x) b = Elu<alpha=2.0>(x) r = Add(a, b)", "Add Elu Elu"),
        (
            "n = Shape<end=1>(x) m = Shape<start=1, end=2>(x) a = Mul(n, m) b = Mul(m, n) "
            "s = Concat<axis=0>(a, b, a1) r = ConstantOfShape(s)",
            "Concat ConstantOfShape Mul Shape Shape",
        ),
    ],
)
def test_merge_duplicates(nodes, left):
    assert simplified(passes.MergeDuplicates(), nodes) == left


def test_equal_outputs_keep_their_names():
    model = parse(
        "(float[N] x) => (float[N] a, float[N] b, float[N] c) { a = Neg(x) b = Neg(x) c = Identity(x) }"
    )
    rewritten(passes.Optimize(), model)
    assert [value.name for value in model.graph.outputs] == ["a", "b", "c"]
    assert ops(model) == {"Neg": 1, "Identity": 2}


def test_a_body_of_calls_imports_the_standard_ops_when_it_needs_an_identity():
    model = parse(
        "(float[N] x) => (float[N] y, float[N] z) { y, z = local.Twice(x) }",
        "Once (a) => (b) { b = Neg(a) }",
        "Twice (a) => (b, c) { b = local.Once(a) c = local.Once(a) }",
    )
    del model.functions["local", "Twice", ""].opset_imports[""]
    rewritten(passes.MergeDuplicates(), model)
    assert ops(model)["Once"] == 1


def test_random_ops_are_not_merged_even_inside_a_function():
    model = parse(
        "(float[4] x) => (float[4] y) { a = local.Noise(x) b = local.Noise(x) "
        "c = Bernoulli(x) d = Bernoulli(x) y = Sum(a, b, c, d) }",
        "Noise (v) => (n) { n = RandomNormalLike(v) }",
    )
    passes.Optimize()(model)
    assert ops(model) == {"Noise": 2, "RandomNormalLike": 1, "Bernoulli": 2, "Sum": 1}
