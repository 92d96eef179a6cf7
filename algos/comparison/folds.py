"""Folds that keep groups and copies together, and that never train on the future."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainalgo.data import Dataset, TablePreprocessing
from trainalgo.data.copies import copies_among, copy_groups

from ..engine.adapters.sequence_inputs import NAMES
from ..engine.errors import require

HELD_OUT_SHARE = 0.2
# Folds in time divide this share of the rows, so that each trains on at least the earlier half.
LATEST_SHARE = 0.5


class GroupsAndTimes(NamedTuple):
    """What any division of the rows must respect. Each is int64 `[rows]`, or None.

    Attributes:
        groups: rows with the same number are never separated. Copies of a row are a group.
        times: ranks; -1 where the time is unknown.
    """

    groups: np.ndarray | None
    times: np.ndarray | None

    @classmethod
    def of(
        cls, dataset: Dataset, names: Sequence[str], search_tables: bool = False
    ) -> "GroupsAndTimes":
        """The groups and times of the rows of these splits, end to end.

        A table's reader has grouped the copies among its labelled rows. Other data is searched
        for them here, and with `search_tables` a table's other rows too.
        """
        holdout, sizes = dataset.holdout, {name: dataset.rows(name) for name in names}
        groups = times = None
        if holdout and holdout.times.keys() & sizes.keys():
            times = np.concatenate([holdout.times.get(n, np.full(k, -1)) for n, k in sizes.items()])
        if holdout and holdout.groups.keys() & sizes.keys():
            alone = np.split(-1 - np.arange(sum(sizes.values())), np.cumsum([*sizes.values()]))
            known = (holdout.groups.get(name, own) for name, own in zip(names, alone, strict=False))
            groups = copy_groups(np.concatenate([*known]))
        elif search_tables or not isinstance(dataset.preprocessing, TablePreprocessing):
            groups = copies_among(inputs_of(dataset, names))
        return cls(groups, times)

    def among(self, rows: np.ndarray) -> "GroupsAndTimes":
        return GroupsAndTimes(
            None if self.groups is None else copy_groups(self.groups[rows]),
            None if self.times is None else self.times[rows],
        )

    def apart_from(self, trained: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The row numbers in `held`, without those whose group has a row in `trained`."""
        if self.groups is None:
            return held
        return held[~np.isin(self.groups[held], self.groups[trained])]


def inputs_of(dataset: Dataset, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The features of these splits end to end, with whatever describes their sequences."""
    keys = [key for key in ("features", *NAMES) if key in dataset["train"]]
    parts = {key: [dataset[name][key] for name in names] for key in keys}
    return {key: some[0] if len(some) == 1 else np.concatenate(some) for key, some in parts.items()}


def rows_apart(dataset: Dataset, name: str, others: Sequence[str]) -> np.ndarray:
    """The row numbers of the split `name` that have no copy, and no group, in the `others`."""
    first = sum(map(dataset.rows, others))
    rows = np.split(np.arange(first + dataset.rows(name)), [first])
    return GroupsAndTimes.of(dataset, [*others, name]).apart_from(*rows) - first


def _stratified(strata: np.ndarray, folds: int, random: np.random.RandomState) -> list[np.ndarray]:
    """Deals the rows out in the order of their classes, so each fold gets its share of each."""
    order = random.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    hands = folds if folds > 1 else round(1 / HELD_OUT_SHARE)
    return [np.sort(order[start::hands]) for start in range(folds)]


def _in_time(ties: GroupsAndTimes, folds: int) -> list[np.ndarray]:
    """Consecutive spans of the latest rows. Rows of one time stay together."""
    times = ties.times
    assert times is not None
    share, ordered = LATEST_SHARE if folds > 1 else HELD_OUT_SHARE, np.sort(times[times >= 0])
    firsts = len(ordered) * (1 - share * np.arange(folds, 0, -1) / folds)
    starts = np.unique(ordered[firsts.round().astype(int).clip(max=len(ordered) - 1)])
    held = []
    for start, end in zip(starts, [*starts[1:], np.inf], strict=True):
        earlier, span = times < start, (start <= times) & (times < end)
        if earlier.sum() > 1:
            held.append(ties.apart_from(np.flatnonzero(earlier), np.flatnonzero(span)))
    return [fold for fold in held if len(fold)]


def make_folds(
    ties: GroupsAndTimes, strata: np.ndarray, folds: int, random: np.random.RandomState
) -> list[np.ndarray]:
    """The row numbers that each fold holds out; fewer folds if there are few groups or times.

    `strata`, `[rows]`, are the classes. With `folds=1`, a fifth of the rows is held out.
    """
    if ties.times is not None:
        held = _in_time(ties, folds) if (ties.times >= 0).any() else []
        require(
            held,
            f"The {len(strata):,} labelled rows have no new rows after their first time, so none "
            "can be held out. Use more labels, or a finer time.",
        )
        return held
    if ties.groups is None:
        return _stratified(strata, folds, random)
    first_rows = np.unique(ties.groups, return_index=True)[1]
    require(
        len(first_rows) > 1,
        f"The {len(strata):,} labelled rows are all one group, or copies of one row, so none can "
        "be held out. Use more labels, or finer groups.",
    )
    hands = _stratified(strata[first_rows], min(folds, len(first_rows)), random)
    return [np.flatnonzero(np.isin(ties.groups, hand)) for hand in hands]
