"""Whether embeddings still tell rows apart. A collapsed model's loss looks steady and healthy."""

import functools
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

ROWS_MEASURED = 512
# A projection needs more spread, since losses compare projections by direction. Embeddings that
# share a large offset have little spread, and are still useful.
LEAST_SPREAD = {"embedding": 0.05, "projection": 0.15}
LEAST_RANK = 1.5
_thread_pools = functools.cache(ThreadpoolController)  # making one scans the loaded libraries


def one_blas_thread() -> Any:
    """A context. BLAS's own threads would go on spinning, and slow the steps that follow."""
    return _thread_pools().limit(limits=1, user_api="blas")


def spread(vectors: np.ndarray) -> float:
    """The RMS distance of the directions of `[rows, width]` from their mean, from 0 to 1."""
    vectors = vectors.astype(np.float64)
    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return float(np.sqrt(directions.var(0).sum()))


def effective_rank(vectors: np.ndarray) -> float:
    """The exponential of the entropy of the singular values of `[rows, width]`, centred.

    It is k for k equally strong directions, and 0 if all rows are the same.
    """
    if not np.isfinite(vectors).all():
        return float("nan")
    centred = vectors - vectors.mean(0, dtype=np.float64)
    with one_blas_thread():
        gram = centred.T @ centred if len(centred) > centred.shape[1] else centred @ centred.T
        values = np.sqrt(np.linalg.eigvalsh(gram).clip(0))
    values = values[values > 1e-6 * np.abs(vectors).max()]
    if not values.size:
        return 0.0
    shares = values / values.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def measure(features: np.ndarray, outputs: dict[str, np.ndarray]) -> dict[str, float]:
    """History columns for each of the `outputs`, `[rows, width]`, and the verdict on them all."""
    columns: dict[str, float] = {}
    flat, collapsed = features.reshape(len(features), -1), False
    for name, vectors in outputs.items():
        own_spread, rank = spread(vectors), effective_rank(vectors)
        columns |= {f"{name}/spread": own_spread, f"{name}/effective_rank": rank}
        if own_spread >= LEAST_SPREAD[name] and rank >= LEAST_RANK:
            continue
        # A low rank is no collapse if the output is one number, or if the data's rank is low too.
        could_be_higher = vectors.shape[1] > 1 and effective_rank(flat) >= 2 * LEAST_RANK
        collapsed |= could_be_higher or (not rank and bool(np.ptp(flat, axis=0).any()))
    return columns | {"embedding/collapsed": float(collapsed)}
