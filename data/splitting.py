"""Division of rows into splits: at random and perhaps stratified, by group, or by time."""

from numbers import Integral, Real
from pathlib import Path

import numpy as np

from .copies import copy_groups
from .errors import DataError, counted

RowsBySplit = dict[str, np.ndarray]  # ascending row numbers, `[count]`
DOMINANT = 10  # a row with this many times the median number of copies stays in training
SAME_DATA = (
    "--test-data is the training data, so a score would say nothing about new rows. Leave it out "
    "to have a share held out."
)


def check_shares(**shares: float) -> None:
    """Raises unless the shares, keyed by the name the user knows, leave rows to train on."""
    for name, share in shares.items():
        if not isinstance(share, Real) or not 0 <= share < 1:
            raise DataError(
                f"{name} is {share!r}, but must be a share of the rows, from 0 up to but not "
                "including 1, such as 0.1."
            )
    if sum(shares.values()) >= 1:
        given = " and ".join(f"{name} ({share})" for name, share in shares.items())
        raise DataError(f"{given} leave no rows to train on; their sum must be below 1.")


def check_other_file(data: object, test_data: object) -> None:
    """Raises if both are one file or DataFrame. One folder may hold two splits."""
    if isinstance(data, Path) and isinstance(test_data, Path):
        same = data.is_file() and data.samefile(test_data)
    else:
        same = test_data is not None and data is test_data
    if same:
        raise DataError(SAME_DATA)


def split_rows(
    rows: int,
    *,
    validation: float,
    test: float,
    seed: int,
    strata: np.ndarray | None = None,
    copies: np.ndarray | None = None,
) -> RowsBySplit:
    """Ascending row numbers for `train` and for each split whose share is above zero.

    `strata`: `[rows]`, the class of each row. Each class is then divided in proportion and keeps
    at least one row in `train`. The test rows do not depend on the validation share.

    `copies`: `[rows]`, a digest or other key of each row's inputs. Rows with one key stay in one
    split. If no key repeats, the result is the same as without keys.
    """
    if copies is not None and (groups := copy_groups(copies)) is not None:
        return _split_with_copies(groups, validation, test, seed, strata)
    rng = _generator(seed)
    codes = np.zeros(rows, int) if strata is None else np.unique(strata, return_inverse=True)[1]
    shuffled = rng.permutation(rows)
    by_class = shuffled[np.argsort(codes[shuffled], kind="stable")]
    sizes = np.bincount(codes)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    rank = np.arange(rows) - (np.cumsum(sizes) - sizes)[owner]

    free = np.ones(rows, bool)
    taken = np.zeros(len(sizes), int)
    held_out = {}
    for name, share in (("test", test), ("validation", validation)):
        if share == 0:
            continue
        room = sizes - taken - 1
        if room.sum() < 1:
            raise DataError(
                f"{counted(rows, 'row')} are too few to hold out a {name} split"
                + (f" and keep each of {len(sizes)} classes in training" if len(sizes) > 1 else "")
                + f". Add rows, or set the {name} share to 0."
            )
        quota = _apportion(max(1, round(share * rows)), share * sizes, room, rng)
        chosen = free & (rank < (taken + quota)[owner])
        held_out[name] = np.sort(by_class[chosen])
        free &= ~chosen
        taken += quota
    return {"train": np.sort(by_class[free]), **dict(reversed(held_out.items()))}


def _split_with_copies(
    groups: np.ndarray, validation: float, test: float, seed: int, strata: np.ndarray | None
) -> RowsBySplit:
    """Divides the different rows as `split_rows` does, and lets each one's copies follow it."""
    sizes = np.bincount(groups)
    # A row with very many copies, such as a blank image, would decide a score by itself.
    dominant = 2 * sizes > min(validation or 1, test or 1) * len(groups)
    dominant &= sizes > DOMINANT * np.median(sizes)
    offered = np.flatnonzero(~dominant)
    classes = None
    if strata is not None:  # copies with different labels count for the rarest
        _, codes, counts = np.unique(strata, return_inverse=True, return_counts=True)
        rarest_last = np.argsort(-counts[codes], kind="stable")
        classes = np.empty(len(sizes), int)
        classes[groups[rarest_last]] = codes[rarest_last]
        classes = classes[offered]
    try:
        parts = split_rows(
            len(offered), validation=validation, test=test, seed=seed, strata=classes
        )
    except DataError as error:
        raise DataError(
            f"Only {len(sizes):,} of the {len(groups):,} rows differ, and copies must stay in one "
            f"split. {error}"
        ) from None
    owner = np.zeros(len(sizes), np.int8)
    for position, chosen in enumerate(parts.values()):
        owner[offered[chosen]] = position
    return {name: np.flatnonzero(owner[groups] == position) for position, name in enumerate(parts)}


