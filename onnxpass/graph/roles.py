"""Classifying each value as a literal, a weight, a size or an activation."""

import enum
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxpass.graph.constants import constant_value, is_constant_node, is_literal
from onnxpass.graph.purity import Purity
from onnxpass.graph.walking import callees_first, nested_graphs, operands, subgraphs
from onnxpass.ops.traits import is_heavy

if TYPE_CHECKING:
    from onnxpass.graph.inference import Inference

# A longer chain of size arithmetic is cut here, so that what is cloned into each body stays small.
_DEEPEST_ARITHMETIC = 24

_SIZE_READS = frozenset({"Shape", "Size"})
_SIZE_ARITHMETIC = frozenset(
    "Abs Add And Cast CastLike Ceil Concat Div Equal Floor Gather Greater GreaterOrEqual Identity Less "
    "LessOrEqual Max Min Mod Mul Neg Not Or Pow Reciprocal ReduceProd Reshape Slice Sqrt Squeeze Sub "
    "Unsqueeze Where".split()
)


class Role(enum.IntEnum):
    """What a value is, in the order in which a function takes its inputs. A literal is never an input."""

    ACTIVATION = 0
    SIZE = 1
    WEIGHT = 2
    LITERAL = 3


class Roles:
    """The role of every value in a model. What is computed from weights alone is a weight too."""

    def __init__(self, model: ir.Model) -> None:
        self.purity = Purity(model)
        self.literals: dict[ir.Value, ir.TensorProtocol] = {}
        self._model = model
        self._opset = model.opset_imports.get("", 0)
        self._roles: dict[ir.Value | None, Role] = {None: Role.LITERAL}
        self._depths: dict[ir.Value | None, int] = {}
        for root in (model.graph, *(function.graph for function in reversed(callees_first(model)))):
            for graph in nested_graphs(root):
                for value in graph.initializers.values():
                    self._add_constant(value)
                for node in graph:
                    self._add_node(node)

    @functools.cached_property
    def inference(self) -> "Inference":
        """Types and shapes that are sure to hold. Few models need them, so they are found on demand."""
        from onnxpass.graph.inference import infer_model

        return infer_model(self._model)

    def of(self, value: ir.Value | None) -> Role:
        return self._roles.get(value, Role.ACTIVATION)

    def of_node(self, node: ir.Node) -> Role:
        return self._roles.get(node.outputs[0], Role.ACTIVATION) if node.outputs else Role.ACTIVATION

    def is_arithmetic(self, value: ir.Value | None) -> bool:
        """Whether the value is a size computed from other sizes, and not one read from a tensor's shape."""
        return 0 < self._depths.get(value, 0) <= _DEEPEST_ARITHMETIC

    def is_size_read(self, value: ir.Value | None) -> bool:
        """Whether the value is a size read from a tensor's shape, by Shape or Size and perhaps a Gather."""
        return self._depths.get(value) == 0

    def is_light(self, node: ir.Node) -> bool:
        """Whether the node is a pure standard op that is cheap and has no subgraph."""
        return node.domain == "" and not is_heavy(node) and not subgraphs(node) and self.purity.is_pure(node)

    def core_of(self, nodes: Iterable[ir.Node]) -> dict[ir.Node, None]:
        """Return the nodes that a call must replace: all but constants, and sizes computed from outside."""
        core: dict[ir.Node, None] = {}
        for node in nodes:
            if self.of_node(node) is Role.SIZE:
                if any(value is not None and value.producer() in core for value in node.inputs):
                    core[node] = None
            elif not is_constant_node(node):
                core[node] = None
        return core

    def _add_constant(self, value: ir.Value) -> None:
        tensor = constant_value(value)
        if tensor is not None and is_literal(value, tensor) and self._fits_a_constant(value, tensor):
            self._roles[value] = Role.LITERAL
            self.literals[value] = tensor
        else:
            self._roles[value] = Role.WEIGHT

    def _fits_a_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> bool:
        """Whether a Constant node can hold the value. Before opset 9 it holds only floats."""
        return self._opset >= 9 or tensor.dtype.is_floating_point() or not value.is_initializer()

    def _add_node(self, node: ir.Node) -> None:
        if (function := self._model.functions.get(node.op_identifier())) is not None:
            for formal, actual in zip(function.inputs, node.inputs, strict=False):
                role = self.of(actual)
                self._roles.setdefault(formal, Role.SIZE if role is Role.LITERAL else role)
        elif is_constant_node(node) and not any(a.is_ref() for a in node.attributes.data.values()):
            self._add_constant(node.outputs[0])
        elif node.domain == "" and node.outputs:
            self._add_computed(node)

    def _add_computed(self, node: ir.Node) -> None:
        output = node.outputs[0]
        op_type = node.op_type
        read = {self._roles.get(value, Role.ACTIVATION) for value in operands(node)} - {Role.LITERAL}
        if op_type in _SIZE_READS and Role.SIZE not in read:
            self._roles[output] = Role.SIZE
            self._depths[output] = 0
        elif read <= {Role.SIZE} and (
            op_type in _SIZE_ARITHMETIC or op_type in _SIZE_READS or op_type == "Constant"
        ):
            self._roles[output] = Role.SIZE
            self._depths[output] = self._depth_of(node)
        elif read == {Role.WEIGHT} and self.purity.is_pure(node):
            self._roles.update(dict.fromkeys(node.outputs, Role.WEIGHT))

    def _depth_of(self, node: ir.Node) -> int:
        """Return how many steps of arithmetic lie between a size and the shapes that it is read from."""
        if node.op_type in ("Squeeze", "Gather") and node.inputs and node.inputs[0] is not None:
            source = node.inputs[0].producer()
            reads_a_shape = (
                source is not None and source.op_type == "Shape" and self.is_size_read(node.inputs[0])
            )
            if reads_a_shape and all(self.of(value) is Role.LITERAL for value in node.inputs[1:]):
                return 0
        return 1 + max((self._depths[v] for v in node.inputs if self.is_arithmetic(v)), default=0)
