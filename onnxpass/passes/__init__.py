"""The passes. Each takes an `onnx_ir.Model`, changes it in place, and returns a result with a report."""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names
from onnxpass.passes.catalog import CATALOG

if TYPE_CHECKING:
    from onnxpass.passes.base import Pass, Report, Result
    from onnxpass.passes.inline_functions import InlineFunctions
    from onnxpass.passes.merge_functions import MergeFunctions
    from onnxpass.passes.to_functions import ToFunctions

__all__ = [
    "InlineFunctions",
    "MergeFunctions",
    "Pass",
    "Report",
    "Result",
    "ToFunctions",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__,
        dict.fromkeys(("Pass", "Report", "Result"), "base")
        | {entry.class_name: entry.module for entry in CATALOG.values()},
    )
