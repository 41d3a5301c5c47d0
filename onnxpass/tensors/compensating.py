"""Rounding a matrix so that each weight's error is taken up by those that are not rounded yet (GPTQ).

A layer's inputs are correlated, so an error in one column of its weights can be cancelled in others. With H
the inputs' second moments, factored as (I + M) D (I + M)ᵀ where M is strictly upper triangular, column k is

    codes[k] = round((w[k] + Σ_{j<k} M[j, k] · (w[j] - rounded[j])) / scale)

The columns are taken by falling importance. The scales are fixed beforehand, so blocks stay contiguous.
What is left of column k's own rounding error costs D[k], so the scales of int4 are chosen by that.
"""

import numpy as np

from onnxpass.tensors.quantizing import LARGEST_PAIR, Format, choose_scales
from onnxpass.tensors.tiles import Array

# Added to H's diagonal: this share of its mean, and of each entry this share times columns per row seen.
_DAMPING = 0.01
_SHRINKAGE = 0.1
# So many columns get the errors of all earlier ones in one product.
_BATCH = 64
# The shares of a block's peak that its scale is tried for, and how many weights are tried at a time.
_SHARES = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 1.04)
_SEARCH_CHUNK = 1 << 16


class Compensator:
    """Rounds the matrices that multiply one input.

    Args:
        moments: The sum of xᵀx over the input's rows, [K, K]. It must not be all zeros.
        rows: How many there were. With few, the correlations are trusted less.
    """

    def __init__(self, moments: Array, rows: int) -> None:
        diagonal = moments.diagonal() / moments.diagonal().mean()
        self._order = np.argsort(-diagonal, kind="stable")
        backwards = self._order[::-1]
        damped = moments[np.ix_(backwards, backwards)] / moments.diagonal().mean()
        damping = _DAMPING + _SHRINKAGE * len(diagonal) / rows * diagonal
        damped[np.diag_indices(len(damped))] += damping[backwards]
        factor = np.linalg.cholesky(damped)[::-1, ::-1]
        # Row k has the share of each earlier column's error that goes to column k.
        self._feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
        self._costs = np.square(factor.diagonal(), dtype=np.float32)[np.argsort(self._order)]

    def int4_scales(self, weights: Array, form: Format) -> Array:
        """Return the scales [N, blocks] on whose grid the costly columns of weights [N, K] lie best."""
        padding = -weights.shape[1] % form.block
        costs = np.pad(self._costs, (0, padding)).reshape(-1, form.block)
        step = max(1, _SEARCH_CHUNK // costs.size)
        chunks = (
            np.pad(weights[at : at + step], ((0, 0), (0, padding))) for at in range(0, len(weights), step)
        )
        return np.concatenate([_best_scales(rows.reshape(-1, *costs.shape), costs, form) for rows in chunks])

    def codes(self, weights: Array, scales: Array, form: Format, partners: Array | None = None) -> Array:
        """Return int8 codes for weights [N, K] with these scales [N, blocks].

        Args:
            partners: For each column, the one with whose code its own may add up to at most `LARGEST_PAIR`.
        """
        order = self._order
        errors = np.ascontiguousarray(weights.T[order], np.float32)  # A row holds weights until its turn.
        steps = np.ascontiguousarray(scales.T, np.float32)
        codes = np.zeros(errors.shape, np.int8)
        high = (1 << form.bits - 1) - 1
        low = -high - (form.bits == 4)
        for start in range(0, len(order), _BATCH):
            batch = slice(start, start + _BATCH)
            targets = errors[batch] + self._feedback[batch, :start] @ errors[:start]
            for at, target in enumerate(targets, start):
                column = order[at]
                step = steps[column // form.block]
                target += self._feedback[at, start:at] @ errors[start:at]
                code = np.minimum(np.maximum(np.rint(target / step), low), high)
                if partners is not None:
                    code = _within_pair(code, None if partners[column] == column else codes[partners[column]])
                codes[column] = code
                errors[at] -= code * step
        return codes.T


def _best_scales(blocks: Array, costs: Array, form: Format) -> Array:
    low, high = blocks.min(2), blocks.max(2)
    candidates = np.stack([choose_scales(low * share, high * share, form) for share in _SHARES])
    losses = []
    for scales in candidates[..., None]:
        errors = np.rint(blocks / scales).clip(-8, 7) * scales - blocks
        losses.append(np.einsum("nbk,bk->nb", errors * errors, costs))
    return np.take_along_axis(candidates, np.argmin(losses, 0)[None], 0).squeeze(0)


def _within_pair(code: Array, partner: Array | None) -> Array:
    """Limit the sum of the codes and their partners'. None stands for partners that may be the same."""
    if partner is None:
        return code.clip(-LARGEST_PAIR // 2, LARGEST_PAIR // 2)
    other = partner.astype(np.float32)
    return np.asarray(np.minimum(np.maximum(code, -LARGEST_PAIR - other), LARGEST_PAIR - other))
