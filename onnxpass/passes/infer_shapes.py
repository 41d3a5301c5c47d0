"""The `infer-shapes` pass, which writes what `graph/inference.py` finds into the model."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.dims import Dim, dim_text
from onnxpass.ops.shapes.facts import Fact
from onnxpass.rewrite.driver import RewriteReport, RewriteStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter


class InferShapes(Pass, built_in=True):
    """Annotate values with types and shapes, carrying symbolic sizes through shape arithmetic.

    Example:
        passes.InferShapes()(model)
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Annotate()])


class Annotate(RewriteStep):
    """The step that annotates all values, once the other steps have finished."""

    name = "infer-shapes"

    def conclude(self, rewriter: FullRewriter) -> int:
        nodes = all_nodes(rewriter.model)
        return sum(annotate(value, rewriter.fact(value)) for node in nodes for value in node.outputs)


def annotate(value: ir.Value, fact: Fact) -> bool:
    """Give the value the inferred dtype and shape, and return whether its declaration changed."""
    if fact.dtype is None or not value.name:
        return False
    was_untyped = value.type is None
    value.type = value.type or ir.TensorType(fact.dtype)
    is_reshaped = fact.shape is not None and _annotate_shape(value, fact.shape)
    return is_reshaped or was_untyped


def _annotate_shape(value: ir.Value, inferred: Sequence[Dim]) -> bool:
    declared = value.shape
    if declared is None or len(declared) != len(inferred):
        value.shape = ir.Shape([_merged(None, dim) for dim in inferred])
        return True
    old = [dim if isinstance(dim, int) else dim.value for dim in declared]
    new = [_merged(*pair, is_output=value.is_graph_output()) for pair in zip(old, inferred, strict=True)]
    if new != old:
        value.shape = ir.Shape(new, [declared.get_denotation(axis) for axis in range(len(new))])
    return new != old


def _merged(declared: int | str | None, found: Dim, *, is_output: bool = False) -> int | str | None:
    """Return the size to declare for one axis.

    An inferred number always wins. An inferred formula fills a gap, and replaces an inner value's declared
    number, which may be stale. A declared name stays.
    """
    if isinstance(found, int):
        return found
    if declared is None or (isinstance(declared, int) and not is_output):
        return dim_text(found) or declared
    return declared
