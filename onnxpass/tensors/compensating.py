"""Rounding a matrix so that each weight's error is taken up by those that are not rounded yet (GPTQ).

A layer's inputs are correlated, so an error in one column of its weights can be cancelled in others. With H
the inputs' second moments, factored as (I + M) D (I + M)ᵀ where M is strictly upper triangular, column k is

    codes[k] = round((w[k] + Σ_{j<k} M[j, k] · (w[j] - rounded[j])) / scale)

The columns are taken by falling importance. The scales are fixed beforehand, so blocks stay contiguous.
"""

import numpy as np

from onnxpass.tensors.quantizing import LARGEST_PAIR, Format
from onnxpass.tensors.tiles import Array

# Added to H's diagonal: this share of its mean, and of each entry this share times columns per row seen.
_DAMPING = 0.01
_SHRINKAGE = 0.1
# So many columns get the errors of all earlier ones in one product.
_BATCH = 64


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


def _within_pair(code: Array, partner: Array | None) -> Array:
    """Limit the sum of the codes and their partners'. None stands for partners that may be the same."""
    if partner is None:
        return code.clip(-LARGEST_PAIR // 2, LARGEST_PAIR // 2)
    other = partner.astype(np.float32)
    return np.asarray(np.minimum(np.maximum(code, -LARGEST_PAIR - other), LARGEST_PAIR - other))
