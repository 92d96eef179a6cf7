"""Metrics over a whole split, summed on the device."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from trainalgo.data.split import Split

from .. import hosts
from ..algorithm.interface import Algorithm
from ..algorithm.step_spec import eval_step_of
from ..devices.feeds import EvalFeed, shapes_key
from ..devices.step_programs import SHAPES_EXPECTED, EvalProgram, Inputs, Programs
from ..errors import listed, require
from ..run_state import RunState
from ..step.metrics import Collected, MetricLayout, add_tallies, computed
from ..step.trees import named_leaves, row_count

# The host waits for the device this often, so that an interrupt finds little work queued.
BATCHES_IN_FLIGHT = 16
# Of a train split on disk, metrics such as AUC see about this many rows, so memory stays flat.
MOST_COLLECTED_ROWS = 100_000


def _sampled(
    collected: dict[str, Collected], first: int, rows: int, share: float
) -> dict[str, Collected]:
    """A `share` of a batch's rows, chosen by their numbers alone and without a period."""
    kept = np.arange(first, first + rows) * (np.sqrt(5) - 1) / 2 % 1 < share
    if any(array.shape[:1] != (rows,) for array in jax.tree.leaves(collected)):
        return collected
    return jax.tree.map(lambda array: np.asarray(array)[kept], collected)


class Evaluator:
    def __init__(self, algo: Algorithm, run: RunState, programs: Programs) -> None:
        self._algo, self._run, self._programs = algo, run, programs

    def program(self, split: str, rows: int | None = None) -> tuple[EvalProgram, Inputs]:
        """For batches of `rows`. Default: the split's batch size."""
        feed = self._run.feeds.evaluated(split)
        return self._programs.evaluate(feed.spec(rows), self._run.weights(), feed.placement)

    def evaluate(
        self, split: str, feed: EvalFeed, most: int | None, poll: Callable[[], None]
    ) -> dict[str, Any]:
        """Over at `most` so many batches. `poll` is called between them, and may raise to stop."""
        weights = self._run.weights()
        programs: dict[Hashable, tuple[EvalProgram, Inputs]] = {}
        totals, pieces = None, []
        on_disk = split == "train" and Split.of(feed.split).on_disk
        share = MOST_COLLECTED_ROWS / row_count(feed.split) if on_disk else 1.0
        for index, (first_row, batch) in enumerate(feed.batches(most)):
            if self._algo.execution.debug:
                with jax.disable_jit():
                    tallies, collected = eval_step_of(self._algo, weights, batch, first_row)
                layout = MetricLayout(tallies)
                totals = add_tallies(layout.zeros if totals is None else totals, tallies)
            else:
                key = shapes_key(batch) if feed.shapes_vary else row_count(batch)
                if key not in programs:
                    spec = feed.spec_like(batch)
                    if feed.shapes_vary:
                        note = self._programs.recompiles.traced
                        note("evaluation", named_leaves(spec), False, free=SHAPES_EXPECTED)
                    programs[key] = self._programs.evaluate(spec, weights, feed.placement)
                program, inputs = programs[key]
                layout = program.layout
                totals = feed.placement.replicated(layout.zeros) if totals is None else totals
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
            arrays = jax.device_get([piece[name].arrays for piece in pieces])
            columns = list(zip(*arrays, strict=True))
            require(
                all(len({np.shape(part)[1:] for part in column}) == 1 for column in columns),
                f"The arrays that {name!r} collects differ between batches beyond their first "
                "axis. Flatten them, along with their mask.",
            )
            found = computed(name, metric.compute(*map(np.concatenate, columns)))
            taken = sorted(found.keys() & metrics.keys())
            require(not taken, f"Two metrics are called {listed(taken)}. Rename one.")
            metrics |= found
        return metrics
