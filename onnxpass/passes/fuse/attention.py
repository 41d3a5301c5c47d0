"""Building the standard Attention op from what `attention_matching.py` has found.

It takes in what led up to the products too: scales on queries and keys, the repeating of grouped heads, and
the Concat that extends a cache. Where the kernel does not broadcast as MatMul and Add did, an Expand does.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.framework.consumer import IN_INTEGER_ENCODER, IN_SUBGRAPH, SOFT_CAP, Consumer, OpForm
from onnxpass.framework.traits import goal_of
from onnxpass.graph.state import recorded_state
from onnxpass.ops.shapes.dims import Dim, as_ints
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fuse.heads import SWAP, View, before_repeating, merged, rejoin, split
from onnxpass.passes.fuse.invariants import ConstantTerm, Invariants, Term, apply, leaves, sizes
from onnxpass.passes.fuse.matching import (
    float_dtype,
    insist,
    insist_on_kernel,
    operands_of,
    scaling,
    shape_of,
)
from onnxpass.passes.fuse.scores import MatchedAttention
from onnxpass.rewrite.full_rewriter import FullRewriter

_MOST_VALUES_AFTER_A_CACHE = 64
_FIRST_OPSET_WITH_SHORT_MASKS = 24


@dataclasses.dataclass
class Operands:
    """Queries, keys and values, each as `[batch, heads, positions, size]`.

    With a cache, `k` and `v` are only the new positions, and `extensions` the Concats that append them.
    """

    q: View
    k: View
    v: View
    extensions: tuple[ir.Node, ...] = ()

    @property
    def past(self) -> list[ir.Value]:
        return [operands_of(node)[0] for node in self.extensions]

    def without_cache(self, rewriter: FullRewriter) -> "Operands":
        """Return the operands with the past and the new positions joined."""
        k, v = [View.of(rewriter, node.outputs[0]) for node in self.extensions] or (self.k, self.v)
        return Operands(self.q, k, v)


def find_operands(rewriter: FullRewriter, attention: MatchedAttention, invariants: Invariants) -> Operands:
    """Return the inputs of the fused op. Scales on the queries and keys move into `attention.scale`."""
    q = attention.q
    for node, scores in attention.query_factors:
        operands = (q.built(rewriter) if value is scores else value for value in node.inputs)
        q = View.of(rewriter, rewriter.op(node.op_type, *operands))
    q, k = (_unscaled(rewriter, view, attention) for view in (q, attention.k))
    q, k, v = (_with_four_axes(rewriter, view, attention.heads, invariants) for view in (q, k, attention.v))
    q, k = (_unscaled(rewriter, view, attention) for view in (q, k))
    q, k, v = _with_grouped_heads(rewriter, q, k, v, invariants)
    if cached := _with_cache(rewriter, q, k, v):
        return cached
    q, k, v = _broadcast(rewriter, [q, k, v], 0, invariants)
    return Operands(q, k, v)


def _with_grouped_heads(
    rewriter: FullRewriter, q: View, k: View, v: View, invariants: Invariants
) -> list[View]:
    """Undo the repeating of grouped heads, or broadcast numbers of heads that the op would not take."""
    q_heads, k_heads, v_heads = (view.shape(rewriter)[1] for view in (q, k, v))
    if q_heads == k_heads == v_heads:
        keys, values = before_repeating(rewriter, k), before_repeating(rewriter, v)
        if keys and values and keys.shape(rewriter)[1] == values.shape(rewriter)[1]:
            return [q, keys, values]
    elif not k_heads == v_heads == 1:
        return _broadcast(rewriter, [q, k, v], 1, invariants)
    return [q, k, v]


def _with_cache(rewriter: FullRewriter, q: View, k: View, v: View) -> Operands | None:
    """Split the keys and values into a past and new positions, if each extends a cache of its own."""
    extensions = tuple(filter(None, (_extension(rewriter, view) for view in (k, v))))
    if len(extensions) < 2 or k.value is v.value:
        return None
    new_k, new_v = (View.of(rewriter, operands_of(node)[1]).peeled(rewriter) for node in extensions)
    k_shape, v_shape = new_k.shape(rewriter), new_v.shape(rewriter)
    fits = k_shape[2] == v_shape[2] and k_shape[0] == v_shape[0] == q.shape(rewriter)[0]
    return Operands(q, new_k, new_v, extensions) if fits else None


def _unscaled(rewriter: FullRewriter, view: View, attention: MatchedAttention) -> View:
    """Return the view before its positive constant factors, which are multiplied into `attention.scale`."""
    while True:
        view = view.peeled(rewriter)
        found = scaling(rewriter, view.value.producer())
        if found is None or not (found[1] > 0).all():
            return view
        source, factor = found
        view = View(source, view.perm)
        attention.scale = attention.scale * factor


def _with_four_axes(rewriter: FullRewriter, view: View, heads: int, invariants: Invariants) -> View:
    """Return the view with a batch and a head axis, which a product of lower rank lacks or merges."""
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
    """Return the Concat that produces these keys or values by appending to a graph's input, if any."""
    node = rewriter.made_by(view.value, "Concat") if view.is_plain else None
    if node is None or len(node.inputs) != 2 or rewriter.settings(node, "axis")[0] not in (2, -2):
        return None
    is_fixed = not node.attributes["axis"].is_ref()
    is_local = node.graph is known(rewriter.origin).graph
    return node if is_fixed and is_local and operands_of(node)[0].is_graph_input() else None


