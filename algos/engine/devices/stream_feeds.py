"""Streamed splits on their way to the device, and finding a run's place in one again."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import thread
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from trainalgo.data import DataError
from trainalgo.data.loaders.streams import StreamSplit, rows_in
from trainalgo.data.nesting import nested

from .. import hosts
from ..algorithm.interface import Algorithm
from ..errors import RunDirectoryError, require, warn
from ..step.trees import Batch
from ..tracing.digests import digest
from .feeds import (
    EvalFeed,
    Feed,
    FeedSettings,
    Prefetch,
    TrainFeed,
    Window,
    check_precision,
    checked,
    steps_in_window,
)

# A slow source fills a window only in part, so that signals are answered. No result depends on it.
WINDOW_SECONDS = 0.25
# A random filter varies a pass's length. Within this share, the next epoch makes up for it.
PASS_JITTER = 0.1


@functools.cache
def _let_workers_exit() -> None:
    """A loader's worker that was forked from a pool's thread would try to join that thread as it
    exits, and fail, which PyTorch reports as a crash. Later versions of Python do this themselves.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=getattr(thread, "_threads_queues", {}).clear)


class Place(NamedTuple):
    """Where a batch starts: the number of its pass, and of its first row in that."""

    index: int  # type: ignore[assignment]
    row: int


class Seen(NamedTuple):
    """The start of the first pass that was trained on, by which an endless stream is recognised.

    `runs` holds a batch size and a number of batches for each change of the size.
    """

    runs: tuple[tuple[int, int], ...] = ()
    digest: int = 0

    @property
    def rows(self) -> int:
        return sum(size * count for size, count in self.runs)

    def followed_by(self, size: int, hashes: Sequence[int]) -> "Seen":
        runs, count = self.runs, len(hashes)
        if runs and runs[-1][0] == size:
            runs, count = runs[:-1], runs[-1][1] + count
        return Seen((*runs, (size, count)), (self.digest + sum(hashes)) % 2**64)


def _hashes(batches: Iterable[Batch], row: int) -> Iterator[int]:
    """A hash of each of some batches that start at `row`, and of its place."""
    for batch in batches:
        hasher = xxhash.xxh3_64(seed=row)
        for key in sorted(batch):
            hasher.update(batch[key].tobytes())
        row += rows_in(batch)
        yield hasher.intdigest()


class Loaded(NamedTuple):
    """The steps from `first` to `end`, all of one pass. `rows` is `[window steps, batch, ...]`."""

    first: int
    end: int
    place: Place
    rows: Batch
    window: Window
    hashes: list[int]  # of each step's batch, in the first pass


class _StreamFeed(Feed):
    def __init__(self, algo: Algorithm, stream: StreamSplit, settings: FeedSettings) -> None:
        require(
            not hosts.several(),
            f"Split {stream.name!r} is streamed, and several hosts could not agree on its rows. "
            "Pass arrays, files, a Hugging Face Dataset or a Grain MapDataset without batch().",
        )
        _let_workers_exit()
        super().__init__(stream, settings)
        self.stream, self._algo = stream, algo
        self._open()

    def _open(self) -> None:
        """Sets `batch_size`, and checks the first rows before anything is compiled."""
        size = self.settings.batch_size
        self.batch_size = min(size, rows_in(self.stream.head(size)))
        self._accepted(self.stream.sample)

    def _accepted(self, rows: Batch) -> Batch:
        self._algo.check_streamed(self.stream.name, nested(rows))
        check_precision(rows, f" of split {self.stream.name!r}")
        return checked(rows)

    def _send(self, batch: Batch) -> Batch:
        return self.placement.rows(jax.device_put(batch))


