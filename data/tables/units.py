"""Units: the patients, machines and the like that have several of a table's rows each.

If a unit has one target, a model that has seen some of its rows can recognise it in the others.
"""

import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..copies import row_digests
from ..labels import Labels
from ..spelling import IDENTIFIER_NAME, name_key
from .columns.cell_parsing import CellReader, category_keys
from .columns.kinds import is_numeric

UNIT_WORDS = (
    "unit|series|sequence|subject|patient|participant|user|device|sensor|machine|engine|trial|run"
    "|session|recording|case|instance|station|store|item"
)
UNIT_KEY = re.compile(
    rf"({UNIT_WORDS}|customer|client|account|household|person|student|speaker|author|player|donor"
    r"|driver|animal|mouse|vehicle|turbine|battery|site|hospital|cent(er|re))(id|n[or]|num|name|code)?"
    r"|(u?subj|pat|pt|[a-z])id|mrn|vin"
)
SERIAL_NAME = re.compile(r"(?i)[^a-z](id|n[or]|nbr|number|ref)$|#$")
TIME_NAME = re.compile(
    r"(time|step|timestep|timestamp|timepoint|date|datetime|ds|t|cycle|frame|tick|period|day|week"
    r"|month|year|hour|minute|second|sec|ms)s?([(\[]?(s|ms|sec|min|h|id|idx|index|no|number)[)\]]?)?"
)
MOST_CLASHES = 0.01  # the share of rows with the unit and time of another, but other cells
# A stray is a row without its unit's commonest target. These are shares of the strays that
# shuffled targets would give: for slips of the pen, for a target that seldom changes, and for one
# that is worth a warning.
SLIPS, SELDOM, TELLING = 0.03, 0.2, 0.5
FEWEST_STRAYS = 4  # under shuffled targets; with fewer, units may have one target by chance
MANY_UNITS = 20  # with fewer values, a column may as well hold categories
MOST_WORDS, SAMPLE_ROWS = 3, 5000


