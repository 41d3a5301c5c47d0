"""The report of `quantize`, which says why each large weight stayed in floats."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpass.framework.base import Report
from onnxpass.graph.dataflow import OUTSIDE, Dataflow
from onnxpass.graph.weights import stored_bytes, stored_tensors
from onnxpass.measure.calibrate.calibrating import HeldBackError
from onnxpass.passes.quantize.rewriting import Outcome
from onnxpass.passes.quantize.sites import WeightSite
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.tiles import SMALL_ELEMENTS
from onnxpass.units import format_size

# A weight that was left is reported if it holds this share of the model's bytes.
_LARGE_SHARE = 0.001


@dataclasses.dataclass(frozen=True)
class LeftWeight:
    """A large weight that stays in floats, and why."""

    name: str
    bytes: int
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeReport(Report):
    """What was quantized, and how well.

    Attributes:
        quantized: The number of weights of each type.
        left: The large ones that stay floats.
        activations: The number of layers whose input is quantized. A body's count once for each call.
        compensated: The number of weights whose rounding errors are compensated.
        held_back: The error on the samples that were held back, if there was data.
        chosen: The selectors that `budget` gives int8, or that `max_error` keeps in floats.
    """

    bytes_before: int
    bytes_after: int
    quantized: dict[str, int]
    left: tuple[LeftWeight, ...]
    activations: int = 0
    compensated: int = 0
    held_back: HeldBackError | None = None
    chosen: tuple[str, ...] = ()

    def summary(self) -> dict[str, object]:
        by_reason = defaultdict(list)
        for weight in self.left:
            by_reason[weight.reason].append(f"{weight.name} ({format_size(weight.bytes)})")
        return {
            "weights": f"{format_size(self.bytes_before)} -> {format_size(self.bytes_after)}",
            "quantized": self.quantized,
            "layers with quantized inputs": self.activations,
            "weights with compensated rounding": self.compensated,
            "relative error": self.held_back,
            **{f"left, since {reason}": names for reason, names in by_reason.items()},
        }


def report_of(model: ir.Model, outcome: Outcome, bytes_before: int) -> QuantizeReport:
    done = [site for site in outcome.sites if site.bits]
    counts = Counter({matrix: site.type for site in done for matrix in site.matrices}.values())
    return QuantizeReport(
        bytes_before=bytes_before,
        bytes_after=stored_bytes(model),
        quantized=dict(counts),
        left=tuple(sorted(_left(model, outcome.sites, bytes_before), key=lambda weight: -weight.bytes)),
        activations=sum(len(site.matrices) for site in done if site.activation),
        compensated=sum(outcome.measured.compensated.values()),
        held_back=outcome.held_back,
        chosen=outcome.chosen,
        notes=outcome.notes,
        warnings=tuple(dict.fromkeys(outcome.warnings)) if done else ("no weight was quantized",),
    )


def _left(model: ir.Model, sites: Sequence[WeightSite], total: int) -> Iterator[LeftWeight]:
    """Yield the large weights that are still stored as floats, other than scales."""
    flow = Dataflow(model)
    reasons = _reasons_by_value(flow, [site for site in sites if not site.bits])
    for value, tensor in stored_tensors(model):
        is_large = tensor.size >= SMALL_ELEMENTS and tensor.nbytes >= _LARGE_SHARE * total
        if not is_large or not tensor.dtype.is_floating_point() or isinstance(tensor, Scales):
            continue
        op_types = {op.op_type.rpartition(".")[2] for op, _ in flow.computing_uses([value])} - {OUTSIDE}
        if op_types.isdisjoint(("DequantizeLinear", "MatMulNBits", "GatherBlockQuantized", "QMoE")):
            reason = reasons.get(value) or _why_no_site(value, tensor, sorted(op_types))
            yield LeftWeight(value.name or "", tensor.nbytes, reason)


def _reasons_by_value(flow: Dataflow, left: Sequence[WeightSite]) -> dict[ir.Value, str]:
    """Map each value that a site's operand is computed from to the reason why that site was left."""
    reasons: dict[ir.Value, str] = {}
    for reason in dict.fromkeys(site.reason for site in left):
        operands = (site.node.inputs[site.index] for site in left if site.reason == reason)
        reasons |= dict.fromkeys(flow.upstream(filter(None, operands), lambda op, at: True), reason)
    return reasons


def _why_no_site(value: ir.Value, tensor: ir.TensorProtocol, op_types: Sequence[str]) -> str:
    if value.is_graph_input():
        return "it is also an input, which a caller may override"
    consumers = ", ".join(op_types[:3]) or "an output"
    return f"it feeds {consumers}" if len(tensor.shape) == 2 else f"it is no matrix, and feeds {consumers}"
