"""CSV and other delimited text: detects the separator, and splits lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from ...errors import DataError, lines
from ...files.reading import text_lines
from . import limits
from .header import TextRow
from .rows import SAMPLE_ROWS, ParseRequest, Table, note_empty, tabulate

# In order of preference: a semicolon file has commas in its numbers, seldom the reverse.
SEPARATORS = ("\t", ";", ",", "|")
SAMPLE_CHARACTERS = 1 << 20


def read_delimited(text: str, request: ParseRequest, notes: list[str]) -> Table:
    """The data rows of `text`, as strings."""

    def parse(strict: bool) -> Table:
        found: list[str] = []
        table = tabulate(_split(text, separator, strict, request, found), separator, request, found)
        notes.extend(found)
        return table

    previous_limit = csv.field_size_limit(limits.MAX_CELL_CHARACTERS)  # a process-wide setting
    try:
        separator = request.options.separator or _detect_separator(text[:SAMPLE_CHARACTERS])
        # Strict quoting first: a lenient reader lets one stray quote swallow the rows after it.
        with suppress(csv.Error):
            return parse(strict=True)
        return parse(strict=False)
    finally:
        csv.field_size_limit(previous_limit)


def _detect_separator(sample: str) -> str:
    """The separator that gives most rows the same number of cells, from the earliest row on."""
    if declared := re.match(r'"?sep=(.)"?[\r\n]', sample):
        return declared[1]
    sample_lines = [line for line in islice(text_lines(sample), SAMPLE_ROWS) if line.strip()]
    fits = {}  # by separator: the share of rows of the commonest width, and the first such row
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


def _split(
    text: str, separator: str, strict: bool, request: ParseRequest, notes: list[str]
) -> Iterator[TextRow]:
    """The rows that hold anything, each with the line on which it starts."""
    # Tab-separated text is often written with no quoting, so its quotes are part of the text.
    unquoted = separator == "\t" and not strict
    one_column = request.keep_ragged and len(request.known_names) == 1
    reader = csv.reader(
        _checked_lines(text, separator),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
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
            if any(map(str.strip, cells)) or (one_column and len(cells) == 1 and line > 1):
                yield TextRow(line, cells)
            elif cells and request.keep_ragged:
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
    if unquoted:
        notes.append("Its quotes do not pair up, so they are read as ordinary characters.")


def _checked_lines(text: str, separator: str) -> Iterator[str]:
    """The lines of `text`. One with far too many cells is refused before it is split in memory."""
    most = limits.MAX_COLUMNS + limits.MAX_CELL_CHARACTERS
    for line in text_lines(text):
        if len(line) > most and (count := line.count(separator)) > most:
            limits.check_shape(1, count + 1)
        yield line.strip() if separator == " " else line
