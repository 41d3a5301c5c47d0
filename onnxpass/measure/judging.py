"""Judging one output over all samples: element by element or, for a lossy model, as a whole."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from onnxpass.measure.compare import (
    CHUNK,
    FILL_MAGNITUDE,
    Array,
    arrays_in,
    chunks,
    compare,
    is_float,
    is_text,
    severity,
)
from onnxpass.measure.report import OutputComparison
from onnxpass.measure.settings import Settings

# No score is this low, so an element below it is the fill of a mask, which a narrower type has to shrink.
_SURELY_FILL = -1e9


def is_logits(name: str, shape: Sequence[int], vocabularies: Collection[int | None]) -> bool:
    """Whether an output is named like logits, or has a column for each row of an embedding table."""
    return "logit" in name.lower() or (len(shape) > 1 and shape[-1] in vocabularies)


def judge(
    name: str,
    expected: Sequence[object],
    actual: Sequence[object],
    settings: Settings,
    *,
    rtol: float | None = None,
    is_logits: bool = False,
) -> OutputComparison:
    """Compare an output's results on all samples, and return the worst. The settings' `rtol` wins."""
    rtol = rtol if settings.rtol is None else settings.rtol
    comparisons = [
        compare(a, b, atol=settings.atol, rtol=rtol) for a, b in zip(expected, actual, strict=True)
    ]
    worst = max(comparisons, key=severity)
    output = OutputComparison(name=name, sample=comparisons.index(worst), **dataclasses.asdict(worst))
    if not settings.is_lossy or output.mismatch or any(map(is_text, arrays_in(expected[0]))):
        return output
    results = zip(expected, actual, strict=True)
    pairs = (pair for a, b in results for pair in zip(arrays_in(a), arrays_in(b), strict=False))
    return _judge_whole(output, pairs, settings, is_logits=is_logits)


def _judge_whole(
    output: OutputComparison, pairs: Iterable[tuple[Array, Array]], settings: Settings, *, is_logits: bool
) -> OutputComparison:
    """Add the measures of a lossy model to the comparison, and decide `close` by them."""
    errors, agreements, divergences = [], [], []
    for old, new in pairs:
        if is_logits and is_float(old) and old.size and old.shape[-1:] > (1,):  # A lone score has no softmax.
            error, agreement, divergence = _compare_logits(old, new)
            agreements.append(agreement)
            divergences.append(divergence)
        else:
            error = relative_error(old, new)
        errors.append(error)
    top1 = float(np.concatenate(agreements).mean()) if agreements else None
    kl = float(np.concatenate(divergences).mean()) if divergences else None
    error = max(errors, default=0.0)
    limits = ((error, settings.max_error), (kl or 0.0, settings.max_kl))
    close = not output.nan_mismatches and all(limit is None or found <= limit for found, limit in limits)
    return dataclasses.replace(
        output, close=close, atol=0.0, rtol=0.0, relative_error=error, top1_agreement=top1, kl_divergence=kl
    )


@np.errstate(all="ignore")
def relative_error(expected: Array, actual: Array) -> float:
    """Return the norm of the difference over that of `expected`. For integers, the share that differ."""
    if not is_float(expected):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    return _error_of_norms(map(_norms, chunks(expected), chunks(actual)))


@np.errstate(all="ignore")
def perplexity(results: Iterable[Array], texts: Iterable[tuple[Array, Array | None]]) -> float | None:
    """Return a causal model's perplexity, from its logits and each sample's tokens and mask.

    It is None unless there are logits for each token, and some token follows another.
    """
    total = 0.0
    count = 0
    for logits, (tokens, mask) in zip(results, texts, strict=True):
        if logits.shape[:-1] != tokens.shape:
            return None
        is_text = (
            np.ones(tokens.shape, bool)
            if mask is None or mask.ndim != 2
            else mask[:, -tokens.shape[1] :] != 0
        )
        for row, position in np.argwhere(
            is_text[:, :-1] & is_text[:, 1:] & (tokens[:, 1:] < logits.shape[-1])
        ):
            scores = logits[row, position].astype(np.float32)
            scores -= scores.max()
            total += float(np.log(np.exp(scores).sum()) - scores[tokens[row, position + 1]])
            count += 1
    return float(np.exp(total / count)) if count else None


def _compare_logits(expected: Array, actual: Array) -> tuple[float, Array, Array]:
    """Return the relative error, and for each row whether the best tokens agree and the KL divergence."""
    width = expected.shape[-1]
    olds, news = expected.reshape(-1, width), actual.reshape(-1, width)
    step = max(1, CHUNK // width)
    norms, agreements, divergences = [], [], []
    for start in range(0, len(olds), step):
        old, new = _centred(olds[start : start + step]), _centred(news[start : start + step])
        norms.append(_norms(old, new))
        agreements.append(old.argmax(-1) == new.argmax(-1))
        divergences.append(_kl_divergence(old, new))
    return _error_of_norms(norms), np.concatenate(agreements), np.concatenate(divergences)


@np.errstate(all="ignore")
def _norms(old: Array, new: Array) -> tuple[float, float]:
    """Return the norm of the difference and that of the reference, without the fills of masks."""
    is_fill = (old < _SURELY_FILL) & (new < -FILL_MAGNITUDE)
    counts = np.isfinite(old) & ~is_fill
    return float(np.linalg.norm((new - old)[counts])), float(np.linalg.norm(old[counts]))


def _error_of_norms(norms: Iterable[tuple[float, float]]) -> float:
    """Combine the `_norms` of all chunks into one relative error."""
    error, size = (math.hypot(*column) for column in zip((0.0, 0.0), *norms, strict=True))
    return error / max(size, 1e-30) if math.isfinite(error) else math.inf


@np.errstate(all="ignore")
def _centred(logits: Array) -> Array:
    """Subtract each row's mean. An offset changes no probability, and would make any error look small."""
    wide = logits.astype(np.float64)
    is_score = wide > -FILL_MAGNITUDE
    means = np.sum(wide, -1, where=is_score, keepdims=True) / np.maximum(is_score.sum(-1, keepdims=True), 1)
    return np.asarray(wide - means)


@np.errstate(all="ignore")
def _kl_divergence(expected: Array, actual: Array) -> Array:
    shifted = (logits - logits.max(-1, keepdims=True) for logits in (expected, actual))
    old, new = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)) for logits in shifted)
    return np.maximum(np.sum(np.exp(old) * (old - new), -1, where=np.exp(old) > 0), 0)  # type: ignore[no-any-return]