def split_by_group(
    groups: np.ndarray,
    *,
    validation: float,
    test: float,
    seed: int,
    strata: np.ndarray | None = None,
) -> RowsBySplit:
    """As `split_rows`, but rows with the same number in `groups` `[rows]` stay together.

    Each split comes as near to its share of the rows as whole groups in a seeded order allow.
    Every class in `strata` keeps a group in `train`.
    """
    rng = _generator(seed)
    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(groups)
    order = rng.permutation(len(sizes))
    classes = np.zeros(len(groups), int) if strata is None else strata
    # For each class, the group that comes last in the order is not on offer.
    last = np.zeros(classes.max() + 1, int)
    np.maximum.at(last, classes, np.argsort(order)[groups])
    free = np.delete(order, last[np.unique(classes)])

    held_out, training = {}, np.ones(len(groups), bool)
    for name, share in (("test", test), ("validation", validation)):
        if share == 0:
            continue
        spare = len(free) - (name == "test" and validation > 0)
        if spare < 1:
            raise DataError(
                f"There are too few groups, {len(sizes):,}, to hold out a {name} split and keep "
                f"every class in training. Group by a finer column, or set the {name} share to 0."
            )
        short = share * len(groups)
        taken: list[int] = []
        for group, size in zip(free.tolist(), sizes[free].tolist(), strict=True):
            if size < 2 * short and len(taken) < spare:
                taken.append(group)
                short -= size
        taken = taken or [int(free[sizes[free].argmin()])]
        free = free[~np.isin(free, taken)]
        held_out[name] = np.flatnonzero(np.isin(groups, taken))
        training[held_out[name]] = False
    return {"train": np.flatnonzero(training), **dict(reversed(held_out.items()))}


def split_by_time(times: np.ndarray, *, validation: float, test: float) -> RowsBySplit:
    """As `split_rows`, with the latest of `times` `[rows]` in `test` and the next in `validation`.

    Rows of one time stay together, and those whose time is NaN are in `train`.
    """
    distinct, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    held_out, training = {}, np.ones(len(times), bool)
    for name, share in (("test", test), ("validation", validation)):
        if share == 0:
            continue
        spare = len(counts) - 1 - (name == "test" and validation > 0)
        if spare < 1:
            raise DataError(
                f"There are too few different times, {len(distinct):,}, to hold out a {name} "
                f"split. Name a finer column, or set the {name} share to 0."
            )
        taken = 1 + np.abs(np.cumsum(counts[::-1])[:spare] - share * len(times)).argmin()
        counts = counts[:-taken]
        held_out[name] = np.flatnonzero(training & (times >= distinct[len(counts)]))
        training[held_out[name]] = False
    return {"train": np.flatnonzero(training), **dict(reversed(held_out.items()))}


def split_by_rank(ranks: np.ndarray, *, validation: float, test: float) -> RowsBySplit:
    """`split_by_time` for a `Holdout`'s times `[rows]`, which are -1 where they are unknown."""
    return split_by_time(np.where(ranks < 0, np.nan, ranks), validation=validation, test=test)


def check_seed(seed: int) -> None:
    if not isinstance(seed, Integral) or seed < 0:
        raise DataError(f"seed is {seed!r}, but must be a whole number, 0 or above.")


def _generator(seed: int) -> np.random.Generator:
    check_seed(seed)
    return np.random.default_rng(seed)


def _apportion(
    total: int, ideal: np.ndarray, room: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Whole numbers near `ideal`, at most `room`, that sum to `total` if there is room."""
    quota = np.minimum(np.floor(ideal).astype(int), room)
    tie_break = rng.random(len(ideal))
    while (short := min(total, room.sum()) - quota.sum()) > 0:
        neediest = np.lexsort((tie_break, quota - ideal))
        with_room = neediest[quota[neediest] < room[neediest]]
        quota[with_room[:short]] += 1
    return quota
