"""Splits that can only be read from start to end, and are never held whole."""

import hashlib
import itertools
import random
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from .. import array_checks, labels
from ..errors import DataError, listing
from ..frame_columns import column_names, in_order
from ..split import Batch, Split, join, rows_in
from .batches import Columns, as_batch, choose_columns, fields, is_example, is_numeric
from .global_random import seeded
from .libraries import ENDLESS, Pass, open_pass, shared_iterator, stated_classes
from .unlabelled import NO_LABEL

SAMPLE_ROWS, SAMPLE_BYTES = 2048, 8 << 20
EXAMPLES_AT_ONCE = 64
# A source that states no length and yields more batches than this is taken to be endless.
MOST_BATCHES = 100_000
PATIENT_SECONDS = 30


def rebatched(batches: Iterable[Batch], size: int, skip: int = 0) -> Iterator[Batch]:
    """The rows after the first `skip`, in batches of `size`. The last may be short."""
    waiting: list[Batch] = []
    held = 0
    for batch in batches:
        rows = rows_in(batch)
        start, skip = min(skip, rows), max(skip - rows, 0)
        while start < rows:
            end = min(start + size - held, rows)
            waiting.append({key: array[start:end] for key, array in batch.items()})
            held, start = held + end - start, end
            if held == size:
                yield join(waiting)
                waiting, held = [], 0
    if waiting:
        yield join(waiting)


def filled(batches: Iterable[Batch], size: int, seed: str) -> Iterator[Batch]:
    """`batches`, with a short last one made up to `size` by rows of a random earlier one."""
    draws, spare = random.Random(seed), None
    for count, batch in enumerate(batches, 1):
        if lacking := size - rows_in(batch):
            spare = spare or batch
            rows = np.resize(np.argsort([draws.random() for _ in range(rows_in(spare))]), lacking)
            batch = join([batch, {key: array[rows] for key, array in spare.items()}])
        elif draws.random() * count < 1:  # every full batch is equally likely to be the spare
            spare = batch
        yield batch


def row_hashes(batch: Batch) -> Iterator[int]:
    """A number for each row, which follows from its bytes under every key."""
    parts = [np.ascontiguousarray(batch[key]).reshape(rows_in(batch), -1) for key in sorted(batch)]
    for row in np.hstack([part.view(np.uint8) for part in parts]):
        yield int.from_bytes(hashlib.sha256(row).digest())


def _reference(iterator: Iterator[Any]) -> Callable[[], Any]:
    """A weak reference if possible, since a loader's workers live as long as its iterator."""
    try:
        return weakref.ref(iterator)
    except TypeError:
        return lambda: iterator


