"""A PyTorch tensor without memory, whose values are a range of a file or a recipe over ranges.

Like a meta tensor it has only a shape and a type, but it claims the CPU, so that a model's inputs and
computed buffers can be real. An op that only moves or casts its elements gives another such tensor, which is
how transformers' own loading renames, stacks and splits a checkpoint that it never reads:

    torch.stack([w0, w1]).to(float16)   ->   Stored(cast(concatenated([w0[None], w1[None]], 0), FLOAT16))

Any other op reads its operands, and drops them afterwards. So a model runs with one weight in memory.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx.node import map_aggregate

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.storage.origin import Origin, remember_origin
from onnxpass.tensors import layouts, recipes, tiles
from onnxpass.tensors.recipes import Tensor

aten = torch.ops.aten

_is_dry = contextvars.ContextVar("is_dry", default=False)


class Stored(torch.Tensor):  # type: ignore[misc]
    """A weight that stays on disk. `tensor` is the range or the recipe that the ONNX model holds for it."""

    __torch_function__ = torch_private.no_torch_function

    def __new__(cls, tensor: Tensor) -> Any:
        return torch_private.without_memory(
            cls, tensor.shape.numpy(), torch_private.torch_dtype(tensor.dtype)
        )

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __repr__(self) -> str:
        return f"Stored({tuple(self.shape)}, {self.dtype})"

    @property
    def tensor(self) -> Tensor:
        # An assignment to `.data`, as in `Module.float()`, changes the type and nothing else.
        return recipes.cast(self._tensor, torch_private.onnx_dtype(self.dtype))

    def read(self) -> torch.Tensor:
        """Read the values into an ordinary tensor."""
        tensor, axes = layouts.untransposed(self.tensor)
        result = torch.empty(tensor.shape.numpy(), dtype=self.dtype)
        array = torch_private.onnx_tensor(result).numpy()
        for box in tiles.boxes(array.shape, recipes.tile_of(tensor)):
            array[box] = recipes.read(tensor, box)
        return result.permute(axes)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _MOVES and (moved := _MOVES[op](*args, **kwargs)) is not None:
            return [cls(part) for part in moved] if isinstance(moved, list) else cls(moved)
        if op.is_view and isinstance(args[0], cls):
            return _viewed(op, args[0], args[1:], kwargs)
        if op is aten.equal.default and all(isinstance(operand, cls) for operand in args):
            return _are_equal(*(operand.tensor for operand in args))
        return _computed(op, args, kwargs)


def lazy_tensor(weight: torch.Tensor) -> Tensor:
    """Return a stored weight's range or recipe, or a recipe that fetches any other from its device."""
    if isinstance(weight, Stored):
        return weight.tensor
    values = weight.detach()

    def fetch(box: tiles.Box) -> tiles.Array:
        return torch_private.onnx_tensor(values[box].to("cpu", copy=True)).numpy()

    return recipes.Recipe(
        fetch, torch_private.onnx_dtype(values.dtype), values.shape, [], tiles.band(values.shape)
    )


