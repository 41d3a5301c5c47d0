"""Running a model in onnxruntime a piece at a time, with only that piece's weights in memory.

The main graph is cut, in its order, before each node whose weights would overfill the piece so far. The
pieces run one after the other, each in a session that is closed before the next is opened.

    Embed, Layer, Layer, Head   ->   [Embed]  [Layer]  [Layer]  [Head]
"""

import contextlib
import dataclasses
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpass import storage
from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import opset_of
from onnxpass.graph.names import Names
from onnxpass.graph.submodel import SubmodelBuilder
from onnxpass.graph.walking import operands
from onnxpass.measure.run.runtime import ModelOrPath, Runtime, RuntimeFailure, Session
from onnxpass.measure.settings import Feeds
from onnxpass.tensors.layouts import sliced

# A model with more bytes of weights runs in pieces. One node, such as a call, may overfill a piece.
WHOLE_BYTES, PIECE_BYTES = 1 << 30, 1 << 27
# When every value is observed, this bounds the activations that are in memory at once.
_OBSERVED_NODES = 96
_FIRST_OPSET_WITH_NEGATIVE_AXES = 11

Arrays = dict[ir.Value, Any]


def weight_bytes(model: ir.Model) -> int:
    return sum(v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value is not None)


def runs_in_pieces(model: ir.Model) -> bool:
    """Whether the model is large, and can be cut. A graph of one node, such as a merged decoder, cannot."""
    return weight_bytes(model) > WHOLE_BYTES and len(_Cut(model).pieces) > 1


class PiecewiseRuntime(Runtime):
    """A runtime that cuts a large model in memory into pieces. A file's weights onnxruntime maps itself."""

    @contextlib.contextmanager
    def open(self, model: ModelOrPath) -> Iterator[Session]:
        if isinstance(model, ir.Model) and runs_in_pieces(model):
            with tempfile.TemporaryDirectory(prefix="onnxpass-") as folder:
                yield _PiecewiseSession(model, self, Path(folder))
        else:
            with self.load(model) as session:
                yield session


def observe(
    runtime: Runtime,
    model: ir.Model,
    samples: Sequence[Feeds],
    *,
    ends_piece: Callable[[ir.Node], bool] = lambda node: False,
) -> Iterator[tuple[list[ir.Node], Arrays]]:
    """Run a model without functions on all samples, and yield what each piece reads and makes for each.

    Each weight is read once, however many samples there are. A sample on which a piece fails is dropped. If
    the caller replaces a result, later pieces read the replacement.

    Raises:
        RuntimeFailure: The model does not load, or fails on every sample.
    """
    cut = _Cut(model, lambda piece: len(piece.nodes) >= _OBSERVED_NODES or ends_piece(piece.nodes[-1]))
    # An input is fetched when a piece needs it, since the feeds may be on disk.
    states = [(feeds, Arrays()) for feeds in samples]
    for index, piece in enumerate(cut.pieces):
        wanted = [v for node in piece.nodes for v in node.outputs if v.uses() or v.is_graph_output()]
        if not wanted:
            continue
        survivors, failures = [], []
        with runtime.load(cut.model_of(piece, _operands(piece, *states[0]), wanted)) as session:
            for feeds, known in states:
                try:
                    arrays = _run(session, _operands(piece, feeds, known), wanted)
                except RuntimeFailure as failure:
                    failures.append(failure)
                    continue
                yield piece.nodes, arrays
                survivors.append((feeds, cut.still_needed(known | arrays, index)))
        if not (states := survivors):
            raise failures[0]


def split_large_products(model: ir.Model) -> None:
    """Split each MatMul by a weight that overfills a piece, such as a language model's head, by columns.

    The node becomes the Concat of the parts.
    """
    graph = model.graph
    build = Builder(Names.of_values(model), Names(node.name for node in graph))
    for node in [node for node in graph if node.op_type == "MatMul" and not node.domain]:
        x, value = node.inputs
        weight = None if value is None else constant_value(value)
        if weight is None or len(weight.shape) != 2 or opset_of(graph) < _FIRST_OPSET_WITH_NEGATIVE_AXES:
            continue
        rows, columns = weight.shape.numpy()
        width = math.ceil(columns / max(1, math.ceil(weight.nbytes / PIECE_BYTES)))
        products = []
        for start in range(0, columns, width) if width < columns else ():
            part = sliced(weight, (slice(0, rows), slice(start, min(start + width, columns))))
            graph.register_initializer(stored := ir.Value(name=build.fresh_name("columns"), const_value=part))
            products.append(build.into(node.prepend).op("MatMul", x, stored))
        if products:
            node.op_type = "Concat"
            node.resize_inputs(len(products))
            for index, product in enumerate(products):
                node.replace_input_with(index, product)
            node.attributes["axis"] = ir.AttrInt64("axis", -1)


