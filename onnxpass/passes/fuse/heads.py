"""Viewing queries, keys and values as `[batch, heads, positions, size]`, whatever layout they have."""

from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.calls import references_of
from onnxpass.ops.shapes.dims import Dim, Dims, as_ints
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.fuse.matching import only_consumer, operands_of, shape_of
from onnxpass.rewrite.full_rewriter import FullRewriter

# The permutation between [batch, positions, heads, size], which a projection gives, and heads first.
SWAP = (0, 2, 1, 3)


class View(NamedTuple):
    """A value seen through a Transpose by `perm`, which is added to the graph only if it is needed."""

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
        """Return the same view, of the value before any Transposes that produced this one."""
        value, perm = self
        while (node := rewriter.made_by(value, "Transpose")) and not references_of(node):
            inner = node.attributes.get_ints("perm") or range(len(perm))[::-1]
            value = operands_of(node)[0]
            perm = tuple(inner[axis] for axis in perm)
        return View(value, perm)

    @property
    def is_plain(self) -> bool:
        """Whether the view leaves the axes in their order."""
        return list(self.perm) == sorted(self.perm)

    def built(self, rewriter: FullRewriter) -> ir.Value:
        """Return the view as a value, adding the Transpose if it needs one."""
        return self.value if self.is_plain else rewriter.op("Transpose", self.value, perm=self.perm)


def merged(rewriter: FullRewriter, view: View) -> ir.Value:
    """Return the view as `[batch, positions, heads * size]`. The heads and their size must be fixed."""
    batch, heads, positions, size = view.shape(rewriter)
    stored = view.swapped(1, 2).peeled(rewriter)
    if stored.is_plain and (reshape := rewriter.made_by(stored.value, "Reshape")):
        flat = operands_of(reshape)[0]
        if rewriter.fact(flat).shape == (batch, positions, heads * size):
            return flat
    return rewriter.op("Reshape", stored.built(rewriter), rewriter.constant([0, 0, heads * size]))


def split(rewriter: FullRewriter, flat: ir.Value, heads: Dim, size: Dim) -> ir.Value:
    """Reshape `[batch, positions, heads * size]` to `[batch, positions, heads, size]`."""
    return rewriter.op("Reshape", flat, rewriter.constant([0, 0, heads, size]))


def rejoin(rewriter: FullRewriter, heads: ir.Value) -> None:
    """Bypass the Reshape that `split` made, if its result is only merged again."""
    flat = operands_of(known(heads.producer()))[0]
    value = heads
    while node := only_consumer(rewriter, value, "Transpose"):
        value = node.outputs[0]
    if reshape := only_consumer(rewriter, value, "Reshape"):
        before, after = (rewriter.fact(each).shape or () for each in (value, reshape.outputs[0]))
        is_merged = len(before) == 4 and after[:-1] == before[:2]
        if is_merged and View(value, (0, 1, 2, 3)).peeled(rewriter) == (heads, (0, 1, 2, 3)):
            rewriter.replace(reshape, flat)


def before_repeating(rewriter: FullRewriter, view: View) -> View | None:
    """Return keys or values as they were before each head was repeated for its group of queries.

    Exporters repeat a head by an Unsqueeze, an Expand or Tile, and a Reshape. Anything else gives None.
    """
    reshape = rewriter.made_by(view.value, "Reshape")
    expand = rewriter.made_by(reshape.inputs[0] if reshape else None, "Expand", "Tile")
    if expand is None:
        return None
    axis = view.perm[1]
    source = operands_of(expand)[0]
    single = rewriter.fact(source).shape or ()
    repeated = rewriter.fact(expand.outputs[0]).shape or ()
    if not _repeats_heads(single, repeated, shape_of(rewriter, view.value), axis):
        return None
    inner = rewriter.made_by(source, "Unsqueeze", "Reshape")
    if inner and rewriter.fact(known(inner.inputs[0])).shape == single[: axis + 1] + single[axis + 2 :]:
        return View(known(inner.inputs[0]), view.perm).peeled(rewriter)
    return View(rewriter.op("Squeeze", source, rewriter.constant([axis + 1])), view.perm)


def _repeats_heads(single: Dims, repeated: Dims, merged: Dims, axis: int) -> bool:
    """Whether the shapes are [.., heads, 1, ..], [.., heads, n, ..] and [.., heads * n, ..]."""
    if len(single) != 5 or len(repeated) != 5 or as_ints(repeated[axis : axis + 2]) is None:
        return False
    others = merged[:axis] + merged[axis + 1 :]
    keeps_others = all(shape[:axis] + shape[axis + 2 :] == others for shape in (single, repeated))
    return keeps_others and single[axis : axis + 2] == (repeated[axis], 1)
