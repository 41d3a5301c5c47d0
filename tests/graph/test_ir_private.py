import onnx_ir as ir
import pytest

from onnxpass import InputError
from onnxpass.graph.ir_private import check_private_members


@pytest.mark.parametrize("change", ["gone", "without effect"])
def test_an_onnx_ir_with_other_internals_is_refused(monkeypatch, change):
    check_private_members()
    if change == "gone":
        monkeypatch.delattr(ir.Value, "_remove_usage")
    else:
        monkeypatch.setattr(ir.Value, "_remove_usage", lambda *_: None)
    with pytest.raises(InputError, match="pip install 'onnx-ir"):
        check_private_members()
