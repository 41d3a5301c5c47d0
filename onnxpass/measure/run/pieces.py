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
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass import storage
from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import opset_of
from onnxpass.graph.names import Names
from onnxpass.graph.submodel import SubmodelBuilder
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import operands
from onnxpass.measure.run.runtime import ModelOrPath, Runtime, RuntimeFailure, Session
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds
from onnxpass.tensors.layouts import sliced, transposed

# A model with more bytes of weights runs in pieces. One node, such as a call, may overfill a piece.
WHOLE_BYTES = 1 << 30
PIECE_BYTES = 1 << 27
# When every value is observed, this bounds the activations that are in memory at once.
_OBSERVED_NODES = 96
_FIRST_OPSET_WITH_NEGATIVE_AXES = 11

Arrays = dict[ir.Value, Any]


def weight_bytes(model: ir.Model) -> int:
    return sum(v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value is not None)


def runs_in_pieces(model: ir.Model) -> bool:
    """Whether the model is large, and can be cut. A graph of one node, such as a merged decoder, cannot."""
    return weight_bytes(model) > WHOLE_BYTES and len(_Partition(model).pieces) > 1


class PiecewiseRuntime(Runtime):
    """A runtime that runs a large in-memory model in pieces. A file needs none: its weights are mapped."""

    @contextlib.contextmanager
    def open(self, model: ModelOrPath) -> Iterator[Session]:
        if isinstance(model, ir.Model) and runs_in_pieces(model):
            with tempfile.TemporaryDirectory(prefix="onnxpass-") as folder:
                yield _PiecewiseSession(model, self, Path(folder))
        else:
            with self.load(model) as session:
                yield session


class Visit(NamedTuple):
    """One piece's nodes, and its `runs`: each sample's index, with the piece's operands and results."""

    nodes: list[ir.Node]
    runs: Iterator[tuple[int, Arrays]]


def walk(
    runtime: Runtime,
    model: ir.Model,
    samples: Sequence[Feeds],
    *,
    watched: Container[ir.Value] | None = None,
    ends_piece: Callable[[ir.Node], bool] = lambda node: False,
    piece_bytes: int | None = None,
    on_failure: Callable[[int | None, RuntimeFailure], None] = lambda index, failure: None,
    progress: Callable[[float], None] = lambda share: None,
) -> Iterator[Visit]:
    """Run a model without functions on all samples, one piece after the other.

    Each weight is read once, and the values between pieces wait on disk. Take all runs of a piece before the
    next. If the caller replaces a result, later pieces read the replacement.

    Args:
        watched: The results that the caller wants to see. By default, all.
        on_failure: Gets the index of a sample on which a piece fails, which is then dropped. The index is
            None if the piece does not load.
        progress: Gets the share of the work that is done.

    Raises:
        RuntimeFailure: The model does not load, or fails on every sample.
    """
    partition = _Partition(
        model, lambda piece: len(piece.nodes) >= _OBSERVED_NODES or ends_piece(piece.nodes[-1]), piece_bytes
    )
    walker = _Walker(runtime, partition, dict(enumerate(samples)), on_failure, progress)
    for number, piece in enumerate(partition.pieces):
        is_watched = is_needed if watched is None else watched.__contains__
        results = (value for node in piece.nodes for value in node.outputs)
        wanted = [value for value in results if is_watched(value) or partition.outlives(value, number)]
        with contextlib.closing(walker.runs(number, wanted)) as runs:
            yield Visit(piece.nodes, runs)


def observe(
    runtime: Runtime,
    model: ir.Model,
    samples: Sequence[Feeds],
    *,
    ends_piece: Callable[[ir.Node], bool] = lambda node: False,
) -> Iterator[tuple[list[ir.Node], Arrays]]:
    """Yield each piece's nodes and all its arrays, for each sample. See `walk`."""
    for nodes, runs in walk(runtime, model, samples, ends_piece=ends_piece):
        for _, arrays in runs:
            yield nodes, arrays


