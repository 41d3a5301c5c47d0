"""The passes. Each takes an `onnx_ir.Model`, changes it in place, and returns a result with a report."""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names
from onnxpass.passes.catalog import CATALOG

if TYPE_CHECKING:
    from onnxpass.framework.adapters import as_pass
    from onnxpass.framework.base import Pass, Report, Result
    from onnxpass.framework.traits import Goal, Loss
    from onnxpass.passes.add_outputs import AddOutputs
    from onnxpass.passes.as_plugin import AsPlugin
    from onnxpass.passes.convert_opset import ConvertOpset
    from onnxpass.passes.convert_precision import ConvertPrecision
    from onnxpass.passes.find_blocks import FindBlocks
    from onnxpass.passes.fold_constants import FoldConstants
    from onnxpass.passes.fuse import Fuse
    from onnxpass.passes.fuse_chains import FuseChains
    from onnxpass.passes.fuse_convolutions import FuseConvolutions
    from onnxpass.passes.infer_shapes import InferShapes
    from onnxpass.passes.inline_functions import InlineFunctions
    from onnxpass.passes.keep_outputs import KeepOutputs
    from onnxpass.passes.merge_duplicates import MergeDuplicates
    from onnxpass.passes.merge_functions import MergeFunctions
    from onnxpass.passes.optimize import Optimize
    from onnxpass.passes.quantize import Quantize
    from onnxpass.passes.remove_dead_code import RemoveDeadCode
    from onnxpass.passes.remove_no_ops import RemoveNoOps
    from onnxpass.passes.rename import Rename
    from onnxpass.passes.repack import Repack
    from onnxpass.passes.replace_function import ReplaceFunction
    from onnxpass.passes.restore_names import RestoreNames
    from onnxpass.passes.roll import Roll
    from onnxpass.passes.set_dims import SetDims
    from onnxpass.passes.strip_metadata import StripMetadata
    from onnxpass.passes.target import Target
    from onnxpass.passes.to_functions import ToFunctions
    from onnxpass.passes.unroll import Unroll

__all__ = [
    "AddOutputs",
    "AsPlugin",
    "ConvertOpset",
    "ConvertPrecision",
    "FindBlocks",
    "FoldConstants",
    "Fuse",
    "FuseChains",
    "FuseConvolutions",
    "Goal",
    "InferShapes",
    "InlineFunctions",
    "KeepOutputs",
    "Loss",
    "MergeDuplicates",
    "MergeFunctions",
    "Optimize",
    "Pass",
    "Quantize",
    "RemoveDeadCode",
    "RemoveNoOps",
    "Rename",
    "Repack",
    "ReplaceFunction",
    "Report",
    "RestoreNames",
    "Result",
    "Roll",
    "SetDims",
    "StripMetadata",
    "Target",
    "ToFunctions",
    "Unroll",
    "as_pass",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__,
        dict.fromkeys(("Pass", "Report", "Result"), "framework.base")
        | dict.fromkeys(("Goal", "Loss"), "framework.traits")
        | {"as_pass": "framework.adapters"}
        | {entry.class_name: f"passes.{entry.module}" for entry in CATALOG.values()},
        root="onnxpass",
    )
