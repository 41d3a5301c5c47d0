"""The `inline-functions` pass. The inliner is in `rewrite/functions/inlining.py`."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.framework.options import Selectors, read_selectors
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.opsets.conversion import align
from onnxpass.rewrite.functions.inlining import find_functions, inline


@dataclasses.dataclass(frozen=True, kw_only=True)
class InlineReport(ProvedReport):
    """`inlined` counts the calls of each function that were replaced."""

    inlined: Mapping[str, int]


class InlineFunctions(Pass, built_in=True):
    """Replace calls by their bodies, and remove the functions.

    Each inlined node gets the module path of its own call. The result is proved equal to the original.

    Raises:
        InputError: A selector matches no function, or a function calls itself.

    Example:
        passes.ToFunctions(["LlamaMLP", "LlamaRMSNorm"])(model)
        passes.InlineFunctions("RMSNorm")(model)  # LlamaMLP stays a function.
    """

    select: Annotated[Selectors, "names, suffixes or globs of functions; all of them if empty"] = ()

    def call(self, model: ir.Model) -> Result[InlineReport]:
        warnings = tuple(align(model))
        with proved(model) as proof:
            patterns = read_selectors(self.select)
            chosen = find_functions(model, patterns) if patterns else list(model.functions.values())
            inlined = inline(model, chosen)
        return Result(model, bool(chosen), InlineReport(inlined=inlined, proof=proof, warnings=warnings))
