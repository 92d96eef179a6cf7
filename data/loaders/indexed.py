"""Hugging Face and Grain data sets whose examples are read by number, as arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import array_checks, lazy_rows
from ..errors import DataError
from ..narrowing import lost_in_float32, sample_rows
from ..split import Batch
from .batches import Columns, as_batch, comes_from, parts_of
from .libraries import ROWS_AT_ONCE

ReadRows = Callable[[np.ndarray, Columns], Batch]


class IndexedRows(lazy_rows.LazyRows):
    """One column of a source. Its values are checked as they are read."""

    def __init__(self, rows: int, first: np.ndarray, read: Callable[[np.ndarray], Any]) -> None:
        super().__init__((rows, *first.shape[1:]), first.dtype)
        self._some = read

    def _read(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start in range(0, len(rows), ROWS_AT_ONCE):
            found[start : start + ROWS_AT_ONCE] = self._some(rows[start : start + ROWS_AT_ONCE])
        return found


def first_example(name: str, source: Any) -> Any:
    if not len(source):
        raise DataError(f"Split {name!r} is empty; pass at least one row.")
    if comes_from(source, "datasets", "Dataset"):
        return source.with_format(None, source.format["columns"])[0]
    return source[0]


def _reader(name: str, source: Any) -> ReadRows:
    if not comes_from(source, "datasets", "Dataset"):
        return lambda rows, columns: as_batch(
            name, [source[row] for row in rows.tolist()], columns, batched=False
        )
    source = source.with_format(None).flatten()
    views: dict[str, Any] = {}

    def read(rows: np.ndarray, columns: Columns) -> Batch:
        if str(columns) not in views:
            used = sorted({part for column in columns.values() for part in parts_of(column)})
            # Flattening leaves a list of dicts as it is; `as_batch` takes that apart.
            used = [
                c for c in source.column_names if any(f"{u}.".startswith(f"{c}.") for u in used)
            ]
            view = source.select_columns(used)
            views[str(columns)] = view.with_format("numpy", _for_numpy(view), True)
        return as_batch(name, [views[str(columns)][rows.tolist()]], columns, batched=True)

    return read


def _for_numpy(view: Any) -> list[str]:
    """The columns that Hugging Face's quick NumPy format does no harm.

    That format turns pictures into bytes that look like any others, and floats into float32.
    """
    plain = [c for c, kind in view.features.items() if not comes_from(kind, "datasets", "Image")]
    plain = [c for c in plain if "{" not in repr(view.features[c])]  # lists of dicts
    wide = view.select_columns([c for c in plain if "float64" in repr(view.features[c])])
    if not wide.column_names:
        return plain
    wide = wide.with_format("numpy", dtype=np.float64)
    size = sum(array.size for array in wide[:1].values())
    if lost_in_float32(sample := wide[sample_rows(len(wide), size).tolist()]):
        return [column for column in plain if column not in sample]
    return plain


def indexed_split(name: str, source: Any, columns: Columns) -> dict[str, Any]:
    """The arrays of a source. Small columns are read now, in one pass; others are `IndexedRows`."""
    read, count = _reader(name, source), len(source)
    first = read(np.arange(1), columns)

    def checked(rows: np.ndarray, keys: list[str]) -> Batch:
        batch = read(rows, {key: columns[key] for key in keys})
        for key, array in batch.items():
            array_checks.check_row_shape(name, key, array, first[key])
        return batch

    def lazy(key: str) -> IndexedRows:
        def some(rows: np.ndarray) -> np.ndarray:
            try:
                array = array_checks.as_numbers(name, key, checked(rows, [key])[key])
                return array_checks.cast_like(name, key, array, first[key])
            except DataError as error:
                raise DataError(f"Among the rows {rows.min()} to {rows.max()}: {error}") from None

        return IndexedRows(count, first[key], some)

    held = [
        key
        for key, row in first.items()
        if row.size == 1
        or row.dtype.kind in "OUST"
        or count * row.nbytes <= lazy_rows.MOST_BYTES_IN_MEMORY
    ]
    starts = range(0, count if held else 0, ROWS_AT_ONCE)
    parts = [checked(np.arange(at, min(at + ROWS_AT_ONCE, count)), held) for at in starts]
    return {
        key: np.concatenate([part[key] for part in parts]) if key in held else lazy(key)
        for key in columns
    }
