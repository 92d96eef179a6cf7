"""Metrics over a whole split, summed on the device."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from trainalgo.data.lazy_rows import is_streamed

from .. import hosts
from ..devices.array_feeds import EvalFeed
from ..devices.placement import Placement, unplaced
from ..devices.stream_feeds import eval_feed
from ..errors import listed, require
from ..step.metrics import Layout, add_tallies, computed
from ..step.state import TrainState
from ..step.step import eval_step
from ..step.trees import Batch, row_count
from ..tracing.attribute_reads import Variant

if TYPE_CHECKING:
    from ..wiring import Engine

# The host waits for the device this often, so that an interrupt finds little work queued.
BATCHES_IN_FLIGHT = 16
# Of a train split on disk, metrics such as AUC see about this many rows, so memory stays flat.
MOST_COLLECTED_ROWS = 100_000


class EvalProgram:
    """Evaluation of batches of one size."""

    def __init__(
        self, variant: Variant, weights: TrainState, batch: Batch, placement: Placement
    ) -> None:
        self.variant = variant
        step = jax.jit(variant.watch(eval_step))
        traced = step.trace(*unplaced((variant.inputs(), weights)), batch, np.int32(0))
        tallies, self.collected = traced.out_info
        self.jaxpr = traced.jaxpr
        self.layout = Layout(tallies)

        def add(inputs: Any, weights: TrainState, batch: Batch, first_row: Any, totals: Any) -> Any:
            tallies, collected = step(inputs, weights, batch, first_row)
            return placement.whole((add_tallies(totals, tallies), collected))

        self.add = variant.jit(add)


def _sampled(collected: Any, first: int, rows: int, share: float) -> Any:
    """A `share` of a batch's rows, chosen by their numbers alone and without a period."""
    kept = np.arange(first, first + rows) * (np.sqrt(5) - 1) / 2 % 1 < share
    if any(array.shape[:1] != (rows,) for array in jax.tree.leaves(collected)):
        return collected
    return jax.tree.map(lambda array: np.asarray(array)[kept], collected)


class Evaluator:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._feeds: dict[str, EvalFeed] = {}

    def batch_size(self, split: str | None = None) -> int:
        algo = self._engine.algo
        size = algo.eval_batch_size
        return (size.get(split or "") if isinstance(size, Mapping) else size) or algo.batch_size

    def feed(self, split: str) -> EvalFeed:
        device_mb = self._engine.algo.execution.device_data_mb
        wanted = (
            self._engine.split(split),
            self.batch_size(split),
            device_mb,
            self._engine.placement,
        )
        if split not in self._feeds or not self._feeds[split].serves(*wanted):
            self._feeds[split] = eval_feed(self._engine, *wanted)
        return self._feeds[split]

    def program(self, batch: Batch) -> tuple[EvalProgram, dict[str, Any]]:
        """`batch` holds shapes and types."""
        store, placement = self._engine.store, self._engine.placement
        return self._engine.eval_compiler.get(
            (*batch.items(), placement),
            lambda variant: EvalProgram(variant, store.evaluated(), batch, placement),
        )

    def evaluate(self, split: str, poll: Callable[[], None]) -> dict[str, Any]:
        """`poll` is called between batches, and may raise to stop."""
        engine, feed = self._engine, self.feed(split)
        weights = engine.store.evaluated()
        programs: dict[int, tuple[EvalProgram, Any]] = {}
        totals, pieces = None, []
        on_disk = split == "train" and any(map(is_streamed, feed.split.values()))
        share = MOST_COLLECTED_ROWS / feed.rows if on_disk else 1.0
        for index, (first_row, batch) in enumerate(feed):
            if engine.algo.execution.debug:
                with jax.disable_jit():
                    tallies, collected = eval_step(engine.algo, weights, batch, first_row)
                layout = Layout(tallies)
                totals = add_tallies(layout.zeros if totals is None else totals, tallies)
            else:
                rows = row_count(batch)
                if rows not in programs:
                    programs[rows] = self.program(feed.spec(rows))
                program, inputs = programs[rows]
                layout = program.layout
                totals = feed.placement.whole(layout.zeros) if totals is None else totals
                totals, collected = program.add(inputs, weights, batch, first_row, totals)
            if share < 1:
                collected = _sampled(collected, index * feed.batch_size, row_count(batch), share)
            pieces.append(collected)
            if index % BATCHES_IN_FLIGHT == BATCHES_IN_FLIGHT - 1:
                totals.block_until_ready()
            if index % BATCHES_IN_FLIGHT == 0 or not hosts.several():  # agreeing makes hosts wait
                poll()

        metrics = layout.read(totals)
        for name, metric in pieces[0].items():
            columns = zip(*jax.device_get([piece[name].arrays for piece in pieces]), strict=True)
            found = computed(name, metric.compute(*map(np.concatenate, columns)))
            taken = sorted(found.keys() & metrics.keys())
            require(not taken, f"Two metrics are called {listed(taken)}. Rename one.")
            metrics |= found
        return metrics
