"""Weight-only quantization. `sites.py` finds the weights, and `forms.py` rewrites their readers.

The pass reads no weight, except samples of tables. The codes are computed when they are saved.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import onnx_ir as ir

from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.consumer import Consumer
from onnxpass.framework.options import Selectors
from onnxpass.framework.traits import Goal, Loss, goal_of
from onnxpass.graph.dataflow import OUTSIDE, Dataflow
from onnxpass.graph.scopes import Scope
from onnxpass.graph.walking import all_nodes
from onnxpass.graph.weights import stored_bytes, stored_tensors
from onnxpass.modules.selectors import matching_paths
from onnxpass.modules.tree import module_tree
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.opsets.conversion import raise_to_fit
from onnxpass.passes.quantize.embeddings import EmbeddingCheck
from onnxpass.passes.quantize.forms import FIRST_OPSET_WITH_BLOCKS, SiteRewriter, unfusable
from onnxpass.passes.quantize.sites import OPS, WeightSite, find_sites
from onnxpass.passes.quantize.storing_once import settle
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.rewrite.driver import analyzed
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.functions.splitting import label_nodes
from onnxpass.targets.registry import consumer_of
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.tiles import SMALL_ELEMENTS
from onnxpass.units import format_size

_LOSSES = {8: Loss(error=0.15, kl=0.05), 4: Loss(error=0.8, kl=1.5)}
_FIRST_OPSET_WITH_AXIS = 13
_FIRST_IR_WITH_INT4 = 10
_USUAL_BLOCK = 32
# A weight that was left is reported if it holds this share of the model's bytes.
_LARGE_SHARE = 0.001


@dataclasses.dataclass(frozen=True)
class LeftWeight:
    name: str
    bytes: int
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeReport(Report):
    """`quantized` counts the weights of each type. `left` has the large ones that stay floats."""

    bytes_before: int
    bytes_after: int
    quantized: dict[str, int]
    left: tuple[LeftWeight, ...]

    def summary(self) -> dict[str, object]:
        by_reason = defaultdict(list)
        for weight in self.left:
            by_reason[weight.reason].append(f"{weight.name} ({format_size(weight.bytes)})")
        return {
            "weights": f"{format_size(self.bytes_before)} -> {format_size(self.bytes_after)}",
            "quantized": self.quantized,
            **{f"left, since {reason}": names for reason, names in by_reason.items()},
        }


class Quantize(Pass, built_in=True):
    """Store the weights of MatMul, Gemm and embedding tables as integers, in symmetric blocks."""

    type: Annotated[Literal["int8", "int4"], "of the weights"]
    block: Annotated[
        Literal[16, 32, 64, 128, 256] | None,
        "how many weights share a scale; by default 32, or for TensorRT's int4 64 where the rows allow it",
    ] = None
    select: Annotated[Selectors, "only these modules; by default, all"] = ()
    skip: Annotated[Selectors, "modules that stay as they are"] = ()
    int8: Annotated[Selectors, "modules that get int8, whatever the type"] = ()
    int4: Annotated[Selectors, "modules that get int4, whatever the type"] = ()

    def declared_goal(self) -> Goal:
        return Goal(loss=_LOSSES[4 if self.type == "int4" or self.int4 else 8])

    def call(self, model: ir.Model) -> Result[QuantizeReport]:
        goal, bytes_before = goal_of(model), stored_bytes(model)
        consumer, opset = consumer_of(model), goal.opset or FIRST_OPSET_WITH_BLOCKS
        widths, warnings = self._widths(model), dict[str, None]()
        with analyzed(model) as rewriter:
            sites = find_sites(activations := Activations(rewriter))
            is_half = ir.DataType.FLOAT16 in (goal.precision, *(site.dtype for site in sites))
            by_rows = unfusable(model, sites, in_float16=is_half and consumer.fuses_float16_wrongly)
            forms, tables = (
                SiteRewriter(rewriter, goal.precision, opset, by_rows),
                EmbeddingCheck(activations),
            )
            for site in sites:
                site.bits = widths.get(site.node, int(self.type[3:]))
                site.block = self._block(site, consumer)
                site.has_own_op = consumer.takes(_own_op(site)) and forms.can_use_own_op(site)
                if reason := _objection(site, consumer, opset) or tables.objection(site):
                    site.leave(reason)
                elif opset < FIRST_OPSET_WITH_BLOCKS and not site.has_own_op:
                    site.bits = 8
                    warnings[
                        f"opset {opset} has no blocks and no int4, so each row got int8 with one scale"
                    ] = None
            settle(sites, activations)
            if any(site.bits and site.has_own_op for site in sites):
                _declare_results_of_calls(rewriter)
            for site in (site for site in sites if site.bits):
                try:
                    forms.use_own_op(site) if site.has_own_op else forms.use_standard_op(site)
                except UnknownError:
                    site.leave("a pinned function holds or computes it")
        done = [site for site in sites if site.bits]
        if any(not site.has_own_op for site in done):
            warnings |= dict.fromkeys(raise_to_fit(model, goal.opset, consumer))
        if any(site.bits == 4 and not site.has_own_op for site in done):
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_INT4)
        counts = Counter({matrix: f"int{site.bits}" for site in done for matrix in site.matrices}.values())
        table_note = consumer.table_note if any(site.is_lookup for site in done) else None
        report = QuantizeReport(
            bytes_before=bytes_before,
            bytes_after=stored_bytes(model),
            quantized=dict(counts),
            left=tuple(sorted(_left(model, sites, bytes_before), key=lambda weight: -weight.bytes)),
            notes=(table_note,) if table_note else (),
            warnings=tuple(warnings) if done else ("no weight was quantized",),
        )
        return Result(model, bool(done), report)

    def _widths(self, model: ir.Model) -> dict[ir.Node, int]:
        """The bits, or 0, for the ops that options name. The innermost module has the last word."""
        if not (self.select or self.skip or self.int8 or self.int4):
            return {}
        root, default = module_tree(model), int(self.type[3:])
        rules = ((self.select, default), (self.int4, 4), (self.int8, 8), (self.skip, 0))
        by_path = {path: bits for texts, bits in rules for path in matching_paths(root, texts)}  # type: ignore[arg-type]

        def width(node: ir.Node, scope: Scope) -> int | None:
            named = (by_path[frame.path] for frame in reversed(scope) if frame.path in by_path)
            return next(named, 0 if self.select else default) if node.op_type in OPS else None

        return label_nodes(model, width)

    def _block(self, site: WeightSite, consumer: Consumer) -> int:
        """Return the option, or else the first of the consumer's block sizes that divides the rows."""
        if self.block is not None:
            return self.block
        sizes = consumer.int4_blocks if site.bits == 4 else (_USUAL_BLOCK,)
        fitting = (size for size in sizes if not any(matrix.shape[1] % size for matrix in site.matrices))
        return next(fitting, _USUAL_BLOCK)


