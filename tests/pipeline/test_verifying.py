import pytest

import onnxpass
from onnxpass.testing import parse_model

MODEL = "g (float[4, 2] x) => (float[4, 2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"
ONE_PERCENT_MORE = """
import onnx_ir as ir
from onnxpass import passes

class Inflate(passes.Pass):
    declared: float = 0.0

    def declared_goal(self):
        return passes.Goal(loss=passes.Loss(error=self.declared))

    def call(self, model):
        weight = model.graph.initializers["w"]
        weight.const_value = ir.tensor(weight.const_value.numpy() * 1.01)
        return ir.passes.PassResult(model, True)
"""


@pytest.mark.parametrize(("declared", "status"), [(0, 1), (0.005, 1), (0.02, 0)])
def test_verifying_allows_the_error_that_a_users_pass_declares(command, tmp_path, declared, status):
    onnxpass.save(parse_model(MODEL), "in.onnx")
    (tmp_path / "inflate.py").write_text(ONE_PERCENT_MORE, encoding="utf-8")
    passes = ["--load", "inflate.py", "-p", f"inflate{{declared={declared}}}"]
    assert command("run", "in.onnx", *passes, "--verify", "-o", "out.onnx").status == status
    assert (tmp_path / "out.onnx").exists() == (status == 0)
