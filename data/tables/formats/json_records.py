"""JSON lines, JSON arrays of records, and the layouts that pandas writes."""

import json
import re
from collections import Counter
from collections.abc import Iterator

import pandas as pd

from ...errors import DataError, listing
from ...spelling import name_key
from . import limits
from .frames import cell_text, from_frame
from .header import TextRow
from .rows import EMPTY_FILE, ParseRequest, Table, note_ragged, tabulate

MAX_JSON_CELLS = 200_000_000
LINE = re.compile(r"([^\r\n]*)(?:\r*\n|\r|\Z)")  # str.splitlines also splits within strings
PADDING = " \t\r\n\ufeff\x1e\x1a\0"
GAP = re.compile(f"[{PADDING},]*")
# Group 1 matches a string, so that a `//` or a comma inside a string is left alone.
COMMENT_OR_TRAILING_COMMA = re.compile(
    r'("(?:[^"\\\n]|\\.)*+"?)|(?<!,),++(?=\s*+[}\]])|^[ \t]*+(?:#|```).*|(?<!\S)//.*', re.MULTILINE
)
BROKEN = object()  # stands for a row that cannot be parsed


def read_json(text: str, request: ParseRequest, notes: list[str]) -> Table:
    """The records in `text`, indexed by line, or by position from 1 within one document."""
    repeated: set[str] = set()
    numbered, noun = _top_level_values(text, _decoder(repeated), notes), "line"
    if not numbered:
        raise DataError(EMPTY_FILE)
    if len(numbered) == 1 and (rows := _document_rows(numbered[0][1], request, notes)) is not None:
        numbered, noun = list(enumerate(rows, 1)), "row"
    if repeated:
        raise DataError(f"an object gives {listing(sorted(repeated))} two values. Keep one.")
    if 2 * sum(isinstance(value, list) for _, value in numbered) > len(numbered):
        records = (
            TextRow(line, [cell_text(cell) for cell in (row if isinstance(row, list) else [row])])
            for line, row in numbered
        )
        return tabulate(records, None, request, notes)

    ragged = [line for line, value in numbered if not isinstance(value, dict)]
    fix = 'A table is one object a row, such as {"age": 31, "city": "Oslo"}, in a list or by line.'
    if len(ragged) == len(numbered):
        raise DataError(f"it holds no records. {fix}")
    note_ragged(ragged, len(numbered), "with no valid JSON object", fix, notes, request.keep_ragged)
    if not request.keep_ragged:
        numbered = [(line, value) for line, value in numbered if isinstance(value, dict)]
    index = pd.Index([line for line, _ in numbered], name=noun)
    if not index.is_unique:  # several records on a line
        index = pd.RangeIndex(1, len(index) + 1)
    objects = [value if isinstance(value, dict) else {} for _, value in numbered]
    frame = pd.DataFrame(_columns(objects, notes), dtype=object)
    frame = from_frame(frame, request.known_names, notes).set_axis(index)
    return Table(frame, index[[not isinstance(v, dict) for _, v in numbered]].tolist())


def _decoder(repeated: set[str]) -> json.JSONDecoder:
    """A decoder that adds to `repeated` each key that one object gives two different values."""

    def as_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
        record = dict(pairs)
        if len(record) < len(pairs):
            repeated.update(key for key, value in pairs if record[key] != value)
        return record

    return json.JSONDecoder(object_pairs_hook=as_dict, strict=False)


def _top_level_values(
    text: str, decoder: json.JSONDecoder, notes: list[str]
) -> list[tuple[int, object]]:
    """Each top-level value with its line number. In JSON lines, a bad line gives `BROKEN`."""
    try:
        return list(_concatenated_values(text, decoder))
    except RecursionError:
        raise DataError("its JSON is nested too deeply to be a table. Flatten it.") from None
    except ValueError as error:
        failure = error
    if (bare := COMMENT_OR_TRAILING_COMMA.sub(r"\1", text)) != text:
        notes.append("Left out comments or trailing commas, which JSON does not allow.")
        return _top_level_values(bare, decoder, [])
    values = []
    for number, match in enumerate(LINE.finditer(text), 1):
        if line := match[1].strip(PADDING):
            try:
                values.append((number, decoder.decode(line.removesuffix(","))))
            except (ValueError, RecursionError):
                values.append((number, BROKEN))
    in_array = text.lstrip(PADDING).startswith("[") and values[0][1] is BROKEN
    if in_array or 2 * sum(isinstance(value, dict | list) for _, value in values) < len(values):
        raise DataError(f"it is not valid JSON: {failure}. Correct that, or export it again.")
    return values


def _concatenated_values(text: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, object]]:
    line, start, end = 1, 0, 0
    newline = "\n" if "\n" in text else "\r"
    while (gap := GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count(newline, start, gap.end()), gap.end()
        value, end = decoder.raw_decode(text, start)
        yield line, value


def _document_rows(
    document: object, request: ParseRequest, notes: list[str]
) -> list[object] | None:
    """The rows within a file's only top-level value, or None if that value is itself one row."""
    if not isinstance(document, dict) or not document:
        return document if isinstance(document, list) else None
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(type(r) is list for r in rows):
        names = [str(name) for name in names]
        return [dict(zip(names, r, strict=True)) if len(r) == len(names) else BROKEN for r in rows]
    parts, known = list(document.values()), request.known_keys
    if any(
        name_key(key) in known and not isinstance(v, dict | list) for key, v in document.items()
    ):
        return None
    lists = [
        key
        for key, part in document.items()
        if part and type(part) is list and type(part[0]) is dict
    ]
    if len(lists) > 1:
        raise DataError(f"it holds several tables, under {listing(lists)}. Save each on its own.")
    if lists:
        notes.append(f"Read the records under {lists[0]!r}.")
        return document[lists[0]]
    if all(type(part) is list for part in parts) and len(set(map(len, parts))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    if not all(type(part) is dict for part in parts):
        return None
    # An object of objects is keyed by column and then by row, as pandas writes it, or the reverse.
    inner = list(dict.fromkeys(key for part in parts for key in part))
    limits.check_shape(max(len(parts), len(inner)), min(len(parts), len(inner)), MAX_JSON_CELLS)
    outer_named, inner_named = (len(known & set(map(name_key, keys))) for keys in (document, inner))
    if (inner_named, len(parts)) > (outer_named, len(inner)):
        notes.append("Read each top-level key as a row.")
        return parts
    notes.append("Read each top-level key as a column.")
    return [{name: part.get(key) for name, part in document.items()} for key in inner]


def _columns(records: list[dict[str, object]], notes: list[str]) -> dict[str, list[object]]:
    """Keys that differ in case or spacing are one column, unless some record has both."""
    counts = Counter(key for record in records for key in record)
    limits.check_shape(len(records), len(counts), MAX_JSON_CELLS)
    spellings: dict[str, list[str]] = {}
    for key in counts:
        spellings.setdefault(name_key(key), []).append(key)
    columns: dict[str, list[object]] = {}
    for keys in spellings.values():
        if len(keys) == 1 or any(len(record.keys() & keys) > 1 for record in records):
            columns |= {key: [record.get(key) for record in records] for key in keys}
            continue
        notes.append(f"The keys {listing(keys)} are read as one column.")
        cells = [next((record[key] for key in keys if key in record), None) for record in records]
        columns[max(keys, key=counts.__getitem__)] = cells
    return columns
