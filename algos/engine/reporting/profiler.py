"""A JAX profiler trace of the steps in `Execution.profile_steps`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import jax

from ..errors import require, warn
from ..storage.run_directory import writing

if TYPE_CHECKING:
    from ..wiring import Engine


class Profiler:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._first: int | None = None  # of the trace that is open
        self._taken: range | None = None

    @property
    def steps(self) -> range:
        return range(*(self._engine.algo.execution.profile_steps or (0, 0)))

    def check(self) -> None:
        require(
            not self.steps or self._engine.session.logdir,
            "profile_steps writes its trace to the run directory, so it needs a logdir.",
        )

    def next_stop(self, step: int) -> int:
        """Profiled steps are dispatched one by one, so that each can have a marker."""
        steps = self.steps
        return max(steps.start, step + 1) if step < steps.stop else sys.maxsize

    @contextmanager
    def marking(self, step: int) -> Iterator[None]:
        """Wraps the dispatch that starts at `step`."""
        if step not in self.steps:
            yield
            return
        store = self._engine.store
        if self._first is None:
            jax.block_until_ready(store.peek("step"))
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Python's own calls would dwarf the step's
            logdir = str(self._engine.session.logdir)
            jax.profiler.start_trace(logdir, create_perfetto_trace=True, profiler_options=options)
            self._first, self._taken = step, self.steps
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
            jax.block_until_ready(store.peek("step"))
        if store.step not in self.steps:
            self.close()

    def close(self) -> None:
        engine, first, self._first = self._engine, self._first, None
        if first is not None and (logdir := engine.session.logdir):
            with writing(logdir):
                jax.profiler.stop_trace()
            folder = logdir / "plugins" / "profile"
            engine.reporter.bar.note(f"Profiled steps {first} to {engine.store.step}: {folder}")

    def warn_if_missed(self) -> None:
        if self.steps and self._taken != self.steps:
            warn(
                f"Nothing was profiled: this call took none of the steps from {self.steps.start} "
                f"to {self.steps.stop} on the engine. The run is at step {self._engine.store.step}."
            )
