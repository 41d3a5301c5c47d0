"""The fusions beyond the standard ops, which a target asks for by name in its `extra_fusions`.

Each measures faster in onnxruntime's CPU provider. See `docs/guides/fusion.md`.
"""

import collections
import functools
import itertools
from collections.abc import Collection, Container, Sequence

import onnx_ir as ir

from onnxpass.graph.dataflow import Dataflow
from onnxpass.graph.dead_code import remove_uncalled
from onnxpass.graph.ir_private import uses_of
from onnxpass.graph.scopes import scope_of, set_scope
from onnxpass.graph.values import has_one_consumer
from onnxpass.graph.walking import all_nodes, called_functions, qualified_op
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.passes.fuse import recurrences
from onnxpass.passes.fuse.causality import MASK, POSITIONS, MaskTrials
from onnxpass.passes.fuse.grouped_query import GROUPED_QUERY
from onnxpass.passes.fuse.invariants import AxisSize, ConstantTerm, Invariants, apply, sizes
from onnxpass.passes.fuse.matching import consumers_of, either_way, operands_of, shape_of
from onnxpass.rewrite.driver import Rule, analyzed, attempt
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import fusable_producer, peer_key
from onnxpass.tensors.dequantizing import keeps_codes
from onnxpass.tensors.layouts import concatenated

_ROTATED_SIZE_STEP = 16
_MOST_PACKED = 3
_RULES = (recurrences.LINEAR_RULE, recurrences.DELTA_RULE)
_SKIP_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"


def skips_before_layer_norms(model: ir.Model) -> set[ir.Node]:
    """Return the Adds that feed a LayerNormalization, and their counterparts in other layers.

    It looks through calls, which onnxruntime inlines. The counterparts keep the layers alike.
    """
    nodes = list(all_nodes(model))
    normalized = [
        v for node in nodes if qualified_op(node) == "LayerNormalization" for v in node.inputs[:1] if v
    ]
    if not normalized:
        return set()
    producers = (origin.producer() for origin in Dataflow(model).origins(normalized))
    skips = {node for node in producers if node is not None and qualified_op(node) == "Add"}
    keys = set(map(peer_key, skips)) - {None}
    return skips | {node for node in nodes if qualified_op(node) == "Add" and peer_key(node) in keys}


def keep_skip_apart(rewriter: FullRewriter, addition: ir.Node, skips: Container[ir.Node]) -> bool:
    """Turn one of these Adds into a Sum.

    onnxruntime would join the Add and the norm after it into an op that is slower than both.
    """
    require(addition in skips and rewriter.fact(addition.outputs[0]).dtype == ir.DataType.FLOAT)
    require(all(len(shape_of(rewriter, value)) == 3 for value in operands_of(addition)))
    return rewriter.change(addition, "Sum", addition.inputs)


def take_in_rotary(
    rewriter: FullRewriter, attention: ir.Node, invariants: Invariants, trials: MaskTrials
) -> bool:
    """Move the RotaryEmbeddings of queries and keys into their GroupQueryAttention.

    That op looks its cosines up by position, so the new rows are scattered into an empty table.
    """
    q, k = (known(rewriter.made_by(value, "RotaryEmbedding")) for value in attention.inputs[:2])
    first, second = (rewriter.operation(node) for node in (q, k))
    require(len(q.inputs) == 3 and q.inputs[1:] == k.inputs[1:] and len(attention.inputs) == 7)
    require(
        all(
            first.attribute(name, 0) == second.attribute(name, 0)
            for name in ("interleaved", "rotary_embedding_dim")
        )
    )
    head_size, half = known(as_ints([shape_of(rewriter, known(attention.inputs[3]))[3], first.shape(1)[-1]]))
    require(head_size % _ROTATED_SIZE_STEP == 0 and 2 * half % _ROTATED_SIZE_STEP == 0)
    inputs = {value.name: value for value in rewriter.model.graph.inputs}
    empty = apply(
        "Expand", ConstantTerm(0, known(first.dtype())), sizes(AxisSize(known(inputs.get(MASK)), 1), half)
    )
    rows = apply("Unsqueeze", known(inputs.get(POSITIONS)), sizes(2))
    rows = apply("Cast", rows, to=ir.DataType.INT64)
    columns = [known(invariants.in_each_call(value, shared=False)) for value in operands_of(q)[1:]]
    require(all(map(trials.depends_on_positions_alone, {*columns[0], *columns[1]})))
    tables = [
        invariants.hand_in([apply("ScatterND", empty, rows, term) for term in terms], name)
        for terms, name in zip(columns, ("cos_cache", "sin_cache"), strict=True)
    ]
    settings = {"do_rotary": 1, "rotary_interleaved": first.attribute("interleaved")}
    operands = [q.inputs[0], k.inputs[0], *attention.inputs[2:], *tables]
    return rewriter.change(attention, attention.op_type, operands, {**attention.attributes, **settings})


