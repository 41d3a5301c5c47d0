"""Carrying out a plan: new types for values and constants, and one cast for each value that needs one."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.dataflow import Op, UseSite
from onnxpass.graph.scopes import CLASSES, PATHS, Scope, scope_of, set_scope
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.activations import SHAPE_OPS
from onnxpass.passes.convert_precision.constants import LIMITS
from onnxpass.passes.convert_precision.floats import FLOAT
from onnxpass.passes.convert_precision.masks import clipped
from onnxpass.passes.convert_precision.planning import Plan
from onnxpass.tensors import recipes
from onnxpass.tensors.files import SparseTensor
from onnxpass.tensors.quantizing import LEAST_FLOAT16
from onnxpass.tensors.recipes import Tensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS


class Conversion:
    """Use it once. `changed` then has the values whose type changed, and `casts` counts the new casts."""

    def __init__(self, plan: Plan) -> None:
        floats = plan.floats
        self._floats, self._masks, self._plan = floats, plan.masks, plan
        self._rewriter, self._half = floats.rewriter, floats.half
        self._positions = {node: at for at, node in enumerate(all_nodes(floats.rewriter.model))}
        self._tensors = dict(plan.constants.tensors)
        self._converted: dict[tuple[Tensor, bool], Tensor] = {}
        self.changed: set[ir.Value] = set()
        self.casts = 0

    def run(self, half_ports: Collection[ir.Value]) -> None:
        floats, flow = self._floats, self._floats.flow
        for value in (value for value in half_ports if value.is_graph_input()):
            self._retype(value)
        for op in (op for op in flow.ops if op in self._plan.halved and op.op_type != "Constant"):
            fixed, results = floats.fixed(op), op.node.outputs if op.node else op.outputs
            for at, value in enumerate(results, len(op.inputs)):
                if value.name and floats.dtype(value) == FLOAT and at not in fixed:
                    self._retype(value)
        for value, readers in list(flow.consumers.items()):
            if floats.dtype(value) != FLOAT:
                continue
            wishes = [
                (op, at, self._plan.wanted(op, at)) for op, at in readers if op.op_type not in SHAPE_OPS
            ]
            if self._is_convertible(value) and {dtype for *_, dtype in wishes} == {self._half}:
                self._retype(value)
            own = self._half if value in self.changed else FLOAT
            if slots := [
                op.slots[at] for op, at, dtype in wishes if dtype != own and not self._casts_itself(op)
            ]:
                self._cast_for(value, slots, FLOAT if value in self.changed else self._half)
        for op in self._plan.halved:
            if op.op_type == "Cast" and (
                op.inputs[0] in self.changed
                or floats.dtype(op.inputs[0]) == self._half
                or not self._casts_itself(op)
            ):
                known(op.node).op_type = "Identity"
                known(op.node).attributes.clear()

    def _casts_itself(self, op: Op) -> bool:
        """Whether the op is a Cast, which takes any type. One that narrows a mask needs it clipped."""
        return op.op_type == "Cast" and not (op in self._plan.halved and op.inputs[0] in self._masks.clipped)

    def _is_convertible(self, value: ir.Value) -> bool:
        tensor = self._plan.constants.stored.get(value)
        return tensor is not None and not isinstance(tensor, SparseTensor)

    def _retype(self, value: ir.Value) -> None:
        self.changed.add(value)
        if value.type is not None:
            value.type = ir.TensorType(self._half, denotation=value.type.denotation)
        node = value.producer()
        if (tensor := self._tensors.get(value) or (value.const_value if node is None else None)) is not None:
            self._store(value, self._halved(value, tensor))
        elif node is not None and not node.domain and node.op_type == "ConstantOfShape":
            self._store(value, ir.Tensor(np.zeros(1, self._half.numpy())))
        elif node is not None and not node.domain:
            for name in ("to", "output_dtype"):
                if node.attributes.get_int(name):
                    node.attributes[name] = ir.AttrInt64(name, self._half)
        elif node is not None and node.op_type == "MatMulNBits":
            # With int8 activations, onnxruntime's CPU provider can give zeros; see quantize/forms.py.
            node.attributes.pop("accuracy_level", None)

    def _store(self, value: ir.Value, tensor: Tensor) -> None:
        self._tensors[value], node = tensor, value.producer()
        if node is None:
            value.const_value = tensor
        else:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)

    def _halved(self, value: ir.Value, tensor: Tensor) -> Tensor:
        key = tensor, value in self._masks.clipped
        if key not in self._converted:
            if value in self._masks.clipped:
                half = recipes.cast(clipped(tensor, self._half), self._half)
            elif self._half == ir.DataType.FLOAT16 and value in self._plan.constants.scales:
                half = recipes.elementwise(_away_from_zero, self._half, tensor)
            else:
                half = recipes.cast(tensor, self._half)
            self._converted[key] = _like(half, tensor)
        return self._converted[key]

    def _cast_for(self, value: ir.Value, slots: Sequence[UseSite], dtype: ir.DataType) -> None:
        """So that layers stay alike, a cast joins the module around its readers, and a narrowed source."""
        rewriter, graph = self._rewriter, known(value.graph)
        readers = [owner for owner, _ in slots if isinstance(owner, ir.Node)]
        maker, is_output = value.producer(), (graph is rewriter.model.graph and len(readers) < len(slots))
        if readers and all(reader.graph is graph for reader in readers):
            neighbour = min(readers, key=self._positions.__getitem__)
        else:
            neighbour = maker or graph[0]
        with rewriter.at(neighbour):
            if neighbour is maker:
                rewriter.after(maker)
            start, name = len(rewriter.added), f"{value.name}_{dtype.name.lower()}"
            if self._is_convertible(value) and self._tensors[value].size == 1 and not is_output:
                new = rewriter.op("Constant", value=self._halved(value, self._tensors[value]), outputs=[name])
            else:
                new = rewriter.op("Cast", self._floored(value, dtype), to=dtype, outputs=[name])
                self.casts += 1
            if is_output:
                new.name, value.name = value.name, rewriter.fresh_name(f"{value.name}_before_cast")
                new.doc_string = value.doc_string
                new.metadata_props.update(value.metadata_props)
            scope = _common_scope(readers) if len(readers) == len(slots) else scope_of(neighbour)[:1]
            if dtype != FLOAT and value not in self._plan.constants.stored:
                scope = _common_scope([*readers, maker]) if maker and scope_of(maker) else scope[:1]
            for node in rewriter.added[start:]:
                node.metadata_props.pop(PATHS, None)
                node.metadata_props.pop(CLASSES, None)
                set_scope(node, scope)
        if value.type is not None:
            new.type, new.shape = ir.TensorType(dtype, denotation=value.type.denotation), value.shape
        for owner, index in slots:
            if isinstance(owner, ir.Node):
                rewriter.rewiring.set_input(owner, index, new)
            else:
                owner.outputs[index] = new

    def _floored(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Clip a mask's fill before it is narrowed. Minus infinity stays, since it alone gives NaN."""
        if dtype == FLOAT or value not in self._masks.clipped:
            return value
        build = self._rewriter
        floored = build.op("Max", value, build.constant(-LIMITS[dtype].fill))
        if value not in self._masks.infinite:
            return floored
        return build.op("Where", build.op("Greater", value, build.constant(-np.inf)), floored, value)


def _common_scope(nodes: Sequence[ir.Node]) -> Scope:
    levels = zip(*filter(None, map(scope_of, nodes)), strict=False)
    return tuple(frames[0] for frames in itertools.takewhile(lambda frames: len(set(frames)) == 1, levels))


def _like(new: Tensor, old: Tensor) -> Tensor:
    tensor = new if new.size > SMALL_ELEMENTS else ir.Tensor(new.numpy(), new.dtype)
    tensor.name, tensor.doc_string = old.name, old.doc_string
    tensor.metadata_props.update(old.metadata_props or {})
    return tensor


def _away_from_zero(scales: np.ndarray) -> np.ndarray:
    """TensorRT refuses a scale of zero."""
    return np.where(np.abs(scales) < LEAST_FLOAT16, np.copysign(LEAST_FLOAT16, scales), scales)
