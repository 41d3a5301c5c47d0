"""Two kinds of tensor that onnx-ir lacks: one that reads its data file safely, and a sparse one."""

import weakref
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.tensors import tiles
from onnxpass.tensors.file_ranges import Range


class FileTensor(ir.ExternalTensor):
    """A tensor in a data file. Each read opens the file, checks that it is unchanged, and keeps nothing.

    `problem` says why the data cannot be read, in a model that was loaded without checking it. `extras` are
    the reference's other entries, such as `checksum`.
    """

    _alive: ClassVar[weakref.WeakValueDictionary[int, "FileTensor"]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        like: ir.TensorProtocol,
        source: Range,
        problem: str = "",
        extras: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(
            source.file.location,
            source.offset,
            source.length,
            like.dtype,
            shape=ir.Shape(like.shape.numpy()),
            name=like.name or "",
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props or {}),
            base_dir=source.file.folder,
        )
        self._source = source
        self.problem = problem
        self.extras = dict(extras or {})
        self._alive[id(self)] = self

    @classmethod
    def alive(cls) -> list["FileTensor"]:
        """Return every instance, even one inside a recipe. Other threads may be making more meanwhile."""
        return [tensor for reference in cls._alive.valuerefs() if (tensor := reference()) is not None]

    @property
    def source(self) -> Range:
        """The bytes in the file. Raises `InputError` if they cannot be read."""
        if self.problem:
            raise InputError(self.problem)
        if not self.valid():
            raise self._source.file.changed()
        return self._source

    @property
    def location(self) -> str:
        return self._source.file.location

    @property
    def offset(self) -> int:
        return self._source.offset

    @property
    def path(self) -> str:
        return str(self._source.file.path)

    def move_to(self, source: Range, checksum: str | None = None) -> None:
        """Read the same bytes from another file from now on, which has this checksum."""
        self._source = source
        self.base_dir = source.file.folder
        if self.extras.pop("checksum", None) and checksum:
            self.extras["checksum"] = checksum

    def numpy(self) -> npt.NDArray[Any]:
        dims = self.shape.numpy()
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype, dims=dims, raw_data=self.tobytes())
            return ir.serde.TensorProtoTensor(packed).numpy()
        return self.read(tiles.whole(dims))

    def read(self, box: tiles.Box) -> npt.NDArray[Any]:
        """Read the elements in a box. The dtype must take whole bytes."""
        starts, length = tiles.runs(self.shape.numpy(), box)
        width = self.dtype.bitwidth // 8
        data = np.empty((len(starts), length * width), np.uint8)
        self.source.read_into((start * width, row.data) for start, row in zip(starts, data, strict=True))
        return data.reshape(-1).view(self.dtype.numpy().newbyteorder("<")).reshape(tiles.shape_of(box))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return self.source.read()

    def tofile(self, file: Any) -> None:
        for chunk in self.source.chunks():
            file.write(chunk)


class SparseTensor(ir.LazyTensor):
    """A sparse tensor that looks dense to passes, which can rename, move or drop it. It is saved sparse.

    `is_attribute` marks the attribute of an op other than Constant, where a dense tensor would not do.
    """

    def __init__(
        self, values: ir.TensorProtocol, indices: ir.TensorProtocol, shape: ir.Shape, *, is_attribute: bool
    ) -> None:
        super().__init__(lambda: _dense(values, indices, shape), values.dtype, shape, name=values.name)
        self.values = values
        self.indices = indices
        self.is_attribute = is_attribute


def _dense(values: ir.TensorProtocol, indices: ir.TensorProtocol, shape: ir.Shape) -> ir.TensorProtocol:
    is_text = values.dtype == ir.DataType.STRING
    dims = shape.numpy()
    dense = np.full(dims, b"", object) if is_text else np.zeros(dims, values.dtype.numpy())
    if values.size:
        where = indices.numpy()
        try:
            flat = where if where.ndim == 1 else np.ravel_multi_index(where.T, dims)
            dense.reshape(-1)[flat] = values.numpy()
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"the indices of sparse tensor {values.name!r} do not fit its shape; export the model again"
            ) from error
    return ir.StringTensor(dense) if is_text else ir.Tensor(dense, values.dtype)


def is_in_memory(tensor: ir.TensorProtocol) -> bool:
    """Whether the tensor holds its own bytes, so that no file matters to it."""
    return isinstance(tensor, ir.Tensor | ir.serde.TensorProtoTensor | ir.StringTensor | ir.PackedTensor)
