"""`ColumnReader`: takes labels from a table's column, and holds out rows by a group or a time."""

import itertools
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..assembly import Chosen, Examples, Part, Parts, Reader, Selection
from ..copies import copy_groups, digests_of, targets_agree
from ..dataset import Holdout
from ..errors import DataError, counted, listing
from ..files.reading import about
from ..labels import Labels
from ..spelling import find_column, match_column, name_key, real_spellings, target_columns, tidy
from ..splitting import RowsBySplit, split_by_group, split_by_time, split_rows
from .columns.cell_parsing import locate
from .label_lists import refuse_lists
from .target_column import fit_target, has_labels, note_skipped, read_target
from .times import read_times, time_orders
from .units import SLIPS, find_unit, group_keys, groups_of, target_codes

MOST_RETURNING = 0.25  # the share of the latest rows that may be of earlier units
LARGEST_MERGED_GROUP = 0.1  # the share of the rows that copies may chain into one group


class Rule(NamedTuple):
    """What the rows are held out by. Without columns, they are drawn at random."""

    columns: pd.DataFrame | None = None  # as the file has them
    groups: np.ndarray | None = None  # int64 [rows]
    times: np.ndarray | None = None  # float64 [rows]; NaN where unknown
    guessed: bool = False  # no flag named the columns

    @property
    def units(self) -> np.ndarray | None:
        """The `groups`, if they were found by having one target each."""
        return self.groups if self.guessed else None


