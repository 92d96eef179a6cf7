"""Runs training steps in chunks, with the host one chunk behind the device."""

import contextlib
import functools
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import hosts
from ..devices.array_feeds import TrainFeed, Window
from ..devices.step_programs import StepProgram
from ..devices.stream_feeds import train_feed
from ..diagnostics.non_finite import divergence_error, train_eagerly
from ..errors import warn
from ..reporting.timings import WAITING
from ..step.metrics import scalars
from ..step.trees import Tree, copy_tree, global_norm

if TYPE_CHECKING:
    from ...sweeps.vmapped import Seat
    from ..wiring import Engine

# A request to stop waits for at most two chunks. Their length never changes the result.
CHUNK_SECONDS = 0.25
# A slow step tends to have much scratch space, which a CPU maps anew for each dispatch.
SLOW_STEP_SECONDS, SLOW_CHUNK_FACTOR = 0.01, 4
POLL_SECONDS = 0.002


def next_multiple(step: int, every: int) -> int:
    return (step // every + 1) * every


@jax.jit
def _weight_norms(before: Tree, after: Tree) -> jax.Array:
    return jnp.stack([global_norm(after), global_norm(jax.tree.map(jnp.subtract, after, before))])


@dataclass
class Chunk:
    """Work that was dispatched, and whose results are still on the device."""

    end: int
    steps: int
    totals: jax.Array
    gauges: jax.Array
    logged: bool
    weight_norms: jax.Array | None

    def is_done(self) -> bool:
        return self.gauges.is_ready()  # type: ignore[attr-defined]


@dataclass
class Partial:
    """The sums of the epoch in progress, and what they were at the last logged step."""

    names: list[str]
    totals: Any
    logged: Any = None


class Trainer:
    """One algorithm's training steps.

    Attributes:
        pace: how many steps fit into a chunk.
        seat: set while its steps are taken together with those of other runs.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._feed: TrainFeed | None = None
        self.plan: str | None = None
        self.partial: Partial | None = None
        self.skipped = 0
        self._skipped_reported = 0
        self._gradient_seen = False
        self.pace = 1
        self.seat: Seat | None = None
        self._clock = 0.0
        self._unlogged = [0, 0.0]  # steps, and the seconds that they took

    def feed(self) -> TrainFeed:
        algo = self._engine.algo
        split, placement = self._engine.split("train"), self._engine.placement
        wanted = (split, algo.batch_size, algo.execution.device_data_mb, placement)
        feed = self._feed
        if not (feed and feed.serves(*wanted) and feed.length_buckets == algo.length_buckets):
            feed = self._feed = train_feed(self._engine, feed, *wanted)
        if stretch := self._engine.epochs.progress.stretch:
            feed.shift_passes(stretch.shift)
        return feed

    def program(self) -> tuple[StepProgram, dict[str, Any]]:
        """The step for the algorithm's attributes as they are now, and its inputs."""
        engine = self._engine
        feed, train = self.feed(), engine.store.complete()
        engine.recompiles.traced("the training step", feed.spec(), rows_vary=False)
        program, inputs = engine.step_compiler.get(
            (*feed.spec().items(), feed.edges, feed.placement),
            lambda variant: StepProgram(variant, train, feed),
        )
        loop = engine.algo.execution.loop
        self.plan = (self.plan or program.plan) if loop == "auto" else loop
        return program, inputs

    def train_until(self, end: int, pause: Callable[[], None]) -> dict[str, Any]:
        """Trains up to step `end` and returns the epoch's metrics.

        `pause` is called, with the device idle, whenever the session wants to save or stop.
        """
        engine = self._engine
        store, session, execution = engine.store, engine.session, engine.algo.execution
        if execution.debug:
            return train_eagerly(engine, self.feed(), end, pause)
        feed, (program, inputs) = self.feed(), self.program()
        is_left_alone = engine.epochs.looping and not engine.resumption.steerable
        feed.horizon = sys.maxsize if is_left_alone else end
        if self.plan == "python":
            inputs = jax.device_put(inputs)
        if self.partial is None or self.partial.names != program.layout.names:
            self.partial = Partial(program.layout.names, program.layout.zeros)

        self.partial.totals = feed.placement.whole(self.partial.totals)
        log_every = execution.log_every_steps or program.log_every_steps
        self._clock = time.perf_counter()
        running: deque[Chunk] = deque()
        try:
            while store.step < end:
                window, window_end = self._window(feed, running[-1] if running else None)
                (self.pace,) = hosts.greatest([self.pace])  # so that all end their chunks together
                log_step = min(end, next_multiple(store.step, log_every))
                stop = min(window_end, self._next_stop(log_step))
                with engine.profiler.marking(store.step), session.signals.shield():
                    chunk = self._dispatch(program, inputs, window, stop, logged=stop == log_step)
                running.append(chunk)
                feed.prefetch(window_end)
                if len(running) > 1:
                    self._collect(program, running.popleft())
                if store.step < end and session.wants_pause():
                    self._collect(program, running.popleft())
                    self._read_gauges(program, chunk)
                    pause()
                    self._clock = time.perf_counter()
        except Exception:
            with contextlib.suppress(Exception):  # these steps will be saved, so log them too
                while running:
                    self._collect(program, running.popleft())
            raise
        if running:
            self._collect(program, running.popleft())
        metrics, self.partial = program.layout.read(self.partial.totals), None
        return metrics

    def _next_stop(self, log_step: int) -> int:
        engine, pace = self._engine, (self.seat or self).pace
        step = engine.store.step
        near = log_step - step <= 1.5 * pace  # leave no short chunk over
        return min(
            log_step if near else step + pace,
            engine.session.next_save_step(),
            engine.profiler.next_stop(step),
        )

    def _window(self, feed: TrainFeed, running: Chunk | None) -> tuple[Window, int]:
        step = self._engine.store.step
        # Only once the device is idle is it waiting. Rows that come sooner must be queued at once.
        while running and not feed.is_ready(step) and not running.is_done():
            time.sleep(POLL_SECONDS)
        with self._engine.stopwatch.doing(WAITING):
            return feed.window(step)

    def _dispatch(
        self, program: StepProgram, inputs: Any, window: Window, stop: int, logged: bool
    ) -> Chunk:
        store, partial, plan = self._engine.store, self.partial, self.plan
        assert partial is not None and plan is not None
        steps = stop - store.step

        alone = functools.partial(program.advance, plan)
        take = functools.partial(self.seat.advance, program) if self.seat else alone

        def advance(count: int) -> jax.Array:
            train, partial.totals, gauges = take(
                inputs, store.take(), partial.totals, window, count
            )
            store.put(train, store.step + count)
            return gauges

        norms = None
        if logged and self._engine.reporter.enabled:
            # Measured around the last step, so that all the other steps need not pay for it.
            # Doing so inside the compiled loop saves a dispatch, but takes up to 5% more memory.
            if steps > 1:
                advance(steps - 1)
            before = copy_tree(store.peek("params"))
            gauges = advance(1)
            norms = _weight_norms(before, store.peek("params"))
        else:
            gauges = advance(steps)
        if plan not in program.plans_compiled:
            program.plans_compiled.add(plan)
            self._clock = time.perf_counter()  # compiling is no part of the throughput
        return Chunk(stop, steps, partial.totals, gauges, logged, norms)

    def _collect(self, program: StepProgram, chunk: Chunk) -> None:
        chunk.gauges.block_until_ready()
        now = time.perf_counter()
        seconds, self._clock = max(now - self._clock, 1e-9), now
        slow = seconds > SLOW_STEP_SECONDS * chunk.steps and self.plan == "compiled"
        fitting = int(CHUNK_SECONDS * (SLOW_CHUNK_FACTOR if slow else 1) * chunk.steps / seconds)
        self.pace = max(1, min(fitting, 8 * self.pace))
        self._unlogged = [self._unlogged[0] + chunk.steps, self._unlogged[1] + seconds]
        self._engine.reporter.bar.advance(chunk.end)
        if chunk.logged:
            self._log(program, chunk)

    def _log(self, program: StepProgram, chunk: Chunk) -> None:
        assert self.partial is not None and self._feed is not None
        values = self._read_gauges(program, chunk)
        totals = np.array(chunk.totals)
        recent = program.layout.read(totals, since=self.partial.logged)
        self.partial.logged = totals
        speed, self._unlogged = self._unlogged[0] / self._unlogged[1], [0, 0.0]
        reporter = self._engine.reporter
        reporter.bar.show({"loss": recent["loss"]})
        if chunk.weight_norms is not None:
            norms = np.asarray(chunk.weight_norms).tolist()
            values |= {"norms/parameters": norms[0], "norms/updates": norms[1]}
            values["speed/steps_per_second"] = speed
            values["speed/examples_per_second"] = speed * self._feed.batch_size
            reporter.scalars(chunk.end, values | scalars("recent", recent))

    def _read_gauges(self, program: StepProgram, chunk: Chunk) -> dict[str, float]:
        """Also the moment at which the host learns of skipped steps."""
        values = dict(zip(program.gauge_names, np.asarray(chunk.gauges).tolist(), strict=True))
        self.skipped = int(values["skipped_steps"])
        if values.pop("streak") >= self._engine.algo.optimization.max_skipped:
            raise divergence_error(self._engine, self.feed())
        if self.skipped > 2 * self._skipped_reported:  # ever more rarely, not to flood the log
            self.report_skipped()
        if not self._gradient_seen:
            self._gradient_seen = True
            if not any(v for tag, v in values.items() if tag.startswith("norms/gradients")):
                warn(
                    f"The gradient at step {chunk.end} is exactly zero. Does _loss use its "
                    "`params` argument, rather than self.params? algo.check() can tell more."
                )
        return values

    def report_skipped(self) -> None:
        if self.skipped > self._skipped_reported:
            self._skipped_reported = self.skipped
            warn(
                f"Skipped {self.skipped} of the first {self._engine.store.step} steps, whose loss "
                "or gradient was not finite. Execution(debug=True) finds the operation at fault."
            )
