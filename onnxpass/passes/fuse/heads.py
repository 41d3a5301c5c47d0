"""Queries, keys and values as `[batch, heads, positions, size]`, whatever layout they are stored in."""

from typing import NamedTuple

import onnx_ir as ir

from onnxpass.ops.shapes.dims import Dim, Dims
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.fuse.matching import only_reader, operands_of, shape_of
from onnxpass.rewrite.full_rewriter import FullRewriter

# Between positions before heads, as a projection leaves them, and heads before positions.
SWAP = (0, 2, 1, 3)


class View(NamedTuple):
    """`Transpose<perm>(value)`, which need not exist."""

    value: ir.Value
    perm: tuple[int, ...]

    @classmethod
    def of(cls, rewriter: FullRewriter, value: ir.Value) -> "View":
        return cls(value, tuple(range(len(shape_of(rewriter, value)))))

    def shape(self, rewriter: FullRewriter) -> Dims:
        return tuple(shape_of(rewriter, self.value)[axis] for axis in self.perm)

    def swapped(self, first: int, second: int) -> "View":
        perm = list(self.perm)
        perm[first], perm[second] = perm[second], perm[first]
        return View(self.value, tuple(perm))

    def peeled(self, rewriter: FullRewriter) -> "View":
        """The same, of the value before any Transposes."""
        value, perm = self
        while (node := rewriter.made_by(value, "Transpose")) and not any(
            a.is_ref() for a in node.attributes.values()
        ):
            inner = node.attributes.get_ints("perm") or range(len(perm))[::-1]
            value, perm = operands_of(node)[0], tuple(inner[axis] for axis in perm)
        return View(value, perm)

    @property
    def is_plain(self) -> bool:
        return list(self.perm) == sorted(self.perm)

    def built(self, rewriter: FullRewriter) -> ir.Value:
        return self.value if self.is_plain else rewriter.op("Transpose", self.value, perm=self.perm)


def merged(rewriter: FullRewriter, view: View) -> ir.Value:
    """`[batch, positions, heads * size]`. The heads and their size are numbers."""
    batch, heads, positions, size = view.shape(rewriter)
    stored = view.swapped(1, 2).peeled(rewriter)
    if stored.is_plain and (reshape := rewriter.made_by(stored.value, "Reshape")):
        flat = operands_of(reshape)[0]
        if rewriter.fact(flat).shape == (batch, positions, heads * size):
            return flat
    return rewriter.op("Reshape", stored.built(rewriter), rewriter.constant([0, 0, heads * size]))


def split(rewriter: FullRewriter, flat: ir.Value, heads: Dim, size: Dim) -> ir.Value:
    """`[batch, positions, heads, size]`."""
    return rewriter.op("Reshape", flat, rewriter.constant([0, 0, heads, size]))


def rejoin(rewriter: FullRewriter, heads: ir.Value) -> None:
    """If what `split` made is only merged again, read the flat value instead."""
    flat, value = operands_of(known(heads.producer()))[0], heads
    while node := only_reader(rewriter, value, "Transpose"):
        value = node.outputs[0]
    if reshape := only_reader(rewriter, value, "Reshape"):
        before, after = (rewriter.fact(each).shape or () for each in (value, reshape.outputs[0]))
        is_merged = len(before) == 4 and after[:-1] == before[:2]
        if is_merged and View(value, (0, 1, 2, 3)).peeled(rewriter) == (heads, (0, 1, 2, 3)):
            rewriter.replace(reshape, flat)


def before_repeating(rewriter: FullRewriter, view: View) -> View | None:
    """Keys or values before each head was repeated for its group of queries."""
    reshape = rewriter.made_by(view.value, "Reshape")
    expand = rewriter.made_by(reshape.inputs[0] if reshape else None, "Expand", "Tile")
    if expand is None:
        return None
    axis, whole = view.perm[1], shape_of(rewriter, view.value)
    single, repeated = (
        rewriter.fact(value).shape or () for value in (operands_of(expand)[0], expand.outputs[0])
    )
    if (
        len(single) != 5
        or len(repeated) != 5
        or not all(isinstance(size, int) for size in repeated[axis : axis + 2])
    ):
        return None
    others, heads = whole[:axis] + whole[axis + 1 :], repeated[axis]
    is_repeat = all(shape[:axis] + shape[axis + 2 :] == others for shape in (single, repeated))
    if not is_repeat or single[axis : axis + 2] != (heads, 1):
        return None
    source = operands_of(expand)[0]
    inner = rewriter.made_by(source, "Unsqueeze", "Reshape")
    if inner and rewriter.fact(known(inner.inputs[0])).shape == single[: axis + 1] + single[axis + 2 :]:
        return View(known(inner.inputs[0]), view.perm).peeled(rewriter)
    return View(rewriter.op("Squeeze", source, rewriter.constant([axis + 1])), view.perm)
