"""How many bytes a fold adds to the model, and the budget that limits them."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import constant_value, tensor_key
from onnxpass.graph.fingerprints import node_key
from onnxpass.graph.inference import infer_operation
from onnxpass.graph.ir_private import uses_of
from onnxpass.graph.values import is_scalar_or_sizes
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.shapes.facts import Fact
from onnxpass.ops.traits import SELECTS, VIEWS
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors.files import SparseTensor

# The model records what was spent once the limit has stopped a fold, or a second run would spend it again.
SPENT = "onnxpass.folded_growth"

# About what a node takes in the file, so that folding a scalar or a shape is free.
_NODE_BYTES = 64
_TOO_MUCH = "would exceed max_growth"
_SELECTS_OR_PERMUTES = (*VIEWS, *SELECTS, "Transpose")


class GrowthBudget:
    """The bytes that folding may still add. The checks raise `SkippedError` for a fold that does not fit."""

    def __init__(self, model: ir.Model, limit: int) -> None:
        recorded = model.metadata_props.get(SPENT, "")
        self._earlier = int(recorded) if recorded.isdecimal() and len(recorded) < 20 else 0
        self._limit = limit
        self.spent = 0
        self.start_round()

    def start_round(self) -> None:
        self._is_exhausted = False
        # For each group of peers, what is still set aside for it, or None if it was refused.
        self._shares: dict[Hashable, int | None] = {}
        self._set_aside = 0

    def check(self, growth: int) -> None:
        if growth > 0 and self._earlier + self.spent + self._set_aside + growth > self._limit:
            self._is_exhausted |= growth <= self._limit
            raise SkippedError(_TOO_MUCH)

    def check_group(self, growth: int, group: Hashable, members: int) -> None:
        """Reserve room for the same fold in all layers at once, so that it happens in all or in none."""
        if group not in self._shares:
            self._shares[group] = None
            self.check(growth * members)
            self._shares[group] = growth * members
            self._set_aside += growth * members
        if (share := self._shares[group]) is None:
            raise SkippedError(_TOO_MUCH)
        self._shares[group] = max(share - growth, 0)
        self._set_aside -= min(share, growth)
        self.check(growth)

    def spend(self, growth: int) -> None:
        """Add a fold's growth to the spent bytes. Negative growth lowers them, but not below zero."""
        self.spent = max(self.spent + growth, 0)

    def record(self, model: ir.Model) -> None:
        """Write the spent bytes into the model's metadata, if the limit stopped a fold."""
        if self._is_exhausted and self.spent:
            model.metadata_props[SPENT] = str(self._earlier + self.spent)


def constant_bytes(fact: Fact) -> int:
    """Return the bytes that a constant takes in the file. A sparse one stores only its values."""
    return fact.tensor.values.nbytes if isinstance(fact.tensor, SparseTensor) else fact.nbytes or 0


def growth_of(node: ir.Node, operands: Sequence[Fact | None], results: Sequence[Fact]) -> int:
    """Return the bytes of the node's results, less those of the node and of constants that only it uses."""
    freed = {
        value: constant_bytes(fact)
        for value, fact in dict(zip(node.inputs, operands, strict=True)).items()
        if value is not None
        and fact is not None
        and fact.tensor is not None
        and _is_only_consumer(node, value)
    }
    return sum(result.nbytes or 0 for result in results) - sum(freed.values()) - _NODE_BYTES


def _is_only_consumer(node: ir.Node, value: ir.Value) -> bool:
    return not value.is_graph_output() and all(consumer is node for consumer, _ in uses_of(value))


def rearrangement_key(node: ir.Node) -> Hashable | None:
    """Return a key that is equal for nodes that rearrange their first operand alike, else None."""
    if (
        node.domain
        or node.op_type not in _SELECTS_OR_PERMUTES
        or any(a.is_ref() for a in node.attributes.values())
    ):
        return None
    arguments = [None if value is None else constant_value(value) for value in node.inputs[1:]]
    if any(tensor is None or not is_scalar_or_sizes(tensor) for tensor in arguments):
        return None
    keys = tuple(tensor_key(tensor) for tensor in arguments if tensor is not None)
    return node_key(node), keys


def replacing_consumers(rewriter: FullRewriter, weight: ir.Value) -> dict[ir.Node, Hashable]:
    """Return the weight's consumers with their `rearrangement_key`, if folding them all adds no bytes.

    That is so when a fused weight is sliced into its parts, or each use of a shared layer transposes it.
    """
    if weight.is_graph_output():
        return {}
    keys: dict[ir.Node, Hashable] = {}
    sizes: dict[Hashable, int] = {}
    for node, index in uses_of(weight):
        keys[node] = key = rearrangement_key(node)
        if index or key is None or any(value.is_graph_output() for value in node.outputs):
            return {}
        if key not in sizes:
            results = [fact.nbytes for fact in infer_operation(rewriter.operation(node))]
            if not results or None in results:
                return {}
            sizes[key] = sum(filter(None, results))
    return keys if sum(sizes.values()) <= constant_bytes(rewriter.fact(weight)) else {}
