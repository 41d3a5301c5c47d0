import numpy as np
import pytest
import torch

from onnxpass.measure.judging import judge
from onnxpass.measure.settings import Settings
from tests.passes.lossy import floats


def test_a_single_score_is_not_centred_away():
    old, new = np.float32([[4.0], [-2.0]]), np.float32([[1.0], [3.0]])
    assert not judge("logits", [old], [new], Settings(max_error=0.1), is_logits=True).close


def test_the_measures_of_logits_are_pytorchs():
    old = floats(2, 9, 50, scale=3) + 100
    new = old + floats(2, 9, 50, seed=1)
    output = judge("logits", [old], [new], Settings(max_kl=0.1), is_logits=True)
    a, b = (torch.tensor(logits).double().log_softmax(-1) for logits in (old, new))
    assert output.kl_divergence == pytest.approx(float(torch.kl_div(b, a, 2, log_target=True)) / 18)
    assert output.top1_agreement == np.mean(old.argmax(-1) == new.argmax(-1)) < 1
    assert output.relative_error == pytest.approx(1 / 3, rel=0.1)  # The offset of 100 does not hide it.
    assert not output.close


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_element_that_is_not_finite_fails_any_limit(bad):
    new = (old := floats(4, 8)).copy()
    new[0, 0] = bad
    assert not judge("y", [old], [new], Settings(max_error=1e9)).close
