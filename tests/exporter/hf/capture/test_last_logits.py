import numpy as np
import pytest
import torch

import onnxpass
from benchmarks.architectures import build
from onnxpass.errors import InputError
from onnxpass.exporter.hf.capture.input_specs import InputFactory
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.capture.plans.last_logits import LastLogitsPlan
from onnxpass.exporter.hf.loading.source import load
from tests.support import results

MASK = np.int64([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])


@pytest.mark.slow
def test_the_head_gets_each_rows_last_token_whichever_side_is_padded(tmp_path):
    model = build("gemma2", num_hidden_layers=1)  # It caps the logits after the head.
    onnxpass.export_pretrained(model, tmp_path, last_logits=True, verify=True)
    graph = onnxpass.load(tmp_path / "model.onnx").graph
    head = [node for node in graph if node.op_type == "MatMul"][-1]
    assert head.inputs[0].shape[1] == 1 == graph.outputs[0].shape[1]
    assert "--last-logits --verify" in (tmp_path / "README.md").read_text()

    ids = np.arange(10, 25).reshape(3, 5)
    feeds = {"input_ids": ids, "attention_mask": MASK, "position_ids": np.maximum(MASK.cumsum(1) - 1, 0)}
    past = {v.name: np.zeros((3, v.shape[1], 0, v.shape[3]), "f") for v in graph.inputs[3:]}
    for row, logits in enumerate(results(tmp_path / "model.onnx", feeds | past)[0]):
        with torch.no_grad():
            alone = model(torch.tensor(ids[row, MASK[row] > 0])[None]).logits[0, -1:]
        np.testing.assert_allclose(logits, alone, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize(("model_type", "has_head"), [("llava", True), ("llama", False)])
def test_the_plans_parts_give_what_the_whole_model_does(model_type, has_head):
    model = build(model_type)
    if not has_head:
        model.get_output_embeddings = lambda: None
    plan = LastLogitsPlan(plan_for(load(model)))
    calls = {part.name: part for part in plan.parts}

    def run(name, tensors):
        outputs = calls[name].call({spec.name: tensors[spec.name] for spec in calls[name].inputs})
        assert "logits" not in outputs or outputs["logits"].shape[1] == 1
        return outputs

    sample = plan.sample(InputFactory(model), plan.trials[1])
    expected = plan.expected(sample)
    torch.testing.assert_close(plan.actual(run, sample, expected), expected, atol=1e-4, rtol=1e-3)


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="no causal decoder; leave out --last-logits"):
        onnxpass.export_pretrained(build("bert"), tmp_path, last_logits=True)
