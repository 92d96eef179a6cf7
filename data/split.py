"""`Split`: one interface to a split's rows, whether in memory, on disk or streamed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .lazy_rows import is_on_disk, lazily
from .nesting import flat, nested

Batch = dict[str, np.ndarray]  # by key, arrays `[rows, ...]` with the same number of rows
SPLIT_ORDER = ("train", "validation", "test")
VALIDATION_NAMES = ("validation", "valid", "val", "dev")


def rows_in(batch: Mapping[str, Any]) -> int:
    return len(next(iter(batch.values())))


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


class Split(dict[str, Any]):
    """A split's columns by key: NumPy arrays, memory maps or `LazyRows`. See also `StreamSplit`.

    `dataset[name]` is a plain dict unless it is streamed, since JAX takes no subclass of dict for
    a pytree. `dataset.split(name)` and `Split.of(arrays)` give this interface to either. Its keys
    are flat, as "features.image" is, and `["features"]` gives the dict of what lies under that.

    Attributes:
        seekable: Whether rows can be read by their number. Those of a stream cannot.
    """

    seekable = True

    @staticmethod
    def of(split: Mapping[str, Any]) -> "Split":
        return split if isinstance(split, Split) else Split(flat(split))

    def __missing__(self, key: str) -> Any:
        return nested(dict(self))[key]

    @property
    def on_disk(self) -> bool:
        """Whether any array is in a file, and too large to be read whole."""
        return any(map(is_on_disk, self.values()))

    @property
    def sample(self) -> Batch:
        """Arrays for checks of shapes and values: every row, or the first rows of a stream."""
        return {key: lazily(array) for key, array in self.items()}

    def rows(self) -> int:
        """The number of examples. Counting those of a stream may take a pass."""
        return rows_in(self)

    def targets(self, fix: str) -> np.ndarray:
        """Every row's target. A stream's take a pass; `fix` tells the user how to do without."""
        return self["target"]

    def batches(self, size: int) -> Iterator[Batch]:
        """One pass in the split's own order. The last batch may be short."""
        for start in range(0, self.rows(), size):
            yield {key: array[start : start + size] for key, array in self.sample.items()}
