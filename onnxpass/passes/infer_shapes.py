"""Write down the types and shapes that inference finds."""

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.dims import Dim, dim_text
from onnxpass.ops.shapes.facts import Fact
from onnxpass.rewrite.driver import RewriteReport, Step, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter


class InferShapes(Pass, built_in=True):
    """Annotate values with types and shapes, carrying symbolic sizes through shape arithmetic."""

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Annotate()])


class Annotate(Step):
    name = "infer-shapes"

    def conclude(self, rewriter: FullRewriter) -> int:
        nodes = all_nodes(rewriter.model)
        return sum(annotate(value, rewriter.fact(value)) for node in nodes for value in node.outputs)


def annotate(value: ir.Value, fact: Fact) -> bool:
    if fact.dtype is None or not value.name:
        return False
    was_typed, declared = value.type is not None, value.shape
    value.type = value.type or ir.TensorType(fact.dtype)
    if fact.shape is None:
        return not was_typed
    if declared is None or len(declared) != len(fact.shape):
        value.shape = ir.Shape([_merged(None, dim) for dim in fact.shape])
        return True
    old = [dim if isinstance(dim, int) else dim.value for dim in declared]
    new = [_merged(*pair, is_output=value.is_graph_output()) for pair in zip(old, fact.shape, strict=True)]
    if new != old:
        value.shape = ir.Shape(new, [declared.get_denotation(axis) for axis in range(len(new))])
    return new != old or not was_typed


def _merged(declared: int | str | None, found: Dim, *, is_output: bool = False) -> int | str | None:
    """The size to declare: an inferred number, else a formula for a stale number, else the old name."""
    if isinstance(found, int):
        return found
    if declared is None or (isinstance(declared, int) and not is_output):
        return dim_text(found) or declared
    return declared
