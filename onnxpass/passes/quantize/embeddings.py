"""Telling weights and embedding tables from tables of indices, masks and angles."""

import numpy as np

from onnxpass.graph.dataflow import OUTSIDE, Op
from onnxpass.passes.quantize.gates import find_gates
from onnxpass.passes.quantize.mixtures import find_routers
from onnxpass.passes.quantize.sites import WeightSite
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.passes.rounding_safety.matrices import are_whole_numbers, sample_of
from onnxpass.passes.rounding_safety.op_kinds import SHAPE_OPS

# What else may consume an embedding: pooling, the parts of a norm, recurrent layers, and the model's caller.
_OTHER_CONSUMERS = frozenset(
    {"GRU", "LSTM", "LpNormalization", "Pow", "RNN", "ReduceL2", "ReduceSum", "ReduceSumSquare", OUTSIDE}
)
_SOFTMAXES = ("LogSoftmax", "Softmax")
# A table with a number below this is a mask.
_HIGHEST_FILL = -5000


class EmbeddingCheck:
    """Judges each site by what becomes of its result.

    An embedding is scaled, added to, normalized or projected, and its rows reach a layer's data or an output.
    """

    def __init__(self, activations: Activations) -> None:
        self._activations = activations
        flow = activations.flow
        self._ops = {op.node: op for op in flow.ops}
        self._routers = find_routers(activations)
        self._gates = find_gates(activations)
        uses = [use for found in flow.consumers.values() for use in found]
        # The values whose rows reach an op that gets no embeddings, and those that reach one that wants them.
        misused = (op.inputs[at] for op, at in uses if not self._may_consume_an_embedding(op, at))
        self._misused = flow.upstream(filter(None, misused), self._hands_on)
        taken = (op.inputs[at] for op, at in uses if self._takes_data(op, at))
        self._taken = flow.upstream(filter(None, taken), self._keeps_data)

    def objection(self, site: WeightSite) -> str | None:
        """Return why the site's matrix is no weight and no embedding, if it is not."""
        op = self._ops[site.node]
        if op in self._activations.exact:
            return "its results become angles, indices or divisors"
        if op in self._routers:
            return "it is a router, whose rounding would change its choices"
        if op in self._gates:
            return "it is a recurrence's gate, whose errors would add up over the tokens"
        if not site.is_lookup:
            return None
        if op.outputs[0] in self._misused or op.outputs[0] not in self._taken:
            return "it is a table of factors or angles, and no embedding"
        samples = [sample_of(matrix.by_rows) for matrix in site.matrices]
        if any(np.any(sample < _HIGHEST_FILL) for sample in samples):
            return "it is a table of masks"
        return "it is a table of whole numbers" if any(map(are_whole_numbers, samples)) else None

    def _hands_on(self, op: Op, index: int) -> bool:
        """Whether the op's result is still the same rows, moved or scaled."""
        is_scaled = op.op_type in ("Div", "Mul") and not self._activations.is_activation(op.inputs[1 - index])
        return (op.moves or is_scaled or op.op_type == "Neg") and self._activations.carries(op, index)

    def _keeps_data(self, op: Op, index: int) -> bool:
        """Whether the op's result is computed from this operand, with no layer or softmax in between."""
        is_barrier = op.op_type in _SOFTMAXES or op in self._activations.layers
        return not is_barrier and self._activations.carries(op, index)

    def _takes_data(self, op: Op, index: int) -> bool:
        """Whether the operand is the data of a layer or a norm, or an output of the model."""
        if op.op_type == OUTSIDE or op in self._activations.normalizers:
            return True
        if op.op_type.endswith("Attention"):  # Its other operands are masks, biases and rotary tables.
            return index < 3
        is_norm = op.op_type.endswith("Normalization")
        return (
            is_norm or op in self._activations.layers or (op.op_type in ("GRU", "LSTM", "RNN") and index == 0)
        )

    def _may_consume_an_embedding(self, op: Op, index: int) -> bool:
        if self._takes_data(op, index) or self._hands_on(op, index) or op.op_type in (*SHAPE_OPS, "CastLike"):
            return True
        if op.op_type == "Mul":
            return op.inputs[0] is op.inputs[1]
        if op.op_type == "RotaryEmbedding":
            return index == 0
        return op.op_type in _OTHER_CONSUMERS or self._activations.is_between_layers(op)
