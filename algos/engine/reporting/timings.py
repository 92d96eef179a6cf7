"""Where the time of one call of `run()` went."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

ACTIVITIES = ("compiling", "training", "waiting for data", "evaluating", "saving", "other")
COMPILING, TRAINING, WAITING, EVALUATING, SAVING, OTHER = ACTIVITIES


class Stopwatch:
    """Gives each moment on the calling thread to one activity, so the parts add up to the whole."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._activity: str | None = None
        self._since = 0.0
        self._compilations: list[tuple[float, float]] = []

    def _switch(self, activity: str | None) -> None:
        now = time.perf_counter()
        if self._activity is not None:
            self.seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.get_ident()

        def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
            counts = self._activity and threading.get_ident() == thread
            if counts and event.startswith("/jax/core/compile/"):
                self._compiled(start_time, end_time - start_time)

        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        jax.monitoring.register_event_time_span_listener(listen)
        self._switch(OTHER)
        try:
            yield
        finally:
            self._switch(None)
            self._compilations = []
            jax.monitoring.unregister_event_time_span_listener(listen)

    def _compiled(self, start: float, seconds: float) -> None:
        """Moves a compilation's time to `COMPILING`. Any nested in it were counted already."""
        uncounted = seconds
        while self._compilations and self._compilations[-1][0] >= start:
            uncounted -= self._compilations.pop()[1]
        self._compilations.append((start, seconds))
        self.seconds[COMPILING] += uncounted
        self._since += uncounted

    @contextmanager
    def doing(self, activity: str | None) -> Iterator[None]:
        """Counts the block's time for `activity`. None pauses the stopwatch."""
        before = self._activity
        self._switch(before and activity)  # outside `running`, nothing is counted
        try:
            yield
        finally:
            self._switch(before)

    def add(self, timings: Mapping[str, float]) -> None:
        for activity, seconds in timings.items():
            self.seconds[activity] += seconds

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.seconds.items())
        return f"Took {sum(self.seconds.values()):.1f} s: {parts}."
