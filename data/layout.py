"""Which rows of a sheet of cells are the header, the data, and titles or totals around them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainalgo.data.errors import DataError, lines, listing, shorten
from trainalgo.data.spelling import NO_NUMBER, ROW_NAMES, category_key, name_key, tidy

TITLE_ROWS = 100  # how far down the header may be
SAMPLE_CELLS = 100_000
FIRST_YEAR = 1900
FIGURE = re.compile(r"[-+\N{MINUS SIGN}($€£]*[.,]?\d[-+\d\s.,:/'eETZ%)€]*|[-+]?inf")
TOTAL = re.compile(r"(grand )?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


class Record(NamedTuple):
    line: int
    cells: list[str]


class Evidence(NamedTuple):
    """How many of a row's cells speak for its being data, and for its being a header."""

    figures: int  # numbers or dates in columns of such
    familiar: int  # text that recurs in its column
    words: int  # text in columns of numbers or dates
    novel: int  # text that never recurs, in columns of few values


class Profile:
    """What each column of some sample rows usually holds."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.repeats = Counter(map(tuple, rows))
        self.values = [Counter(map(str.strip, column)) for column in zip(*rows, strict=True)]
        self.numeric = []
        # The lower half, because titles and headers are in the upper.
        for column in zip(*rows[len(rows) // 2 :][-50:], strict=True):
            cells = [cell for cell in map(str.strip, column) if cell.lower() not in NO_NUMBER]
            self.numeric.append(2 * sum(map(_is_figure, cells)) > len(cells))

    def weigh(self, row: list[str]) -> Evidence:
        counts: Counter[str] = Counter()
        own = self.repeats[tuple(row)]  # a header that is repeated does not vouch for itself
        for cell, numeric, values in zip(row, self.numeric, self.values, strict=True):
            if (cell := cell.strip()).lower() in NO_NUMBER:
                continue
            if numeric:
                counts["figures" if _is_figure(cell) else "words"] += 1
            elif values[cell] > own:
                counts["familiar"] += 1
            elif 4 * len(values) <= values.total():
                counts["novel"] += 1
        return Evidence(*(counts[field] for field in Evidence._fields))


def _is_figure(cell: str) -> bool:
    return FIGURE.fullmatch(cell) is not None


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def with_row_names(head: list[Record], notes: list[str]) -> list[Record]:
    """`head`, with a name for the first column if that has the rows' names, as R writes them."""
    header, rows = head[0].cells, [record.cells for record in head[1:]]
    whole = [row for row in rows if len(row) == len(header) + 1]
    if (
        2 * len(whole) <= len(rows)
        or not all(map(str.strip, header))
        or any(map(_is_figure, header))
    ):
        return head
    names = [row[0].strip() for row in whole]
    measured = any(_is_figure(name) and not name.isdecimal() for name in names)
    if measured or len(set(names)) < len(names) or not any(row[-1].strip() for row in whole):
        return head
    if len(header) == 1 and (" " in header[0] or not all(map(str.isdecimal, names))):
        return head  # a title above two columns
    notes.append(f"The header has one name fewer than the rows, so {ROW_NAMES!r} names the first.")
    return [Record(head[0].line, [ROW_NAMES, *header]), *head[1:]]


