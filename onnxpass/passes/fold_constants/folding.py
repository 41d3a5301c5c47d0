"""The folding step: which nodes it folds, what that costs, and how the results are named."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.constants import HELD_BECAUSE, constant_value, is_constant_node
from onnxpass.graph.ir_private import uses_of
from onnxpass.graph.purity import is_random
from onnxpass.graph.values import has_one_consumer, is_needed, is_scalar_or_sizes
from onnxpass.graph.walking import subgraphs
from onnxpass.ops.evaluation.evaluate import evaluate
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.evaluation.limits import check_operation
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, known
from onnxpass.ops.traits import VIEWS, is_standard_op
from onnxpass.ops.versions import is_known
from onnxpass.passes.fold_constants.across_calls import CallFolding
from onnxpass.passes.fold_constants.branches import resolve_branch
from onnxpass.passes.fold_constants.growth import GrowthBudget, growth_of, replacing_consumers
from onnxpass.rewrite.driver import RewriteStep
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import Peers

_QUANTIZATION = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
# How many values are followed from a folded size in search of a Reshape.
_MAX_FOLLOWED = 16


class Folding(RewriteStep):
    """The step that replaces nodes whose operands are constant by their results."""

    name = "fold-constants"

    def __init__(self, budget: GrowthBudget) -> None:
        self._budget = budget
        self._reasons: dict[ir.Node, str] = {}
        # The nodes whose evaluation failed, which later rounds do not try again.
        self._failures: dict[ir.Node, str] = {}
        # For the name of a folded weight, the name of the weight that it started from.
        self._stems: dict[str, str] = {}

    @property
    def skipped(self) -> dict[str, int]:
        """The nodes left in the model though their operands are constant, by op and reason."""
        left = Counter(f"{n.op_type}: {why}" for n, why in self._reasons.items() if n.graph is not None)
        return dict(sorted(left.items()))

    def start_round(self, rewriter: FullRewriter) -> int:
        self._reasons.clear()
        self._budget.start_round()
        self._peers = Peers()
        self._replacing: dict[ir.Value, dict[ir.Node, Hashable]] = {}
        # The stored results of a rearrangement of a weight, for its other consumers that do the same.
        self._shared_results: dict[Hashable, Sequence[ir.Value]] = {}
        return 0

    def end_round(self, rewriter: FullRewriter) -> int:
        if not rewriter.model.functions:
            return 0
        return CallFolding(rewriter, self._budget, self._name_after, self._reasons.__setitem__).fold()

    def rewrite(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        if is_constant_node(node) or node.op_identifier() in rewriter.model.functions:
            return False
        if node.op_type == "If" and rewriter.understands(node):
            return resolve_branch(rewriter, node)
        results = [rewriter.fact(value) for value in node.outputs]
        if _is_unloadable_target(rewriter, node, results):
            self._reasons[node] = "a constant target may not have both 0 and -1"
            return False
        if self._fold_sizes(rewriter, node, results):
            return True
        operands = _stored_operands(rewriter, node)
        if operands is None:
            return False
        try:
            _check_op(rewriter, node)
            _check_operands_and_results(rewriter, node, operands, results)
            return self._fold(rewriter, node, results)
        except SkippedError as reason:
            self._reasons[node] = str(reason)
            return False

    def _fold_sizes(self, rewriter: FullRewriter, node: ir.Node, results: Sequence[Fact]) -> bool:
        """Fold a short integer result that inference has computed, also from a partly dynamic shape."""
        items = as_ints(results[0].items) if len(results) == 1 else None
        if (
            items is None
            or not rewriter.can_store(node, results[0].dtype)
            or not rewriter.purity.is_pure(node)
        ):
            return False
        dtype, shape, *_ = results[0]
        name = f"{node.outputs[0].name}_folded"
        array = np.array(items, known(dtype).numpy()).reshape(known(as_ints(shape)))
        return rewriter.replace_by_constants(node, [ir.Tensor(array)], [name])

    def _fold(self, rewriter: FullRewriter, node: ir.Node, results: Sequence[Fact]) -> bool:
        """Replace the node by its computed results, or raise `SkippedError`."""
        if node.op_type == "Identity" and not node.outputs[0].is_graph_output():
            return rewriter.replace(node, [known(node.inputs[0])])
        op = rewriter.operation(node)
        if node.op_type == "CastLike":
            op = op._replace(operands=[op.operands[0], Fact(op.dtype(1), ())])
        check_operation(op, results)
        if node in self._failures:
            raise SkippedError(self._failures[node])
        source = _weight_among(rewriter, node.inputs[: 1 if node.op_type == "CastLike" else None])
        sharing_key = self._sharing_key(rewriter, node, source)
        earlier = self._shared_results.get(sharing_key)
        if earlier is not None and all(map(rewriter.pruner.is_alive, earlier)):
            return rewriter.replace(node, earlier)
        tensors = self._evaluate(rewriter, node, op, results, is_paid_for=sharing_key is not None)
        names = [self._name_after(source, node) if source else f"{v.name}_folded" for v in node.outputs]
        if sharing_key is None or rewriter.root is not rewriter.model.graph:
            return rewriter.replace_by_constants(node, tensors, names)
        stored = [rewriter.constant(tensor, name=name) for tensor, name in zip(tensors, names, strict=True)]
        self._shared_results[sharing_key] = stored
        rewriter.replace(node, stored)
        rewriter.pruner.release(stored)
        return True

    def _evaluate(
        self,
        rewriter: FullRewriter,
        node: ir.Node,
        op: Operation,
        results: Sequence[Fact],
        *,
        is_paid_for: bool,
    ) -> list[ir.TensorProtocol]:
        """Compute the node's results, and charge the budget unless a weight that goes pays for them."""

        def growth(facts: Sequence[Fact]) -> int:
            kept = [fact for fact, value in zip(facts, node.outputs, strict=True) if is_needed(value)]
            return 0 if is_paid_for else growth_of(node, op.operands, kept)

        if (expected := growth(results)) > 0:
            self._budget.check_group(expected, *self._peers.group_of(node, rewriter.root))
        try:
            tensors = evaluate(op, results)
        except SkippedError as reason:
            self._failures[node] = str(reason)
            raise
        grown = growth([Fact.of_tensor(tensor) for tensor in tensors])
        self._budget.check(grown)
        self._budget.spend(grown)
        return tensors

    def _sharing_key(self, rewriter: FullRewriter, node: ir.Node, weight: ir.Value | None) -> Hashable | None:
        """Return a key for how the node rearranges a weight, if folding all its consumers frees it."""
        if weight is None or not weight.is_initializer():
            return None
        if weight not in self._replacing and not has_one_consumer(weight):
            self._replacing[weight] = replacing_consumers(rewriter, weight)
        key = self._replacing.get(weight, {}).get(node)
        return None if key is None else (weight, key)

    def _name_after(self, source: ir.Value, node: ir.Node) -> str:
        """Return a name such as `fc.weight_transpose`. Of a chain of folds, only the last op is named."""
        stem = self._stems.get((source.name or "").rstrip("_0123456789"), source.name or "constant")
        name = f"{stem}_{node.op_type.lower()}"
        self._stems[name] = stem
        return name


