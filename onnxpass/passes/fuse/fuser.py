"""Visiting each candidate for a fusion, and either fusing it or recording why not."""

import collections
import functools
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer, OpForm
from onnxpass.graph.scopes import module_of, without_indices
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.facts import UnknownError, known
from onnxpass.passes.fuse import gelu, norms, rotary
from onnxpass.passes.fuse.attention import emit_attention, find_operands
from onnxpass.passes.fuse.attention_matching import is_between_products, match_attention
from onnxpass.passes.fuse.grouped_query import GroupedQueries
from onnxpass.passes.fuse.invariants import Invariants
from onnxpass.passes.fuse.lanes import Labels
from onnxpass.passes.fuse.matching import insist, insist_on_kernel
from onnxpass.passes.fuse.nan_checks import checked_values
from onnxpass.rewrite.driver import attempt
from onnxpass.rewrite.full_rewriter import FullRewriter


class _Fusion(NamedTuple):
    """The op that a fusion makes, the first opset that has it, and the ops at which a match starts."""

    op_type: str
    first_opset: int
    anchors: tuple[str, ...]


_FUSIONS = {
    "rms-norm": _Fusion("RMSNormalization", 23, ("ReduceMean", "ReduceSum")),
    "layer-norm": _Fusion("LayerNormalization", 17, ("ReduceMean", "ReduceSum")),
    "gelu": _Fusion("Gelu", 20, ("Erf", "Tanh")),
    "rotary": _Fusion("RotaryEmbedding", 23, ("Add", "Sub")),
    "attention": _Fusion("Attention", 23, ("Softmax",)),
}


class Miss(NamedTuple):
    """A candidate that was not fused."""

    kind: str
    module: str
    reason: str


class OpsetLimit(NamedTuple):
    """The newest opset that the model may get. `cause` ends the sentence that tells the user of it."""

    opset: int | None
    cause: str = ""


class Fuser:
    """Applies the fusions to one model.

    Attributes:
        fused: How many of each kind were made. What is in a function's body counts once for each call.
        misses: The candidates that were left, counted likewise.
    """

    def __init__(
        self, rewriter: FullRewriter, consumer: Consumer, limit: OpsetLimit, *, trust_fill: bool
    ) -> None:
        self.fused = collections.Counter[str]()
        self.misses = collections.Counter[Miss]()
        self.notes: list[str] = []
        self._has_grouped = False
        self._rewriter = rewriter
        self._consumer = consumer
        self._limit = limit
        self._trust_fill = trust_fill
        self._invariants = Invariants(rewriter)
        self._labels = Labels(rewriter)
        self._grouped: GroupedQueries | None = None
        is_masked = "masked-grouped-query-attention" in consumer.extra_fusions
        if is_masked or "grouped-query-attention" in consumer.extra_fusions:
            self._grouped = GroupedQueries(
                rewriter, self._invariants, trust_fill=trust_fill, is_masked=is_masked
            )
        # For each reason why an attention is no GroupQueryAttention, its places.
        self._ungrouped: dict[str, dict[str, None]] = {}

    def run(self, kind: str) -> None:
        """Try one kind of fusion on all its candidates."""
        rewriter = self._rewriter
        anchors = [node for node in all_nodes(rewriter.model) if node.op_type in _FUSIONS[kind].anchors]
        for node in anchors:
            if node in rewriter.pruner.removed:
                continue
            with rewriter.at(node):
                if not (rewriter.understands(node) and self._is_candidate(kind, node)):
                    continue
                if attempt(rewriter, self._fuse_or_record, kind, node):
                    self.fused[kind] += rewriter.count_calls()

    def finish(self) -> None:
        """Make the changes that GroupQueryAttention needs in the rest of the model, and write the notes."""
        for reason, (place, *others) in self._ungrouped.items():
            more = f" and {len(others):,} more" if others else ""
            self.notes.append(f"attention in {place}{more} is no GroupQueryAttention: {reason}")
        if self._grouped and self.takes_lengths:
            self._grouped.read_past_length_from_mask()
            self.notes.append("the model now fails on what genai never gives it, such as padding on the left")
        elif self._has_grouped:
            self.notes.append("after a past, a batch of several rows now fails on more than one new token")

    @property
    def takes_lengths(self) -> bool:
        """Whether it made a GroupQueryAttention that takes lengths in place of a mask."""
        return self._has_grouped and not known(self._grouped).is_masked

    @functools.cached_property
    def _checked_for_nan(self) -> set[ir.Value]:
        """The values that the model tests for NaN, found before its first attention is fused."""
        return checked_values(self._rewriter)

    def _is_candidate(self, kind: str, node: ir.Node) -> bool:
        """Whether the node looks enough like this fusion's anchor that a miss is worth reporting."""
        rewriter = self._rewriter
        if kind == "gelu":
            return gelu.is_gate(rewriter, node)
        if kind == "rotary":
            return rotary.mixes_lanes(rewriter, node)
        if kind == "attention":
            return is_between_products(rewriter, node)
        is_norm = norms.squared(rewriter, node.inputs[0]) is not None
        return is_norm and norms.is_centred(rewriter, node) == (kind == "layer-norm")

    def _fuse_or_record(self, kind: str, node: ir.Node) -> bool:
        place = _place(self._rewriter, node)
        needed = _FUSIONS[kind].first_opset
        limit, cause = self._limit
        try:
            insist(
                needed <= (limit or needed), f"it needs opset {needed}, and the model stays at {limit}{cause}"
            )
            return self._fuse(kind, node)
        except UnknownError as error:
            self.misses[Miss(kind, place, _reason(error))] += self._rewriter.count_calls()
            return False

    def _fuse(self, kind: str, node: ir.Node) -> bool:
        rewriter = self._rewriter
        # These two put their op to the consumer once they know its form.
        if kind == "attention":
            return self._fuse_attention(node)
        if kind == "rotary":
            return rotary.fuse_rotary(rewriter, node, self._labels, self._invariants, self._consumer)
        insist_on_kernel(self._consumer, OpForm(_FUSIONS[kind].op_type))
        return gelu.fuse_gelu(rewriter, node) if kind == "gelu" else norms.fuse_norm(rewriter, node)

    def _fuse_attention(self, softmax: ir.Node) -> bool:
        rewriter = self._rewriter
        place = _place(rewriter, softmax)
        attention = match_attention(rewriter, softmax, self._invariants, trust_fill=self._trust_fill)
        insist(
            attention.result not in self._checked_for_nan or attention.bias is None or attention.is_guarded,
            "a later op may test for the NaNs of a row that its mask hides wholly",
        )
        rewriter.before(known(attention.result.producer()))
        operands = find_operands(rewriter, attention, self._invariants)
        if self._grouped:
            try:
                self._has_grouped = self._grouped.emit(attention, operands)
                return True
            except UnknownError as error:
                if operands.extensions or not self._grouped.is_masked:  # An encoder's is no candidate.
                    self._ungrouped.setdefault(_reason(error), {})[place] = None
        return emit_attention(rewriter, attention, operands, self._invariants, self._consumer)


def _place(rewriter: FullRewriter, node: ir.Node) -> str:
    """Return where the node is, for the report: its function and module, or else its name."""
    module = without_indices(module_of(node) or "")
    parts = [rewriter.function.name if rewriter.function else "", module]
    return ".".join(filter(None, parts)) or f"node {node.name or node.outputs[0].name!r}"


def _reason(error: UnknownError) -> str:
    return str(error) or "a shape, a type or a constant of it is not known before the model runs"
