"""How well the labels of a row's nearest neighbours, by their embeddings, predict its own."""

import numpy as np

from ..tasks import scores

ROWS_SCORED, NEIGHBOURS, TEMPERATURE = 1024, 20, 0.07


def score(embeddings: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """A history column, from `[rows, width]` and class numbers or values `[rows]`.

    Each row is left out in turn. Its nearest by cosine vote with the weight exp(cosine / 0.07).
    """
    centred = embeddings - embeddings.mean(0)  # or a shared offset would make all cosines 1
    directions = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    cosines = np.einsum("id,jd->ij", directions, directions)  # no BLAS, whose threads would spin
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
