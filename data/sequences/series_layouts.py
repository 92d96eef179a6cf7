"""Telling from a table's names and values where its series are."""

import calendar
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import DataError, listing
from ..spelling import IDENTIFIER_NAME, find_column, name_key
from ..tables.columns.cell_parsing import CellReader, category_keys
from ..tables.columns.kinds import chosen, is_numeric
from ..tables.columns.strings import distinct_text
from ..tables.units import TIME_NAME, UNIT_WORDS, is_key, row_units
from .options import SequenceOptions
from .series_arrays import Layout

FEWEST_STEPS = 3
NUMBERED = re.compile(r"(.*?)((?:(?<![^\W_])-|(?<=t)-)?\d+(?:\.\d+)?)(\D*)")
MONTHS = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
    if name
}
UNIT_NAME = re.compile(rf"(?i)(^|[^a-z])({UNIT_WORDS})([^a-z]|$)")
CHANNEL_NAME = re.compile(
    r"(sensor|channel|variable|var|signal|metric|measure|measurement|feature|parameter|param|axis"
    r"|quantity|indicator|tag|key|name)(name|type|id)?"
)


def step_columns(names: Sequence[str]) -> dict[str, dict[str, float]]:
    """The columns that count steps, in order and by their pattern: `x_#` for `x_1`, `x_2`, `x_3`.

    Columns that are named by dates or months have the pattern `#`.
    """
    runs: dict[str, dict[str, float]] = {}
    dated = [
        name for name in names if re.fullmatch(r"[^_]*\d[^_]*[-/. ][^_]*|\D{3,9}[- ]\d+", name)
    ]
    reader = CellReader(pd.DataFrame({"": pd.Series(dated, dtype="str")}))
    if len(dated) >= FEWEST_STEPS and reader.holds_dates(""):
        # Day first or month first: the reading under which the file's columns are in order wins.
        readings = [reader.dates("", order).values for order in ("day-first", "month-first")]
        days = next((d for d in readings if abs(np.sign(np.diff(d)).sum()) == len(d) - 1), None)
        days = readings[0] if days is None else days
        runs["#"] = {name: day for name, day in zip(dated, days, strict=True) if day == day}
    for position, name in enumerate(names):
        if name.lower() in MONTHS:
            runs.setdefault("#", {})[name] = position  # a year may start in April
        elif name not in runs.get("#", ()) and (match := NUMBERED.fullmatch(name)):
            runs.setdefault(f"{match[1]}#{match[3]}", {})[name] = float(match[2])
    return {pattern: dict(sorted(run.items(), key=lambda i: i[1])) for pattern, run in runs.items()}


class _Column(NamedTuple):
    distinct: int
    numeric: bool
    whole: bool  # only whole numbers
    timely: bool  # holds dates, or is named as a time
    measured: bool  # fit to be a channel, unlike a time or row number, which could leak the label


def _survey(frame: pd.DataFrame, name: str, options: SequenceOptions) -> _Column:
    reader = CellReader(frame)
    distinct, dates = len(distinct_text(frame[name])[1]), reader.holds_dates(name)
    timely = dates or TIME_NAME.fullmatch(name_key(name)) is not None
    cells = reader.numbers(name, chosen(options.decimal) or "point")
    numeric = not dates and is_numeric(frame[name], cells)
    whole = numeric and not np.nansum(cells.values % 1)
    measured = numeric and not timely and not IDENTIFIER_NAME.search(name)
    if measured and whole and distinct == len(frame):  # perhaps the rows' numbers
        values = reader.numbers(name, "point").values
        measured = bool(np.nanmax(values) - np.nanmin(values) >= 2 * len(frame))
    return _Column(distinct, numeric, whole, timely, measured)


