"""A table's features, kept as one value a cell and widened when rows are asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError
from ..lazy_rows import LazyRows
from .columns.encoders import Column

MAX_VALUES = 2 << 30  # 8 GiB of float32
MOST_BYTES_WIDENED, LEAST_SAVING = 256 << 20, 2
BLOCK_ROWS = 1 << 14


class EncodedTable:
    """A table with an array `[rows]` for each of `columns`: numbers, days or category numbers."""

    def __init__(self, columns: Sequence[Column], values: Sequence[np.ndarray]) -> None:
        self.columns, self.values = columns, values
        self.width = sum(column.width for column in columns)

    def __len__(self) -> int:
        return len(self.values[0])

    def take(self, rows: np.ndarray | None = None) -> Any:
        """The features of `rows` `[count]`, or of all: an array, or `WidenedRows` if large."""
        rows = np.arange(len(self)) if rows is None else rows
        # The size of the whole table decides, so that all its splits are of one type.
        wide, compact = 4 * len(self) * self.width, sum(column.nbytes for column in self.values)
        if wide > max(MOST_BYTES_WIDENED, LEAST_SAVING * compact):
            return WidenedRows(self, rows)
        return self.widen(rows)

    def widen(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The features of `rows` `[count]`, or of all: float32 `[count, width]`."""
        rows = np.arange(len(self)) if rows is None else rows
        if len(rows) * self.width > MAX_VALUES:
            raise DataError(
                f"{len(rows):,} rows of {self.width:,} features are more than the {MAX_VALUES:,} "
                "values that are held in memory. Lower --numeric-bins or --ignore some columns."
            )
        features = np.zeros((len(rows), self.width), np.float32)
        for first in range(0, len(rows), BLOCK_ROWS):
            block, start = slice(first, first + BLOCK_ROWS), 0
            for column, values in zip(self.columns, self.values, strict=True):
                column.encode(values[rows[block]], features[block, start : start + column.width])
                start += column.width
        return features


class WidenedRows(LazyRows):
    """Float32 `[count, width]`: the features of `rows` `[count]`, computed when indexed."""

    def __init__(self, table: EncodedTable, rows: np.ndarray) -> None:
        super().__init__((len(rows), table.width), np.float32)
        self._table, self._rows = table, rows

    def _read(self, rows: np.ndarray) -> np.ndarray:
        return self._table.widen(self._rows[rows])
