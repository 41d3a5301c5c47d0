"""Composable onnx-ir passes that rewrite ONNX models after export.

The names in ``__all__``, here and in ``passes``, ``rewrite``, ``targets`` and ``testing``, are public.
They are imported on first use, so that the command starts at once and only an export needs torch.
"""

from typing import TYPE_CHECKING

from onnxpass.errors import ExportError, InputError, OnnxPassError, PassError, VerificationError
from onnxpass.lazy import lazy_names

if TYPE_CHECKING:
    from onnxpass import passes, rewrite, targets, testing
    from onnxpass.exporter import axes_to_shapes, custom_op, export, shapes_to_axes
    from onnxpass.exporter.hf import export_pretrained
    from onnxpass.graph.constants import constant_value
    from onnxpass.inspection.diff.api import diff
    from onnxpass.inspection.summary import inspect
    from onnxpass.measure.profile.api import profile
    from onnxpass.measure.verify.baseline import verify
    from onnxpass.modules.tree import Module, module_tree
    from onnxpass.pipeline.runner import Pipeline
    from onnxpass.storage import load, save

__all__ = [
    "ExportError",
    "InputError",
    "Module",
    "OnnxPassError",
    "PassError",
    "Pipeline",
    "VerificationError",
    "axes_to_shapes",
    "constant_value",
    "custom_op",
    "diff",
    "export",
    "export_pretrained",
    "inspect",
    "load",
    "module_tree",
    "passes",
    "profile",
    "rewrite",
    "save",
    "shapes_to_axes",
    "targets",
    "testing",
    "verify",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "Module": "modules.tree",
            "Pipeline": "pipeline.runner",
            "axes_to_shapes": "exporter",
            "constant_value": "graph.constants",
            "custom_op": "exporter",
            "diff": "inspection.diff.api",
            "export": "exporter",
            "export_pretrained": "exporter.hf",
            "inspect": "inspection.summary",
            "load": "storage",
            "module_tree": "modules.tree",
            "passes": None,
            "profile": "measure.profile.api",
            "rewrite": None,
            "save": "storage",
            "shapes_to_axes": "exporter",
            "targets": None,
            "testing": None,
            "verify": "measure.verify.baseline",
        },
    )
