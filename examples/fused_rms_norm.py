"""Replace every RMSNorm of a Llama by ONNX's RMSNormalization with one edit, and verify the result."""

from pathlib import Path

import onnxpass
from onnxpass import passes

SOURCE = Path(__file__).parent.parent / "fixtures" / "llama.onnx"

pipeline = onnxpass.Pipeline(
    passes.ToFunctions("RMSNorm"),
    passes.ReplaceFunction("RMSNorm", "RMSNormalization", attributes={"epsilon": "1e-6"}),
)
model = pipeline(onnxpass.load(SOURCE)).model

verification = onnxpass.verify(SOURCE, model)
if verification.verdict != "equal":
    raise SystemExit(verification.reason)
onnxpass.save(model, "llama.fused.onnx")
print(f"{pipeline}: {verification.verdict}")
