"""Raw records as a DataFrame: one dict or Series of column values, a list of them, or columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from ..errors import DataError, counted, listing, suggestion
from ..spelling import match_column, name_key
from .columns.encoders import CategoricalColumn, Column
from .formats.frames import with_plain

Fitted = dict[str, Column]  # the columns in use, by name
RECORDS = (Mapping, pd.Series)


def with_parents(names: Iterable[str]) -> set[str]:
    """`names`, and those that they may have been spread from: `user` for `user.age`."""
    return {n[:at] for n in names for at, mark in enumerate(f"{n}.") if mark == "."}


def _is_several(value: Any) -> bool:
    return pd.api.types.is_list_like(value) and not isinstance(value, set | frozenset)


def _holds_columns(given: Mapping[str, Any], fitted: Fitted) -> bool:
    """Whether the values of `given` are whole columns, and not the cells of one record."""
    several, plain = {}, []
    for column in fitted.values():
        categories = column.categories if isinstance(column, CategoricalColumn) else ()
        if (key := match_column(column.name, given)) is not None:
            if not any(category.startswith(("[", "{")) for category in categories):
                several[key] = _is_several(given[key])
            plain.append(key)
    if len(set(several.values())) > 1:
        many, one = (next(k for k in several if several[k] == kind) for kind in (True, False))
        raise DataError(
            f"{many!r} has several values, and {one!r} has one. Give one value for each column, "
            "or a list of the same length for each."
        )
    if several:
        return all(several.values())
    nested = [given[key] for key in given if key in {*plain, *with_parents(fitted)}]
    return any(isinstance(v, list | pd.Series) and any(map(_is_several, v)) for v in nested)


def _from_columns(given: Mapping[str, Any], fitted: Fitted) -> pd.DataFrame:
    used = set(map(name_key, with_parents(fitted)))
    columns = {
        key: pd.Series(value if isinstance(value, RECORDS) else list(value), dtype=object)
        for key, value in given.items()
        if name_key(key) in used and _is_several(value)
    }
    first, *others = columns
    for key in others:
        if len(columns[key]) != len(columns[first]):
            raise DataError(
                f"{first!r} has {counted(len(columns[first]), 'value')}, and {key!r} has "
                f"{len(columns[key]):,}. Give every column the same number."
            )
        if not columns[key].index.equals(columns[first].index):
            raise DataError(f"{first!r} and {key!r} have different indexes; pass both as lists.")
    return pd.DataFrame({key: column.to_numpy() for key, column in columns.items()}, dtype=object)


def _from_records(
    records: list[dict[str, Any]], fitted: Fitted, others: Sequence[str]
) -> pd.DataFrame:
    """A key that a record lacks is an empty cell, unless another of its keys may be meant."""
    inputs = list(fitted)
    used, known = with_parents(inputs), with_parents([*inputs, *others])
    spelt = {key: match_column(key, known) for key in {key for record in records for key in record}}
    rows, checked = [], set()
    for number, record in enumerate(records):
        rows.append(row := {spelt[k]: value for k, value in record.items() if spelt[k] in used})
        if (keys := tuple(record)) in checked:
            continue
        checked.add(keys)
        which = f"Record {number}" if len(records) > 1 else "The record"
        if len(row) < sum(spelt[key] in used for key in keys):
            raise DataError(f"{which} names a column twice: {listing(keys, 60)}. Keep one.")
        lacking = [name for name in inputs if with_parents([name]).isdisjoint(row)]
        strange = [key for key in keys if spelt[key] is None]
        if lacking and (strange or not row):
            has = f", and has {listing(strange)}, unknown in training" * bool(strange)
            hint = suggestion(str(strange[0]), lacking) if strange else ""
            raise DataError(
                f"{which} lacks {listing(lacking)}{has}.{hint} Give None for a value that is "
                "missing."
            )
    frame = pd.DataFrame(rows, dtype=object)
    for name in frame.columns:  # a list or a dict in a column of numbers or dates
        if (
            name in fitted
            and fitted[name].kind != "categorical"
            and (several := frame[name].map(_is_several)).any()
        ):
            raise DataError(f"{name!r} has several values in record {several.argmax()}; give one.")
    frame = with_plain(frame, used, inputs)
    # A nested key that is misspelt, or a list that is too short, is left to be reported.
    if set(frame.columns) <= known:
        cut = {name for name in inputs if f"{name.rpartition('.')[0]}.0" in frame.columns}
        lacking = [name for name in inputs if name not in frame.columns and name not in cut]
        frame = pd.concat([frame, pd.DataFrame("", frame.index, lacking)], axis="columns")
    return frame


def as_frame(given: Any, columns: Sequence[Column], others: Sequence[str]) -> pd.DataFrame:
    """The rows of `given`, for a table with these `columns` in use, and `others` that are not."""
    fitted = {column.name: column for column in columns}

    def by_name(record: Any) -> dict[str, Any]:
        if not isinstance(record, RECORDS):
            raise DataError(
                "Expected a pandas DataFrame, a dict of column values or a list of such dicts, but "
                f"got a {type(record).__name__}."
            )
        return {str(key): value for key, value in record.items()}

    if isinstance(given, list | tuple) and given:
        return _from_records([*map(by_name, given)], fitted, others)
    is_column = isinstance(given, pd.Series) and given.index.dtype.kind in "iu"
    if is_column and match_column(str(given.name), fitted):
        return given.to_frame()
    record = by_name(given)
    if isinstance(given, Mapping) and _holds_columns(record, fitted):
        return _from_columns(record, fitted)
    return _from_records([record], fitted, others)
