"""Series of numbers, of any length and with any gaps, as padded and scaled arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, counted

MOST_DEVIATIONS = 1e6  # keeps a wild value in new data finite in float32
INVERTED = -0.5  # the correlation below which two channels of a recording cancel


class Series(NamedTuple):
    values: np.ndarray  # [time, channels], NaN where missing
    times: np.ndarray | None = None  # float64 [time], rising; dates are in seconds


@dataclass(frozen=True)
class Layout:
    """Where a table keeps its series: in a row for each step, or without `unit`, one in each row.

    Attributes:
        unit: The columns that tell the series apart.
        time: The column that orders the steps of a series.
        channels: The columns of values; or their names with `#` for the step, such as `x_#`.
        step: The gap in `time` between steps, if it was constant in training.
        others: Columns that are no steps, however they are named.
        stacked: If a row holds one channel's value, the columns of its name and of that value.
    """

    unit: tuple[str, ...] = ()
    time: str | None = None
    channels: tuple[str, ...] = ()
    step: float | None = None
    others: tuple[str, ...] = ()
    stacked: tuple[str, ...] = ()

    @property
    def value_columns(self) -> tuple[str, ...]:
        return self.stacked or self.channels


def trimmed(series: Series) -> Series:
    """`series` without the missing steps at its end, with which the archives pad a short one."""
    known = np.flatnonzero(~np.isnan(series.values).all(1))
    if not len(known):
        raise DataError("has no values. Remove it.")
    end = known[-1] + 1
    return Series(series.values[:end], None if series.times is None else series.times[:end])


def describe(rows: Sequence[Series]) -> str:
    """The start of the note on a file's series, without a full stop."""
    sizes = [len(series.values) for series in rows]
    steps = f"{min(sizes):,} to " * (min(sizes) < max(sizes)) + counted(max(sizes), "step")
    return f"Read {len(rows):,} series of {counted(rows[0].values.shape[1], 'channel')} and {steps}"


def as_series(example: Any, row: int) -> Series:
    """An array `[time]` or `[time, channels]`, or a tuple `(times, values)`, checked."""
    if isinstance(example, Series):
        return example
    stamped = isinstance(example, tuple) and len(example) == 2 and hasattr(example[0], "__len__")
    try:
        values = np.asarray(example[1] if stamped else example, np.float64)
        times = _as_times(np.asarray(example[0])) if stamped else None
    except (TypeError, ValueError) as error:
        raise DataError(f"Example {row} is not an array of numbers: {error}") from None
    if values.ndim not in (1, 2) or not values.size:
        raise DataError(
            f"Example {row} has shape {values.shape}; pass a list of arrays, each [time] or "
            "[time, channels] with at least one step."
        )
    if np.isinf(values).any():
        raise DataError(f"Example {row} has an infinite value; write NaN where one is missing.")
    if times is not None and (times.shape != values.shape[:1] or not (np.diff(times) > 0).all()):
        raise DataError(f"Example {row} needs one time for each step, each later than the last.")
    return Series(values.reshape(len(values), -1), times)


def _as_times(times: np.ndarray) -> np.ndarray:
    if times.dtype.kind == "M":
        times = times - times[:1]
    return times / np.timedelta64(1, "s") if times.dtype.kind == "m" else times.astype(np.float64)


def fit_channels(rows: Sequence[Series]) -> dict[str, Any]:
    """The fields of `SequencePreprocessing` that come from each channel's known values.

    A constant channel gets the scale 1, and one without any values the range (0, 0).
    """
    values = np.concatenate([series.values for series in rows], dtype=np.float64)
    known = np.maximum((~np.isnan(values)).sum(0), 1)
    mean = np.nansum(values, 0) / known
    deviation = np.sqrt(np.nansum((values - mean) ** 2, 0) / known)
    deviation[deviation <= 1e-12 * np.abs(mean)] = 1
    ends = np.nan_to_num([np.fmin.reduce(values), np.fmax.reduce(values)])
    return {
        "channels": len(mean),
        "mean": tuple(mean.tolist()),
        "scale": tuple(deviation.tolist()),
        "ranges": tuple(zip(*ends.tolist(), strict=True)),
    }


def spacing(rows: Sequence[Series]) -> tuple[float | None, bool]:
    """The median time between two steps, None if there are no such gaps, and whether all agree."""
    gaps = np.concatenate([[], *(np.diff(s.times) for s in rows if s.times is not None)])
    if not len(gaps):
        return None, True
    median = float(np.median(gaps))
    return median, np.allclose(gaps, median, 1e-3, 0)


def standardised(series: Series, mean: Sequence[float], scale: Sequence[float]) -> np.ndarray:
    """`[time, channels]`, with gaps interpolated, and a channel without values at its mean."""
    values = (series.values - np.asarray(mean)) / np.asarray(scale)
    missing = np.isnan(values)
    times = np.arange(len(values)) if series.times is None else series.times
    for channel in np.flatnonzero(missing.any(0)):
        known = ~missing[:, channel]
        values[:, channel] = (
            np.interp(times, times[known], values[known, channel]) if known.any() else 0
        )
    return values.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)


def mono(samples: np.ndarray) -> np.ndarray:
    """float64 `[time]`: the mean of `samples` `[time, channels]`, inverted ones turned back."""
    if samples.shape[1] > 1:
        waves = np.nan_to_num(samples.astype(np.float64))
        waves -= waves.mean(0)
        loudness = np.linalg.norm(waves, axis=0)
        lead = (2 * loudness >= loudness.max()).argmax()
        inverted = waves[:, lead] @ waves < INVERTED * loudness[lead] * loudness
        samples = np.where(inverted, -1.0, 1.0) * samples
    return samples.mean(1, np.float64)


def timesteps(rows: Sequence[Series], length: int, unit: float) -> np.ndarray:
    """The gap before each step in `unit`s, float32 `[rows, length]`; 1 where there is none."""
    gaps = np.ones((len(rows), length), np.float32)
    for row, (_, times) in enumerate(rows):
        if times is not None:
            gaps[row, 1 : len(times)] = np.diff(times[:length]) / unit
    return gaps
