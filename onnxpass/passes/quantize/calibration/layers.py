"""A flattened copy of the model to measure on, and the way back from its nodes to sites and calls."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from onnxpass.graph.walking import all_nodes, nested_nodes, root_graphs
from onnxpass.measure.calibrate.calibrating import runnable
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.quantize.sites import OPS, Matrix, WeightSite
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors.tiles import Array

# The ops that can have a quantizer, besides those with weights.
_BETWEEN_LAYERS = ("Add", "Clip", "MaxPool", "Relu")
# An attribute that carries a node's number and that of its call through inlining.
_ORIGIN = "onnxpass_origin"
# A convolution's statistics come from at most so many windows of one sample.
_MOST_WINDOWS = 1024

# A value of the copy, and its axis of channels.
Activation = tuple[ir.Value, int]


class FlatCopy:
    """A copy of a model without functions, which knows its nodes' originals."""

    def __init__(self, model: ir.Model) -> None:
        copy = model.clone()
        originals = list(all_nodes(model))
        numbers = {node: number for number, node in enumerate(all_nodes(copy))}
        self._counts: dict[ir.Node, int] = {}
        rewriter = FullRewriter(copy)
        for root in root_graphs(copy):
            rewriter.enter(root)
            for node in nested_nodes(root):
                if not node.domain and node.op_type in (*OPS, *_BETWEEN_LAYERS):
                    self._counts[originals[numbers[node]]] = count = rewriter.count_calls()
                    marks = [[numbers[node], call] for call in range(count)]
                    mark = rewriter.attribute_per_call(marks, _ORIGIN)
                    node.attributes[_ORIGIN] = mark
        self.model = runnable(copy)
        self._copies: dict[ir.Node, dict[int, ir.Node]] = defaultdict(dict)
        for node in all_nodes(self.model):
            found = node.attributes.pop(_ORIGIN, None)
            if found is not None and node.graph is self.model.graph and not node.domain:
                number, call = found.as_ints()
                self._copies[originals[number]][call] = node

    def copies(self, node: ir.Node) -> list[ir.Node]:
        """Return the node's copy in each call, or none if any is out of sight, as in an If or a Loop."""
        found = self._copies.get(node, {})
        return [found[call] for call in range(len(found))] if len(found) == self._counts.get(node) else []

    def layers(self, sites: Sequence[WeightSite]) -> list["Layer"]:
        """Return the layers of the sites that are in sight, in the order in which they run."""
        users = Counter(matrix for site in sites for matrix in site.matrices)
        by_node = {
            node: Layer(site, call, node, is_shared=users[site.matrices[call]] > 1)
            for site in sites
            for call, node in enumerate(self.copies(site.node))
        }
        return [by_node[node] for node in self.model.graph if node in by_node]


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One site in one call.

    Attributes:
        node: Its node in the flattened copy.
        is_shared: Another site or call has the same matrix, which therefore cannot be rescaled.
    """

    site: WeightSite
    call: int
    node: ir.Node
    is_shared: bool

    @property
    def matrix(self) -> Matrix:
        return self.site.matrices[self.call]

    @property
    def is_product(self) -> bool:
        """Whether each result is a row of the matrix times a row of `input_rows`."""
        return self.node.op_type in ("Conv", "Gemm", "MatMul")

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1) if self.node.op_type == "Conv" else 1

    @property
    def kernel(self) -> tuple[int, ...]:
        """The sizes of a convolution's window. A matrix product has none."""
        return tuple(self.matrix.tensor.shape.numpy()[2:])

    @property
    def input(self) -> Activation:
        return known(self.node.inputs[1 - self.site.index]), 1 if self.kernel else -1

    @property
    def observed(self) -> tuple[ir.Node, ir.Value]:
        """A node, and its operand whose rows stand for this layer's input.

        A language model's head may get only each text's last position, which would be too few rows.
        """
        value = self.input[0]
        picker = value.producer()
        is_head = self.node.op_type == "MatMul" and self.site.index and self.output[0].is_graph_output()
        if is_head and picker is not None and picker.op_type == "GatherElements" and not picker.domain:
            rows = known(picker.inputs[0])
            has_width = rows.shape is not None and tuple(rows.shape)[2:] == self.matrix.shape[1:]
            if has_width and picker.attributes.get_int("axis") == 1:
                return picker, rows
        return self.node, value

    @property
    def output(self) -> Activation:
        return self.node.outputs[0], 1 if self.kernel else -1

    def input_rows(self, data: Array) -> Array:
        """Return the input as the rows that the matrix multiplies. Those of all groups lie side by side."""
        if self.kernel:
            return self._windows(data).astype(np.float32, copy=False)
        is_transposed = self.node.attributes.get_int("transA" if self.site.index else "transB", 0)
        axis = -1 if bool(is_transposed) != bool(self.site.index) or data.ndim == 1 else -2
        return np.moveaxis(data, axis, -1).reshape(-1, data.shape[axis]).astype(np.float32, copy=False)

    def for_weights(self, numbers: Array, rows: slice) -> Array:
        """Arrange a number for each input channel, or each column of `input_rows`, like these rows."""
        count, depth = self.matrix.shape
        by_group = numbers.repeat(self.groups * depth // len(numbers)).reshape(self.groups, depth)
        return by_group if self.groups == 1 else by_group[np.arange(count)[rows] // (count // self.groups)]

    def _windows(self, data: Array) -> Array:
        """Return a sample of the windows that a convolution sees. Automatic padding is left out."""
        rank = len(self.kernel)
        settings = self.node.attributes
        pads = settings.get_ints("pads", [0] * 2 * rank)
        dilations = settings.get_ints("dilations", [1] * rank)
        spans = [(size - 1) * step + 1 for size, step in zip(self.kernel, dilations, strict=True)]
        lacking = np.maximum(np.subtract(spans, data.shape[2:]) - pads[:rank], pads[rank:])
        padded = np.pad(data, [(0, 0), (0, 0), *zip(pads[:rank], lacking, strict=True)])
        steps = (*settings.get_ints("strides", [1] * rank), *dilations)
        windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
        windows = np.moveaxis(windows[:, :, *(slice(None, None, step) for step in steps)], 1, 1 + rank)
        places = windows.shape[: 1 + rank]
        chosen = np.random.default_rng(0).permutation(math.prod(places))[: _MOST_WINDOWS * len(data)]
        columns = math.prod(windows.shape[1 + rank :])
        return np.asarray(windows[np.unravel_index(np.sort(chosen), places)].reshape(-1, columns))
