"""What must not cost a second body, what `auto` prefers, and `share=shapes`."""

import pytest

from onnxpass.framework.prover import Numbering
from onnxpass.passes import Optimize, ToFunctions
from onnxpass.testing import parse_model
from tests.outlining.test_regions import model_of, outline
from tests.support import apply_exactly, op_types


@pytest.mark.parametrize("share", ["parameters", "exact"])
def test_a_cast_literal_is_the_literal(share):
    model = model_of(
        '["b.0"] a = Div(x, real) ["b.1"] cast = Cast<to=1>(whole) ["b.1"] y = Div(a, cast)',
        "float real = {2.0}, int64 whole = {2}",
    )
    report, calls = outline(model, share=share)
    assert (calls, report.functions[0].inputs, report.functions[0].attributes) == ([2], ("input",), ())


@pytest.mark.parametrize(
    ("source", "to", "result", "is_equal"),
    [
        ("int64 c = {3}", 1, "float k = {3}", True),
        ("int64 c = {3}", 1, "float k = {4}", False),
        ("float c = {-0.0}", 11, "double k = {0.0}", False),
        ("int64 c = {16777217}", 1, "float k = {16777216}", False),
        ("float c = {2.5}", 7, "int64 k = {2}", False),
    ],
)
def test_the_proof_sees_through_a_cast_only_if_it_changes_no_number(source, to, result, is_equal):
    head, numbering = f"g () => ({result.split()[0]} y)", Numbering()
    cast = parse_model(f"{head} <{source}> {{ k = Cast<to={to}>(c) y = Neg(k) }}")
    plain = parse_model(f"{head} <{result}> {{ y = Neg(k) }}")
    assert (numbering.difference(numbering.meaning(cast), numbering.meaning(plain)) is None) == is_equal


def test_a_slice_with_computed_bounds_that_the_last_layer_lost_is_given_back():
    model = model_of(
        """["b.0.fc"] a = MatMul(x, v) ["b.0"] n = Shape<end=1>(x) ["b.0"] half = Div(n, two)
           ["b.0"] top = Slice(a, zero, half) b = Concat<axis=0>(a, top)
           ["b.1.fc"] y = MatMul(b, w)""",
        "int64[1] zero = {0}, int64[1] two = {2}",
        "float[M,2] y",
    )
    assert outline(model)[1] == [2]


def test_sizes_that_one_layer_computes_for_others_stay_outside():
    model = model_of(
        """["b.0.fc"] a = MatMul(x, v) ["b.0"] n = Shape<end=1>(a) ["b.0"] s = Concat<axis=0>(n, two)
           ["b.0"] b = Tanh(a) ["b.1.fc"] c = MatMul(b, w) ["b.1"] d = Tanh(c) y = Reshape(d, s)""",
        "int64[1] two = {2}",
    )
    assert outline(model)[1] == [2]
    assert "Concat" in op_types(model.graph)


def chain(steps, classes):
    """A chain of (path, op). A MatMul gets a weight of its own."""
    calls = (f"{op}(v{i}, w{i})" if op == "MatMul" else f"{op}(v{i})" for i, (_, op) in enumerate(steps))
    nodes = " ".join(f'["{steps[i][0]}"] v{i + 1} = {call}' for i, call in enumerate(calls))
    weights = ", ".join(f"float[2,2] w{i} = {{0.5, 0, {i % 3}, 0.25}}" for i in range(len(steps)))
    return parse_model(f"g (float[2,2] v0) => (float[2,2] v{len(steps)}) <{weights}> {{ {nodes} }}", classes)


def auto(model):
    return {f.name: len(f.calls) for f in apply_exactly(ToFunctions("auto"), model).functions}


UNIT = [("fc", "MatMul"), ("act", "Tanh"), ("out", "MatMul"), ("act", "Sin"), ("act", "Cos")]


