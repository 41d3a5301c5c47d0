"""`roll{stack_state=true}`, and what later passes make of its inputs and outputs."""

import json

import numpy as np
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.errors import PassError
from onnxpass.graph.stacked_ports import STACKED_PORTS
from onnxpass.graph.state import StatePiece, record_state, recorded_state
from tests.passes.lossy import floats
from tests.passes.roll.test_roll import CACHED, CACHES, PLAIN, layers, with_caches
from tests.support import results

STACKING = "to-functions{Block},roll{stack_state=true}"
CACHE_NAMES = [f"p{i}" for i in range(4)]
INPUTS = "".join(f", float[P{i},8] p{i}" for i in range(4)) + ", float[N,T] mask"
OUTPUTS = "".join(f", float[Q{i},8] q{i}" for i in range(4))


def names(values):
    return [value.name for value in values]


def ports(model):
    return names((*model.graph.inputs, *model.graph.outputs))


@pytest.mark.parametrize(
    "between",
    [
        "rename{h4=y}",
        "rename{p0_stack=past,q0_stack=present}",
        "keep-outputs{h4}",
        "add-outputs{blocks.1}",
        "restore-names",
        "convert-precision{float16}",
        "convert-precision{float16},roll{stack_state=true}",
        "restore-names,roll{stack_state=true}",
        "roll{stack_state=true}",
    ],
)
def test_the_former_inputs_come_back_after_other_passes(between):
    Pipeline(f"{STACKING},{between}")(model := with_caches())
    assert len(model.graph.inputs) == 3
    Pipeline("unroll")(model)
    assert names(model.graph.inputs) == ["h0", *CACHE_NAMES, "mask"]
    assert not {"Concat", "Gather"} & {node.op_type for node in model.graph}
    np.testing.assert_allclose(results(model, CACHES)[0], results(with_caches(), CACHES)[0], atol=0.02)


def test_a_stacked_model_verifies_after_a_pass_has_unrolled_it():
    Pipeline(f"{STACKING},restore-names")(model := with_caches())
    assert onnxpass.verify(with_caches(), model, inputs=CACHES)


def test_a_cache_that_the_model_reads_too():
    def reading():
        return layers(CACHED, INPUTS, f"{OUTPUTS}, float[?,8] y", "y = Neg(q0)")

    Pipeline(f"{STACKING},unroll")(model := reading())
    assert ports(model) == ports(reading()) and onnxpass.verify(reading(), model, inputs=CACHES)


def test_an_input_that_is_an_output_stays():
    model = with_caches()
    model.graph.outputs.append(model.graph.inputs[1])
    Pipeline(STACKING)(model)
    assert names(model.graph.outputs) == ["h4", "q0_stack", "p0"]
    np.testing.assert_array_equal(results(model, CACHES)[2], CACHES["p0"])


def test_rows_of_the_last_layers_result_are_no_cache():
    steps = " ".join(f"k{i} = Constant<value_int={i}>() y{i} = Gather(h4, k{i})" for i in range(4))
    with pytest.raises(PassError, match="no loop reads or gives a cache"):
        Pipeline(STACKING)(layers(PLAIN, "", "".join(f", float[8] y{i}" for i in range(4)), steps))


def test_each_place_in_a_period_has_a_stack_and_the_report_lists_its_rows():
    model = layers([CACHED, CACHED.replace("Transpose(q{i})", "Transpose<perm=[1,0]>(q{i})")] * 2, INPUTS)
    Pipeline("rename{p0=past.0,p1=past.1,p2=past.2,p3=past.3}")(model)
    report = Pipeline(STACKING)(model).report.steps[1].report
    assert report.stacks == {"past.0_stack": ["past.0", "past.2"], "past.1_stack": ["past.1", "past.3"]}
    assert "past.1_stack has 2 rows: past.1, past.3" in report.printed_notes()


def test_a_stack_is_named_after_its_rows_although_a_function_has_that_name():
    model = with_caches()
    Pipeline("rename{p0=past.0,p1=past.1,p2=past.2,p3=past.3},to-functions{Block}")(model)
    assert "past" in names(next(iter(model.functions.values())).inputs)
    Pipeline("roll{stack_state=true}")(model)
    assert names(model.graph.inputs) == ["h0", "past", "mask"]
    assert results(model, {"h0": CACHES["h0"], "mask": CACHES["mask"], "past": floats(4, 5, 8)})


def test_the_state_of_all_layers_comes_back_if_only_some_were_stacked():
    pieces = [StatePiece("key", i, f"p{i}", f"q{i}", 0, "empty") for i in range(4)]
    record_state(model := with_caches(), pieces)
    Pipeline("to-functions{Block},roll{blocks.1..3,stack_state=true}")(model)
    assert recorded_state(model) == pieces[:1]
    Pipeline("unroll")(model)
    assert recorded_state(model) == pieces


@pytest.mark.parametrize("rows", [["a", "b"], ["a", "a", "b", "c"], ["a", "b", "c", "mask"], [1, 2, 3, 4], 7])
def test_a_record_that_does_not_fit_leaves_the_stack(rows):
    Pipeline(STACKING)(model := with_caches())
    record = json.loads(model.metadata_props[STACKED_PORTS])
    record["rows"]["p0_stack"] = rows
    model.metadata_props[STACKED_PORTS] = json.dumps(record)
    feeds = {"h0": CACHES["h0"], "mask": CACHES["mask"], "p0_stack": floats(4, 5, 8)}
    expected = results(model, feeds)[0]
    Pipeline("unroll")(model)
    np.testing.assert_allclose(results(model, feeds)[0], expected, atol=1e-5)
