"""Batches of sequences of like length, each cut to one of a few lengths to save work on padding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import require
from ..step.trees import Batch

CANDIDATES = 128


def _padded_shape(batch: Batch) -> tuple[int, ...]:
    """`[rows, time]`, or for pairs of documents `[rows, 2, time]`."""
    return batch["features"].shape[: batch["lengths"].ndim + 1]


class Buckets:
    """At most `count` lengths, the `edges`, that leave the least padding in a split."""

    def __init__(self, split: Batch, count: int) -> None:
        require(
            {"features", "lengths"} <= split.keys()
            and split["features"].ndim > split["lengths"].ndim,
            "length_buckets needs 'features' [rows, time, ...] and 'lengths' [rows] in the data. "
            "Add the lengths, or leave it at 1.",
        )
        longest = np.asarray(split["lengths"]).reshape(len(split["lengths"]), -1).max(1)
        longest = longest.clip(1, _padded_shape(split)[-1]).astype(int)
        self.edges = _least_padding(np.sort(longest), count)
        self._of_row = np.searchsorted(self.edges, longest)

    def group(self, order: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """The shuffled row numbers `[steps, batch]`, regrouped by bucket and shuffled by batch."""
        rows = order.ravel()
        grouped = rows[np.argsort(self._of_row[rows], kind="stable")].reshape(order.shape)
        return grouped[random.permutation(len(grouped))]


def _least_padding(lengths: np.ndarray, count: int) -> tuple[int, ...]:
    """Dynamic programming over quantiles of the ascending `lengths`."""
    options = np.unique(np.quantile(lengths, np.linspace(0, 1, CANDIDATES), method="higher"))
    covered = np.searchsorted(lengths, options, "right").tolist()
    # For each option: the steps computed for the rows that it covers, and the edges that do it.
    best = [(rows * edge, (edge,)) for rows, edge in zip(covered, options.tolist(), strict=True)]
    for _ in range(min(count, len(options)) - 1):
        best = [
            min(
                [own]
                + [
                    (steps + (covered[top] - rows) * own[1][-1], (*edges, own[1][-1]))
                    for rows, (steps, edges) in zip(covered[:top], best, strict=False)
                ]
            )
            for top, own in enumerate(best)
        ]
    return best[-1][1]


def cut_to_fit(function: Callable[[Batch], Any], batch: Batch, edges: tuple[int, ...]) -> Any:
    """`function` of the batch cut to the first edge that holds it, chosen on the device."""
    if not edges:
        return function(batch)
    shape = _padded_shape(batch)

    def at(length: int) -> Callable[[], Any]:
        cut = {
            name: jax.lax.slice_in_dim(array, 0, length, axis=len(shape) - 1)
            for name, array in batch.items()
            if hasattr(array, "shape") and array.shape[: len(shape)] == shape
        }
        return lambda: function(batch | cut)

    index = (batch["lengths"].max() > jnp.array(edges[:-1], jnp.int32)).sum()
    return jax.lax.switch(index, [at(length) for length in edges])
