"""Carrying out a plan: new dtypes for values and constants, and one Cast for each value that needs one."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.dataflow import Op, UseSite
from onnxpass.graph.scopes import SCOPE_KEYS, Scope, scope_of, set_scope
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.convert_precision.floats import FLOAT
from onnxpass.passes.convert_precision.magnitudes import LIMITS
from onnxpass.passes.convert_precision.masks import clipped
from onnxpass.passes.convert_precision.planning import PrecisionPlan
from onnxpass.passes.rounding_safety.op_kinds import SHAPE_OPS
from onnxpass.tensors import recipes
from onnxpass.tensors.files import SparseTensor
from onnxpass.tensors.quantizing import LEAST_FLOAT16
from onnxpass.tensors.recipes import Tensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS


class Narrowing:
    """Rewrites a model by a plan, once.

    Attributes:
        changed: The values whose dtype changed.
        casts: The number of new Casts.
    """

    def __init__(self, plan: PrecisionPlan) -> None:
        floats = plan.floats
        self._plan = plan
        self._floats = floats
        self._masks = plan.masks
        self._rewriter = floats.rewriter
        self._half = floats.half
        self._positions = {node: at for at, node in enumerate(all_nodes(floats.rewriter.model))}
        self._tensors = dict(plan.constants.tensors)
        self._converted: dict[tuple[Tensor, bool], Tensor] = {}
        self.changed: set[ir.Value] = set()
        self.casts = 0

    def run(self, half_io: Collection[ir.Value]) -> None:
        """Narrow the planned ops, and the model's inputs and outputs in `half_io`."""
        floats = self._floats
        for value in half_io:
            if value.is_graph_input():
                self._retype(value)
        for op in floats.flow.ops:
            if op in self._plan.halved and op.op_type != "Constant":
                self._retype_results(op)
        for value, uses in list(floats.flow.consumers.items()):
            if floats.dtype(value) == FLOAT:
                self._serve_consumers(value, uses)
        for op in filter(self._is_idle_cast, self._plan.halved):
            known(op.node).op_type = "Identity"
            known(op.node).attributes.clear()

    def _retype_results(self, op: Op) -> None:
        fixed = self._floats.fixed(op)
        for at, value in enumerate(op.node.outputs if op.node else op.outputs, len(op.inputs)):
            if value.name and self._floats.dtype(value) == FLOAT and at not in fixed:
                self._retype(value)

    def _serve_consumers(self, value: ir.Value, uses: Sequence[tuple[Op, int]]) -> None:
        """Give each consumer the dtype that it wants. A constant that all want narrow is stored narrow."""
        wishes = [(op, at, self._plan.wanted(op, at)) for op, at in uses if op.op_type not in SHAPE_OPS]
        if self._is_convertible(value) and {dtype for *_, dtype in wishes} == {self._half}:
            self._retype(value)
        other = FLOAT if value in self.changed else self._half
        slots = [op.slots[at] for op, at, dtype in wishes if dtype == other and not self._casts_itself(op)]
        if slots:
            self._cast_for(value, slots, other)

    def _is_idle_cast(self, op: Op) -> bool:
        """Whether a narrowed op is a Cast whose operand now has the half dtype already."""
        if op.op_type != "Cast":
            return False
        operand = op.inputs[0]
        return (
            operand in self.changed or self._floats.dtype(operand) == self._half or not self._casts_itself(op)
        )

    def _casts_itself(self, op: Op) -> bool:
        """Whether the op is a Cast, which takes any dtype. One that narrows a mask needs it clipped first."""
        return op.op_type == "Cast" and not (op in self._plan.halved and op.inputs[0] in self._masks.clipped)

    def _is_convertible(self, value: ir.Value) -> bool:
        """Whether the value is a stored constant that can be stored in the half dtype instead."""
        tensor = self._plan.constants.stored.get(value)
        return tensor is not None and not isinstance(tensor, SparseTensor)

    def _retype(self, value: ir.Value) -> None:
        """Give the value the half dtype, and change its tensor or its producer's attributes to match."""
        self.changed.add(value)
        if value.type is not None:
            value.type = ir.TensorType(self._half, denotation=value.type.denotation)
        node = value.producer()
        tensor = self._tensors.get(value) or (value.const_value if node is None else None)
        if tensor is not None:
            self._store(value, self._halved(value, tensor))
        elif node is not None:
            self._retype_producer(node, value)

    def _retype_producer(self, node: ir.Node, value: ir.Value) -> None:
        if node.domain:
            if node.op_type == "MatMulNBits":
                # With int8 activations, onnxruntime's CPU provider can give zeros; see quantize/forms.py.
                node.attributes.pop("accuracy_level", None)
        elif node.op_type == "ConstantOfShape":  # Without a `value`, it gives float32 zeros.
            self._store(value, ir.Tensor(np.zeros(1, self._half.numpy())))
        else:
            for name in ("to", "output_dtype"):
                if node.attributes.get_int(name):
                    node.attributes[name] = ir.AttrInt64(name, self._half)

    def _store(self, value: ir.Value, tensor: Tensor) -> None:
        self._tensors[value] = tensor
        node = value.producer()
        if node is None:
            value.const_value = tensor
        else:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)

    def _halved(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """Return the tensor in the half dtype. One that several values share is converted once."""
        key = tensor, value in self._masks.clipped
        if key not in self._converted:
            if value in self._masks.clipped:
                half = recipes.cast(clipped(tensor, self._half), self._half)
            elif self._half == ir.DataType.FLOAT16 and value in self._plan.constants.scales:
                half = recipes.elementwise(_away_from_zero, self._half, tensor)
            else:
                half = recipes.cast(tensor, self._half)
            self._converted[key] = _named_like(half, tensor)
        return self._converted[key]

    def _cast_for(self, value: ir.Value, slots: Sequence[UseSite], dtype: ir.DataType) -> None:
        """Cast the value to this dtype once, and make the uses in `slots` read the result."""
        rewriter = self._rewriter
        consumers = [owner for owner, _ in slots if isinstance(owner, ir.Node)]
        only_nodes = len(consumers) == len(slots)
        is_output = value.graph is rewriter.model.graph and not only_nodes
        neighbour = self._neighbour_of_cast(value, consumers)
        with rewriter.at(neighbour):
            if neighbour is value.producer():
                rewriter.after(neighbour)
            start = len(rewriter.added)
            new = self._add_copy(value, dtype, is_output=is_output)
            scope = _common_scope(consumers) if only_nodes else scope_of(neighbour)[:1]
            # So that layers stay alike, a narrowing Cast lies in the module around its source too.
            if dtype != FLOAT and value not in self._plan.constants.stored:
                producer = value.producer()
                scope = (
                    _common_scope([*consumers, producer]) if producer and scope_of(producer) else scope[:1]
                )
            for node in rewriter.added[start:]:
                _replace_scope(node, scope)
        if value.type is not None:
            new.type = ir.TensorType(dtype, denotation=value.type.denotation)
            new.shape = value.shape
        self._fill_slots(slots, new)

    def _neighbour_of_cast(self, value: ir.Value, consumers: Sequence[ir.Node]) -> ir.Node:
        """Return the node to put a value's Cast next to.

        That is its first consumer if all are in the value's graph, and else its producer.
        """
        graph = known(value.graph)
        if consumers and all(consumer.graph is graph for consumer in consumers):
            return min(consumers, key=self._positions.__getitem__)
        return value.producer() or graph[0]

    def _add_copy(self, value: ir.Value, dtype: ir.DataType, *, is_output: bool) -> ir.Value:
        """Add a Cast, or for a scalar constant a narrow Constant. A model output's Cast takes its name."""
        rewriter = self._rewriter
        name = f"{value.name}_{dtype.name.lower()}"
        if self._is_convertible(value) and self._tensors[value].size == 1 and not is_output:
            return rewriter.op("Constant", value=self._halved(value, self._tensors[value]), outputs=[name])
        new = rewriter.op("Cast", self._floored(value, dtype), to=dtype, outputs=[name])
        self.casts += 1
        if is_output:
            new.name, value.name = value.name, rewriter.fresh_name(f"{value.name}_before_cast")
            new.doc_string = value.doc_string
            new.metadata_props.update(value.metadata_props)
        return new

    def _fill_slots(self, slots: Sequence[UseSite], value: ir.Value) -> None:
        for owner, index in slots:
            if isinstance(owner, ir.Node):
                self._rewriter.rewiring.set_input(owner, index, value)
            else:
                owner.outputs[index] = value

    def _floored(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Clip a mask's fill before it is narrowed. Minus infinity stays, since it alone gives NaN."""
        if dtype == FLOAT or value not in self._masks.clipped:
            return value
        build = self._rewriter
        floored = build.op("Max", value, build.constant(-LIMITS[dtype].fill))
        if value not in self._masks.infinite:
            return floored
        return build.op("Where", build.op("Greater", value, build.constant(-np.inf)), floored, value)


def _replace_scope(node: ir.Node, scope: Scope) -> None:
    for key in SCOPE_KEYS:
        node.metadata_props.pop(key, None)
    set_scope(node, scope)


def _common_scope(nodes: Sequence[ir.Node]) -> Scope:
    """Return the innermost module around all of the nodes that have a scope."""
    levels = zip(*filter(None, map(scope_of, nodes)), strict=False)
    return tuple(frames[0] for frames in itertools.takewhile(lambda frames: len(set(frames)) == 1, levels))


def _named_like(new: Tensor, old: Tensor) -> Tensor:
    """Return the new tensor with the old one's name and metadata. A small one is computed at once."""
    tensor = new if new.size > SMALL_ELEMENTS else ir.Tensor(new.numpy(), new.dtype)
    tensor.name, tensor.doc_string = old.name, old.doc_string
    tensor.metadata_props.update(old.metadata_props or {})
    return tensor


def _away_from_zero(scales: np.ndarray) -> np.ndarray:
    """Raise scales that float16 would round to zero, since TensorRT refuses a scale of zero."""
    return np.where(np.abs(scales) < LEAST_FLOAT16, np.copysign(LEAST_FLOAT16, scales), scales)
