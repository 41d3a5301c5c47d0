"""Rewriting graphs: rules, the rewriter that they edit through, and the driver that applies them.

The names in `__all__` are public.
"""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names

if TYPE_CHECKING:
    from onnxpass.ops.declarations import declare_op
    from onnxpass.ops.shapes.facts import Fact, UnknownError
    from onnxpass.rewrite.rewriter import Rewriter
    from onnxpass.rewrite.rules import rule

__all__ = ["Fact", "Rewriter", "UnknownError", "declare_op", "rule"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "Fact": "ops.shapes.facts",
            "Rewriter": "rewrite.rewriter",
            "UnknownError": "ops.shapes.facts",
            "declare_op": "ops.declarations",
            "rule": "rewrite.rules",
        },
        root="onnxpass",
    )