class LoaderPasses:
    """Passes over a loader or a function, as batches under the usual keys.

    `frame_columns` holds the order of a DataFrame's columns by key, and gains those that it lacks.
    `numbering` gives the data set's number for each class that the source states, if they differ.

    Attributes:
        sample: the first rows of the first pass.
        stated_rows: the rows of a pass, if the library or the sample tells, or `ENDLESS`.
    """

    def __init__(
        self,
        name: str,
        given: Any,
        columns: Columns | None,
        batched: bool | None,
        frame_columns: dict[str, tuple[str, ...]],
        numbering: Callable[[str, list[str] | None], np.ndarray | None],
    ):
        if isinstance(given, Iterator):
            raise DataError(
                f"Split {name!r} is a {type(given).__name__}, which is exhausted after one pass. "
                "Pass a function that makes a new one: train=batches, not train=batches()."
            )
        self.name, self.given = name, given
        shared = shared_iterator(given)
        opened = open_pass(name, given, 0, 0)
        self._global_generators: set[str] = set()
        self._first_iterator = _reference(opened.elements)
        elements = self._read(opened, probing=True)
        head = list(itertools.islice(elements, 1))
        if not head:
            raise self._exhausted()
        rows = self._understand(head[0], opened, columns, batched, frame_columns, numbering)
        with closing(elements):
            self.sample, is_all = self._take_sample(itertools.chain(head, elements))
        self.stated_rows = rows_in(self.sample) if is_all else rows
        if shared and not self.is_repeatable():
            raise DataError(
                f"Split {name!r} goes on with the iterator {shared!r} at each pass, so rows that "
                "were read for a check would never be trained on. Make a new iterator for each "
                "pass; a function that takes `epoch` is told the pass's number."
            )

    def _understand(
        self,
        element: Any,
        opened: Pass,
        columns: Columns | None,
        batched: bool | None,
        frame_columns: dict[str, tuple[str, ...]],
        numbering: Callable[[str, list[str] | None], np.ndarray | None],
    ) -> int | None:
        """Decides by the first `element` how all are read. Returns the rows that are stated."""
        self.fields = list(first := fields(element))
        self.columns = choose_columns(self.name, first, columns)
        self._takes_every_number = columns is None
        stated = stated_classes(self.given, self.columns.get("target"))
        self._marks_unlabelled, self._numbers = bool(stated), numbering(self.name, stated)
        self._orders = {
            column: frame_columns.setdefault(key, names)
            for key, column in self.columns.items()
            if isinstance(column, str | int) and (names := column_names(first[column]))
        }
        if batched is None:
            batched = opened.batched is not False and not is_example(first, self.columns)
        self._batched = batched
        return opened.rows

    def _exhausted(self) -> DataError:
        return DataError(
            f"Split {self.name!r} yielded no rows: it is empty, or its generator is exhausted. "
            "Pass a function that makes a new generator each time it is called."
        )

    def _read(self, opened: Pass, probing: bool = False) -> Generator[Any, None, None]:
        elements = opened.elements
        if opened.seed is not None:
            elements = seeded(elements, opened.seed, self._global_generators, probing)
        try:
            yield from elements
        except Exception as error:
            error.add_note(f"Raised by the source of split {self.name!r}.")
            raise

    def _aligned(self, element: Any) -> Mapping[Any, Any]:
        parts = fields(element)
        if self._takes_every_number and (
            late := [c for c in parts if c not in self.fields and is_numeric(parts[c])]
        ):
            raise DataError(
                f"Split {self.name!r} has {listing(late)} in later rows but not in its first; give "
                "all the same keys, or choose among them with columns=."
            )
        for column, order in self._orders.items():
            if column in parts:  # `as_batch` reports a missing column
                parts = {**parts, column: in_order(parts[column], order)}
        return parts

    def _batches(self, elements: Iterator[Any]) -> Iterator[Batch]:
        size, first = 1 if self._batched else EXAMPLES_AT_ONCE, None
        # Each element is copied at once, since the source may reuse its buffer.
        aligned = map(self._aligned, elements)
        converted = (as_batch(self.name, [e], self.columns, self._batched) for e in aligned)
        if self._marks_unlabelled:
            converted = ({k: a[b["target"] != NO_LABEL] for k, a in b.items()} for b in converted)
        if (numbers := self._numbers) is not None:
            converted = (batch | {"target": numbers[batch["target"]]} for batch in converted)
        with_rows = filter(rows_in, converted)
        while some := list(itertools.islice(with_rows, size)):
            first = first or some[0]
            for batch, key in itertools.product(some, first):
                array_checks.check_row_shape(self.name, key, batch[key], first[key])
            yield join(some)
        if first is None:
            raise self._exhausted()

    def _take_sample(self, elements: Iterator[Any]) -> tuple[Batch, bool]:
        taken, rows, size = [], 0, 0
        for batch in self._batches(elements):
            taken.append(batch)
            rows, size = rows + rows_in(batch), size + sum(a.nbytes for a in batch.values())
            if rows >= SAMPLE_ROWS or size >= SAMPLE_BYTES:
                return join(taken), False
        return join(taken), True

    def _elements(self, index: int, seed: int) -> Iterator[Any]:
        opened = open_pass(self.name, self.given, index, seed)
        if opened.elements is self._first_iterator():
            raise DataError(
                f"Split {self.name!r} gives the same iterator again, which is exhausted or partly "
                "read. Pass a function that makes a new one each time it is called."
            )
        return self._read(opened)

    def batches(self, index: int = 0, seed: int = 0) -> Iterator[Batch]:
        return self._batches(self._elements(index, seed))

    def is_repeatable(self) -> bool:
        """Whether a second reading starts with the same rows."""
        again = self._take_sample(self._elements(0, 0))[0]
        return all(
            np.array_equal(
                again[key], array, equal_nan=array.dtype.kind == again[key].dtype.kind == "f"
            )
            for key, array in self.sample.items()
        )

    def to_the_end(self, purpose: str, fix: str) -> Iterator[Batch]:
        """The first pass, for a `purpose` that an endless source cannot serve."""
        if self.stated_rows == ENDLESS:
            raise DataError(f"Split {self.name!r} is endless, so it cannot be {purpose}. {fix}")
        for count, batch in enumerate(self.batches()):
            if count == MOST_BATCHES and self.stated_rows is None:
                raise DataError(
                    f"Split {self.name!r} has not ended after {count:,} batches, so it cannot be "
                    f"{purpose}. {fix}"
                )
            yield batch

    def survey(self, purpose: str, fix: str) -> Iterator[Batch]:
        """`to_the_end`, with a warning if it is slow: before training there is no progress bar."""
        deadline = time.monotonic() + PATIENT_SECONDS
        for batch in self.to_the_end(purpose, fix):
            if time.monotonic() > deadline:
                deadline = np.inf
                message = f"Split {self.name!r} is still being {purpose}, which takes a pass. {fix}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            yield batch

    def targets(self, fix: str) -> np.ndarray:
        if self.stated_rows == rows_in(self.sample):
            return self.sample["target"]
        return np.concatenate([b["target"] for b in self.survey("read for its targets", fix)])