def join_skip(rewriter: FullRewriter, norm: ir.Node) -> bool:
    """Join an RMSNormalization and the Add before it, which saves one kernel call for each token."""
    addition = fusable_producer(rewriter, norm, "Add")
    op = rewriter.operation(norm)
    require(all(shape_of(rewriter, value) == op.shape() for value in operands_of(addition)))
    require(len(op.shape()) == 3 and op.shape(1) == op.shape()[2:] and op.dtype(0) == op.dtype(1))
    require(op.axis(-1) == 2 and addition.graph is norm.graph and op.dtype() == ir.DataType.FLOAT)
    rewriter.constants(known(norm.inputs[1]))  # A computed weight might read the sum.
    epsilon = rewriter.attribute_per_call(rewriter.settings(norm, "epsilon", 1e-5), "epsilon")
    omitted = [ir.Value(name=""), ir.Value(name="")]
    outputs: list[str | ir.Value] = [str(norm.outputs[0].name), *omitted, str(addition.outputs[0].name)]
    joined = rewriter.node(_SKIP_NORM, *addition.inputs, norm.inputs[1], epsilon=epsilon, outputs=outputs)
    rewriter.replace(norm, joined.outputs[0])
    return not rewriter.pruner.is_alive(addition.outputs[0]) or rewriter.replace(addition, joined.outputs[3])


def pack_for_attention(rewriter: FullRewriter, attention: ir.Node) -> bool:
    """Give GroupQueryAttention its queries, keys and values side by side, from one product."""
    parts = [known(value) for value in attention.inputs[:3]]
    if (packed := _whole_of(rewriter, parts)) is None:
        require(all(map(has_one_consumer, parts)))
        packed = _packed(rewriter, parts)
    return rewriter.change(attention, attention.op_type, [packed, None, None, *attention.inputs[3:]])


def _whole_of(rewriter: FullRewriter, parts: Sequence[ir.Value]) -> ir.Value | None:
    """Return the value that the parts were cut from, if they are all of its last axis, in order."""
    cuts = [rewriter.made_by(part, "Split", "Slice") for part in parts]
    if None in cuts or len({known(cut).inputs[0] for cut in cuts}) > 1:
        return None
    whole = operands_of(known(cuts[0]))[0]
    widths = known(as_ints(shape_of(rewriter, part)[-1] for part in parts))
    require(shape_of(rewriter, whole) == (*shape_of(rewriter, parts[0])[:2], sum(widths)))
    for index, (part, cut) in enumerate(zip(parts, map(known, cuts), strict=True)):
        op = rewriter.operation(cut)
        if cut.op_type == "Split":
            require(part.index() == index and len(cut.outputs) == len(parts) and len(set(cuts)) == 1)
        else:
            require(op.ints(1, "starts") == (sum(widths[:index]),) and op.ints(4, "steps") in (None, (1,)))
    return whole


def pack_siblings(rewriter: FullRewriter, product: ir.Node) -> bool:
    """Replace the few projections of one value, such as a gated MLP's two, by a product and a Split."""
    x = known(product.inputs[0])
    require(len(uses_of(x)) <= 2 * _MOST_PACKED)
    parts = [node.outputs[0] for node in consumers_of(rewriter, x, "MatMul") if node.inputs[0] is x]
    require(1 < len(parts) <= _MOST_PACKED and not any(part.is_graph_output() for part in parts))
    widths = rewriter.constant(known(as_ints(shape_of(rewriter, part)[-1] for part in parts)))
    packed = _packed(rewriter, parts)
    split = rewriter.after(known(packed.producer())).node(
        "Split", packed, widths, axis=-1, outputs=len(parts)
    )
    return all(
        rewriter.replace(known(old.producer()), new) for old, new in zip(parts, split.outputs, strict=True)
    )


