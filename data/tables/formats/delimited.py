"""Delimited text as a table of strings: separator and quoting."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pandas as pd

from ...errors import DataError, lines
from ...files.reading import decode as decode
from ...options import ReadOptions
from . import limits
from .header import Record
from .rows import SAMPLE_ROWS, note_empty, tabulate

# In order of preference: a semicolon file has commas in its numbers, seldom the reverse.
SEPARATORS = ("\t", ";", ",", "|")
SAMPLE_CHARACTERS = 1 << 20


def read_delimited(
    text: str, options: ReadOptions, known_names: Sequence[str], notes: list[str], keep_ragged: bool
) -> pd.DataFrame:
    """The data rows of `text` as strings; see `read_table`."""
    with _long_cells():
        separator = options.separator or _detect_separator(text[:SAMPLE_CHARACTERS])
        # Strict quoting first: a lenient reader lets one stray quote swallow the rows after it.
        for strict in (True, False):
            found: list[str] = []
            try:
                records = _records(
                    text, separator, strict, found, len(known_names) if keep_ragged else None
                )
                frame = tabulate(records, separator, options, known_names, found, keep_ragged)
            except csv.Error:
                continue
            notes.extend(found)
            break
    return frame


@contextmanager
def _long_cells() -> Iterator[None]:
    previous = csv.field_size_limit(limits.MAX_CELL_CHARACTERS)  # it is the whole process's
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def text_lines(text: str) -> Iterator[str]:
    # io.StringIO would copy the text at four bytes a character.
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="")


def _detect_separator(sample: str) -> str:
    """The separator that gives most rows the same number of cells, from the earliest row on."""
    if declared := re.match(r'"?sep=(.)"?[\r\n]', sample):
        return declared[1]
    sample_lines = [line for line in islice(text_lines(sample), SAMPLE_ROWS) if line.strip()]
    fits = {}
    for separator in (*SEPARATORS, " "):
        try:
            rows = csv.reader(sample_lines, delimiter=separator, skipinitialspace=True)
            widths = [len(row) for row in rows]
        except csv.Error:
            continue
        if split := Counter(width for width in widths if width > 1):
            width, count = split.most_common(1)[0]
            fits[separator] = count / len(widths), widths.index(width)
    if any(share >= 0.5 for separator, (share, _) in fits.items() if separator != " "):
        fits.pop(" ", None)  # spaces also occur within cells and after other separators
    best = max((share for share, _ in fits.values()), default=0)
    close = [separator for separator, (share, _) in fits.items() if share >= best - 0.1]
    return min(close, key=lambda separator: fits[separator][1], default=",")


def _records(
    text: str, separator: str, strict: bool, notes: list[str], inputs: int | None
) -> Iterator[Record]:
    """The rows that hold anything, each with the line on which it starts.

    `inputs` is the number of columns that a model reads, if these are rows to predict for.
    """
    # Tab-separated text is often written with no quoting, so its quotes are part of the text.
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and not strict else csv.QUOTE_MINIMAL
    source = _checked_lines(text, separator)
    reader = csv.reader(
        source, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
    line, spanning, empty = 1, [], []
    try:
        for cells in reader:
            if reader.line_num > line:
                if not strict:
                    raise csv.Error("a quote is not closed on its line")
                spanning.append(line)
            limits.check_shape(1, len(cells))
            # In a table of one column, "" is how a missing value is written.
            if any(map(str.strip, cells)) or (inputs == len(cells) == 1 and line > 1):
                yield Record(line, cells)
            elif cells and inputs is not None:
                empty.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise
        if "field limit" in str(error) and reader.line_num == line:
            raise limits.long_cell(f"line {line}") from None
        raise DataError(
            f"line {line} cannot be split into cells: {error}. Close or remove any stray quote "
            "there, and check --separator."
        ) from None
    note_empty(empty, notes)
    if spanning:
        notes.append(f"A quoted cell continues over a line break on {lines(spanning)}.")
    if quoting == csv.QUOTE_NONE:
        notes.append("Its quotes do not pair up, so they are read as ordinary characters.")


def _checked_lines(text: str, separator: str) -> Iterator[str]:
    """A line with more separators than even a quoted cell explains is refused unsplit."""
    most = limits.MAX_COLUMNS + limits.MAX_CELL_CHARACTERS
    for line in text_lines(text):
        if len(line) > most and (count := line.count(separator)) > most:
            limits.check_shape(1, count + 1)
        yield line.strip() if separator == " " else line
