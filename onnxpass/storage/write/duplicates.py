"""Finding equal weights, and merging those that stay in the graph."""

import hashlib
from collections.abc import Callable, Hashable, Iterable

import onnx_ir as ir

from onnxpass.storage.slots import InitializerSlot
from onnxpass.storage.write.skeleton import Hole, Skeleton, reading, remove_named
from onnxpass.tensors.files import FileTensor

_SAMPLE = 1024


def same_storage(holes: Iterable[Hole]) -> dict[Hole, Hole]:
    """Map each hole to the first that has the same tensor object, or the same range of a file."""
    first: dict[Hashable, Hole] = {}
    return {hole: first.setdefault(_storage(hole.tensor), hole) for hole in holes}


def _storage(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.source.key if isinstance(tensor, FileTensor) else id(tensor)


def same_content(holes: Iterable[Hole]) -> dict[Hole, Hole]:
    """Map each hole to the first with equal bytes. Only tensors that pass cheaper tests are hashed."""
    stored = same_storage(holes)
    rivals = [list(dict.fromkeys(stored.values()))]
    for key in (_dtype_and_shape, _sample, _digest):
        rivals = [alike for group in rivals for alike in _split(group, key) if len(alike) > 1]
    first = {hole: group[0] for group in rivals for hole in group}
    return {hole: first.get(same, same) for hole, same in stored.items()}


def _split(holes: list[Hole], key: Callable[[ir.TensorProtocol], Hashable]) -> Iterable[list[Hole]]:
    groups: dict[Hashable, list[Hole]] = {}
    for hole in holes:
        with reading(hole.name):
            groups.setdefault(key(hole.tensor), []).append(hole)
    return groups.values()


def _dtype_and_shape(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _sample(tensor: ir.TensorProtocol) -> Hashable:
    length = min(_SAMPLE, tensor.nbytes)
    starts = (0, (tensor.nbytes - length) // 2, tensor.nbytes - length)
    if isinstance(tensor, FileTensor):
        whole = tensor.source
        return tuple(whole._replace(offset=whole.offset + start, length=length).read() for start in starts)
    data = tensor.tobytes()
    return tuple(data[start : start + length] for start in starts)


def _digest(tensor: ir.TensorProtocol) -> Hashable:
    digest = hashlib.sha256()
    for chunk in tensor.source.chunks() if isinstance(tensor, FileTensor) else [tensor.tobytes()]:
        digest.update(chunk)
    return digest.digest()


def merge_initializers(skeleton: Skeleton, holes: Iterable[Hole]) -> dict[Hole, Hole]:
    """Drop the main graph's initializers that equal an earlier one. Map each to the one that replaces it.

    Inside a graph two tensors cannot share their bytes, so their consumers have to share a name.
    """
    graph = skeleton.proto.graph
    if skeleton.proto.configuration or graph.quantization_annotation:  # These refer to tensors by name too.
        return {}
    names = {tensor.name for tensor in graph.initializer} - _names_to_leave(skeleton)
    free = [hole for hole in holes if isinstance(hole.slot, InitializerSlot) and hole.name in names]
    merged = {
        hole: first
        for hole, first in same_content(free).items()
        if hole is not first and _dtype_and_shape(hole.tensor) == _dtype_and_shape(first.tensor)
    }
    _redirect(skeleton, {hole.name: first.name for hole, first in merged.items()})
    return merged


def _names_to_leave(skeleton: Skeleton) -> set[str]:
    """Return the model's input and output names, and the names that a subgraph or a function defines."""
    graph, *subgraphs = skeleton.parts.graphs
    names = {value.name for value in (*graph.input, *graph.output)}
    for inner in subgraphs:
        names.update(value.name for value in (*inner.input, *inner.initializer))
        names.update(sparse.values.name for sparse in inner.sparse_initializer)
        names.update(name for node in inner.node for name in node.output)
    for function in skeleton.proto.functions:  # Their subgraphs are in the list too, and read these names.
        names.update(function.input, (name for node in function.node for name in node.output))
    return names


def _redirect(skeleton: Skeleton, renamed: dict[str, str]) -> None:
    """Make all nodes read the new names, and remove the initializers of the old ones."""
    for graph in skeleton.parts.graphs:
        for node in graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
    remove_named(skeleton.proto.graph.initializer, set(renamed))
    remove_named(skeleton.proto.graph.value_info, set(renamed))