def find_layout(
    frame: pd.DataFrame, named: bool, target: str | None, options: SequenceOptions
) -> tuple[Layout, str | None] | None:
    """Where the series are, if there are any, and the target if that goes with the layout."""
    target = None if target is None else find_column(target, frame.columns, "--target")
    if options.series_by or options.step_by:
        if (layout := _long(frame, target, options)) is None:
            raise DataError("No column tells the series apart. Name it with --series-by.")
        return layout, target
    runs = step_columns([name for name in frame.columns if name != target])
    most = max(map(len, runs.values()), default=0)
    # Channels are often numbered too: sensor_1, sensor_2. A unit and a time tell those apart.
    layout = _long(frame, target, options) if named else None
    if layout is not None and (layout.time or most < FEWEST_STEPS):
        return layout, target
    if most < FEWEST_STEPS:
        return None
    if not named and target is None:
        target = _end_label(frame, options)
    apart = {*filter(None, [target, options.group_by, options.time_by])}
    apart = {find_column(name, frame.columns, "The column") for name in apart}
    if not named:  # columns of text at either end, such as names, are no steps
        ends = {*frame.columns[:3], *frame.columns[-3:]}
        filled = [name for name in ends if (category_keys(frame[name]) != "").any()]
        apart |= {name for name in filled if not _survey(frame, name, options).numeric}
    runs = step_columns([name for name in frame.columns if name not in apart])
    patterns = [find_column(name, runs, "--channels") for name in options.channels]
    most = max(map(len, runs.values()), default=0)
    patterns = patterns or [pattern for pattern, run in runs.items() if len(run) == most]
    if most < FEWEST_STEPS or not _survey(frame, next(iter(runs[patterns[0]])), options).numeric:
        return None
    return Layout(channels=tuple(patterns), others=tuple(sorted(apart))), target


def _end_label(frame: pd.DataFrame, options: SequenceOptions) -> str:
    """The label column of a table without a header: the first, as in the UCR archive, or last."""
    ends = {name: _survey(frame, name, options) for name in frame.columns[[0, -1]]}
    labels = [
        name
        for name, column in ends.items()
        if (column.whole or not column.numeric)
        and 1 < column.distinct < max(len(frame), 3)
        and (category_keys(frame[name]) != "").mean() > 0.5
    ]
    if len(labels) == 2:  # series of whole numbers, whose ends look like the steps beside them
        inner = dict(zip(ends, frame.columns[[1, -2]], strict=True))
        values = {name: set(category_keys(frame[name])) for name in (*ends, *inner.values())}
        alike = {
            n: len(values[n] & values[i]) / len(values[n] | values[i]) for n, i in inner.items()
        }
        labels = [name for name in labels if 2 * alike[name] < max(alike.values())]
    if len(labels) != 1:
        raise DataError(
            "It has no header, and the label could be at either end of a row. Name it with "
            f"--target {frame.columns[0]} or --target {frame.columns[-1]}."
        )
    return labels[0]


def _long(frame: pd.DataFrame, target: str | None, options: SequenceOptions) -> Layout | None:
    """The layout, if the table has a row for each step of each series."""
    names = [name for name in frame.columns if name != target]
    asked = bool(options.series_by or options.step_by)
    runs = step_columns(names).values()
    numbered = {name for run in runs if len(run) >= FEWEST_STEPS for name in run}
    columns = {name: _survey(frame, name, options) for name in names if name not in numbered}
    times = [name for name, column in columns.items() if column.timely]
    times.sort(key=lambda name: -columns[name].distinct)
    if options.step_by:
        times = [find_column(options.step_by, names, "--step-by")]
    given = tuple(find_column(name, names, "--series-by") for name in options.series_by)
    units = [given] if given else list(_possible_units(columns, times, len(frame)))
    stackings = (
        _stacked(frame, (*unit, name, time), target, columns)
        for name in columns
        if CHANNEL_NAME.fullmatch(name_key(name)) and not numbered
        for unit in units
        for time in times
        if name not in unit and time not in unit
    )
    if layout := next(filter(None, stackings), None):
        named = [find_column(name, layout.channels, "--channels") for name in options.channels]
        return dataclasses.replace(layout, channels=tuple(named) or layout.channels)
    pairs = ((u, t) for u in units for t in times if t not in u and is_key(frame, (*u, t)))
    unit, time = next(pairs, (None, None))
    if unit is None:
        # With a time that no unit makes unique, the reader will say on which lines it repeats.
        unit = next((unit for unit in units if given or all(map(_is_named_as_unit, unit))), None)
        if unit is None or (numbered and not asked):
            return None
        time = times[0] if times else _counter(frame, unit, columns)
    owners = row_units(frame, unit)
    if not asked and FEWEST_STEPS * (owners.max() + 1) > len(frame):
        return None
    channels = [find_column(name, names, "--channels") for name in options.channels]
    if not channels:
        columns |= {name: _survey(frame, name, options) for name in numbered}
        channels = [
            name
            for name in names
            if name not in (*unit, time)
            and columns[name].measured
            and row_units(frame, (*unit, name)).max() > owners.max()
        ]
    if not channels and asked:
        raise DataError("No column of numbers changes within a series. Name some with --channels.")
    return Layout(unit, time, tuple(channels)) if channels else None


