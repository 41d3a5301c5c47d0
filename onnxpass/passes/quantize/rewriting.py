"""Quantizing a model once: choosing each site's form, measuring if there is data, and rewriting."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer
from onnxpass.framework.traits import goal_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.scopes import Scope
from onnxpass.graph.walking import all_nodes
from onnxpass.measure.calibrate.calibrating import Calibrating, HeldBackError
from onnxpass.modules.selectors import matching_paths, names_a_module
from onnxpass.modules.tree import module_tree
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.opsets.conversion import convert, raise_to_fit
from onnxpass.passes.quantize.activation_forms import ActivationRewriter
from onnxpass.passes.quantize.calibration.layers import FlatCopy
from onnxpass.passes.quantize.calibration.measuring import IdleLayers, Measurements, Measurer
from onnxpass.passes.quantize.embeddings import EmbeddingCheck
from onnxpass.passes.quantize.forms import (
    FIRST_OPSET_WITH_BLOCKS,
    FIRST_OPSET_WITH_HALF_SCALES,
    SiteRewriter,
    declare_results_of_calls,
    unfusable,
)
from onnxpass.passes.quantize.placement import IsSeen, Placement
from onnxpass.passes.quantize.sites import OPS, Matrix, WeightSite, find_sites, name_of
from onnxpass.passes.quantize.storing_once import settle
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.rewrite.driver import analyzed
from onnxpass.rewrite.functions.splitting import label_nodes
from onnxpass.targets.registry import consumer_of
from onnxpass.tensors.dequantizing import has_integers
from onnxpass.tensors.tiles import SMALL_ELEMENTS

_BITS = {"int8": 8, "int4": 4, "fp8": 8}
_FIRST_OPSET_WITH_AXIS = 13
_FIRST_IR_WITH_INT4 = 10
_USUAL_BLOCK = 32
# With quantized activations, a weight of so few elements is quantized, lest it break a chain of integer ops.
_LEAST_IN_A_CHAIN = 16
_MOST_NAMES = 5
_NO_ACTIVATIONS = (
    "--activations changed nothing, since no layer can take them; onnxruntime needs layers in float32, "
    "and only --activations int8 covers convolutions"
)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one rewrite of a model did.

    Attributes:
        sites: All of them, each with its bits or its reason to stay.
        reference: The float model without functions, if there were samples.
        chosen: The selectors that a search has added to the options.
    """

    sites: Sequence[WeightSite]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    measured: Measurements
    reference: ir.Model | None
    held_back: HeldBackError | None = None
    chosen: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The options of `quantize` that say what each weight becomes.

    Attributes:
        expands_int8: The consumer casts int8 to floats on loading; see `Consumer.expands_int8`.
    """

    type: str
    block: int | None
    activations: str | None
    select: tuple[str, ...]
    int4: tuple[str, ...]
    int8: tuple[str, ...]
    skip: tuple[str, ...]
    expands_int8: bool = False

    def rewrite(
        self, model: ir.Model, calibrating: Calibrating | None, *, compensates: bool = True
    ) -> Outcome:
        """Quantize what can be. Without `compensates`, weights are rounded to nearest even with data."""
        try:
            return self._rewrite(model, calibrating, (), compensates=compensates)
        except IdleLayers as idle:  # Measuring comes first, so nothing has changed yet.
            nodes = idle.nodes
        outcome = self._rewrite(model, calibrating, nodes, compensates=compensates)
        names = ", ".join(sorted(map(name_of, nodes))[:_MOST_NAMES])
        warning = f"{len(nodes):,} layers got only zeros from the data, and keep float inputs: {names}"
        return dataclasses.replace(outcome, warnings=(warning, *outcome.warnings))

    def _rewrite(
        self,
        model: ir.Model,
        calibrating: Calibrating | None,
        idle: Collection[ir.Node],
        *,
        compensates: bool,
    ) -> Outcome:
        """Quantize what can be, except the inputs of the `idle` layers."""
        consumer = consumer_of(model)
        widths = self.widths(model)
        placement = Placement.of(self.activations, consumer)
        with analyzed(model) as rewriter:
            activations = Activations(rewriter)
            sites = find_sites(activations, _LEAST_IN_A_CHAIN if self.activations else SMALL_ELEMENTS)
            flat = None if calibrating is None else FlatCopy(model)
            is_seen = _seen_in(flat, idle)
            for site in sites:
                site.bits = widths.get(site.node, _BITS[self.type])
                site.bits = 8 if site.bits and site.is_convolution else site.bits
                placement.activate(site, activations, is_seen)
            forms = _forms(activations, sites)
            warnings = self._choose_forms(sites, forms, EmbeddingCheck(activations))
            settle(sites, activations)
            chosen = [site for site in sites if site.bits]
            activated = [site for site in chosen if site.activation]
            placement.place(activated, activations, is_seen)
            forms.tables = {matrix for site in chosen if site.is_lookup for matrix in site.matrices}
            if consumer.saturates_pairs and self.type != "fp8":
                forms.paired = {matrix for site in activated for matrix in site.matrices}
            measured = Measurements()
            if flat is not None and calibrating is not None:
                measured = Measurer(
                    flat, chosen, placement, forms, calibrating, compensates=compensates
                ).run()
            standard = self._apply(forms, [site for site in chosen if not site.activation])
            ActivationRewriter(forms, placement, measured).apply(activated)
        warnings += _raise_versions(model, [site for site in chosen if site.bits and not site.has_own_op])
        if self.activations and not activated:
            warnings.append(_NO_ACTIVATIONS)
        if consumer.dequantizes_on_each_run:
            warnings += self._slower_than_floats(standard, forms.by_rows)
        notes = tuple(_notes(consumer, chosen, standard))
        return Outcome(sites, tuple(warnings), notes, measured, flat.model if flat else None)

    def _choose_forms(
        self, sites: Sequence[WeightSite], forms: SiteRewriter, embeddings: EmbeddingCheck
    ) -> list[str]:
        """Set each site's block size and op, or its reason to stay. Return the warnings."""
        consumer = consumer_of(forms.rewriter.model)
        warnings = []
        for site in sites:
            site.is_float8 = self.type == "fp8"
            site.block = self._block(site, consumer)
            site.has_own_op = (
                bool(site.block) and consumer.takes(_own_op(site)) and forms.can_use_own_op(site)
            )
            if reason := _objection(site, consumer, forms.opset) or embeddings.objection(site):
                site.leave(reason)
            elif forms.opset < FIRST_OPSET_WITH_BLOCKS and site.block and not site.has_own_op:
                site.bits = 8
                site.block = 0
                warnings = [
                    f"opset {forms.opset} has no blocks and no int4, so each row got int8 with one scale"
                ]
        return warnings

    def widths(self, model: ir.Model) -> dict[ir.Node, int]:
        """Return the bits of each op, or 0 to skip it, if options name modules. The innermost one decides.

        An entry that is no module's path may also be the name of such an op.
        """
        if not (self.select or self.skip or self.int8 or self.int4):
            return {}
        root = module_tree(model)
        default = _BITS[self.type]
        rules = [(self.select, default), (self.int4, 4), (self.int8, 8), (self.skip, 0)]
        entries = [(text, bits) for texts, bits in rules for text in texts]
        names = {name_of(node) for node in all_nodes(model) if node.op_type in OPS}
        by_name = {text: bits for text, bits in entries if text in names and not names_a_module(root, text)}
        by_path = {
            path: bits
            for text, bits in entries
            if text not in by_name
            for path in matching_paths(root, [text])
        }

        def width(node: ir.Node, scope: Scope) -> int | None:
            if node.op_type not in OPS:
                return None
            named = (by_path[frame.path] for frame in reversed(scope) if frame.path in by_path)
            return by_name.get(name_of(node), next(named, 0 if self.select else default))

        return label_nodes(model, width)

    def _block(self, site: WeightSite, consumer: Consumer) -> int:
        """Return the option, or else the first of the consumer's block sizes that divides the rows.

        Integer kernels, convolutions and float8 take one scale for each row. So does a table beside them,
        and what is expanded on loading.
        """
        is_beside = self.activations and site.is_lookup and site.bits == 8
        if site.activation or site.is_convolution or site.is_float8 or is_beside or self.expands_int8:
            return 0
        if self.block is not None:
            return self.block
        sizes = consumer.int4_blocks if site.bits == 4 else (_USUAL_BLOCK,)
        fitting = (size for size in sizes if not any(matrix.shape[1] % size for matrix in site.matrices))
        return next(fitting, _USUAL_BLOCK)

    def _apply(self, forms: SiteRewriter, sites: Sequence[WeightSite]) -> list[WeightSite]:
        """Rewrite the sites that no pinned function prevents. Return those that got a DequantizeLinear."""
        consumer = consumer_of(forms.rewriter.model)
        gathers = self.expands_int8 or (self.activations and not consumer.fuses_quantizers)
        if any(site.has_own_op for site in sites):
            declare_results_of_calls(forms.rewriter)
        standard = []
        for site in sites:
            try:
                if site.has_own_op:
                    forms.use_own_op(site)
                elif gathers and forms.can_gather_codes(site):
                    forms.gather_codes(site)
                elif self.expands_int8 and forms.can_cast_codes(site):
                    forms.cast_codes(site)
                else:
                    forms.use_standard_op(site)
                    standard.append(site)
            except UnknownError:
                site.leave("a pinned function holds or computes it")
        return standard

    def _slower_than_floats(self, standard: Sequence[WeightSite], by_rows: set[Matrix]) -> Iterator[str]:
        """Yield warnings of what onnxruntime runs slowly, given the sites that have a DequantizeLinear."""
        if self.type == "fp8":
            yield "onnxruntime's CPU provider has no fp8 kernels, so there this runs slower than float32"
            return
        if any(site.is_convolution for site in standard):
            yield (
                "onnxruntime dequantizes convolutions' weights on each run, which is slower than float32; "
                "only --quantize int8 --activations int8 runs them on integers"
            )
        others = [site for site in standard if not site.is_convolution]
        if any(site.bits == 8 or not by_rows.isdisjoint(site.matrices) for site in others):
            yield (
                "in onnxruntime this standard form can run slower than float32; "
                "--quantize int8 --activations dynamic is faster, as is --target onnxruntime for decoding"
            )


