"""Parses a table's cells as numbers, dates or categories, however they were typed."""

import re
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ...errors import DataError, lines, listing
from ...spelling import NO_NUMBER, category_key, tidy
from .dates import COMPACT_MONTH, DATE_NAME, DateCells, as_days, iso_timestamps, numbers_are_dates
from .quantities import (
    HOURS,
    MINUTES,
    NumberCells,
    filled_if_only_words,
    plain_numbers,
    uniform_numbers,
    unit_beside,
)
from .strings import as_text, distinct_strings, first_cells

DATE_SAMPLE_ROWS = 1000
NO_DATE = re.compile(rf"\D*|(?!{COMPACT_MONTH}\b)[-+$€£ ]*\d{{0,7}}([.,]\d*)? ?[%$€£]?")
DATE_START = re.compile(r"\d+[-/]\w+[-/]\d|\d+\.\d\d\.\d")
FEWEST_TO_CHANGE_ORDER = 3  # distinct dates against the expected order; fewer may be typos
MOST_GUESSES = 8  # only this many columns of numbers like 1.234 get the slow, full parse


class Parsed(NamedTuple):
    """A column's cells as numbers, or as days since 1970."""

    values: np.ndarray  # float64 [rows]; NaN where missing or unreadable
    unreadable: np.ndarray  # bool [rows]
    style: str | None = None  # the decimal mark or date order, if the column has one
    guess: str | None = None  # a note for the user, if the style had to be guessed
    units: np.ndarray | None = None  # object [rows]: each number's unit, if any has one
    offsets: np.ndarray | None = None  # float [rows]: each date's minutes from UTC, or NaN

    def units_by_use(self, readable: bool = True) -> list[str]:
        """The units of the `readable` cells, or else of all cells, the commonest first."""
        if self.units is None:
            return []
        if self.units.strides == (0,):  # a broadcast array: one unit for all rows
            return list(filter(None, self.units[:1]))
        counts = Counter((self.units[~self.unreadable] if readable else self.units).tolist())
        return [unit for unit, _ in counts.most_common() if unit]

    def in_unit(self, unit: str) -> np.ndarray:
        return np.asarray(self.units == unit)

    def outside(self, zones: Sequence[float]) -> np.ndarray:
        """Which dates, `[rows]`, name a time zone other than `zones`. Empty `zones` allow all."""
        if self.offsets is None or not zones:
            return np.zeros(len(self.values), bool)
        return ~np.isnan(self.offsets) & ~np.isin(self.offsets, zones)

    def local_days(self, zones: Sequence[float] = ()) -> np.ndarray:
        """Each date in its own local time. Those `outside` `zones` are moved to `zones[0]`."""
        if self.offsets is None:
            return self.values
        minutes = np.where(self.outside(zones), zones[0], self.offsets) if zones else self.offsets
        return self.values + np.nan_to_num(minutes) / (24 * 60)


def category_keys(column: pd.Series, real: Container[str] = ()) -> np.ndarray:
    """Each cell's `category_key`: object `[rows]`."""
    codes, text = distinct_strings(column)
    return np.array([category_key(cell, real) for cell in text], dtype=object)[codes]


def locate(column: pd.Series, chosen: np.ndarray) -> str:
    """The cells where `chosen` `[rows]` is true, as `'x', 'y' on lines 4, 9`."""
    cells = column[chosen]
    noun = "line" if column.index.name == "line" else "row"
    values = dict.fromkeys(map(tidy, distinct_strings(cells)[1]))
    return f"{listing(values, 3)} on {lines(cells.index.tolist(), noun)}"


def locate_first(column: pd.Series, chosen: np.ndarray) -> str:
    """`locate` for the first chosen cell only."""
    return locate(column, np.arange(len(column)) == chosen.argmax())


def column_has(column: pd.Series, chosen: np.ndarray) -> str:
    """The opening of a message, as `Column 'age' has 'x' on line 4`."""
    return f"Column {column.name!r} has {locate_first(column, chosen)}"


def _starts_without_dates(column: pd.Series) -> bool:
    if not isinstance(column.dtype, pd.StringDtype):
        return False
    filled = [cell for cell in first_cells(pa.array(column.array)) if cell.lower() not in NO_NUMBER]
    return len(filled) >= 8 and all(map(NO_DATE.fullmatch, filled))


