"""The tables of one run, files or DataFrames, with the later ones matched to the first."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..errors import DataError, counted
from ..options import ReadOptions
from ..spelling import match_column
from .columns.kinds import is_declared_categorical
from .formats.detect import about, has_header, name_columns, note_unused, read_table
from .formats.frames import cell_text, from_frame

Source = Path | pd.DataFrame


class Table(NamedTuple):
    label: Path  # the file, or for a DataFrame the argument that gave it
    frame: pd.DataFrame
    named: bool  # whether it has a header


def read_first(
    source: Source, target: str | None, options: ReadOptions, notes: list[str]
) -> tuple[Table, ReadOptions]:
    """The training table, and `options` with what it declares."""
    label, frame = _read(source, "data", [] if target is None else [target], options, notes)
    with about(label, notes) as found:
        named = name_columns(frame, found)
        found.append(f"Read {counted(len(frame), 'row')} of {counted(frame.shape[1], 'column')}.")
    real = (*options.not_missing, *frame.attrs.pop("not_missing", ()))
    return Table(label, frame, named), dataclasses.replace(options, not_missing=real)


def read_another(
    source: Source,
    argument: str,
    first: Table,
    options: ReadOptions,
    notes: list[str],
    optional: str | None = None,
) -> Table:
    """A table with the columns of `first`, of which it may lack the `optional` one."""
    columns = list(first.frame.columns)
    required = [name for name in columns if name != optional]
    label, frame = _read(source, argument, required, options, notes)
    with about(label, notes) as found:
        by_name = has_header(frame) and (first.named or set(required) <= set(frame.columns))
        if not by_name:
            if frame.shape[1] == len(columns) - 1:
                columns = required
            if frame.shape[1] != len(columns):
                raise DataError(
                    f"It has {counted(frame.shape[1], 'column')} but the training file has "
                    f"{len(columns)}. Without a header in both, their columns must be the same."
                )
            frame.columns = pd.Index(columns)
            found.append("Its columns are matched to the training file's by position.")
    return Table(label, frame, by_name)


def _read(
    source: Source, argument: str, known: Sequence[str], options: ReadOptions, notes: list[str]
) -> tuple[Path, pd.DataFrame]:
    if isinstance(source, Path):
        return source, read_table(source, options, known, notes)
    with about(Path(argument), notes) as found:
        note_unused("a DataFrame", options, found)
        return Path(argument), from_frame(source, known, found)


def stacked(first: pd.DataFrame, others: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """All their rows, under the names of `first`. A column that another lacks is empty there."""
    if not others:
        return first
    columns = {}
    for name in first.columns:
        parts = [first[name]]
        for other in others:
            source = match_column(name, other.columns)
            parts.append(other[source] if source else pd.Series(float("nan"), other.index))
        column = pd.concat(parts)
        if column.dtype == object:  # numbers in one table and text in another
            column = column.map(cell_text).astype("str")
        columns[name] = column.astype("category") if is_declared_categorical(parts[0]) else column
    return pd.DataFrame({name: c.array for name, c in columns.items()}, index=column.index)
