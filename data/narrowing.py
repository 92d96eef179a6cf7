"""Noticing when float32 would lose what tells the values of an array apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import DataError, listing

SAMPLE_ROWS, SAMPLE_VALUES, SAMPLE_RUNS = 2048, 1 << 16, 8
WHOLE_NUMBERS_END = 2.0**24  # beyond this, float32 skips whole numbers
MOST_LARGE_VALUES = 8192  # with more, large values would lie close together by chance
CLOSE_STEPS = 16  # values are close if fewer float32 numbers than this lie between them
NARROW_RANGE = 2.0**-11  # a column's range is narrow below this share of its magnitude
FEWEST_VALUES = 8  # the distinct values that a column needs to count as crowded
NOISE = 4 * np.finfo(np.float64).eps  # a relative difference below this is only rounding


def is_wide(array: Any) -> bool:
    return array.dtype.kind == "f" and array.dtype.itemsize > 4


def sample_rows(rows: int, row_size: int) -> np.ndarray:
    """The row numbers of a sample, `[count]`: runs of neighbours, spread over all `rows`."""
    most = max(min(SAMPLE_ROWS, SAMPLE_VALUES // max(row_size, 1)), 1)
    if rows <= most:
        return np.arange(rows)
    runs = min(SAMPLE_RUNS, most)
    starts = np.linspace(0, rows - most // runs, runs).astype(int)
    return (starts[:, None] + np.arange(most // runs)).ravel()


def _columns(array: Any) -> np.ndarray:
    """A sample of `array` as float64 `[values, last axis]`."""
    some = np.asarray(array[sample_rows(len(array), array.size // len(array))], np.float64)
    return some.reshape(-1, some.shape[-1] if some.ndim > 1 else 1)


def _crowded(columns: np.ndarray) -> tuple[float, float] | None:
    """Two values of a column that is far from zero for its spread, if half of them would merge."""
    low, high = columns.min(0), columns.max(0)
    size = np.maximum(-low, high)
    narrow = (high - low < NARROW_RANGE * size) & (high - low > 2**12 * NOISE * size)
    for column in columns.T[narrow]:
        values = np.unique(column)
        merged = np.flatnonzero(np.diff(values.astype(np.float32)) == 0)
        if len(values) >= FEWEST_VALUES and 2 * len(merged) >= len(values):
            return values[merged[0]], values[merged[0] + 1]
    return None


def _close(tables: Mapping[str, np.ndarray]) -> tuple[str, float, float] | None:
    """A key and two values, if most of a column is large and has near neighbours anywhere.

    Columns of start and end times look like that, and so do the times of consecutive events.
    """
    large = {key: np.abs(table) > WHOLE_NUMBERS_END for key, table in tables.items()}
    if not (count := sum(int(mask.sum()) for mask in large.values())):
        return None
    columns = []
    for key, table in tables.items():
        some = slice(max(len(table) * MOST_LARGE_VALUES // count, 1))
        for index in np.flatnonzero(large[key][some].any(0)):
            columns.append((key, np.unique(table[some, index][large[key][some, index]])))
    if not columns:
        return None
    pool = np.unique(np.concatenate([[-np.inf, np.inf], *(values for _, values in columns)]))
    for key, values in columns:
        noise = NOISE * np.abs(values)
        below = pool[np.searchsorted(pool, values - noise) - 1]
        above = pool[np.searchsorted(pool, values + noise, "right")]
        nearest = np.where(values - below < above - values, below, above)
        narrow = values.astype(np.float32)
        close = np.abs(nearest - values) < CLOSE_STEPS * np.spacing(np.abs(narrow))
        close &= (narrow != values) | (nearest.astype(np.float32) != nearest)
        if 2 * close.sum() > len(values):
            return key, values[close][0], nearest[close][0]
    return None


def lost_in_float32(split: Mapping[str, Any]) -> tuple[str, float, float] | None:
    """A key of `split` whose differences float32 would ruin, with two of the values, or None."""
    tables = {key: _columns(a) for key, a in split.items() if is_wide(a) and a.ndim and a.size}
    with np.errstate(all="ignore"):  # values that are not finite are reported elsewhere
        for key, table in tables.items():
            if pair := _crowded(table):
                return key, *pair
        return _close(tables)


def check_narrowing(split: Mapping[str, Any], where: str = "") -> None:
    """Raises if `lost_in_float32` finds anything. `where` follows the key in the message."""
    if lost := lost_in_float32(split):
        key, first, second = lost[0], float(lost[1]), float(lost[2])
        raise DataError(
            f"{listing([key])}{where} has values such as {first!r} and {second!r}, but the model "
            f"computes in float32, where their difference of {abs(second - first):.6g} becomes "
            f"{abs(float(np.float32(second)) - float(np.float32(first))):.6g}. Subtract an offset "
            "first, such as the earliest time, or pass the differences themselves. If they do not "
            "matter, pass .astype('float32')."
        )
