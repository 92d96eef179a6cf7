"""Series in tables: long, with a row for each unit and step, or wide, with one for each series."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..array_checks import FLOAT32_MAX
from ..errors import DataError, counted, lines, listing
from ..options import ReadOptions
from ..spelling import match_column
from ..tables.columns.cell_parsing import CellReader, category_keys, locate
from ..tables.columns.kinds import chosen
from ..tables.times import read_times
from ..tables.units import row_units
from .series_arrays import Layout, Series, describe, trimmed
from .series_layouts import step_columns

SECONDS_PER_DAY = 86_400
MOST_FILLED_STEPS = 10  # filling in may make a series at most this many times as long


class TableSeries(NamedTuple):
    series: list[Series]
    rows: pd.DataFrame  # one for each series, with its first filled cell of every other column
    varying: dict[str, str]  # for a column that changes within a series, where it does


def read_series_table(
    frame: pd.DataFrame, layout: Layout, options: ReadOptions, notes: list[str]
) -> TableSeries:
    """The series of `frame`, in the order in which they first appear."""
    found = (_long if layout.unit else _wide)(frame, layout, options, notes)
    notes.append(f"{describe(found.series)}.")
    return found


def _numbers(
    frame: pd.DataFrame, names: list[str], options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """float64 `[rows, len(names)]`, NaN where missing."""
    reader, columns, guesses = CellReader(frame), [], []
    for name in names:
        cells = reader.numbers(name, chosen(options.decimal))
        if (bad := cells.unreadable | (np.abs(cells.values) > FLOAT32_MAX)).any():
            raise DataError(
                f"Column {name!r} has {locate(frame[name], bad)}, where a series needs a finite "
                "number. Correct it, or empty the cell if the value is missing."
            )
        columns.append(cells.values)
        guesses += [cells.guess] if cells.guess else []
    notes += guesses[:1]
    return np.stack(columns, 1)


def _wide(
    frame: pd.DataFrame, layout: Layout, options: ReadOptions, notes: list[str]
) -> TableSeries:
    runs = step_columns([name for name in frame.columns if name not in layout.others])
    sources = [match_column(channel, runs) for channel in layout.channels]
    if None in sources or len({len(runs[str(source)]) for source in sources}) > 1:
        raise DataError(
            f"Training read a row for each series, from columns named {listing(layout.channels)} "
            f"with the step in place of #, but these are {listing(frame.columns, 12)}. Rename them."
        )
    channels = [runs[str(source)] for source in sources]
    values = np.stack([_numbers(frame, list(run), options, notes) for run in channels], 2)
    if (empty := np.isnan(values).all((1, 2))).any():
        raise DataError(
            f"There are no values on {lines(frame.index[empty].tolist())}. Remove them."
        )
    used = [name for run in channels for name in run]
    return TableSeries([trimmed(Series(row)) for row in values], frame.drop(columns=used), {})


def _long(
    frame: pd.DataFrame, layout: Layout, options: ReadOptions, notes: list[str]
) -> TableSeries:
    needed = [*layout.unit, *filter(None, [layout.time]), *layout.value_columns]
    sources = {name: match_column(name, frame.columns) for name in needed}
    if len(layout.unit) == 1 and sources[layout.unit[0]] is None and layout.time:
        notes.append(f"There is no column {layout.unit[0]!r}, so all rows are one series.")
        frame, sources[layout.unit[0]] = frame.assign(**{layout.unit[0]: "1"}), layout.unit[0]
    if missing := [name for name, source in sources.items() if source is None]:
        raise DataError(
            f"The table lacks {listing(missing)}, which training read its series from. Its "
            f"columns are {listing(frame.columns, 60)}."
        )
    frame = frame.rename(columns={source: name for name, source in sources.items()})
    for name in layout.unit:
        if (blank := category_keys(frame[name]) == "").any():
            raise DataError(
                f"Column {name!r} tells the series apart, but has {locate(frame[name], blank)}. "
                "Fill it in on every row."
            )
    if layout.stacked:
        frame, channels = _known_channels(frame, layout, notes)
    units = row_units(frame, layout.unit)
    values = _numbers(frame, [*(layout.stacked[1:] or layout.channels)], options, notes)
    times = None if layout.time is None else _step_times(frame, layout.time, options)
    owners = units * len(layout.channels) + channels if layout.stacked else units
    order = np.argsort(owners, kind="stable") if times is None else np.lexsort((times, owners))
    if times is not None:
        again = np.flatnonzero((np.diff(owners[order]) == 0) & (np.diff(times[order]) == 0))
        order = _without_repeats(frame, values, order, again, notes)
    pieces = np.split(order, np.flatnonzero(np.diff(units[order])) + 1)
    if empty := [frame.index[rows[0]] for rows in pieces if np.isnan(values[rows]).all()]:
        raise DataError(f"The series that start on {lines(empty)} have no values. Remove them.")
    series = [Series(values[r], None if times is None else times[r]) for r in pieces]
    if layout.stacked:
        count = len(layout.channels)
        series = [_unstacked(s, channels[r], count) for s, r in zip(series, pieces, strict=True)]
    others = frame.drop(columns=list(layout.value_columns)).iloc[order]
    return TableSeries(list(map(trimmed, series)), *_per_series(others, units[order]))


def _known_channels(
    frame: pd.DataFrame, layout: Layout, notes: list[str]
) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows of a stacked table that hold one of the channels, and its position, `[rows]`."""
    names = frame[layout.stacked[0]]
    channels = pd.Index(layout.channels).get_indexer(pd.Index(category_keys(names)))
    if absent := [name for at, name in enumerate(layout.channels) if at not in channels]:
        raise DataError(
            f"Column {names.name!r} never names {listing(absent)}, which training read. Add "
            "those rows, or spell the channels as in training."
        )
    if (channels < 0).any():
        notes.append(f"Skipped other channels: {locate(names, channels < 0)}.")
    return frame[channels >= 0], channels[channels >= 0]


