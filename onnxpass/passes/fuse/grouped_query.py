"""Building onnxruntime's GroupQueryAttention, which writes new keys and values into the past's buffer.

It takes the length of each row in place of a mask. That is the same attention only as onnxruntime-genai feeds
it: padded on the right, and with several new tokens after a past only in a batch of one.
`grouped_query_checks.py` makes the model fail on other inputs.

A *masked* one is told that every row is full, and gets the model's own mask as a bias. It takes any padding,
but cannot share a buffer. The op itself fails on several new tokens after a past in a larger batch.
"""

import onnx_ir as ir

from onnxpass.framework.consumer import SOFT_CAP, OpForm
from onnxpass.graph.state import WINDOW_KINDS
from onnxpass.graph.state_guessing import state_of
from onnxpass.ops.shapes.dims import Dim, as_ints
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.fuse.attention import Operands, additive_mask, feeds_back, replace_attention, settings_of
from onnxpass.passes.fuse.causality import MASK, NOT_CAUSAL, MaskTrials
from onnxpass.passes.fuse.grouped_query_checks import input_named, tokens_of
from onnxpass.passes.fuse.heads import SWAP, View, merged, split
from onnxpass.passes.fuse.invariants import AxisSize, ConstantTerm, Invariants, Term, apply, sizes
from onnxpass.passes.fuse.matching import NearMissError, float_dtype, insist, insist_on_kernel, operands_of
from onnxpass.passes.fuse.scores import MatchedAttention
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.registry import consumer_of

GROUPED_QUERY = "com.microsoft.GroupQueryAttention"
_HEAD_SIZE_STEP = 8


class GroupedQueries:
    """Builds the GroupQueryAttention nodes of one model."""

    def __init__(
        self, rewriter: FullRewriter, invariants: Invariants, *, trust_fill: bool, is_masked: bool
    ) -> None:
        self.is_masked = is_masked
        self._rewriter = rewriter
        self._invariants = invariants
        self._trust_fill = trust_fill
        self._mask = input_named(rewriter.model, MASK)
        self._tokens = tokens_of(rewriter.model)
        self._keeps_windows = any(piece.kind in WINDOW_KINDS for piece in state_of(rewriter.model))
        self._trials = MaskTrials(rewriter)
        self._windows: dict[Term, int] = {}
        self._buffers: set[Term] = set()

    def emit(self, attention: MatchedAttention, operands: Operands) -> bool:
        """Replace the matched ops by GroupQueryAttention, or raise `NearMissError` if that would differ."""
        rewriter, invariants = self._rewriter, self._invariants
        views = (operands.q, operands.k, operands.v)
        insist(operands.extensions and not feeds_back(operands, attention, []), "it has no cache of its own")
        insist(self._mask is not None and rewriter.can_pass_in(), f"it cannot read an input named {MASK}")
        insist(not self._keeps_windows, "the model keeps only a window of some layer's cache")
        insist(self._tokens is not None, "no input tells the number of new tokens")
        dtype = float_dtype(rewriter, operands.q.value)
        insist(dtype != ir.DataType.BFLOAT16, "it computes in bfloat16")
        (heads, size), (kv_heads, _), (_, value_size) = (
            known(as_ints(v.shape(rewriter)[1::2])) for v in views
        )
        insist(size == value_size, "its keys and values differ in size")
        insist(size % _HEAD_SIZE_STEP == 0, f"the size of its heads is no multiple of {_HEAD_SIZE_STEP}")
        insist(len({view.shape(rewriter)[2] for view in views}) == 1, "its keys are not those of its queries")
        features = () if attention.softcap is None else (SOFT_CAP,)
        insist_on_kernel(consumer_of(rewriter.model), OpForm(GROUPED_QUERY, features=features))
        windows = self._windows_of(attention)
        bias: list[ir.Value | None] = []
        if self.is_masked:
            mask = known(additive_mask(rewriter, attention, operands, invariants, dtype))
            insist(not feeds_back(operands, attention, [mask]), "its mask is computed from its cache")
            bias = [None, None, None, invariants.build(mask, "mask")]
        node = rewriter.node(
            GROUPED_QUERY,
            *(merged(rewriter, view) for view in views),
            *operands.past,
            *(
                invariants.hand_in([term] * rewriter.count_calls(), name)
                for name, term in self._lengths().items()
            ),
            *bias,
            outputs=3,
            num_heads=heads,
            kv_num_heads=kv_heads,
            local_window_size=None
            if self.is_masked
            else rewriter.attribute_per_call(windows, "local_window_size"),
            **settings_of(rewriter, attention),
        )
        for past in operands.past:
            self._buffers.update(invariants.in_each_call(past, shared=False) or ())
        result = View(split(rewriter, node.outputs[0], heads, size), SWAP)
        return replace_attention(rewriter, attention, operands, result, node, invariants)

    def _windows_of(self, attention: MatchedAttention) -> list[int]:
        """Return the window of the attention's causal mask, for each call of its function."""
        masks = self._invariants.in_each_call(attention.bias, shared=False) if attention.bias else None
        if not masks:
            raise NearMissError(NOT_CAUSAL)
        for mask in masks:
            if mask not in self._windows:
                self._windows[mask] = self._trials.find_window(mask, trust_fill=self._trust_fill)
        return [self._windows[mask] for mask in masks]

    def _lengths(self) -> dict[str, Term]:
        """Return the op's inputs for the last position of each row and the length of the longest."""
        mask = known(self._mask)
        last = apply(
            "Sub", apply("ReduceSum", mask, sizes(1), keepdims=0), ConstantTerm(1, known(mask.dtype))
        )
        total = apply("Squeeze", AxisSize(mask, 1))
        if self.is_masked:
            last = apply("Expand", apply("Sub", total, ConstantTerm(1)), AxisSize(mask, 0))
        return {
            name: apply("Cast", term, to=ir.DataType.INT32)
            for name, term in {"seqlens_k": last, "total_length": total}.items()
        }

    def read_past_length_from_mask(self) -> None:
        """Replace each Shape of a cache by sizes from the mask and the tokens.

        A shared buffer is longer than the past that it holds, so its shape no longer tells the length.
        """
        rewriter = self._rewriter
        tokens = known(self._tokens)
        length = apply("Sub", AxisSize(known(self._mask), 1), AxisSize(tokens, 1))
        for node in list(rewriter.model.graph):
            if node.op_type != "Shape" or node in rewriter.pruner.removed:
                continue
            (past,) = operands_of(node)
            items = rewriter.fact(node.outputs[0]).items
            shape = rewriter.fact(past).shape or ()
            if items and past in self._buffers and as_ints(shape[1::2]):
                parts: dict[Dim, Term] = {shape[0]: AxisSize(tokens, 0), shape[2]: length}
                term = sizes(*[item if isinstance(item, int) else parts[item] for item in items])
                with rewriter.at(node):
                    rewriter.replace(node, self._invariants.build(term))
