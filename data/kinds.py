"""Deciding from the training rows what kind each column is, and fitting its encoder."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trainalgo.data.cells import CellReader, Parsed, category_keys, distinct_text, locate
from trainalgo.data.encoders import MAX_CATEGORIES, CategoricalColumn, Column, NumericColumn
from trainalgo.data.errors import DataError, listing
from trainalgo.data.options import ReadOptions, flag
from trainalgo.data.spelling import (
    IDENTIFIER_NAME,
    category_key,
    find_column,
    real_spellings,
    tidy,
    truth_aliases,
)

ROWS_PER_BIN = 100
TOTAL_BINS = 512


class Reading(NamedTuple):
    kind: str  # "numeric", "date", "categorical", or else why the column is ignored
    parsed: Parsed | None = None


def fit_columns(
    frame: pd.DataFrame, target: str | None, options: ReadOptions, notes: list[str]
) -> tuple[list[Column], dict[str, str]]:
    """The encoders of the columns worth using, and the reason for ignoring each of the others."""
    forced = _forced_kinds(list(frame.columns), target, options)
    reader, real = CellReader(frame), real_spellings(options.not_missing)
    readings = {
        name: _read(reader, name, forced.get(name), options)
        for name in frame.columns
        if name != target
    }
    parsed = [reading.parsed for reading in readings.values() if reading.parsed is not None]
    binned = sum(len(np.unique(column.values)) > 2 for column in parsed)
    bins = min(options.numeric_bins, len(frame) // ROWS_PER_BIN, TOTAL_BINS // max(binned, 1))
    if binned and bins < options.numeric_bins != ReadOptions.numeric_bins:
        notes.append(f"--numeric-bins is lowered to {bins} for a table of this shape.")
    notes.extend([column.guess for column in parsed if column.guess][:1])

    columns: list[Column] = []
    ignored = {}
    for name, (kind, cells) in readings.items():
        if cells is not None:
            columns.append(NumericColumn.fit(name, kind, cells.style, cells.values, bins))
        elif kind == "categorical":
            columns.append(column := CategoricalColumn.fit(name, category_keys(frame[name], real)))
            _note_merged_spellings(frame[name], truth_aliases(column.categories), notes)
            if column.pool_others:
                notes.append(
                    f"Column {name!r} keeps its {MAX_CATEGORIES} commonest categories; the others "
                    "share one feature."
                )
        else:
            ignored[name] = kind
    if not columns:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in list(ignored.items())[:20])
        raise DataError(
            f"No column is left to learn from ({reasons or 'there is only the target'}). Keep one "
            "with --numeric or --categorical, or check --separator."
        )
    return columns, ignored


def _forced_kinds(names: list[str], target: str | None, options: ReadOptions) -> dict[str, str]:
    forced: dict[str, str] = {}
    for kind in ("numeric", "categorical", "ignore"):
        for given in getattr(options, kind):
            name = find_column(given, names, flag(kind))
            if name == target:
                raise DataError(
                    f"{flag(kind)} names the target, {name!r}. Choose the target with --target "
                    "and its kind with --task."
                )
            if forced.setdefault(name, kind) != kind:
                raise DataError(
                    f"Column {name!r} is in both {flag(forced[name])} and {flag(kind)}; keep one."
                )
    if options.group_by is not None:
        # Held-out rows are all of groups that training never sees.
        forced.setdefault(find_column(options.group_by, names, "--group-by"), "group")
    return forced


def _read(reader: CellReader, name: str, forced: str | None, options: ReadOptions) -> Reading:
    if forced is not None and forced != "numeric":
        return Reading({"ignore": "as asked", "group": "identifier"}.get(forced, forced))
    column, real = reader.frame[name], real_spellings(options.not_missing)
    if not forced and is_declared_categorical(column):
        return Reading(_kind_of_text(category_keys(column, real)))
    kind, cells = "numeric", reader.numbers(name, chosen(options.decimal))
    if cells.unreadable.any() and reader.holds_dates(name):
        kind, cells = "date", reader.dates(name, chosen(options.date_order))
    present = cells.values[~np.isnan(cells.values)]
    if forced:
        if not present.size or cells.unreadable.mean() > 0.5:
            held = locate(column, cells.unreadable) if cells.unreadable.any() else "no values"
            raise DataError(f"--numeric names {name!r}, but it has {held}. Take it off the list.")
        return Reading(kind, cells)
    if not is_numeric(column, cells):
        return Reading(_kind_of_text(category_keys(column, real)))
    if len(present) == len(column) and present.min() == present.max():
        return Reading("constant")
    if kind == "numeric" and _numbers_identify(name, present):
        return Reading("identifier")
    return Reading(kind, cells)


def chosen(option: str) -> str | None:
    """An option's value, or None if it is left to the reader."""
    return None if option == "auto" else option


def is_declared_categorical(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def is_numeric(column: pd.Series, cells: Parsed) -> bool:
    """Whether a column is numbers with at most some stray text, rather than codes or names."""
    numbers = cells.values[~np.isnan(cells.values)]
    stray = int(cells.unreadable.sum())
    if not stray or not numbers.size:
        return numbers.size > 0
    if len(np.unique(numbers)) <= 10:  # "0", "1", "2", "3+" are categories, but a typo is not
        return stray <= max(1, len(numbers) // 100) and len(numbers) >= 5 * stray
    one_marker = column[cells.unreadable].nunique() <= 3  # such as "<0.1" or "not measured"
    return stray <= len(numbers) * (1 if one_marker else 0.1)


def _numbers_identify(name: str, values: np.ndarray) -> bool:
    if len(values) < 10 or not np.isfinite(values).all() or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    if IDENTIFIER_NAME.search(name):
        return 2 * distinct > len(values)
    # A row number, with gaps where rows were held out. Measurements this dense would repeat.
    dense = distinct == len(values) and np.ptp(values) < 2 * len(values)
    return bool(dense and (len(values) >= 50 or (np.diff(values) > 0).all()))


def _kind_of_text(keys: np.ndarray) -> str:
    present = keys[keys != ""].tolist()
    distinct = set(present)
    if not present:
        return "empty"
    if len(distinct) == 1 and len(present) == len(keys):
        return "constant"
    if len(distinct) == len(present) >= 10 or len(distinct) > max(20, len(present) / 2):
        words = sum(key.count(" ") + 1 for key in distinct) / len(distinct)
        return "free text" if words >= 3 else "identifier"
    return "categorical"


def _note_merged_spellings(column: pd.Series, aliases: dict[str, str], notes: list[str]) -> None:
    spellings: dict[str, set[str]] = {}
    for cell in distinct_text(column)[1].tolist():
        if key := category_key(cell):
            spellings.setdefault(aliases.get(key, key), set()).add(tidy(cell))
    if merged := [" = ".join(sorted(group)) for group in spellings.values() if len(group) > 1]:
        notes.append(f"Column {column.name!r} has spellings read as one: {listing(merged, 3)}.")
