"""What the engine runs: steps, most of which are a table of rules."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import onnx_ir as ir

from onnxpass.analysis.shapes.facts import UnknownError
from onnxpass.rewrite.rewriter import Rewriter

Rule = Callable[[Rewriter, ir.Node], bool]


class Step:
    """One kind of rewrite. An instance serves one run. Each method returns how much it changed."""

    name: ClassVar[str]
    notes: tuple[str, ...] = ()

    def start_round(self, rewriter: Rewriter) -> int:
        return 0

    def rewrite(self, rewriter: Rewriter, node: ir.Node) -> bool:
        return False

    def end_round(self, rewriter: Rewriter) -> int:
        return 0

    def conclude(self, rewriter: Rewriter) -> int:
        """Called after a round that changed nothing, when the facts describe the final model."""
        return 0


class RuleStep(Step):
    """Tries the rules for a known op in order. A rule that raises `UnknownError` does not apply."""

    rules: Mapping[str, tuple[Rule, ...]]

    def rewrite(self, rewriter: Rewriter, node: ir.Node) -> bool:
        rules = self.rules.get(node.op_type, ())
        for rule in rules if rules and rewriter.understands(node) else ():
            try:
                if rule(rewriter, node):
                    return True
            except UnknownError:
                continue
        return False
