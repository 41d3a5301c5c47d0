"""Telling weights and embedding tables from tables of indices, masks and angles."""

import numpy as np

from onnxpass.graph.dataflow import OUTSIDE, Op
from onnxpass.passes.activations import SHAPE_OPS, Activations, are_whole_numbers, sample_of
from onnxpass.passes.quantize.sites import Site

# What else may read an embedding: pooling, the parts of a norm, recurrent layers, and the model's caller.
_OTHER_READERS = frozenset(
    {"GRU", "LSTM", "LpNormalization", "Pow", "RNN", "ReduceL2", "ReduceSum", "ReduceSumSquare", OUTSIDE}
)
_SOFTMAXES = ("LogSoftmax", "Softmax")
_HIGHEST_FILL = -5000


class Tables:
    """Judges each site by what becomes of its result.

    An embedding is scaled, added to, normalized or projected, and its rows reach a layer's data or an output.
    """

    def __init__(self, activations: Activations) -> None:
        self._activations, flow = activations, activations.flow
        self._ops = {op.node: op for op in flow.ops}
        readers = [(op, at) for found in flow.consumers.values() for op, at in found]
        misused = (op.inputs[at] for op, at in readers if not self._may_read_an_embedding(op, at))
        self._misused = flow.upstream(filter(None, misused), self._hands_on)
        taken = (op.inputs[at] for op, at in readers if self._takes_data(op, at))
        self._taken = flow.upstream(
            filter(None, taken),
            lambda op, at: (
                activations.carries(op, at) and op.op_type not in _SOFTMAXES and op not in activations.layers
            ),
        )

    def objection(self, site: Site) -> str | None:
        """Return why the site's matrix is no weight and no embedding, if it is not."""
        op = self._ops[site.node]
        if op in self._activations.exact:
            return "its results become angles, indices or divisors"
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

    def _takes_data(self, op: Op, index: int) -> bool:
        if op.op_type == OUTSIDE or op in self._activations.normalizers:
            return True
        if op.op_type.endswith("Attention"):  # Its other operands are masks, biases and rotary tables.
            return index < 3
        is_norm = op.op_type.endswith("Normalization")
        return (
            is_norm or op in self._activations.layers or (op.op_type in ("GRU", "LSTM", "RNN") and index == 0)
        )

    def _may_read_an_embedding(self, op: Op, index: int) -> bool:
        if self._takes_data(op, index) or self._hands_on(op, index) or op.op_type in (*SHAPE_OPS, "CastLike"):
            return True
        if op.op_type == "Mul":
            return op.inputs[0] is op.inputs[1]
        if op.op_type == "RotaryEmbedding":
            return index == 0
        return op.op_type in _OTHER_READERS or self._activations.is_between_layers(op)
