"""The `quantize` pass: weight-only quantization.

1. `sites.py` finds the operands that are weights, and `embeddings.py` rules out other tables.
2. `storing_once.py` makes the sites of one weight agree, and drops those that would save nothing.
3. `forms.py` rewrites them.

The pass reads no weight, except samples of tables. The integers are computed when the model is saved.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
from onnxpass.passes.quantize.mixtures import unstack_products
from onnxpass.passes.quantize.sites import OPS, WeightSite, find_sites
from onnxpass.passes.quantize.storing_once import settle
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.rewrite.driver import analyzed
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.functions.splitting import label_nodes
from onnxpass.targets.registry import consumer_of
from onnxpass.tensors.dequantizing import has_integers
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.tiles import SMALL_ELEMENTS
from onnxpass.units import format_size

_LOSSES = {8: Loss(error=0.15, kl=0.05), 4: Loss(error=0.8, kl=1.5)}
_BITS = {"int8": 8, "int4": 4}
_FIRST_OPSET_WITH_AXIS = 13
_FIRST_IR_WITH_INT4 = 10
_USUAL_BLOCK = 32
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


class Quantize(Pass, built_in=True, needs_layers=True):
    """Store the weights of MatMul, Gemm and embedding tables as integers, in symmetric blocks.

    The form follows the pipeline's target: DequantizeLinear by default, or onnxruntime's own ops. The report
    lists the large weights that stay in floats, and why.

    Raises:
        InputError: A selector matches no module.

    Example:
        passes.Quantize("int4", int8="lm_head", skip="layers.0")(model)
    """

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
        bytes_before = stored_bytes(model)
        is_unstacked = unstack_products(model, self._widths(model))
        sites, warnings = self._rewrite(model)
        done = [site for site in sites if site.bits]
        warnings += _raise_versions(model, [site for site in done if not site.has_own_op])
        counts = Counter({matrix: f"int{site.bits}" for site in done for matrix in site.matrices}.values())
        table_note = consumer_of(model).table_note if any(site.is_lookup for site in done) else None
        report = QuantizeReport(
            bytes_before=bytes_before,
            bytes_after=stored_bytes(model),
            quantized=dict(counts),
            left=tuple(sorted(_left(model, sites, bytes_before), key=lambda weight: -weight.bytes)),
            notes=(table_note,) if table_note else (),
            warnings=tuple(dict.fromkeys(warnings)) if done else ("no weight was quantized",),
        )
        return Result(model, bool(done) or is_unstacked, report)

    def _rewrite(self, model: ir.Model) -> tuple[list[WeightSite], list[str]]:
        """Quantize what can be. Return all sites, each with its bits or its reason, and the warnings."""
        goal = goal_of(model)
        widths = self._widths(model)
        with analyzed(model) as rewriter:
            activations = Activations(rewriter)
            sites = find_sites(activations)
            is_half = ir.DataType.FLOAT16 in (goal.precision, *(site.dtype for site in sites))
            by_rows = unfusable(model, sites, in_float16=is_half and consumer_of(model).fuses_float16_wrongly)
            forms = SiteRewriter(rewriter, goal.precision, goal.opset or FIRST_OPSET_WITH_BLOCKS, by_rows)
            warnings = self._choose_forms(sites, widths, forms, EmbeddingCheck(activations))
            settle(sites, activations)
            _apply(forms, [site for site in sites if site.bits])
        return sites, warnings

    def _choose_forms(
        self,
        sites: Sequence[WeightSite],
        widths: Mapping[ir.Node, int],
        forms: SiteRewriter,
        embeddings: EmbeddingCheck,
    ) -> list[str]:
        """Set each site's bits, block size and op, or its reason to stay. Return the warnings."""
        consumer = consumer_of(forms.rewriter.model)
        warnings = []
        for site in sites:
            site.bits = widths.get(site.node, _BITS[self.type])
            site.block = self._block(site, consumer)
            site.has_own_op = consumer.takes(_own_op(site)) and forms.can_use_own_op(site)
            if reason := _objection(site, consumer, forms.opset) or embeddings.objection(site):
                site.leave(reason)
            elif forms.opset < FIRST_OPSET_WITH_BLOCKS and not site.has_own_op:
                site.bits = 8
                warnings = [
                    f"opset {forms.opset} has no blocks and no int4, so each row got int8 with one scale"
                ]
        return warnings

    def _widths(self, model: ir.Model) -> dict[ir.Node, int]:
        """Return the bits of each op, or 0 to skip it, if options name modules. The innermost one decides."""
        if not (self.select or self.skip or self.int8 or self.int4):
            return {}
        root = module_tree(model)
        default = _BITS[self.type]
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
    has_blocks = site.has_own_op or opset >= FIRST_OPSET_WITH_BLOCKS
    if has_blocks and all(has_integers(matrix.tensor, site.bits) for matrix in site.matrices):
        return "the checkpoint's own integers are kept"
    if not site.has_own_op and opset < _FIRST_OPSET_WITH_AXIS:
        return f"opset {opset} has only one scale for a whole tensor"
    if 2 * max(depths) < site.block:
        return f"its rows are under half a block of {site.block}"
    if consumer.needs_whole_blocks and has_blocks and any(depth % site.block for depth in depths):
        return f"{consumer.name} needs rows that are whole blocks of {site.block}"
    return None


def _apply(forms: SiteRewriter, sites: Sequence[WeightSite]) -> None:
    """Rewrite the sites, except those whose weight a pinned function keeps to itself."""
    if any(site.has_own_op for site in sites):
        declare_results_of_calls(forms.rewriter)
    for site in sites:
        rewrite = forms.use_own_op if site.has_own_op else forms.use_standard_op
        try:
            rewrite(site)
        except UnknownError:
            site.leave("a pinned function holds or computes it")


def _raise_versions(model: ir.Model, standard: Sequence[WeightSite]) -> list[str]:
    """Raise the opset and the IR version to what these sites' DequantizeLinears need. Return the warnings."""
    warnings = list(raise_to_fit(model, goal_of(model).opset, consumer_of(model))) if standard else []
    if any(site.bits == 4 for site in standard):
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_INT4)
    return warnings


def declare_results_of_calls(rewriter: FullRewriter) -> None:
    """Declare the dtypes of calls' results, which ONNX's checker cannot infer through onnxruntime's ops."""
    model = rewriter.model
    calls = (node for node in all_nodes(model) if node.op_identifier() in model.functions)
    for value in (value for call in calls for value in call.outputs if value.name and value.type is None):
        if (fact := rewriter.fact(value)).dtype is not None and fact.shape is not None:
            value.type = ir.TensorType(fact.dtype)


def _own_op(site: WeightSite) -> str:
    return "com.microsoft.GatherBlockQuantized" if site.is_lookup else "com.microsoft.MatMulNBits"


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