@pytest.mark.parametrize("stage", ["torch.nn.modules.container.Sequential", "m.Stage"])
def test_auto_prefers_a_block_to_its_container(stage):
    steps = [(f"s.{s}.{b}.{path}", op) for s in range(3) for b in range(2) for path, op in UNIT]
    assert auto(chain(steps, {"s.*": stage, "s.*.*": "m.Unit"})) == {"Unit": 6}


def test_auto_takes_a_container_in_which_nothing_repeats():
    steps = [(f"s.{s}.{path}", op) for s in range(3) for path, op in UNIT]
    assert auto(chain(steps, {"s.*": "torch.nn.modules.container.Sequential"})) == {"Sequential": 3}


def test_auto_goes_inside_a_kind_that_saves_little():
    units = [
        [(f"s.{s}.u.{u}.{path}", op) for u in range(n) for path, op in UNIT]
        for s, n in enumerate((1, 1, 4, 5))
    ]
    steps = [step for s, stage in enumerate(units) for step in (*stage, (f"s.{s}", "Neg"))]
    assert auto(chain(steps, {"s.*": "m.Stage", "s.*.u.*": "m.Unit"})) == {"Unit": 11}


def test_auto_finds_a_block_whose_insides_have_no_scopes():
    assert auto(chain([(f"h.{layer}", op) for layer in range(3) for _, op in UNIT], {"h.*": "m.Region"})) == {
        "Region": 3
    }


def test_share_shapes_keeps_a_body_for_each_set_of_shapes_with_its_sizes_as_constants():
    def layer(number, source, result, shape):
        path = f'["b.{number}"]'
        return f"{path} r{number} = Reshape({source}, {shape}) {path} {result} = Mul(r{number}, k{number})"

    nodes = [layer(0, "x", "a", "narrow"), layer(1, "a", "b", "narrow"), "c = Concat<axis=1>(b, b)"]
    nodes += [layer(2, "c", "d", "wide"), layer(3, "d", "y", "wide")]
    constants = "int64[2] narrow = {-1, 2}, int64[2] wide = {-1, 4}, "
    constants += ", ".join(f"float k{number} = {{{number + 1}}}" for number in range(4))
    assert outline(model_of(" ".join(nodes), constants, "float[N,4] y"))[1] == [4]
    report, calls = outline(model := model_of(" ".join(nodes), constants, "float[N,4] y"), share="shapes")
    assert calls == [2, 2]
    assert {function.attributes for function in report.functions} == {("mul_value",)}
    assert [function.inputs[0].shape[1] for function in model.functions.values()] == [2, 4]


def test_no_node_whose_shape_depends_on_the_numbers_is_added_to_a_layer():
    """The first layer's result has no zeros, and the second's is all zeros, so it has no first nonzero."""
    model = model_of(
        """["b.0.fc"] a = MatMul(x, v) ["b.0"] at = NonZero(a) ["b.0"] first = Gather<axis=1>(at, zero)
           ["b.1.fc"] y = MatMul(a, none)""",
        "int64 zero = {0}, float[2,2] none = {0, 0, 0, 0}",
        "float[N,2] y, int64[2] first",
    )
    assert outline(model)[1] == [1, 1]


def test_share_shapes_names_the_shapes_as_the_reason_and_lets_each_body_fold_its_sizes():
    layers = (
        f'["b.{i}"] n{i} = Shape<start=1>({x}) ["b.{i}"] f{i} = Cast<to=1>(n{i}) '
        f'["b.{i}"] {y} = Div({x}, f{i})'
        for i, (x, y) in enumerate(["xa", "cy"])
    )
    model = model_of(" c = Concat<axis=1>(a, a) ".join(layers), outputs="float[N,4] y")
    report, _ = outline(model, share="shapes")
    assert report.functions[1].difference == "b.1 gives inputs of other shapes to Div, unlike b.0"
    apply_exactly(Optimize(), model)
    assert all("Shape" not in op_types(function.graph) for function in model.functions.values())
