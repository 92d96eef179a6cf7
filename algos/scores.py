"""Scores that need a whole split at once. NumPy, since they run after every epoch."""

from collections.abc import Callable

import numpy as np


def _counts(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """True and false positives at each distinct threshold, from none accepted to all."""
    order = np.argsort(-scores)
    last_of_tie = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    true = np.cumsum(positive[order])[last_of_tie]
    return np.append(0, true), np.append(0, last_of_tie + 1 - true)


def _over_classes(
    area: Callable[[np.ndarray, np.ndarray], float], scores: np.ndarray, labels: np.ndarray
) -> float:
    """Of class 1 if there are two; else the mean of one against the rest, over those present."""
    classes = [1] if scores.shape[1] == 2 else np.unique(labels)
    scorable = [c for c in classes if 0 < np.count_nonzero(labels == c) < len(labels)]
    if not scorable or np.isnan(scores).any():
        return float("nan")
    return float(np.mean([area(*_counts(scores[:, c], labels == c)) for c in scorable]))


def roc_auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """`scores`: `[rows, classes]`. `labels`: int `[rows]`."""
    return _over_classes(lambda t, f: np.trapezoid(t / t[-1], f / f[-1]), scores, labels)


def pr_auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """Average precision: the area under the steps of the precision-recall curve."""
    return _over_classes(
        lambda t, f: np.sum(np.diff(t) / t[-1] * t[1:] / (t + f)[1:]), scores, labels
    )


def r2(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Both `[rows, outputs]`. The mean over the outputs that vary."""
    targets = targets.astype(np.float64)
    error, variance = np.square(predictions - targets).mean(0), targets.var(0)
    varies = variance > 0
    return float(np.mean(1 - error[varies] / variance[varies])) if varies.any() else float("nan")
