"""The standard Attention, from what `reading.py` has found.

It takes in what led up to the products too: scales on queries and keys, the repeating of grouped heads, and
the Concat that extends a cache. Where the kernel does not broadcast as MatMul and Add did, an Expand does.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from onnxpass.framework.consumer import SOFT_CAP, Consumer, OpForm
from onnxpass.framework.traits import goal_of
from onnxpass.ops.shapes.dims import Dim, as_ints
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fuse.heads import SWAP, View, before_repeating, merged, rejoin, split
from onnxpass.passes.fuse.invariants import Invariants, Literal, Term, apply, leaves, sizes
from onnxpass.passes.fuse.matching import (
    float_type,
    insist,
    insist_on_kernel,
    operands_of,
    scaling,
    shape_of,
)
from onnxpass.passes.fuse.scores import Attention
from onnxpass.rewrite.full_rewriter import FullRewriter

_MOST_READERS_OF_A_CACHE = 64
_FIRST_OPSET_WITH_SHORT_MASKS = 24


@dataclasses.dataclass
class Operands:
    """Each as `[batch, heads, positions, size]`. `extensions` put `k` and `v` behind the past."""

    q: View
    k: View
    v: View
    extensions: tuple[ir.Node, ...] = ()

    @property
    def past(self) -> list[ir.Value]:
        return [operands_of(node)[0] for node in self.extensions]

    def without_cache(self, rewriter: FullRewriter) -> "Operands":
        k, v = [View.of(rewriter, node.outputs[0]) for node in self.extensions] or (self.k, self.v)
        return Operands(self.q, k, v)


def find_operands(rewriter: FullRewriter, attention: Attention, invariants: Invariants) -> Operands:
    """This also moves the scales on queries and keys into `attention`."""
    q = attention.q
    for node, scores in attention.query_factors:
        operands = (q.built(rewriter) if value is scores else value for value in node.inputs)
        q = View.of(rewriter, rewriter.op(node.op_type, *operands))
    q, k = (_unscaled(rewriter, view, attention) for view in (q, attention.k))
    q, k, v = (_with_four_axes(rewriter, view, attention.heads, invariants) for view in (q, k, attention.v))
    q, k = (_unscaled(rewriter, view, attention) for view in (q, k))
    if q.shape(rewriter)[1] == k.shape(rewriter)[1] == v.shape(rewriter)[1]:
        keys, values = before_repeating(rewriter, k), before_repeating(rewriter, v)
        if keys and values and keys.shape(rewriter)[1] == values.shape(rewriter)[1]:
            k, v = keys, values
    elif not k.shape(rewriter)[1] == v.shape(rewriter)[1] == 1:
        q, k, v = _broadcast(rewriter, [q, k, v], 1, invariants)
    extensions = [_extension(rewriter, view) for view in (k, v)]
    if None not in extensions and k.value is not v.value:
        new = [View.of(rewriter, operands_of(known(node))[1]).peeled(rewriter) for node in extensions]
        is_one_length = new[0].shape(rewriter)[2] == new[1].shape(rewriter)[2]
        if is_one_length and all(view.shape(rewriter)[0] == q.shape(rewriter)[0] for view in new):
            return Operands(q, new[0], new[1], tuple(map(known, extensions)))
    return Operands(*_broadcast(rewriter, [q, k, v], 0, invariants))  # type: ignore[arg-type]


def _unscaled(rewriter: FullRewriter, view: View, attention: Attention) -> View:
    while (found := scaling(rewriter, (view := view.peeled(rewriter)).value.producer())) and (
        found[1] > 0
    ).all():
        view, attention.scale = View(found[0], view.perm), attention.scale * found[1]
    return view


def _with_four_axes(rewriter: FullRewriter, view: View, heads: int, invariants: Invariants) -> View:
    view = view.peeled(rewriter)
    shape = view.shape(rewriter)
    if len(shape) == 4:
        return view
    if heads == 1:
        axes = rewriter.constant([1] if len(shape) == 3 else [0, 1])
        return View.of(rewriter, rewriter.op("Unsqueeze", view.built(rewriter), axes))
    insist(shape[0] != 1, "one of its factors is shared by all heads")
    if view.perm[0] == 0 and (reshape := rewriter.made_by(view.value, *VIEWS)):
        source = operands_of(reshape)[0]
        if (rewriter.fact(source).shape or ())[1:] == (heads, *shape_of(rewriter, view.value)[1:]):
            return View(source, (0, *(axis + 1 for axis in view.perm))).peeled(rewriter)
    target = sizes(-1, heads, *(invariants.size(view.value, axis) for axis in view.perm[1:]))
    return View.of(rewriter, rewriter.op("Reshape", view.built(rewriter), invariants.build(target)))


def _broadcast(rewriter: FullRewriter, views: list[View], axis: int, invariants: Invariants) -> list[View]:
    """Make the operands agree in this axis, if they are not known to."""
    dims = [view.shape(rewriter)[axis] for view in views]
    lengths = {
        dim: invariants.size(view.value, view.perm[axis])
        for dim, view in zip(dims, views, strict=True)
        if dim != 1
    }

    def expanded(view: View) -> View:
        value = view.value
        for length in (length for dim, length in lengths.items() if dim != view.shape(rewriter)[axis]):
            target = sizes(*(length if at == view.perm[axis] else 1 for at in range(4)))
            value = rewriter.op("Expand", value, invariants.build(target))
        return View(value, view.perm)

    return list(map(expanded, views))


def _extension(rewriter: FullRewriter, view: View) -> ir.Node | None:
    """The Concat that puts new positions behind those of an input."""
    node = rewriter.made_by(view.value, "Concat") if view.is_plain else None
    if node is None or len(node.inputs) != 2 or rewriter.settings(node, "axis")[0] not in (2, -2):
        return None
    is_fixed = not node.attributes["axis"].is_ref()
    return (
        node
        if is_fixed and operands_of(node)[0].is_graph_input() and node.graph is known(rewriter.origin).graph
        else None
    )


def feeds_back(operands: Operands, attention: Attention, terms: "list[Term]") -> bool:
    """Whether the fused op would read what is computed from its own extended cache, or might."""
    reached = {node.outputs[0]: None for node in operands.extensions}
    pending = list(reached)
    for value in pending:
        later = (out for node in value.consumers() for out in node.outputs if out is not attention.result)
        pending += (new := [out for out in later if out not in reached])
        reached.update(dict.fromkeys(new))
        if len(pending) > _MOST_READERS_OF_A_CACHE or value.graph is not attention.result.graph:
            return True
    read = (
        leaf
        for term in (*terms, operands.q.value, operands.k.value, operands.v.value)
        for leaf in leaves(term)
    )
    return any(leaf in reached for leaf in read)


def emit_attention(
    rewriter: FullRewriter,
    attention: Attention,
    operands: Operands,
    invariants: Invariants,
    consumer: Consumer,
) -> bool:
    dtype = float_type(rewriter, operands.q.value)
    insist_on_kernel(consumer, _form(rewriter, attention, operands, dtype))
    mask = _mask(rewriter, attention, operands, invariants, dtype)
    if not consumer.attention_takes_cache or feeds_back(operands, attention, [mask] if mask else []):
        operands = operands.without_cache(rewriter)
    views = (operands.q, operands.k, operands.v)
    layouts = [as_ints(view.shape(rewriter)[1::2]) for view in views]
    is_flat = consumer.merges_heads and None not in layouts and all(view.perm == SWAP for view in views)
    counts = {"q_num_heads": known(layouts[0])[0], "kv_num_heads": known(layouts[1])[0]} if is_flat else {}
    optional = [mask and invariants.build(mask, "mask"), *operands.past]
    node = rewriter.node(
        "Attention",
        *(merged(rewriter, view) if is_flat else view.built(rewriter) for view in views),
        *(optional if any(optional) else ()),
        outputs=1 + len(operands.extensions),
        **settings_of(rewriter, attention),
        **counts,
    )
    y = node.outputs[0]
    if attention.is_guarded and not consumer.zeroes_hidden_rows:
        y = rewriter.op("Where", rewriter.op("IsNaN", y), rewriter.constant(0, dtype), y)
    result = (
        View(split(rewriter, y, counts["q_num_heads"], known(layouts[2])[1]), SWAP)
        if is_flat
        else View(y, (0, 1, 2, 3))
    )
    return replace_attention(rewriter, attention, operands, result, node, invariants)


def settings_of(rewriter: FullRewriter, attention: Attention) -> dict[str, ir.Attr]:
    insist((np.float32(attention.scale) > 0).all(), "its scale is too small for float32")
    numbers = {"scale": attention.scale, "softcap": attention.softcap}
    return {
        name: rewriter.attribute_per_call(list(np.float32(values)), name)  # type: ignore[call-overload]
        for name, values in numbers.items()
        if values is not None
    }


def replace_attention(
    rewriter: FullRewriter,
    attention: Attention,
    operands: Operands,
    result: View,
    fused: ir.Node,
    invariants: Invariants,
) -> bool:
    y, rank = result.built(rewriter), len(attention.result_perm)
    if rank < 4 and attention.heads == 1:
        y = rewriter.op("Squeeze", y, rewriter.constant([1] if rank == 3 else [0, 1]))
    elif rank < 4:
        matrix = (
            invariants.size(view.value, view.perm[axis]) for view, axis in ((operands.q, 2), (operands.v, 3))
        )
        y = rewriter.op("Reshape", y, invariants.build(sizes(-1, *matrix)))
    for node, weights in attention.row_edits:
        insist(
            rewriter.fact(weights).dtype == rewriter.fact(attention.result).dtype,
            "its weights are masked in another type",
        )
        y = rewriter.op(node.op_type, *(y if value is weights else value for value in node.inputs))
    y = View(y, attention.result_perm).built(rewriter)
    rewriter.replace(known(attention.result.producer()), y)
    for extension, present in zip(operands.extensions, fused.outputs[1:], strict=False):
        if rewriter.pruner.is_alive(extension.outputs[0]):
            rewriter.replace(extension, present)
    if result.perm == SWAP:
        rejoin(rewriter, result.value)
    return True


def _form(rewriter: FullRewriter, attention: Attention, operands: Operands, dtype: ir.DataType) -> OpForm:
    """Describe the Attention as the consumer will get it, after a later change of precision."""
    head_sizes = (view.shape(rewriter)[3] for view in (operands.q, operands.v))
    return OpForm(
        "Attention",
        goal_of(rewriter.model).precision or dtype,
        tuple(size if isinstance(size, int) else None for size in head_sizes),
        features=() if attention.softcap is None else (SOFT_CAP,),
    )


def _mask(
    rewriter: FullRewriter,
    attention: Attention,
    operands: Operands,
    invariants: Invariants,
    dtype: ir.DataType,
) -> "Term | None":
    """onnxruntime broadcasts a mask over the batch and the heads only."""
    if (mask := attention.bias) is None:
        return None
    # The kernel gives zeros for a row that is all of the lowest number, where Softmax gives equal weights.
    step = 1 - float(dtype.eps) / 2
    mask = apply("Mul", mask, Literal(step, dtype))
    q = operands.q
    queries = 1 if attention.bias_shape[2] == q.shape(rewriter)[2] else invariants.size(q.value, q.perm[2])
    keys = _keys_to_span(rewriter, attention.bias_shape[3], operands, invariants)
    return mask if queries == keys == 1 else apply("Expand", mask, sizes(queries, keys))


def _keys_to_span(
    rewriter: FullRewriter, length: Dim, operands: Operands, invariants: Invariants
) -> "int | Term":
    """The number of keys, if the mask's key axis of this length may be 1 instead; or else 1."""
    k = operands.without_cache(rewriter).k
    if length == k.shape(rewriter)[2] or (isinstance(length, int) and length != 1):
        return 1
    if length == 1 or not operands.extensions:
        return invariants.size(k.value, k.perm[2])
    # Each layer has a past of its own, and would expand the mask again. That is worth it only where a short
    # mask is padded with hidden keys, and not rejected.
    if max(rewriter.opset, goal_of(rewriter.model).opset or 0) < _FIRST_OPSET_WITH_SHORT_MASKS:
        return 1
    parts = operands_of(operands.extensions[0])
    return apply("Add", *(sizes(invariants.size(part, 2)) for part in parts))
