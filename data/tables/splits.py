"""Holding out the examples that a table describes by one of its columns: a group or a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..copies import copy_groups
from ..dataset import Holdout
from ..errors import DataError, counted, listing
from ..labels import Labels
from ..options import ReadOptions
from ..spelling import find_column, match_column, real_spellings, tidy
from ..splitting import RowsBySplit, split_by_group, split_by_time
from .columns.cell_parsing import category_keys, locate
from .times import read_times, sorted_by

LARGEST_JOINED_GROUP = 0.1  # the share of the rows that shared copies may chain into one group


class Rule(NamedTuple):
    """What the rows are held out by. Without a column, they are drawn at random."""

    column: pd.Series | None = None  # as the file has it
    groups: np.ndarray | None = None  # int64 [rows]
    times: np.ndarray | None = None  # float64 [rows]; NaN where unknown
    found_in: pd.DataFrame | None = None  # the columns of a time order that no flag named


def find_rule(
    frame: pd.DataFrame, target: str | None, options: ReadOptions, notes: list[str]
) -> Rule:
    """The rule that the flags name, or else that of a file in time order."""
    if options.group_by is not None:
        name = find_column(options.group_by, frame.columns, "--group-by")
        return Rule(frame[name], groups=_groups(frame[name], options, notes))
    if options.time_by is not None:
        name = find_column(options.time_by, frame.columns, "--time-by")
        return Rule(frame[name], times=read_times(frame, name, options, "--time-by"))
    if options.split == "auto" and (found := sorted_by(frame, target, options)):
        names, times = found
        notes.append(
            f"The rows are in the order of {listing(names)}, so the latest are held out "
            "(--split random overrides this)."
        )
        return Rule(frame[names[0]], times=times, found_in=frame[list(names)])
    return Rule()


def divide_by_column(
    rule: Rule, labels: Labels, shares: dict[str, float], seed: int, notes: list[str]
) -> RowsBySplit:
    """The labelled rows by group or by time, as `rule` says. `shares` are by held-out split."""
    assert rule.column is not None
    if (groups := rule.groups) is not None:
        parts = split_by_group(groups, seed=seed, strata=labels.strata, **shares)
        sizes = (f"{len(np.unique(groups[rows])):,} {split}" for split, rows in parts.items())
        notes.append(f"Split by the groups of {rule.column.name!r}: {', '.join(sizes)}.")
    else:
        assert rule.times is not None
        parts = split_by_time(rule.times, **shares)
        columns = rule.column.to_frame() if rule.found_in is None else rule.found_in
        spans = "; ".join(_spans(columns, rule.times, parts))
        notes.append(f"Split by {listing(columns.columns)}: {spans}.")
        if (unknown := np.isnan(rule.times)).any():
            notes.append(f"Rows with no time are for training: {locate(rule.column, unknown)}.")
    for split, chosen in parts.items() if labels.classes else ():
        if absent := [label for label, rows in labels.take(chosen).counts().items() if not rows]:
            notes.append(f"The {split} split has no row of {listing(absent)}.")
    return parts


def rule_with_copies(rule: Rule, copies: np.ndarray, parts: RowsBySplit, notes: list[str]) -> Rule:
    """`rule`, unless it is a guessed time order under which `parts` hold out only `copies`."""
    held_out = (rows for name, rows in parts.items() if name != "train")
    if rule.found_in is None or not any(
        np.isin(copies[rows], copies[parts["train"]]).all() for rows in held_out
    ):
        return rule
    notes.append("The latest rows only repeat earlier ones, so the split is random after all.")
    return Rule()


def holdout_of(rule: Rule, copies: np.ndarray | None, parts: RowsBySplit) -> Holdout | None:
    """`parts` are rows in `rule` and `copies`. Copies count as groups, and times become ranks."""
    groups, ranks = None if copies is None else copy_groups(copies), None
    if rule.groups is not None:
        groups = rule.groups if groups is None else _joined(rule.groups, groups)
    if rule.times is not None:
        ranks = pd.factorize(rule.times, sort=True)[0]  # -1 where unknown
    if groups is None and ranks is None:
        return None
    by_split = (
        {} if numbers is None else {n: numbers[rows].astype(np.int64) for n, rows in parts.items()}
        for numbers in (groups, ranks)
    )
    return Holdout(next(by_split), next(by_split))


def _joined(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """`groups` `[rows]`, merged where they share a copy, unless that chains too many together."""
    from scipy.sparse import coo_array, csgraph

    size = groups.max() + copies.max() + 2
    links = coo_array((np.ones(len(groups)), (groups, groups.max() + 1 + copies)), (size, size))
    joined = csgraph.connected_components(links, directed=False)[1][groups]
    most = max(LARGEST_JOINED_GROUP * len(groups), 2 * int(np.bincount(groups).max()))
    return joined if np.bincount(joined).max() <= most else groups


def _groups(column: pd.Series, options: ReadOptions, notes: list[str]) -> np.ndarray:
    """A number for each row's group, `[rows]`."""
    keys = category_keys(column, real_spellings(options.not_missing))
    if (blank := keys == "").all():
        raise DataError(f"--group-by {column.name!r} is empty. Name another column.")
    groups = pd.factorize(keys)[0]
    if blank.any():
        notes.append(f"Rows with no group each count as one: {locate(column, blank)}.")
        groups[blank] = groups.max() + 1 + np.arange(blank.sum())
    return groups


def _spans(columns: pd.DataFrame, times: np.ndarray, parts: RowsBySplit) -> Iterator[str]:
    for split, rows in parts.items():
        ends = rows[[np.nanargmin(times[rows]), np.nanargmax(times[rows])]]
        first, last = (
            "-".join(tidy(str(columns[name].iloc[end])) for name in columns) for end in ends
        )
        yield f"{split} from {first} to {last}"


def in_groups_of(known: pd.Series, frame: pd.DataFrame) -> np.ndarray:
    """Which rows of `frame` are in a group that the column `known` has: bool `[rows]`."""
    if (name := match_column(str(known.name), frame.columns)) is None:
        return np.zeros(len(frame), bool)
    groups = set(category_keys(known).tolist()) - {""}
    return pd.Series(category_keys(frame[name])).isin(groups).to_numpy()


def rows_apart(
    rule: Rule, frame: pd.DataFrame, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """The positions of those rows of a held-out file that --group-by or --time-by allow."""
    column, shared, fault = rule.column, np.zeros(len(frame), bool), ""
    name = options.time_by and match_column(options.time_by, frame.columns)
    if column is not None and options.group_by:
        shared, fault = in_groups_of(column, frame), "in groups that the training file has too"
    elif column is not None and name:
        both = pd.concat([column.astype(object), frame[name].astype(object)]).to_frame(name)
        times = read_times(both, name, options, "--time-by")
        shared = times[len(column) :] < np.nanmax(times[: len(column)])
        fault = "from before the end of the training file"
    if shared.all():
        flag = "--group-by" if options.group_by else "--time-by"
        raise DataError(f"All its rows are {fault}. Give other rows, or leave out {flag}.")
    if shared.any():
        notes.append(f"Not scored: {counted(int(shared.sum()), 'row')} {fault}.")
    return np.flatnonzero(~shared)