def feeds_back(operands: Operands, attention: MatchedAttention, terms: "list[Term]") -> bool:
    """Whether an input of the fused op may be computed from its extended cache, which would be a cycle."""
    pending = [node.outputs[0] for node in operands.extensions]
    reached = set(pending)
    for value in pending:
        later = (output for node in value.consumers() for output in node.outputs)
        new = [output for output in later if output is not attention.result and output not in reached]
        pending += new
        reached.update(new)
        if len(pending) > _MOST_VALUES_AFTER_A_CACHE or value.graph is not attention.result.graph:
            return True
    inputs = (*terms, operands.q.value, operands.k.value, operands.v.value)
    return any(not reached.isdisjoint(leaves(term)) for term in inputs)


def emit_attention(
    rewriter: FullRewriter,
    attention: MatchedAttention,
    operands: Operands,
    invariants: Invariants,
    consumer: Consumer,
) -> bool:
    """Replace the matched ops by one Attention, in a form that the consumer takes."""
    dtype = float_dtype(rewriter, operands.q.value)
    insist_on_kernel(consumer, _form(rewriter, attention, operands, dtype))
    mask = additive_mask(rewriter, attention, operands, invariants, dtype)
    if not consumer.attention_takes_cache or feeds_back(operands, attention, [mask] if mask else []):
        operands = operands.without_cache(rewriter)
    views = (operands.q, operands.k, operands.v)
    counts = _head_counts(rewriter, views) if consumer.merges_heads else {}
    optional = [mask and invariants.build(mask, "mask"), *operands.past]
    node = rewriter.node(
        "Attention",
        *(merged(rewriter, view) if counts else view.built(rewriter) for view in views),
        *(optional if any(optional) else ()),
        outputs=1 + len(operands.extensions),
        **settings_of(rewriter, attention),
        **counts,
    )
    y = node.outputs[0]
    if attention.is_guarded and not consumer.zeroes_hidden_rows:
        y = rewriter.op("Where", rewriter.op("IsNaN", y), rewriter.constant(0, dtype), y)
    if counts:
        result = View(split(rewriter, y, counts["q_num_heads"], operands.v.shape(rewriter)[3]), SWAP)
    else:
        result = View(y, (0, 1, 2, 3))
    return replace_attention(rewriter, attention, operands, result, node, invariants)


def _head_counts(rewriter: FullRewriter, views: Sequence[View]) -> dict[str, int]:
    """Return the attributes for operands with merged heads, or none if they are not stored that way."""
    layouts = [as_ints(view.shape(rewriter)[1::2]) for view in views]
    if None in layouts or any(view.perm != SWAP for view in views):
        return {}
    return {"q_num_heads": known(layouts[0])[0], "kv_num_heads": known(layouts[1])[0]}


def settings_of(rewriter: FullRewriter, attention: MatchedAttention) -> dict[str, ir.Attr]:
    """Return the attributes `scale` and `softcap`, which may differ between calls."""
    insist((np.float32(attention.scale) > 0).all(), "its scale is too small for float32")
    numbers = {"scale": attention.scale, "softcap": attention.softcap}
    return {
        name: rewriter.attribute_per_call(list(np.float32(values)), name)  # type: ignore[call-overload]
        for name, values in numbers.items()
        if values is not None
    }


def replace_attention(
    rewriter: FullRewriter,
    attention: MatchedAttention,
    operands: Operands,
    result: View,
    fused: ir.Node,
    invariants: Invariants,
) -> bool:
    """Replace the matched ops by `result`, and the extended cache by the other outputs of `fused`."""
    y = result.built(rewriter)
    rank = len(attention.result_perm)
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


def _form(
    rewriter: FullRewriter, attention: MatchedAttention, operands: Operands, dtype: ir.DataType
) -> OpForm:
    """Describe the Attention as the consumer will get it, after a later change of precision."""
    head_sizes = (view.shape(rewriter)[3] for view in (operands.q, operands.v))
    goal = goal_of(rewriter.model)
    features = {
        SOFT_CAP: attention.softcap is not None,
        IN_INTEGER_ENCODER: goal.may_use_integers
        and not recorded_state(rewriter.model)
        and not operands.extensions,
        IN_SUBGRAPH: goal.rolls or attention.result.graph is not rewriter.root,
    }
    return OpForm(
        "Attention",
        goal.precision or dtype,
        tuple(size if isinstance(size, int) else None for size in head_sizes),
        features=[feature for feature, is_present in features.items() if is_present],
    )


def additive_mask(
    rewriter: FullRewriter,
    attention: MatchedAttention,
    operands: Operands,
    invariants: Invariants,
    dtype: ir.DataType,
) -> "Term | None":
    """Return the additive mask for the fused op, or None.

    It is expanded over queries and keys, since onnxruntime broadcasts a mask only over the batch and heads.
    """
    if (mask := attention.bias) is None:
        return None
    # The kernel gives zeros for a row that is all of the lowest number, where Softmax gives equal weights.
    step = 1 - float(dtype.eps) / 2
    mask = apply("Mul", mask, ConstantTerm(step, dtype))
    q = operands.q
    queries = 1 if attention.bias_shape[2] == q.shape(rewriter)[2] else invariants.size(q.value, q.perm[2])
    keys = _keys_to_span(rewriter, attention.bias_shape[3], operands, invariants)
    return mask if queries == keys == 1 else apply("Expand", mask, sizes(queries, keys))


def _keys_to_span(
    rewriter: FullRewriter, length: Dim, operands: Operands, invariants: Invariants
) -> "int | Term":
    """Return the size to expand the mask's key axis to, which is 1 if `length` surely fits already."""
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
