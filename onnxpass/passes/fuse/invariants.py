"""Building the masks and tables that fused ops need, once for all layers.

A fusion describes such a value as a `Term`. What of it reads only values that several calls share is built
before the calls, and handed in:

    Layer(x0, mask)  Layer(x1, mask)      ->      wide = Expand(mask, ...)  Layer(x0, wide)  Layer(x1, wide)

In a flat graph equal terms are built once, and belong to the module of their operands and not to a layer.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import as_attributes
from onnxpass.graph.calls import references_of
from onnxpass.graph.constants import constant_value
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.scopes import Scope, scope_of, set_scope
from onnxpass.graph.values import is_scalar_or_sizes
from onnxpass.ops.shapes.dims import Dim
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.passes.fuse.matching import operands_of, shape_of
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import peer_key

# An expression over values of the graph, which is not yet built. Equal terms hash alike.
Term: TypeAlias = "ir.Value | ConstantTerm | AxisSize | Apply"

# The ops with which a layer prepares a mask or a table for its own use.
_PREPARING = "Add Cast Expand Mul Not Reshape Slice Squeeze Sub Unsqueeze Where".split()
_MOST_LIFTED = 4


class ConstantTerm(NamedTuple):
    """A term for a constant scalar or vector."""

    numbers: float | tuple[float, ...]
    dtype: ir.DataType = ir.DataType.INT64


class AxisSize(NamedTuple):
    """A term for the size of one axis of a value, as a vector of one element."""

    value: ir.Value
    axis: int


@dataclasses.dataclass(frozen=True)
class Apply:
    """A term for an op on other terms. `key` stands for its attributes in comparisons."""

    op_type: str
    operands: tuple[Term, ...]
    attributes: tuple[ir.Attr, ...] = dataclasses.field(compare=False)
    key: Hashable


def apply(op_type: str, *operands: Term, **attributes: Any) -> Apply:
    settings = tuple(as_attributes(attributes))
    return Apply(op_type, operands, settings, tuple((a.name, attribute_key(a)) for a in settings))


def sizes(*items: "int | Term") -> Term:
    """Return a term for the vector of these sizes."""
    if all(isinstance(item, int) for item in items):
        return ConstantTerm(items)  # type: ignore[arg-type]
    return apply(
        "Concat", *(ConstantTerm((item,)) if isinstance(item, int) else item for item in items), axis=0
    )


def leaves(term: Term) -> list[ir.Value]:
    """Return the values of the graph that the term reads."""
    if isinstance(term, Apply):
        return [leaf for operand in term.operands for leaf in leaves(operand)]
    if isinstance(term, ConstantTerm):
        return []
    return [term.value if isinstance(term, AxisSize) else term]


class Invariants:
    """Builds each term once, outside the layers where it can.

    A node may land after a layer that reads it, so sort the graph afterwards.
    """

    def __init__(self, rewriter: FullRewriter) -> None:
        self._rewriter = rewriter
        self._built: dict[tuple[ir.Graph | None, Term], ir.Value] = {}
        self._lineage: dict[AxisSize, AxisSize] = {}

    def size(self, value: ir.Value, axis: int) -> "int | AxisSize":
        """Return the size of an axis: its number if that is fixed, and else a term."""
        dim = shape_of(self._rewriter, value)[axis]
        return dim if isinstance(dim, int) else AxisSize(value, axis % len(shape_of(self._rewriter, value)))

    def is_ever_one(self, value: ir.Value, axis: int) -> bool:
        """Whether the axis is known to be 1, if only in some of the function's calls."""
        size = self.size(value, axis)
        if isinstance(size, int):
            return size == 1
        given = self.in_each_call(size, shared=False) or ()
        return any(isinstance(each, AxisSize) and self.size(*each) == 1 for each in given)

    def lift(self, value: ir.Value, steps: int = _MOST_LIFTED) -> Term:
        """Return the value as a term that includes the casts, reshapes and the like which prepare it.

        Built outside the layers, the term then does that work once for all of them.
        """
        tensor = constant_value(value)
        if tensor is not None and is_scalar_or_sizes(tensor) and tensor.shape.rank() < 2:
            numbers = tensor.numpy().tolist()
            return ConstantTerm(tuple(numbers) if tensor.shape.rank() else numbers, tensor.dtype)
        node = self._rewriter.made_by(value, *_PREPARING) if steps else None
        if node is None or not self._can_lift(node):
            return value
        operands = [self.lift(operand, steps - 1) for operand in operands_of(node)]
        is_unary = sum(not isinstance(operand, ConstantTerm) for operand in operands) == 1
        return apply(node.op_type, *operands, **node.attributes) if is_unary else value

    def _can_lift(self, node: ir.Node) -> bool:
        is_in_layer = self._rewriter.function is not None or peer_key(node) is not None
        return is_in_layer and None not in node.inputs and not references_of(node)

    def build(self, term: Term, name: str = "shared") -> ir.Value:
        """Return the term as a value. `name` is for the function's new input, if it needs one."""
        rewriter = self._rewriter
        if isinstance(term, ir.Value):
            return term
        if isinstance(term, ConstantTerm):
            return rewriter.constant(np.array(term.numbers, term.dtype.numpy()))
        if isinstance(term, AxisSize):
            term = self._earliest(term)
        key = (known(rewriter.origin).graph, term)
        if key not in self._built or not rewriter.pruner.is_alive(self._built[key]):
            outside = self.in_each_call(term) if rewriter.function and rewriter.can_pass_in() else None
            self._built[key] = self._make(term) if outside is None else self.hand_in(outside, name)
        return self._built[key]

    def hand_in(self, terms: Sequence[Term], name: str) -> ir.Value:
        """Build each call's term in the main graph, and return the function input that receives them.

        Outside a function there is one term, and its value is returned.
        """
        if self._rewriter.function is None:
            return self.build(terms[0])
        return self._rewriter.passed_in(terms, name, lambda share: self.hand_in(share, name))

    def _make(self, term: AxisSize | Apply) -> ir.Value:
        if isinstance(term, AxisSize):
            operands = [term.value]
            node = self._rewriter.node("Shape", term.value, start=term.axis, end=term.axis + 1)
        else:
            operands = list(map(self.build, term.operands))
            settings: dict[str, Any] = {attribute.name: attribute for attribute in term.attributes}
            node = self._rewriter.node(term.op_type, *operands, **settings)
        own = scope_of(node)
        set_scope(node, max((self._scope(operand, own) for operand in operands), key=len))
        return node.outputs[0]

    def _scope(self, value: ir.Value, own: Scope) -> Scope:
        """Return the module that an operand belongs to. `own` is that of the op that needs it."""
        if (tensor := constant_value(value)) is not None:
            return own[:1] if is_scalar_or_sizes(tensor) else own
        producer = value.producer()
        return own[:1] if producer is None else scope_of(producer) or own

    def in_each_call(self, term: Term, *, shared: bool = True) -> list[Term] | None:
        """Return the term over the main graph's values, for each call of the current function.

        The result is None if the term reads what the body computes or, with `shared`, if no two calls agree.
        """
        rewriter = self._rewriter
        if isinstance(term, ConstantTerm):
            return [term] * rewriter.count_calls()
        if isinstance(term, Apply):
            columns = [self.in_each_call(operand, shared=shared) for operand in term.operands]
            if None in columns:
                return None
            return [dataclasses.replace(term, operands=row) for row in zip(*map(known, columns), strict=True)]
        try:
            found = self._arguments(term)
        except UnknownError:
            return None
        return found if not shared or len(set(found)) < len(found) else None

    def _arguments(self, leaf: ir.Value | AxisSize) -> list[Term]:
        """Return what each call passes for this input of the function, through all enclosing calls."""
        leaf = self._earliest(leaf) if isinstance(leaf, AxisSize) else leaf
        if self._rewriter.function is None:
            return [leaf]
        # What a branch computes might fail outside it.
        require(known(self._rewriter.origin).graph is self._rewriter.root)
        value = leaf.value if isinstance(leaf, AxisSize) else leaf
        lists = self._rewriter.at_each_argument(
            value,
            lambda given: self._arguments(
                AxisSize(given, leaf.axis) if isinstance(leaf, AxisSize) else given
            ),
        )
        return [term for terms in lists for term in terms]

    def _earliest(self, size: AxisSize) -> AxisSize:
        """Return the same size read from the earliest value that has it, if that is outside the layers."""
        dim = shape_of(self._rewriter, size.value)[size.axis]
        visited = []
        current = size
        while current not in self._lineage:
            visited.append(current)
            earlier = self._earlier(current.value, dim)
            if earlier is None:
                self._lineage[current] = current
            current = earlier or current
        first = self._lineage[current]
        self._lineage.update(dict.fromkeys(visited, first))
        producer = first.value.producer()
        if producer is None or (peer_key(producer) is None and self._rewriter.pruner.is_alive(first.value)):
            return first
        return size

    def _earlier(self, value: ir.Value, dim: Dim) -> AxisSize | None:
        """Return an axis of this size among the operands of the value's producer, or the graph's inputs."""
        if (producer := value.producer()) is None:
            return None
        for source in itertools.chain(operands_of(producer), self._rewriter.root.inputs):
            shape = self._rewriter.fact(source).shape or ()
            if dim in shape:
                return AxisSize(source, shape.index(dim))
        return None
