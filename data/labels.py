"""What a target's numbers are, by one rule for tables, shards and arrays. NumPy only."""

import re

import numpy as np

FEW_CLASSES, MOST_NUMBERED_CLASSES, ROWS_PER_CLASS = 10, 20, 5
FEWEST_COUNTS = 6
CLASS_NAME = re.compile(r"(?i)(^|[^a-z])(class|label|category)")
NO_NAME = re.compile(r"(?i)|y|targets?|column_\d+|\d+")
COUNT_NAME = re.compile(
    r"(?i)(^|[^a-z])(counts?|cnt|qty|quantity)($|[^a-z])|^(n|num|number.of)[ _]"
)
ROUNDING = 1e-5  # of the standard deviation, that float32 may take from a regression target
FAR_OUT = 100  # times the range of the middle 90%
GAP, MOST_STRAYS = 10, 3  # times the range of the other values; different values beyond it
FAR_OUT_ADVICE = (
    "so far from the rest as to decide the fit. Empty or remove such values if they are codes or "
    "mistakes, or predict the logarithm."
)
NINES = re.compile(r"-9+[78]?|9{3,}[78]?")


def are_classes(values: np.ndarray, counts: np.ndarray, name: str = "") -> bool:
    """Whether a target numbers classes. `values` are ascending, and each has `counts` rows.

    Whole numbers that repeat are classes, unless they thin out towards an end, as counts and
    measurements do. Many classes must also be numbered from 0 or 1 without a gap, under a `name`
    that says nothing else.
    """
    distinct, rows = len(values), counts.sum()
    if distinct <= 2:
        return True
    if (values % 1).any() or 2 * distinct > rows:
        return False
    if CLASS_NAME.search(name) or COUNT_NAME.search(name):
        return bool(CLASS_NAME.search(name))
    fifth, steps = max(round(distinct / 5), 1), np.diff(values.astype(float))
    thin_start, thin_end = (
        3 * end.mean() < counts.mean() for end in (counts[:fifth], counts[-fifth:])
    )
    if distinct > MOST_NUMBERED_CLASSES:
        numbered = values[0] in (0, 1) and (steps == 1).all() and rows >= ROWS_PER_CLASS * distinct
        return bool(numbered and NO_NAME.fullmatch(name) and not (thin_start or thin_end))
    if np.median(steps) > 1:  # codes, such as 200, 301 and 404
        return True
    if distinct > FEW_CLASSES:
        return not (thin_start or thin_end)
    return not (distinct >= FEWEST_COUNTS and values[0] == 0 and thin_end and _has_one_peak(counts))


def _has_one_peak(counts: np.ndarray) -> bool:
    """Up to the noise of counting."""
    noise = 2 * np.sqrt(counts[1:] + counts[:-1])
    towards_peak = np.where(np.arange(len(counts) - 1) < counts.argmax(), 1, -1)
    return bool((towards_peak * np.diff(counts) >= -noise).all())


def float_type(values: np.ndarray) -> type[np.floating]:
    """Float32, unless that would round the regression target `values` `[rows, ...]` coarsely."""
    values = values.astype(np.float64, copy=False)
    error = np.abs(values.astype(np.float32) - values).max(0)
    return np.float64 if np.any(error > ROUNDING * values.std(0)) else np.float32


def far_out(values: np.ndarray) -> np.ndarray:
    """Which of `values` `[rows]` are so far from the rest as to be codes, such as -999."""
    values = values.astype(np.float64)
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    far = (np.maximum(low - values, values - high) > FAR_OUT * (high - low)) & (high > low)
    # A code may fill many rows, or stand among zeros, so this looks at the distinct values.
    distinct = np.unique(values)
    for below in range(MOST_STRAYS + 1):
        for above in range(MOST_STRAYS + 1 - below):
            if len(rest := distinct[below : len(distinct) - above]) <= below + above:
                continue
            for stray in *distinct[:below], *distinct[len(distinct) - above :]:
                gap = max(rest[0] - stray, stray - rest[-1]) / np.ptp(rest)
                is_code = NINES.fullmatch(f"{stray:.15g}".partition(".")[0]) and gap > 1
                if is_code or (gap > GAP and len(rest) >= 5):
                    far |= values == stray
    return far
