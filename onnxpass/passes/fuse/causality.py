"""Finding out whether a mask only hides padding, later positions and those before a window.

Models spell such masks in many ways, so the mask's subgraph is run, on inputs such as onnxruntime-genai
gives. A long past shows the window, and steps around its edge and elsewhere show that it slides.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import infer_operation
from onnxpass.graph.state_guessing import state_of
from onnxpass.ops.evaluation.evaluate import evaluate
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.evaluation.limits import check_operation
from onnxpass.ops.shapes.dims import Dim, Symbol, symbols_in
from onnxpass.ops.shapes.facts import Fact, Operation, UnknownError, known, require
from onnxpass.passes.fuse.invariants import AxisSize, ConstantTerm, Term
from onnxpass.passes.fuse.matching import NearMissError, insist, shape_of
from onnxpass.passes.fuse.scores import ABSORBING, HIDING
from onnxpass.rewrite.full_rewriter import FullRewriter

MASK = "attention_mask"
POSITIONS = "position_ids"
NOT_CAUSAL = "its mask is not plainly causal"
NO_WINDOW = -1
_LONGEST_PAST = 2**20
_OPSET_OF_TERMS = 18
# A mask at the end of a longer chain of ops is not followed.
_MOST_DEPTH = 100


class DecodingStep(NamedTuple):
    """The sizes of one run of a decoder. The batch's last row ends in `padding` tokens."""

    batch: int
    past: int
    new: int
    padding: int = 0


_PADDED = DecodingStep(3, 0, 7, padding=3)


class MaskTrials:
    """Runs parts of the main graph that depend only on sizes, the attention mask and the positions."""

    def __init__(self, rewriter: FullRewriter) -> None:
        self._rewriter = rewriter
        self._state_axes = {piece.input: piece.axis for piece in state_of(rewriter.model)}

    def find_window(self, mask: Term, *, trust_fill: bool) -> int:
        """Return how many positions a query sees, its own among them, or `NO_WINDOW`.

        Raises:
            NearMissError: The mask does more than hide padding, later positions and those before a window.
        """
        try:
            longest, seen = self._longest_step(mask)
            window = NO_WINDOW if seen.all() else int(seen.sum())
            masks = {step: self._run(mask, step) for step in _steps_to_try(window, longest)}
        except (SkippedError, UnknownError):
            raise NearMissError(NOT_CAUSAL) from None
        insist(all(_is_causal(found, step, window, HIDING) for step, found in masks.items()), NOT_CAUSAL)
        # The op leaves hidden scores out, where the mask only lowered them.
        lowest = max(ABSORBING, float(ir.DataType.from_numpy(masks[longest].dtype).min))
        insist(
            trust_fill or all(_is_causal(found, step, window, lowest) for step, found in masks.items()),
            "its mask adds too little to hide a large score; if none is large, use fuse{trust_fill=true}",
        )
        # In an encoder-decoder, that input is the encoder's, and tells nothing of the decoder's lengths.
        unpadded = self._run(mask, _PADDED._replace(padding=0))
        insist(not np.array_equal(unpadded, masks[_PADDED]), f"its mask does not come from {MASK}")
        return window

    def depends_on_positions_alone(self, table: Term) -> bool:
        """Whether a table `[batch, new, n]` has equal rows for equal positions, at any step."""
        try:
            whole = self._run(table, DecodingStep(1, 0, 9))
            part = self._run(table, DecodingStep(3, 4, 5, padding=2))
        except (SkippedError, UnknownError):
            return False
        return part.shape[:2] == (3, 5) and bool(np.allclose(whole[:, 4:], part, atol=1e-6))

    def _run(self, term: Term, step: DecodingStep) -> np.ndarray:
        return _Evaluator(self._rewriter, step, self._state_axes).of(term)

    def _longest_step(self, mask: Term) -> tuple[DecodingStep, np.ndarray]:
        """Return the longest step that the mask covers, and which keys its one query sees.

        A mask that is cut from a table ends with that table.
        """
        for length in (_LONGEST_PAST >> shift for shift in range(17)):
            step = DecodingStep(1, length - 1, 1)
            try:
                found = self._run(mask, step)
            except (SkippedError, UnknownError):
                continue
            if found.shape[-1] == length:
                return step, found.reshape(-1, length)[0] == 0
        raise UnknownError


