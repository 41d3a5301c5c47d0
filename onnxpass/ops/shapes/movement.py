"""Shape rules for ops that read shapes, or select and rearrange elements."""

import math
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.ops.shapes.arithmetic import ShapeRule, broadcast
from onnxpass.ops.shapes.dims import Dim, Dims, as_ints, at_least, exact_quotient
from onnxpass.ops.shapes.facts import INDEX_TYPES, Fact, Operation, is_short, known, normal_axes, require

_PAST_ANY_END = 2**62
_FIRST_OPSET_WITH_NEGATIVE_AXES = 11


class AxisSlice(NamedTuple):
    """What a Slice takes along one axis."""

    start: Dim
    end: Dim
    step: int

    def is_whole(self, size: Dim) -> bool:
        """Whether it surely takes all of an axis of this size."""
        from_start = self.start == 0 or at_least(0 - self.start - size, 0)
        to_end = at_least(self.end, _PAST_ANY_END) or at_least(self.end - size, 0)
        return self.step == 1 and from_start and to_end

    def indices(self, size: int) -> range:
        """Return the indices that it takes from an axis of this size."""
        start, end = known(as_ints((self.start, self.end)))
        require(self.step > 0 or end not in (2**31 - 1, 2**63 - 1))  # Runtimes disagree on where this ends.
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        if self.step > 0:
            return range(min(max(start, 0), size), min(max(end, 0), size), self.step)
        return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), self.step)