@dataclasses.dataclass
class _Walker:
    """Runs the pieces of a partition in their order.

    Attributes:
        samples: Those on which no piece has failed, by their index.
        waiting: For each value that a later piece consumes, where its arrays are.
    """

    runtime: Runtime
    partition: "_Partition"
    samples: dict[int, Feeds]
    on_failure: Callable[[int | None, RuntimeFailure], None]
    progress: Callable[[float], None]
    waiting: dict[ir.Value, Spill[tuple[int, ir.Value]]] = dataclasses.field(default_factory=dict)

    def runs(self, number: int, wanted: Sequence[ir.Value]) -> Generator[tuple[int, Arrays]]:
        piece = self.partition.pieces[number]
        crossing = [value for value in wanted if self.partition.outlives(value, number)]
        spill = Spill[tuple[int, ir.Value]]()
        count = len(self.samples)
        with self._loaded(piece, wanted) as session:
            for done, index in enumerate(list(self.samples), 1):
                if (arrays := self._run(session, piece, index, wanted)) is not None:
                    yield index, arrays
                    for value in crossing:
                        spill[index, value] = arrays[value]
                self.progress((number + done / count) / len(self.partition.pieces))
        self.waiting = self.partition.still_needed(self.waiting, number) | dict.fromkeys(crossing, spill)

    @contextlib.contextmanager
    def _loaded(self, piece: "_Piece", wanted: Sequence[ir.Value]) -> Iterator[Session | None]:
        """Load the piece, unless none of its results is wanted."""
        if not wanted:
            yield None
            return
        model = self.partition.model_of(piece, self._operands(piece, min(self.samples)), wanted)
        with contextlib.ExitStack() as stack:
            try:
                session = stack.enter_context(self.runtime.load(model))
            except RuntimeFailure as failure:
                self.on_failure(None, failure)
                raise
            yield session

    def _run(
        self, session: Session | None, piece: "_Piece", index: int, wanted: Sequence[ir.Value]
    ) -> Arrays | None:
        given = self._operands(piece, index)
        try:
            return given if session is None else _run(session, given, wanted)
        except RuntimeFailure as failure:
            self.on_failure(index, failure)
            del self.samples[index]
            if not self.samples:
                raise
            return None

    def _operands(self, piece: "_Piece", index: int) -> Arrays:
        known = {v: self.waiting[v][index, v] for v in piece.consumed if v in self.waiting}
        return _operands(piece, self.samples[index], known)


def store_transposed_weights(model: ir.Model) -> None:
    """Replace each Transpose of a matrix by a weight of its own, so that no run repeats it."""
    graph = model.graph
    for node in [node for node in graph if node.op_type == "Transpose" and not node.domain]:
        source, result = node.inputs[0], node.outputs[0]
        weight = None if source is None else constant_value(source)
        is_swap = tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
        if weight is not None and len(weight.shape) == 2 and is_swap and not result.is_graph_output():
            stored = ir.Value(name=result.name, const_value=transposed(weight, (1, 0)))
            result.replace_all_uses_with(stored)
            graph.remove(node, safe=True)
            graph.register_initializer(stored)
            if source is not None and source.is_initializer() and not is_needed(source):
                graph.initializers.pop(source.name or "")


def split_large_products(model: ir.Model) -> None:
    """Split each MatMul whose weight overfills a piece, such as a language model's head, by columns."""
    graph = model.graph
    build = Builder(Names.of_values(model), Names(node.name for node in graph))
    for node in [node for node in graph if node.op_type == "MatMul" and not node.domain]:
        _, value = node.inputs
        weight = None if value is None else constant_value(value)
        if weight is None or len(weight.shape) != 2 or opset_of(graph) < _FIRST_OPSET_WITH_NEGATIVE_AXES:
            continue
        columns = weight.shape.numpy()[1]
        width = math.ceil(columns / max(1, math.ceil(weight.nbytes / PIECE_BYTES)))
        if width < columns:
            _split_product(graph, node, weight, width, build)


def _split_product(
    graph: ir.Graph, node: ir.Node, weight: ir.TensorProtocol, width: int, build: Builder
) -> None:
    """Turn a MatMul into the Concat of products with `width` columns of the weight each."""
    rows, columns = weight.shape.numpy()
    products = []
    for start in range(0, columns, width):
        part = sliced(weight, (slice(0, rows), slice(start, min(start + width, columns))))
        stored = ir.Value(name=build.fresh_name("columns"), const_value=part)
        graph.register_initializer(stored)
        products.append(build.into(node.prepend).op("MatMul", node.inputs[0], stored))
    node.op_type = "Concat"
    node.resize_inputs(len(products))
    for index, product in enumerate(products):
        node.replace_input_with(index, product)
    node.attributes["axis"] = ir.AttrInt64("axis", -1)


@dataclasses.dataclass
class _Piece:
    """Consecutive nodes of the main graph.

    Attributes:
        consumed: The values that they take from outside, weights among them.
        size: The bytes of those weights.
    """

    nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    consumed: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    produced: set[ir.Value] = dataclasses.field(default_factory=set)
    size: int = 0

    def growth(self, values: Sequence[ir.Value]) -> int:
        """Return the bytes of the weights among these values that the piece does not have yet."""
        new = (value for value in dict.fromkeys(values) if value not in self.consumed)
        return sum(v.const_value.nbytes for v in new if v.is_initializer() and v.const_value is not None)

    def add(self, node: ir.Node, values: Sequence[ir.Value]) -> None:
        self.size += self.growth(values)
        self.nodes.append(node)
        self.consumed.update(dict.fromkeys(value for value in values if value not in self.produced))
        self.produced.update(node.outputs)