def find_header(
    head: list[Record], width: int, choice: str, known_names: Sequence[str], notes: list[str]
) -> tuple[list[str] | None, list[Record]]:
    """The header's `width` cells, if there is one, and the data rows among the records `head`."""
    rows = [record.cells for record in head if len(record.cells) == width]
    rows = rows[: max(2 * TITLE_ROWS, SAMPLE_CELLS // width)]
    known = {name_key(name) for name in known_names}
    # Some programs end the data rows with a separator but not the header, or the reverse.
    used = max(i + 1 for row in rows[-50:] for i, cell in enumerate(row) if cell.strip())
    top = [
        Record(line, (cells + [""] * width)[:width])
        if len(cells) >= used and not _filled(cells[width:])
        else Record(line, cells)
        for line, cells in head[:TITLE_ROWS]
    ]
    profile = Profile(rows)

    candidates: list[int] = []
    for position, record in enumerate(top if choice != "no" else []):
        if len(record.cells) != width or 2 * len(_filled(record.cells)) <= used:
            continue
        first = not candidates
        if not ((first and choice == "yes") or _names_columns(record, profile, known, first)):
            break
        candidates.append(position)

    if candidates:
        # Group names above the header and units below it are both less varied than it is.
        at = max(candidates, key=lambda position: len(set(_filled(top[position].cells))))
        header, titles, body = top[at].cells, head[:at], head[at + 1 :]
        if body and _is_units(body[0], profile):
            notes.append(f"Skipped line {body[0].line}, which looks like units below the header.")
            body = body[1:]
    else:
        at = next((i for i, record in enumerate(head) if not _is_title(record, width)), 0)
        header, titles, body = None, head[:at], head[at:]
        if titles and choice != "no":
            _reject_misfit_header(titles[-1], width)
    if titles:
        notes.append(
            f"Skipped {lines(record.line for record in titles)} above the table, starting "
            f"{shorten(_filled(titles[0].cells)[0])!r}."
        )
    return header, body


def _names_columns(record: Record, profile: Profile, known: set[str], first: bool) -> bool:
    cells = _filled(record.cells)
    seen = profile.weigh(record.cells)
    if not first:
        return not seen.figures and not seen.familiar and bool(seen.words or seen.novel)
    matches = len(known & {name_key(cell) for cell in cells if not _is_figure(cell)})
    if 2 * matches > min(len(known), len(cells)) and not seen.familiar:
        return True
    numbers = [cell for cell in cells if _is_figure(cell)]
    if len(numbers) == len(cells) and _is_known(cells, profile, known):
        return True
    if len(numbers) >= 3 and numbers == [str(index) for index in range(len(numbers))]:
        # What pandas writes for unnamed columns, unless the other rows look just the same.
        last = record.cells.index(numbers[-1]) if numbers[-1] in record.cells else -1
        if len(numbers) >= 6 or profile.values[last][numbers[-1]] == 1:
            return True
    if seen.words and seen.words >= seen.figures + seen.familiar:
        return True
    if not seen.figures:
        return seen.novel > seen.familiar or not seen.familiar
    if (seen.words or seen.novel or _is_scale(record.cells, profile)) and not seen.familiar:
        raise DataError(
            f"line {record.line} ({listing(cells, 6)}) could be column names or data. Say which "
            "with --header yes or --header no."
        )
    return False


def _is_known(numbers: list[str], profile: Profile, known: set[str]) -> bool:
    """Whether a row of numbers, such as years, has the names that the caller expects."""
    found = known & set(map(name_key, numbers))
    if len(set(numbers)) < len(numbers) or 2 * len(found) <= len(known):
        return False
    return len(found) > 1 or sum(values[name] for name in found for values in profile.values) == 1


def _is_scale(row: list[str], profile: Profile) -> bool:
    """Whether a row runs in order, as years or wavelengths do, unlike the values below it."""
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


def _is_units(record: Record, profile: Profile) -> bool:
    if len(record.cells) != len(profile.numeric) or not any(profile.numeric):
        return False
    seen = profile.weigh(record.cells)
    return not seen.figures and not seen.familiar and (seen.words > 0 or not seen.novel)


def _is_title(record: Record, width: int) -> bool:
    cells = _filled(record.cells)
    return len(record.cells) != width or (len(cells) == 1 and not _is_figure(cells[0]))


def _reject_misfit_header(record: Record, width: int) -> None:
    cells = _filled(record.cells)
    if len(cells) > max(1, width / 2) and not any(map(_is_figure, cells)):
        raise DataError(
            f"line {record.line} looks like a header of {len(record.cells)} names, but the rows "
            f"have {width} cells. Name every column, check --separator, or skip the line with "
            "--header no."
        )


def drop_non_data(
    frame: pd.DataFrame, header: list[str] | None, notes: list[str], keep_lone: bool = False
) -> pd.DataFrame:
    """`frame` without repeated headers, a row of totals and titles.

    With `keep_lone`, a row with one cell is data, unless a repeated header follows it.
    """
    headings: Any = frame.index[:0]
    if header is not None:
        repeats = frame
        for column, name in zip(frame.columns, header, strict=True):
            cells = repeats[column].str.strip(" \t\ufeff").str.lower()
            repeats = repeats[cells == name.strip(" \t").lower()]
            if repeats.empty:
                break
        else:
            notes.append(f"Skipped the repeated header on {lines(repeats.index)}.")
            headings = frame.index[frame.index.get_indexer(repeats.index) - 1]
            frame = frame.drop(repeats.index)

    if frame.shape[1] > 3:
        alone = frame[frame.index.isin(headings)] if keep_lone else frame
        for column in frame.columns[1:]:
            if not alone.empty:
                alone = alone[alone[column].str.strip() == ""]
        counts = frame[0][frame[0].isin(alone[0])].value_counts()
        titles = [
            line
            for line, cell in alone[0].items()
            if counts[cell] == 1 and not _is_figure(cell.strip())
        ]
        if titles:
            notes.append(f"Skipped {lines(titles)}, holding only a title or remark.")
            frame = frame.drop(titles)

    if len(frame) > 2:
        at, cell = next(((i, c) for i, c in enumerate(frame.iloc[-1]) if c.strip()), (0, ""))
        above = frame[at].iloc[:-1].unique()
        if TOTAL.fullmatch(tidy(cell)) and category_key(cell) not in map(category_key, above):
            notes.append(f"Skipped line {frame.index[-1]}, a summary row starting {cell!r}.")
            frame = frame.iloc[:-1]
    return frame


def name_columns(frame: pd.DataFrame, header: list[str] | None, notes: list[str]) -> pd.DataFrame:
    """`frame` with distinct column names, less the nameless empty columns at its right edge."""
    names = [tidy(cell) for cell in header or [""] * frame.shape[1]]
    while len(names) > 1 and not names[-1] and frame[len(names) - 1].str.strip().eq("").all():
        names.pop()
    frame = frame.iloc[:, : len(names)]
    if header is None:
        return frame
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes it
    return frame.set_axis(distinct_names(names, notes), axis="columns")


def distinct_names(names: list[str], notes: list[str]) -> list[str]:
    """`names` tidied, with a position in place of an empty one and after a repeated one."""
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