class ColumnReader(Reader):
    """A reader whose `Examples.labels` are a Series of cells, named as the target column.

    Attributes:
        known_units: Columns that name a patient, a machine or the like, whatever they are called.
    """

    rule = Rule()
    known_units: tuple[str, ...] = ()
    _train_labels: Labels

    def label_frame(self, examples: Examples) -> pd.DataFrame:
        """The target column, with any columns that show how the file writes its numbers."""
        return examples.labels.to_frame()

    def fit_labels(self, train: Examples) -> Labels:
        if self.request.pool is not None and (train.labels == "").all():
            return Labels.absent(len(train.raw))
        with about(train.source, self.notes) as found:
            refuse_lists(train.labels, self.options, "a model of sequences")
            labels = fit_target(self.label_frame(train), train.labels.name, self.options, found)
            if self.request.pool is None:
                note_skipped(train.labels, labels.keep, found)
            elif not labels.keep.all():
                found.append(f"Unlabelled: {locate(train.labels, ~labels.keep)}.")
        return labels

    def must_have_labels(self, split: str) -> bool:
        """True for --test-data. A test file found in a folder may be a contest's, unlabelled."""
        return split == "test" and self.request.test_path is not None

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels | None:
        if not (self.must_have_labels(split) or has_labels(examples.labels, train.labels)):
            return None
        with about(examples.source, self.notes) as found:
            frame, name = self.label_frame(examples), examples.labels.name
            labels = read_target(frame, name, train.labels, self.options, found)
            note_skipped(examples.labels, labels.keep, found)
        return labels

    def columns_of(self, part: Part) -> pd.DataFrame:
        """The labelled rows of the columns that `part` may be held out by."""
        columns, keep = part.examples.columns, part.labels.keep
        if columns is None:
            return pd.DataFrame(index=range(len(part.labels.values)))
        return columns if keep.all() else columns[keep]

    def keep_apart(self, part: Part) -> None:
        """Finds the `rule` in the training file, and applies it to the others."""
        with about(part.examples.source, self.notes) as found:
            if part.split != "train":
                part.labels = part.labels.take(self._rows_apart(part, found))
            elif part.labels.present:
                self.rule, self._train_labels = self._find_rule(part, found), part.labels
            elif self.options.group_by or self.options.time_by:
                found.append(
                    "With no labels there is nothing for --group-by or --time-by to split."
                )

    def _find_rule(self, train: Part, notes: list[str]) -> Rule:
        """The rule that the flags name, or else the one that the file calls for."""
        frame, options = self.columns_of(train), self.options
        if options.group_by is not None:
            columns = frame[[find_column(options.group_by, frame.columns, "--group-by")]]
            return Rule(columns, groups=_groups(columns, options.not_missing, notes))
        if options.time_by is not None:
            name = find_column(options.time_by, frame.columns, "--time-by")
            return Rule(frame[[name]], times=read_times(frame, name, options, "--time-by"))
        return self._guess_rule(frame, train, notes) if options.split == "auto" else Rule()

    def _guess_rule(self, frame: pd.DataFrame, train: Part, notes: list[str]) -> Rule:
        """By time, unless that would leave units with one target on both sides; else by those."""
        labels, options = train.examples.labels, self.options
        order = next(time_orders(frame, labels.name, options), None)
        names = [name for name in frame.columns if name not in target_columns(labels.name)]
        if unit := find_unit(frame, names, train.labels, self.known_units):
            columns, more = frame[list(unit.names)], list[str]()
            groups = _groups(columns, options.not_missing, more)
            each = f"each {' and '.join(map(repr, unit.names))}"
            # A target that changes now and then, in a file in time order, is being forecast.
            if unit.keeps_target and (
                order is None or (unit.strays <= SLIPS and _last_through(groups, order[1]))
            ):
                notes += [
                    f"The target {'seldom changes' if unit.strays else 'is the same'} within "
                    f"{each}, so each is held out whole (--split random overrides this).",
                    *more,
                ]
                return Rule(columns, groups=groups, guessed=True)
            if order is None:
                notes.append(
                    f"Warning: the rows of {each} tend to share their target, and are split one by "
                    "one. For a score that holds for new ones, add --group-by "
                    f"{shlex.quote(unit.names[0])}."
                )
        if order is None:
            return Rule()
        notes.append(
            f"The rows are in the order of {listing(order[0])}, so the latest are held out "
            "(--split random overrides this)."
        )
        return Rule(frame[list(order[0])], times=order[1], guessed=True)

    def _rows_apart(self, part: Part, notes: list[str]) -> np.ndarray:
        """The positions of those rows of a held-out file that the `rule` allows."""
        options, rule, frame = self.options, self.rule, self.columns_of(part)
        name = options.time_by and match_column(options.time_by, frame.columns)
        if rule.columns is not None and rule.groups is not None:
            earlier = first_in_group(rule.columns, frame)
            shared, fault = earlier >= 0, "in groups that the training file has too"
            fix = "add --split random" if rule.guessed else "leave out --group-by"
            if not all(match_column(own, frame.columns) for own in rule.columns.columns):
                notes.append(
                    f"Warning: it lacks {listing(rule.columns)}, so it may have rows {fault}."
                )
            if rule.guessed and shared.any():
                known = self._train_labels.values
                both = target_codes(np.concatenate([known, part.labels.values]))
                if not targets_agree(both, len(known) + np.flatnonzero(shared), earlier[shared]):
                    shared[:] = False
                    notes.append(
                        f"For the same {listing(rule.columns)} it has other targets than the "
                        "training file, so it is taken to number its own, and all rows are scored."
                    )
        elif rule.columns is not None and name:
            column = rule.columns.iloc[:, 0]
            cells = pd.concat([column.astype(object), frame[name].astype(object)]).to_frame(name)
            times = read_times(cells, name, options, "--time-by")
            shared = times[len(column) :] < np.nanmax(times[: len(column)])
            fix, fault = "leave out --time-by", "from before the end of the training file"
        else:
            return np.arange(len(frame))
        if shared.all():
            raise DataError(f"All its rows are {fault}. Give other rows, or {fix}.")
        if shared.any():
            notes.append(f"Not scored: {counted(int(shared.sum()), 'row')} {fault}.")
        return np.flatnonzero(~shared)

    def divide(self, parts: Parts, copies: np.ndarray | None, notes: list[str]) -> RowsBySplit:
        """Splits by the `rule`, if any. Held-out `copies` of training rows are dropped later."""
        rule, labels, shares = self.rule, parts["train"].labels, self.shares(parts)
        with about(parts["train"].examples.source, notes) as found:
            if (columns := rule.columns) is None:
                return super().divide(parts, copies, found if any(shares.values()) else [])
            if (groups := rule.groups) is not None:
                drawing: dict[str, Any] = {
                    "seed": self.request.seed,
                    "strata": labels.strata,
                    **shares,
                }
                if rule.guessed:  # each group has one class, so the groups can be stratified
                    drawn = split_rows(len(groups), copies=groups, **drawing)
                else:
                    drawn = split_by_group(groups, **drawing)
                sizes = (f"{len(np.unique(groups[rows])):,} {name}" for name, rows in drawn.items())
                found.append(f"Split by the groups of {listing(columns)}: {', '.join(sizes)}.")
            else:
                assert rule.times is not None
                drawn = split_by_time(rule.times, **shares)
                spans = "; ".join(_spans(columns, rule.times, drawn))
                found.append(f"Split by {listing(columns)}: {spans}.")
                if (unknown := np.isnan(rule.times)).any():
                    where = locate(columns.iloc[:, 0], unknown)
                    found.append(f"Rows with no time are for training: {where}.")
            for split, rows in drawn.items() if labels.classes else ():
                if absent := [name for name, n in labels.take(rows).counts().items() if not n]:
                    found.append(f"The {split} split has no row of {listing(absent)}.")
        return drawn

    def shares_with_test(self, some: Selection, test: Selection) -> np.ndarray:
        shared, columns = super().shares_with_test(some, test), self.rule.columns
        if columns is None or self.rule.groups is None or test.part.split != "train":
            return shared
        return shared | (first_in_group(columns.iloc[test.rows], self.columns_of(some.part)) >= 0)

    def holdout(self, parts: Parts, chosen: Chosen) -> Holdout | None:
        """Copies count as groups, and times become ranks. A rule covers only the training file."""
        rule = self.rule
        covered = parts if rule.columns is None else {"train": parts["train"]}
        sizes = (len(part.labels.values) for part in covered.values())
        starts = dict(zip(covered, itertools.accumulate(sizes, initial=0), strict=False))
        rows = {n: starts[p.split] + some for n, (p, some) in chosen.items() if p.split in covered}

        def by_split(numbers: np.ndarray) -> dict[str, np.ndarray]:
            return {name: numbers[some].astype(np.int64) for name, some in rows.items()}

        keys = [part.keys for part in covered.values() if part.keys is not None]
        groups = copy_groups(np.concatenate(keys)) if keys else None
        if rule.groups is not None:
            groups = rule.groups if groups is None else _merged_by_copies(rule.groups, groups)
        # An unknown time has the rank -1.
        ranks = {} if rule.times is None else by_split(pd.factorize(rule.times, sort=True)[0])
        if groups is None:
            return Holdout({}, ranks) if ranks else None
        if rule.columns is None or rule.groups is None:
            return Holdout(by_split(groups), ranks)
        names = _name_digests(rule.columns, rule.groups)
        return Holdout(by_split(groups), names={split: names[some] for split, some in rows.items()})


