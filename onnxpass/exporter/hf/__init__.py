"""Hugging Face models in, a folder of ONNX files out.

load     the model, for its task                               loading.py, tasks.py
match    refuse a checkpoint that does not fit it              matching.py, half_precision.py
plan     its parts, their inputs and their dynamic axes        plans/, inputs.py, families.py
export   each part with `onnxpass.export`                      parts.py, patches.py
rewrite  form functions, optimize, run the user's passes       pipelines.py
verify   drive the parts as a user would, against PyTorch      verification.py
save     the parts, with the config and the tokenizer          side_files.py
"""

from onnxpass.lazy import require

require("transformers", extra="hf", purpose="exporting a Hugging Face model")

from onnxpass.exporter.hf.api import export_pretrained  # noqa: E402

__all__ = ["export_pretrained"]
