"""Units: the patients, machines and the like that have several of a table's rows each.

If a unit has one target, a model that has seen some of its rows can recognise it in the others.
"""

import re
from collections.abc import Container, Iterator, Sequence

import numpy as np
import pandas as pd

from ..copies import row_digests
from ..labels import Labels
from ..spelling import IDENTIFIER_NAME, name_key
from .columns.cell_parsing import CellReader, category_keys

UNIT_WORDS = (
    "unit|series|sequence|subject|patient|participant|user|device|sensor|machine|engine|trial|run"
    "|session|recording|case|instance|station|store|item"
)
UNIT_KEY = re.compile(
    rf"({UNIT_WORDS}|customer|client|person|student|speaker|author|player|animal|vehicle)"
    r"(id|no|nr|num|number|name|code|#)?"
)
TIME_NAME = re.compile(
    r"(time|step|timestep|timestamp|timepoint|date|datetime|ds|t|cycle|frame|tick|period|day|week"
    r"|month|year|hour|minute|second|sec|ms)s?([(\[]?(s|ms|sec|min|h|id|idx|index|no|number)[)\]]?)?"
)
MOST_CLASHES = 0.01  # the share of rows with the unit and time of another, but other cells
MOST_STRAYS = 0.03  # rows without their unit's target, as a share of those under shuffled targets
FEWEST_STRAYS = 4  # under shuffled targets; with fewer, units may have one target by chance
SAMPLE_ROWS = 5000


def row_units(frame: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """int64 `[rows]`, numbering the combinations in the columns `names` as they first appear."""
    units = np.zeros(len(frame), np.int64)
    for name in names:
        units = pd.factorize(units * len(frame) + pd.factorize(category_keys(frame[name]))[0])[0]
    return units


def is_key(frame: pd.DataFrame, names: Sequence[str]) -> bool:
    """Whether the columns `names` tell the rows apart, but for whole copies and a few clashes."""
    clashing = frame.duplicated(list(names)).to_numpy()
    if clashing.any():
        clashing = clashing & ~frame.duplicated().to_numpy()
    return bool(clashing.mean() <= MOST_CLASHES)


def names_a_unit(name: str) -> bool:
    """True for `patient`, `Machine No` and `well_id`, but not for `sensor_2` or `unit_price`."""
    return bool(IDENTIFIER_NAME.search(name) or UNIT_KEY.fullmatch(name_key(name)))


def groups_of(columns: pd.DataFrame, real: Container[str] = ()) -> np.ndarray:
    """int64 `[rows]`, numbering the combinations in `columns`; -1 for a row with an empty cell."""
    groups, blank = np.zeros(len(columns), np.int64), np.zeros(len(columns), bool)
    for _, column in columns.items():
        keys = category_keys(column, real)
        groups = pd.factorize(groups * len(keys) + pd.factorize(keys)[0])[0]
        blank |= keys == ""
    return np.where(blank, -1, groups)


def target_codes(values: np.ndarray) -> np.ndarray:
    """int64 `[rows]`, equal where the targets `[rows]` or `[rows, outputs]` are."""
    return pd.factorize(row_digests(values))[0]


def _strays(units: np.ndarray, target: np.ndarray) -> int:
    """How many rows have another `target` than most of their unit. Both are `[rows]`."""
    counts = pd.DataFrame({"unit": units, "target": target}).value_counts(sort=False)
    return len(units) - int(counts.groupby(level="unit").max().sum())


def _have_one_target(units: np.ndarray, target: np.ndarray, fewest: int) -> bool:
    units, target = units[units >= 0], target[units >= 0]
    if len(pd.unique(units)) == len(units):
        return False
    by_chance = _strays(units, np.random.default_rng(0).permutation(target))
    return by_chance >= fewest and _strays(units, target) <= MOST_STRAYS * by_chance


def _series_columns(frame: pd.DataFrame, names: list[str], target: np.ndarray) -> Iterator[str]:
    """The columns, whatever their names, that tell apart series with a row for each step."""
    reader, named = CellReader(frame), (n for n in names if TIME_NAME.fullmatch(name_key(n)))
    times = list(named) or [name for name in names if reader.holds_dates(name)]
    some = np.random.default_rng(0).permutation(len(frame))[:SAMPLE_ROWS]
    for name in (name for name in names if name not in times) if times else ():
        # A sample rules out nearly every column, and at little cost.
        if not _have_one_target(pd.factorize(frame[name].iloc[some])[0], target[some], 1):
            continue
        units = pd.factorize(frame[name])[0]
        in_stretches = np.count_nonzero(np.diff(units)) <= units.max()
        shared = (t for t in times if in_stretches or 2 * frame[t].nunique() <= len(frame))
        if any(is_key(frame, (name, time)) for time in shared):
            yield name


def labelled_unit(
    frame: pd.DataFrame, names: list[str], labels: Labels, known: Sequence[str] = ()
) -> tuple[str, ...]:
    """Those of the columns `names` whose units each have one of `labels`, if there are any.

    Of several, the one with the fewest units: a patient, and not each of that patient's trials.
    `known` columns count as units whatever their names.
    """
    target = target_codes(labels.values)
    named = [name for name in names if name in known or names_a_unit(name)]
    named = [name for name in named if frame[name].duplicated().any()]
    others = [name for name in names if name not in known and not names_a_unit(name)]
    singly = [(name,) for name in (*named, *_series_columns(frame, others, target))]
    # Trial 1 of one subject is not trial 1 of another.
    together = [tuple(named)] * (len(named) > 1)
    for choices in singly, together:
        found = {}
        for unit in choices:
            units = groups_of(frame[list(unit)])
            # Each class needs a unit to train on, and each held-out split one more.
            count = len(pd.unique(units[units >= 0]))
            is_enough = count >= max(len(labels.classes or ()), 2) + 2
            if is_enough and _have_one_target(units, target, FEWEST_STRAYS):
                found[unit] = count
        if found:
            return min(found, key=found.__getitem__)
    return ()
