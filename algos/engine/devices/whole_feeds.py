"""Feeds for a loader's ready-made batches. Each is one row of its stream, and one window."""

from typing import Any

import jax

from trainalgo.data.loaders.whole import WholeBatches

from ..algorithm.interface import Algorithm
from ..errors import require
from ..step.spec import batches_per_step
from ..step.trees import Batch
from .feeds import check_precision, checked
from .stream_feeds import StreamEvalFeed, StreamTrainFeed, _StreamFeed


def check_undivided(algo: Algorithm, name: str) -> None:
    require(
        algo.optimization.microbatches == batches_per_step(algo.phases()) == 1,
        f"microbatches and Phase(repeats=) divide a batch by rows, and split {name!r} has "
        "batched='whole'. Leave them at 1, or pad all rows to one shape and leave that out.",
    )


def _spec(tree: Any, axis: int = 0) -> Any:
    """The shapes from `axis` on, and the types that JAX gives the leaves."""
    narrow = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[axis:], narrow(a.dtype)), tree)


class _WholeFeed(_StreamFeed):
    stream: WholeBatches
    shapes_vary = True

    def _open(self) -> None:
        self.batch_size = 1
        self._accepted(self.stream.first)

    def _accepted(self, rows: Any) -> Any:
        """The pytree of a `WholeBatch`."""
        self._algo.check_streamed(self.stream.name, rows.tree)
        check_precision(checked(rows.arrays), f" of split {self.stream.name!r}")
        return rows.tree

    def spec(self, rows: int | None = None) -> Batch:
        return _spec(self.stream.first.tree)


class WholeTrainFeed(_WholeFeed, StreamTrainFeed):
    def _put(self, taken: list[Batch], rows: Batch) -> Batch:
        window = jax.tree.map(lambda leaf: leaf[None], self._accepted(taken[0]))
        return self.placement.replicated(jax.device_put(window))

    def spec_at(self, step: int) -> Batch:
        return _spec(self._holding(step).window.data, 1)

    def batch(self, step: int) -> Batch:
        return self._send(jax.tree.map(lambda leaf: leaf[0], self._holding(step).window.data))


class WholeEvalFeed(_WholeFeed, StreamEvalFeed):
    def spec_like(self, batch: Batch) -> Batch:
        return _spec(batch)