class StreamedColumn:
    """A stream's key: its `dtype`, its `shape` `(None, ...)`, and `[:n]`, its first rows."""

    __slots__ = ("_key", "dtype", "ndim", "shape", "stream")

    def __init__(self, stream: "StreamSplit", key: str) -> None:
        self.stream, self._key, first = stream, key, stream.sample[key]
        self.shape, self.dtype, self.ndim = (None, *first.shape[1:]), first.dtype, first.ndim

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise DataError(
            f"Split {self.stream.name!r} is streamed, so {self._key!r} is no array, and this needs "
            "one. Pass the split as arrays, or loop over algo.batches(split)."
        )

    __len__ = __iter__ = __array__ = min = max = _refuse
    size = property(_refuse)

    def __getitem__(self, index: Any) -> np.ndarray:
        first = index[0] if isinstance(index, tuple) else index
        if not (isinstance(first, slice) and first == slice(first.stop) and (first.stop or 0) > 0):
            self._refuse()
        return self.stream.head(first.stop)[self._key][index]

    def __repr__(self) -> str:
        return f"StreamedColumn({self.dtype}{list(self.shape)})"


class StreamSplit(Split):
    """A split of `StreamedColumn`s. Its batches are checked and encoded as `sample` was."""

    seekable = False

    def __init__(self, source: LoaderPasses, sample: Batch, classes: Sequence[str] | None) -> None:
        self.source, self.name, self._sample, self._classes = source, source.name, sample, classes
        self._head, self._rows = sample, source.stated_rows
        self._targets: np.ndarray | None = None
        self._repeatable: bool | None = None
        self._digest: str | None = None
        super().__init__({key: StreamedColumn(self, key) for key in sample})

    @property
    def sample(self) -> Batch:
        return self._sample

    def _prepared(self, key: str, array: np.ndarray) -> np.ndarray:
        name, classes = self.name, self._classes if key == "target" else None
        if classes and labels.holds_names(array):
            array = labels.encode_target(name, array, classes)
        array_checks.check_row_shape(name, key, array, self.sample[key])
        array = array_checks.as_numbers(name, key, array)
        if classes:
            array_checks.check_labels(name, array, classes)
        return array_checks.cast_like(name, key, array, self.sample[key])

    def _checked(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for number, batch in enumerate(batches):
            try:
                batch = {key: self._prepared(key, array) for key, array in batch.items()}
            except DataError as error:
                raise DataError(f"In batch {number} of its pass, {error}") from None
            yield batch

    def batches(self, size: int, index: int = 0, seed: int = 0, skip: int = 0) -> Iterator[Batch]:
        """The pass numbered `index` from row `skip` on. The last batch may be short."""
        return rebatched(self._checked(self.source.batches(index, seed)), size, skip)

    def full_batches(self, size: int, index: int, seed: int, skip: int = 0) -> Iterator[Batch]:
        """As `batches`, but the last is filled up with other rows of the pass."""
        batches = self.batches(size, index, seed, skip % size)
        return itertools.islice(filled(batches, size, f"{seed} {index}"), skip // size, None)

    def every_row(self, size: int) -> Iterator[Batch]:
        batches = self.source.to_the_end("evaluated", "Limit it, as with take() or islice().")
        return self._regrouped(batches, size)

    def _regrouped(self, batches: Iterable[Batch], size: int) -> Iterator[Batch]:
        return rebatched(self._checked(batches), size)

    def head(self, rows: int) -> Batch:
        """A batch of at least the first `rows` rows, or of all if there are fewer."""
        if rows_in(self._head) < min(rows, self._rows or rows):
            self._head = next(self.batches(rows))
        return self._head

    def counted_rows(self) -> int | None:
        """`rows()`, if that is known without a pass."""
        return None if self._rows == ENDLESS else self._rows

    def rows(self) -> int:
        """The rows of one pass. If the source does not tell, they are counted once."""
        if self._rows in (None, ENDLESS):
            fix = "Pass steps_per_epoch to the algorithm, and it need not be."
            self._rows = sum(map(rows_in, self.source.survey("counted", fix)))
        assert self._rows is not None
        return self._rows

    def pass_digest(self, most_rows: int | None = None, again: bool = False) -> str | None:
        """A digest of all rows of the first pass, whatever their order and batches.

        The pass is read once, unless `again`, and also serves `rows()`. Returns None for an endless
        source. A source of no stated length counts as endless past `most_rows` or `MOST_BATCHES`.
        """
        stated = self.source.stated_rows
        if stated == ENDLESS or (self._digest and not again):
            return self._digest
        total = rows = 0
        for count, batch in enumerate(self._checked(self.source.batches())):
            total, rows = total + sum(row_hashes(batch)), rows + rows_in(batch)
            if stated is None and (count == MOST_BATCHES or rows > (most_rows or rows)):
                return None
        self._rows, self._digest = rows, f"{rows} rows {total % 2**64:016x}"
        return self._digest

    def targets(self, fix: str) -> np.ndarray:
        if self._targets is None:
            self._targets = self._prepared("target", self.source.targets(fix))
        return self._targets

    def is_repeatable(self) -> bool:
        if self._repeatable is None:
            self._repeatable = self.source.is_repeatable()
        return self._repeatable