def _objection(site: WeightSite, consumer: Consumer, opset: int) -> str | None:
    """Return why the options, the opset or the consumer leave the site without a form, if they do."""
    depths = [matrix.shape[1] for matrix in site.matrices]
    if not site.bits:
        return "it was not selected"
    if not site.has_own_op and opset < _FIRST_OPSET_WITH_AXIS:
        return f"opset {opset} has only one scale for a whole tensor"
    if 2 * max(depths) < site.block:
        return f"its rows are under half a block of {site.block}"
    has_blocks = site.has_own_op or opset >= FIRST_OPSET_WITH_BLOCKS
    if consumer.needs_whole_blocks and has_blocks and any(depth % site.block for depth in depths):
        return f"{consumer.name} needs rows that are whole blocks of {site.block}"
    return None


def _declare_results_of_calls(rewriter: FullRewriter) -> None:
    """ONNX's checker cannot infer them through onnxruntime's ops, and would reject what reads them."""
    model = rewriter.model
    calls = (node for node in all_nodes(model) if node.op_identifier() in model.functions)
    for value in (value for call in calls for value in call.outputs if value.name and value.type is None):
        if (fact := rewriter.fact(value)).dtype is not None and fact.shape is not None:
            value.type = ir.TensorType(fact.dtype)


def _own_op(site: WeightSite) -> str:
    return "com.microsoft.GatherBlockQuantized" if site.is_lookup else "com.microsoft.MatMulNBits"


def _left(model: ir.Model, sites: Sequence[WeightSite], total: int) -> Iterator[LeftWeight]:
    large = [
        (value, tensor)
        for value, tensor in stored_tensors(model)
        if tensor.dtype.is_floating_point() and not isinstance(tensor, Scales)
        if tensor.size >= SMALL_ELEMENTS and tensor.nbytes >= _LARGE_SHARE * total
    ]
    flow, reasons = Dataflow(model), dict[ir.Value, str]()
    for reason in dict.fromkeys(site.reason for site in sites if not site.bits):
        operands = (site.node.inputs[site.index] for site in sites if site.reason == reason and not site.bits)
        reasons |= dict.fromkeys(flow.upstream(filter(None, operands), lambda op, at: True), reason)
    for value, tensor in large:
        readers = sorted(
            {op.op_type.rpartition(".")[2] for op, _ in flow.computing_uses([value])} - {OUTSIDE}
        )
        if {"DequantizeLinear", "MatMulNBits", "GatherBlockQuantized"}.isdisjoint(readers):
            if value.is_graph_input():
                reason = "it is also an input, which a caller may override"
            elif len(tensor.shape) != 2:
                reason = f"it is no matrix, and feeds {', '.join(readers[:3]) or 'an output'}"
            else:
                reason = f"it feeds {', '.join(readers[:3]) or 'an output'}"
            yield LeftWeight(value.name or "", tensor.nbytes, reasons.get(value, reason))
