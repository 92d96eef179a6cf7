"""Calendar features: where in the day, week, month and year a date falls. Needs only NumPy."""

from collections.abc import Iterable

import numpy as np

# A cycle of width 2 is a point on a circle; the others are one-hot.
WIDTHS = {
    "time of day": 2,
    "hour": 24,
    "weekday": 7,
    "day of month": 2,
    "time of year": 2,
    "month": 12,
}
# The days that training must span for a cycle to be used, so that it has seen the whole cycle.
LEAST_SPAN = {"time of day": 0, "hour": 0, "weekday": 7, "day of month": 60}
LEAST_SPAN |= {"time of year": 330, "month": 700}
ROWS_PER_FEATURE = 10


def _positions(days: np.ndarray, cycle: str) -> np.ndarray:
    """Where finite `days` `[rows]` since 1970 fall: a share of the circle, or a one-hot index."""
    stamps = np.rint(days * 86_400).astype("int64").astype("datetime64[s]")
    dates = stamps.astype("datetime64[D]")
    if cycle in ("time of day", "hour"):
        seconds = (stamps - dates).astype(int)
        return seconds // 3600 if cycle == "hour" else seconds / 86_400
    if cycle == "weekday":
        return (dates.astype(int) + 3) % 7  # Monday is 0
    if cycle == "month":
        return dates.astype("datetime64[M]").astype(int) % 12
    length = np.timedelta64(1, "M") if cycle == "day of month" else np.timedelta64(1, "Y")
    period = dates.astype("datetime64[M]" if cycle == "day of month" else "datetime64[Y]")
    start, end = period.astype("datetime64[D]"), (period + length).astype("datetime64[D]")
    return (dates - start) / (end - start)


def cycles_of(days: np.ndarray) -> tuple[str, ...]:
    """The cycles that can be learnt from the training dates `days` `[rows]`, NaN where missing."""
    days = days[np.isfinite(days)]
    return tuple(
        cycle
        for cycle, width in WIDTHS.items()
        if len(days) >= ROWS_PER_FEATURE * width
        and np.ptp(days) >= LEAST_SPAN[cycle]
        and np.ptp(_positions(days, cycle)) > 0
    )


def encode(days: np.ndarray, cycles: Iterable[str], out: np.ndarray) -> None:
    """Writes `days` `[rows]` into the zeros `out` `[rows, width]`. A missing date stays zeros."""
    rows, start = np.flatnonzero(np.isfinite(days)), 0
    for cycle in cycles:
        positions = _positions(days[rows], cycle)
        if WIDTHS[cycle] == 2:
            angles = 2 * np.pi * positions
            out[rows, start], out[rows, start + 1] = np.sin(angles), np.cos(angles)
        else:
            out[rows, start + positions] = 1
        start += WIDTHS[cycle]