def _stored_operands(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value] | None:
    """Return the operands whose elements the node needs, or None unless all are constants or initializers."""
    operands = [value for value in node.inputs if value is not None]
    if node.op_type == "CastLike" and rewriter.understands(node) and rewriter.fact(operands[1]).dtype:
        del operands[1]
    for value in operands:
        if rewriter.fact(value).tensor is None and not value.is_initializer():
            return None
    return operands


def _check_op(rewriter: FullRewriter, node: ir.Node) -> None:
    """Raise `SkippedError` for an op that is never folded."""
    if node.domain or not is_standard_op(node.domain, node.op_type):
        raise SkippedError("unknown op")
    if not is_known(node.op_type, rewriter.opset):
        raise SkippedError(f"not known in opset {rewriter.opset}")
    if not rewriter.understands(node):
        raise SkippedError("does not fit its schema")
    if is_random(node):
        raise SkippedError("random")
    if node.op_type in _QUANTIZATION:
        raise SkippedError("keeps a weight quantized")


def _check_operands_and_results(
    rewriter: FullRewriter, node: ir.Node, operands: Sequence[ir.Value], results: Sequence[Fact]
) -> None:
    """Raise `SkippedError` if the results can differ between runs or calls, or cannot be stored."""
    for value in operands:
        if constant_value(value) is None:
            raise SkippedError(value.meta.get(HELD_BECAUSE, "a caller can override its operand"))
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        raise SkippedError("each call sets its attribute")
    if subgraphs(node):
        raise SkippedError("has a subgraph")
    if not all(rewriter.can_store(node, result.dtype) for result in results):
        raise SkippedError(f"a Constant of opset {rewriter.opset} holds only floats")


def _is_unloadable_target(rewriter: FullRewriter, node: ir.Node, results: Sequence[Fact]) -> bool:
    """Whether the node computes a target with both 0 and -1 for a Reshape with `allowzero`.

    onnxruntime runs such a Reshape, but refuses to load it if the target is a constant.
    """
    items = as_ints(results[0].items) if results else None
    if not items or 0 not in items or -1 not in items:
        return False
    values = [node.outputs[0]]
    for value in itertools.islice(values, _MAX_FOLLOWED):
        for consumer, index in uses_of(value):
            if (function := rewriter.model.functions.get(consumer.op_identifier())) is not None:
                values.extend(function.inputs[index : index + 1])
            elif consumer.op_type == "Reshape" and index == 1:
                if (flag := consumer.attributes.get("allowzero")) is not None and flag.value != 0:
                    return True
            elif consumer.op_type in (*VIEWS, "Cast", "CastLike", "Concat", "Identity"):
                values.extend(consumer.outputs)
    return False


def _weight_among(rewriter: FullRewriter, values: Sequence[ir.Value | None]) -> ir.Value | None:
    """Return the largest of these constants that is more than a scalar or a few sizes."""
    tensors = {value: known(rewriter.fact(value).tensor) for value in values if value is not None}
    sizes = {value: tensor.size for value, tensor in tensors.items() if not is_scalar_or_sizes(tensor)}
    return max(sizes, key=sizes.__getitem__, default=None)
