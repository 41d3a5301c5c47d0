import numpy as np
import pytest

from onnxpass import Pipeline, passes
from onnxpass.graph.axes import RANGE_CONSTRAINTS
from tests.passes.optimizing import floats, ops, parse, rewritten
from tests.support import apply_exactly


@pytest.mark.parametrize(
    ("recorded", "left"),
    [("", 1), ("{s0: VR[0, int_oo]}", 0), ("{s0: VR[0, int_oo], s1: VR[0, int_oo]}", 1)],
)
def test_axes_of_one_name_are_equal_only_if_the_exporter_tied_them(recorded, left):
    model = parse("(float[seq] x, float[seq] z) => (float[?] y) { s = Shape(z) e = Expand(x, s) y = Neg(e) }")
    model.graph.metadata_props[RANGE_CONSTRAINTS] = recorded
    rewritten(passes.Optimize(), model)
    assert ops(model)["Expand"] == left


def test_sizes_that_depend_on_data_differ_from_call_to_call():
    model = parse(
        """(float[4] x, float[4] z) => (int64[2] y) { a = local.Find(x) b = local.Find(z)
            s = Shape(a) t = Shape(b) y = Sub(s, t) }""",
        "Find (v) => (i) { i = NonZero(v) }",
    )
    rewritten(passes.Optimize(), model, {"x": np.float32([0, 0, 1, 1]), "z": floats(4)})


def test_data_that_passes_through_int32_is_not_taken_for_a_size():
    model = parse("(int64[1] x) => (int64[1] y) { a = Cast<to=6>(x) b = Cast<to=7>(a) y = Sub(x, b) }")
    rewritten(passes.Optimize(), model, {"x": np.array([2**40 + 1])})


def test_infer_shapes_follows_sizes_through_arithmetic():
    model = parse(
        """(float[batch,past,4] x, float[1,seq,4] z, float[1,3,H,7] image) => (y, c) {
            b = Shape<end=1>(x) t = Concat<axis=0>(b, ones) e = Expand(z, t) j = Concat<axis=1>(x, e)
            y = Reshape(j, two) c = Conv<pads=[1,1,1,1], strides=[1,2]>(image, w) }""",
        two=np.array([2, -1]),
        ones=np.array([1, 1]),
        w=floats(5, 3, 3, 3),
    )
    passes.InferShapes()(model)
    assert [list(value.shape) for value in model.graph.outputs] == [
        [2, "2*batch*past + 2*batch*seq"],
        [1, 5, "H", 4],
    ]


@pytest.mark.parametrize("step", ["optimize", "remove-no-ops"])
def test_a_slice_of_opset_10_does_not_take_the_name_of_the_axis_that_it_cuts(step):
    nodes = "r = Reshape(x, m) s = Slice(r, a, b) t = ReduceMax(s) u = Mul(r, t) y = Abs(u)"
    sizes = {"a": np.int64([1]), "b": np.int64([3]), "m": np.int64([-1])}
    model = parse(f"(float[n] x) => (float[k] y) {{ {nodes} }}", opset=10, **sizes)
    apply_exactly(Pipeline(step), model, {"x": floats(5)})
    assert "Reshape" not in ops(model)
