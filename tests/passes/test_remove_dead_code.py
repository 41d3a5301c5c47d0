import pytest

from onnxpass import passes
from onnxpass.graph.walking import PINNED
from tests.passes.optimizing import floats, parse, rewritten


@pytest.mark.parametrize(("pinned", "inputs"), [(False, 1), (True, 2)])
def test_remove_dead_code(pinned, inputs):
    model = parse(
        "(float[4] x) => (float[4] y) { a = Add(x, w) b = Neg(a) c = Abs(x) y = local.First(x, c) }",
        "First (a, b) => (c) { c = Tanh(a) }",
        w=floats(4),
        unused=floats(4),
    )
    (function,) = model.functions.values()
    function.metadata_props.update({PINNED: "true"} if pinned else {})
    rewritten(passes.RemoveDeadCode(), model)
    assert (len(function.inputs), len(model.graph), len(model.graph.initializers)) == (inputs, inputs, 0)


@pytest.mark.parametrize(
    ("node", "left"),
    [
        ("y, i = MaxPool<kernel_shape=[1]>(x)", 1),
        ("y, m, d = LayerNormalization(x, w)", 1),
        ("h, m, d = LayerNormalization(x, w) y = Add(h, m)", 2),
        ("h, m, d = LayerNormalization(x, w) y = Add(h, d)", 3),
        ("h, m = Dropout(x) n = Not(m) y = Neg(h)", 1),
        ("h, rest = Split<axis=-1, num_outputs=2>(x) y = Concat<axis=-1>(h, h)", 2),
    ],
)
def test_optional_outputs_that_nothing_reads_are_dropped(node, left):
    model = parse(f"(float[1,2,4] x) => (float[1,2,4] y) {{ {node} }}", w=floats(4))
    rewritten(passes.RemoveDeadCode(), model)
    assert len(model.graph[0].outputs) == left
