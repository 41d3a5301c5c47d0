"""Running a large model in onnxruntime a block at a time, with only that block's weights in memory.

The main graph is cut, in its order, before each node whose weights would overfill the piece so far. The
pieces run one after the other, each in a session that is closed before the next is opened.

    Embed, Layer, Layer, Head   ->   [Embed]  [Layer]  [Layer]  [Head]
"""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpass import storage
from onnxpass.analysis.graphs import operands
from onnxpass.rewrite.copying import Copier
from onnxpass.verifier import Baseline
from onnxpass.verifier.runtime import ModelOrPath, Runtime, Session
from onnxpass.verifier.settings import Feeds

# A model with more bytes of weights runs in pieces. One node, such as a call, may overfill a piece.
WHOLE_BYTES, PIECE_BYTES = 1 << 30, 1 << 28


def weight_bytes(model: ir.Model) -> int:
    return sum(v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value is not None)


def runs_in_pieces(model: ir.Model) -> bool:
    """A graph of one node, such as a merged decoder's If, cannot be cut."""
    return weight_bytes(model) > WHOLE_BYTES and len(_cut(model.graph)) > 1


class PiecewiseRuntime(Runtime):
    @contextlib.contextmanager
    def open(self, model: ModelOrPath) -> Iterator[Session]:
        loaded = model if isinstance(model, ir.Model) else storage.load(model)
        if not runs_in_pieces(loaded):
            with super().open(model) as session:
                yield session
            return
        with tempfile.TemporaryDirectory(prefix="onnxpass-") as folder:
            yield _Pieces(loaded, super().open, Path(folder))


class PiecewiseBaseline(Baseline):
    @property
    def runtime(self) -> Runtime:
        return PiecewiseRuntime(self.settings.provider, self.settings.custom_ops)

    @runtime.setter
    def runtime(self, _: Runtime) -> None:
        """The baseline's own would load each model whole."""


@dataclasses.dataclass
class _Piece:
    """`reads` are the values from outside, weights among them."""

    nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    reads: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    made: set[ir.Value] = dataclasses.field(default_factory=set)
    size: int = 0


def _cut(graph: ir.Graph) -> list[_Piece]:
    pieces = [_Piece()]
    for node in graph:
        values = [value for value in operands(node) if value is not None]
        weights = {
            v: v.const_value.nbytes for v in values if v.is_initializer() and v.const_value is not None
        }
        added = sum(size for value, size in weights.items() if value not in pieces[-1].reads)
        if added and pieces[-1].size and pieces[-1].size + added > PIECE_BYTES:
            pieces.append(_Piece())
            added = sum(weights.values())
        piece = pieces[-1]
        piece.nodes.append(node)
        piece.reads.update(dict.fromkeys(value for value in values if value not in piece.made))
        piece.made.update(node.outputs)
        piece.size += added
    return pieces


class _Pieces(Session):
    """Each piece is written to the folder when it first runs, and stays if the disk has room for all."""

    def __init__(self, model: ir.Model, open_file: Any, folder: Path) -> None:
        self._model, self._open, self._folder, self._pieces = model, open_file, folder, _cut(model.graph)
        self._keeps_files = shutil.disk_usage(folder).free > 3 * weight_bytes(model)
        self._last_read = {value: index for index, piece in enumerate(self._pieces) for value in piece.reads}
        self._last_read |= dict.fromkeys(model.graph.outputs, len(self._pieces))

    def run(self, feeds: Feeds) -> dict[str, Any]:
        graph = self._model.graph
        known = {value: feeds[value.name or ""] for value in graph.inputs if value.name in feeds}
        for index, piece in enumerate(self._pieces):
            given = {value: known[value] for value in piece.reads if value in known}
            wanted = [
                v for node in piece.nodes for v in node.outputs if self._last_read.get(v, index) > index
            ]
            path = self._folder / str(index) / "piece.onnx"
            if wanted:
                if not path.exists():
                    storage.save(self._model_of(piece, given, wanted), path, external_data=True)
                with self._open(path) as session:
                    results = session.run({value.name: array for value, array in given.items()})
                known |= {value: results[value.name] for value in wanted}
                if not self._keeps_files:
                    shutil.rmtree(path.parent)
            known = {value: array for value, array in known.items() if self._last_read.get(value, 0) > index}
        constants = {v: v.const_value.numpy() for v in graph.outputs if v not in known and v.const_value}
        return {value.name or "": (known | constants)[value] for value in graph.outputs}

    def _model_of(self, piece: _Piece, given: dict[ir.Value, Any], wanted: list[ir.Value]) -> ir.Model:
        copier, model = _SameNames(), self._model
        for value in piece.reads:
            kind = _type_of(given[value]) if value in given and value.type is None else value.type
            weight = None if value in given else value.const_value
            copier.copies[value] = ir.Value(name=value.name, type=kind, shape=value.shape, const_value=weight)
        nodes, copies = list(map(copier.copy_node, piece.nodes)), dict[Any, Any](copier.copies)
        graph = ir.Graph(
            [copies[value] for value in given],
            [copies[value] for value in wanted],
            nodes=nodes,
            initializers=[copies[v] for v in piece.reads if v not in given and v.is_initializer()],
            opset_imports=dict(model.opset_imports),
            name="piece",
        )
        return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


class _SameNames(Copier):
    def name_for(self, value: ir.Value) -> str:
        return value.name or ""

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        copy.name = node.name


def _type_of(result: Any) -> ir.TypeProtocol:
    if isinstance(result, list):
        return ir.SequenceType(_type_of(result[0]))
    return ir.TensorType(ir.DataType.from_numpy(result.dtype))
