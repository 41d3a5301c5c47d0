"""The programs that load a model. Each is one `Consumer`, listed in `catalog.py`.

The names in `__all__` are public, for those who define a target of their own.
"""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names

if TYPE_CHECKING:
    from onnxpass.framework.consumer import Consumer, Faults, OpForm
    from onnxpass.framework.export_folder import ExportFolder, Pretrained
    from onnxpass.targets.onnxruntime import OnnxRuntime

__all__ = ["Consumer", "ExportFolder", "Faults", "OnnxRuntime", "OpForm", "Pretrained"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__,
        dict.fromkeys(("Consumer", "Faults", "OpForm"), "framework.consumer")
        | dict.fromkeys(("ExportFolder", "Pretrained"), "framework.export_folder")
        | {"OnnxRuntime": "targets.onnxruntime"},
        root="onnxpass",
    )
