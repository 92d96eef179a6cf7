"""The training step as programs that the device runs: one step, or a loop of many."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..step.metrics import Layout, add_tallies
from ..step.state import TrainState
from ..step.step import train_step
from ..tracing.attribute_reads import Variant
from ..tracing.jaxprs import choose_loop, count_flops
from .array_feeds import TrainFeed, Window, take_batch
from .length_buckets import cut_to_fit
from .placement import unplaced


class StepProgram:
    """The traced step, and the executable of each plan, compiled when it is first used."""

    def __init__(self, variant: Variant, train: TrainState, feed: TrainFeed) -> None:
        self.variant = variant
        step = jax.jit(variant.watch(train_step))
        traced = step.trace(*unplaced((variant.inputs(), train)), feed.spec())
        edges, placement = feed.edges, feed.placement
        report = traced.out_info[1]
        self.jaxpr = traced.jaxpr
        self.flops, self.plan = count_flops(self.jaxpr), choose_loop(self.jaxpr)
        # The tiniest steps come thousands to the second, and logging would be a real share of them.
        self.log_every_steps = 1000 if self.flops < 1e7 else 100
        self.layout = Layout(report.tallies)
        self.gauge_names = names = sorted(report.gauges)

        def single(inputs: Any, train: TrainState, totals: Any, window: Window) -> Any:
            def update(batch: Any) -> Any:
                new, report = step(inputs, train, batch)
                gauges = jnp.stack(
                    [jnp.asarray(report.gauges[name], jnp.float32) for name in names]
                )
                return placement.state(new), *placement.whole(
                    (add_tallies(totals, report.tallies), gauges)
                )

            return cut_to_fit(update, take_batch(window, train.step, placement), edges)

        def many(inputs: Any, train: TrainState, totals: Any, window: Window, count: Any) -> Any:
            start = (train, totals, jnp.zeros(len(names), jnp.float32))
            return jax.lax.fori_loop(
                0, count, lambda _, carry: single(inputs, carry[0], carry[1], window), start
            )

        self.many = many
        self._single = variant.jit(single, donated=1)
        self._many = variant.jit(many, donated=1)
        self.plans_compiled: set[str] = set()

    def shared_with(self, inputs: Any, train: TrainState, totals: Any, window: Window) -> Any:
        """Equal for the programs of a sweep whose loops, on such arguments, are the same."""
        loop: Any = self._many
        return loop.executable(inputs, train, totals, window, np.int32(0))[0]

    def advance(
        self, plan: str, inputs: Any, train: TrainState, totals: Any, window: Window, count: int
    ) -> tuple[TrainState, jax.Array, jax.Array]:
        if plan == "compiled":
            return self._many(inputs, train, totals, window, np.int32(count))
        for _ in range(count):
            train, totals, gauges = self._single(inputs, train, totals, window)
        return train, totals, gauges
