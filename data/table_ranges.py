"""Noticing that a column of new rows is not the one of training: other units, values or range."""

import re

import numpy as np
import pandas as pd

from trainalgo.data.cells import Parsed, locate_first
from trainalgo.data.encoders import NumericColumn
from trainalgo.data.errors import DataError, listing

# How far outside is far, in lengths of the range. A few rows may just be extreme ones.
MARGIN, MARGIN_OF_FEW, FEW = 1, 9, 5
YEARS = (1900, 2100)
MOST_SHARE, TINY = 1.5, 30
PERIOD = re.compile("(?i)date|day|week|month|quarter|season|year|period")  # these run on
WAY_ON = ", or go on all the same with --extrapolate (in Python, ReadOptions(extrapolate=True))"


def range_of(values: np.ndarray) -> tuple[float, float]:
    """The least and greatest of the finite `values` `[rows]`."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def implied_range(column: NumericColumn) -> tuple[float, float] | None:
    """For format 1, which stores the range only as the outer edges of its bins."""
    return (column.edges[0], column.edges[-1]) if column.edges else None


def percent_as_in_training(parsed: Parsed, trained: tuple[float, float]) -> Parsed:
    """For a column that had no sign in training, where 5% was written either as 0.05 or as 5."""
    if "%" not in parsed.units_by_use():
        return parsed
    figures = np.where(parsed.in_unit("%"), 100 * parsed.values, parsed.values)
    size, reach = np.nanmax(np.abs(figures)), max(map(abs, trained))
    # Shares seldom pass 1 by much, and then these would too.
    return parsed._replace(values=figures) if reach > max(MOST_SHARE, size / 10) else parsed


def check_unit(cells: pd.Series, parsed: Parsed, trained: str, way_on: str = WAY_ON) -> None:
    """Raises if `cells` are read in another unit than the `trained` one."""
    if trained and (others := [unit for unit in parsed.units_by_use() if unit != trained]):
        raise DataError(
            f"Column {cells.name!r} was in {trained!r} in training, but has "
            f"{locate_first(cells, parsed.in_unit(others[0]))}. Convert it{way_on}."
        )


def check_size(cells: pd.Series, values: np.ndarray, median: float) -> None:
    """Raises if all of `values` `[rows]` are tiny beside the `median` of training.

    A range that starts near zero holds them, though they may be kilograms in place of grams.
    """
    sizes = np.abs(values[np.isfinite(values)])
    if TINY * sizes.max(initial=0) < abs(median) and len(np.unique(sizes)) >= FEW:
        raise DataError(
            f"Column {cells.name!r} had a median of {median:g} in training, but is at most "
            f"{sizes.max():g} here. Check its units and that it is the same column{WAY_ON}."
        )


def check_categories(cells: pd.Series, keys: np.ndarray, trained: tuple[str, ...]) -> None:
    """Raises if `keys` `[rows]`, none of which is among the `trained`, look like a respelling."""
    filled = keys != ""
    if filled.sum() >= FEW and len(set(keys[filled])) > 1 and not PERIOD.search(str(cells.name)):
        raise DataError(
            f"Column {cells.name!r} had {listing(filter(None, trained), 4)} in training, but has "
            f"only other values, such as {locate_first(cells, filled)}. Spell them as in "
            f"training{WAY_ON}."
        )


def check_range(cells: pd.Series, values: np.ndarray, trained: tuple[float, float]) -> None:
    """Raises if most of `values` `[rows]` lie far outside the `trained` range."""
    low, high = trained
    telling = np.isfinite(values) & (values != 0)  # zero is the same in most units
    count = int(telling.sum())
    margin = MARGIN if count >= FEW else MARGIN_OF_FEW
    reach = margin * (high - low or abs(high) or 1)
    far = (values < low - reach) | (values > high + reach)
    if low > 0 or high < 0:  # 0.13 is far from a range of 5 to 25, though not by its length
        far |= np.abs(values) * (1 + margin) < min(abs(low), abs(high))
    if YEARS[0] <= low and high <= YEARS[1] and low % 1 == high % 1 == 0:
        far &= (values < YEARS[0]) | (values > YEARS[1])  # years run on, as dates do
    if 2 * (far := far & telling).sum() > count:
        raise DataError(
            f"Column {cells.name!r} ran from {low:g} to {high:g} in training, but lies far outside "
            f"that in {far.sum():,} of {len(values):,} rows, as with {locate_first(cells, far)}. "
            f"Check its units and that it is the same column{WAY_ON}."
        )