@dataclasses.dataclass
class _Piece:
    """`reads` are the values from outside, weights among them."""

    nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    reads: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    made: set[ir.Value] = dataclasses.field(default_factory=set)
    size: int = 0


class _Cut:
    """A model's main graph as pieces that end when their weights fill them, or `is_full` says so."""

    def __init__(self, model: ir.Model, is_full: Callable[[_Piece], bool] = lambda piece: False) -> None:
        self.model, self.pieces = model, [_Piece()]
        for node in model.graph:
            self._add(node, is_full)
        self.last_read = {value: index for index, piece in enumerate(self.pieces) for value in piece.reads}

    def _add(self, node: ir.Node, is_full: Callable[[_Piece], bool]) -> None:
        values, piece = [value for value in operands(node) if value is not None], self.pieces[-1]
        weights = {
            v: v.const_value.nbytes for v in values if v.is_initializer() and v.const_value is not None
        }
        added = sum(size for value, size in weights.items() if value not in piece.reads)
        if (piece.nodes and is_full(piece)) or (added and piece.size and piece.size + added > PIECE_BYTES):
            self.pieces.append(piece := _Piece())
            added = sum(weights.values())
        piece.nodes.append(node)
        piece.reads.update(dict.fromkeys(value for value in values if value not in piece.made))
        piece.made.update(node.outputs)
        piece.size += added

    def still_needed(self, known: Arrays, index: int) -> Arrays:
        return {value: array for value, array in known.items() if self.last_read.get(value, 0) > index}

    def model_of(self, piece: _Piece, known: Arrays, wanted: Sequence[ir.Value]) -> ir.Model:
        """Return the piece as a model, whose inputs have the types of the known arrays."""
        builder = SubmodelBuilder(self.model, keeps_metadata=False)
        for value in piece.reads:
            is_input = value in known
            is_weight = not is_input and value.is_initializer()
            copy = builder.add_outer_value(value, is_input=is_input, is_weight=is_weight)
            if is_input:
                copy.type, copy.shape = value.type or _type_of(known[value]), None
        for node in piece.nodes:
            builder.add_node(node)
        builder.graph.outputs.extend(filter(None, (builder.copies[value] for value in wanted)))
        model = builder.finish("piece")
        model.ir_version = max(model.ir_version, 4)  # Before, every initializer had to be an input.
        return model


class _PiecewiseSession(Session):
    """Each piece is written to the folder when it first runs, and stays if the disk has room for all."""

    def __init__(self, model: ir.Model, runtime: Runtime, folder: Path) -> None:
        self._cut, self._runtime, self._folder = _Cut(model), runtime, folder
        self._cut.last_read |= dict.fromkeys(model.graph.outputs, len(self._cut.pieces))
        self._keeps_files = shutil.disk_usage(folder).free > 3 * weight_bytes(model)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        cut, outputs = self._cut, self._cut.model.graph.outputs
        known = {value: feeds[value.name or ""] for value in outputs if value.name in feeds}
        for index, piece in enumerate(cut.pieces):
            given = _operands(piece, feeds, known)
            wanted = [v for node in piece.nodes for v in node.outputs if cut.last_read.get(v, index) > index]
            path = self._folder / str(index) / "piece.onnx"
            if wanted:
                if not path.exists():
                    storage.save(cut.model_of(piece, given, wanted), path, external_data=True)
                with self._runtime.load(path) as session:
                    known |= _run(session, given, wanted)
                if not self._keeps_files:
                    shutil.rmtree(path.parent)
            known = cut.still_needed(known, index)
        constants = {v: v.const_value.numpy() for v in outputs if v not in known and v.const_value}
        return {value.name or "": (known | constants)[value] for value in outputs}


def _operands(piece: _Piece, feeds: Feeds, known: Arrays) -> Arrays:
    """Return what the piece reads, apart from weights."""
    fed = (v for v in piece.reads if v not in known and v.is_graph_input() and v.name in feeds)
    return {v: feeds[v.name or ""] for v in fed} | {v: known[v] for v in piece.reads if v in known}


def _run(session: Session, given: Arrays, wanted: Sequence[ir.Value]) -> Arrays:
    """Return a piece's inputs and its wanted results."""
    results = session.run({value.name or "": array for value, array in given.items()})
    return given | {value: results[value.name or ""] for value in wanted}


def _type_of(result: Any) -> ir.TypeProtocol:
    if isinstance(result, list):
        return ir.SequenceType(_type_of(result[0]) if result else ir.TensorType(ir.DataType.FLOAT))
    return ir.TensorType(ir.DataType.FLOAT if result is None else ir.DataType.from_numpy(result.dtype))
