"""Telling whether two models differ only because rounding made a TopK choose otherwise.

A router that picks 2 of 8 experts takes another if the second and the third score are all but equal, and that
token's results then differ wholly. So one model runs again, and *follows* the other: at such a near tie, its
TopK gets the other's indices. If the outputs then agree, nothing else differs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.measure.compare import FILL_MAGNITUDE, Array, is_float
from onnxpass.measure.run.pieces import observe
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.settings import Feeds


class Ranking(NamedTuple):
    """A TopK's operand and its indices, as matrices with a row for each choice. Masked scores are zero."""

    scores: Array
    indices: Array

    @classmethod
    def of(cls, scores: Array, indices: Array) -> "Ranking":
        wide = scores.astype(np.float64).reshape(-1, scores.shape[-1])
        return cls(np.where(np.abs(wide) < FILL_MAGNITUDE, wide, 0), indices.reshape(len(wide), -1))


def followed(own: Ranking, leader: Ranking, limit: float) -> Array:
    """Return the indices with the leader's in each row where only rounding made the two differ.

    There the scores agree within `limit` of their usual spread, and the candidates that one chose in place
    of the other's are no further apart than that error explains.
    """
    errors = own.scores - leader.scores
    is_close = errors.std(1) <= limit * np.sqrt(leader.scores.var(1).mean())
    chosen, wanted = (np.sort(np.take_along_axis(own.scores, r.indices, 1)) for r in (own, leader))
    # An error that all of a row's scores share changes no order, so it explains nothing.
    is_tie = np.abs(chosen - wanted).max(1) <= np.ptp(errors, axis=1)
    return np.where((is_close & is_tie)[:, None], leader.indices, own.indices)


def count_flips(indices: Array, others: Array) -> int:
    """Count the rows that hold other candidates, in whatever order."""
    return int((np.sort(indices) != np.sort(others)).any(1).sum())


def run_with_rankings(
    runtime: Runtime, model: ir.Model, feeds: Feeds, see: Callable[[ir.Node, Ranking], Array | None]
) -> dict[str, Any]:
    """Run a flattened model and return its outputs. `see` gets each TopK, and may return other indices."""
    outputs: dict[str, Any] = {}
    for nodes, arrays in observe(runtime, model, [feeds], ends_piece=lambda node: node.op_type == "TopK"):
        last = nodes[-1]
        if _ranks_floats(last, arrays):
            scores, indices = arrays[last.inputs[0]], arrays[last.outputs[1]]  # type: ignore[index]
            if (others := see(last, Ranking.of(scores, indices))) is not None:
                arrays[last.outputs[1]] = others = others.reshape(indices.shape)
                arrays[last.outputs[0]] = np.take_along_axis(scores, others, -1)
        outputs |= {value.name or "": array for value, array in arrays.items() if value.is_graph_output()}
    return outputs


def _ranks_floats(node: ir.Node, arrays: dict[Any, Any]) -> bool:
    """Whether the node is a TopK of floats along their last axis, whose indices are used."""
    if node.op_type != "TopK" or node.domain or not {node.inputs[0], node.outputs[-1]} <= arrays.keys():
        return False
    scores = arrays[node.inputs[0]]
    is_last_axis = node.attributes.get_int("axis", -1) in (-1, scores.ndim - 1)
    return is_last_axis and is_float(scores) and arrays[node.outputs[1]].size > 0


def following_outputs(
    runtime: Runtime, models: Sequence[ir.Model], feeds: Sequence[Feeds], limit: float
) -> tuple[dict[str, Any], int]:
    """Return the outputs of the second of two flattened models as it follows the first, and the flips."""
    leaders: list[Ranking] = []
    run_with_rankings(runtime, models[0], feeds[0], lambda node, ranking: leaders.append(ranking))
    flips = 0

    def follow(node: ir.Node, own: Ranking) -> Array | None:
        nonlocal flips
        shapes = own.scores.shape, own.indices.shape
        alike = [leader for leader in leaders if (leader.scores.shape, leader.indices.shape) == shapes]
        if not alike:
            return None
        indices = followed(own, min(alike, key=lambda r: float(np.linalg.norm(r.scores - own.scores))), limit)
        flips += count_flips(indices, own.indices)
        return indices

    return run_with_rankings(runtime, models[1], feeds[1], follow), flips
