"""Reading a table's cells as numbers, dates or categories, however they were typed."""

import re
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from trainalgo.data.cell_dates import DATE_NAME, Dates, are_stamps, as_days
from trainalgo.data.cell_numbers import PLAIN as PLAIN
from trainalgo.data.cell_numbers import Figures, only_words, plain_numbers
from trainalgo.data.cell_strings import as_text, distinct_strings, glance
from trainalgo.data.cell_strings import distinct_text as distinct_text
from trainalgo.data.cell_strings import matches as matches
from trainalgo.data.errors import DataError, lines, listing
from trainalgo.data.spelling import NO_NUMBER, category_key, tidy

DATE_SAMPLE_ROWS = 1000
NO_DATE = re.compile(r"\D*|[+-]?\d{0,7}(\.\d*)?")
MOST_GUESSES = 8  # that are noted for the plain numbers of one table


class Parsed(NamedTuple):
    values: np.ndarray  # float64 [rows]; NaN where missing or unreadable
    unreadable: np.ndarray  # bool [rows]
    style: str | None = None  # the decimal mark or date order, if the column has one
    guess: str | None = None  # a note for the user, if the style had to be guessed
    units: np.ndarray | None = None  # object [rows]: each number's unit, if any has one
    offsets: np.ndarray | None = None  # float [rows]: each date's minutes from UTC, or NaN

    def units_by_use(self, readable: bool = True) -> list[str]:
        """The units of the cells that were read, or of all, with the commonest first."""
        if self.units is None:
            return []
        counts = Counter((self.units[~self.unreadable] if readable else self.units).tolist())
        return [unit for unit, _ in counts.most_common() if unit]

    def in_unit(self, unit: str) -> np.ndarray:
        return np.asarray(self.units == unit)

    def local_days(self, zones: Sequence[float]) -> np.ndarray:
        """Dates as their own clocks show them, but those of other `zones` as the first does."""
        if self.offsets is None:
            return self.values
        foreign = ~np.isnan(self.offsets) & ~np.isin(self.offsets, zones)
        minutes = np.where(foreign, zones[0], self.offsets) if zones else self.offsets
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
    """As `locate`, for the first such cell."""
    return locate(column, np.arange(len(column)) == chosen.argmax())


def _shows_no_date(column: pd.Series) -> bool:
    if not isinstance(column.dtype, pd.StringDtype):
        return False
    filled = [cell for cell in glance(pa.array(column.array)) if cell.lower() not in NO_NUMBER]
    return len(filled) >= 8 and all(map(NO_DATE.fullmatch, filled))


