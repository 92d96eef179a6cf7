"""`parse_table`: detects a table file's format from its content, and calls its parser."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ...errors import DataError, listing
from ...files.reading import about, content_suffix, decode, read_bytes
from ...options import ReadOptions, flag
from .arff import read_arff
from .delimited import read_delimited
from .json_records import read_json
from .rows import ParseRequest, Table
from .workbooks import read_workbook

ARROW_MAGIC = (b"PAR1\x15", b"ARROW1\0", b"FEA1\0", b"\xff\xff\xff\xff")
WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"(?:[^"\\]|\\.)*+"\s*+:')
ARFF_START = re.compile(r"(?:\s*+%[^\r\n]*+)*+\s*+@(?:relation|attribute)\s", re.IGNORECASE)
MARKUP_START = re.compile(r"\s*+<(?:!doctype|html|\?xml|table|head)\b", re.IGNORECASE)
# Refused by suffix, since parsing them as delimited text gives nonsense or a misleading error.
NOT_TABLES = {
    "an image": (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    "a NumPy archive": (".npz",),
    "a pickle, which could run any code": (".pkl", ".pickle"),
    "a tar archive": (".tar", ".tgz"),
    "a binary workbook": (".xlsb", ".numbers"),
    "a database": (".db", ".sqlite", ".sqlite3", ".duckdb"),
    "a file of another statistics program": (".dta", ".sav", ".sas7bdat", ".rds", ".rdata"),
}
# The fields of `ReadOptions` that have no effect on each format.
UNUSED_OPTIONS = {
    "delimited text": ("sheet",),
    "JSON": ("sheet", "separator"),
    "ARFF": ("sheet", "separator", "header"),
    "a workbook": ("separator", "encoding"),
    "Parquet or Feather": ("sheet", "separator", "encoding", "header"),
    "a DataFrame": ("sheet", "separator", "encoding", "header"),
}


def parse_table(
    path: Path,
    options: ReadOptions,
    known_names: Sequence[str],
    notes: list[str],
    *,
    keep_ragged: bool = False,
) -> Table:
    """Reads the data rows of a table file.

    Args:
        path: A table in any format that is read, compressed or not.
        options: Overrides for what would be guessed.
        known_names: Columns that the file should have. They tell which row is the header.
        notes: Whatever is skipped or guessed is appended.
        keep_ragged: For prediction, where each input row needs an output row. An unreadable row
            is kept in its place with every cell empty, and a row with only its first cell filled
            is data, not a remark.
    """
    suffix = content_suffix(path)
    for description, suffixes in NOT_TABLES.items():
        if suffix in suffixes:
            raise DataError(
                f"{path} is {description}, and is not read as a table; give a CSV file."
            )
    if suffix == ".npy":
        raise DataError(
            f"{path} is a NumPy file, not a table. To train on arrays, name a folder with "
            "features.npy and target.npy."
        )
    if "-ubyte" in path.name:
        raise DataError(f"{path} is one IDX file; name its folder, {path.parent}, instead.")
    content, request = read_bytes(path), ParseRequest(options, known_names, keep_ragged)
    with about(path, notes) as found:
        if content.startswith(ARROW_MAGIC):
            from .arrow import read_arrow  # Parquet is slow to import

            kind, table = "Parquet or Feather", Table(read_arrow(content, known_names, found))
        elif content.startswith(WORKBOOK_MAGIC):
            kind, table = "a workbook", read_workbook(content, request, found)
        elif content and suffix in (".parquet", ".feather", ".arrow", ".xlsx", ".xlsm", ".ods"):
            raise DataError(
                "it is not the Parquet, Feather or workbook file that its name says. Download it "
                "again or, if it is text, rename it to .csv."
            )
        else:
            text = decode(content, options.encoding, found)
            del content
            kind, table = _read_text(text, suffix, request, found)
        note_unused(kind, options, found)
    return table._replace(source=path, named=isinstance(table.frame.columns[0], str))


def _read_text(
    text: str, suffix: str, request: ParseRequest, notes: list[str]
) -> tuple[str, Table]:
    if MARKUP_START.match(text):
        raise DataError(
            "it is a web page or XML, not a table. Download the raw file, or export it as CSV."
        )
    if suffix == ".arff" or ARFF_START.match(text):
        return "ARFF", read_arff(text, request, notes)
    if suffix in JSON_SUFFIXES or (request.options.separator is None and JSON_START.match(text)):
        return "JSON", read_json(text, request, notes)
    return "delimited text", read_delimited(text, request, notes)


def note_unused(kind: str, options: ReadOptions, notes: list[str]) -> None:
    """Notes options that `kind` ignores. They are no error: they may be for the other file."""
    for name in UNUSED_OPTIONS[kind]:
        if getattr(options, name) != getattr(ReadOptions, name):
            notes.append(f"{flag(name)} has no effect on {kind}.")


def numbered_columns(count: int) -> tuple[str, ...]:
    """The names of the columns of a table without a header."""
    return tuple(f"column_{index + 1}" for index in range(count))


def name_columns(frame: pd.DataFrame, notes: list[str]) -> bool:
    """Names a headerless table's columns column_1 and so on. Returns whether it had a header."""
    if isinstance(frame.columns[0], str):
        return True
    frame.columns = pd.Index(numbered_columns(frame.shape[1]))
    notes.append(
        f"No header, so the columns are column_1 to {frame.columns[-1]}. Line {frame.index[0]} "
        f"({listing(map(str, frame.iloc[0]), 4)}) is read as data; --header yes makes it names."
    )
    return False