def _packed(rewriter: FullRewriter, parts: Sequence[ir.Value]) -> ir.Value:
    """Compute the projections side by side in one product, which belongs to the module that holds all."""
    products, biases = zip(*(_projection(rewriter, part) for part in parts), strict=True)
    require(len({product.inputs[0] for product in products}) == 1 and len({not bias for bias in biases}) == 1)
    weights = _joined(rewriter, [product.inputs[1] for product in products], axis=1)
    made = [rewriter.op("MatMul", products[0].inputs[0], weights)]
    if biases[0]:
        made.append(rewriter.op("Add", made[0], _joined(rewriter, list(biases), axis=0)))
    levels = zip(*map(scope_of, products), strict=False)
    shared = tuple(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    for value in made:
        set_scope(known(value.producer()), shared)
    return made[-1]


def _projection(rewriter: FullRewriter, value: ir.Value) -> tuple[ir.Node, ir.Value | None]:
    """Return the MatMul that computes the value, and the bias that is added to it, if any."""
    addition = rewriter.made_by(value, "Add")
    for result, bias in either_way(addition) if addition else [(value, None)]:
        product = rewriter.made_by(result, "MatMul")
        if product is not None and (bias is None or has_one_consumer(result)):
            require(bias is None or shape_of(rewriter, bias) == shape_of(rewriter, result)[-1:])
            return product, bias
    raise UnknownError


def _joined(rewriter: FullRewriter, values: list[ir.Value], axis: int) -> ir.Value:
    """Return a constant that holds these weights concatenated, for each call."""
    rows = list(zip(*map(rewriter.constants, values), strict=True))
    require(all(len(tensor.shape) == axis + 1 for row in rows for tensor in row))
    tensors = [
        rewriter.derive(("packed", axis), lambda *parts: [concatenated(parts, axis)], row, "packed")[0]
        for row in rows
    ]
    require(all(map(keeps_codes, tensors, rows)))
    return rewriter.constant_per_call(tensors, f"{rewriter.weight_name(values[0])}_packed")


def apply_extra_fusions(model: ir.Model, wanted: Collection[str]) -> dict[str, int]:
    """Apply the fusions of these names, and return how often each was made."""
    counts = collections.Counter[str]()
    if not wanted:
        return counts
    called = called_functions(model)
    with analyzed(model, as_intended=True) as rewriter:
        for name, op_type, rule in _rules_for(rewriter):
            if name in wanted and (count := _apply_everywhere(rewriter, op_type, rule)):
                counts[name] += count
    remove_uncalled(model, called, pinned_too=True)  # Those that a kernel has replaced.
    return counts


def _rules_for(rewriter: FullRewriter) -> list[tuple[str, str, Rule]]:
    """Return each fusion's name, the op that it starts at, and its rule, in the order to try them."""
    model = rewriter.model
    keep_apart = functools.partial(keep_skip_apart, skips=skips_before_layer_norms(model))
    rules: list[tuple[str, str, Rule]] = [
        ("skip-kept-apart", "Add", keep_apart),
        ("linear-attention", recurrences.LINEAR_RULE, recurrences.fuse_rule),
        ("linear-attention", recurrences.DELTA_RULE, recurrences.fuse_rule),
        ("causal-convolution", "Conv", recurrences.fuse_convolution),
        ("plain-softplus", "Where", recurrences.drop_softplus_guard),
        ("linear-attention-gates", recurrences.LINEAR_ATTENTION, recurrences.fuse_gates),
    ]
    # The others save kernel calls, which counts only for a decoder that gets one token at a time.
    if any(
        qualified_op(node) in (GROUPED_QUERY, *_RULES)
        or (qualified_op(node) == "Attention" and node.inputs[4:])
        for node in all_nodes(model)
    ):
        rotary = functools.partial(
            take_in_rotary, invariants=Invariants(rewriter), trials=MaskTrials(rewriter)
        )
        # A hybrid has so few attentions that checking the positions would cost more calls than this saves.
        if not any(qualified_op(node) in _RULES for node in all_nodes(model)):
            rules.append(("rotary-in-attention", GROUPED_QUERY, rotary))
        rules += [
            ("packed-projections", GROUPED_QUERY, pack_for_attention),
            ("packed-projections", "MatMul", pack_siblings),
            ("skip-norm", "RMSNormalization", join_skip),
        ]
    return rules


def _apply_everywhere(rewriter: FullRewriter, op_type: str, rule: Rule) -> int:
    count = 0
    for node in list(all_nodes(rewriter.model)):
        if qualified_op(node) != op_type or node in rewriter.pruner.removed:
            continue
        with rewriter.at(node):
            if (node.domain or rewriter.understands(node)) and attempt(rewriter, rule, rewriter, node):
                count += rewriter.count_calls()
    return count
