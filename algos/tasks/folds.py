"""Folds that keep groups and copies together, and that never train on the future."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainalgo.data import Dataset, TablePreprocessing
from trainalgo.data.copies import copies_among, copy_groups
from trainalgo.data.dataset import Holdout
from trainalgo.data.labels import strata_of
from trainalgo.data.lazy_rows import end_to_end, select

from ..engine.adapters.sequence_inputs import NAMES
from ..engine.errors import listed, require

# Keys of an ensemble's splits: the member that leaves a row out, and the one that answers for it.
FOLD, MEMBER = "fold", "member"
MOST_VALIDATED = 50_000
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
    return {key: some[0] if len(some) == 1 else end_to_end(some) for key, some in parts.items()}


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


def evenly(rows: int, most: int) -> np.ndarray:
    """The numbers of all `rows`, or of `most` of them at even steps."""
    return np.arange(rows) if rows <= most else np.arange(most) * rows // most


def pooled(dataset: Dataset) -> Dataset:
    """`dataset` with its validation rows at the end of `train`."""
    if "validation" not in dataset:
        return dataset
    train, validation = dataset["train"], dataset["validation"]
    is_folded = MEMBER in validation  # its rows are in `train` already
    require(
        is_folded or train.keys() <= validation.keys(),
        f"The validation rows lack {listed(train.keys() - validation.keys())}, so they cannot join "
        "the training rows. Give both splits the same arrays.",
    )

    def joined(by_split: dict[str, Any]) -> dict[str, Any]:
        rest = {name: part for name, part in by_split.items() if name != "validation"}
        if is_folded:
            return rest
        if not {"train", "validation"} <= by_split.keys():
            return {name: part for name, part in rest.items() if name != "train"}
        return rest | {"train": np.concatenate([by_split["train"], by_split["validation"]])}

    both = train if is_folded else {k: end_to_end([a, validation[k]]) for k, a in train.items()}
    rest = {name: split for name, split in dataset.splits.items() if name != "validation"}
    holdout = dataset.holdout and Holdout(*map(joined, vars(dataset.holdout).values()))
    return dataset.with_splits(rest | {"train": both}, holdout=holdout)


def _in_one_column(targets: np.ndarray) -> np.ndarray:
    """`[rows]` from `[rows, targets]` in any order. A rare label or a far value stands out."""
    if targets.shape[1] == 1:
        return targets[:, 0]
    offsets = targets - targets.mean(0)
    return np.sort(offsets / np.where(offsets.any(0), offsets.std(0), 1), 1).sum(1)


def _deal(dataset: Dataset, members: int) -> tuple[np.ndarray, np.ndarray]:
    """Each training row's fold `[rows]`, and the numbers of the rows that can be scored."""
    ties, rows = GroupsAndTimes.of(dataset, ["train"]), np.arange(dataset.rows("train"))
    if ties.times is not None:
        # Only the latest fold is predicted from the past alone, as new rows will be.
        folds = np.searchsorted(np.sort(ties.times), ties.times) * members // len(rows)
        is_latest = folds == folds.max()
        held = ties.apart_from(rows[~is_latest], rows[is_latest])
    elif ties.groups is not None and not np.ptp(ties.groups):
        folds, held = 0 * rows, rows
    else:
        target = np.asarray(dataset["train"]["target"])
        strata = strata_of(target, sure=bool(dataset.classes))
        if strata is None:  # numbers are dealt in their order, so that folds have like values
            strata = _in_one_column(target.reshape(len(rows), -1).astype(float))
        folds, held = 0 * rows, rows
        for number, fold in enumerate(make_folds(ties, strata, members, np.random.RandomState(0))):
            folds[fold] = number
    if not np.ptp(folds):  # one group or one time, which no member can do without
        return folds - 1, rows[:0]
    return folds, held


def in_folds(dataset: Dataset, members: int) -> Dataset:
    """`dataset` as an ensemble takes it: all rows but the test's in `train`, each with its `FOLD`.

    `validation` has those rows again, in the order of the `MEMBER` that is to answer for them.
    """
    require(
        all(
            dataset.split(n).seekable and not isinstance(dataset[n].get("features", {}), dict)
            for n in ("train", "validation")
            if n in dataset
        ),
        "An ensemble deals its rows into folds, so 'features' must be one array, and no stream.",
    )
    dataset = pooled(dataset)
    folds, held = _deal(dataset, members)
    folds, train = folds.astype(np.int32), {k: a for k, a in dataset["train"].items() if k != FOLD}
    held = held[np.argsort(folds[held], kind="stable")][evenly(len(held), MOST_VALIDATED)]
    splits = {"train": train | {FOLD: folds}}
    if len(held):
        splits["validation"] = {k: select(a, held) for k, a in train.items()} | {
            MEMBER: folds[held]
        }
    splits |= {name: split for name, split in dataset.splits.items() if name != "train"}

    def extended(by_split: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        is_known = len(held) and "train" in by_split
        return by_split | ({"validation": by_split["train"][held]} if is_known else {})

    holdout = dataset.holdout and Holdout(*map(extended, vars(dataset.holdout).values()))
    return dataset.with_splits(splits, holdout=holdout)
