"""Decides from the training rows what kind each column is, and fits its encoder."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...encoder_inputs import TextEmbedder
from ...errors import DataError, listing
from ...options import ReadOptions, flag
from ...spelling import (
    CODE_NAME,
    IDENTIFIER_NAME,
    PADDED,
    QUANTITY_NAME,
    ROW_NAMES,
    ROW_WEIGHTS,
    category_key,
    find_column,
    padded_twins,
    real_spellings,
    tidy,
    truth_aliases,
)
from .cell_parsing import CellReader, Parsed, category_keys, column_has, locate, locate_first
from .dates import DATE_NAME, numbers_are_dates
from .encoders import MAX_CATEGORIES, CategoricalColumn, Column, DateColumn, NumericColumn
from .strings import as_text, distinct_strings, matches
from .texts import TextColumn, tidied

LEFT_OUT = {"ignore": "as asked", "group": "identifier", "weight": ROW_WEIGHTS}
FREE_TEXT = "free text"
ENCODE_TEXT = "To learn from the text, add --pretrained sentence-transformers/all-MiniLM-L6-v2"
ROWS_PER_BIN = 100
TOTAL_BINS = 512
FEWEST_CLOCK_TIMES = 100  # distinct numbers like 0824 that make a column times of day
MOST_UNITS = 4  # more suffixes than this are names, such as streets after house numbers


class ColumnKind(NamedTuple):
    kind: str  # "numeric", "date", "categorical", or else why the column is ignored
    parsed: Parsed | None = None
    codes: frozenset[str] = frozenset()  # the categories that keep their leading zeros


def fit_columns(
    frame: pd.DataFrame,
    targets: Container[str],
    options: ReadOptions,
    notes: list[str],
    embedder: TextEmbedder | None = None,
) -> tuple[tuple[Column, ...], dict[str, str], dict[str, tuple[float, float]], dict[str, str]]:
    """The `columns`, `ignored`, `ranges` and `units` of a `TablePreprocessing`."""
    forced = _forced_kinds(list(frame.columns), targets, options)
    if options.text and embedder is None:
        raise DataError("--text needs an encoder; add --pretrained, or leave it out.")
    reader, real = CellReader(frame), real_spellings(options.not_missing)
    kinds = {
        name: _kind_of(reader, name, forced.get(name), options)
        for name in frame.columns
        if name not in targets
    }
    parsed = [column.parsed for column in kinds.values() if column.parsed is not None]
    binned = sum(_has_three_values(column.values) for column in parsed)
    bins = min(options.numeric_bins, len(frame) // ROWS_PER_BIN, TOTAL_BINS // max(binned, 1))
    if binned and bins < options.numeric_bins != ReadOptions.numeric_bins:
        notes.append(f"--numeric-bins is lowered to {bins} for a table of this shape.")
    notes.extend([column.guess for column in parsed if column.guess][:1])

    columns: list[Column] = []
    ignored, ranges, units = {}, {}, {}
    for name, (kind, cells, codes) in kinds.items():
        if cells is not None and kind == "date":
            columns.append(_fit_dates(name, cells, bins))
        elif cells is not None:
            columns.append(NumericColumn.fit(name, kind, cells.style, cells.values, bins))
            finite = cells.values[np.isfinite(cells.values)]
            ranges[name] = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
            if used := cells.units_by_use():
                units[name] = used[0]
        elif kind == "categorical":
            keys = category_keys(reader.column(name), real | codes)
            columns.append(column := CategoricalColumn.fit(name, keys))
            aliases = truth_aliases(column.categories)
            _note_merged_spellings(reader.column(name), codes, aliases, notes)
            if column.pool_others:
                notes.append(
                    f"Column {name!r} keeps its {MAX_CATEGORIES} commonest categories; the others "
                    "share one feature."
                )
        elif kind == FREE_TEXT and embedder is not None:
            texts = tidied(reader.column(name))
            columns.append(TextColumn.fit(name, texts, embedder))
        else:
            ignored[name] = kind
            if kind in ("identifier", FREE_TEXT) and name not in forced:
                notes.extend(_hints_for_ignored(reader.column(name)))
    if embedder is not None and FREE_TEXT not in (column.kind for column in kinds.values()):
        raise DataError(
            "--pretrained encodes a table's free text, but no column looks like that. Name one "
            "with --text, or leave out --pretrained."
        )
    if not columns:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in list(ignored.items())[:20])
        hint = f" {ENCODE_TEXT}" if FREE_TEXT in ignored.values() else ""
        raise DataError(
            f"No column is left to learn from ({reasons or 'there is only the target'}). Keep one "
            f"with --numeric or --categorical, or check --separator.{hint}"
        )
    return tuple(columns), ignored, ranges, units


def _has_three_values(values: np.ndarray) -> bool:
    first = {value for value in values[:16].tolist() if math.isfinite(value)}  # often spares a sort
    return len(first) > 2 or len(np.unique(values)) > 2


def _fit_dates(name: str, cells: Parsed, bins: int) -> DateColumn:
    stated = np.empty(0) if cells.offsets is None else cells.offsets[~np.isnan(cells.offsets)]
    offsets, counts = np.unique(stated, return_counts=True)
    zones = tuple(offsets[np.argsort(-counts, kind="stable")].tolist())
    days = cells.local_days()
    return DateColumn.around(NumericColumn.fit(name, "date", cells.style, days, bins), days, zones)


def _forced_kinds(
    names: list[str], targets: Container[str], options: ReadOptions
) -> dict[str, str]:
    forced: dict[str, str] = {}
    for kind in ("numeric", "categorical", "text", "ignore"):
        for given in getattr(options, kind):
            name = find_column(given, names, flag(kind))
            if name in targets:
                raise DataError(
                    f"{flag(kind)} names the target, {name!r}. Choose the target with --target "
                    "and its kind with --task."
                )
            if forced.setdefault(name, kind) != kind:
                raise DataError(
                    f"Column {name!r} is in both {flag(forced[name])} and {flag(kind)}; keep one."
                )
    if options.weight is not None:
        name = find_column(options.weight, names, "--weight")
        if (kind := forced.get(name, "ignore")) != "ignore":
            raise DataError(
                f"{flag(kind)} names the weight, {name!r}, which is never a feature. To learn from "
                "it too, copy the column."
            )
        forced[name] = "weight"
    if options.group_by is not None:
        # The group is no feature, since held-out rows are of groups that training never sees.
        forced.setdefault(find_column(options.group_by, names, "--group-by"), "group")
    return forced


def _kind_of(reader: CellReader, name: str, forced: str | None, options: ReadOptions) -> ColumnKind:
    if forced in LEFT_OUT:
        return ColumnKind(LEFT_OUT[forced])
    if name == ROW_NAMES and not forced:
        return ColumnKind("identifier")
    column = reader.column(name)
    if forced == "text":
        return ColumnKind(FREE_TEXT if any(tidied(column)) else "empty")
    if forced == "categorical":
        return _as_categories(column, options)._replace(kind=forced)
    if not forced and column.dtype == "category":
        return _as_categories(column, options)
    kind, cells = _numbers_or_dates(reader, name, bool(forced), options)
    present = cells.values[~np.isnan(cells.values)]
    if forced:
        if not present.size or cells.unreadable.mean() > 0.5:
            held = locate(column, cells.unreadable) if cells.unreadable.any() else "no values"
            raise DataError(f"--numeric names {name!r}, but it has {held}. Take it off the list.")
        return ColumnKind(kind, cells)
    if not is_numeric(column, cells):
        textual = _as_categories(column, options)
        if textual.kind != "categorical" and _is_in_several_units(cells):
            raise several_units(column, cells, "or --ignore the column")
        return textual
    if kind == "numeric" and (codes := padded_codes(column, cells)):
        textual = _as_categories(column, options, codes)
        if not _are_padded_measures(name, present, textual.kind):
            return textual
    coded = kind == "numeric" and (CODE_NAME.search(name) or _are_dotted_codes(column, present))
    if coded and (textual := _as_categories(column, options)).kind == "categorical":
        return textual
    if len(cells.units_by_use()) > 1:
        raise several_units(column, cells, "or take the figures as they are with --numeric")
    if len(present) == len(column) and present.min() == present.max():
        return ColumnKind("constant")
    if kind == "numeric" and cells.units is None and _are_identifiers(name, present):
        return ColumnKind("identifier")
    return ColumnKind(kind, cells)


def _numbers_or_dates(
    reader: CellReader, name: str, forced: bool, options: ReadOptions
) -> tuple[str, Parsed]:
    if not reader.opens_with_dates(name):  # parsing dates as numbers first would be slow
        cells = reader.numbers(name, chosen(options.decimal))
        worded = cells.unreadable.any()
        counted = (
            not (worded or forced) and cells.units is None and numbers_are_dates(name, cells.values)
        )
        if not (counted or (worded and reader.holds_dates(name))):
            return "numeric", cells
    return "date", reader.dates(name, chosen(options.date_order))


def _as_categories(
    column: pd.Series, options: ReadOptions, codes: frozenset[str] = frozenset()
) -> ColumnKind:
    codes |= padded_twins(distinct_strings(column)[1])
    keys = category_keys(column, real_spellings(options.not_missing) | codes)
    return ColumnKind(_kind_of_text(keys), None, codes)


def padded_codes(column: pd.Series, cells: Parsed) -> frozenset[str]:
    """The zero-padded cells, like 02116, in a column of whole numbers. They suggest codes."""
    if cells.style or column.dtype.kind in "biuf" or QUANTITY_NAME.search(str(column.name)):
        return frozenset()
    values = cells.values[np.isfinite(cells.values)]
    if (values % 1).any() or (values < 0).any():
        return frozenset()
    padded = matches(text := as_text(column), f" *{PADDED.pattern} *")
    return frozenset(text[padded].str.strip().unique()) if padded.any() else frozenset()


def _are_padded_measures(name: str, values: np.ndarray, kind_as_text: str) -> bool:
    """Whether numbers like 0824 are no codes: times of day, or too many values for categories."""
    if values.max() > 9999 or CODE_NAME.search(name) or IDENTIFIER_NAME.search(name):
        return False
    distinct = np.unique(values)
    clock = distinct[-1] <= 2400 and 55 <= (distinct % 100).max() < 60
    varied = kind_as_text == "identifier" and len(distinct) < len(values)
    return bool(varied or (clock and len(distinct) >= FEWEST_CLOCK_TIMES))


def _are_dotted_codes(column: pd.Series, values: np.ndarray) -> bool:
    """Whether the cells are codes like 038.9 and 250.01: zero-padded, with varying decimals."""
    if column.dtype.kind in "biuf" or 2 * len(pd.unique(values)) > len(values) or values.max() < 10:
        return False
    text = as_text(column)
    if not matches(text, r"0[0-9]+\.[0-9]+").any():
        return False
    decimals = text[matches(text, r"[0-9]+\.[0-9]+")].str.replace(r".*\.", "", regex=True)
    return decimals.str.len().nunique() > 1


def _hints_for_ignored(column: pd.Series) -> Iterator[str]:
    """A note on how to make an ignored column usable, if it seems to hold dates or numbers."""
    name, text = str(column.name), as_text(column.head(100))
    if IDENTIFIER_NAME.search(name) or not (filled := matches(text, "[0-9].*|.*[0-9]{4}.*")).any():
        return
    where = column_has(column.head(100), filled)
    if DATE_NAME.search(name) or matches(text[filled], r"[0-9]{1,2}\.? \pL.* [0-9]{4}.*").all():
        yield f"{where}. If these are dates, write them as 2024-01-31 or with English months."
    elif matches(text[filled], r"[0-9.]{1,5}(?: ?[/x] ?[0-9.]{1,5})+[ \pL]*").all():
        yield f"{where}, which is several numbers. To use them, give each a column."


def _is_in_several_units(cells: Parsed) -> bool:
    units = cells.units_by_use(readable=False)
    if cells.units is None or not 1 < len(units) <= MOST_UNITS or max(map(len, units)) < 2:
        return False  # single letters end codes, such as the seat 12A
    return bool((cells.units[cells.unreadable] != "").mean() > 0.9)


def several_units(column: pd.Series, cells: Parsed, other_fix: str) -> DataError:
    commonest = cells.units_by_use(readable=False)[:2]
    first, second = (locate_first(column, cells.in_unit(unit)) for unit in commonest)
    return DataError(
        f"Column {column.name!r} is in several units: {first} and {second}. Convert them to one, "
        f"{other_fix}."
    )


def chosen(option: str) -> str | None:
    """An option's value, or None for "auto"."""
    return None if option == "auto" else option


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