def _combinations(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """int64 `[rows]`, numbering the combinations of keys as they first appear."""
    numbers = np.zeros(rows, np.int64)
    for keys in columns:
        numbers = pd.factorize(numbers * rows + pd.factorize(keys)[0])[0]
    return numbers


def row_units(frame: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """int64 `[rows]`, numbering the combinations in the columns `names` as they first appear."""
    return _combinations((category_keys(frame[name]) for name in names), len(frame))


def is_key(frame: pd.DataFrame, names: Sequence[str]) -> bool:
    """Whether the columns `names` tell the rows apart, but for whole copies and a few clashes."""
    clashing = frame.duplicated(list(names)).to_numpy()
    if clashing.any():
        clashing = clashing & ~frame.duplicated().to_numpy()
    return bool(clashing.mean() <= MOST_CLASHES)


def names_a_unit(name: str) -> bool:
    """True for `patient`, `Machine No.` and `well_id`, but not for `sensor_2` or `unit_price`."""
    name = re.sub(r"\(.*\)$", "", name).rstrip(". ")
    is_serial = IDENTIFIER_NAME.search(name) or SERIAL_NAME.search(name)
    return bool(is_serial or UNIT_KEY.fullmatch(name_key(name)))


def is_identifier(unit: pd.DataFrame) -> bool:
    """Whether a unit's columns only name it: they are one, and no measurement such as a weight."""
    name, *others = unit.columns
    if others or names_a_unit(name):
        return not others
    return not np.nansum(CellReader(unit).numbers(name, "point").values % 1)


def group_keys(column: pd.Series, real: Container[str] = ()) -> np.ndarray:
    """`category_keys`, filled down if each is only on its group's first row, as in merged cells."""
    keys = category_keys(column, real)
    filled = np.flatnonzero(keys != "")
    is_sparse = 0 < 2 * len(filled) <= len(keys) and filled[0] == 0
    if is_sparse and len(set(keys[filled])) == len(filled):
        return keys[filled].repeat(np.diff(filled, append=len(keys)))
    return keys


def groups_of(columns: Iterable[np.ndarray]) -> np.ndarray:
    """int64 `[rows]`, numbering the combinations of some `group_keys`; -1 where one is empty."""
    keys = list(columns)
    blank = np.any([some == "" for some in keys], axis=0)
    return np.where(blank, -1, _combinations(keys, len(keys[0])))


def target_codes(values: np.ndarray) -> np.ndarray:
    """int64 `[rows]`, equal where the targets `[rows]` or `[rows, outputs]` are."""
    return pd.factorize(row_digests(values))[0]


def _strays(units: np.ndarray, target: np.ndarray) -> int:
    """How many rows have another `target` than most of their unit. Both are `[rows]`."""
    base, most = target.max() + 1, np.zeros(units.max() + 1, int)
    pairs, counts = np.unique(units * base + target, return_counts=True)
    np.maximum.at(most, pairs // base, counts)
    return len(units) - int(most.sum())


def _share_of_strays(units: np.ndarray, target: np.ndarray, fewest: int) -> float:
    """The strays as a share of those under shuffled targets; 1 if those are under `fewest`."""
    sizes = np.bincount(units[units >= 0], minlength=1)
    if sizes.max() < 2:
        return 1.0
    # A value on far more rows than any other, such as "unknown", stands for many units.
    largest = np.argsort(sizes)[-2:]
    is_placeholder = sizes[largest[-1]] > 3 * max(sizes[largest[0]], 1)
    counted = (units >= 0) & ~(is_placeholder & (units == largest[-1]))
    units, target = units[counted], target[counted]
    if not len(units):
        return 1.0
    by_chance = _strays(units, np.random.default_rng(0).permutation(target))
    return _strays(units, target) / by_chance if by_chance >= fewest else 1.0


def _is_time(reader: CellReader, name: str) -> bool:
    return bool(TIME_NAME.fullmatch(name_key(name))) or reader.holds_dates(name)


def _tells_series_apart(frame: pd.DataFrame, name: str, names: list[str]) -> bool:
    """Whether the column `name`, with a time among `names`, gives a row for each step."""
    reader, units = CellReader(frame), pd.factorize(frame[name])[0]
    in_stretches = np.count_nonzero(np.diff(units)) <= units.max()
    return any(
        _is_time(reader, time)
        and (in_stretches or 2 * frame[time].nunique() <= len(frame))
        and is_key(frame, (name, time))
        for time in names
        if time != name
    )


def _may_be_unit(frame: pd.DataFrame, name: str, names: list[str], count: int) -> bool:
    """Whether a column whose `count` values go with the target is more than a strong feature."""
    reader, column, keys = CellReader(frame), frame[name], category_keys(frame[name])
    if names_a_unit(name):  # a few words, such as the kinds of `device`, are categories
        is_numbered = any(map(str.isdigit, "".join(set(keys))))
        return count >= MANY_UNITS or is_numbered or _tells_series_apart(frame, name, names)
    # Any value repeats with its target in the copies of a row.
    if _is_time(reader, name) or len(frame[keys != ""].drop_duplicates()) < 2 * count:
        return False
    if count >= MANY_UNITS and not is_numeric(column, reader.numbers(name, "point")):
        return bool(np.median([len(key.split()) for key in set(keys)]) <= MOST_WORDS)
    return _tells_series_apart(frame, name, names)


class Unit(NamedTuple):
    """The columns that name a unit, how many there are, and their share of strays."""

    names: tuple[str, ...]
    size: int
    strays: float

    @property
    def keeps_target(self) -> bool:
        return self.strays <= (SELDOM if self.size >= MANY_UNITS else SLIPS)


def find_unit(
    frame: pd.DataFrame, names: list[str], labels: Labels, known: Sequence[str] = ()
) -> Unit | None:
    """The unit among the columns `names` that keeps its target, or else one that tells much of it.

    Of several, it is the largest: a patient, and not each of that patient's trials. `known`
    columns count as units whatever their names.
    """
    target = target_codes(labels.values)
    some = np.random.default_rng(0).permutation(len(frame))[:SAMPLE_ROWS]

    def measured(*unit: str) -> Unit | None:
        units = groups_of(group_keys(frame[name]) for name in unit)
        count = len(pd.unique(units[units >= 0]))
        # Each class needs a unit to train on, and each held-out split one more.
        if count < max(len(labels.classes or ()), 2) + 2:
            return None
        strays = _share_of_strays(units, target, FEWEST_STRAYS)
        return Unit(unit, count, strays) if strays <= TELLING else None

    def in_sample(name: str) -> bool:  # this rules out nearly every column, at little cost
        return _share_of_strays(pd.factorize(frame[name].iloc[some])[0], target[some], 1) <= SELDOM

    named = [name for name in names if name in known or names_a_unit(name)]
    named = [name for name in named if frame[name].duplicated().any()]
    found = [
        unit
        for name in names
        if (name in named or in_sample(name))
        and (unit := measured(name))
        and (name in known or _may_be_unit(frame, name, names, unit.size))
    ]
    # Trial 1 of one subject is not trial 1 of another.
    if len(named) > 1 and not any(unit.keeps_target for unit in found):
        found += filter(None, [measured(*named)])
    return min(found, key=lambda unit: (not unit.keeps_target, unit.size), default=None)
