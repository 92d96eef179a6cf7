"""The formats of the UCR and UEA time-series archives: `.ts`, and relational ARFF."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ..array_checks import FLOAT32_MAX
from ..errors import DataError, counted, lines, listing, shorten, suggestion
from ..files.reading import about, decode, read_bytes, text_lines
from ..spelling import MISSING, category_key
from ..tables.formats import arff
from .discovery import is_ts
from .series_arrays import Series, describe, trimmed

SWITCHES = ("timestamps", "missing", "univariate", "equallength", "classlabel", "targetlabel")
TAGS = (*SWITCHES, "problemname", "dimensions", "dimension", "serieslength", "data")
CHANNEL_END = re.compile(r":(?![^()]*\))")  # a time of day has colons too
POINT = re.compile(r"\(([^(),]*),([^(),]*)\)")
PADDING = " \t\r\n\xa0\0\x1a\u200b\ufeff"

Task = Literal["classification", "regression"] | None  # None for a file without labels
Parsed = tuple[list[Series], dict[int, str], Task]  # with the labels by line number


class Header(NamedTuple):
    stamped: bool
    task: Task
    classes: frozenset[str]  # the declared labels, as category keys
    channels: int | None
    length: int | None


def read_archive_file(
    path: Path, encoding: str | None, notes: list[str]
) -> tuple[list[Series], pd.Series, Task]:
    """Every series of a file, compressed or not; their labels, empty where none; and the task."""
    content = read_bytes(path)
    with about(path, notes) as found:
        if is_ts(path):
            series, labels, task = _parse_ts(text_lines(decode(content, encoding, found)), found)
        else:
            series, labels, task = _parse_arff(arff.content_lines(decode(content, encoding, found)))
        if not series:
            raise DataError("there is no series after @data. Download or export it again.")
        stamps = "" if series[0].times is None else ", with timestamps"
        found.append(f"{describe(series)}{stamps}.")
    return series, pd.Series(labels, dtype="str").rename_axis("line"), task


def _parse_arff(source: Iterator[tuple[int, str]]) -> Parsed:
    """Each row's inner table has a line for each channel. The last attribute is the label."""
    kinds = [attribute.kind for attribute in arff.read_header(source, relational=True)]
    if kinds.count("relational") != 1:
        raise DataError("it has several relational attributes. Keep the one with the series.")
    at, series, labels = kinds.index("relational"), list[Series](), {}
    label = max(set(range(len(kinds))) - {at}, default=None)
    for number, line in source:
        cells = arff.split_cells(line)
        try:
            if len(cells) != len(kinds):
                raise DataError(
                    f"has {counted(len(cells), 'cell')} for {len(kinds)} attributes. Put the "
                    "series in quotes; if the file is cut short, download it again."
                )
            rows = [row.split(",") for row in cells[at].splitlines() if row.strip()]
            channels = list(map(_parse_numbers, rows))
            expected = series[0].values.shape[1] if series else len(channels)
            if len(set(map(len, channels))) != 1 or len(channels) != expected:
                raise DataError(
                    "has channels that differ in length, or in number from the first row's. "
                    "Separate them with \\n, and write ? for a missing value."
                )
            series.append(trimmed(Series(np.stack(channels, 1))))
        except DataError as error:
            raise DataError(f"line {number} {error}") from None
        labels[number] = cells[label] if label is not None and category_key(cells[label]) else ""
    if label is None:
        return series, labels, None
    return series, labels, "regression" if kinds[label] == "numeric" else "classification"


def _parse_ts(source: Iterable[str], notes: list[str]) -> Parsed:
    stripped = ((number, line.strip(PADDING)) for number, line in enumerate(source, 1))
    rows = [(number, line) for number, line in stripped if line and line[0] not in "#%"]
    header, start = _read_header(rows, notes)
    series, labels = [], {}
    uneven, padded = [], []
    for number, line in rows[start:]:
        try:
            fields, labels[number] = _split(line, header)
            header = header._replace(channels=header.channels or len(fields))
            example, even = _read_series(fields, header)
            series.append(trimmed(example))
        except DataError as error:
            raise DataError(f"line {number} {error}") from None
        uneven += [] if even else [number]
        padded += [number] if len(series[-1].values) < len(example.values) else []
    if uneven:
        notes.append(f"Channels lack steps that others have on {lines(uneven)}.")
    if padded:
        notes.append(f"Missing values at the end are read as padding on {lines(padded)}.")
    return series, labels, header.task


