"""Weka's ARFF files, dense or sparse, with the kinds that their header declares.

SciPy's reader supports neither strings nor sparse rows. Both SciPy and liac-arff give up at the
first stray comma or tab, which published files have.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ...errors import DataError, lines, shorten
from ...files.reading import text_lines
from ...spelling import MISSING, category_key, tidy
from ..columns.quantities import PLAIN
from ..columns.strings import matches
from . import header, limits
from .frames import floats_if_fractional
from .header import TextRow
from .rows import ParseRequest, Table, note_ragged, rows_of_width, with_empty_rows

MAX_SPARSE_CELLS = 200_000_000
QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
ATTRIBUTE = re.compile(rf"@attribute\s+({QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
CELL = re.compile(rf"\s*+({QUOTED}|[^,]*+)\s*+(,|$)")
SPARSE_CELL = re.compile(rf"\s*+(\d{{1,9}})\s++({QUOTED}|[^,]*+)\s*+(?:,|$)")
COMMENT = re.compile(rf"{QUOTED}|(?<!\S)(%.*)")
WEIGHT = re.compile(r",\s*\{([\d.eE+\- ]+)\}$")
KINDS = {"numeric": "numeric", "real": "numeric", "integer": "numeric"}
JAVA_DATES = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m"}
JAVA_DATES |= {"dd": "%d", "d": "%d", "HH": "%H", "H": "%H", "mm": "%M", "ss": "%S", "SSS": "%f"}
JAVA_DATES |= {"hh": "%I", "h": "%I", "a": "%p", "Z": "%z", "XXX": "%z"}


class Attribute(NamedTuple):
    name: str
    kind: str  # "numeric", "nominal", "string", "date" or "relational"
    details: list[str]  # the nominal values, or the date's format


def read_arff(text: str, request: ParseRequest, notes: list[str]) -> Table:
    """The rows below `@data`, indexed by line."""
    source, keep = content_lines(text), request.keep_ragged
    attributes = list(read_header(source))
    if not attributes:
        raise DataError("it has no @attribute line above @data. Export the file again.")
    width = len(attributes)
    limits.check_shape(text.count("\n{"), width, MAX_SPARSE_CELLS)
    frame, ragged = rows_of_width(_data_rows(source, attributes, notes), width)
    fix = "Give each row a value for every @attribute, with ? for a missing one."
    note_ragged(ragged, len(frame), f"without the declared {width} cells", fix, notes, keep)
    frame.columns = pd.Index(header.distinct_names([a.name for a in attributes], notes))
    table = with_empty_rows(frame, ragged if keep else [])
    for name, attribute in zip(frame.columns, attributes, strict=True):
        table.frame[name] = _as_declared(table.frame[name], attribute, notes)
    values = {value for a in attributes if a.kind == "nominal" for value in a.details}
    look_missing = sorted(v for v in values if v.casefold() in MISSING - {"", "?"})
    return table._replace(not_missing=tuple(look_missing))


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number and without its comment."""
    for number, line in enumerate(text_lines(text), 1):
        if "%" in line:
            line = COMMENT.sub(lambda match: "" if match[1] else match[0], line)
        if line := line.strip().strip("\ufeff\x1a\0"):
            yield number, line


def read_header(source: Iterator[tuple[int, str]], relational: bool = False) -> Iterator[Attribute]:
    """The attributes above `@data`. With `relational`, a nested attribute counts as one."""
    for number, line in source:
        if line.lower().startswith("@data"):
            return
        if line.lower().startswith("@relation"):
            continue
        match = ATTRIBUTE.fullmatch(line)
        name, declared = (_unquoted(match[1]), match[2]) if match else ("", "?")
        while declared.startswith("{") and "}" not in declared:
            declared += next(source, (0, "}"))[1]
        word, *rest = declared.split(maxsplit=1)
        if declared.startswith("{"):
            yield Attribute(name, "nominal", split_cells(declared[1 : declared.rindex("}")]))
        elif word.lower() in (*KINDS, "string", "date"):
            yield Attribute(name, KINDS.get(word.lower(), word.lower()), [*map(_unquoted, rest)])
        elif word.lower() == "relational":
            if not relational:
                raise DataError("it holds time series; use train-sequence, or load_sequences.")
            next((line for _, line in source if line.lower().startswith("@end")), None)
            yield Attribute(name, "relational", [])
        else:
            raise DataError(
                f"line {number} is {shorten(line)!r}, but only @attribute lines of the kinds "
                "numeric, {a,b}, string and date are read above @data. Correct it."
            )
    raise DataError("it has no @data line. Download or export it again.")


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) < 2 or cell[0] not in "'\"" or cell[-1] != cell[0]:
        return cell
    escapes = {"n": "\n", "t": "\t", "r": "\r"}
    return re.sub(r"\\(.)", lambda match: escapes.get(match[1], match[1]), cell[1:-1])


