"""Made inputs must be ones that the model accepts, at two sizes."""

import numpy as np
import pytest

import onnxpass
from onnxpass.graph.axes import RANGE_CONSTRAINTS
from onnxpass.measure.inputs.given import read_dims
from onnxpass.measure.inputs.samples import Sampler
from onnxpass.measure.interface import Interface
from onnxpass.measure.run.runtime import Runtime
from tests.measure.building import model, unary
from tests.passes.lossy import build, floats
from tests.support import needs


def made(subject, given=None, seed=0, **dims):
    pins = read_dims(dims, Interface.of(subject))
    with Runtime().open(subject) as session:
        return [sample.feeds for sample in Sampler(subject, given or {}, pins, seed).samples(session)]


def decoder(ids="a, b", mask="c, d", cache="e, 2, f, 4"):
    """Fails unless the batches agree and past + new is the mask's length. No input's name says what it is."""
    return model(
        f"(int64[{ids}] i0, int64[{mask}] i1, float[{cache}] i2) => (float[?, 2, ?, 4] y)",
        """
        embedded = Gather(table, i0)
        new = Transpose<perm=[0, 2, 1, 3]>(embedded)
        all = Concat<axis=2>(i2, new)
        wide = Unsqueeze(i1, axes)
        weights = Cast<to=1>(wide)
        y = Mul(all, weights)
        """,
        table=(50, 2, 4),
        axes=[1, 3],
    )


@pytest.mark.parametrize(
    "names",
    [
        {},
        {"ids": "?, ?", "mask": "?, ?", "cache": "?, 2, ?, 4"},
        {"ids": "batch, seq", "mask": "batch, seq", "cache": "batch, 2, seq, 4"},
        {"ids": "batch, seq", "mask": 'batch, "past + 1"', "cache": "batch, 2, past, 4"},
    ],
)
@needs("onnx", "1.24")  # The parser of 1.19 takes no formula for a size.
def test_past_and_new_lengths_add_up_whatever_the_axes_are_called(names):
    first, second, *_ = made(decoder(**names))
    for feeds in (first, second):
        (batch, new), (_, total), (_, _, past, _) = (array.shape for array in feeds.values())
        assert min(batch, new, past) > 1
        assert past + new == total
        assert feeds["i1"].all()
        assert 0 <= feeds["i0"].min() < 25 < feeds["i0"].max() < 50
    assert all(
        a != b for name in ("i0", "i1") for a, b in zip(first[name].shape, second[name].shape, strict=True)
    )


@pytest.mark.parametrize(
    ("subject", "dims", "shapes"),
    [
        (decoder(), {"a": 4, "b": 3}, [(4, 3), (4, 8), (4, 2, 5, 4)]),
        (decoder(), {"d": 20, "b": 2}, [(2, 2), (2, 20), (2, 2, 18, 4)]),
        (decoder(), {"d": 20, "f": 19}, [(2, 1), (2, 20), (2, 2, 19, 4)]),
        (decoder(), {"f": 0}, [(2, 7), (2, 7), (2, 2, 0, 4)]),
        (decoder(ids="a, 1"), {}, [(2, 1), (2, 6), (2, 2, 5, 4)]),
    ],
)
def test_related_axes_follow_those_that_are_given(subject, dims, shapes):
    assert [array.shape for array in made(subject, **dims)[0].values()] == shapes


def test_inputs_that_are_left_out_are_made_to_fit():
    ids = np.zeros((4, 3), np.int64)
    feeds = made(decoder(), {"i0": ids})[0]
    assert feeds["i0"] is ids
    assert feeds["i1"].shape == (4, 8)


