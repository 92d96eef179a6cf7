"""Splits of ready-made batches, which are any pytrees, and are neither regrouped nor encoded.

To the code that counts a stream, identifies it and finds a place in it, each batch is one row,
which holds the batch's digest.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import xxhash

from ..errors import DataError, listing
from ..nesting import NestedKey
from ..split import Batch, join
from .batches import Columns, as_array, fields, parts_of
from .libraries import ENDLESS, Pass
from .streams import LoaderPasses, StreamSplit

SAMPLE_BATCHES = 8


def _is_array(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], Number)


class WholeBatch(dict[str, np.ndarray]):
    """As a dict, one row with the digest of a batch.

    Attributes:
        tree: the batch, with NumPy arrays for leaves.
        arrays: those leaves, by flat key.
    """

    def __init__(self, split: str, given: Any) -> None:
        import jax  # only JAX knows which classes are pytrees

        leaves, structure = jax.tree.flatten_with_path(given, _is_array)
        self.arrays: Batch = {}
        hasher, arrays = xxhash.xxh3_64(), []
        for path, leaf in leaves:
            names = tuple(jax.tree_util.keystr((part,), simple=True) for part in path) or ("batch",)
            key, array = NestedKey.of(names) if names[1:] else names[0], as_array(leaf)
            if not np.can_cast(array.dtype, np.clongdouble):
                raise DataError(
                    f"{key!r} of split {split!r} is {leaf!r:.60}, but a whole batch is a pytree of "
                    "numbers. Yield dicts or tuples of arrays, or choose parts with columns=."
                )
            hasher.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
            self.arrays[key] = array
            arrays.append(array)
        self.tree = jax.tree.unflatten(structure, arrays)
        super().__init__(digest=np.array([hasher.intdigest()], np.uint64))


class WholePasses(LoaderPasses):
    """Passes over a source of `WholeBatch`es. `columns`, if given, picks and names their parts."""

    def _understand(self, first: Any, opened: Pass, columns: Columns | None, *_: Any) -> int | None:
        self.columns = dict(columns or {})
        if any(parts_of(column) is column for column in self.columns.values()):
            raise DataError("Whole batches are not put side by side; give each key one column.")
        self.first = self._whole(first)
        return ENDLESS if opened.rows == ENDLESS else None

    def _whole(self, element: Any) -> WholeBatch:
        if self.columns:
            parts = dict(enumerate(element)) if isinstance(element, tuple | list) else {}
            parts |= element if isinstance(element, Mapping) else {}
            parts |= fields(element)
            if lacking := [column for column in self.columns.values() if column not in parts]:
                raise DataError(
                    f"columns names {lacking[0]!r}, but a batch of split {self.name!r} has "
                    f"{listing(map(str, parts))}."
                )
            element = {key: parts[column] for key, column in self.columns.items()}
        return WholeBatch(self.name, dict(element) if isinstance(element, Mapping) else element)

    def _batches(self, elements: Iterator[Any]) -> Iterator[Batch]:
        batch = None
        for batch in map(self._whole, elements):
            yield batch
        if batch is None:
            raise self._exhausted()

    def _take_sample(self, elements: Iterator[Any]) -> tuple[Batch, bool]:
        taken = [dict(b) for b in itertools.islice(self._batches(elements), SAMPLE_BATCHES)]
        return join(taken), len(taken) < SAMPLE_BATCHES

    def targets(self, fix: str) -> np.ndarray:
        batches: Iterator[Any] = self.survey("read for its targets", fix)
        return np.concatenate([batch.arrays["target"] for batch in batches])


class WholeBatches(StreamSplit):
    """A stream of `WholeBatch`es. Its columns and its `sample` are the first batch's arrays."""

    def __init__(self, source: WholePasses) -> None:
        self.first = source.first
        sample = {key: a for key, a in self.first.arrays.items() if a.ndim and len(a)}
        if not sample:
            raise DataError(f"The first batch of split {source.name!r} holds no array with rows.")
        super().__init__(source, sample, None)

    def _checked(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return iter(batches)

    def batches(self, size: int, index: int = 0, seed: int = 0, skip: int = 0) -> Iterator[Batch]:
        return itertools.islice(self.source.batches(index, seed), skip, None)

    full_batches = batches

    def _regrouped(self, batches: Iterable[Batch], size: int) -> Iterator[Batch]:
        return iter(batches)

    def head(self, rows: int) -> Batch:
        return self.sample