def _name_digests(columns: pd.DataFrame, groups: np.ndarray) -> np.ndarray:
    """`Holdout.names`, for the `groups` `[rows]` that `columns` give."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    keys = list(zip(*(group_keys(cells)[first] for _, cells in columns.items()), strict=True))
    label = [name_key(name) for name in columns]
    digests = digests_of("\0".join([*label, *key]) for key in keys)
    return (digests * np.array([all(key) for key in keys]))[inverse]


def _merged_by_copies(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """`groups` `[rows]`, merged where they share a copy, unless a group would grow too large."""
    from scipy.sparse import coo_array, csgraph

    size = groups.max() + copies.max() + 2
    links = coo_array((np.ones(len(groups)), (groups, groups.max() + 1 + copies)), (size, size))
    joined = csgraph.connected_components(links, directed=False)[1][groups]
    most = max(LARGEST_MERGED_GROUP * len(groups), 2 * int(np.bincount(groups).max()))
    return joined if np.bincount(joined).max() <= most else groups


def _groups(columns: pd.DataFrame, not_missing: tuple[str, ...], notes: list[str]) -> np.ndarray:
    """A number for each row's group, `[rows]`."""
    real, column = real_spellings(not_missing), columns.iloc[:, -1]
    groups = groups_of(group_keys(cells, real) for _, cells in columns.items())
    if (blank := groups < 0).all():
        raise DataError(f"--group-by {column.name!r} is empty. Name another column.")
    if blank.any():
        notes.append(
            f"Rows with no group each count as one: {locate(column, blank)}. Fill them in, or "
            "one group may be both learned and tested."
        )
        groups[blank] = groups.max() + 1 + np.arange(blank.sum())
    return groups


def _last_through(groups: np.ndarray, times: np.ndarray) -> bool:
    """Whether many of the latest quarter of the rows are of earlier groups. Both are `[rows]`."""
    late = times >= np.nanquantile(times, 0.75)
    return bool(np.isin(groups[late], groups[~late]).mean() > MOST_RETURNING)


def _spans(columns: pd.DataFrame, times: np.ndarray, parts: RowsBySplit) -> Iterator[str]:
    for split, rows in parts.items():
        ends = rows[[np.nanargmin(times[rows]), np.nanargmax(times[rows])]]
        first, last = (
            "-".join(tidy(str(columns[name].iloc[end])) for name in columns) for end in ends
        )
        yield f"{split} from {first} to {last}"


def first_in_group(known: pd.DataFrame, frame: pd.DataFrame) -> np.ndarray:
    """For each row of `frame`, the position of the first of its group in `known`, or -1."""
    names = [match_column(name, frame.columns) for name in known.columns]
    if None in names:
        return np.full(len(frame), -1)
    pairs = zip(known, names, strict=True)
    groups = groups_of(np.r_[group_keys(known[own]), group_keys(frame[n])] for own, n in pairs)
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.where((groups >= 0) & (first[inverse] < len(known)), first[inverse], -1)[len(known) :]