class StreamTrainFeed(_StreamFeed, TrainFeed):
    """The source's rows in its own order. The last batch of a pass is filled up."""

    # The next step, its place and its batches. Only the feed's thread touches it.
    _reader: tuple[int, Place, Iterator[Batch]] | None
    _horizon = 0

    def __init__(
        self, algo: Algorithm, stream: StreamSplit, settings: FeedSettings, step: int
    ) -> None:
        super().__init__(algo, stream, settings)
        require(
            settings.length_buckets == 1,
            "length_buckets regroups the rows, and those of a streamed split come in their own "
            "order. Leave it at 1, or pass arrays.",
        )
        if self.batch_size == settings.batch_size and not self.shapes_vary:
            self.placement.check_batch(self.batch_size)
        self._seed, self._coming = settings.seed, Prefetch[Loaded](self._thread)
        batch_bytes = sum(array[:1].nbytes for array in stream.sample.values()) * self.batch_size
        stated = np.ceil((stream.source.stated_rows or np.inf) / self.batch_size)
        self._window_steps = (
            1 if self.shapes_vary else int(min(steps_in_window(batch_bytes), stated))
        )
        self._go_to(step, [0, 0, None], Seen())

    @property
    def steps_per_pass(self) -> int:
        return -(-self.stream.rows() // self.batch_size)

    def read_up_to(self, horizon: int) -> None:
        self._horizon = horizon

    def position(self, step: int) -> dict[str, Any]:
        mark, seen = self._mark(step), self._seen_before(step)
        return {
            "stream": mark,
            "stream_filled": self._filled,
            "stream_seen": [list(map(list, seen.runs)), f"{seen.digest:016x}"],
        }

    def seek(self, step: int, position: dict[str, Any]) -> None:
        if "stream" in position:
            filled = position.get("stream_filled", False)
            self._go_to(step, position["stream"], _saved_seen(position), filled)

    def take_over(self, old: "StreamTrainFeed", step: int) -> None:
        """Goes on where a feed of the same stream, with other settings, has come to."""
        self._go_to(step, [*old._mark(step)[:2], None], old._seen_before(step), old._filled)

    def _go_to(self, step: int, mark: list[Any], seen: Seen, filled: bool = True) -> None:
        """Makes `step` read the batch of `mark`, which is what `_mark` returned.

        `filled` is false for a run of release 0.1, which left out the remainder of each pass.
        """
        self._places, self._expected = {step: Place(*mark[:2])}, (step, mark[2])
        self._saved_mark, self._seen, self._filled = mark, seen, filled
        self._held: Loaded | None = None
        self._coming.forget()
        self._thread.submit(setattr, self, "_reader", None).result()

    def _mark(self, step: int) -> list[Any]:
        """The pass, first row and digest of the batch of `step`; no digest beyond the horizon."""
        with contextlib.suppress(Exception):  # a broken source must not cost the checkpoint
            if step < self._horizon:
                loaded = self._holding(step)
                return [*self._place_in(loaded, step), self._digest(loaded, step)]
        if self._expected[0] == step:  # nothing has been trained on since it was restored
            return self._saved_mark
        if self._held and self._held.first <= step <= self._held.end:
            return [*self._place_in(self._held, step), None]
        return [*self._nearest(step)[1], None]

    def _seen_before(self, step: int) -> Seen:
        """The record of the first pass's batches before `step`."""
        if held := self._held:
            known, odd = divmod(self._seen.rows - held.place.row, self.batch_size)
            new = held.hashes[known : max(step - held.first, 0)]
            if new and known >= 0 and not odd:
                self._seen = self._seen.followed_by(self.batch_size, new)
        return self._seen

    def _place_in(self, loaded: Loaded, step: int) -> Place:
        return Place(loaded.place.index, loaded.place.row + (step - loaded.first) * self.batch_size)

    def _digest(self, loaded: Loaded, step: int) -> str:
        return digest(
            loaded.rows[key][step - loaded.first].tobytes() for key in sorted(loaded.rows)
        )

    def _nearest(self, step: int) -> tuple[int, Place]:
        """The place of `step` if its pass is known, and the step at which it was noted."""
        places = dict(self._places)
        start = max((known for known in places if known <= step), default=min(places))
        index, row = places[start]
        return start, Place(index, max(row + (step - start) * self.batch_size, 0))

    def _full_batches(self, place: Place) -> Iterator[Batch]:
        return self.stream.full_batches(self.batch_size, place.index, self._seed, place.row)

    def _rest_of_pass(self, place: Place) -> Iterator[Batch]:
        """`_full_batches`, which must about fill an epoch if that is meant to be a pass."""
        batches, counted = self._full_batches(place), self.stream.counted_rows()
        sets_epochs = self.stream.name == "train" and self._algo.steps_per_epoch is None
        if not (sets_epochs and counted) or place.row % self.batch_size:
            yield from batches
            return
        done, expected = place.row // self.batch_size, self.steps_per_pass
        slack = math.ceil(PASS_JITTER * expected)
        for batch in batches:
            if (done := done + 1) > expected + slack:
                break
            yield batch
        if abs(done - expected) > slack:
            raise DataError(
                f"Pass {place.index} of split 'train' has {'more' if done > expected else 'fewer'} "
                f"than the {expected:,} batches that an epoch was planned to have. Give every pass "
                f"the same length, or pass steps_per_epoch={expected}, and each epoch will go on "
                "where the last one stopped."
            )

    def _fill(self, first: int) -> Loaded:
        # `_reader` stays unset while it is in use, so an exception makes the pass open again.
        reader, self._reader = self._reader, None
        if reader is None or reader[0] != first:
            place = self._nearest(first)[1]
            reader = (first, place, self._rest_of_pass(place))
        _, place, batches = reader
        while not (taken := list(itertools.islice(batches, 1))):
            place = self._places[first] = Place(place.index + 1, 0)
            batches = self._rest_of_pass(place)
        deadline = time.monotonic() + WINDOW_SECONDS
        allowed = self._horizon - first if first < self._horizon else self._window_steps
        for batch in itertools.islice(batches, min(allowed, self._window_steps) - 1):
            taken.append(batch)
            if time.monotonic() > deadline:
                break

        rows = {}
        for key, like in taken[0].items():
            rows[key] = np.zeros((self._window_steps, *like.shape), like.dtype)
            np.stack([batch[key] for batch in taken], out=rows[key][: len(taken)])
        start = self.placement.replicated(jax.device_put(np.int32(first)))
        hashes = [] if place.index else list(_hashes(taken, place.row))
        window = Window(self._put(taken, rows), None, start)
        loaded = Loaded(first, first + len(taken), place, rows, window, hashes)
        self._reader = (loaded.end, self._place_in(loaded, loaded.end), batches)
        return loaded

    def _put(self, taken: list[Batch], rows: Batch) -> Batch:
        """The window's data on the devices. `rows` holds the batches `taken`, stacked."""
        self._accepted({key: a[: len(taken)].reshape(-1, *a.shape[2:]) for key, a in rows.items()})
        if self.placement.mesh is None:
            return jax.device_put(rows)
        flat = {key: array.reshape(-1, *array.shape[2:]) for key, array in rows.items()}
        numbers = np.arange(rows_in(flat)).reshape(self._window_steps, -1)
        return self.placement.load(lambda own: {key: a[own] for key, a in flat.items()}, numbers)

    def _holding(self, step: int) -> Loaded:
        if not (self._held and self._held.first <= step < self._held.end):
            self._seen_before(step)  # notes the held window's hashes before it is dropped
            self._held = self._coming.take(step, self._fill)
        if self._expected[0] == step:
            self._check_resume(self._held, step)
            self._expected, self._filled = (-1, None), True
        return self._held

    def _check_resume(self, loaded: Loaded, step: int) -> None:
        if self._algo.checkpoints.on_change == "continue":
            return
        if not self._filled and (self.stream.counted_rows() or 0) % self.batch_size:
            cause = "The saved run left out the last rows of each pass, which are now trained on"
        elif self._expected[1] in (None, self._digest(loaded, step)):
            return
        elif self.stream.is_repeatable():
            cause = f"Split {self.stream.name!r} gives other rows than it gave the saved run"
        else:  # no two runs on such a source agree, so a fresh draw is as good as the lost one
            if self._place_in(loaded, step).row:
                warn(
                    f"Split {self.stream.name!r} is random, so from step {step:,} the rest of its "
                    "pass is drawn afresh. For an exact resume, pass a function that seeds it by "
                    "its `epoch`."
                )
            return
        raise RunDirectoryError(
            f"The run cannot resume at step {step:,}. {cause}. Nothing was lost: choose another "
            "logdir, or pass checkpoints=Checkpoints(on_change='continue') to go on regardless."
        )

    def prefetch(self, step: int) -> None:
        if step < self._horizon:
            self._coming.request(step, self._fill)

    def is_ready(self, step: int) -> bool:
        is_held = self._held and self._held.first <= step < self._held.end
        return bool(is_held) or self._coming.is_ready(step)

    def window(self, step: int) -> tuple[Window, int]:
        loaded = self._holding(step)
        return loaded.window, loaded.end

    def batch(self, step: int) -> Batch:
        loaded = self._holding(step)
        return self._send({key: rows[step - loaded.first] for key, rows in loaded.rows.items()})

    def one_pass(self, index: int) -> Iterator[Batch]:
        return (self._send(self._accepted(rows)) for rows in self._full_batches(Place(index, 0)))


class StreamEvalFeed(_StreamFeed, EvalFeed):
    def _load_each(self, whole: bool) -> Iterator[tuple[jax.Array, Batch]]:
        read = self.stream.every_row if whole else self.stream.batches  # the latter may be endless
        for number, batch in enumerate(read(self.batch_size)):
            first_row = jax.device_put(np.int32(number * self.batch_size))
            yield first_row, self._send(self._accepted(batch))


def _saved_seen(saved: dict[str, Any]) -> Seen:
    runs, digest = saved.get("stream_seen", [[], "0"])
    return Seen(tuple(map(tuple, runs)), int(digest, 16))


def gives_seen_rows(stream: StreamSplit, seed: int, saved: dict[str, Any]) -> bool | None:
    """Whether the training stream starts with the batches that the saved run trained on.

    They are all read again. None if there is no record of them, or the source is random.
    """
    seen, found = _saved_seen(saved), Seen()
    if not (seen.runs and stream.is_repeatable()):
        return None
    for size, count in seen.runs:
        batches = itertools.islice(stream.full_batches(size, 0, seed, found.rows), count)
        found = found.followed_by(size, list(_hashes(batches, found.rows)))
    return found == seen