def _unstacked(series: Series, channels: np.ndarray, count: int) -> Series:
    """Spreads `[rows, 1]` over `[time, count]`, each into its channel in `channels` `[rows]`."""
    assert series.times is not None
    times, steps = np.unique(series.times, return_inverse=True)
    values = np.full((len(times), count), np.nan)
    values[steps, channels] = series.values[:, 0]
    return Series(values, times)


def _step_times(frame: pd.DataFrame, name: str, options: ReadOptions) -> np.ndarray:
    """float64 `[rows]`; dates are in seconds, as in a `.ts` file."""
    times = read_times(frame, name, options, "--step-by")
    if (unknown := ~np.isfinite(times)).any():
        raise DataError(
            f"Column {name!r} orders the steps, but has {locate(frame[name], unknown)}. Correct "
            "or remove those rows."
        )
    return (times * SECONDS_PER_DAY).round(5) if CellReader(frame).holds_dates(name) else times


def _without_repeats(
    frame: pd.DataFrame, values: np.ndarray, order: np.ndarray, again: np.ndarray, notes: list[str]
) -> np.ndarray:
    """`order` `[rows]` less its repeats. At the positions `again`, the next row's time is equal."""
    first, second = values[order[again]], values[order[again + 1]]
    if (differ := ~np.isclose(first, second, 0, 0, equal_nan=True).all(1)).any():
        at = int(again[differ][0])
        both = frame.index[order[at : at + 2]].tolist()
        raise DataError(
            f"One series has different values for one time, on {lines(both)}. Name the columns "
            "that tell the series apart with --series-by, and give each channel a column."
        )
    if len(again):
        notes.append(f"Skipped {counted(len(again), 'repeated row')}.")
    return np.delete(order, again + 1)


def _per_series(frame: pd.DataFrame, units: np.ndarray) -> tuple[pd.DataFrame, dict[str, str]]:
    """`TableSeries.rows` and `.varying`, for a `frame` that is sorted by its `units` `[rows]`."""
    starts = np.flatnonzero(np.diff(units, prepend=-1))
    rows, varying = frame.iloc[starts].copy(), {}
    for name in frame.columns:
        keys = category_keys(frame[name])
        filled, first = np.flatnonzero(keys != ""), starts.copy()
        first[units[filled[::-1]]] = filled[::-1]
        rows[name] = frame[name].iloc[first].array
        kept = first[units]
        if len(other := np.flatnonzero((keys != "") & (keys != keys[kept]))):
            pair = np.isin(np.arange(len(frame)), [kept[other[0]], other[0]])
            varying[name] = locate(frame[name], pair)
    return rows, varying


def on_even_steps(found: TableSeries, layout: Layout, options: ReadOptions) -> list[Series]:
    """The series, without times if training had even steps. A skipped step gets missing values."""
    if layout.step is None:
        return found.series
    even = []
    for line, (values, times) in zip(found.rows.index, found.series, strict=True):
        assert times is not None
        gaps = np.diff(times) / layout.step
        whole = gaps.round().astype(int)
        fits = np.allclose(gaps, whole, 0, 0.1) and whole.all()
        if fits and whole.sum() < MOST_FILLED_STEPS * len(times):
            places = np.cumsum([0, *whole])
            filled = np.full((places[-1] + 1, values.shape[1]), np.nan)
            filled[places] = values
            values = filled
        elif not options.extrapolate:
            raise DataError(
                f"In training, {layout.time!r} rose by {layout.step:g} a step, but in the series "
                f"from line {line} it rises by {np.diff(times)[np.abs(gaps - 1).argmax()]:g}. "
                "Resample it, or add --extrapolate to take each row as one step."
            )
        even.append(Series(values))
    return even