def slices_of(op: Operation) -> dict[int, AxisSlice]:
    """Return what a Slice takes, for each axis that it names."""
    starts, ends = known(op.argument(1, "starts")), known(op.argument(2, "ends"))
    axes = normal_axes(op.ints(3, "axes") or range(len(starts)), len(op.shape()))
    steps = op.ints(4, "steps") or (1,) * len(starts)
    require(len(axes) == len(starts) == len(ends) == len(steps) and all(steps))
    return {
        axis: AxisSlice(start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def permutation_of(op: Operation) -> tuple[int, ...]:
    """Return a Transpose's permutation."""
    given = op.attribute("perm")
    permutation = tuple(reversed(range(len(op.shape()))) if given is None else given)
    require(sorted(permutation) == list(range(len(permutation))))
    return permutation


def _view(op: Operation, shape: Dims) -> Fact:
    """Return the first operand's fact in another shape. A vector keeps its items."""
    source = op.operand()
    is_whole = source.items is not None and (shape or (1,)) == (len(source.items),)
    return Fact(source.dtype, shape, source.items if is_whole else None)


def _identity(op: Operation) -> Fact:
    return op.operand()._replace(tensor=None)


def _shape(op: Operation) -> Fact:
    if op.operand().shape is None:
        return Fact(ir.DataType.INT64, (op.symbols.fresh(),))
    dims = op.shape()[op.attribute("start") : op.attribute("end")]
    return Fact(ir.DataType.INT64, (len(dims),), dims)


def _size(op: Operation) -> Fact:
    return Fact(ir.DataType.INT64, (), (op.symbols.product(op.shape()),))


def _reshape(op: Operation) -> Fact:
    source = op.operand().shape
    target = known(op.argument(1, "shape"))
    copies = not op.attribute("allowzero")
    require(not copies or source is None or 0 not in target[len(source) :])
    dims = [_reshaped_size(op, axis, entry, copies=copies) for axis, entry in enumerate(target)]
    require(dims.count(-1) <= 1)
    unsure = [
        axis for axis, dim in enumerate(dims) if dim == -1 or (dim != target[axis] and target[axis] != 0)
    ]
    for axis in unsure:
        rest = [*dims[:axis], *dims[axis + 1 :]]
        # The count of elements settles one size, unless the others may multiply to zero.
        if source is not None and (dims[axis] == -1 or all(at_least(dim, 1) for dim in rest)):
            dims[axis] = _remaining(op, source, rest, may_be_empty=not (copies or op.symbols.as_intended))
        elif dims[axis] == -1:
            dims[axis] = op.symbols.fresh()
    old, new = as_ints(source), as_ints(dims)
    require(old is None or new is None or math.prod(old) == math.prod(new))
    return _view(op, tuple(dims))


def _reshaped_size(op: Operation, axis: int, entry: Dim, *, copies: bool) -> Dim:
    """Return the size that an entry of a Reshape's shape gives, or -1. With `copies`, 0 keeps a size."""
    source = op.operand().shape
    if entry == -1 or at_least(entry, 1):
        return entry
    if not at_least(entry, 0):  # It may turn out to be -1.
        return op.symbols.fresh()
    if not copies or (op.symbols.as_intended and entry != 0):
        return entry
    if source is None:
        return op.symbols.fresh()
    if source[axis : axis + 1] in ((), (entry,)):
        return entry
    return source[axis] if entry == 0 else op.symbols.derived("unless zero", entry, source[axis])


def part_of_split(split: Operation, at: Operation) -> Fact:
    """Infer a SequenceAt of a SplitToSequence that is given sizes."""
    shape, axis = list(split.shape()), split.axis(0)
    (position,) = known(at.ints(1, "position"))
    sizes = known(split.ints(1, "split"))
    total = shape[axis]
    require(split.attribute("keepdims", 1))
    if not split.shape(1):
        require(isinstance(total, int) and sizes[0] > 0)
        whole, rest = divmod(known(as_ints([total]))[0], sizes[0])
        require(-whole - bool(rest) <= position < whole + bool(rest))
        shape[axis] = rest if rest and position in (whole, -1) else sizes[0]
    else:
        require(-len(sizes) <= position < len(sizes))
        shape[axis] = sizes[position]
    return Fact(split.dtype(), tuple(shape))


def _remaining(op: Operation, source: Dims, others: list[Dim], *, may_be_empty: bool) -> Dim:
    """Return the size that -1 stands for. With `may_be_empty`, the node runs even if another size is 0."""
    left = list(source)
    right = []
    for dim in others:
        if dim in left and dim != 0:
            left.remove(dim)
        else:
            right.append(dim)
    # Beside a zero, onnxruntime divides the products of the sizes that are not zero.
    if may_be_empty and not any(all(at_least(dim, 1) for dim in dims) for dims in (others, (*left, *right))):
        return op.symbols.derived("beside zero", source, tuple(others))
    total, part = op.symbols.product(left), op.symbols.product(right)
    quotient = exact_quotient(total, part)
    return op.symbols.derived("Div", total, part) if quotient is None else quotient


def _flatten(op: Operation) -> Fact:
    shape, axis = op.shape(), op.attribute("axis", 1)
    require(-len(shape) <= axis <= len(shape))
    return _view(op, (op.symbols.product(shape[:axis]), op.symbols.product(shape[axis:])))


def _axes_of_ones(op: Operation) -> tuple[int, ...] | None:
    """Return the axes of a Squeeze or Unsqueeze.

    In old opsets onnxruntime takes a negative axis, but ONNX's checker would reject the shape that it gives.
    """
    axes = op.ints(1, "axes")
    require(op.opset >= _FIRST_OPSET_WITH_NEGATIVE_AXES or min(axes or [0]) >= 0)
    return axes


def _squeeze(op: Operation) -> Fact:
    shape = op.shape()
    given = _axes_of_ones(op)
    if given is None:
        return _view(op, tuple(dim for dim in known(as_ints(shape)) if dim != 1))
    axes = normal_axes(given, len(shape))
    # Runtimes disagree on an empty list of axes.
    require(axes and all(shape[axis] == 1 or not isinstance(shape[axis], int) for axis in axes))
    return _view(op, tuple(dim for axis, dim in enumerate(shape) if axis not in axes))


def _unsqueeze(op: Operation) -> Fact:
    dims = list(op.shape())
    given = known(_axes_of_ones(op))
    for axis in sorted(normal_axes(given, len(dims) + len(given))):
        dims.insert(axis, 1)
    return _view(op, tuple(dims))


def _transpose(op: Operation) -> Fact:
    shape, permutation = op.shape(), permutation_of(op)
    require(len(shape) == len(permutation))
    return _view(op, tuple(shape[axis] for axis in permutation))


def _concat(op: Operation) -> Fact:
    facts = [known(fact) for fact in op.operands]
    axis = op.axis()
    shapes = [known(fact.shape) for fact in facts]
    require(all(len(shape) == len(shapes[0]) for shape in shapes))
    # onnxruntime lets an empty operand differ on the other axes, so only one that is surely filled decides.
    filled = [shape for shape in shapes if all(at_least(dim, 1) for dim in shape)]
    columns = zip(*(filled[:1] or shapes), strict=True)
    recipe = ("concat", axis, *shapes)
    dims = [c[0] if len(set(c)) == 1 else op.symbols.derived(at, recipe) for at, c in enumerate(columns)]
    dims[axis] = 0
    for shape in shapes:
        dims[axis] = op.symbols.bounded(dims[axis] + shape[axis])
    is_listed = all(fact.items is not None for fact in facts)
    items = tuple(item for fact in facts for item in known(fact.items)) if is_listed else None
    return Fact(op.dtype(), tuple(dims), items)


def _slice(op: Operation) -> Fact:
    dims, items = list(op.shape()), op.operand().items
    for axis, cut in slices_of(op).items():
        size = dims[axis]
        if cut.is_whole(size):
            continue
        if isinstance(size, int) and as_ints(cut):
            dims[axis] = len(cut.indices(size))
            items = items and tuple(items[index] for index in cut.indices(size))
            continue
        items = None
        is_prefix = cut.start == 0 and cut.step == 1 and at_least(cut.end, 0)
        if is_prefix and at_least(size - cut.end, 0):
            dims[axis] = cut.end
        elif is_prefix and isinstance(size, int) and size > 0:
            dims[axis] = op.symbols.clamped(cut.end, size)
        else:
            dims[axis] = op.symbols.derived("slice", size, cut)
    return Fact(op.dtype(), tuple(dims), items)


def _split(op: Operation) -> list[Fact]:
    shape, axis = op.shape(), op.axis(0)
    count = op.output_count
    total = shape[axis]
    sizes = op.argument(1, "split")
    if not sizes and isinstance(total, int):
        most = -(-total // count)
        sizes = (*[most] * (count - 1), total - most * (count - 1))
    sizes = sizes or (known(exact_quotient(total, count)),) * count
    require(len(sizes) == count and all(at_least(size, 0) for size in sizes))
    return [Fact(op.dtype(), (*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]


def _sizes(op: Operation, index: int) -> Dims:
    """Return the items of an operand that holds a shape or repeats."""
    entries = known(op.argument(index, ""))
    require(not any(isinstance(entry, int) and entry < 0 for entry in entries))
    return tuple(map(op.symbols.as_size, entries))


def _expand(op: Operation) -> Fact:
    shape = broadcast(op.symbols, (op.shape(), _sizes(op, 1)))
    return _view(op, shape) if shape == op.shape() else Fact(op.dtype(), shape)


def _constant_of_shape(op: Operation) -> Fact:
    fill = op.attribute("value")
    shape = _sizes(op, 0)
    require(fill is None or fill.size == 1)
    if fill is None or fill.dtype not in INDEX_TYPES or not is_short(shape):
        return Fact(ir.DataType.FLOAT if fill is None else fill.dtype, shape)
    return Fact(fill.dtype, shape, (fill.numpy().item(),) * known(as_ints(shape or (1,)))[0])


def _tile(op: Operation) -> Fact:
    require(len(op.shape()) == len(_sizes(op, 1)))
    return Fact(op.dtype(), tuple(map(op.symbols.product, zip(op.shape(), _sizes(op, 1), strict=True))))


def _pad(op: Operation) -> Fact:
    dims = list(op.shape())
    pads = known(op.argument(1, "pads"))
    axes = normal_axes(op.ints(3, "axes") or range(len(dims)), len(dims))
    require(len(pads) == 2 * len(axes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = op.symbols.as_size(op.symbols.bounded(dims[axis] + before + after))
    return Fact(op.dtype(), tuple(dims))


RULES: dict[str, ShapeRule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": _identity,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
