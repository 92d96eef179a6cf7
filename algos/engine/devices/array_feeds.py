"""Rows on their way to the device: resident if they fit, otherwise prefetched in windows."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from trainalgo.data.lazy_rows import is_streamed, lazily
from trainalgo.data.narrowing import check_narrowing

from .. import hosts
from ..errors import require
from ..step.trees import Batch, row_count
from ..tracing.snapshots import checksum, is_constant
from .length_buckets import Buckets
from .placement import Placement
from .state_holder import PREFETCH_THREAD

WINDOW_BYTES = 32 << 20
WINDOW_STEPS = 128
# On a CPU, a quick step can spend a fifth of its time waiting for scattered rows. A split beyond
# the caches is therefore gathered on the thread, if enough of its batches fit into a small window.
CACHED_BYTES, SMALL_WINDOW_BYTES = 4 << 20, 8 << 20
ALIGNMENT = 64


class Window(NamedTuple):
    """The rows of some consecutive steps: step `first + i` reads `data[order[i]]`.

    Without an `order` it reads `data[i]`, whose rows already lie on the devices that need them.
    """

    data: Batch
    order: jax.Array | None
    first: jax.Array


def take_batch(window: Window, step: jax.Array, placement: Placement) -> Batch:
    def current(array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, step - window.first, keepdims=False)

    if window.order is None:
        return placement.rows(jax.tree.map(current, window.data))
    rows = placement.rows(current(window.order))
    return placement.rows(
        {
            name: array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for name, array in window.data.items()
        }
    )


def to_device(batch: Batch) -> Batch:
    return jax.device_put(checked(batch))


def checked(batch: Batch) -> Batch:
    """As NumPy arrays, none of whose integers are too large for JAX."""
    for name, array in batch.items():
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and narrow != array.dtype:
            limits = np.iinfo(narrow)
            require(
                limits.min <= array.min() and array.max() <= limits.max,
                f"{name!r} holds integers beyond {narrow}, which JAX would wrap around. "
                "Subtract an offset first, such as the earliest time, or number the distinct "
                "values from 0.",
            )
    return {name: np.asarray(array) for name, array in batch.items()}


def _byte_count(split: Batch) -> int:
    return sum(a.size * jax.dtypes.canonicalize_dtype(a.dtype).itemsize for a in split.values())


def _same_arrays(a: Batch, b: Batch) -> bool:
    return a.keys() == b.keys() and all(a[name] is b[name] for name in a)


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


class Feed:
    """Batches of one split. `serves` tells when a change of data or settings outdates it."""

    _contents: list[Any] | None = None  # of the arrays when their rows became resident

    def __init__(
        self, split: Batch, batch_size: int, device_mb: float, placement: Placement
    ) -> None:
        if jax.dtypes.canonicalize_dtype(np.float64) == np.float32:
            check_narrowing(split)
        self.split, self._settings = dict(split), (batch_size, device_mb, placement)
        self.placement = placement
        self.rows = row_count(split)
        self.batch_size = min(batch_size, self.rows)
        # A CPU's memory is the host's, which a file was mapped to spare.
        spared = jax.default_backend() == "cpu" and any(map(is_streamed, split.values()))
        self.resident = not spared and _byte_count(split) <= device_mb * 2**20
        self._pool = ThreadPoolExecutor(1, thread_name_prefix=PREFETCH_THREAD)

    def serves(self, split: Batch, batch_size: int, device_mb: float, placement: Placement) -> bool:
        return (
            _same_arrays(split, self.split) and (batch_size, device_mb, placement) == self._settings
        )

    def refresh(self) -> None:
        """Forgets the rows that it holds, if the arrays may have been changed in place."""

    def _has_changed(self) -> bool:
        return self._contents is not None and self._contents != _checksums(self.split)

    def spec(self, rows: int | None = None) -> Batch:
        """Shapes and types of a batch, for tracing."""
        return {
            name: jax.ShapeDtypeStruct(
                (rows or self.batch_size, *array.shape[1:]),
                jax.dtypes.canonicalize_dtype(array.dtype),
            )
            for name, array in self.split.items()
        }

    def _read(self, which: Any) -> Batch:
        return checked({name: _take(lazily(array), which) for name, array in self.split.items()})

    def _rows(self, which: slice | np.ndarray) -> Batch:
        """On the devices, divided by rows if they can be."""
        if self.placement.mesh is None:
            return jax.device_put(self._read(which))
        rows = np.arange(*which.indices(self.rows)) if isinstance(which, slice) else which
        return self.placement.load(self._read, rows)


class TrainFeed(Feed):
    """Shuffled batches as a function of (seed, step).

    Each pass leaves out its remainder, different rows each time, so every batch is full.
    """

    _shift = 0
    horizon = 0
    """The step before which the user's code may next change the source."""

    def __init__(
        self,
        split: Batch,
        batch_size: int,
        device_mb: float,
        placement: Placement,
        seed: int,
        length_buckets: int = 1,
        pool: dict[Any, Any] | None = None,
    ) -> None:
        super().__init__(split, batch_size, device_mb, placement)
        if batch_size <= self.rows:  # fewer rows make one batch, which each device takes whole
            placement.check_batch(batch_size)
        # Any device may need any row, so the rows would have to be whole on every host.
        self.resident &= not hosts.several()
        self._seed, self.length_buckets = seed, length_buckets
        self._buckets = Buckets(split, length_buckets) if length_buckets > 1 else None
        self.edges = self._buckets.edges if self._buckets else ()
        self.steps_per_pass = self.rows // self.batch_size
        self._window_steps = self._size_windows()
        self._data: Batch | None = None
        self._shared = {} if pool is None else pool
        self._shuffled: tuple[int, np.ndarray] | None = None
        self._current: tuple[int, Window] | None = None  # each with its first step
        self._coming: tuple[int, Future[Window]] | None = None

    def _size_windows(self) -> int:
        """The steps of a window. It also gives up resident rows where those are slower."""
        size = _byte_count(self.split)
        batch_bytes = max(size // self.rows * self.batch_size, 1)
        one_cpu = jax.default_backend() == "cpu" and self.placement.mesh is None
        if not self.resident:
            most = min(max(WINDOW_BYTES // batch_bytes, 1), WINDOW_STEPS)
        elif one_cpu and size > CACHED_BYTES and SMALL_WINDOW_BYTES // batch_bytes >= WINDOW_STEPS:
            most, self.resident = SMALL_WINDOW_BYTES // batch_bytes, False
        else:
            return self.steps_per_pass
        # Equal windows, so that the last of a pass reads few rows in vain.
        return math.ceil(self.steps_per_pass / math.ceil(self.steps_per_pass / most))

    def shift_passes(self, shift: int) -> None:
        """Has a pass begin at each step that, with `shift` added, is a multiple of its length."""
        if shift != self._shift:
            self._shift, self._current, self._coming = shift, None, None

    def refresh(self) -> None:
        if self.resident:
            if self._coming:
                self._coming[1].result()
            if not self._has_changed():
                return
        self._data = self._current = self._coming = None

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
        """Runs that share their compilation share this copy too."""
        split, key, data = self._shared.get("rows", ({}, None, None))
        self._contents = _checksums(self.split)
        if key != (self.placement, self._contents) or not _same_arrays(split, self.split):
            data = self.placement.whole(jax.device_put(self._read(slice(None))))
            self._shared["rows"] = (self.split, (self.placement, self._contents), data)
        return data

    def _load(self, first: int) -> Window:
        order = self._order(first)
        if self.resident:
            data = self._data = self._data or self._resident_rows()
            return Window(data, *self.placement.whole(jax.device_put((order, np.int32(first)))))
        # A pass's last window wraps around, so that all windows have one shape.
        steps = self._offset(first) + np.arange(self._window_steps)
        data = self._rows(order[steps % self.steps_per_pass])
        put = jax.device_put if self.placement.mesh is None else self.placement.whole
        return Window(data, None, put(np.array(first, np.int32)))

    def _span(self, step: int) -> tuple[int, int]:
        offset = self._offset(step)
        first = step - offset % self._window_steps
        return first, min(first + self._window_steps, step - offset + self.steps_per_pass)

    def is_ready(self, step: int) -> bool:
        """Whether `window` would return at once."""
        first, _ = self._span(step)
        if self._current and self._current[0] == first:
            return True
        return self._coming is not None and self._coming[0] == first and self._coming[1].done()

    def window(self, step: int) -> tuple[Window, int]:
        """The window that holds `step`, and the first step beyond it."""
        first, end = self._span(step)
        if self._current is None or self._current[0] != first:
            self.prefetch(step)
            assert self._coming is not None
            (_, loading), self._coming = self._coming, None
            self._current = (first, loading.result())
        return self._current[1], end

    def prefetch(self, step: int) -> None:
        """Call it once the device is busy: shuffling holds the GIL, and would delay a dispatch."""
        first, _ = self._span(step)
        if self._coming is None or self._coming[0] != first:
            self._coming = (first, self._pool.submit(self._load, first))


class EvalFeed(Feed):
    """Every row once, in order; the last batch may be short."""

    _batches: list[tuple[jax.Array, Batch]] | None = None

    def refresh(self) -> None:
        if self._has_changed():
            self._batches = None

    def _load(self, start: int) -> tuple[jax.Array, Batch]:
        return jax.device_put(np.int32(start)), self._rows(slice(start, start + self.batch_size))

    def __iter__(self) -> Iterator[tuple[jax.Array, Batch]]:
        """Pairs of the first row's number and the batch."""
        starts = range(0, self.rows, self.batch_size)
        if self.resident:
            if self._batches is None:
                self._contents = _checksums(self.split)
                self._batches = [self._load(start) for start in starts]
            yield from self._batches
            return
        coming = self._pool.submit(self._load, 0)
        for start in starts[1:]:
            ready, coming = coming, self._pool.submit(self._load, start)
            yield ready.result()
        yield coming.result()
