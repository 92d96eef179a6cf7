"""Typed values as the cells that a text file of the same table would hold.

Every reader ends in such a frame: columns of text, of real numbers, or of declared categories.
"""

import datetime
import decimal
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...errors import DataError, listing
from ..columns.cell_parsing import locate
from ..columns.quantities import EITHER_MARK
from ..columns.strings import floats, matches
from . import header, limits

MAX_DEPTH = 20
LISTS = (list, tuple, np.ndarray)
AS_PYTHON_WRITES = r"-?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:e[+-][0-9]+)?|inf)"
_EITHER_MARK = re.compile(EITHER_MARK)


def cell_text(value: Any) -> str:
    """One value as text that reads back as that value; empty if it is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, datetime.timedelta) and value is not pd.NaT:
        # The sign tells 1330 seconds from the time of day.
        return "+" * (value >= datetime.timedelta()) + cell_text(value.total_seconds())
    if isinstance(value, float | np.floating | decimal.Decimal):
        text = "" if np.isnan(number := float(value)) else repr(number).removesuffix(".0")
        return text + "0" if _EITHER_MARK.fullmatch(text) else text  # 1.2340 has no thousands
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, (*LISTS, Mapping)):
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_as_json)
    return "" if pd.isna(value) is True else str(value)


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def with_fractions_typed(text: pd.Series) -> pd.Series:
    """A column made by `cell_text` as floats, if it is all numbers and some are not whole."""
    numbers = matches(text, AS_PYTHON_WRITES) & ~matches(text, EITHER_MARK)
    if (numbers | (text == "")).all() and text.str.contains(".", regex=False).any():
        return as_floats(text, numbers)
    return text


def as_floats(text: pd.Series, numbers: np.ndarray) -> pd.Series:
    """NaN except where `numbers` `[rows]`."""
    return pd.Series(floats(text, numbers), text.index, name=text.name)


def from_frame(frame: pd.DataFrame, known_names: Collection[str], notes: list[str]) -> pd.DataFrame:
    """A user's DataFrame, which is left as it is, as a table with rows numbered from 0."""
    limits.check_shape(*frame.shape)
    if frame.empty:
        raise DataError(f"it has no {'columns' if len(frame) else 'rows'}. Check how it was made.")
    names = [
        ".".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)
        for name in frame.columns
    ]
    frame = frame.set_axis(names, axis="columns")
    # A named index is a column that was set aside; one without a name only numbers the rows.
    for level, name in reversed(list(enumerate(frame.index.names))):
        if name is not None and str(name) not in frame.columns:
            frame.insert(0, str(name), frame.index.get_level_values(level))
    frame = plain_columns(frame.reset_index(drop=True), known_names, notes)
    return frame.set_axis(header.distinct_names(list(frame.columns), notes), axis="columns")


def holds_objects(kind: Any) -> bool:
    """Whether a dtype may be nested, or of values that pandas would spell in its own way."""
    return kind.type in (list, dict, np.object_) or kind.kind == "m"


def plain_columns(frame: pd.DataFrame, whole: Collection[str], notes: list[str]) -> pd.DataFrame:
    """`frame` with nested columns, other than those named in `whole`, spread over several."""
    columns: list[pd.Series] = []
    for name, column in frame.items():
        parts = list(_spread(str(name), column, whole, 0))
        limits.check_shape(len(frame), len(columns) + len(parts))
        if parts[0][0] != name:
            notes.append(f"Column {name!r} is spread over {listing((n for n, _ in parts), 4)}.")
        columns += [_plain(part.rename(label)) for label, part in parts]
    return pd.concat(columns, axis="columns")


def _spread(
    name: str, column: pd.Series, whole: Collection[str], depth: int
) -> Iterator[tuple[str, pd.Series]]:
    """Records by key, and lists of numbers by position if they are equally long."""
    if isinstance(column.dtype, pd.ArrowDtype) and holds_objects(column.dtype):
        column = pd.Series(column.tolist(), column.index, dtype=object)
    if column.dtype != object or name in whole:
        yield name, column
        return
    if depth > MAX_DEPTH:
        raise DataError(f"column {name!r} is nested more than {MAX_DEPTH} deep. Flatten it.")
    cells, present = column.tolist(), column.dropna().tolist()
    if any(isinstance(cell, Mapping) and cell for cell in present):
        records = [cell if isinstance(cell, Mapping) else {} for cell in cells]
        keys = dict.fromkeys(key for record in records for key in record)
        limits.check_shape(len(cells), len(keys))
        for key in keys:
            part = pd.Series([record.get(key) for record in records], column.index, dtype=object)
            yield from _spread(f"{name}.{key}", part, whole, depth + 1)
        rest = ["" if isinstance(cell, Mapping) else cell_text(cell) for cell in cells]
        if any(rest):
            yield name, pd.Series(rest, column.index, dtype="str")
    elif (vectors := _vectors(present)) is not None:
        limits.check_shape(len(cells), vectors.shape[1])
        values = np.full((len(cells), vectors.shape[1]), np.nan)
        values[column.notna().to_numpy()] = vectors
        for position, numbers in enumerate(values.T):
            yield f"{name}.{position}", pd.Series(numbers, column.index)
    else:
        yield name, column


def _vectors(cells: list[Any]) -> np.ndarray | None:
    if not cells or not all(isinstance(cell, LISTS) for cell in cells):
        return None
    try:
        values = np.array(cells)
        if values.dtype == object:  # None among the numbers
            values = values.astype(float)
    except (ValueError, TypeError, OverflowError):
        return None
    return values.reshape(len(cells), -1) if values.size and values.dtype.kind in "iuf" else None


def _plain(column: pd.Series) -> pd.Series:
    kind = column.dtype.kind
    if isinstance(column.dtype, pd.SparseDtype):
        return _plain(pd.Series(np.asarray(column), column.index, name=column.name))
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _text(column.astype(object)).astype("category")
    if kind in "iuf":
        return column
    if kind == "m":
        return column.dt.total_seconds().astype("float64")
    if kind == "c":
        raise DataError(
            f"column {column.name!r} holds complex numbers. Make a column of each part."
        )
    if column.dtype != object and (kind == "U" or not isinstance(column.dtype, pd.ArrowDtype)):
        return _text(column)
    text = _text(column := column.astype(object))
    return text if pd.api.types.infer_dtype(column) == "string" else with_fractions_typed(text)


def _text(column: pd.Series) -> pd.Series:
    if column.dtype == object:
        # Half a surrogate pair, which JSON can hold, has no UTF-8 form for Arrow to store.
        cells = [cell_text(cell).encode(errors="replace").decode() for cell in column.tolist()]
        column = pd.Series(cells, column.index, name=column.name, dtype="str")
    text = column.astype("str").fillna("")
    if (long := (text.str.len() > limits.MAX_CELL_CHARACTERS).to_numpy()).any():
        where = locate(text.str.slice(stop=20), long)
        raise limits.long_cell(f"column {column.name!r}, starting {where},")
    return text