def _read_header(rows: list[tuple[int, str]], notes: list[str]) -> tuple[Header, int]:
    """The header, and the position of the first series in `rows`."""
    if not rows:
        raise DataError("the file is empty. Download or export it again.")
    tags: dict[str, list[str]] = {}
    for position, (number, line) in enumerate(rows):  # noqa: B007 (used after the loop)
        if not line.startswith("@"):
            raise DataError(
                f"line {number} ({shorten(line, 30)!r}) comes before @data, where a .ts file has "
                "only @tags and # comments. Add the header, or start the line with #."
            )
        tag, *words = line[1:].split() or [""]
        tag, first = tag.lower(), words[0].lower() if words else ""
        if tag == "data":
            break
        if tag in SWITCHES and first not in ("true", "false"):
            raise DataError(f"line {number} is {shorten(line)!r}; put true or false after the tag.")
        if tag in ("dimensions", "dimension", "serieslength") and not re.match(r"-?\d+$", first):
            raise DataError(f"line {number} is {shorten(line)!r}; put a whole number after it.")
        if tag not in TAGS:
            notes.append(f"Ignored the tag @{tag} on line {number}.{suggestion(tag, TAGS)}")
        tags[tag] = [first, *words[1:]]
    else:
        raise DataError("there is no @data line. Download or export it again.")

    on = {tag for tag in SWITCHES if tags.get(tag, [""])[0] == "true"}
    if not {"classlabel", "targetlabel"} & set(tags) or {"classlabel", "targetlabel"} <= on:
        raise DataError(
            "its header must say what ends each line. Give one of '@classLabel true' with the "
            "labels, '@targetLabel true' and '@classLabel false'."
        )
    task: Task = "regression" if "targetlabel" in on else None
    task = "classification" if "classlabel" in on else task
    declared = tags["classlabel"][1:] if "classlabel" in on else []
    channels = int(tags.get("dimensions", tags.get("dimension", [str(int("univariate" in on))]))[0])
    length = int(tags.get("serieslength", ["0"])[0]) if "equallength" in on else 0
    classes = frozenset(map(category_key, declared))
    header = Header("timestamps" in on, task, classes, max(channels, 0) or None, length or None)
    return header, position + 1


def _split(line: str, header: Header) -> tuple[list[str], str]:
    """The text of each channel, and the label."""
    fields = CHANNEL_END.split(line) if header.stamped else line.split(":")
    if header.task is None:
        return fields[:-1] if len(fields) > 1 and not fields[-1] else fields, ""
    label = fields.pop().strip()
    key = category_key(label)
    if not fields or ("," in label and key not in header.classes):
        raise DataError(
            "has no label after a last colon. Add it, or write '@classLabel false' in a file "
            "without labels; if the file is cut short, download it again."
        )
    if key and header.classes and key not in header.classes:
        raise DataError(
            f"has the label {shorten(label)!r}, but @classLabel lists "
            f"{listing(sorted(header.classes), 20)}. Correct one of them."
        )
    return fields, label if key else ""


def _read_series(fields: list[str], header: Header) -> tuple[Series, bool]:
    """The series, and whether all its channels have the same steps."""
    if len(fields) != header.channels:
        raise DataError(
            f"has {counted(len(fields), 'channel')}, but the file has {header.channels}. Put a "
            "colon between channels, and check @dimensions and @univariate."
        )
    if header.stamped:
        stamps, channels = zip(*map(_points, fields), strict=True)
        times = np.unique(np.concatenate(stamps))
        values = np.full((len(times), len(fields)), np.nan)
        for index, channel in enumerate(channels):
            values[np.searchsorted(times, stamps[index]), index] = channel
        return Series(values, times), all(len(channel) == len(times) for channel in channels)
    channels = tuple(_parse_numbers(text.strip().removesuffix(",").split(",")) for text in fields)
    values = np.full((max(map(len, channels)), len(fields)), np.nan)
    for index, channel in enumerate(channels):
        values[: len(channel), index] = channel
    if header.length is not None and 0 < header.length != len(values):
        raise DataError(
            f"has {counted(len(values), 'step')}, but @seriesLength is {header.length:,}. Correct "
            "the line, or write '@equalLength false'. Decimals take a point, not a comma."
        )
    return Series(values), all(len(channel) == len(values) for channel in channels)


def _parse_numbers(cells: list[str]) -> np.ndarray:
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([_number(cell.strip()) for cell in cells])
    if (huge := np.abs(values) > FLOAT32_MAX).any():
        raise DataError(
            f"has {shorten(cells[huge.argmax()])!r}, which is too large. Write ? if it is missing."
        )
    return values


def _number(cell: str) -> float:
    try:
        return np.nan if cell.lower() in MISSING else float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        fix = "Put commas between numbers, and ? for a missing one."
        if cell.startswith("("):
            fix = "For (time,value) pairs, write '@timeStamps true'."
        raise DataError(f"has {shorten(cell)!r}, which is not a number. {fix}") from None


def _points(field: str) -> tuple[np.ndarray, np.ndarray]:
    """The times and values, each `[points]`, of a channel written `(time,value),(time,value)`."""
    if stray := POINT.sub("", field).strip(", \t?"):
        raise DataError(
            f"has {shorten(stray)!r} where @timeStamps promises (time,value) pairs. Correct the "
            "line or the tag."
        )
    points = POINT.findall(field)
    stamps = [stamp.strip() for stamp, _ in points]
    try:
        times = np.array(stamps, np.float64)
    except ValueError:
        # Only year-first dates: 01/02/2024 could be either of two days.
        dates = pd.to_datetime(stamps, format="ISO8601", utc=True, errors="coerce")
        times = np.asarray((dates - pd.Timestamp(0, tz="UTC")).total_seconds())
    if (bad := ~np.isfinite(times)).any():
        raise DataError(
            f"has the timestamp {shorten(stamps[bad.argmax()])!r}. Write all as numbers, or all "
            "as dates like 2024-01-31 13:30:00."
        )
    if (back := np.diff(times) <= 0).any():
        at = back.argmax()
        raise DataError(
            f"has the timestamp {stamps[at + 1]!r} after {stamps[at]!r}. Put them in order, each "
            "once."
        )
    return times, _parse_numbers([value for _, value in points])
