"""Header detection: tells column names, titles, units and totals from the rows of data."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...errors import DataError, lines, listing, shorten
from ...spelling import NO_NUMBER, ROW_NAMES, category_key, name_key, tidy

TITLE_ROWS = 100  # how far down the header may be
SAMPLE_CELLS = 100_000
FEW_ROWS, MANY_ROWS = 5, 30
FIRST_YEAR = 1900
PADDING = " \t\r\n\N{NO-BREAK SPACE}\ufeff"
NUMBER_LIKE = re.compile(r"[-+\N{MINUS SIGN}($€£¥]*[.,]?\d[-+\d\s.,:/'eETZ%)€]*|[-+]?inf")
DATE = re.compile(r" *(\d{1,4}([-/.])\d\d?\2\d\d|[12]\d{3}-\d\d$)")
TOTAL = re.compile(r"(grand )?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


class TextRow(NamedTuple):
    line: int
    cells: list[str]


class Evidence(NamedTuple):
    """How many of a row's cells speak for its being data, and for its being a header."""

    figures: int  # for data: numbers or dates, in columns of numbers or dates
    familiar: int  # for data: text that recurs in its column
    words: int  # for a header: text, in columns of numbers or dates
    novel: int  # for a header: text that never recurs, in columns of few values


class ColumnProfile:
    """What each column of some sample rows usually holds."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.repeats = Counter(map(tuple, rows))
        self._rows, self.numeric = rows, []
        self.values = cache(self._values)
        # A column is judged by the lower half of the sample, which has no titles or headers.
        count = min(max(SAMPLE_CELLS // 25 // len(rows[0]), 8), 50)
        for column in zip(*rows[len(rows) // 2 :][-count:], strict=True):
            cells = [cell for cell in map(str.strip, column) if cell.lower() not in NO_NUMBER]
            self.numeric.append(2 * sum(map(_is_number_like, cells)) > len(cells))

    def _values(self, position: int) -> Counter[str]:
        return Counter(row[position].strip() for row in self._rows)

    def _holds_plain_numbers(self, position: int) -> bool:
        last = _as_numbers([row[position] for row in self._rows[-5:]])
        return bool(np.isfinite(last).mean() >= 0.5)

    def weigh(self, row: list[str]) -> Evidence:
        counts: Counter[str] = Counter()
        own = self.repeats[tuple(row)]  # copies of a header do not make its cells familiar
        for at, (cell, numeric) in enumerate(zip(row, self.numeric, strict=True)):
            if (cell := cell.strip()).lower() in NO_NUMBER:
                continue
            if numeric:
                # A date above plain numbers names their column.
                heading = DATE.match(cell) and self._holds_plain_numbers(at)
                counts["figures" if _is_number_like(cell) and not heading else "words"] += 1
            elif (values := self.values(at))[cell] > own:
                counts["familiar"] += 1
            elif 4 * len(values) <= values.total():
                counts["novel"] += 1
        return Evidence(*(counts[field] for field in Evidence._fields))


def _is_number_like(cell: str) -> bool:
    return NUMBER_LIKE.fullmatch(cell) is not None


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def with_row_names(head: list[TextRow], for_prediction: bool, notes: list[str]) -> list[TextRow]:
    """Adds a name to the header if the first column holds row names, which R leaves unnamed."""
    header, rows = head[0].cells, [row.cells for row in head[1:]]
    whole = [row for row in rows if len(row) == len(header) + 1]
    all_names = all(map(str.strip, header)) and not any(map(_is_number_like, header))
    if 2 * len(whole) <= len(rows) or not all_names:
        return head
    names = [row[0].strip() for row in whole]
    measured = any(_is_number_like(name) and not name.isdecimal() for name in names)
    if measured or len(set(names)) < len(names) or not any(row[-1].strip() for row in whole):
        return head
    if len(header) == 1 and (" " in header[0] or not all(map(str.isdecimal, names))):
        return head  # a title above two columns
    if for_prediction and len(names) < MANY_ROWS and all(map(str.isdecimal, names)):
        # A few rows with a cell too many may look numbered by chance. R's row numbers ascend.
        numbers = list(map(float, names))
        if len(names) < FEW_ROWS or numbers != sorted(numbers):
            return head
    notes.append(f"The header has one name fewer than the rows, so {ROW_NAMES!r} names the first.")
    return [TextRow(head[0].line, [ROW_NAMES, *header]), *head[1:]]


def find_header(
    head: list[TextRow], width: int, choice: str, known: set[str], notes: list[str]
) -> tuple[list[str] | None, list[TextRow]]:
    """The header's `width` cells, or None, and the data rows among the first rows, `head`.

    `choice` is the value of --header. `known` has the `name_key` of each expected column.
    """
    rows = [row.cells for row in head if len(row.cells) == width]
    rows = rows[: max(2 * TITLE_ROWS, SAMPLE_CELLS // width)]
    # Some programs end the data rows with a separator but not the header, or the reverse.
    used = next(i + 1 for i in reversed(range(width)) if any(r[i].strip() for r in rows[-50:]))
    top = [
        TextRow(line, (cells + [""] * width)[:width])
        if len(cells) >= used and not _filled(cells[width:])
        else TextRow(line, cells)
        for line, cells in head[:TITLE_ROWS]
    ]
    profile = ColumnProfile(rows)

    candidates: list[int] = []
    for position, row in enumerate(top if choice != "no" else []):
        if len(row.cells) != width or 2 * len(_filled(row.cells)) <= used:
            continue
        first = not candidates
        if not ((first and choice == "yes") or _is_header(row, profile, known, first)):
            break
        candidates.append(position)

    if candidates:
        # The header is the most varied candidate: group names above it and units below repeat.
        at = max(candidates, key=lambda position: len(set(_filled(top[position].cells))))
        header, titles, body = top[at].cells, head[:at], head[at + 1 :]
        if body and _is_unit_row(body[0], profile):
            notes.append(f"Skipped line {body[0].line}, which looks like units below the header.")
            body = body[1:]
    else:
        at = next((i for i, row in enumerate(head) if not _is_title(row, width)), 0)
        header, titles, body = None, head[:at], head[at:]
        if titles and choice != "no":
            _reject_misfit_header(titles[-1], width)
    if titles:
        notes.append(
            f"Skipped {lines(row.line for row in titles)} above the table, starting "
            f"{shorten(_filled(titles[0].cells)[0])!r}."
        )
    return header, body


def _is_header(row: TextRow, profile: ColumnProfile, known: set[str], first: bool) -> bool:
    """Whether `row` could name the columns. `first` is false if a row above it could too."""
    cells = _filled(row.cells)
    seen = profile.weigh(row.cells)
    if not first:
        return not seen.figures and not seen.familiar and bool(seen.words or seen.novel)
    matches = len(known & {name_key(cell) for cell in cells if not _is_number_like(cell)})
    if 2 * matches > min(len(known), len(cells)) and not seen.familiar:
        return True
    numbers = [cell for cell in cells if _is_number_like(cell)]
    if len(numbers) == len(cells) and _are_known_names(cells, profile, known):
        return True
    if len(numbers) >= 3 and numbers == [str(index) for index in range(len(numbers))]:
        # pandas names unnamed columns 0, 1, 2. A short run that recurs below is data, though.
        last = row.cells.index(numbers[-1]) if numbers[-1] in row.cells else -1
        if len(numbers) >= 6 or profile.values(last)[numbers[-1]] == 1:
            return True
    if seen.words and seen.words >= seen.figures + seen.familiar:
        return True
    if not seen.figures:
        return seen.novel > seen.familiar or not seen.familiar
    if (seen.words or seen.novel or _is_axis(row.cells, profile)) and not seen.familiar:
        raise DataError(
            f"line {row.line} ({listing(cells, 6)}) could be column names or data. Say which "
            "with --header yes or --header no."
        )
    return False


def _are_known_names(numbers: list[str], profile: ColumnProfile, known: set[str]) -> bool:
    """Whether a row of numbers, such as years, has the names that the caller expects."""
    found = known & set(map(name_key, numbers))
    if len(set(numbers)) < len(numbers) or 2 * len(found) <= len(known):
        return False
    columns = map(profile.values, range(len(profile.numeric)))
    return len(found) > 1 or sum(values[name] for values in columns for name in found) == 1


def _is_axis(row: list[str], profile: ColumnProfile) -> bool:
    """Whether a row is sorted, as years or wavelengths are, and unlike the rows below it."""
    numbers = _as_numbers(row)
    steps = np.diff(numbers)
    if len(row) < 3 or len(profile.repeats) <= 5 or not ((steps > 0).all() or (steps < 0).all()):
        return False
    others = np.array([_as_numbers(other) for other in profile.repeats if list(other) != row])
    too_even = not np.ptp(steps) and (len(row) >= 6 or numbers.min() >= FIRST_YEAR)
    if too_even and (np.ptp(np.diff(others), axis=1) != 0).all():
        return True
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    outside = (numbers < low - (high - low) / 2) | (numbers > high + (high - low) / 2)
    return bool(outside.mean() > 0.5)


def _as_numbers(row: Sequence[str]) -> np.ndarray:
    cells = (cell.strip().replace(",", ".") for cell in row)
    return np.array([float(c) if re.fullmatch(r"-?\d+(\.\d+)?", c) else np.nan for c in cells])


def _is_unit_row(row: TextRow, profile: ColumnProfile) -> bool:
    if len(row.cells) != len(profile.numeric) or not any(profile.numeric):
        return False
    seen = profile.weigh(row.cells)
    return not seen.figures and not seen.familiar and (seen.words > 0 or not seen.novel)


def _is_title(row: TextRow, width: int) -> bool:
    cells = _filled(row.cells)
    return len(row.cells) != width or (len(cells) == 1 and not _is_number_like(cells[0]))


def _reject_misfit_header(row: TextRow, width: int) -> None:
    cells = _filled(row.cells)
    if len(cells) > max(1, width / 2) and not any(map(_is_number_like, cells)):
        raise DataError(
            f"line {row.line} looks like a header of {len(row.cells)} names, but the rows "
            f"have {width} cells. Name every column, check --separator, or skip the line with "
            "--header no."
        )


def drop_non_data(
    frame: pd.DataFrame, header: list[str] | None, notes: list[str], keep_lone: bool = False
) -> pd.DataFrame:
    """`frame` without repeated headers, titles between its rows, and a last row of totals.

    With `keep_lone`, a row with one filled cell is data, unless a repeated header follows it.
    """
    headings: pd.Index = frame.index[:0]
    if header is not None:
        names = {at: name.strip(PADDING).lower() for at, name in enumerate(header)}
        if (repeats := _rows_holding(frame, names, np.arange(len(frame)))).size:
            notes.append(f"Skipped the repeated header on {lines(frame.index[repeats])}.")
            headings = frame.index[repeats - 1]
            frame = frame.drop(frame.index[repeats])

    if frame.shape[1] > 3:
        rows = np.flatnonzero(frame.index.isin(headings)) if keep_lone else np.arange(len(frame))
        alone = frame[0].iloc[
            _rows_holding(frame, dict.fromkeys(range(1, frame.shape[1]), ""), rows)
        ]
        counts = frame[0][frame[0].isin(alone)].value_counts()
        titles = [
            line
            for line, cell in alone.items()
            if counts[cell] == 1 and not _is_number_like(cell.strip())
        ]
        if titles:
            notes.append(f"Skipped {lines(titles)}, holding only a title or remark.")
            frame = frame.drop(titles)

    if len(frame) > 2:
        last = ((at, frame[at].iloc[-1]) for at in frame.columns)
        at, cell = next(((at, cell) for at, cell in last if cell.strip()), (0, ""))
        above = frame[at].iloc[:-1]
        if TOTAL.fullmatch(tidy(cell)) and category_key(cell) not in map(category_key, set(above)):
            notes.append(f"Skipped line {frame.index[-1]}, a summary row starting {cell!r}.")
            frame = frame.iloc[:-1]
    return frame


def _rows_holding(frame: pd.DataFrame, cells: Mapping[int, str], rows: np.ndarray) -> np.ndarray:
    """The positions among `rows` whose cells equal `cells`, by column, but for case and spaces."""
    for column, cell in cells.items():
        if not rows.size:
            break
        rows = rows[frame[column].iloc[rows].str.strip(PADDING).str.lower() == cell]
    return rows


def apply_header(frame: pd.DataFrame, header: list[str] | None, notes: list[str]) -> pd.DataFrame:
    """`frame` with distinct column names, less the nameless empty columns at its right edge."""
    names = [tidy(cell) for cell in header or [""] * frame.shape[1]]
    while len(names) > 1 and not names[-1] and frame[len(names) - 1].str.strip().eq("").all():
        names.pop()
    frame = frame.iloc[:, : len(names)] if len(names) < frame.shape[1] else frame
    if header is None:
        return frame
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes it
    return frame.set_axis(distinct_names(names, notes), axis="columns")


def distinct_names(names: list[str], notes: list[str]) -> list[str]:
    """Tidies `names`. An empty name becomes `column_3`, and a repeated one `name_3`."""
    names = [tidy(name) for name in names]
    given, taken = set(names), set()
    for position, name in enumerate(names):
        unique = name or f"column_{position + 1}"
        while unique in taken or (unique != name and unique in given):
            unique += f"_{position + 1}"
        if name and unique != name:
            notes.append(f"Column {position + 1} repeats the name {name!r}, so it is {unique!r}.")
        names[position] = unique
        taken.add(unique)
    return names
