"""Cheap questions about a stored tensor, which read at most a small block of it."""

import numpy as np
import onnx_ir as ir

from onnxpass.tensors.recipes import read

_SAMPLE_SIDE = 64


def is_matrix(tensor: ir.TensorProtocol) -> bool:
    """Whether at least two axes are longer than 1."""
    return sum(size > 1 for size in tensor.shape.numpy()) > 1


def sample_of(matrix: ir.TensorProtocol) -> np.ndarray:
    """Return a block from the middle of a tensor, since its first rows may be padding."""
    sizes = matrix.shape.numpy()
    starts = (max(0, (size - _SAMPLE_SIDE) // 2) for size in sizes)
    box = tuple(slice(at, min(size, at + _SAMPLE_SIDE)) for at, size in zip(starts, sizes, strict=True))
    return read(matrix, box).astype(np.float32)


def are_whole_numbers(elements: np.ndarray) -> bool:
    """Whether all are integers and some are not zero, as in indices or a mask and in no learned table."""
    return bool(elements.any() and np.array_equal(elements, np.round(elements)))
