"""`Kernel`, and the sets of dtypes and the conditions on values that kernels are declared with."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, known

T = ir.DataType
Types = frozenset[ir.DataType]

BOOL = frozenset({T.BOOL})
INT64 = frozenset({T.INT64})
INDICES = frozenset({T.INT32, T.INT64})
SIGNED = INDICES | {T.INT8, T.INT16}
INTEGERS = SIGNED | {T.UINT8, T.UINT16, T.UINT32, T.UINT64}
# onnxruntime has no kernel in double precision for many ops.
SINGLE = frozenset({T.FLOAT16, T.FLOAT})
FLOATS = SINGLE | {T.DOUBLE}
NUMBERS = FLOATS | INTEGERS
# Nothing is computed in bfloat16 or a narrower type. They are only moved and converted.
MOVABLE = NUMBERS | BOOL | {T.BFLOAT16}
FLOAT8 = frozenset({T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ})
PACKED = frozenset({T.INT2, T.UINT2, T.INT4, T.UINT4})
NARROW = FLOAT8 | PACKED

# An attribute that may have any value that is valid and finite.
ANY: Collection[object] = ()
FLAG = (0, 1)

NOT_FOR_THESE_VALUES = "no kernel for these values"

# The newest opset that onnxruntime runs, and so the newest in which a kernel can be tested.
_NEWEST_TESTED = 28
_MODERATE = 2.0**20


class SkippedError(Exception):
    """Raised to leave a node with constant operands unfolded. The message is the reason for the report."""


SlownessTest = Callable[[Operation, Sequence[Fact]], bool]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An op implemented in numpy, with the versions, dtypes, attributes and values for which it may fold.

    Attributes:
        compute: Takes the op, the facts of its results and its operands, of which an omitted one is None.
        types: The dtypes that the operand at the position `data` may have.
        other_types: Further dtypes that the other operands and the results may have.
        attributes: The values that each may have. An attribute that is not named here is not allowed.
        values: What must hold of each operand. Runtimes differ on the rest, or reject them.
        outputs: The most outputs that a node may have.
        moves: Whether elements are only moved or converted. Otherwise float16 is computed in float32.
        sized_by_data: Whether the results' size is known only afterwards. The operands' size bounds it.
        is_slow: Whether computing it would take too long.
    """

    compute: Callable[..., Any]
    types: Types
    other_types: Types = frozenset()
    attributes: Mapping[str, Collection[object]] = dataclasses.field(default_factory=dict)
    versions: range = range(1, _NEWEST_TESTED + 1)
    values: Callable[[np.ndarray], bool] | None = None
    data: int = 0
    outputs: int = 1
    moves: bool = False
    sized_by_data: bool = False
    is_slow: SlownessTest | None = None


def since(version: int) -> range:
    """Return the op versions from this one up to the newest that can be tested."""
    return range(version, _NEWEST_TESTED + 1)


def larger_than(elements: int) -> SlownessTest:
    """Return an `is_slow` test for a first operand of more than this many elements."""
    return lambda op, results: size_of(op.operand()) > elements


def shape_of(fact: Fact) -> tuple[int, ...]:
    return known(as_ints(fact.shape))


def size_of(fact: Fact) -> int:
    return math.prod(shape_of(fact))


def only_if(condition: object) -> None:
    """Decline to fold unless the condition holds, for values on which runtimes differ."""
    if not condition:
        raise SkippedError(NOT_FOR_THESE_VALUES)


def filled(array: np.ndarray) -> bool:
    """Whether the array is not empty."""
    return array.size > 0


def ordered(array: np.ndarray) -> bool:
    """Whether the array is free of NaN, which has no agreed place in an order."""
    return array.dtype.kind != "f" or not np.isnan(array).any()


def finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def moderate(array: np.ndarray) -> bool:
    """Whether sums and squares are so far from overflowing that their order decides only rounding."""
    is_exempt = array.dtype.kind != "f" or not array.size
    return is_exempt or (float(array.min()) >= -_MODERATE and float(array.max()) <= _MODERATE)


def filled_and_moderate(array: np.ndarray) -> bool:
    return filled(array) and moderate(array)
