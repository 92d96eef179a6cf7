"""`read_table`: a file's format, told by its content, and the reader for it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from ...errors import DataError, listing
from ...files.reading import decode, read_bytes
from ...options import ReadOptions, flag
from .arff import read_arff
from .delimited import read_delimited
from .json_records import read_json
from .workbooks import read_workbook

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
ARROW_MARKS = (b"PAR1\x15", b"ARROW1\0", b"FEA1\0", b"\xff\xff\xff\xff")
WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"(?:[^"\\]|\\.)*+"\s*+:')
ARFF_START = re.compile(r"(?:\s*+%[^\r\n]*+)*+\s*+@(?:relation|attribute)\s", re.IGNORECASE)
MARKUP_START = re.compile(r"\s*+<(?:!doctype|html|\?xml|table|head)\b", re.IGNORECASE)
# Read as delimited text, these would give nonsense or a misleading message.
NOT_READ = {
    "an image": (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    "a NumPy archive": (".npz",),
    "a pickle, which could run any code": (".pkl", ".pickle"),
    "a tar archive": (".tar", ".tgz"),
    "a binary workbook": (".xlsb", ".numbers"),
    "a database": (".db", ".sqlite", ".sqlite3", ".duckdb"),
    "a file of another statistics program": (".dta", ".sav", ".sas7bdat", ".rds", ".rdata"),
}
# Of the options about files, those that each format has no use for.
UNUSED = {
    "delimited text": ("sheet",),
    "JSON": ("sheet", "separator"),
    "ARFF": ("sheet", "separator", "header"),
    "a workbook": ("separator", "encoding"),
    "Parquet or Feather": ("sheet", "separator", "encoding", "header"),
    "a DataFrame": ("sheet", "separator", "encoding", "header"),
}


def read_table(
    path: Path,
    options: ReadOptions,
    known_names: Sequence[str],
    notes: list[str],
    *,
    keep_ragged: bool = False,
) -> pd.DataFrame:
    """The data rows of a table file, indexed by line, or by position from 1 if it has no lines.

    Columns are text, or numbers or categories where the file says so. Without a header they are
    labelled 0, 1 and so on.

    Args:
        path: A table in any format that is read, compressed or not.
        options: Overrides for what would be guessed.
        known_names: Columns that the file should have. They tell which row is the header.
        notes: Whatever is skipped or guessed is appended.
        keep_ragged: Keeps a row that cannot be read in its place, with every cell empty, and
            lists such lines in `attrs["ragged"]`. A row with only its first cell filled is then
            data too, not a remark.
    """
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()
    for description, suffixes in NOT_READ.items():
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
    content = read_bytes(path)
    with about(path, notes) as found:
        if content.startswith(ARROW_MARKS):
            from .arrow import read_arrow  # Parquet is slow to import

            kind, frame = "Parquet or Feather", read_arrow(content, known_names, found)
        elif content.startswith(WORKBOOK_MARKS):
            kind = "a workbook"
            frame = read_workbook(content, options, known_names, found, keep_ragged)
        elif content and suffix in (".parquet", ".feather", ".arrow", ".xlsx", ".xlsm", ".ods"):
            raise DataError(
                "it is not the Parquet, Feather or workbook file that its name says. Download it "
                "again or, if it is text, rename it to .csv."
            )
        else:
            text = decode(content, options.encoding, found)
            del content
            kind, frame = _read_text(text, suffix, options, known_names, found, keep_ragged)
        note_unused(kind, options, found)
    if keep_ragged:
        frame.attrs.setdefault("ragged", [])
    return frame


def _read_text(
    text: str,
    suffix: str,
    options: ReadOptions,
    known_names: Sequence[str],
    notes: list[str],
    keep_ragged: bool,
) -> tuple[str, pd.DataFrame]:
    if MARKUP_START.match(text):
        raise DataError(
            "it is a web page or XML, not a table. Download the raw file, or export it as CSV."
        )
    if suffix == ".arff" or ARFF_START.match(text):
        return "ARFF", read_arff(text, notes, keep_ragged)
    if suffix in JSON_SUFFIXES or (options.separator is None and JSON_START.match(text)):
        return "JSON", read_json(text, options, known_names, notes, keep_ragged)
    return "delimited text", read_delimited(text, options, known_names, notes, keep_ragged)


def note_unused(kind: str, options: ReadOptions, notes: list[str]) -> None:
    """Not an error, since the option may be meant for the run's other file."""
    for name in UNUSED[kind]:
        if getattr(options, name) != getattr(ReadOptions, name):
            notes.append(f"{flag(name)} has no effect on {kind}.")


def has_header(frame: pd.DataFrame) -> bool:
    return isinstance(frame.columns[0], str)


def name_columns(frame: pd.DataFrame, notes: list[str]) -> bool:
    """Numbers the columns if they have no names, and tells whether they had."""
    if named := has_header(frame):
        return named
    frame.columns = pd.Index([f"column_{i + 1}" for i in range(frame.shape[1])])
    notes.append(
        f"No header, so the columns are column_1 to {frame.columns[-1]}. Line {frame.index[0]} "
        f"({listing(map(str, frame.iloc[0]), 4)}) is read as data; --header yes makes it names."
    )
    return named


@contextmanager
def about(path: Path, notes: list[str]) -> Iterator[list[str]]:
    """Puts the file's name on the errors and notes that arise within."""
    found: list[str] = []
    try:
        yield found
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    notes.extend(f"{path.name}: {note}" for note in found)
