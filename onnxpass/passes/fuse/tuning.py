"""What measures faster in onnxruntime's CPU provider than the standard ops alone. See `docs/fusion.md`."""

import collections
import functools

import onnx_ir as ir

from onnxpass.analysis.graphs import all_nodes
from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import UnknownError, known, require
from onnxpass.passes.fuse.causality import MASK, POSITIONS, depends_on_positions_alone
from onnxpass.passes.fuse.grouped_query import OP
from onnxpass.passes.fuse.invariants import Invariants, Literal, Size, apply, sizes
from onnxpass.passes.fuse.matching import either_way, operands_of, shape_of
from onnxpass.rewrite.driver import Rule, analyzed, attempt
from onnxpass.rewrite.rewriter import Rewriter
from onnxpass.rewrite.values import has_one_reader
from onnxpass.tensors.layouts import concatenated

_ROTATED_SIZE_STEP = 16


def keep_skip_apart(rewriter: Rewriter, norm: ir.Node) -> bool:
    """onnxruntime joins an Add and the norm after it into an op that is slower than both. It leaves a Sum."""
    addition = known(rewriter.made_by(norm.inputs[0], "Add"))
    first, second = (shape_of(rewriter, value) for value in operands_of(addition))
    require(len(first) == len(second) == 3 and rewriter.fact(addition.outputs[0]).dtype == ir.DataType.FLOAT)
    return rewriter.change(addition, "Sum", addition.inputs)


def take_in_rotary(rewriter: Rewriter, attention: ir.Node, invariants: Invariants) -> bool:
    """GroupQueryAttention looks its cosines up by position, so the new rows go into an empty table."""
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
    empty = apply("Expand", Literal(0, known(first.dtype())), sizes(Size(known(inputs.get(MASK)), 1), half))
    rows = apply("Unsqueeze", known(inputs.get(POSITIONS)), sizes(2))
    rows = apply("Cast", rows, to=ir.DataType.INT64)
    columns = [known(invariants.in_each_call(value, shared=False)) for value in operands_of(q)[1:]]
    require(all(depends_on_positions_alone(rewriter, term) for term in {*columns[0], *columns[1]}))
    tables = [
        invariants.hand_in([apply("ScatterND", empty, rows, term) for term in terms], name)
        for terms, name in zip(columns, ("cos_cache", "sin_cache"), strict=True)
    ]
    settings = {"do_rotary": 1, "rotary_interleaved": first.attribute("interleaved")}
    operands = [q.inputs[0], k.inputs[0], *attention.inputs[2:], *tables]
    return rewriter.change(attention, attention.op_type, operands, {**attention.attributes, **settings})


def pack_projections(rewriter: Rewriter, attention: ir.Node) -> bool:
    """One product for queries, keys and values, which GroupQueryAttention takes side by side."""
    parts = [known(value) for value in attention.inputs[:3]]
    split = rewriter.made_by(parts[0], "Split")
    if split is not None and list(split.outputs) == parts and rewriter.operation(split).axis(0) == 2:
        packed = operands_of(split)[0]
    else:
        products, biases = zip(*(_projection(rewriter, part) for part in parts), strict=True)
        require(
            len({product.inputs[0] for product in products}) == 1 and len({not bias for bias in biases}) == 1
        )
        with rewriter.at(products[0]):
            weights = _joined(rewriter, [product.inputs[1] for product in products], axis=1)
            packed = rewriter.op("MatMul", products[0].inputs[0], weights)
            packed = (
                rewriter.op("Add", packed, _joined(rewriter, list(biases), axis=0)) if biases[0] else packed
            )
    return rewriter.change(attention, attention.op_type, [packed, None, None, *attention.inputs[3:]])


def _projection(rewriter: Rewriter, value: ir.Value) -> tuple[ir.Node, ir.Value | None]:
    addition = rewriter.made_by(value, "Add")
    for result, bias in either_way(addition) if addition else [(value, None)]:
        product = rewriter.made_by(result, "MatMul")
        if product is not None and has_one_reader(result) and has_one_reader(value):
            require(bias is None or shape_of(rewriter, bias) == shape_of(rewriter, result)[-1:])
            return product, bias
    raise UnknownError


def _joined(rewriter: Rewriter, values: list[ir.Value], axis: int) -> ir.Value:
    rows = list(zip(*map(rewriter.constants, values), strict=True))
    require(all(len(tensor.shape) == axis + 1 for row in rows for tensor in row))
    tensors = [
        rewriter.derive(("packed", axis), lambda *parts: [concatenated(parts, axis)], row, "packed")[0]
        for row in rows
    ]
    return rewriter.constant_per_call(tensors, f"{rewriter.weight_name(values[0])}_packed")


def tune(model: ir.Model) -> dict[str, int]:
    """How often each change was made."""
    counts = collections.Counter[str]()
    with analyzed(model, trusts_axis_names=True) as rewriter:
        invariants = Invariants(rewriter)
        changes: dict[str, tuple[str, Rule]] = {
            "skip-kept-apart": ("LayerNormalization", keep_skip_apart),
            "rotary-in-attention": (OP, functools.partial(take_in_rotary, invariants=invariants)),
            "packed-projections": (OP, pack_projections),
        }
        for name, (op, change) in changes.items():
            for node in [
                node for node in all_nodes(model) if f"{node.domain}.{node.op_type}".lstrip(".") == op
            ]:
                with rewriter.at(node):
                    if (node.domain or rewriter.understands(node)) and attempt(
                        rewriter, functools.partial(change, rewriter, node)
                    ):
                        counts[name] += rewriter.count_calls()
    return counts
