"""A JAX profiler trace of the steps in `Execution.profile_steps`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax

from ..algorithm.interface import Algorithm
from ..devices.state_holder import StateHolder
from ..errors import require, warn, writing


class Profiler:
    def __init__(self, algo: Algorithm, train: StateHolder, note: Callable[[str], None]) -> None:
        self._algo, self._train, self._note = algo, train, note
        self._first: int | None = None  # the first step of the trace that is open
        self._taken: range | None = None  # the value of `steps` when a trace last began

    @property
    def steps(self) -> range:
        return range(*(self._algo.execution.profile_steps or (0, 0)))

    def check(self) -> None:
        require(
            not self.steps or self._algo.logdir,
            "profile_steps writes its trace to the run directory, so it needs a logdir.",
        )

    def next_stop(self, step: int) -> int:
        """Where the next dispatch must end. Profiled steps go one by one, each with its marker."""
        steps = self.steps
        return max(steps.start, step + 1) if step < steps.stop else sys.maxsize

    @contextmanager
    def marking(self, step: int) -> Iterator[None]:
        """Marks the dispatch that starts at `step` in the trace, which it opens and closes."""
        if step not in self.steps:
            yield
            return
        if self._first is None:
            jax.block_until_ready(self._train.peek("step"))
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Python's own calls would dwarf the step's
            logdir = os.fspath(self._algo.logdir or "")
            jax.profiler.start_trace(logdir, create_perfetto_trace=True, profiler_options=options)
            self._first, self._taken = step, self.steps
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
            jax.block_until_ready(self._train.peek("step"))
        if self._train.step not in self.steps:
            self.close()

    def close(self) -> None:
        first, self._first = self._first, None
        if first is not None and (logdir := self._algo.logdir):
            with writing(logdir):
                jax.profiler.stop_trace()
            folder = logdir / "plugins" / "profile"
            self._note(f"Profiled steps {first} to {self._train.step}: {folder}")

    def warn_if_missed(self) -> None:
        if self.steps and self._taken != self.steps:
            warn(
                f"Nothing was profiled: this call took none of the steps from {self.steps.start} "
                f"to {self.steps.stop} on the engine. The run is at step {self._train.step}."
            )
