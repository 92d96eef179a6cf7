"""Scores that need a whole split at once. NumPy, since they run after every epoch."""

from collections.abc import Callable

import numpy as np


def _counts(
    scores: np.ndarray, positive: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """True and false positives at each distinct threshold, from none accepted to all."""
    order = np.argsort(-scores)
    last_of_tie = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    if weights is None:
        true, called = np.cumsum(positive[order])[last_of_tie], last_of_tie + 1
    else:
        sums = (np.cumsum(w[order], dtype=float) for w in (weights * positive, weights))
        true, called = (total[last_of_tie] for total in sums)
    return np.append(0, true), np.append(0, called - true)


def _over_classes(
    area: Callable[[np.ndarray, np.ndarray], float],
    scores: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None,
) -> float:
    """Of class 1 if there are two; else the mean of one against the rest, over those present."""
    if weights is not None:
        scores, labels, weights = (array[weights > 0] for array in (scores, labels, weights))
    classes = [1] if scores.shape[1] == 2 else np.unique(labels)
    scorable = [c for c in classes if 0 < np.count_nonzero(labels == c) < len(labels)]
    if not scorable or np.isnan(scores).any():
        return float("nan")
    return float(np.mean([area(*_counts(scores[:, c], labels == c, weights)) for c in scorable]))


def roc_auc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
    """`scores`: `[rows, classes]`. `labels`: int `[rows]`. `weights`: `[rows]`."""
    return _over_classes(lambda t, f: np.trapezoid(t / t[-1], f / f[-1]), scores, labels, weights)


def pr_auc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Average precision: the area under the steps of the precision-recall curve."""
    return _over_classes(
        lambda t, f: np.sum(np.diff(t) / t[-1] * t[1:] / (t + f)[1:]), scores, labels, weights
    )


def r2(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Both `[rows, outputs]`. `weights`: `[rows]`. The mean over the outputs that vary."""
    if weights is not None and not weights.any():
        return float("nan")
    targets = targets.astype(np.float64)
    error = np.average(np.square(predictions - targets), 0, weights)
    variance = np.average(np.square(targets - np.average(targets, 0, weights)), 0, weights)
    varies = variance > 0
    return float(np.mean(1 - error[varies] / variance[varies])) if varies.any() else float("nan")
