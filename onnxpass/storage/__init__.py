"""Loading and saving models and their external data.

The names are imported on first use, so that the command can check its flags without importing onnx.
"""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names

if TYPE_CHECKING:
    from onnxpass.storage.read.loading import load, missing_data
    from onnxpass.storage.saving import Saved, save

__all__ = ["Saved", "load", "missing_data", "save"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {"Saved": "saving", "load": "read.loading", "missing_data": "read.loading", "save": "saving"},
    )
