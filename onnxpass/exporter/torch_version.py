"""Which releases of PyTorch the exporter works with."""

import torch

from onnxpass.errors import InputError

OLDEST = "2.13"


def check_torch() -> None:
    release = tuple(int(part) for part in str(torch.__version__).split(".")[:2])
    if release < tuple(map(int, OLDEST.split("."))):
        raise InputError(
            f"exporting needs torch {OLDEST} or later, and this is {torch.__version__}; "
            "run `pip install --upgrade torch`, or export with torch.onnx.export and rewrite the file"
        )
