import json

import onnx
import pytest

import onnxpass
from onnxpass import Pipeline
from tests.passes.lossy import stack
from tests.support import LLAMA


def test_by_module_blames_only_the_modules_that_changed():
    Pipeline("to-functions{Block},quantize{int8,select=Linear,int4=blocks.1.fc}")(
        lossy := (model := stack()).clone()
    )
    first, *others = onnxpass.verify(model, lossy, max_error=1, by_module=True).modules
    assert (first.module, first.count, first.worst, first.module_class) == (
        "blocks.*.fc",
        3,
        "blocks.1.fc",
        "Linear",
    )
    assert first.error > 2 * first.mean_error > 0.02
    assert others
    assert all(row.error < 1e-6 for row in others)


@pytest.mark.parametrize("tool", ["dynamic", "blocks"])
def test_by_module_reads_what_onnxruntime_quantized(command, tool):
    from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic

    if tool == "dynamic":
        quantize_dynamic(LLAMA, "lossy.onnx", op_types_to_quantize=["MatMul"])
    else:
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(LLAMA), block_size=16)
        quantizer.process()
        onnx.save(quantizer.model.model, "lossy.onnx")
    rows = json.loads(command("verify", LLAMA, "lossy.onnx", "--by-module", "--json").out)["modules"]
    assert {row["module_class"] for row in rows if row["error"] > 1e-4} == {"Linear"}
    assert "model.layers.*.mlp.down_proj" in [row["module"] for row in rows[:8]]
