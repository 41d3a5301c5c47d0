"""The `merge-duplicates` pass: common subexpression elimination.

A *literal* is a constant scalar or a short list of axes or sizes. Equal literals are merged. Other constants
are weights, which stay apart even if they are equal.
"""

from collections.abc import Hashable

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.constants import is_constant_node, tensor_key
from onnxpass.graph.fingerprints import node_key
from onnxpass.graph.values import is_scalar_or_sizes
from onnxpass.graph.walking import subgraphs
from onnxpass.ops.shapes.facts import Fact
from onnxpass.rewrite.driver import RewriteReport, RewriteStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors.files import SparseTensor

# A quantized graph repeats these on purpose, so that a runtime can fuse each with its own consumer.
_KEPT_APART = ("DequantizeLinear", "QuantizeLinear", "Identity")


class MergeDuplicates(Pass, built_in=True):
    """Merge common subexpressions, equal literals, and sizes that are computed in different ways.

    Random ops, unknown ops and quantizing ops are never merged.

    Example:
        passes.MergeDuplicates()(model)  # Add(Relu(x), Relu(x)) keeps one Relu.
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Duplicates()])


class Duplicates(RewriteStep):
    """The step that replaces a node by the first equal one in its graph."""

    name = "merge-duplicates"

    def start_round(self, rewriter: FullRewriter) -> int:
        self._nodes: dict[Hashable, ir.Node] = {}
        self._sizes: dict[tuple[ir.Graph | None, Fact], ir.Value] = {}
        self._literals: dict[Hashable, ir.Value] = {}
        self._keys: dict[ir.Value, Hashable] = {}
        self._from_inputs: set[ir.Value] = set()
        for value in rewriter.model.graph.initializers.values():
            if _literal_in(rewriter, value) is not None:
                rewriter.offer_initializer(value)
        return 0

    def rewrite(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        if is_constant_node(node) and (tensor := rewriter.fact(node.outputs[0]).tensor) is not None:
            return self._merge_constant(rewriter, node, tensor)
        if node.op_type in _KEPT_APART or subgraphs(node) or not rewriter.purity.is_pure(node):
            return False
        return self._merge_size(rewriter, node) or self._merge_node(rewriter, node)

    def _merge_constant(self, rewriter: FullRewriter, node: ir.Node, tensor: ir.TensorProtocol) -> bool:
        """Turn a Constant of the main graph into an initializer. Elsewhere, merge equal literals."""
        (value,) = node.outputs
        # A sparse Constant gives a dense tensor, but a sparse initializer has a type that no op takes.
        if value.is_graph_output() or isinstance(tensor, SparseTensor):
            return False
        if node.graph is rewriter.model.graph:
            return rewriter.replace_by_constants(node, [tensor], [value.name or "constant"])
        key = (node.graph, tensor_key(tensor) if is_scalar_or_sizes(tensor) else value)
        first = self._literals.setdefault(key, value)
        if not rewriter.pruner.is_alive(first):
            first = self._literals[key] = value
        return first is not value and rewriter.replace(node, [first])

    def _merge_node(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        """Replace the node by an earlier one with the same op, attributes and operands."""
        operands = tuple(self._key_of(rewriter, value) for value in node.inputs)
        key = (node.graph, node_key(node), operands)
        first = self._nodes.setdefault(key, node)
        if first in rewriter.pruner.removed:
            first = self._nodes[key] = node
        return first is not node and rewriter.replace(node, first.outputs)

    def _key_of(self, rewriter: FullRewriter, value: ir.Value | None) -> Hashable:
        """Return what identifies an operand: a literal's content, or else the value itself."""
        if value is not None and value not in self._keys:
            tensor = _literal_in(rewriter, value)
            self._keys[value] = value if tensor is None else tensor_key(tensor)
        return None if value is None else self._keys[value]

    def _merge_size(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        """Replace a computed size by an earlier value that inference shows to be equal.

        Only sizes that derive from the graph's inputs are reused. Any other would tie one layer to another.
        """
        if len(node.outputs) != 1 or node.domain:
            return False
        (value,) = node.outputs
        fact = rewriter.fact(value)
        if fact.items is None:
            return False
        key = (node.graph, fact)
        first = self._sizes.get(key)
        if first is not None and rewriter.pruner.is_alive(first):
            return first is not value and rewriter.replace(node, [first])
        operands = filter(None, node.inputs)
        if all(v in self._from_inputs or v.is_graph_input() or rewriter.fact(v).tensor for v in operands):
            self._from_inputs.add(value)
            self._sizes[key] = value
        return False


def _literal_in(rewriter: FullRewriter, value: ir.Value) -> ir.TensorProtocol | None:
    tensor = rewriter.fact(value).tensor
    return tensor if tensor is not None and is_scalar_or_sizes(tensor) else None