def _seen_in(flat: FlatCopy | None, idle: Collection[ir.Node]) -> IsSeen:
    return lambda node: flat is not None and node not in idle and flat.copies(node)


def _notes(consumer: Consumer, chosen: Sequence[WeightSite], standard: Sequence[WeightSite]) -> Iterator[str]:
    """Yield what is worth knowing about the speed of these forms."""
    if consumer.table_note and any(site.is_lookup for site in standard):
        yield consumer.table_note
    has_int8_blocks = any(site.has_own_op and site.bits == 8 and not site.is_lookup for site in chosen)
    if has_int8_blocks and not consumer.tries_dynamic_activations:  # Else it has had them, if it can.
        yield (
            "blocks of int8 suit decoding; on long inputs they can be slower than floats, "
            "and --activations dynamic is faster"
        )


def _forms(activations: Activations, sites: Sequence[WeightSite]) -> SiteRewriter:
    model = activations.rewriter.model
    goal = goal_of(model)
    is_half = ir.DataType.FLOAT16 in (goal.precision, *(site.dtype for site in sites))
    by_rows = unfusable(model, sites, in_float16=is_half and consumer_of(model).fuses_float16_wrongly)
    return SiteRewriter(activations.rewriter, goal.precision, goal.opset or FIRST_OPSET_WITH_BLOCKS, by_rows)


