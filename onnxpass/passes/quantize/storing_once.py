"""Storing each weight once, so that quantizing never makes a file larger."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.dataflow import Op
from onnxpass.graph.scopes import SCOPE_KEYS
from onnxpass.graph.weights import stored_tensors
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.quantize.sites import Matrix, WeightSite
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# The bytes of the names, attributes and declarations that come with each quantized copy, without scopes.
_OVERHEAD = 384


def settle(sites: Sequence[WeightSite], activations: Activations) -> None:
    """Give each weight's sites the same bits, and leave the weights whose quantizing would save nothing."""
    while True:
        _agree_on_bits(sites)
        wasteful = _with_float_copies(sites, activations) or _without_gain(sites, activations)
        if not wasteful:
            return
        for site, reason in wasteful:
            site.leave(reason)


def _agree_on_bits(sites: Sequence[WeightSite]) -> None:
    """Give all sites of one weight the widest of their dtypes: float, else int8."""
    users: dict[Matrix, list[WeightSite]] = defaultdict(list)
    for site in sites:
        for matrix in site.matrices:
            users[matrix].append(site)
    for bits in (None, 8):
        pending = [site for site in sites if site.bits == bits]
        for site in pending:
            for other in (other for matrix in site.matrices for other in users.pop(matrix, ())):
                if other.bits != bits:
                    other.bits = bits
                    other.reason = site.reason
                    pending.append(other)


def _with_float_copies(sites: Sequence[WeightSite], activations: Activations) -> list[tuple[WeightSite, str]]:
    """Return the sites whose stored weight another op would still need."""
    chosen = [site for site in sites if site.bits]
    needed = _needed_as_floats(chosen, activations)
    stored = stored_tensors(activations.rewriter.model)
    staying = [value for value, tensor in stored if value in needed and tensor.size >= SMALL_ELEMENTS]
    copied = activations.flow.downstream(staying, lambda op, at: activations.varying.isdisjoint(op.outputs))
    reason = "another op needs it as floats"
    return [(site, reason) for site in chosen if site.node.inputs[site.index] in copied]


def _needed_as_floats(chosen: Sequence[WeightSite], activations: Activations) -> set[ir.Value]:
    """Return the values that the model still computes with once these sites are quantized."""
    quantized = {(site.node, site.index) for site in chosen}

    def stays(op: Op, index: int) -> bool:
        return (op.node, index) not in quantized

    flow = activations.flow
    ends = (op for op in flow.ops if not op.outputs or not activations.varying.isdisjoint(op.outputs))
    operands = (value for op in ends for at, value in enumerate(op.inputs) if value and stays(op, at))
    return flow.upstream(operands, stays)


def _without_gain(sites: Sequence[WeightSite], activations: Activations) -> list[tuple[WeightSite, str]]:
    """Return the sites whose weights, in all the forms that they are needed in, would be no smaller."""
    stored = dict(stored_tensors(activations.rewriter.model))
    wasteful = []
    for sources, users in _sharing_weights([site for site in sites if site.bits], activations):
        if any(site.activation for site in users):  # A chain of integer ops is worth a few bytes.
            continue
        forms = {
            (matrix, site.block, site.has_own_op): _quantized_bytes(matrix, site)
            for site in users
            for matrix in site.matrices
        }
        nodes = sum(len(site.matrices) * (_OVERHEAD + _scope_bytes(site.node)) for site in users)
        if sum(forms.values()) + nodes >= sum(stored[value].nbytes for value in sources if value in stored):
            wasteful += users
    return [(site, "its quantized form would be no smaller") for site in wasteful]


def _sharing_weights(
    sites: Sequence[WeightSite], activations: Activations
) -> Iterator[tuple[set[ir.Value], list[WeightSite]]]:
    """Group the sites whose matrices come from the same stored weights, with all values on the way."""
    by_operand: dict[ir.Value, list[WeightSite]] = defaultdict(list)
    for site in sites:
        by_operand[known(site.node.inputs[site.index])].append(site)
    flow = activations.flow
    sources = flow.upstream(by_operand, activations.carries)
    # A scalar or a vector that scales several weights does not tie them.
    unseen = (sources & activations.weights) | set(by_operand)
    expanded: set[Op | None] = {None}
    for first in by_operand:
        if first not in unseen:
            continue
        unseen.remove(first)
        group = [first]
        for value in group:
            for op in {flow.producers.get(value), *(op for op, _ in flow.consumers[value])} - expanded:
                if op is not None and not sources.isdisjoint(op.outputs):
                    expanded.add(op)
                    joined = unseen.intersection((*op.inputs, *op.outputs))
                    group += joined
                    unseen -= joined
        yield set(group), [site for value in group for site in by_operand.get(value, ())]


def _quantized_bytes(matrix: Matrix, site: WeightSite) -> float:
    rows, depth = matrix.shape
    block = site.block or depth
    return rows * math.ceil(depth / block) * (block * known(site.bits) / 8 + site.dtype.itemsize)


def _scope_bytes(node: ir.Node) -> int:
    return sum(len(key) + len(text) for key, text in node.metadata_props.items() if key in SCOPE_KEYS)