def _stacked(
    frame: pd.DataFrame, key: tuple[str, ...], target: str | None, columns: dict[str, _Column]
) -> Layout | None:
    """The layout, if each row has one channel's value. `key` is (*unit, channel, time)."""
    unit, (name, time) = key[:-2], key[-2:]
    units, kinds = row_units(frame, unit).max() + 1, columns[name].distinct
    pairs = row_units(frame, (*unit, name)).max() + 1
    if kinds < 2 or 2 * pairs <= units * kinds or not is_key(frame, key):
        return None
    rest = [other for other in columns if other not in key]
    values = [other for other in rest if columns[other].measured]
    values = [other for other in values if row_units(frame, (*unit, name, other)).max() >= pairs]
    labels = [target] if target else [other for other in rest if other not in values]
    if len(values) != 1 or not any(is_fixed(frame, unit, label) for label in labels):
        return None
    names = sorted(set(category_keys(frame[name])) - {""})
    return Layout(unit, time, tuple(names), stacked=(name, values[0]))


def is_fixed(frame: pd.DataFrame, unit: Sequence[str], name: str) -> bool:
    """Whether column `name`, where it is filled, has one value for each `unit`."""
    filled = frame[category_keys(frame[name]) != ""]
    return (
        len(filled) > 0 and row_units(filled, (*unit, name)).max() == row_units(filled, unit).max()
    )


def _is_named_as_unit(name: str) -> bool:
    return bool(IDENTIFIER_NAME.search(name) or UNIT_NAME.search(name))


def _possible_units(
    columns: dict[str, _Column], times: list[str], rows: int
) -> Iterator[tuple[str, ...]]:
    """The columns that could tell the series apart, likeliest first.

    Those named as units lead, then those of text, then combinations, then any whole numbers.
    """
    repeating = [
        name
        for name, column in columns.items()
        if name not in times
        and 1 < column.distinct <= rows / 2
        and (column.whole or not column.numeric)
    ]
    repeating.sort(key=lambda name: -columns[name].distinct)
    called = [name for name in repeating if _is_named_as_unit(name)]
    worded = [name for name in repeating if not columns[name].numeric and name not in called]
    if len(called) > 1 and not times:  # trial 1 of one subject is not trial 1 of another
        yield tuple(sorted(called, key=list(columns).index))
    yield from ((name,) for name in (*called, *worded))
    if len(called) > 1:
        yield tuple(sorted(called, key=list(columns).index))
    yield from ((*called, name) for name in reversed(worded) if called)
    yield from ((name,) for name in reversed(repeating) if name not in (*called, *worded))


def _counter(frame: pd.DataFrame, unit: Sequence[str], columns: dict[str, _Column]) -> str | None:
    """A column of any name that counts each series' steps."""
    owners = row_units(frame, unit)
    for name, column in columns.items():
        if column.whole and name not in unit and is_key(frame, (*unit, name)):
            steps = pd.Series(CellReader(frame).numbers(name, "point").values).groupby(owners)
            if (steps.max() - steps.min() < 2 * steps.size()).all():
                return name
    return None


def describe_layout(layout: Layout, frame: pd.DataFrame) -> str:
    if layout.unit:
        order = f"by {layout.time!r}" if layout.time else "as in the file"
        return (
            f"Each {listing(layout.unit)} is a series of {listing(layout.channels, 30)}, ordered "
            f"{order} (--series-by, --channels and --step-by override this)."
        )
    runs = step_columns([name for name in frame.columns if name not in layout.others])
    steps = [list(runs[pattern]) for pattern in layout.channels if pattern in runs]
    spans = "; ".join(f"{names[0]!r} to {names[-1]!r}" for names in steps)
    return f"Each row is a series, from {spans}."