def _objection(site: WeightSite, consumer: Consumer, opset: int) -> str | None:
    """Return why the options, the opset or the consumer leave the site without a form, if they do."""
    depths = [matrix.shape[1] for matrix in site.matrices]
    if not site.bits:
        return "it was not selected"
    has_blocks = site.block and (site.has_own_op or opset >= FIRST_OPSET_WITH_BLOCKS)
    if has_blocks and all(has_integers(matrix.tensor, site.bits) for matrix in site.matrices):
        return "the checkpoint's own integers are kept"
    if not site.has_own_op and opset < _FIRST_OPSET_WITH_AXIS:
        return f"opset {opset} has only one scale for a whole tensor"
    if (
        _needs_newer_types(site)
        and opset < FIRST_OPSET_WITH_HALF_SCALES
        and (site.is_float8 or site.activation)
    ):
        return f"opset {opset} quantizes only float32, and only to integers"
    if site.is_float8 and site.is_convolution:
        return "convolutions take no fp8"
    if 2 * max(depths) < (site.block or _USUAL_BLOCK) and not site.activation:
        return f"its rows are under half a block of {site.block or _USUAL_BLOCK}"
    if consumer.needs_whole_blocks and has_blocks and any(depth % site.block for depth in depths):
        return f"{consumer.name} needs rows that are whole blocks of {site.block}"
    return None


def _needs_newer_types(site: WeightSite) -> bool:
    return site.is_float8 or site.dtype != ir.DataType.FLOAT


def _raise_versions(model: ir.Model, standard: Sequence[WeightSite]) -> list[str]:
    """Raise the opset and the IR version to what these sites' standard ops need. Return the warnings."""
    if not standard:
        return []
    limit = goal_of(model).opset
    warnings = raise_to_fit(model, limit, consumer_of(model))
    is_allowed = (limit or FIRST_OPSET_WITH_HALF_SCALES) >= FIRST_OPSET_WITH_HALF_SCALES
    if (
        is_allowed
        and any(map(_needs_newer_types, standard))
        and opset_of(model.graph) < FIRST_OPSET_WITH_HALF_SCALES
    ):
        warnings += convert(model, FIRST_OPSET_WITH_HALF_SCALES, consumer=consumer_of(model))
    if any(site.bits == 4 or site.is_float8 for site in standard):
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_INT4)
    return warnings


def _own_op(site: WeightSite) -> str:
    return "com.microsoft.GatherBlockQuantized" if site.is_lookup else "com.microsoft.MatMulNBits"
