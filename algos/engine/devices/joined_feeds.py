"""Feeds for a step that draws from several splits at once, or from none."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..errors import require
from ..step.trees import Batch
from .feeds import EvalFeed, TrainFeed, Window

STEPS_WITHOUT_DATA = 100  # in an epoch, unless `steps_per_epoch` says otherwise


class JoinedFeed(TrainFeed):
    """The batches of `main`, each with one of every side feed under that split's name.

    Each feed goes through its own passes, and those of `main` make the epochs.
    """

    def __init__(self, main: TrainFeed, sides: dict[str, TrainFeed]) -> None:
        self.main, self.sides, self._all = main, sides, [main, *sides.values()]
        self.placement, self.batch_size, self.edges = main.placement, main.batch_size, main.edges
        self.resident = all(feed.resident for feed in self._all)
        self.shapes_vary = any(feed.shapes_vary for feed in self._all)
        require(
            isinstance(main.spec(), dict),
            "side_batches adds entries to each batch of 'train', so those must be dicts.",
        )
        self._ends: dict[TrainFeed, int] = {}  # of each feed's latest window

    @property
    def steps_per_pass(self) -> int:
        return self.main.steps_per_pass

    @property
    def shuffled_steps(self) -> int:
        return self.main.shuffled_steps

    def shift_passes(self, shift: int) -> None:
        self.main.shift_passes(shift)

    def read_up_to(self, horizon: int) -> None:
        for feed in self._all:
            feed.read_up_to(horizon)

    def refresh(self) -> None:
        for feed in self._all:
            feed.refresh()

    def spec(self, rows: int | None = None) -> Batch:
        return self.main.spec(rows) | {name: feed.spec() for name, feed in self.sides.items()}

    def spec_at(self, step: int) -> Batch:
        return self.main.spec_at(step) | {n: feed.spec_at(step) for n, feed in self.sides.items()}

    def window(self, step: int) -> tuple[Window, int]:
        windows = {}
        for feed in self._all:
            windows[feed], self._ends[feed] = feed.window(step)
        sides = {name: windows[feed] for name, feed in self.sides.items()}
        return windows[self.main]._replace(sides=sides), min(self._ends.values())

    def prefetch(self, step: int) -> None:
        for feed, end in self._ends.items():
            feed.prefetch(end)

    def is_ready(self, step: int) -> bool:
        return all(feed.is_ready(step) for feed in self._all)

    def batch(self, step: int) -> Batch:
        return self.main.batch(step) | {name: feed.batch(step) for name, feed in self.sides.items()}

    def one_pass(self, index: int) -> Iterator[Batch]:
        first = index * self.steps_per_pass
        for step, batch in enumerate(self.main.one_pass(index), first):
            yield batch | {name: feed.batch(step) for name, feed in self.sides.items()}

    def position(self, step: int) -> dict[str, Any]:
        sides = {name: feed.position(step) for name, feed in self.sides.items()}
        return self.main.position(step) | {"sides": sides}

    def seek(self, step: int, position: dict[str, Any]) -> None:
        self.main.seek(step, position)
        for name, feed in self.sides.items():
            feed.seek(step, position.get("sides", {}).get(name, {}))


class EmptyFeed(TrainFeed, EvalFeed):
    """For `dataset=None`: every batch is empty, and evaluation takes one."""

    batch_size, resident = 1, True

    @property
    def steps_per_pass(self) -> int:
        return STEPS_WITHOUT_DATA

    def window(self, step: int) -> tuple[Window, int]:
        return Window({}, None, self.placement.replicated(jax.device_put(np.int32(0)))), sys.maxsize

    def prefetch(self, step: int) -> None:
        """There is nothing to read."""

    def is_ready(self, step: int) -> bool:
        return True

    def batch(self, step: int) -> Batch:
        return {}

    def one_pass(self, index: int) -> Iterator[Batch]:
        return ({} for _ in range(self.steps_per_pass))

    def _load_each(self, whole: bool) -> Iterator[tuple[jax.Array, Batch]]:
        yield jax.device_put(np.int32(0)), {}
