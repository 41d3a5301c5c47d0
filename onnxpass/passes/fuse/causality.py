"""Whether a mask does no more than hide padding, later positions and those before a window.

Models spell such masks in many ways, so the mask's subgraph is run, on inputs such as onnxruntime-genai
gives. A long past shows the window, and steps around its edge and elsewhere show that it slides.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import infer_operation
from onnxpass.ops.evaluation.evaluate import evaluate
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.evaluation.limits import check_operation
from onnxpass.ops.shapes.dims import Dim, Symbol, symbols_in
from onnxpass.ops.shapes.facts import Fact, Operation, UnknownError, known, require
from onnxpass.passes.fuse.invariants import Literal, Size, Term
from onnxpass.passes.fuse.matching import insist, shape_of
from onnxpass.passes.fuse.scores import ABSORBING, HIDING
from onnxpass.rewrite.full_rewriter import FullRewriter

MASK, POSITIONS = "attention_mask", "position_ids"
NO_WINDOW = -1
_LONGEST_PAST = 2**20
_OPSET_OF_TERMS = 18


class Step(NamedTuple):
    """A batch whose last row ends in `padding` tokens."""

    batch: int
    past: int
    new: int
    padding: int = 0


_PADDED = Step(3, 0, 7, padding=3)


def find_window(rewriter: FullRewriter, mask: Term, *, trust_fill: bool) -> int:
    """How many positions a query sees, its own among them, or `NO_WINDOW`. `mask` reads the main graph."""
    try:
        longest, seen = _longest_step(rewriter, mask)
        window = NO_WINDOW if seen.all() else int(seen.sum())
        edge = min(max(window - 3, 17), longest.past - 6)
        steps = [Step(1, 0, 1), _PADDED, Step(1, 5, 4), Step(1, edge, 6), longest]
        steps += [Step(1, min(3 * edge + 1, longest.past - 2), 3)]
        masks = {step: _Run(rewriter, step).of(mask) for step in steps}
        is_causal = all(_is_as_expected(found, step, window, HIDING) for step, found in masks.items())
    except (SkippedError, UnknownError, RecursionError):
        is_causal = False
    insist(is_causal, "its mask is not plainly causal")
    # The op leaves hidden scores out, where the mask only lowered them.
    lowest = max(ABSORBING, float(ir.DataType.from_numpy(masks[longest].dtype).min))
    insist(
        trust_fill or all(_is_as_expected(found, step, window, lowest) for step, found in masks.items()),
        "its mask adds too little to hide a large score; if none is large, use fuse{trust_fill=true}",
    )
    # In an encoder-decoder, that input is the encoder's, and tells nothing of the decoder's lengths.
    plain, padded = (_Run(rewriter, _PADDED._replace(padding=n)).of(mask) for n in (0, _PADDED.padding))
    insist(not np.array_equal(plain, padded), f"its mask does not come from {MASK}")
    return window


def depends_on_positions_alone(rewriter: FullRewriter, table: Term) -> bool:
    """Whether a table `[batch, new, n]` has equal rows for equal positions, in any row and at any step."""
    try:
        whole, part = (_Run(rewriter, step).of(table) for step in (Step(1, 0, 9), Step(3, 4, 5, padding=2)))
    except (SkippedError, UnknownError, RecursionError):
        return False
    return part.shape[:2] == (3, 5) and bool(np.allclose(whole[:, 4:], part, atol=1e-6))


def _longest_step(rewriter: FullRewriter, mask: Term) -> tuple[Step, np.ndarray]:
    """A mask that is cut from a table ends with that table."""
    for past in (_LONGEST_PAST >> shift for shift in range(17)):
        try:
            found = _Run(rewriter, step := Step(1, past - 1, 1)).of(mask)
        except (SkippedError, UnknownError):
            continue
        if found.shape[-1] == past:
            return step, found.reshape(-1, past)[0] == 0
    raise UnknownError


def _is_as_expected(mask: np.ndarray, step: Step, window: int, fill: float) -> bool:
    queries, keys = np.arange(step.past, step.past + step.new)[:, None], np.arange(step.past + step.new)
    is_seen = (keys <= queries) & ((window == NO_WINDOW) | (keys > queries - window))
    is_real = _attention_mask(step)[:, None, step.past :, None] > 0
    fits = mask.shape[-1] == len(keys) and mask.shape[0] in (1, step.batch) and mask.shape[2] in (1, step.new)
    return fits and bool((np.where(is_seen, mask == 0, mask <= fill) | ~is_real).all())


def _attention_mask(step: Step) -> np.ndarray:
    mask = np.ones((step.batch, step.past + step.new), np.int64)
    mask[-1, mask.shape[1] - step.padding :] = 0
    return mask


class _Run:
    """Computes values of the main graph that depend on sizes, the attention mask and the positions alone."""

    def __init__(self, rewriter: FullRewriter, step: Step) -> None:
        self._rewriter, self._sizes = rewriter, dict[Symbol, int]()
        self._arrays: dict[Term, np.ndarray] = {}
        mask = _attention_mask(step)
        given = {
            MASK: mask,
            POSITIONS: np.broadcast_to(np.arange(step.new) + step.past, (step.batch, step.new)),
        }
        for value in rewriter.model.graph.inputs:
            shape = rewriter.fact(value).shape or ()
            actual = (
                mask.shape
                if value.name == MASK
                else (step.batch, step.new)
                if len(shape) < 4
                else (step.batch, 0, step.past)
            )
            self._sizes |= {
                symbols_in(dim)[0]: size for dim, size in zip(shape, actual, strict=False) if symbols_in(dim)
            }
            if value.name in given:
                self._arrays[value] = given[value.name].astype(known(value.dtype).numpy())

    def of(self, term: Term) -> np.ndarray:
        if term not in self._arrays:
            self._arrays[term] = self._compute(term)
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
        if isinstance(term, Literal):
            return np.array(term.numbers, term.dtype.numpy())
        if isinstance(term, Size):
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
