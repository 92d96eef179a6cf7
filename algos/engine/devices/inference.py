"""Applying a model to any number of rows, a batch at a time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from trainalgo.data.lazy_rows import LazyRows, lazily
from trainalgo.data.narrowing import check_narrowing

from ..errors import require
from ..step.state import TrainState, make_context
from ..step.trees import to_host
from .array_feeds import to_device


def infer_batch(algo: Any, weights: TrainState, method: str, *inputs: Any, **named: Any) -> Any:
    ctx = make_context(weights, False, 0)
    return algo.apply(weights.params, weights.state, ctx, *inputs, method=method, **named)[0]


def in_batches(
    function: Callable[..., Any], inputs: tuple[Any, ...], batch_size: int, **named: Any
) -> Any:
    """`function` over arrays `[rows, ...]`; each of its outputs is joined into a NumPy array."""
    given = map(lazily, (*inputs, *named.values()))
    arrays = [a if isinstance(a, LazyRows) else np.asarray(a) for a in given]
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    require(
        len(lengths) == 1 and 0 not in lengths,
        f"Inputs must be arrays with the same, non-zero number of rows; their shapes are "
        f"{[array.shape for array in arrays]}.",
    )
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float32:
        names = [*(f"input {index}" for index in range(len(inputs))), *named]
        check_narrowing(dict(zip(names, arrays, strict=True)))
    pieces = []
    for start in range(0, lengths.pop(), batch_size):
        batch = [to_device({"input": a[start : start + batch_size]})["input"] for a in arrays]
        by_name = dict(zip(named, batch[len(inputs) :], strict=True))
        pieces.append(jax.tree.map(to_host, function(*batch[: len(inputs)], **by_name)))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
