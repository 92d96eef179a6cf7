"""How well the labels of a row's nearest neighbours, by their embeddings, predict its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..tasks import scores
from ..tasks.folds import evenly
from .collapse import one_blas_thread

ROWS_SCORED, NEIGHBOURS, TEMPERATURE = 1024, 20, 0.07


def scored_rows(split: Mapping[str, Any], has_classes: bool) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of some rows that have one label each, and those labels."""
    if "target" not in split or split["target"].size != len(split["features"]):
        return np.arange(0), np.arange(0)
    rows = evenly(len(split["target"]), ROWS_SCORED)
    target = np.ravel(split["target"][rows])
    known = target == target  # false for NaN
    is_numbered = has_classes and target.dtype.kind == "f"
    return rows[known], target[known].astype(int) if is_numbered else target[known]


def score(embeddings: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """A history column, from `[rows, width]` and class numbers or values `[rows]`.

    Each row is left out in turn. Its nearest by cosine vote with the weight exp(cosine / 0.07).
    """
    centred = embeddings - embeddings.mean(0)  # or a shared offset would make all cosines 1
    directions = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    with one_blas_thread():
        cosines = directions @ directions.T
    np.fill_diagonal(cosines, -np.inf)
    count = min(NEIGHBOURS, len(target) - 1)
    nearest = np.argpartition(-cosines, count - 1, 1)[:, :count]
    weights = np.exp(np.take_along_axis(cosines, nearest, 1) / TEMPERATURE)
    votes = target[nearest]
    if target.dtype.kind == "f":
        guesses = (weights * votes).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
        return {"neighbours/r2": scores.SCORES["regression"]["r2"](guesses, target)}
    support = (weights[:, None] * (votes[:, None] == votes[..., None])).sum(2)
    chosen = votes[np.arange(len(votes)), support.argmax(1)]
    return {"neighbours/accuracy": float((chosen == target).mean())}
