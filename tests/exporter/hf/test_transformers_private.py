import pytest
import transformers

import onnxpass
from onnxpass.exporter.hf.transformers_private import check_private_names


def test_a_transformers_that_lacks_a_private_name_is_refused_in_one_line(monkeypatch):
    check_private_names()
    monkeypatch.delattr(transformers.AutoModel, "_model_mapping")
    monkeypatch.delattr(transformers.AutoModel.__base__, "_model_mapping")
    with pytest.raises(onnxpass.InputError, match=r"cannot use transformers .* no _model_mapping"):
        check_private_names()
