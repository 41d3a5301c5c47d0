"""Storing each weight once, so that quantizing never makes a file larger."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.dataflow import Op
from onnxpass.graph.scopes import CLASSES, PATHS
from onnxpass.graph.weights import stored_tensors
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.activations import Activations
from onnxpass.passes.quantize.sites import Matrix, Site
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# The names, attributes and declarations that come with each quantized copy, apart from the nodes' scopes.
_OVERHEAD = 384


def settle(sites: Sequence[Site], activations: Activations) -> None:
    """Give the readers of each weight one type, and leave the weights whose quantizing would save nothing."""
    while True:
        _agree(sites)
        wasteful = _with_float_copies(sites, activations) or _without_gain(sites, activations)
        if not wasteful:
            return
        for site, reason in wasteful:
            site.leave(reason)


def _agree(sites: Sequence[Site]) -> None:
    """The readers of one weight take the widest of their types."""
    readers: dict[Matrix, list[Site]] = defaultdict(list)
    for site in sites:
        for matrix in site.matrices:
            readers[matrix].append(site)
    for bits in (None, 8):
        pending = [site for site in sites if site.bits == bits]
        for site in pending:
            for other in (other for matrix in site.matrices for other in readers.pop(matrix, ())):
                if other.bits != bits:
                    other.bits, other.reason = bits, site.reason
                    pending.append(other)


def _with_float_copies(sites: Sequence[Site], activations: Activations) -> list[tuple[Site, str]]:
    """Return the sites whose stored weight another op would still need."""
    flow, chosen = activations.flow, {(site.node, site.index) for site in sites if site.bits}
    ends = (op for op in flow.ops if not op.outputs or not activations.varying.isdisjoint(op.outputs))
    needed = flow.upstream(
        (value for op in ends for at, value in enumerate(op.inputs) if value and (op.node, at) not in chosen),
        lambda op, at: (op.node, at) not in chosen,
    )
    stored = stored_tensors(activations.rewriter.model)
    staying: list[ir.Value] = [
        value for value, tensor in stored if value in needed and tensor.size >= SMALL_ELEMENTS
    ]
    copied = flow.downstream(staying, lambda op, at: activations.varying.isdisjoint(op.outputs))
    reason = "another op needs it as floats"
    return [(site, reason) for site in sites if site.bits and site.node.inputs[site.index] in copied]


def _without_gain(sites: Sequence[Site], activations: Activations) -> list[tuple[Site, str]]:
    """Return the sites whose weights, in all the forms that their readers need, would be no smaller."""
    stored = dict(stored_tensors(activations.rewriter.model))
    wasteful = []
    for sources, readers in _sharing_weights([site for site in sites if site.bits], activations):
        forms = {
            (matrix, site.block, site.has_own_op): _quantized_bytes(matrix, site)
            for site in readers
            for matrix in site.matrices
        }
        nodes = sum(len(site.matrices) * (_OVERHEAD + _scope_bytes(site.node)) for site in readers)
        if sum(forms.values()) + nodes >= sum(stored[value].nbytes for value in sources if value in stored):
            wasteful += readers
    return [(site, "its quantized form would be no smaller") for site in wasteful]


def _sharing_weights(
    sites: Sequence[Site], activations: Activations
) -> Iterator[tuple[set[ir.Value], list[Site]]]:
    """Group the sites whose matrices come from the same stored weights, with all values on the way."""
    flow, readers = activations.flow, defaultdict[ir.Value, list[Site]](list)
    for site in sites:
        readers[known(site.node.inputs[site.index])].append(site)
    sources = flow.upstream(readers, activations.carries)
    # A scalar or a vector that scales several weights does not tie them.
    unseen = (sources & activations.weights) | set(readers)
    expanded: set[Op | None] = {None}
    for first in readers:
        group = [first] if first in unseen else []
        unseen.discard(first)
        for value in group:
            for op in {flow.producers.get(value), *(op for op, _ in flow.consumers[value])} - expanded:
                if op is not None and not sources.isdisjoint(op.outputs):
                    expanded.add(op)
                    group += (joined := unseen.intersection((*op.inputs, *op.outputs)))
                    unseen -= joined
        if group:
            yield set(group), [site for value in group for site in readers.get(value, ())]


def _quantized_bytes(matrix: Matrix, site: Site) -> float:
    rows, depth = matrix.shape
    return rows * math.ceil(depth / site.block) * (site.block * known(site.bits) / 8 + site.dtype.itemsize)


def _scope_bytes(node: ir.Node) -> int:
    return sum(len(key) + len(text) for key, text in node.metadata_props.items() if key in (PATHS, CLASSES))
