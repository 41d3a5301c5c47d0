"""Comparing tensors by their content, a chunk at a time."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnxpass.tensors.file_ranges import Range
from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.recipes import Recipe, Tensor, is_divisible, read
from onnxpass.tensors.stacks import Row
from onnxpass.tensors.tiles import SMALL_ELEMENTS, Array, Box, band, boxes

# Two chunks and their difference stay in the processor's cache.
_CHUNK_ELEMENTS = 1 << 16
_MOST_COMPARED = 4


class Distance(NamedTuple):
    relative: float
    max_abs: float


class Contents:
    """Gives tensors keys that are equal exactly if their dtypes, shapes and bits are.

    A tensor is compared with the first few that start like it. Hashing is slower than reading, so only a
    tensor that equals none of those is hashed.
    """

    def __init__(self) -> None:
        self._with_start: dict[Hashable, list[Tensor]] = {}
        self._keys: dict[int, tuple[Hashable, Tensor]] = {}  # It holds the tensor, so no id is used twice.

    def key(self, tensor: Tensor) -> Hashable:
        if id(tensor) not in self._keys:
            self._keys[id(tensor)] = self._new_key(tensor), tensor
        return self._keys[id(tensor)][0]

    def _new_key(self, tensor: Tensor) -> Hashable:
        if tensor.dtype == ir.DataType.STRING:
            return tensor.dtype, tensor.shape.numpy(), tuple(tensor.numpy().flat)
        start = tensor.dtype, tensor.shape.numpy(), bytes(next(_chunks(tensor, SMALL_ELEMENTS), b""))
        if tensor.size <= SMALL_ELEMENTS:
            return start
        alike = self._with_start.setdefault(start, [])
        for position, other in enumerate(alike):
            if all(a == b for a, b in zip(_chunks(other), _chunks(tensor), strict=True)):
                return start, position
        if len(alike) < _MOST_COMPARED:
            alike.append(tensor)
            return start, len(alike) - 1
        digest = hashlib.sha256()
        for chunk in _chunks(tensor):
            digest.update(chunk)
        return start, digest.digest()


def distance(first: Tensor, second: Tensor) -> Distance | None:
    """Measure how far apart two tensors are. It is None unless they hold comparable numbers in one shape."""
    dtypes = first.dtype, second.dtype
    is_comparable = all(map(_is_float, dtypes)) or all(map(_is_integer, dtypes))
    if not is_comparable or first.shape.numpy() != second.shape.numpy():
        return None
    apart = length = largest = 0.0
    is_wide = any(dtype == ir.DataType.DOUBLE or dtype.is_integer() for dtype in dtypes)
    scratch = np.empty(min(first.size, _CHUNK_ELEMENTS), np.float64 if is_wide else np.float32)
    with np.errstate(all="ignore"):
        for a, b in zip(_arrays(first, scratch.dtype), _arrays(second, scratch.dtype), strict=True):
            chunk_apart, chunk_length, chunk_largest = _squares(a, b, scratch[: len(a)])
            apart += chunk_apart
            length += chunk_length
            largest = max(largest, chunk_largest)
    if not length:
        return Distance(math.inf if apart else 0.0, largest)
    return Distance(math.sqrt(apart / length), largest)


def dequantized(codes: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, block: int) -> Tensor:
    """Return a recipe for the result of a DequantizeLinear."""
    shape = codes.shape.numpy()
    if not is_divisible(codes):
        codes = ir.Tensor(codes.numpy(), codes.dtype)

    def spread(table: Array, box: Box) -> Array:
        if table.size == 1:
            return table.reshape(())
        positions = np.arange(box[axis].start, box[axis].stop) // (block or 1)
        if block:
            whole_axis = tuple(slice(None) if at == axis else part for at, part in enumerate(box))
            return table[whole_axis].take(positions, axis)
        return table[positions].reshape(-1, *[1] * (len(shape) - axis - 1))

    factors = scales.numpy().astype(np.float32)
    offsets = np.zeros(()) if zeros is None else zeros.numpy().astype(np.float32)

    def compute(box: Box) -> Array:
        return (read(codes, box).astype(np.float32) - spread(offsets, box)) * spread(factors, box)

    return Recipe(compute, ir.DataType.FLOAT, shape, [codes], band(shape))


def _is_float(dtype: ir.DataType) -> bool:
    return dtype.is_floating_point() and dtype.bitwidth >= 8


def _is_integer(dtype: ir.DataType) -> bool:
    return dtype.is_integer() and dtype.bitwidth >= 8


def _squares(a: Array, b: Array, scratch: Array) -> tuple[float, float, float]:
    """Return the squared norms of `a - b` and of `a`, and the largest difference."""
    delta = np.subtract(a, b, out=scratch)
    apart = float(delta @ delta)
    length = float(a @ a)
    if not (math.isfinite(apart) and 0 < length < math.inf):
        # Equal infinities and NaNs are no difference, and float32 may have overflowed or underflowed.
        delta = np.nan_to_num(a.astype(np.float64) - b, nan=math.inf, posinf=math.inf, neginf=math.inf)
        delta[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        finite = a[np.isfinite(a)].astype(np.float64)
        apart = float(delta @ delta)
        length = float(finite @ finite)
    return apart, length, float(max(delta.max(), -delta.min()))


def _arrays(tensor: Tensor, working: npt.DTypeLike) -> Iterator[Array]:
    for chunk in _chunks(tensor):
        yield np.frombuffer(chunk, tensor.dtype.numpy()).astype(working, copy=False)


def _chunks(tensor: Tensor, elements: int = _CHUNK_ELEMENTS) -> Iterator[bytes | bytearray]:
    """Yield the tensor's bytes, those of so many elements at a time. A chunk may overwrite the one before."""
    step = elements * tensor.dtype.bitwidth // 8
    stored = _range_of(tensor)
    if stored is None:
        yield from _cut(_bands(tensor), step)
        return
    with stored.file.reading() as stream:
        buffer = bytearray()  # Fresh memory for each chunk costs more than reading it.
        for start in range(0, stored.length, step):
            if (length := min(step, stored.length - start)) != len(buffer):
                buffer = bytearray(length)
            stream.seek(stored.offset + start)  # The tensors of a replaced file share one stream.
            stream.readinto(buffer)  # type: ignore[attr-defined]
            yield buffer


def _bands(tensor: Tensor) -> Iterator[bytes]:
    """Yield the bytes of a tensor that is in no data file, in parts if it can be computed in parts."""
    if not (isinstance(tensor, Recipe) and tensor.is_divisible and tensor.dtype.bitwidth >= 8):
        yield tensor.tobytes()
        return
    shape = tensor.shape.numpy()
    yield from (read(tensor, box).tobytes() for box in boxes(shape, band(shape)))


def _cut(parts: Iterable[bytes], step: int) -> Iterator[bytes]:
    """Yield the same bytes in pieces of one length, but for the last."""
    rest = b""
    for part in parts:
        content = rest + part
        whole = len(content) - len(content) % step
        yield from (content[start : start + step] for start in range(0, whole, step))
        rest = content[whole:]
    if rest:
        yield rest


def _range_of(tensor: Tensor) -> Range | None:
    """Return where the tensor lies in a data file, also if it is one layer of a rolled model's stack."""
    if isinstance(tensor, FileTensor):
        return tensor.source
    if isinstance(tensor, Row) and tensor.dtype.bitwidth >= 8:
        stack, index = tensor.row_of
        if (whole := _range_of(stack)) is not None:
            return Range(whole.file, whole.offset + index * tensor.nbytes, tensor.nbytes)
    return None
