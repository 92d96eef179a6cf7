"""`Table`, which parsers return, and building one from rows of text cells."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ...errors import DataError, counted, lines
from ...options import ReadOptions
from ...spelling import name_key
from . import header, limits
from .header import TextRow

SAMPLE_ROWS = 1000
BLOCK_CELLS = 1 << 20
BLOCK_ROWS = 4096  # more rows alive at once keep the garbage collector busy
MAX_RAGGED_SHARE = 0.05
EMPTY_FILE = "the file is empty. Export or download it again."


class ParseRequest(NamedTuple):
    """The arguments of `detect.parse_table` that every parser shares."""

    options: ReadOptions
    known_names: Sequence[str]
    keep_ragged: bool

    @property
    def known_keys(self) -> set[str]:
        return set(map(name_key, self.known_names))


class Table(NamedTuple):
    """The data rows of a file or DataFrame. A row is ragged if it has too few or too many cells.

    The `frame` is indexed by line, or by position if there are no lines. Its columns are text, or
    numbers or categories where the file says so. Without a header they are labelled 0, 1 and so on.
    """

    frame: pd.DataFrame
    ragged: Sequence[int] = ()  # the index of each unreadable row that is kept with empty cells
    not_missing: tuple[str, ...] = ()  # declared categories that look missing, such as "none"
    source: Path = Path()  # the file, or for a DataFrame the name of the argument that gave it
    named: bool = True  # whether it has a header

    @property
    def readable(self) -> np.ndarray:
        """Which rows are not ragged: bool `[rows]`."""
        return ~self.frame.index.isin(self.ragged)


def tabulate(
    rows: Iterator[TextRow], separator: str | None, request: ParseRequest, notes: list[str]
) -> Table:
    """The data among `rows`, indexed by line. `separator` is what they were split at, if any."""
    head, keep_ragged = list(islice(rows, SAMPLE_ROWS)), request.keep_ragged
    if not head:
        raise DataError(EMPTY_FILE)
    head = header.with_row_names(head, keep_ragged, notes)
    width = _usual_width(head, separator, request)
    names, body = header.find_header(head, width, request.options.header, request.known_keys, notes)
    frame, ragged = rows_of_width(chain(body, rows), width)
    fix = "Move stray cells off the sheet."
    if separator:
        fix = (
            f"Quote the cells that contain {separator!r} and keep empty ones, or give the right "
            "--separator."
        )
    note_ragged(ragged, len(frame), f"without the usual {width} cells", fix, notes, keep_ragged)
    frame = header.drop_non_data(frame, names, notes, keep_lone=keep_ragged)
    frame = header.apply_header(frame, names, notes)
    return with_empty_rows(frame, ragged if keep_ragged else [])


def _usual_width(head: list[TextRow], separator: str | None, request: ParseRequest) -> int:
    """The number of cells in a row of the table that starts with `head`."""
    known = [*map(name_key, request.known_names)]
    if request.keep_ragged and [*map(name_key, head[0].cells)] == known:
        # A header of the known names sets the width, even to 1: new rows need no target.
        ends_in_separator = {tuple(row.cells[len(known) :]) for row in head[1:]} == {("",)}
        return len(known) + ends_in_separator
    widths = Counter(len(row.cells) for row in head if len(row.cells) > 1)
    if not widths or 2 * widths.total() < len(head) - header.TITLE_ROWS:
        raise DataError(
            f"its lines do not split at {separator!r}, and a table needs a target and another "
            "column. Give the character between cells with --separator."
            if separator
            else "most of its rows have one cell, and a table needs a target and another column."
        )
    return widths.most_common(1)[0][0]


def rows_of_width(rows: Iterable[TextRow], width: int) -> tuple[pd.DataFrame, list[int]]:
    """The rows of `width` cells as a frame of strings, and the lines of the other rows."""
    rows, blocks, numbers, ragged, count = iter(rows), [], [], [], 0
    while block := list(islice(rows, min(BLOCK_CELLS // width + 1, BLOCK_ROWS))):
        limits.check_shape(count := count + len(block), width)
        ragged += [row.line for row in block if len(row.cells) != width]
        if whole := [row for row in block if len(row.cells) == width]:
            # Each block moves to Arrow, which holds a string in a fraction of Python's memory.
            starts, cells = zip(*whole, strict=True)
            blocks.append([pa.array(part, pa.large_string()) for part in zip(*cells, strict=True)])
            numbers.append(np.array(starts))
    if not blocks:
        held = f" with {width} cells; see {lines(ragged)}" if ragged else ""
        raise DataError(f"there is a header but no row of data{held}. Export the file again.")
    columns = [pa.chunked_array(pieces) for pieces in zip(*blocks, strict=True)]
    frame = pa.table(columns, [str(at) for at in range(width)]).to_pandas()
    frame.index = pd.Index(np.concatenate(numbers), name="line")
    frame.columns = pd.RangeIndex(width)
    return frame, ragged


def note_ragged(
    ragged: list[int], others: int, fault: str, fix: str, notes: list[str], kept: bool
) -> None:
    """Notes a few unreadable rows, but raises for many, which mean that the file is misread."""
    if not ragged:
        return
    problem = f"{counted(len(ragged), 'row')} {fault}, on {lines(ragged)}"
    if len(ragged) > max(3, MAX_RAGGED_SHARE * others):
        raise DataError(f"there are {problem}. {fix}")
    notes.append(f"Read as empty: {problem}." if kept else f"Skipped {problem}.")


def note_empty(empty: list[int], notes: list[str]) -> None:
    if empty:
        notes.append(f"Skipped the empty {lines(empty)}; no output row stands for an empty row.")


def with_empty_rows(frame: pd.DataFrame, ragged: list[int]) -> Table:
    """`frame`, of strings and indexed by line, with an empty row on each of the lines `ragged`."""
    if ragged:
        empty = pd.DataFrame("", pd.Index(ragged, name="line"), frame.columns, dtype="str")
        frame = pd.concat([frame, empty]).sort_index(kind="stable")
    return Table(frame, ragged)
