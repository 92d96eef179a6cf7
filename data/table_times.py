"""The time of each of a table's rows: from a column that is named or that the file is sorted by."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from trainalgo.data.cells import CellReader, category_keys, locate
from trainalgo.data.errors import DataError
from trainalgo.data.kinds import chosen, is_numeric
from trainalgo.data.options import ReadOptions
from trainalgo.data.spelling import name_key

FEWEST_TIMES = 10
MOST_STEPS_BACK = 0.02  # clocks are put back, and a file may hold one site's years after another's
PERIOD = re.compile(r"(?i)[12]\d{3}([-/ ]?[qwm]|[-/ ])\d\d?")
CALENDAR = {"year": 13 * 32 * 25, "month": 32 * 25, "day": 25, "hour": 1}


def read_times(frame: pd.DataFrame, name: str, options: ReadOptions, flag: str) -> np.ndarray:
    """Numbers that order the rows, `[rows]`: days for dates, and NaN where the time is unknown."""
    reader, column = CellReader(frame), frame[name]
    if reader.holds_dates(name):
        return reader.dates(name, chosen(options.date_order)).values
    if is_numeric(column, cells := reader.numbers(name, chosen(options.decimal))):
        return cells.values
    if _holds_periods(column):
        keys = pd.Series(category_keys(column), dtype="str")
        return keys.where(keys != "").rank(method="dense").to_numpy(float)
    raise DataError(
        f"{flag} needs dates or numbers, but {name!r} has "
        f"{locate(column, np.isnan(cells.values))}. Name another column."
    )


def _holds_periods(column: pd.Series) -> bool:
    """Months, quarters or weeks that sort as text: 2024-03, 2024Q1, 2024-W09."""
    known = set(category_keys(column).tolist()) - {""}
    return len(set(map(len, known))) == 1 and all(map(PERIOD.fullmatch, known))


def _holds_times(reader: CellReader, name: str) -> bool:
    column = reader.column(name)
    periods = PERIOD.fullmatch(str(column.array[0]).strip()) and _holds_periods(column)
    return bool(periods) or reader.holds_dates(name)


def time_columns(frame: pd.DataFrame, target: str | None) -> Iterator[tuple[str, ...]]:
    """Each column of dates or periods, and then `year`, `month`, `day` and `hour` as one."""
    reader = CellReader(frame)
    names = [str(name) for name in frame.columns if name != target]
    yield from ((name,) for name in names if _holds_times(reader, name))
    by_key = {name_key(name): name for name in names}
    if "year" in by_key:
        yield tuple(by_key[part] for part in CALENDAR if part in by_key)


def joint_times(frame: pd.DataFrame, names: tuple[str, ...], options: ReadOptions) -> np.ndarray:
    """`read_times` of one of the `time_columns`."""
    parts = [read_times(frame, name, options, "--time-by") for name in names]
    if len(names) == 1:
        return parts[0]
    return np.sum([p * CALENDAR[name_key(n)] for n, p in zip(names, parts, strict=True)], axis=0)


def in_time_order(times: np.ndarray, fewest: int = FEWEST_TIMES) -> bool:
    """Whether nearly all of `times` `[rows]` are known, and rise or fall `fewest` times or more."""
    known = times[~np.isnan(times)]
    steps = np.diff(known)
    back, on = sorted([int((steps < 0).sum()), int((steps > 0).sum())])
    enough = on >= fewest and len(known) >= 0.9 * len(times)
    # One stray row is allowed where that could not be chance.
    return enough and back <= max(MOST_STEPS_BACK * on, on >= 2 * FEWEST_TIMES)


def sorted_by(
    frame: pd.DataFrame, target: str | None, options: ReadOptions
) -> tuple[tuple[str, ...], np.ndarray] | None:
    """The first of the `time_columns` that the rows are in the order of, and their times."""
    for names in time_columns(frame, target):
        with contextlib.suppress(DataError):  # if the column is in use, its encoder will say why
            if in_time_order(times := joint_times(frame, names, options)):
                return names, times
    return None
