"""Delimited text as a table of strings: encoding, separator, quoting and ragged rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from trainalgo.data import layout
from trainalgo.data.errors import DataError, counted, lines
from trainalgo.data.files import read_bytes
from trainalgo.data.layout import Record
from trainalgo.data.options import ReadOptions

# In order of preference: a semicolon file has commas in its numbers, seldom the reverse.
SEPARATORS = ("\t", ";", ",", "|")
# A few accents cannot tell one single-byte code page from another, so only the commonest is tried.
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 1 << 20
BLOCK_CELLS = 1 << 20
RAGGED_SHARE = 0.05


def read_delimited(
    path: Path, options: ReadOptions, known_names: Sequence[str], notes: list[str]
) -> pd.DataFrame:
    """The data rows of a file as strings, indexed by line number.

    A row that holds `known_names` is taken as the header. Without a header, the columns are
    labelled 0, 1 and so on. Whatever is skipped or guessed is appended to `notes`.
    """
    text = _decode(path, options.encoding, notes)
    separator = options.separator or _detect_separator(text[:SAMPLE_CHARACTERS])
    # Strict quoting first: a lenient reader lets one stray quote swallow the rows after it.
    for strict in (True, False):
        found: list[str] = []
        try:
            records = _records(text, separator, strict, found)
            frame = _tabulate(records, separator, options, known_names, found)
        except csv.Error:
            continue
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        notes.extend(f"{path.name}: {note}" for note in found)
        break
    return frame


def _decode(path: Path, encoding: str | None, notes: list[str]) -> str:
    content = read_bytes(path)
    if encoding is None:
        # The default threshold suits prose, and takes a table's digits and symbols for noise.
        match = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=1).best()
        if match is None:
            raise DataError(
                f"{path} is not Unicode or Western European text. If it is a text table, name its "
                "encoding, as in --encoding cp1251; otherwise export it as CSV."
            )
        encoding = match.encoding
        if not encoding.startswith(("ascii", "utf")):
            notes.append(f"{path.name}: Read as {encoding} text (--encoding overrides this).")
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}: line {line} has {content[error.start : error.end]!r}, which is not "
            f"{encoding} text. Give the right --encoding."
        ) from None


def _lines(text: str) -> Iterator[str]:
    # io.StringIO would copy the text at four bytes a character.
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="")


def _detect_separator(sample: str) -> str:
    """The separator that gives most rows the same number of cells, from the earliest row on."""
    if declared := re.match(r'"?sep=(.)"?[\r\n]', sample):
        return declared[1]
    sample_lines = [line for line in islice(_lines(sample), SAMPLE_ROWS) if line.strip()]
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


def _records(text: str, separator: str, strict: bool, notes: list[str]) -> Iterator[Record]:
    """The rows that hold anything, each with the line on which it starts."""
    # Tab-separated text is often written with no quoting, so its quotes are part of the text.
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and not strict else csv.QUOTE_MINIMAL
    source = (line.strip() for line in _lines(text)) if separator == " " else _lines(text)
    reader = csv.reader(
        source, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
    line, spanning = 1, []
    try:
        for cells in reader:
            if reader.line_num > line:
                if not strict:
                    raise csv.Error("a quote is not closed on its line")
                spanning.append(line)
            if any(map(str.strip, cells)):
                yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise
        raise DataError(
            f"line {line} cannot be split into cells: {error}. Close or remove any stray quote "
            "there, and check --separator."
        ) from None
    if spanning:
        notes.append(f"A quoted cell continues over a line break on {lines(spanning)}.")
    if quoting == csv.QUOTE_NONE:
        notes.append("Its quotes do not pair up, so they are read as ordinary characters.")


def _tabulate(
    records: Iterator[Record],
    separator: str,
    options: ReadOptions,
    known_names: Sequence[str],
    notes: list[str],
) -> pd.DataFrame:
    head = list(islice(records, SAMPLE_ROWS))
    if not head:
        raise DataError("the file is empty. Export or download it again.")
    widths = Counter(len(record.cells) for record in head if len(record.cells) > 1)
    if not widths or 2 * widths.total() < len(head) - layout.TITLE_ROWS:
        raise DataError(
            f"its lines do not split at {separator!r}, and a table needs a target and another "
            "column. Give the character between cells with --separator."
        )
    width = widths.most_common(1)[0][0]
    header, body = layout.find_header(head, width, options.header, known_names, notes)

    blocks, ragged = [], []
    while body:
        ragged += [record.line for record in body if len(record.cells) != width]
        if whole := [record for record in body if len(record.cells) == width]:
            # Block by block, since Arrow holds a string in a fraction of Python's memory.
            numbers, cells = zip(*whole, strict=True)
            blocks.append(pd.DataFrame(list(cells), pd.Index(numbers, name="line"), dtype="str"))
        body = list(islice(records, BLOCK_CELLS // width + 1))
    if not blocks:
        raise DataError("there is a header but no row of data. Export the file again.")
    frame = pd.concat(blocks)
    if ragged:
        problem = (
            f"{counted(len(ragged), 'row')} without the usual {width} cells, on {lines(ragged)}"
        )
        if len(ragged) > max(3, RAGGED_SHARE * len(frame)):
            raise DataError(
                f"there are {problem}. Quote the cells that contain {separator!r} and keep empty "
                "ones, or give the right --separator."
            )
        notes.append(f"Skipped {problem}.")
    return layout.name_columns(layout.drop_non_data(frame, header, notes), header, notes)
