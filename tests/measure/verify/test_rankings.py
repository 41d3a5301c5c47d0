"""A choice that rounding flips is no fault, and a wrong ranking is one."""

import numpy as np
import pytest

import onnxpass
from onnxpass import Pipeline
from tests.passes.lossy import build, floats

RANKING = "top, best = TopK(s, k)"


def routed(ranking=RANKING, scores="s = MatMul(x, router)"):
    """Two experts' scores are all but equal for every token, and their results differ wholly."""
    router = floats(32, 4, scale=0.2)
    router[:, 1] = router[:, 0] + floats(32, scale=1e-4)
    body = f"{scores} {ranking} e = Gather(table, best) y = MatMul(e, w)"
    weights = {"router": router, "other": router[:, ::-1].copy(), "table": floats(4, 32), "w": (32, 32)}
    return build("(float[200,32] x) => (float[200,1,32] y)", body, k=np.int64([1]), **weights)


def test_float16_passes_with_a_note_that_has_the_real_error():
    Pipeline("convert-precision{float16}")(narrow := routed())
    result = onnxpass.verify(routed(), narrow, max_error=0.02)
    assert result and result.outputs[0].relative_error < 0.002
    assert float(result.notes[-1].rpartition(" ")[2]) > 0.1


@pytest.mark.parametrize(
    "fault", [{"ranking": "top, best = TopK<largest=0>(s, k)"}, {"scores": "s = MatMul(x, other)"}]
)
def test_a_wrong_ranking_is_not_excused(fault):
    assert onnxpass.verify(routed(), routed(**fault), max_error=0.5).verdict == "different"


def test_a_fault_behind_the_flips_is_still_found():
    Pipeline("convert-precision{float16}")(narrow := routed())
    first = routed()
    first.graph.initializers["w"].const_value.numpy()[:4] = 0
    assert onnxpass.verify(first, narrow, max_error=0.02).verdict == "different"


def test_an_offset_of_all_scores_makes_no_tie():
    shifted = "r = MatMul(x, router) c = Constant<value_float=50.0>() s = Add(r, c)"
    wrong = routed("top, best = TopK<largest=0>(s, k)", shifted)
    assert onnxpass.verify(routed(), wrong, max_error=0.02).verdict == "different"
