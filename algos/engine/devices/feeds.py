"""What the loop asks of a split: batches on the devices, read ahead on a thread."""

import abc
import itertools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from trainalgo.data.narrowing import check_narrowing

from ..errors import ConfigError, require
from ..step.trees import Batch, detached, row_count
from .placement import Placement
from .state_holder import PREFETCH_THREAD

T = TypeVar("T")
WINDOW_BYTES, WINDOW_STEPS = 32 << 20, 128


class Window(NamedTuple):
    """The rows of some consecutive steps: step `first + i` reads `data[order[i]]`.

    Without an `order` it reads `data[i]`, whose rows already lie on the devices that need them.
    `sides` holds a window for each further split that a step draws from.
    """

    data: Batch
    order: jax.Array | None
    first: jax.Array
    sides: "dict[str, Window] | None" = None


def take_batch(window: Window, step: jax.Array, placement: Placement) -> Batch:
    sides = {name: take_batch(side, step, placement) for name, side in (window.sides or {}).items()}
    own = _own_rows(window, step, placement)
    return own | sides if sides else own


def _own_rows(window: Window, step: jax.Array, placement: Placement) -> Batch:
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


def steps_in_window(batch_bytes: int) -> int:
    return min(max(WINDOW_BYTES // batch_bytes, 1), WINDOW_STEPS)


def checked(batch: Batch) -> Batch:
    """`batch` as NumPy arrays. Raises for integers that are too large for JAX."""
    for name, array in batch.items():
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and narrow != array.dtype and array.size:
            limits = np.iinfo(narrow)
            require(
                limits.min <= array.min() and array.max() <= limits.max,
                f"{name!r} holds integers beyond {narrow}, which JAX would wrap around. "
                "Subtract an offset first, such as the earliest time, or number the distinct "
                "values from 0.",
            )
    return {name: np.asarray(array) for name, array in batch.items()}


def sent(batch: Batch, placement: Placement) -> Batch:
    """A caller's pytree of arrays, ready for a step. The caller may then reuse its buffers."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.array(detached(leaf))
        if array.dtype.kind in "OUSMm":
            raise ConfigError(f"A batch holds numbers, but this one has {leaf!r:.60}. Encode that.")
        return checked({"batch": array})["batch"] if array.dtype.itemsize == 8 else array

    return placement.rows(jax.tree.map(copied, batch))


def check_precision(rows: Batch, where: str = "") -> None:
    """Raises for float64 values that float32 would no longer tell apart."""
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float32:
        check_narrowing(rows, where)


def shapes_key(tree: Any) -> Hashable:
    """Equal for pytrees that one compiled program can take."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


def same_arrays(a: Batch, b: Batch) -> bool:
    return a.keys() == b.keys() and all(a[name] is b[name] for name in a)


class Prefetch(Generic[T]):
    """One load at a time on a feed's thread, known by the step at which its rows begin."""

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._pending: tuple[int, Future[T]] | None = None

    def request(self, first: int, load: Callable[[int], T]) -> Future[T]:
        if self._pending is None or self._pending[0] != first:
            self._pending = (first, self._thread.submit(load, first))
        return self._pending[1]

    def take(self, first: int, load: Callable[[int], T]) -> T:
        loading, self._pending = self.request(first, load), None
        return loading.result()

    def is_ready(self, first: int) -> bool:
        return self._pending is not None and self._pending[0] == first and self._pending[1].done()

    def wait(self) -> None:
        if self._pending:
            self._pending[1].result()

    def forget(self) -> None:
        self._pending = None


class FeedSettings(NamedTuple):
    batch_size: int
    device_mb: float
    placement: Placement
    length_buckets: int = 1
    seed: int = 0


class Feed:
    """Batches of one split.

    Attributes:
        batch_size: that of the settings, or all rows if there are fewer.
        resident: whether all rows stay on the device.
        shapes_vary: whether each batch has shapes of its own. `spec` then describes the first.
    """

    batch_size: int
    resident = shapes_vary = False

    def __init__(self, split: Batch, settings: FeedSettings) -> None:
        self.split, self.settings, self.placement = dict(split), settings, settings.placement
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=PREFETCH_THREAD)

    def serves(self, split: Batch, settings: FeedSettings) -> bool:
        """False once a change of data or settings has outdated it."""
        return same_arrays(split, self.split) and settings == self.settings

    def refresh(self) -> None:
        """Forgets the rows that it holds, if the arrays may have been changed in place."""

    def spec(self, rows: int | None = None) -> Batch:
        """Shapes and types of a batch, for tracing."""
        return {
            name: jax.ShapeDtypeStruct(
                (rows or self.batch_size, *array.shape[1:]),
                jax.dtypes.canonicalize_dtype(array.dtype),
            )
            for name, array in self.split.items()
        }


class TrainFeed(Feed, abc.ABC):
    """The batch of each training step, pass after pass. Every batch is full.

    Attributes:
        edges: the lengths to which a batch of sequences is cut, if there are length buckets.
    """

    edges: tuple[int, ...] = ()

    @property
    @abc.abstractmethod
    def steps_per_pass(self) -> int: ...

    @abc.abstractmethod
    def window(self, step: int) -> tuple[Window, int]:
        """The window that holds `step`, and the first step beyond it."""

    @abc.abstractmethod
    def prefetch(self, step: int) -> None:
        """Starts to read the window of `step` on the thread, unless that has begun."""

    @abc.abstractmethod
    def is_ready(self, step: int) -> bool:
        """Whether `window` would return at once."""

    @abc.abstractmethod
    def batch(self, step: int) -> Batch: ...

    @abc.abstractmethod
    def one_pass(self, index: int) -> Iterator[Batch]: ...

    def spec_at(self, step: int) -> Batch:
        """Shapes and types of the batch of `step`."""
        return self.spec()

    @property
    def shuffled_steps(self) -> int:
        """The steps after which the rows are shuffled anew; 0 if the source orders them."""
        return 0

    def read_up_to(self, horizon: int) -> None:
        """Allows reading ahead up to this step, where the user's code may change the source."""

    def shift_passes(self, shift: int) -> None:
        """Has a pass begin at each step that, plus `shift`, is a multiple of `shuffled_steps`."""

    def position(self, step: int) -> dict[str, Any]:
        """A checkpoint's entries for `seek`; none if the batch follows from the seed and step."""
        return {}

    def seek(self, step: int, position: dict[str, Any]) -> None:
        """Makes `step` read the batch that it had when `position` was taken."""


class EvalFeed(Feed, abc.ABC):
    """Every row once, in order; the last batch may be short."""

    @abc.abstractmethod
    def _load_each(self, whole: bool) -> Iterator[tuple[jax.Array, Batch]]:
        """`whole` says that the caller will read to the end."""

    def spec_like(self, batch: Batch) -> Batch:
        """Shapes and types of one of its batches."""
        return self.spec(row_count(batch))

    def batches(self, most: int | None = None) -> Iterator[tuple[jax.Array, Batch]]:
        """Pairs of the first row's number and the batch, each read while the one before is used."""
        batches = itertools.islice(self._load_each(most is None), most)
        coming = self._thread.submit(next, batches, None)
        while ready := coming.result():
            coming = self._thread.submit(next, batches, None)
            yield ready