def test_the_seed_decides_the_values():
    first, again, other = (made(decoder(), seed=seed)[0]["i2"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_image_gets_the_size_that_its_position_table_demands():
    vit = model(
        "(float[n, c, h, w] image) => (float[n, 25, 8] y)",
        """
        patches = Conv<strides=[14, 14]>(image, kernel)
        flat = Reshape(patches, shape)
        tokens = Transpose<perm=[0, 2, 1]>(flat)
        y = Add(tokens, positions)
        """,
        kernel=(8, 3, 14, 14),
        shape=[0, 8, -1],
        positions=(1, 25, 8),
    )
    result = onnxpass.verify(vit, vit)
    assert [sample["image"] for sample in result.samples] == [(2, 3, 70, 70), (3, 3, 70, 70)]
    assert "one size only of c (3), h (70), w (70)" in result.notes[0]


def test_a_sound_is_long_enough_for_its_convolution():
    subject = model(
        "(float[n, t] sound) => (float[n, 2, ?] y)",
        "wide = Unsqueeze(sound, axes) y = Conv(wide, kernel)",
        axes=[1],
        kernel=(2, 1, 900),
    )
    lengths = {feeds["sound"].shape[1] for feeds in made(subject)}
    assert len(lengths) == 2
    assert min(lengths) >= 900


@needs("onnx", "1.24")  # The parser of 1.19 takes no formula for a size.
def test_formulas_and_exported_ranges_are_respected():
    subject = model('(float[n, s1] a, float[n, "2*s1"] b) => (float[n, ?] y)', "y = Concat<axis=1>(a, b)")
    subject.graph.metadata_props[RANGE_CONSTRAINTS] = "{s1: VR[20, 64]}"
    lengths = [(feeds["a"].shape[1], feeds["b"].shape[1]) for feeds in made(subject)]
    assert lengths == [(20, 40), (24, 48)]


def test_positive_numbers_are_tried_where_others_give_nan():
    assert all(feeds["x"].min() > 0 for feeds in made(unary("y = Log(x)")))


def test_a_padded_mask_shows_a_model_that_ignores_it():
    signature = "(float[n, t] x, int64[n, t] mask) => (float[n, t] y)"
    masked = model(signature, "m = Cast<to=1>(mask) y = Mul(x, m)")
    assert onnxpass.verify(masked, model(signature, "y = Identity(x)")).verdict == "different"


def test_a_flag_is_tried_both_ways():
    def make(op):
        branches = f"then_branch = t () => (a) {{ a = Neg(x) }}, else_branch = e () => (b) {{ b = {op}(x) }}"
        return model("(float[n, 4] x, bool[1] flag) => (float[n, 4] y)", f"y = If<{branches}>(flag)")

    assert onnxpass.verify(make("Sin"), make("Cos")).first_difference.op_type == "Cos"


def test_made_floats_shrink_until_the_first_model_is_stable():
    body = "h = MatMul(x, w) k = Mul(h, h) y = Sin(k)"
    model = build("(float[N,64] x) => (float[N,64] y)", body, w=floats(64, 64))
    rounded = "a = Cast<to=10>(x) b = Cast<to=1>(a) " + body.replace("(x,", "(b,")
    half = build("(float[N,64] x) => (float[N,64] y)", rounded, w=floats(64, 64))
    found = onnxpass.verify(model, half, max_error=0.02)
    assert (found.verdict, "scaled by" in found.notes[0]) == ("equal", True)
    assert not onnxpass.verify(model, half, max_error=0.02, inputs={"x": floats(3, 64, scale=3)})


def test_a_made_cache_is_the_models_own():
    model = build(
        "(float[B,1,N,4] x, float[B,1,P,4] past) => (float[B,1,T,4] present)",
        "new = Sigmoid(x) present = Concat<axis=2>(past, new)",
    )
    with Runtime().open(model) as session:
        samplers = (Sampler(model, {}, {}, 0, for_lossy=for_lossy) for for_lossy in (False, True))
        noise, own = (sampler.samples(session)[0].feeds["past"] for sampler in samplers)
    assert own.shape == noise.shape
    assert noise.min() < 0 < own.min()
