"""Converts typed values, as in a DataFrame, to the three kinds of column that parsers return.

Those are text, real numbers and declared categories. Nested values are spread over columns.
"""

import datetime
import decimal
import json
import re
from collections.abc import Collection, Container, Iterator, Mapping

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionDtype

from ...errors import DataError, listing
from ..columns.cell_parsing import locate
from ..columns.quantities import EITHER_MARK
from ..columns.strings import matches, to_floats
from . import header, limits

MAX_DEPTH = 20
LISTS = (list, tuple, np.ndarray)
NUMBER_REPR = r"-?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:e[+-][0-9]+)?|inf)"
_EITHER_MARK = re.compile(EITHER_MARK)


def cell_text(value: object) -> str:
    """One value as text that reads back as that value; empty if it is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, datetime.timedelta) and value is not pd.NaT:
        # The sign keeps 1330 seconds from being read as the time of day 13:30.
        return "+" * (value >= datetime.timedelta()) + cell_text(value.total_seconds())
    if isinstance(value, float | np.floating | decimal.Decimal):
        text = "" if np.isnan(number := float(value)) else repr(number).removesuffix(".0")
        # 1.234 could be read as a thousand and more, but 1.2340 cannot.
        return text + "0" if _EITHER_MARK.fullmatch(text) else text
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, (*LISTS, Mapping)):
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_as_json)
    return "" if pd.isna(value) is True else str(value)


def _as_json(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def with_fractions_typed(text: pd.Series) -> pd.Series:
    """A column that `cell_text` wrote, as floats again if it held fractions."""
    numbers = matches(text, NUMBER_REPR) & ~matches(text, EITHER_MARK)
    return floats_if_fractional(text, numbers, missing=[""])


def floats_if_fractional(text: pd.Series, numbers: np.ndarray, missing: list[str]) -> pd.Series:
    """`text` as floats, if its filled cells are all `numbers` (bool `[rows]`) and one has a point.

    Whole numbers stay text, since they may be codes or long identifiers.
    """
    if (numbers | text.isin(missing)).all() and text.str.contains(".", regex=False).any():
        return pd.Series(to_floats(text, numbers), text.index, name=text.name)
    return text


def from_frame(frame: pd.DataFrame, known_names: Collection[str], notes: list[str]) -> pd.DataFrame:
    """A DataFrame as a table with rows numbered from 0. The DataFrame is not changed."""
    limits.check_shape(*frame.shape)
    if frame.empty:
        raise DataError(f"it has no {'columns' if len(frame) else 'rows'}. Check how it was made.")
    names = [
        ".".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)
        for name in frame.columns
    ]
    frame = frame.set_axis(names, axis="columns")
    # A named index becomes a column again. An index without a name only numbers the rows.
    for level, name in reversed(list(enumerate(frame.index.names))):
        if name is not None and str(name) not in frame.columns:
            frame.insert(0, str(name), frame.index.get_level_values(level))
    frame = _plain_columns(frame.reset_index(drop=True), known_names, notes)
    return frame.set_axis(header.distinct_names(list(frame.columns), notes), axis="columns")


def with_text_names(frame: pd.DataFrame) -> pd.DataFrame:
    """A user's `frame` with its column names as text. Raises if a name repeats."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"Expected a pandas DataFrame, not a {type(frame).__name__}.")
    if frame.columns.dtype != "str":
        frame = frame.rename(columns=str)
    if repeated := frame.columns[frame.columns.duplicated()].tolist():
        raise DataError(f"The table has several columns named {listing(repeated)}; rename them.")
    return frame


def with_plain(frame: pd.DataFrame, used: Container[str], whole: Collection[str]) -> pd.DataFrame:
    """`frame` with those `used` columns that hold objects converted as `from_frame` would."""
    typed = {name for name, kind in frame.dtypes.items() if name in used and _holds_objects(kind)}
    if not typed or frame.empty:
        return frame
    parts = [
        _plain_columns(frame[[name]], whole, []) if name in typed else frame[[name]]
        for name in frame.columns
    ]
    return with_text_names(pd.concat(parts, axis="columns"))


def _holds_objects(dtype: np.dtype | ExtensionDtype) -> bool:
    """Whether a column may hold nested values, Python objects or durations."""
    return dtype.type in (list, dict, np.object_) or dtype.kind == "m"


def _plain_columns(frame: pd.DataFrame, whole: Collection[str], notes: list[str]) -> pd.DataFrame:
    """`frame` with nested columns, other than those named in `whole`, spread over several."""
    columns: list[pd.Series] = []
    for name, column in frame.items():
        parts = list(_spread(str(name), column, whole, 0))
        limits.check_shape(len(frame), len(columns) + len(parts))
        if parts[0][0] != name:
            notes.append(f"Column {name!r} is spread over {listing((n for n, _ in parts), 4)}.")
        columns += [_as_plain_type(part.rename(label)) for label, part in parts]
    return pd.concat(columns, axis="columns")


def _spread(
    name: str, column: pd.Series, whole: Collection[str], depth: int
) -> Iterator[tuple[str, pd.Series]]:
    """Yields a column for each key of records, or each position of equally long numeric lists."""
    if isinstance(column.dtype, pd.ArrowDtype) and _holds_objects(column.dtype):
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
    elif (vectors := _as_matrix(present)) is not None:
        limits.check_shape(len(cells), vectors.shape[1])
        values = np.full((len(cells), vectors.shape[1]), np.nan)
        values[column.notna().to_numpy()] = vectors
        for position, numbers in enumerate(values.T):
            yield f"{name}.{position}", pd.Series(numbers, column.index)
    else:
        yield name, column


def _as_matrix(cells: list[object]) -> np.ndarray | None:
    """`cells` as `[rows, numbers]`, or None unless all are numeric lists of one shape."""
    if not cells or not all(isinstance(cell, LISTS) for cell in cells):
        return None
    try:
        values = np.array(cells)
        if values.dtype == object:  # None among the numbers
            values = values.astype(float)
    except (ValueError, TypeError, OverflowError):
        return None
    return values.reshape(len(cells), -1) if values.size and values.dtype.kind in "iuf" else None


def _as_plain_type(column: pd.Series) -> pd.Series:
    kind = column.dtype.kind
    if isinstance(column.dtype, pd.SparseDtype):
        return _as_plain_type(pd.Series(np.asarray(column), column.index, name=column.name))
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _as_text(column.astype(object)).astype("category")
    if kind in "iuf":
        return column
    if kind == "m":
        return column.dt.total_seconds().astype("float64")
    if kind == "c":
        raise DataError(
            f"column {column.name!r} holds complex numbers. Make a column of each part."
        )
    if column.dtype != object and (kind == "U" or not isinstance(column.dtype, pd.ArrowDtype)):
        return _as_text(column)
    text = _as_text(column := column.astype(object))
    return text if pd.api.types.infer_dtype(column) == "string" else with_fractions_typed(text)


def _as_text(column: pd.Series) -> pd.Series:
    if column.dtype == object:
        # Half a surrogate pair, which JSON can hold, has no UTF-8 form for Arrow to store.
        cells = [cell_text(cell).encode(errors="replace").decode() for cell in column.tolist()]
        column = pd.Series(cells, column.index, name=column.name, dtype="str")
    text = column.astype("str").fillna("")
    if (long := (text.str.len() > limits.MAX_CELL_CHARACTERS).to_numpy()).any():
        where = locate(text.str.slice(stop=20), long)
        raise limits.long_cell(f"column {column.name!r}, starting {where},")
    return text
