"""Storing each weight once, so that quantizing never makes a file larger."""

import math
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.analysis.constants import SMALL_ELEMENTS
from onnxpass.analysis.weights import stored_tensors
from onnxpass.passes.activations import Activations
from onnxpass.passes.quantize.sites import Matrix, Site

# The names, attributes and declarations that come with each quantized copy, apart from the nodes' metadata.
_OVERHEAD = 384


def settle(sites: Sequence[Site], activations: Activations) -> None:
    """Give the readers of each weight one type, and leave the weights whose quantizing would save nothing."""
    while True:
        _agree(sites)
        wasteful = _with_float_copies(sites, activations) or _without_gain(sites)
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


def _without_gain(sites: Sequence[Site]) -> list[tuple[Site, str]]:
    """Return the sites whose weights, in all the forms that their readers need, would be no smaller."""
    chosen = [site for site in sites if site.bits]
    forms: dict[ir.TensorProtocol, dict[object, float]] = defaultdict(dict)
    for site in chosen:
        metadata = sum(len(key) + len(text) for key, text in site.node.metadata_props.items())
        for matrix in site.matrices:
            (rows, depth), own = matrix.shape, forms[matrix.tensor]
            blocks = rows * math.ceil(depth / site.block)
            size = blocks * (site.block * (site.bits or 0) / 8 + site.dtype.itemsize)
            own[matrix.axis, site.block, site.has_own_op] = size / (matrix.tensor.size * site.dtype.itemsize)
            own[site.node] = (_OVERHEAD + metadata) / (matrix.tensor.size * site.dtype.itemsize)
    reason = "its quantized form would be no smaller"
    return [
        (site, reason) for site in chosen if all(sum(forms[m.tensor].values()) >= 1 for m in site.matrices)
    ]
