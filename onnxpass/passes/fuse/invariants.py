"""Masks and tables that a fused op needs in another form, computed once for all layers.

A fusion describes such a value as a `Term`. What of it reads only values that several calls share is built
before the calls, and handed in:

    Layer(x0, mask)  Layer(x1, mask)      ->      wide = Expand(mask, ...)  Layer(x0, wide)  Layer(x1, wide)

In a flat graph equal terms are built once, and belong to the module of their operands and not to a layer.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import as_attributes
from onnxpass.graph.constants import constant_value
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.scopes import Scope, scope_of, set_scope
from onnxpass.graph.values import is_scalar_or_sizes
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.passes.fuse.matching import operands_of, shape_of
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import peer_key

Term: TypeAlias = "ir.Value | Literal | Size | Apply"

# What a layer does to a mask or a table before it uses it.
_PREPARING = (
    "Add",
    "Cast",
    "Expand",
    "Mul",
    "Not",
    "Reshape",
    "Slice",
    "Squeeze",
    "Sub",
    "Unsqueeze",
    "Where",
)
_MOST_LIFTED = 4


class Literal(NamedTuple):
    numbers: float | tuple[float, ...]
    dtype: ir.DataType = ir.DataType.INT64


class Size(NamedTuple):
    """One axis of a value, as a vector of one element."""

    value: ir.Value
    axis: int


@dataclasses.dataclass(frozen=True)
class Apply:
    op_type: str
    operands: tuple[Term, ...]
    attributes: tuple[ir.Attr, ...] = dataclasses.field(compare=False)
    key: Hashable


def apply(op_type: str, *operands: Term, **attributes: Any) -> Apply:
    settings = tuple(as_attributes(attributes))
    return Apply(op_type, operands, settings, tuple((a.name, attribute_key(a)) for a in settings))


def sizes(*items: "int | Term") -> Term:
    if all(isinstance(item, int) for item in items):
        return Literal(items)  # type: ignore[arg-type]
    return apply("Concat", *(Literal((item,)) if isinstance(item, int) else item for item in items), axis=0)


def leaves(term: Term) -> list[ir.Value]:
    if isinstance(term, Apply):
        return [leaf for operand in term.operands for leaf in leaves(operand)]
    return [] if isinstance(term, Literal) else [term.value if isinstance(term, Size) else term]


class Invariants:
    """Builds terms. A node may land before a later layer than the first that reads it, so sort afterwards."""

    def __init__(self, rewriter: FullRewriter) -> None:
        self._rewriter = rewriter
        self._built: dict[tuple[ir.Graph | None, Term], ir.Value] = {}
        self._lineage: dict[Size, Size] = {}

    def size(self, value: ir.Value, axis: int) -> "int | Size":
        dim = shape_of(self._rewriter, value)[axis]
        return dim if isinstance(dim, int) else Size(value, axis % len(shape_of(self._rewriter, value)))

    def is_ever_one(self, value: ir.Value, axis: int) -> bool:
        """Whether the axis is known to be 1, if only in some of the function's calls."""
        size = self.size(value, axis)
        if isinstance(size, int):
            return size == 1
        given = self.in_each_call(size, shared=False) or ()
        return any(isinstance(each, Size) and self.size(*each) == 1 for each in given)

    def lift(self, value: ir.Value, steps: int = _MOST_LIFTED) -> Term:
        """The value as a term over what its layer is given, so that its own preparing moves out too."""
        tensor, node = constant_value(value), self._rewriter.made_by(value, *_PREPARING)
        if tensor is not None and is_scalar_or_sizes(tensor) and tensor.shape.rank() < 2:
            numbers = tensor.numpy().tolist()
            return Literal(tuple(numbers) if tensor.shape.rank() else numbers, tensor.dtype)
        if (
            node is None
            or not steps
            or None in node.inputs
            or any(a.is_ref() for a in node.attributes.values())
        ):
            return value
        operands = [self.lift(operand, steps - 1) for operand in operands_of(node)]
        is_unary = sum(not isinstance(operand, Literal) for operand in operands) == 1
        is_local = self._rewriter.function is not None or peer_key(node) is not None
        return apply(node.op_type, *operands, **node.attributes) if is_unary and is_local else value

    def build(self, term: Term, name: str = "shared") -> ir.Value:
        """`name` is that of the function's new input, if it needs one."""
        rewriter = self._rewriter
        if isinstance(term, ir.Value):
            return term
        if isinstance(term, Literal):
            return rewriter.constant(np.array(term.numbers, term.dtype.numpy()))
        key = (known(rewriter.origin).graph, term := self._earliest(term) if isinstance(term, Size) else term)
        if key not in self._built or not rewriter.pruner.is_alive(self._built[key]):
            outside = self.in_each_call(term) if rewriter.function and rewriter.can_pass_in() else None
            self._built[key] = self._make(term) if outside is None else self.hand_in(outside, name)
        return self._built[key]

    def hand_in(self, terms: Sequence[Term], name: str) -> ir.Value:
        """A value that holds, in each call, one of these terms over the main graph's values."""
        if self._rewriter.function is None:
            return self.build(terms[0])
        return self._rewriter.passed_in(terms, name, lambda share: self.hand_in(share, name))

    def _make(self, term: Size | Apply) -> ir.Value:
        if isinstance(term, Size):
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
        if (tensor := constant_value(value)) is not None:
            return own[:1] if is_scalar_or_sizes(tensor) else own
        maker = value.producer()
        return own[:1] if maker is None else scope_of(maker) or own

    def in_each_call(self, term: Term, *, shared: bool = True) -> list[Term] | None:
        """The term over the main graph's values, for each call. With `shared`, only if calls share them."""
        rewriter = self._rewriter
        if isinstance(term, Literal):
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

    def _arguments(self, leaf: ir.Value | Size) -> list[Term]:
        leaf = self._earliest(leaf) if isinstance(leaf, Size) else leaf
        if self._rewriter.function is None:
            return [leaf]
        require(
            known(self._rewriter.origin).graph is self._rewriter.root
        )  # Outside its branch it might fail.
        value = leaf.value if isinstance(leaf, Size) else leaf
        lists = self._rewriter.at_each_argument(
            value, lambda given: self._arguments(Size(given, leaf.axis) if isinstance(leaf, Size) else given)
        )
        return [term for terms in lists for term in terms]

    def _earliest(self, size: Size) -> Size:
        """The same size, read from the value that it descends from, if that is outside the layers."""
        dim, at, visited = shape_of(self._rewriter, size.value)[size.axis], size, []
        while at not in self._lineage:
            visited.append(at)
            maker = at.value.producer()
            shapes = ((v, self._rewriter.fact(v).shape or ()) for v in (operands_of(maker) if maker else ()))
            earlier = next((Size(v, shape.index(dim)) for v, shape in shapes if dim in shape), None)
            if earlier is None and maker is not None:
                given = ((v, self._rewriter.fact(v).shape or ()) for v in self._rewriter.root.inputs)
                earlier = next((Size(v, shape.index(dim)) for v, shape in given if dim in shape), None)
            if earlier is None:
                self._lineage[at] = at
            at = earlier or at
        self._lineage.update(dict.fromkeys(visited, first := self._lineage[at]))
        maker = first.value.producer()
        is_outside = maker is None or (
            peer_key(maker) is None and self._rewriter.pruner.is_alive(first.value)
        )
        return first if is_outside else size
