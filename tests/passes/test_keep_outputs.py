import numpy as np
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.passes import AddOutputs, KeepOutputs, ToFunctions
from tests.passes.optimizing import ops
from tests.support import LLAMA, LLAMA_FEEDS, results, with_functions


@pytest.mark.parametrize("functions", [None, "DecoderLayer"])
def test_keeping_an_inner_result_drops_the_layers_after_it(functions):
    model = onnxpass.load(LLAMA)
    onnxpass.Pipeline([ToFunctions(functions)] if functions else [], AddOutputs("layers.1.mlp"))(model)
    expected, weights = results(model, LLAMA_FEEDS)[1], len(model.graph.initializers)
    assert KeepOutputs("*.mlp.output")(model).report.dropped_outputs == ("logits",)
    np.testing.assert_array_equal(results(model, LLAMA_FEEDS), [expected])
    assert len(model.graph.initializers) < weights
    assert ops(onnxpass.passes.InlineFunctions()(model).model)["Softmax"] == 2


def test_keeping_drops_what_only_the_others_need_also_in_a_body():
    model = with_functions(
        "y, z = m.F(x, other)",
        "F (a, b) => (c, d) { c = Sin(a) d = Cos(b) }",
        inputs="float[2] x, float[2] other, float[2] never_read",
        outputs="float[2] y, float[2] z",
    )
    assert KeepOutputs("y")(model).report.dropped_inputs == ("other",)
    assert ops(model) == {"F": 1, "Sin": 1} and len(results(model)) == 1
    with pytest.raises(InputError, match="no output matches 'z'"):
        KeepOutputs("z")(model)