class _Partition:
    """A model's main graph as pieces, each of which ends when its weights fill it or `is_full` says so.

    Attributes:
        last_use: For each value that crosses pieces, the index of the last one that consumes it.
    """

    def __init__(
        self,
        model: ir.Model,
        is_full: Callable[[_Piece], bool] = lambda piece: False,
        piece_bytes: int | None = None,
    ) -> None:
        self.model = model
        self._piece_bytes = min(piece_bytes or PIECE_BYTES, PIECE_BYTES)
        self.pieces = [_Piece()]
        for node in model.graph:
            self._add(node, is_full)
        self.last_use = {value: index for index, piece in enumerate(self.pieces) for value in piece.consumed}

    def _add(self, node: ir.Node, is_full: Callable[[_Piece], bool]) -> None:
        values = [value for value in operands(node) if value is not None]
        piece = self.pieces[-1]
        added = piece.growth(values)
        would_overfill = added and piece.size and piece.size + added > self._piece_bytes
        if (piece.nodes and is_full(piece)) or would_overfill:
            self.pieces.append(_Piece())
        self.pieces[-1].add(node, values)

    def outlives(self, value: ir.Value, index: int) -> bool:
        """Whether a piece after this one consumes the value."""
        return self.last_use.get(value, 0) > index

    def still_needed(self, known: Arrays, index: int) -> Arrays:
        """Return the arrays that a piece after this one consumes."""
        return {value: array for value, array in known.items() if self.outlives(value, index)}

    def model_of(self, piece: _Piece, known: Arrays, wanted: Sequence[ir.Value]) -> ir.Model:
        """Return the piece as a model, whose inputs have the types of the known arrays."""
        builder = SubmodelBuilder(self.model, keeps_metadata=False)
        for value in piece.consumed:
            is_input = value in known
            is_weight = not is_input and value.is_initializer()
            copy = builder.add_outer_value(value, is_input=is_input, is_weight=is_weight)
            if is_input:
                copy.type = value.type or _type_of(known[value])
                copy.shape = None
        for node in piece.nodes:
            builder.add_node(node)
        builder.graph.outputs.extend(filter(None, (builder.copies[value] for value in wanted)))
        model = builder.finish("piece")
        model.ir_version = max(model.ir_version, 4)  # Before, every initializer had to be an input.
        return model


class _PiecewiseSession(Session):
    """Runs a model in pieces. Each is saved when it first runs, and stays if the disk has room for all."""

    def __init__(self, model: ir.Model, runtime: Runtime, folder: Path) -> None:
        self._runtime = runtime
        self._folder = folder
        self._partition = _Partition(model)
        self._partition.last_use |= dict.fromkeys(model.graph.outputs, len(self._partition.pieces))
        self._keeps_files = shutil.disk_usage(folder).free > 3 * weight_bytes(model)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        outputs = self._partition.model.graph.outputs
        known = {value: feeds[value.name or ""] for value in outputs if value.name in feeds}
        for index in range(len(self._partition.pieces)):
            known = self._partition.still_needed(known | self._run_piece(index, feeds, known), index)
        known |= {v: v.const_value.numpy() for v in outputs if v not in known and v.const_value}
        return {value.name or "": known[value] for value in outputs}

    def _run_piece(self, index: int, feeds: Feeds, known: Arrays) -> Arrays:
        piece = self._partition.pieces[index]
        results = (value for node in piece.nodes for value in node.outputs)
        wanted = [value for value in results if self._partition.last_use.get(value, index) > index]
        if not wanted:
            return {}
        given = _operands(piece, feeds, known)
        path = self._folder / str(index) / "piece.onnx"
        if not path.exists():
            storage.save(self._partition.model_of(piece, given, wanted), path, external_data=True)
        with self._runtime.load(path) as session:
            arrays = _run(session, given, wanted)
        if not self._keeps_files:
            shutil.rmtree(path.parent)
        return arrays


def _operands(piece: _Piece, feeds: Feeds, known: Arrays) -> Arrays:
    """Return the arrays that the piece consumes, apart from weights."""
    fed = (v for v in piece.consumed if v not in known and v.is_graph_input() and v.name in feeds)
    return {v: feeds[v.name or ""] for v in fed} | {v: known[v] for v in piece.consumed if v in known}


def _run(session: Session, given: Arrays, wanted: Sequence[ir.Value]) -> Arrays:
    """Return a piece's inputs and its wanted results."""
    results = session.run({value.name or "": array for value, array in given.items()})
    return given | {value: results[value.name or ""] for value in wanted}


def _type_of(result: Any) -> ir.TypeProtocol:
    if isinstance(result, list):
        return ir.SequenceType(_type_of(result[0]) if result else ir.TensorType(ir.DataType.FLOAT))
    return ir.TensorType(ir.DataType.FLOAT if result is None else ir.DataType.from_numpy(result.dtype))
