"""The step that folds: which nodes, at what price, under what names."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.constants import HELD_BECAUSE, constant_value, is_constant_node
from onnxpass.graph.purity import is_random
from onnxpass.graph.values import has_one_reader, is_needed, is_scalar_or_sizes, uses_of
from onnxpass.graph.walking import subgraphs
from onnxpass.ops.evaluation.evaluate import evaluate
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.evaluation.limits import check_operation
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, known
from onnxpass.ops.traits import VIEWS, is_standard_op
from onnxpass.ops.versions import is_known
from onnxpass.passes.fold_constants.boundary import Boundaries
from onnxpass.passes.fold_constants.branches import resolve_branch
from onnxpass.passes.fold_constants.growth import Budget, growth_of, readers_that_replace
from onnxpass.rewrite.driver import Step
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import Peers

_QUANTIZATION = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
_MAX_HANDOVERS = 16


class Folder(Step):
    name = "fold-constants"

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._reasons: dict[ir.Node, str] = {}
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
        self._first_of_twins: dict[Hashable, Sequence[ir.Value]] = {}
        return 0

    def end_round(self, rewriter: FullRewriter) -> int:
        if not rewriter.model.functions:
            return 0
        return Boundaries(rewriter, self._budget, self._name_after, self._reasons.__setitem__).fold()

    def rewrite(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        if is_constant_node(node) or node.op_identifier() in rewriter.model.functions:
            return False
        if node.op_type == "If" and rewriter.understands(node):
            return resolve_branch(rewriter, node)
        results = [rewriter.fact(value) for value in node.outputs]
        if _is_target_that_must_be_computed(rewriter, node, results):
            self._reasons[node] = "a constant target may not have both 0 and -1"
            return False
        if self._fold_sizes(rewriter, node, results):
            return True
        operands = [value for value in node.inputs if value is not None]
        if node.op_type == "CastLike" and rewriter.understands(node) and rewriter.fact(operands[1]).dtype:
            del operands[1]
        for value in operands:
            if rewriter.fact(value).tensor is None and not value.is_initializer():
                return False
        try:
            _check_allowed(rewriter, node, operands)
            if not all(rewriter.can_store(node, result.dtype) for result in results):
                raise SkippedError(f"a Constant of opset {rewriter.opset} holds only floats")
            return self._fold(rewriter, node, results)
        except SkippedError as reason:
            self._reasons[node] = str(reason)
            return False

    def _fold_sizes(self, rewriter: FullRewriter, node: ir.Node, results: Sequence[Fact]) -> bool:
        """Inference has already computed short integer results, also from a partly dynamic shape."""
        items = as_ints(results[0].items) if len(results) == 1 else None
        if (
            items is None
            or not rewriter.can_store(node, results[0].dtype)
            or not rewriter.purity.is_pure(node)
        ):
            return False
        (dtype, shape, *_), name = results[0], f"{node.outputs[0].name}_folded"
        array = np.array(items, known(dtype).numpy()).reshape(known(as_ints(shape)))
        return rewriter.replace_by_constants(node, [ir.Tensor(array)], [name])

    def _fold(self, rewriter: FullRewriter, node: ir.Node, results: Sequence[Fact]) -> bool:
        if node.op_type == "Identity" and not node.outputs[0].is_graph_output():
            return rewriter.replace(node, [known(node.inputs[0])])
        op = rewriter.operation(node)
        if node.op_type == "CastLike":
            op = op._replace(operands=[op.operands[0], Fact(op.dtype(1), ())])
        check_operation(op, results)
        if node in self._failures:
            raise SkippedError(self._failures[node])
        source = _weight_among(rewriter, node.inputs[: 1 if node.op_type == "CastLike" else None])
        twins = self._twins_key(rewriter, node, source)
        if twins in self._first_of_twins and all(map(rewriter.pruner.is_alive, self._first_of_twins[twins])):
            return rewriter.replace(node, self._first_of_twins[twins])
        tensors = self._evaluate(rewriter, node, op, results, is_paid_for=twins is not None)
        names = [self._name_after(source, node) if source else f"{v.name}_folded" for v in node.outputs]
        if twins is None or rewriter.root is not rewriter.model.graph:
            return rewriter.replace_by_constants(node, tensors, names)
        stored = [rewriter.constant(tensor, name=name) for tensor, name in zip(tensors, names, strict=True)]
        self._first_of_twins[twins] = stored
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

    def _twins_key(self, rewriter: FullRewriter, node: ir.Node, weight: ir.Value | None) -> Hashable | None:
        """If the node is one of several readers that together replace a weight, what its equals share."""
        if weight is None or not weight.is_initializer():
            return None
        if weight not in self._replacing and not has_one_reader(weight):
            self._replacing[weight] = readers_that_replace(rewriter, weight)
        signature = self._replacing.get(weight, {}).get(node)
        return None if signature is None else (weight, signature)

    def _name_after(self, source: ir.Value, node: ir.Node) -> str:
        """`fc.weight_transpose`. However long a chain is, only its last op is named."""
        stem = self._stems.get((source.name or "").rstrip("_0123456789"), source.name or "constant")
        name = f"{stem}_{node.op_type.lower()}"
        self._stems[name] = stem
        return name


def _check_allowed(rewriter: FullRewriter, node: ir.Node, operands: Sequence[ir.Value]) -> None:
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
    for value in operands:
        if constant_value(value) is None:
            raise SkippedError(value.meta.get(HELD_BECAUSE, "a caller can override its operand"))
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        raise SkippedError("each call sets its attribute")
    if subgraphs(node):
        raise SkippedError("has a subgraph")


def _is_target_that_must_be_computed(rewriter: FullRewriter, node: ir.Node, results: Sequence[Fact]) -> bool:
    """onnxruntime runs a Reshape with `allowzero` to [0, -1], but rejects such a constant when it loads."""
    items = as_ints(results[0].items) if results else None
    if not items or 0 not in items or -1 not in items:
        return False
    values = [node.outputs[0]]
    for value in itertools.islice(values, _MAX_HANDOVERS):
        for reader, index in uses_of(value):
            if (function := rewriter.model.functions.get(reader.op_identifier())) is not None:
                values.extend(function.inputs[index : index + 1])
            elif reader.op_type == "Reshape" and index == 1:
                if (flag := reader.attributes.get("allowzero")) is not None and flag.value != 0:
                    return True
            elif reader.op_type in (*VIEWS, "Cast", "CastLike", "Concat", "Identity"):
                values.extend(reader.outputs)
    return False


def _weight_among(rewriter: FullRewriter, values: Sequence[ir.Value | None]) -> ir.Value | None:
    """The largest operand that is not a literal."""
    tensors = {value: known(rewriter.fact(value).tensor) for value in values if value is not None}
    sizes = {value: tensor.size for value, tensor in tensors.items() if not is_scalar_or_sizes(tensor)}
    return max(sizes, key=sizes.__getitem__, default=None)