class CellReader:
    """Parses the columns of one table, using each to settle the others' decimal marks.

    Args:
        trained: Each column's decimal mark or date order in training, which applies unless this
            table shows another.
        format_1: Parses as a run of release 0.1 did.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        trained: Mapping[str, str | None] | None = None,
        format_1: bool = False,
    ) -> None:
        self.frame, self._trained, self._format_1 = frame, trained or {}, format_1
        # Columns are cached, since pandas builds a new Series at each lookup.
        self.column: Callable[[str], pd.Series] = cache(frame.__getitem__)  # type: ignore[assignment]
        self._plain = cache(lambda name: plain_numbers(self.column(name)))
        self._uniform = cache(lambda name: None if format_1 else uniform_numbers(self.column(name)))
        self._guesses = 0

    def numbers(self, name: str, mark: str | None, unit: str | None = None) -> Parsed:
        """A column as numbers. `mark`, "point" or "comma", applies if its values do not tell.

        `unit` is the column's unit in training: empty if it had none, and None during training.
        """
        column = self.column(name)
        # Three fast paths come first. In a column that held times of day, a plain number counts as
        # seconds only if it is a float above 24, which is what a typed duration becomes.
        if (plain := self._plain(name)) and (
            unit != HOURS or (column.dtype.kind == "f" and not column.abs().max() <= 24)
        ):
            values, style = plain
            if style == "either" and self._guesses >= MOST_GUESSES:
                style = "either" if self._assumed_mark(name, mark) == "comma" else "point"
            if style != "either":
                return Parsed(values, np.zeros(len(column), bool), style)
            self._guesses += 1
        elif unit not in (HOURS, MINUTES) and (cells := self._uniform_cells(name, unit)):
            return cells
        elif (filled := filled_if_only_words(column)) is not None:
            return Parsed(np.full(len(column), np.nan), filled)
        figures = NumberCells(column, unit, self._format_1)
        style, guess = figures.evident_mark(), None
        if style is None and figures.ambiguous.any() and figures.mostly_numbers():
            style, guess = self._guess_mark(name, figures, mark)
        unreadable, rows = ~figures.numbers & ~figures.missing, figures.codes
        values = figures.values(style or mark or self._trained.get(name) or "point")
        units = None if figures.units is None else figures.units[rows]
        return Parsed(values[rows], unreadable[rows], style, guess, units)

    def _guess_mark(
        self, name: str, figures: NumberCells, mark: str | None
    ) -> tuple[str, str | None]:
        """The decimal mark of cells like 1,234 that could be read both ways, and perhaps a note."""
        assumed, trained = self._assumed_mark(name, mark), self._trained.get(name)
        where = column_has(self.column(name), figures.ambiguous[figures.codes])
        shown = None if mark or self._format_1 else figures.mark_beside_thousands()
        if shown and trained in (None, shown):
            if assumed == shown or figures.is_point_currency():
                return shown, None
            other = "point" if shown == "comma" else "comma"
            return shown, f"{where}, read as thousands; for decimals, use --decimal {other}."
        if assumed:
            note = f"{where}, read with a decimal {assumed} (--decimal overrides this)."
            return assumed, note if not mark and (trained or figures.units is not None) else None
        if figures.is_point_currency():
            return "point", None
        if figures.text[figures.ambiguous].str.contains(",").any():
            raise DataError(
                f"{where}, where the comma could mark decimals or thousands. Say which is the "
                "decimal mark with --decimal comma or --decimal point."
            )
        note = f"{where}, read as a decimal; if points mark thousands, use --decimal comma."
        return "point", note

    def _uniform_cells(self, name: str, trained: str | None) -> Parsed | None:
        uniform = self._uniform(name)
        if not uniform or not (beside := unit_beside(uniform.before, uniform.after, trained)):
            return None
        (unit, factor), rows = beside, len(uniform.values)
        values = uniform.values / 100 if unit == "%" else uniform.values * factor
        units = (
            np.broadcast_to(np.array(unit, object), rows)
            if uniform.before + uniform.after
            else None
        )
        return Parsed(values, np.zeros(rows, bool), uniform.mark, None, units)

    def _assumed_mark(self, name: str, mark: str | None) -> str | None:
        """The mark that was asked for, or else that of training, or else the other columns'."""
        trained = self._trained.get(name)
        return mark or (trained and (self._changed_mark or trained)) or self._table_mark

    def _evident_mark(self, name: str) -> str | None:
        if plain := self._plain(name):
            return None if plain[1] == "either" else plain[1]
        if uniform := self._uniform(name):
            return uniform.mark
        if filled_if_only_words(column := self.column(name)) is not None:
            return None
        return NumberCells(column, None, self._format_1).evident_mark()

    @cached_property
    def _table_mark(self) -> str | None:
        marks = set(map(self._evident_mark, self.frame.columns)) - {None}
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def _changed_mark(self) -> str | None:
        """The new decimal mark, if the table has evidently switched marks since training."""
        shown = {name: self._evident_mark(name) for name in self._trained}
        marks = set(shown.values()) - {None}
        agrees = any(mark and mark == self._trained[name] for name, mark in shown.items())
        return marks.pop() if len(marks) == 1 and not agrees else None

    def opens_with_dates(self, name: str) -> bool:
        """Whether a column `holds_dates`, and its first cell is one that cannot be a number."""
        first = str(self.column(name).array[0]) if len(self.frame) else ""
        return DATE_START.match(first) is not None and self.holds_dates(name)

    def holds_dates(self, name: str) -> bool:
        """Whether nearly all of a column's first values are dates."""
        column = self.column(name)
        if not DATE_NAME.search(name) and _starts_without_dates(column):
            return False
        if plain := self._plain(name):
            return numbers_are_dates(name, plain[0])
        stamps = iso_timestamps(column.head(DATE_SAMPLE_ROWS))
        if stamps is not None and not np.isnat(stamps).all():
            return True
        filled = column.notna() if column.dtype.kind == "M" else as_text(column).str.len() > 0
        dates = DateCells(column.iloc[np.flatnonzero(filled)[:DATE_SAMPLE_ROWS]])
        present = int((~dates.missing).sum())
        if not present or dates.shaped.sum() < 0.8 * present:
            return False
        if dates.are_versions() and not DATE_NAME.search(name):
            return False
        return bool((~np.isnat(dates.clock(None))).sum() >= 0.8 * present)

    def dates(self, name: str, order: str | None, first_year: int | None = None) -> Parsed:
        """A column as days since 1970, in UTC. `order` applies if its values do not tell.

        `first_year` places two-digit years; see `DateCells.in_century`.
        """
        column = self.frame[name]
        if (plain := iso_timestamps(column)) is not None:
            return Parsed(as_days(plain, np.zeros(1)), np.zeros(len(column), bool))
        dates = DateCells(column, self._format_1)
        style, guess = self._date_order(name, dates, order) if dates.either.any() else (None, None)
        stamps = dates.clock_or_serial(style)
        if not self._format_1:
            stamps = dates.in_century(stamps, first_year)
            if style and (swapped := dates.half_converted(stamps)[dates.codes]).any():
                raise DataError(
                    f"Column {name!r} has dates up to the 12th in one form, such as "
                    f"{locate_first(column, swapped)}, and later ones in another, such as "
                    f"{locate_first(column, dates.either[dates.codes])}. A spreadsheet does that "
                    "when it swaps days and months. Import the original again, with this column "
                    "as text."
                )
        days, rows = as_days(stamps, dates.offsets), dates.codes
        offsets = None if np.isnan(dates.offsets).all() else dates.offsets[rows]
        unreadable = np.isnan(days) & ~dates.missing
        return Parsed(days[rows], unreadable[rows], style, guess, offsets=offsets)

    def _date_order(self, name: str, dates: DateCells, order: str | None) -> tuple[str, str | None]:
        """The order of dates like 01/02/2024, and a note if it was guessed."""
        column, trained = self.frame[name], self._trained.get(name)
        day_first, month_first = dates.day_first[dates.codes], dates.month_first[dates.codes]
        if "year-first" in (order, trained) or (not (order or trained) and dates.year_first()):
            return "year-first", None
        if day_first.any() != month_first.any():
            shown = "day-first" if day_first.any() else "month-first"
            unsure = dates.either[dates.codes] & ~day_first & ~month_first
            if (order or trained or shown) == shown or not unsure.any():
                return shown, None
            where = column_has(column, day_first | month_first)
            other = f"{order or trained} as {'asked' if order else 'in training'}"
            if (dates.day_first | dates.month_first).sum() < FEWEST_TO_CHANGE_ORDER:
                raise DataError(
                    f"{where}, which is {shown}, while {locate_first(column, unsure)} could be "
                    f"that or {other}. Correct it, or add --date-order {shown} if all are so."
                )
            return shown, f"{where}, so all its dates are read {shown}, and not {other}."
        if order:
            return order, None
        if day_first.any():
            raise DataError(
                f"Column {name!r} has {locate_first(column, day_first)}, with the day first, and "
                f"{locate_first(column, month_first)}, with the month first. Write all its dates "
                "one way, or say with --date-order how to read those that could be either."
            )
        where = column_has(column, dates.either[dates.codes])
        if trained is None:
            raise DataError(
                f"{where}, where the day or the month could come first. Say which with "
                "--date-order day-first or --date-order month-first."
            )
        return trained, f"{where}, read {trained} as in training (--date-order overrides this)."
