"""The record of a model's state, and the guess for files that have none."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.graph.state import STATE, StatePiece, record_state, recorded_state
from onnxpass.graph.state_guessing import state_of
from onnxpass.measure.inputs.samples import Sampler
from onnxpass.measure.run.runtime import Runtime
from onnxpass.passes.extract import extract_between
from tests.passes.optimizing import parse

KEYS = StatePiece("key", 0, "a", "a2", 1, "empty")
VALUES = StatePiece("value", 0, "b", "b2", 1, "empty")


def recorded():
    """Neither its names nor its ranks would show that `a` and `b` are state."""
    ports = "(float[B,S,4] x, float[B,P,4] a, float[B,P,4] b) => "
    ports += "(float[B,T,4] y, float[B,T,4] a2, float[B,T,4] b2)"
    nodes = "k = Exp(x) v = Neg(k) a2 = Concat<axis=1>(a, k) b2 = Concat<axis=1>(b, v) y = Add(a2, b2)"
    record_state(model := parse(f"{ports} {{ {nodes} }}"), [KEYS, VALUES])
    return model


class Capitalize(ir.passes.InPlacePass):
    def call(self, model):
        for value in model.graph.inputs:
            value.name = value.name.upper()
        return ir.passes.PassResult(model, True)


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ("rename{a=b,b=a,a2=new}", [KEYS._replace(input="b", output="new"), VALUES._replace(input="a")]),
        ("keep-outputs{a2}", [KEYS]),
        ("keep-outputs{y}", [KEYS._replace(output=None), VALUES._replace(output=None)]),
        ("optimize,convert-precision{float16},strip-metadata", [KEYS, VALUES]),
        (Capitalize(), [KEYS._replace(input="A"), VALUES._replace(input="B")]),
    ],
    ids=["rename", "one piece", "no output", "kept", "another library's pass"],
)
def test_the_record_follows_the_passes_into_the_file(tmp_path, passes, expected):
    onnxpass.save(onnxpass.Pipeline(passes)(recorded()).model, tmp_path / "m.onnx")
    text = onnxpass.load(tmp_path / "m.onnx").metadata_props[STATE]
    assert json.loads(text) == [piece._asdict() for piece in expected]


def test_a_part_records_the_state_that_it_has():
    assert recorded_state(extract_between(recorded(), ["v"], ["b2"]).model) == [VALUES]
    assert STATE not in extract_between(recorded(), ["x"], ["v"]).model.metadata_props


@pytest.mark.parametrize(
    "change",
    [{"input": "gone"}, {"axis": 3}, {"axis": "1"}, {"input": ["a"]}, "{", "[1]", '{"kind": 1}', "7"],
)
def test_a_record_that_does_not_fit_is_ignored(change):
    model = recorded()
    model.metadata_props[STATE] = change if isinstance(change, str) else json.dumps([KEYS._asdict() | change])
    assert state_of(model) == []
    onnxpass.Pipeline("rename{a=c}")(model)


def test_the_verifier_feeds_recorded_state_with_the_models_own_results():
    model = recorded()
    with Runtime().open(model) as session:
        feeds = Sampler(model, {}, {}, 0, for_lossy=True).samples(session)[0].feeds
    assert feeds["a"].shape[1] != feeds["x"].shape[1]
    assert (feeds["a"] > 0).all()
    np.testing.assert_array_equal(feeds["b"], -feeds["a"])


@pytest.mark.parametrize("op", ["Concat<axis=-2>", "local.Extend"])
def test_state_is_guessed_from_names_and_uses(op):
    inputs = """float[B,2,S,4] x, float[B,2,P,4] kp, float[B,2,past,4] past_3_value, float[B,1,S,T] past_mask,
        float[B,2,E,4] past_3_encoder_key"""
    outputs = "float[B,2,T,4] keys, float[B,2,T,4] present_3_value"
    nodes = f"n = Neg(x) joined = {op}(kp, n) keys = Identity(joined) present_3_value = Abs(past_3_value)"
    body = "Extend (a, b) => (c) { c = Concat<axis=2>(a, b) }"
    assert state_of(parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", body)) == [
        StatePiece("unknown", 0, "kp", "keys" if "Concat" in op else None, 2, "empty"),
        StatePiece("value", 3, "past_3_value", "present_3_value", 2, "empty"),
        StatePiece("cross_key", 3, "past_3_encoder_key", None, None, "computed"),
    ]
