"""Reading the tables of one run, files or DataFrames, and matching later ones to the first."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..errors import DataError, counted
from ..files.reading import about
from ..options import ReadOptions
from ..spelling import Target, match_column, target_columns
from .formats.detect import name_columns, note_unused, numbered_columns, parse_table
from .formats.frames import cell_text, from_frame
from .formats.rows import Table
from .preprocessing import TablePreprocessing
from .targets import named_columns

Source = Path | pd.DataFrame


def read_source(
    source: Source,
    argument: str,
    known: Sequence[str],
    options: ReadOptions,
    notes: list[str],
    keep_ragged: bool = False,
) -> Table:
    """Reads a file as `parse_table` does, or a DataFrame, which messages call `argument`."""
    if isinstance(source, Path):
        return parse_table(source, options, known, notes, keep_ragged=keep_ragged)
    with about(Path(argument), notes) as found:
        note_unused("a DataFrame", options, found)
        return Table(from_frame(source, known, found), source=Path(argument))


def read_first(source: Source, target: object, options: ReadOptions, notes: list[str]) -> Table:
    """The training table, with numbered columns if it has no header. `target` is as given."""
    known, found = [] if target is None else named_columns(target), list[str]()
    table = read_source(source, "data", known, options, found)
    if isinstance(target, str) and known != [target]:  # it may be one name with a comma
        names = [str(name) for name in table.frame.columns]
        if match_column(target, names) or not all(match_column(name, names) for name in known):
            table = read_source(source, "data", [target], options, found := [])
    notes += found
    with about(table.source, notes) as found:
        name_columns(table.frame, found)
        rows, columns = table.frame.shape
        found.append(f"Read {counted(rows, 'row')} of {counted(columns, 'column')}.")
    return table


def read_another(
    source: Source,
    argument: str,
    first: Table,
    options: ReadOptions,
    notes: list[str],
    optional: Target | None = None,
) -> Table:
    """A table with the columns of `first`, of which it may lack the `optional` one."""
    columns = list(first.frame.columns)
    required = [name for name in columns if name not in target_columns(optional)]
    table = read_source(source, argument, required, options, notes)
    if not (table.named and (first.named or set(required) <= set(table.frame.columns))):
        with about(table.source, notes) as found:
            match_columns(table.frame, columns, optional, found, verb="has")
    return table


def match_columns(
    frame: pd.DataFrame,
    columns: Sequence[str],
    target: Target | None,
    notes: list[str],
    *,
    fewest: Sequence[str] = (),
    verb: str = "had",
    advice: str = "",
) -> None:
    """Names the columns of `frame` by position, for when it or the training file has no header.

    `frame` may have all of training's `columns`, all but the `target`, or only those in `fewest`.
    """
    inputs = [name for name in columns if name not in target_columns(target)]
    for names in columns, inputs, fewest:
        if len(names) == frame.shape[1]:
            frame.columns = pd.Index(names)
            notes.append("Its columns are matched to the training file's by position.")
            return
    raise DataError(
        f"It has {counted(frame.shape[1], 'column')} but the training file {verb} {len(columns)}. "
        "Without a header in both, their columns must be the same"
        f"{', with or without the target' * (len(inputs) < len(columns))}{advice}."
    )


def name_as_in_training(frame: pd.DataFrame, fitted: TablePreprocessing, notes: list[str]) -> None:
    """Names the columns of a table to predict for, if it or the training file has no header."""
    named, used = name_columns(frame, notes), set(fitted.column_slices)
    count = len(fitted.columns) + len(fitted.ignored) + len(fitted.target_columns)
    if not used <= set(columns := numbered_columns(count)):
        if not named:
            raise DataError(
                "It seems to have no header, and the training file's columns had names. Add the "
                "header, or if it has one, give --header yes."
            )
    elif not (named and used <= set(frame.columns)):
        fewest = [name for name in columns if name not in (*fitted.target_columns, fitted.weight)]
        match_columns(frame, columns, fitted.target, notes if named else [], fewest=fewest)


def stacked(first: pd.DataFrame, others: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The rows of all the tables, under the names of `first`. A column that one lacks is empty."""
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
        columns[name] = column.astype("category") if parts[0].dtype == "category" else column
    return pd.DataFrame({name: c.array for name, c in columns.items()}, index=column.index)
