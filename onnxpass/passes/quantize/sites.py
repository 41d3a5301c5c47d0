"""Finding the ops whose weight can be quantized, and the matrix behind each in every call."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.facts import Operation, UnknownError, known, require
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors import tiles
from onnxpass.tensors.layouts import original, reshaped, transposed
from onnxpass.tensors.recipes import Tensor, cast, read, uncast
from onnxpass.tensors.tiles import SMALL_ELEMENTS

CONVOLUTIONS = ("Conv", "ConvTranspose")
OPS = ("Gather", "Gemm", "MatMul", *CONVOLUTIONS)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Matrix(NamedTuple):
    """A stored weight, and the axis along which its blocks lie, which includes a kernel's window."""

    tensor: Tensor
    axis: int

    @property
    def by_rows(self) -> Tensor:
        """The weight as [N, K], with the blocks along K."""
        return reshaped(transposed(self.tensor, self.row_order), self.shape)

    @property
    def row_order(self) -> tuple[int, ...]:
        """The permutation that puts the axis N first. It is its own inverse."""
        return 1 - self.axis, self.axis, *range(2, len(self.tensor.shape))

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes N and K."""
        sizes = self.tensor.shape.numpy()
        return sizes[1 - self.axis], self.tensor.size // sizes[1 - self.axis]


@dataclasses.dataclass
class WeightSite:
    """An operand of a node that is a weight, with the decisions about it.

    Attributes:
        index: The operand's position.
        axis: The operand's axis along which the blocks lie.
        matrices: The weight in each call of the node's function.
        bits: None if it stays as it is, for the `reason` given.
        block: How many weights share a scale, or 0 for a whole row.
        has_own_op: Whether it gets one of onnxruntime's ops.
        is_float8: Whether its 8 bits are a float.
        activation: How the node's other operand is quantized, if it is.
        bias: Then also the operand, of this node or the next, that is added to the results.
        biases: That operand in each call.
    """

    node: ir.Node
    index: int
    axis: int
    dtype: ir.DataType
    matrices: list[Matrix]
    bits: int | None = None
    reason: str = ""
    block: int = 0
    has_own_op: bool = False
    is_float8: bool = False
    activation: str | None = None
    bias: tuple[ir.Node, int] | None = None
    biases: Sequence[Tensor] = ()

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def type(self) -> str:
        return "fp8" if self.is_float8 else f"int{self.bits}"

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in CONVOLUTIONS

    @property
    def is_lookup(self) -> bool:
        return self.node.op_type == "Gather"

    def leave(self, reason: str) -> None:
        """Decide that the weight stays in floats."""
        self.bits = None
        self.reason = reason


def name_of(node: ir.Node) -> str:
    """Return what a selector calls a node that lies in no module."""
    return node.name or node.outputs[0].name or ""


def find_sites(activations: Activations, least: int = SMALL_ELEMENTS) -> list[WeightSite]:
    """Return the operands that are float matrices or kernels, and not computed from quantized ones.

    Args:
        least: The fewest elements of a weight that is no table.
    """
    rewriter = activations.rewriter
    flow = activations.flow
    codes = (v for v in activations.weights if not activations.is_real(v) and v not in flow.producers)
    dequantized = flow.downstream(codes, lambda op, _: activations.varying.isdisjoint(op.outputs))
    results = (value for op in flow.ops if op.op_type == "DequantizeLinear" for value in op.outputs)
    dequantized |= flow.downstream(results, lambda op, _: op.moves)
    sites = []
    for op in flow.ops:
        if op.op_type in OPS and dequantized.isdisjoint(op.inputs):
            node = known(op.node)
            with rewriter.at(node):
                sites += list(_sites_of(rewriter, node, SMALL_ELEMENTS if op.op_type == "Gather" else least))[
                    :1
                ]
    _tie_equal_tables(sites)
    return sites


def _sites_of(rewriter: FullRewriter, node: ir.Node, least: int) -> Iterator[WeightSite]:
    """Yield the node's operands that are float matrices of some size. A product's second comes first."""
    is_convolution = node.op_type in CONVOLUTIONS
    for index in {"Gather": (0,), "Gemm": (1, 0), "MatMul": (1, 0)}.get(node.op_type, (1,)):
        try:
            require(rewriter.understands(node))
            op = rewriter.operation(node)
            require((is_convolution or len(op.shape(index)) == 2) and op.dtype(index) in _FLOATS)
            axis = _block_axis(op, index)
            tensors = rewriter.constants(known(node.inputs[index]))
        except UnknownError:
            continue
        if all(tensor.size for tensor in tensors) and max(t.size for t in tensors) >= least:
            matrices = [Matrix(uncast(t), axis) if is_convolution else _matrix(t, axis) for t in tensors]
            yield WeightSite(node, index, axis, known(op.dtype(index)), matrices)


def _matrix(tensor: Tensor, axis: int) -> Matrix:
    source, order = original(tensor)
    return Matrix(source, order[axis])


def _block_axis(op: Operation, index: int) -> int:
    """Return the operand's axis that a product sums over, or along which a table's rows run."""
    if op.op_type == "Gather":
        return 1 - op.axis(0)
    if op.op_type in CONVOLUTIONS:
        return int(op.op_type == "Conv")
    is_transposed = op.attribute("transB" if index else "transA")
    return index if is_transposed else 1 - index


def _tie_equal_tables(sites: Sequence[WeightSite]) -> None:
    """Give sites with equal tables the same matrix. Exporters may store a tied head as a transposed copy."""
    shapes = {matrix.shape for site in sites if site.is_lookup for matrix in site.matrices}
    candidates = {
        matrix: cast(matrix.by_rows, site.dtype)
        for site in sorted(sites, key=lambda site: not site.is_lookup)
        for matrix in site.matrices
        if matrix.shape in shapes and not site.is_convolution
    }
    ties = _first_equals(candidates)
    for site in sites:
        site.matrices = [ties.get(matrix, matrix) for matrix in site.matrices]


def _first_equals(tensors: Mapping[Matrix, Tensor]) -> dict[Matrix, Matrix]:
    """Map each matrix to an earlier equal one. Only those with an equal sample are read whole."""
    counts = Counter(matrix.shape for matrix in tensors)
    firsts: dict[Hashable, Matrix] = {}
    ties = {}
    for matrix, tensor in tensors.items():
        if counts[matrix.shape] > 1:
            rows, depth = matrix.shape
            sample = read(tensor, (slice(rows // 2, rows // 2 + 1), slice(0, min(depth, 64))))
            first = firsts.setdefault((matrix.shape, sample.tobytes()), matrix)
            if first is not matrix and _are_equal(tensors[first], tensor):
                ties[matrix] = first
    return ties


def _are_equal(a: Tensor, b: Tensor) -> bool:
    shape = a.shape.numpy()
    return all(np.array_equal(read(a, box), read(b, box)) for box in tiles.boxes(shape, tiles.band(shape)))
