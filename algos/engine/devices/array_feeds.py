"""Feeds for splits of arrays: resident on the device if they fit, otherwise read in windows."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from trainalgo.data.lazy_rows import is_on_disk, lazily

from .. import hosts
from ..step.trees import Batch, row_count
from ..tracing.sharing import Pool
from ..tracing.snapshots import checksum, is_constant
from . import feeds
from .feeds import (
    EvalFeed,
    Feed,
    FeedSettings,
    Prefetch,
    TrainFeed,
    Window,
    check_precision,
    checked,
    same_arrays,
    steps_in_window,
)
from .length_buckets import Buckets

# On a CPU, a quick step can spend a fifth of its time waiting for scattered rows. A split beyond
# the caches is therefore gathered on the thread, if enough of its batches fit into a small window.
CACHED_BYTES, SMALL_WINDOW_BYTES = 4 << 20, 8 << 20
ALIGNMENT = 64


def to_device(batch: Batch) -> Batch:
    return jax.device_put(checked(batch))


def _byte_count(split: Batch) -> int:
    return sum(a.size * jax.dtypes.canonicalize_dtype(a.dtype).itemsize for a in split.values())


def _checksums(split: Batch) -> list[Any]:
    arrays = (array for array in split.values() if isinstance(array, np.ndarray))
    return [checksum(array) for array in arrays if not is_constant(array)]


def _permutation(random: np.random.RandomState, count: int) -> np.ndarray:
    """`random.permutation(count)` in half the memory."""
    rows = np.arange(count, dtype=np.int32)
    random.shuffle(rows)
    return rows


def _take(array: Any, which: slice | np.ndarray) -> np.ndarray:
    """`array[which]`. Gathered rows are aligned so that JAX on a CPU need not copy them again."""
    plain = isinstance(array, np.ndarray) and array.flags.c_contiguous  # or `take` copies it all
    if isinstance(which, slice) or not plain:
        return array[which]
    size = which.size * array[:1].nbytes
    space = np.empty(size + ALIGNMENT, np.uint8)
    rows = space[-space.ctypes.data % ALIGNMENT :][:size].view(array.dtype)
    rows = rows.reshape(*which.shape, *array.shape[1:])
    return array.take(which, 0, rows, mode="clip")  # the default mode goes through a buffer


class _ArrayFeed(Feed):
    _contents: list[Any] | None = None  # checksums of the arrays when their rows became resident

    def __init__(self, split: Batch, settings: FeedSettings) -> None:
        check_precision(split)
        super().__init__(split, settings)
        self.rows = row_count(split)
        self.batch_size = min(settings.batch_size, self.rows)
        # A CPU's memory is the host's, which a file was mapped to spare.
        spared = jax.default_backend() == "cpu" and any(map(is_on_disk, split.values()))
        self.resident = not spared and _byte_count(split) <= settings.device_mb * 2**20

    def _has_changed(self) -> bool:
        return self._contents is not None and self._contents != _checksums(self.split)

    def _read(self, which: Any) -> Batch:
        return checked({name: _take(lazily(array), which) for name, array in self.split.items()})

    def _rows(self, which: slice | np.ndarray) -> Batch:
        """These rows on the devices, sharded by row if the devices divide them."""
        if self.placement.mesh is None:
            return jax.device_put(self._read(which))
        rows = np.arange(*which.indices(self.rows)) if isinstance(which, slice) else which
        return self.placement.load(self._read, rows)


class ArrayTrainFeed(_ArrayFeed, TrainFeed):
    """Shuffled batches as a function of (seed, step).

    Each pass leaves out its remainder, different rows each time.
    """

    def __init__(self, split: Batch, settings: FeedSettings, pool: Pool) -> None:
        super().__init__(split, settings)
        if settings.batch_size <= self.rows:  # fewer rows make one batch, which is replicated
            self.placement.check_batch(settings.batch_size)
        # Any device may need any row, so resident rows would have to be replicated on every host.
        self.resident &= not hosts.several()
        self._seed, self._pool, self._shift = settings.seed, pool, 0
        count = settings.length_buckets
        self._buckets = Buckets(split, count) if count > 1 else None
        self.edges = self._buckets.edges if self._buckets else ()
        self._window_steps = self._size_windows()
        self._data: Batch | None = None
        self._shuffled: tuple[int, np.ndarray] | None = None  # with the number of its pass
        self._current: tuple[int, Window] | None = None  # with its first step
        self._coming = Prefetch[Window](self._thread)

    @property
    def steps_per_pass(self) -> int:
        return self.rows // self.batch_size

    shuffled_steps = steps_per_pass

    def _size_windows(self) -> int:
        """The steps of a window. It also gives up resident rows where those are slower."""
        size = _byte_count(self.split)
        batch_bytes = max(size // self.rows * self.batch_size, 1)
        one_cpu = jax.default_backend() == "cpu" and self.placement.mesh is None
        if not self.resident:
            most = steps_in_window(batch_bytes)
        elif (
            one_cpu
            and size > CACHED_BYTES
            and SMALL_WINDOW_BYTES // batch_bytes >= feeds.WINDOW_STEPS
        ):
            most, self.resident = SMALL_WINDOW_BYTES // batch_bytes, False
        else:
            return self.steps_per_pass
        # Equal windows, so that the last of a pass reads few rows in vain.
        return math.ceil(self.steps_per_pass / math.ceil(self.steps_per_pass / most))

    def shift_passes(self, shift: int) -> None:
        if shift != self._shift:
            self._shift, self._current = shift, None
            self._coming.forget()

    def refresh(self) -> None:
        if self.resident:
            self._coming.wait()
            if not self._has_changed():
                return
        self._data = self._current = None
        self._coming.forget()

    def _offset(self, step: int) -> int:
        return (step + self._shift) % self.steps_per_pass

    def _order(self, step: int) -> np.ndarray:
        """Row numbers `[steps_per_pass, batch]` of the pass that `step` lies in."""
        index, shuffled = max(step + self._shift, 0) // self.steps_per_pass, self._shuffled
        if shuffled is None or shuffled[0] != index:
            # RandomState, because NumPy promises never to change its stream.
            random = np.random.RandomState([self._seed, index])
            rows = _permutation(random, self.rows)[: self.steps_per_pass * self.batch_size]
            order = rows.reshape(-1, self.batch_size)
            order = self._buckets.group(order, random) if self._buckets else order
            shuffled = self._shuffled = (index, order)
        return shuffled[1]

    def batch(self, step: int) -> Batch:
        return self._rows(self._order(step)[self._offset(step)])

    def one_pass(self, index: int) -> Iterator[Batch]:
        return map(self._rows, self._order(index * self.steps_per_pass - self._shift))

    def _resident_rows(self) -> Batch:
        """All rows, replicated. Runs that share their compilation share this copy too."""
        split, key, data = self._pool.get("rows", ({}, None, None))
        self._contents = _checksums(self.split)
        if key != (self.placement, self._contents) or not same_arrays(split, self.split):
            data = self.placement.replicated(jax.device_put(self._read(slice(None))))
            self._pool["rows"] = (self.split, (self.placement, self._contents), data)
        return data

    def _load(self, first: int) -> Window:
        order = self._order(first)
        if self.resident:
            data = self._data = self._data or self._resident_rows()
            return Window(
                data, *self.placement.replicated(jax.device_put((order, np.int32(first))))
            )
        # A pass's last window wraps around, so that all windows have one shape.
        steps = self._offset(first) + np.arange(self._window_steps)
        data = self._rows(order[steps % self.steps_per_pass])
        put = jax.device_put if self.placement.mesh is None else self.placement.replicated
        return Window(data, None, put(np.array(first, np.int32)))

    def _span(self, step: int) -> tuple[int, int]:
        offset = self._offset(step)
        first = step - offset % self._window_steps
        return first, min(first + self._window_steps, step - offset + self.steps_per_pass)

    def is_ready(self, step: int) -> bool:
        first, _ = self._span(step)
        return bool(self._current and self._current[0] == first) or self._coming.is_ready(first)

    def window(self, step: int) -> tuple[Window, int]:
        first, end = self._span(step)
        if self._current is None or self._current[0] != first:
            self._current = (first, self._coming.take(first, self._load))
        return self._current[1], end

    def prefetch(self, step: int) -> None:
        self._coming.request(self._span(step)[0], self._load)


class ArrayEvalFeed(_ArrayFeed, EvalFeed):
    _batches: list[tuple[jax.Array, Batch]] | None = None

    def refresh(self) -> None:
        if self._has_changed():
            self._batches = None

    def _load_each(self, whole: bool) -> Iterator[tuple[jax.Array, Batch]]:
        for start in range(0, self.rows, self.batch_size):
            yield jax.device_put(np.int32(start)), self._rows(slice(start, start + self.batch_size))

    def batches(self, most: int | None = None) -> Iterator[tuple[jax.Array, Batch]]:
        if not self.resident:
            return super().batches(most)
        if self._batches is None:
            self._contents = _checksums(self.split)
            self._batches = list(self._load_each(whole=True))
        return iter(self._batches[:most])
