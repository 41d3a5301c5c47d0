"""Export Hugging Face models to a folder of ONNX files.

`api.py` takes an export through these rooms in order, and each imports only those before it:

loading/          the model for its task, with its weights on disk and checked against its config
capture/          a plan that cuts the model into parts, and an unoptimized graph of each
rewriting/        the optimizer and the user's passes on each part, and the merging of decoders
verification.py   the parts driven as a user would drive them, and compared with PyTorch
folder/           the ONNX files, the config, the tokenizer, and whatever the target adds
"""

from onnxpass.lazy import require_package

require_package("transformers", extra="hf", purpose="exporting a Hugging Face model")

from onnxpass.exporter.hf.api import export_pretrained  # noqa: E402

__all__ = ["export_pretrained"]
