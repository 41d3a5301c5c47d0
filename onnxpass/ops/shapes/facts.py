"""`Fact`, what is known of a value, and `Operation`, a node as shape rules and kernels see it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from onnxpass.ops.shapes.dims import Dims, Symbols, as_ints

T = TypeVar("T")

# The elements of a vector are followed up to this length.
MAX_ITEMS = 32
INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
DATA_TYPES = {int(dtype): dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}


class UnknownError(Exception):
    """Raised to make a rule decline: it needs something that is not known, or the node makes no sense."""


class Fact(NamedTuple):
    """What holds for a tensor on every run. None stands for unknown.

    Attributes:
        dtype: Its element type.
        shape: Its sizes, each a number or a symbolic size. Two compare equal only if they always are.
        items: The elements of a scalar or a short vector of integers or booleans, likewise.
        tensor: Its content, if it is constant.
    """

    dtype: ir.DataType | None = None
    shape: Dims | None = None
    items: Dims | None = None
    tensor: ir.TensorProtocol | None = None

    @classmethod
    def of_tensor(cls, tensor: ir.TensorProtocol) -> "Fact":
        dtype = tensor.dtype
        shape = tuple(tensor.shape.numpy())
        is_listed = (dtype in INDEX_TYPES or dtype == ir.DataType.BOOL) and is_short(shape)
        return cls(dtype, shape, tuple(map(int, tensor.numpy().flat)) if is_listed else None, tensor)

    @classmethod
    def of_attribute(cls, attribute: ir.Attr) -> "Fact":
        """Return the dtype and shape of a Constant that holds the attribute."""
        kind, value = attribute.type, attribute.value
        if value is not None and kind == ir.AttributeType.TENSOR:
            return cls(value.dtype, tuple(value.shape.numpy()))
        dtype = {"FLOAT": ir.DataType.FLOAT, "INT": ir.DataType.INT64}.get(kind.name.removesuffix("S"))
        if value is None or dtype is None:
            return cls()
        return cls(dtype, (len(value),) if kind.name.endswith("S") else ())

    @property
    def nbytes(self) -> int | None:
        shape = as_ints(self.shape)
        if shape is None or self.dtype is None:
            return None
        if self.dtype == ir.DataType.STRING:
            return 16 * math.prod(shape)
        return (self.dtype.bitwidth * math.prod(shape) + 7) // 8


UNKNOWN = Fact()


def is_short(shape: Dims | None) -> bool:
    """Whether the shape is that of a scalar, or of a vector short enough for its items to be followed."""
    if shape is None or len(shape) > 1:
        return False
    return not shape or (isinstance(shape[0], int) and shape[0] <= MAX_ITEMS)


def known(something: T | None) -> T:
    """Return the argument, or raise `UnknownError` if it is None."""
    if something is None:
        raise UnknownError
    return something


def require(condition: object) -> None:
    """Raise `UnknownError` unless the condition holds."""
    if not condition:
        raise UnknownError


def data_type(number: int) -> ir.DataType:
    """Return the dtype that an attribute such as `to` names."""
    return known(DATA_TYPES.get(number))


class Operation(NamedTuple):
    """A standard op with the facts of its operands. An omitted operand is None.

    A method that is asked for something unknown raises `UnknownError`.
    """

    op_type: str
    opset: int
    attributes: Mapping[str, ir.Attr]
    operands: Sequence[Fact | None]
    output_count: int
    symbols: Symbols

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.attributes.get(name)
        if attribute is not None and attribute.is_ref():
            raise UnknownError
        return default if attribute is None else attribute.value

    def has(self, index: int) -> bool:
        """Whether the optional operand is given."""
        return index < len(self.operands) and self.operands[index] is not None

    def operand(self, index: int = 0) -> Fact:
        return known(self.operands[index])

    def dtype(self, index: int = 0) -> ir.DataType | None:
        return self.operand(index).dtype

    def shape(self, index: int = 0) -> Dims:
        return known(self.operand(index).shape)

    def argument(self, index: int, name: str) -> Dims | None:
        """Return integers that older opsets take as an attribute and newer ones as an operand.

        They may be symbolic. Returns None if they are omitted.
        """
        if name in self.attributes:
            return tuple(self.attribute(name))
        if not self.has(index):
            return None
        fact = self.operand(index)
        if fact.items is None and fact.tensor is not None and fact.dtype in INDEX_TYPES:
            return tuple(fact.tensor.numpy().ravel().tolist())
        return known(fact.items)

    def ints(self, index: int, name: str) -> tuple[int, ...] | None:
        """Return the `argument`, which must be plain numbers."""
        argument = self.argument(index, name)
        return None if argument is None else known(as_ints(argument))

    def axis(self, default: int | None = None) -> int:
        """Return the `axis` attribute, counted from the front of the first operand."""
        return normal_axes([known(self.attribute("axis", default))], len(self.shape()))[0]


def normal_axes(axes: Sequence[int], rank: int) -> list[int]:
    """Return the axes counted from the front. They must be distinct and in range."""
    normal = [axis + rank if axis < 0 else axis for axis in axes]
    require(all(0 <= axis < rank for axis in normal) and len(set(normal)) == len(normal))
    return normal
