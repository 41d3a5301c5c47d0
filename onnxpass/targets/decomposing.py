"""Replacing an op that a consumer gets wrong by the simpler ops that define it."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxpass.ops.shapes.facts import UnknownError, require
from onnxpass.opsets.expansions import EXPANSIONS
from onnxpass.opsets.schemas import NoPathError
from onnxpass.rewrite.driver import RuleStep
from onnxpass.rewrite.full_rewriter import FullRewriter


def decompose(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace the node by its expansion, or raise `UnknownError` if this form of it has none."""
    first_opset, expansion = EXPANSIONS[node.op_type]
    require(rewriter.opset >= first_opset)
    try:
        return rewriter.replace(node, expansion(rewriter, node))
    except NoPathError:
        raise UnknownError from None


class Decomposing(RuleStep):
    """Decomposes the nodes of these ops for which `when` holds."""

    name = "decompose"

    def __init__(self, op_types: Iterable[str], when: Callable[[ir.Node], bool]) -> None:
        def rule(rewriter: FullRewriter, node: ir.Node) -> bool:
            return when(node) and decompose(rewriter, node)

        self.rules = {op_type: (rule,) for op_type in op_types if op_type in EXPANSIONS}