def _computed(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an op on the values of its stored operands, which it must not edit."""
    names = (argument.name for argument in torch_private.schema_of(op).arguments)
    named = dict(zip(names, args, strict=False)) | kwargs
    if any(_stored_in(named.get(name)) for name in torch_private.edited_arguments(op)):
        raise ExportError(
            f"the model edits a weight in place, with {op}, and that weight is on disk",
            way_out="load the model in Python, and export the object",
        )
    if _is_dry.get() and any(t.ndim > 1 and t.is_floating_point() for t in _stored_in((args, kwargs))):
        return _made_up(op, args, kwargs)
    args, kwargs = map_aggregate((args, kwargs), lambda x: x.read() if isinstance(x, Stored) else x)
    return op(*args, **kwargs)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Inside the block, an op on a stored matrix reads nothing and gives random numbers of its shape."""
    token = _is_dry.set(True)
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        _is_dry.reset(token)


def point_at_stored(model: ir.Model) -> None:
    """Replace each stored tensor among a translated model's initializers by its range or recipe."""
    for value in model.graph.initializers.values():
        if isinstance(weight := getattr(value.const_value, "raw", None), Stored):
            value.const_value = weight.tensor
    remember_origin(model, Origin.of(()))  # The checkpoint's layout is not the output's.


def _stored_in(tree: Any) -> list[Stored]:
    found: list[Stored] = []
    map_aggregate(tree, lambda leaf: found.append(leaf) if isinstance(leaf, Stored) else None)
    return found


def _viewed(op: Any, x: Stored, args: Any, kwargs: Any) -> Any:
    """Return a stored tensor for a view that `_MOVES` lacks, such as every second row.

    It reads all of `x`.
    """

    def views(of: torch.Tensor) -> Sequence[torch.Tensor]:
        return result if isinstance(result := op(of, *args, **kwargs), list | tuple) else [result]

    likes = op(on_meta := torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    parts = recipes.computed(
        lambda: [torch_private.onnx_tensor(view).numpy() for view in views(x.read().contiguous())],
        [(torch_private.onnx_dtype(like.dtype), tuple(like.shape)) for like in views(on_meta)],
        [x.tensor],
    )
    return list(map(Stored, parts)) if isinstance(likes, list | tuple) else Stored(parts[0])


def _made_up(op: Any, args: Any, kwargs: Any) -> Any:
    """Return random results with the shapes and dtypes that the op would give."""

    def on_meta(x: Any) -> Any:
        return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x

    def filled(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return (torch.randn if x.is_floating_point() else torch.zeros)(x.shape, dtype=x.dtype)

    args, kwargs = map_aggregate((args, kwargs), on_meta)
    return map_aggregate(op(*args, **kwargs), filled)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    shape = first.shape.numpy()
    return shape == second.shape.numpy() and all(
        np.array_equal(recipes.read(first, box), recipes.read(second, box))
        for box in tiles.boxes(shape, tiles.band(shape))
    )


def _converted(x: Stored, dtype: Any = None, device: Any = None, **_: Any) -> Tensor | None:
    dtype = dtype or x.dtype
    is_plain = dtype == x.dtype or {dtype, x.dtype} <= {torch.float32, torch.float16, torch.bfloat16}
    if not is_plain or (device is not None and device.type != "cpu"):
        return None
    return recipes.cast(x.tensor, torch_private.onnx_dtype(dtype))


def _reshaping(op: Any, x: Stored, *args: Any) -> Tensor:
    return layouts.reshaped(x.tensor, op(torch.empty(x.shape, device="meta"), *args).shape)


def _permuted(x: Stored, axes: Sequence[int]) -> Tensor:
    return layouts.transposed(x.tensor, [axis % x.ndim for axis in axes])


def _swapped(x: Stored, first: int = 0, second: int = -1) -> Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _permuted(x, axes)


def _sliced(x: Stored, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor | None:
    window = list(tiles.whole(x.shape))
    start, end, _ = slice(start, end).indices(x.shape[axis])
    window[axis] = slice(start, end)
    return layouts.sliced(x.tensor, tuple(window)) if step == 1 and start < end else None


def _selected(x: Stored, axis: int, index: int) -> Tensor | None:
    row = _sliced(x, axis, index, index + 1 or None)
    axis = axis % x.ndim
    return None if row is None else layouts.reshaped(row, [*x.shape[:axis], *x.shape[axis + 1 :]])


def _split(x: Stored, sizes: int | Sequence[int], dim: int = 0) -> list[Any] | None:
    lengths = (part.shape[dim] for part in torch.empty(x.shape, device="meta").split(sizes, dim))
    parts = [_sliced(x, dim, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    return None if any(part is None for part in parts) else parts


def _joined(parts: Sequence[Any], dim: int = 0) -> Tensor | None:
    if not all(isinstance(part, Stored) for part in parts):
        return None
    dim %= parts[0].ndim
    kinds = {(part.dtype, part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}
    return layouts.concatenated([part.tensor for part in parts], dim) if len(kinds) == 1 else None


_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.default)
# Each gives the recipe of the op's result, or None if the op has to be computed after all.
_MOVES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default, aten.clone.default), lambda x, **_: x.tensor),
    **{op: functools.partial(_reshaping, op) for op in (*_RESHAPES, aten._unsafe_view.default)},
    aten._to_copy.default: _converted,
    aten.t.default: _swapped,
    aten.transpose.int: _swapped,
    aten.permute.default: _permuted,
    aten.expand.default: lambda x, shape, **_: x.tensor if tuple(shape) == x.shape else None,
    aten.slice.Tensor: _sliced,
    aten.select.int: _selected,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.cat.default: _joined,
    aten.stack.default: lambda parts, dim=0: _joined([part.unsqueeze(dim) for part in parts], dim),
}