def _steps_to_try(window: int, longest: DecodingStep) -> list[DecodingStep]:
    """Return a first token, a padded batch, a short past, the window's edge, far past it, and `longest`."""
    edge = min(max(window - 3, 17), longest.past - 6)
    far = min(3 * edge + 1, longest.past - 2)
    unpadded = [(0, 1), (5, 4), (edge, 6), (far, 3)]
    return [*(DecodingStep(1, past, new) for past, new in unpadded), _PADDED, longest]


def _is_causal(mask: np.ndarray, step: DecodingStep, window: int, fill: float) -> bool:
    """Whether, for each real query, the mask is 0 for the keys that it should see and else at most `fill`."""
    queries = np.arange(step.past, step.past + step.new)[:, None]
    keys = np.arange(step.past + step.new)
    is_seen = (keys <= queries) & ((window == NO_WINDOW) | (keys > queries - window))
    is_real = _attention_mask(step)[:, None, step.past :, None] > 0
    fits = mask.shape[-1] == len(keys) and mask.shape[0] in (1, step.batch) and mask.shape[2] in (1, step.new)
    return fits and bool((np.where(is_seen, mask == 0, mask <= fill) | ~is_real).all())


def _attention_mask(step: DecodingStep) -> np.ndarray:
    mask = np.ones((step.batch, step.past + step.new), np.int64)
    mask[-1, mask.shape[1] - step.padding :] = 0
    return mask


class _Evaluator:
    """Computes terms for one decoding step. `state_axes` has the growing axis of each input of the state."""

    def __init__(
        self, rewriter: FullRewriter, step: DecodingStep, state_axes: Mapping[str | None, int | None]
    ) -> None:
        self._rewriter = rewriter
        self._sizes: dict[Symbol, int] = {}
        self._arrays: dict[Term, np.ndarray] = {}
        self._depth = 0
        given = {
            MASK: _attention_mask(step),
            POSITIONS: np.broadcast_to(np.arange(step.new) + step.past, (step.batch, step.new)),
        }
        for value in rewriter.model.graph.inputs:
            shape = rewriter.fact(value).shape or ()
            if value.name in state_axes:
                sizes = {0: step.batch, state_axes[value.name]: step.past}
            elif len(shape) < 4:
                sizes = {0: step.batch, 1: step.past + step.new if value.name == MASK else step.new}
            else:
                sizes = {}
            for axis, dim in enumerate(shape):
                if axis in sizes and (symbols := symbols_in(dim)):
                    self._sizes[symbols[0]] = sizes[axis]
            if value.name in given:
                self._arrays[value] = given[value.name].astype(known(value.dtype).numpy())

    def of(self, term: Term) -> np.ndarray:
        if term not in self._arrays:
            require(self._depth < _MOST_DEPTH)
            self._depth += 1
            self._arrays[term] = self._compute(term)
            self._depth -= 1
        return self._arrays[term]

    def _number(self, dim: Dim) -> int | None:
        if isinstance(dim, int):
            return dim
        if not self._sizes.keys() >= set(symbols_in(dim)):
            return None
        return sum(
            factor * math.prod(self._sizes[symbol] for symbol in product) for product, factor in dim.terms
        )

    def _compute(self, term: Term) -> np.ndarray:
        rewriter = self._rewriter
        if isinstance(term, ConstantTerm):
            return np.array(term.numbers, term.dtype.numpy())
        if isinstance(term, AxisSize):
            return np.array([known(self._number(shape_of(rewriter, term.value)[term.axis]))])
        if not isinstance(term, ir.Value):
            attributes = {attribute.name: attribute for attribute in term.attributes}
            op = Operation(term.op_type, _OPSET_OF_TERMS, attributes, (), 1, rewriter.inference.symbols)
            return self._apply(op, list(term.operands))[0]
        if (tensor := constant_value(term)) is not None:
            return tensor.numpy()
        dtype, shape, items, _ = rewriter.fact(term)
        if items is not None and None not in (numbers := list(map(self._number, items))):
            return np.array(numbers, known(dtype).numpy()).reshape([-1] if shape else [])
        node = known(term.producer())
        require(rewriter.understands(node))
        return self._apply(rewriter.operation(node), list(node.inputs))[known(term.index())]

    def _apply(self, op: Operation, operands: "list[Term | None]") -> list[np.ndarray]:
        facts = [None if each is None else Fact.of_tensor(ir.Tensor(self.of(each))) for each in operands]
        op = op._replace(operands=facts)
        check_operation(op, results := infer_operation(op))
        return [tensor.numpy() for tensor in evaluate(op, results)]