class CellReader:
    """Parses the columns of one table, letting them settle each other's ambiguities.

    `trained` has the style of each numeric column in training, which holds unless this table
    shows another. `format_1` is as in `Figures`.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        trained: Mapping[str, str | None] | None = None,
        format_1: bool = False,
    ) -> None:
        self.frame, self._trained, self._format_1 = frame, trained or {}, format_1
        column: Any = cache(frame.__getitem__)  # pandas makes a new Series each time
        self.column: Callable[[str], pd.Series] = column
        self._plain = cache(lambda name: plain_numbers(column(name)))
        self._guesses = 0

    def numbers(self, name: str, mark: str | None, unit: str | None = None) -> Parsed:
        """A column as numbers. `mark`, "point" or "comma", applies if its values do not tell.

        `unit` is the column's in training, if that is known, and empty if it had none.
        """
        column = self.column(name)
        if plain := self._plain(name):
            values, style = plain
            if style == "either" and self._guesses >= MOST_GUESSES:
                style = "either" if self._assumed_mark(name, mark) == "comma" else "point"
            if style != "either":
                return Parsed(values, np.zeros(len(column), bool), style)
            self._guesses += 1
        elif (filled := only_words(column)) is not None:
            return Parsed(np.full(len(column), np.nan), filled)
        figures, guess = Figures(column, unit, self._format_1), None
        style = figures.evident_mark()
        if style is None and figures.ambiguous.any() and figures.mostly_numbers():
            style = self._assumed_mark(name, mark)
            where = f"Column {name!r} has {locate_first(column, figures.ambiguous[figures.codes])}"
            if self._trained.get(name) and not mark:
                guess = f"{where}, read with a decimal {style} (--decimal overrides this)."
            if style is None and figures.is_point_currency():
                style = "point"
            elif style is None:
                if figures.text[figures.ambiguous].str.contains(",").any():
                    raise DataError(
                        f"{where}, where the comma could mark decimals or thousands. Say which "
                        "is the decimal mark with --decimal comma or --decimal point."
                    )
                style = "point"
                guess = (
                    f"{where}, read as a decimal; if points mark thousands, use --decimal comma."
                )
        unreadable, rows = ~figures.numbers & ~figures.missing, figures.codes
        values = figures.values(style or mark or self._trained.get(name) or "point")
        units = None if figures.units is None else figures.units[rows]
        return Parsed(values[rows], unreadable[rows], style, guess, units)

    def _assumed_mark(self, name: str, mark: str | None) -> str | None:
        usual = self._trained.get(name)
        return mark or (usual and (self._changed_mark or usual)) or self._table_mark

    def _evident_mark(self, name: str) -> str | None:
        if plain := self._plain(name):
            return None if plain[1] == "either" else plain[1]
        if only_words(column := self.column(name)) is not None:
            return None
        return Figures(column, None, self._format_1).evident_mark()

    @cached_property
    def _table_mark(self) -> str | None:
        marks = set(map(self._evident_mark, self.frame.columns)) - {None}
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def _changed_mark(self) -> str | None:
        """The mark that the trained columns show here, if none shows the one that it had."""
        shown = {name: self._evident_mark(name) for name in self._trained}
        marks = set(shown.values()) - {None}
        agrees = any(mark and mark == self._trained[name] for name, mark in shown.items())
        return marks.pop() if len(marks) == 1 and not agrees else None

    def holds_dates(self, name: str) -> bool:
        """Whether nearly all of a column's first values are dates."""
        column = self.column(name)
        if not DATE_NAME.search(name) and _shows_no_date(column):
            return False
        if plain := self._plain(name):
            return are_stamps(name, plain[0])
        dates = Dates(column[as_text(column).str.len() > 0].head(DATE_SAMPLE_ROWS))
        present = int((~dates.missing).sum())
        if not present or dates.shaped.sum() < 0.8 * present:
            return False
        return bool((~np.isnat(dates.clock(None))).sum() >= 0.8 * present)

    def dates(self, name: str, order: str | None, first_year: int | None = None) -> Parsed:
        """A column as days since 1970, in UTC. `order` applies if its values do not tell.

        Two-digit years lie in the century from `first_year`, or else span the least time.
        """
        column = self.frame[name]
        dates = Dates(column)
        style, guess = self._date_order(name, dates, order) if dates.either.any() else (None, None)
        stamps = dates.clock_or_count(style)
        if not self._format_1:
            stamps = dates.in_century(stamps, first_year)
        days, rows = as_days(stamps, dates.offsets), dates.codes
        offsets = None if np.isnan(dates.offsets).all() else dates.offsets[rows]
        unreadable = np.isnan(days) & ~dates.missing
        return Parsed(days[rows], unreadable[rows], style, guess, offsets=offsets)

    def _date_order(self, name: str, dates: Dates, order: str | None) -> tuple[str, str | None]:
        column, trained = self.frame[name], self._trained.get(name)
        day_first, month_first = dates.day_first[dates.codes], dates.month_first[dates.codes]
        if "year-first" in (order, trained) or (not (order or trained) and dates.year_first()):
            return "year-first", None
        if day_first.any() != month_first.any():
            return "day-first" if day_first.any() else "month-first", None
        if order:
            return order, None
        if day_first.any():
            raise DataError(
                f"Column {name!r} has {locate_first(column, day_first)}, with the day first, and "
                f"{locate_first(column, month_first)}, with the month first. Write all its dates "
                "one way, or say with --date-order how to read those that could be either."
            )
        where = f"Column {name!r} has {locate_first(column, dates.either[dates.codes])}"
        if trained is None:
            raise DataError(
                f"{where}, where the day or the month could come first. Say which with "
                "--date-order day-first or --date-order month-first."
            )
        return trained, f"{where}, read {trained} as in training (--date-order overrides this)."
