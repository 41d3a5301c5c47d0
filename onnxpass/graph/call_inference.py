"""Shape inference of a function's body for each call, where the calls differ in attributes or ranks.

A walk with only the facts that all calls share can lose a rank or a size that every call agrees on:

    F<k = [1]>(x)   F<k = [3]>(x)   with   F<k>(x) { y = MaxPool<kernel_shape = @k>(x) }

Without `k` nothing is known of `y`, though in both calls it has the batch and the channels of `x`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.fingerprints import attribute_key
from onnxpass.ops.shapes.dims import Dim, Dims, symbols_in
from onnxpass.ops.shapes.facts import INDEX_TYPES, MAX_ITEMS, Fact

_T = ir.AttributeType
Join = Callable[[Sequence[Fact], dict[Dims, Dim]], Fact]


class CallAttributes:
    """Carries the attributes that calls set, and that can decide a shape, into the body's inference.

    Each is encoded as the `tensor` of a fact, and travels with the call's arguments. Equal values share one.
    """

    def __init__(self) -> None:
        self._tensors: dict[Hashable, ir.TensorProtocol] = {}
        self._attributes: dict[int, ir.Attr] = {}

    def fact(self, attribute: ir.Attr) -> Fact:
        """Return the fact that stands for the attribute."""
        fact = Fact.of_attribute(attribute)
        if (tensor := _as_tensor(attribute)) is None:
            return fact
        tensor = self._tensors.setdefault(attribute_key(attribute), tensor)
        self._attributes[id(tensor)] = attribute
        return fact._replace(tensor=tensor)

    def resolved(self, attributes: Mapping[str, ir.Attr], given: Mapping[str, Fact]) -> dict[str, ir.Attr]:
        """Return a node's attributes, with each reference that the call sets replaced by its value."""
        result = dict(attributes)
        for name, attribute in attributes.items():
            fact = given.get(attribute.ref_attr_name or "")
            found = None if fact is None else self._attributes.get(id(fact.tensor))
            if found is not None and found.type == attribute.type:
                result[name] = ir.Attr(name, found.type, found.value)
        return result


def _as_tensor(attribute: ir.Attr) -> ir.TensorProtocol | None:
    """Encode an attribute as a tensor, if it is of a kind that can decide a shape."""
    kind, value = attribute.type, attribute.value
    if value is None:
        return None
    if kind == _T.TENSOR:
        return value if value.dtype in INDEX_TYPES and value.size <= MAX_ITEMS else None
    if kind == _T.STRING:
        return ir.StringTensor([value.encode() if isinstance(value, str) else value], shape=ir.Shape([]))
    return ir.Tensor(np.array(value, np.int64)) if kind in (_T.INT, _T.INTS) else None


def hides_shapes(columns: Sequence[Sequence[Fact]], joined: Sequence[Fact]) -> bool:
    """Whether joining the calls' arguments lost a rank, or an attribute's value, that each call has."""
    return any(
        any(fact.tensor is not None for fact in facts)
        or (common.shape is None and all(fact.shape is not None for fact in facts))
        for facts, common in zip(columns, joined, strict=True)
    )


class PerCallFacts:
    """The facts of a body's values in each of its calls, to fill in what the joint walk does not find."""

    def __init__(self, facts: Sequence[Mapping[ir.Value, Fact]], join: Join) -> None:
        self._facts = facts
        self._join = join
        # For the sizes that an axis has in the calls, its size in the joint walk.
        self._shared: dict[Dims, Dim] = {}
        self._replaced: dict[Dim, Dim] = {}

    def tie(self, value: ir.Value, fact: Fact) -> None:
        """Record which size of the walk over all calls stands for each combination of the calls' own sizes.

        `fact` is the value's in that walk. Other values with the same sizes then get the same symbols.
        """
        shapes = [each.shape or () for each in self._in_calls(value)]
        if fact.shape and shapes and all(len(shape) == len(fact.shape) for shape in shapes):
            for sizes, size in zip(zip(*shapes, strict=True), fact.shape, strict=True):
                is_one_number = len(set(sizes)) == 1 and isinstance(sizes[0], int)
                self._shared.setdefault(sizes, sizes[0] if is_one_number else size)

    def filled_in(self, value: ir.Value, fact: Fact, older: int) -> Fact:
        """Return the fact, improved with the rank and the sizes that all calls agree on.

        Only sizes with a symbol whose serial is above `older` are replaced, since those are new at this node.
        """
        facts = self._in_calls(value)
        shape = self._join([Fact(shape=each.shape) for each in facts], self._shared).shape if facts else None
        if fact.shape is None:
            return fact._replace(shape=shape)
        if shape is None or len(shape) != len(fact.shape):
            return fact
        for own, agreed in zip(fact.shape, shape, strict=True):
            if any(symbol.serial > older for symbol in symbols_in(own)):
                self._replaced.setdefault(own, agreed)
        return fact._replace(shape=tuple(self._replaced.get(size, size) for size in fact.shape))

    def _in_calls(self, value: ir.Value) -> list[Fact]:
        """Return the value's fact in each call, or none if a rewrite has created the value since."""
        return [facts[value] for facts in self._facts if value in facts]
