"""Rows of text cells as a table, with the ragged ones accounted for."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa

from ...errors import DataError, counted, lines
from ...options import ReadOptions
from ...spelling import name_key
from . import header as layout
from . import limits
from .header import Record

SAMPLE_ROWS = 1000
BLOCK_CELLS = 1 << 20
BLOCK_ROWS = 4096  # more rows alive at once keep the garbage collector busy
RAGGED_SHARE = 0.05


def tabulate(
    records: Iterator[Record],
    separator: str | None,
    options: ReadOptions,
    known_names: Sequence[str],
    notes: list[str],
    keep_ragged: bool,
) -> pd.DataFrame:
    """The data rows among `records`, indexed by line. `separator` is what they were split at."""
    head = list(islice(records, SAMPLE_ROWS))
    if not head:
        raise DataError("the file is empty. Export or download it again.")
    head = layout.with_row_names(head, keep_ragged, notes)
    widths = Counter(len(record.cells) for record in head if len(record.cells) > 1)
    as_known = [*map(name_key, head[0].cells)] == [*map(name_key, known_names)]
    trailing = {tuple(record.cells[len(known_names) :]) for record in head[1:]} == {("",)}
    if keep_ragged and as_known and trailing:
        width = len(known_names) + 1
    elif keep_ragged and as_known:
        width = len(known_names)  # perhaps one: rows to predict for need no target
    elif not widths or 2 * widths.total() < len(head) - layout.TITLE_ROWS:
        raise DataError(
            f"its lines do not split at {separator!r}, and a table needs a target and another "
            "column. Give the character between cells with --separator."
            if separator
            else "most of its rows have one cell, and a table needs a target and another column."
        )
    else:
        width = widths.most_common(1)[0][0]
    header, body = layout.find_header(head, width, options.header, known_names, notes)
    frame, ragged = whole_rows(chain(body, records), width)
    fix = "Move stray cells off the sheet."
    if separator:
        fix = (
            f"Quote the cells that contain {separator!r} and keep empty ones, or give the right "
            "--separator."
        )
    note_ragged(ragged, len(frame), f"without the usual {width} cells", fix, notes, keep_ragged)
    frame = layout.drop_non_data(frame, header, notes, keep_lone=keep_ragged)
    frame = layout.name_columns(frame, header, notes)
    return with_empty_rows(frame, ragged) if keep_ragged else frame


def whole_rows(records: Iterable[Record], width: int) -> tuple[pd.DataFrame, list[int]]:
    """The records of `width` cells as strings, and the lines of the others."""
    records, blocks, numbers, ragged, rows = iter(records), [], [], [], 0
    while block := list(islice(records, min(BLOCK_CELLS // width + 1, BLOCK_ROWS))):
        limits.check_shape(rows := rows + len(block), width)
        ragged += [record.line for record in block if len(record.cells) != width]
        if whole := [record for record in block if len(record.cells) == width]:
            # Block by block, since Arrow holds a string in a fraction of Python's memory.
            starts, cells = zip(*whole, strict=True)
            blocks.append([pa.array(part, pa.large_string()) for part in zip(*cells, strict=True)])
            numbers.append(np.array(starts))
    if not blocks:
        held = f" with {width} cells; see {lines(ragged)}" if ragged else ""
        raise DataError(f"there is a header but no row of data{held}. Export the file again.")
    columns = [pa.chunked_array(pieces) for pieces in zip(*blocks, strict=True)]
    frame = pa.table(columns, [str(at) for at in range(width)]).to_pandas()
    frame.index, frame.columns = (
        pd.Index(np.concatenate(numbers), name="line"),
        pd.RangeIndex(width),
    )
    return frame, ragged


def note_ragged(
    ragged: list[int], others: int, fault: str, fix: str, notes: list[str], kept: bool
) -> None:
    """A few unreadable rows are reported. Many mean that the file is misread as a whole."""
    if not ragged:
        return
    problem = f"{counted(len(ragged), 'row')} {fault}, on {lines(ragged)}"
    if len(ragged) > max(3, RAGGED_SHARE * others):
        raise DataError(f"there are {problem}. {fix}")
    notes.append(f"Read as empty: {problem}." if kept else f"Skipped {problem}.")


def note_empty(empty: list[int], notes: list[str]) -> None:
    if empty:
        notes.append(f"Skipped the empty {lines(empty)}; no output row stands for an empty row.")


def with_empty_rows(frame: pd.DataFrame, ragged: list[int]) -> pd.DataFrame:
    """`frame`, of strings and indexed by line, with an empty row on each of the lines `ragged`."""
    if ragged:
        empty = pd.DataFrame("", pd.Index(ragged, name="line"), frame.columns, dtype="str")
        frame = pd.concat([frame, empty]).sort_index(kind="stable")
    frame.attrs["ragged"] = ragged
    return frame