def split_cells(line: str) -> list[str]:
    if "'" not in line and '"' not in line:
        return [cell.strip() for cell in line.split(",")]
    cells, position = [], 0
    while match := CELL.match(line, position):
        cells.append(_unquoted(match[1]))
        if not match[2]:
            break
        position = match.end()
    return cells


def _data_rows(
    source: Iterator[tuple[int, str]], attributes: list[Attribute], notes: list[str]
) -> Iterator[TextRow]:
    width, mended, weighted = len(attributes), [], []
    # What a sparse row leaves out is zero, which for a nominal attribute is its first value.
    zeros = [
        a.details[0] if a.kind == "nominal" else "0" * (a.kind == "numeric") for a in attributes
    ]
    for number, line in source:
        if line.endswith("}") and (weight := WEIGHT.search(line)):
            line = line[: weight.start()]
            weighted += [] if re.fullmatch(r"1\.?0*", weight[1].strip()) else [number]
        cells = _sparse_cells(line, zeros) if line.startswith("{") else split_cells(line)
        if len(cells) == 1 < width:  # Weka takes tabs and spaces for commas
            cells = [_unquoted(cell) for cell in re.findall(rf"{QUOTED}|\S+", line)]
        # ARFF writes a missing value as ?, so an empty cell too many is a stray comma.
        if len(cells) > width == len(filled := list(filter(None, cells))):
            cells = filled
            mended.append(number)
        if len(line) > limits.MAX_CELL_CHARACTERS < max(map(len, cells), default=0):
            raise limits.long_cell(f"line {number}")
        yield TextRow(number, cells)
    if mended:
        notes.append(f"Left out a stray comma on {lines(mended)}.")
    if weighted:
        raise DataError(
            f"it weights the rows on {lines(weighted)}, and a file's weights cannot be used. "
            "Remove them, or pass arrays with a sample_weight from Python."
        )


def _sparse_cells(line: str, zeros: list[str]) -> list[str]:
    """All the cells of a sparse row such as `{1 x, 3 y}`, or none if it is malformed."""
    cells, inner, position = list(zeros), line[1:-1].strip(), 0
    while (match := SPARSE_CELL.match(inner, position)) and int(match[1]) < len(cells):
        cells[int(match[1])], position = _unquoted(match[2]), match.end()
    return cells if position == len(inner) and line.endswith("}") else []


def _as_declared(text: pd.Series, attribute: Attribute, notes: list[str]) -> pd.Series:
    """A column as its declared kind. Cells that do not fit keep it text, and are reported later."""
    if attribute.kind == "numeric":
        return floats_if_fractional(text, matches(text.str.lower(), PLAIN), missing=["", "?"])
    if attribute.kind == "nominal":
        declared = {"", *map(category_key, attribute.details)}
        if stray := [cell for cell in text.unique() if category_key(cell) not in declared]:
            notes.append(
                f"Column {text.name!r} has {shorten(tidy(stray[0]))!r}, which its @attribute does "
                f"not list; see {lines(text.index[text.isin(stray)].tolist())}."
            )
        return text.astype("category")
    if attribute.kind == "date" and attribute.details:
        pattern = re.sub(
            r"'([^']*)'|([A-Za-z])\2*",
            lambda match: match[1] or JAVA_DATES.get(match[0], match[0]),
            attribute.details[0].replace("%", "%%"),
        )
        try:
            stamps = pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
        except (ValueError, re.error):
            return text
        return stamps.dt.tz_localize(None).astype("str").where(stamps.notna(), text)
    return text
