"""The labelled series of one file, whatever its format."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import DataError, counted
from ..options import ReadOptions
from ..spelling import find_column, match_column
from ..tables.columns.cell_parsing import category_keys
from ..tables.formats.detect import about, name_columns, read_table
from . import series_tables, text, ts_format
from .discovery import is_relational, is_ts
from .options import SequenceOptions
from .series import Layout
from .series_arff import read_relational
from .series_layouts import describe_layout, labelled_unit
from .splits import Labelled


def read_archived(path: Path, encoding: str | None, notes: list[str]) -> ts_format.TsFile | None:
    """The series of a `.ts` or relational ARFF file; None for any other."""
    if is_ts(path):
        return ts_format.read_ts(path, encoding, notes)
    return read_relational(path, encoding, notes) if is_relational(path) else None


def read_first_table(
    path: Path,
    frame: pd.DataFrame,
    layout: Layout,
    target: str | None,
    options: SequenceOptions,
    notes: list[str],
) -> tuple[Labelled, Layout, tuple[str, ...]]:
    """The training file's series, `layout` with its step, and the columns that name a series."""
    reading = options.for_tables()
    with about(path, notes) as found:
        found.append(describe_layout(layout, frame))
        table = series_tables.read_series_table(frame, layout, reading, found)
        if layout.step is None:
            layout = series_tables.with_even_step(layout, table.series)
        examples = series_tables.on_even_steps(table, layout, reading)
        taken = {*layout.unit, layout.time, *table.varying}
        holders = filter(None, [options.group_by, options.time_by])
        held_by = [find_column(name, table.rows.columns, "The column") for name in holders]
        if options.group_by and held_by[0] in table.varying:
            raise DataError(
                f"--group-by {held_by[0]!r} must be the same throughout a series, but has "
                f"{table.varying[held_by[0]]}. Name another column."
            )
        rest = table.rows[[n for n in table.rows if n not in (*taken, *held_by) or n == target]]
        target = None if target is None else find_column(target, table.rows.columns, "--target")
        _check_one_label(table, target, rest)
        target, identifiers = text.choose_target(rest, target, found)
    whole = Labelled(path, examples, table.rows[target], table.rows)
    return whole, layout, (*layout.unit, *identifiers)


def with_group(
    whole: Labelled, layout: Layout, options: SequenceOptions, notes: list[str]
) -> SequenceOptions:
    """`options` that hold out whole units, if those have the label and no flag says otherwise."""
    if whole.columns is None or options.group_by or options.time_by or options.split != "auto":
        return options
    if (name := labelled_unit(whole.columns, layout, str(whole.labels.name))) is None:
        return options
    notes.append(
        f"Each {name!r} has one label for all its series, so those stay together (--split random "
        "overrides this)."
    )
    return dataclasses.replace(options, group_by=name)


def _check_one_label(
    table: series_tables.TableSeries, target: str | None, rest: pd.DataFrame
) -> None:
    if target is None and rest.shape[1]:
        return
    if target is None:
        raise DataError(
            "It has no column of labels, one for each series: all change within a series. "
            "Add one. To predict a value of each row, use train-supervised."
        )
    if target in table.varying:
        raise DataError(
            f"The target {target!r} must be the same throughout a series, but has "
            f"{table.varying[target]}. Correct it, or name more columns with --series-by."
        )


def read_like(
    path: Path,
    layout: Layout | None,
    columns: tuple[str, ...],
    target: str,
    options: ReadOptions,
    notes: list[str],
) -> Labelled:
    """A further file, whose labels are empty if it has none. `columns` are the training table's."""
    if (file := read_archived(path, options.encoding, notes)) is not None:
        return Labelled(path, file.series, file.labels.rename(target))
    if layout is None:
        raise DataError(
            f"Training read its series from a .ts or relational ARFF file, but {path} is a table. "
            "Name data of the same kind."
        )
    headless = columns == tuple(f"column_{index + 1}" for index in range(len(columns)))
    if headless and options.header == "auto":
        options = dataclasses.replace(options, header="no")
    frame = read_table(
        path, options, [] if headless else [n for n in columns if n != target], notes
    )
    with about(path, notes) as found:
        if not name_columns(frame, []) or headless:
            frame = _by_position(frame, columns, target, found)
        if (name := match_column(target, frame.columns)) is not None:
            frame = frame.rename(columns={name: target})
        table = series_tables.read_series_table(frame, layout, options, found)
        _check_one_label(table, target, table.rows)
        examples = series_tables.on_even_steps(table, layout, options)
    blank = pd.Series("", table.rows.index, dtype="str", name=target)
    return Labelled(path, examples, table.rows.get(target, blank), table.rows)


def _by_position(
    frame: pd.DataFrame, columns: tuple[str, ...], target: str, notes: list[str]
) -> pd.DataFrame:
    names = columns if frame.shape[1] == len(columns) else [n for n in columns if n != target]
    if len(names) != frame.shape[1]:
        raise DataError(
            f"It has {counted(frame.shape[1], 'column')} but the training file had {len(columns)}. "
            "Without a header they must be the same, with or without the label; pad with NaN."
        )
    notes.append("Its columns are matched to the training file's by position.")
    return frame.set_axis(list(names), axis="columns")


def numbers_classes(labels: pd.Series) -> bool:
    """Whether labels without a name are whole numbers that run without a gap, as classes do."""
    values = pd.to_numeric(pd.Series(category_keys(labels)), errors="coerce").dropna().unique()
    dense = len(values) > 0 and np.ptp(values) <= len(values) and not (values % 1).any()
    return bool(dense and len(values) < len(labels))