def _are_identifiers(name: str, values: np.ndarray) -> bool:
    if len(values) < 10 or not np.isfinite(values).all() or (values % 1).any():
        return False
    if IDENTIFIER_NAME.search(name):
        return 2 * len(np.unique(values)) > len(values)
    # Row numbers are dense and distinct, with gaps for held-out rows. Measurements would repeat.
    dense = 0.5 <= len(values) / (np.ptp(values) + 1) <= 1 and len(np.unique(values)) == len(values)
    return bool(dense and (len(values) >= 50 or (np.diff(values) > 0).all()))


def _kind_of_text(keys: np.ndarray) -> str:
    """Returns "categorical", or why a column with the `keys` `[rows]` is ignored."""
    present = keys[keys != ""].tolist()
    distinct = set(present)
    if not present:
        return "empty"
    if len(distinct) == 1 and len(present) == len(keys):
        return "constant"
    if len(distinct) == len(present) >= 10 or len(distinct) > max(20, len(present) / 2):
        words = sum(key.count(" ") + 1 for key in distinct) / len(distinct)
        return FREE_TEXT if words >= 3 else "identifier"
    return "categorical"


def _note_merged_spellings(
    column: pd.Series, codes: frozenset[str], aliases: dict[str, str], notes: list[str]
) -> None:
    spellings: dict[str, set[str]] = {}
    for cell in distinct_strings(column)[1]:
        if key := category_key(cell, codes):
            spellings.setdefault(aliases.get(key, key), set()).add(tidy(cell))
    if merged := [" = ".join(sorted(group)) for group in spellings.values() if len(group) > 1]:
        notes.append(f"Column {column.name!r} has spellings read as one: {listing(merged, 3)}.")
