import pytest

from onnxpass.errors import InputError
from onnxpass.passes import FoldConstants, SetDims
from tests.passes.optimizing import as_bytes, ops, parse, rewritten

GRAPH = """(float[batch,seq] x, float[batch,?] z) => (float[batch,total] y, int64 n) {
    y = Concat<axis=1>(x, z) n = Size(y) }"""


def test_fixed_axes_reach_the_outputs_and_let_folding_finish():
    model = parse(GRAPH)
    assert SetDims("batch=2,seq=3,z[-1]=4")(model).report.still_dynamic == ()
    assert model.graph.outputs[0].shape == [2, 7]
    rewritten(FoldConstants(), model)
    assert ops(model) == {"Concat": 1}


def test_other_axes_stay_dynamic_and_a_second_run_changes_nothing():
    model = parse(GRAPH)
    assert SetDims({"batch": 2})(model).report.still_dynamic == ("seq", "z[1]")
    before = as_bytes(model)
    assert not SetDims({"batch": 2})(model).modified
    assert as_bytes(model) == before
    with pytest.raises(InputError, match="already fixed at 2"):
        SetDims({"batch": 3})(model)


def test_an_output_is_fixed_by_inference_before_its_name():
    model = parse(
        "(float[n] x) => (float[n] y, float[n] z) { y = Concat<axis=0>(x, x) z = local.Mystery(x) }"
    )
    SetDims("n=3")(model)
    assert [value.shape for value in model.graph.outputs] == [[6], [3]]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ("seq=1,bach=1", "did you mean 'batch'"),
        ("width=1", "the dynamic axes are 'batch', 'seq'"),
        ("batch=-1", "not a size"),
        ("x[2]=1", "has no axis 2"),
        ("batch=1,x[0]=2", "two sizes"),
        ("", "give sizes"),
    ],
)
def test_bad_sizes_are_refused(dims, message):
    model = parse(GRAPH)
    with pytest.raises(InputError, match=message):
        SetDims(dims)(model)
    assert as_bytes(model) == as_bytes(parse(GRAPH))
