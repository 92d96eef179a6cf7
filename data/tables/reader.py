"""A table, and perhaps further ones to test or pre-train on, as a `Dataset`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..dataset import Dataset
from ..errors import DataError, counted, listing
from ..options import ReadOptions
from ..spelling import find_column, match_column, real_spellings
from ..splitting import SAME_DATA
from .columns.cell_parsing import category_keys, locate
from .copies import column_digests, joined, key_columns
from .features import EncodedTable
from .formats.detect import about
from .leaks import without_leaks
from .notes import describe_columns, description
from .preprocessing import TablePreprocessing
from .sources import Source, Table, read_another, read_first, stacked
from .splits import (
    Parts,
    Rule,
    divide,
    find_rule,
    holdout_of,
    in_groups_of,
    rows_apart,
    rule_with_copies,
    unseen_parts,
)
from .target_column import Target, fit_target, note_skipped, read_target


class Attempt(NamedTuple):
    """One way to split the training table, and what was learnt from its training rows."""

    parts: Parts
    fitted: TablePreprocessing
    table: EncodedTable
    copies: np.ndarray | None
    notes: list[str]


def load_table(
    source: Source,
    test_source: Source | None,
    target: str | None,
    seed: int,
    options: ReadOptions,
    earlier: TablePreprocessing | None = None,
    pool: Sequence[Source] | None = None,
    needs_target: bool = False,
) -> Dataset:
    """Reads, splits and encodes a table; see `load_dataset`.

    With `pool`, a list of further tables, it does as `load_pool` says.
    """
    notes: list[str] = []
    if earlier is not None:
        real = (*options.not_missing, *real_spellings(earlier.classes or ()))
        options = dataclasses.replace(options, not_missing=real)
    first, options = read_first(source, None if target is None else str(target), options, notes)
    with about(first.label, notes) as found:
        required = pool is None or needs_target or test_source is not None
        target = _find_target(first, target, required, found)
        labels, unlabelled = _read_labels(first, target, pool is not None, options, found)
        frame, rule = first.frame, Rule()
        parts, given = {"train": np.arange(len(frame))}, ["test"] * (test_source is not None)
        if labels:
            frame = frame if labels.keep.all() else frame[labels.keep]
            rule = find_rule(frame, target, options, found)
        elif options.group_by or options.time_by:
            found.append("With no labels there is nothing for --group-by or --time-by to split.")
    for other in pool or ():
        unlabelled.append(table := read_another(other, "unlabelled", first, options, notes, target))
        notes.append(f"{table.label.name}: Read {counted(len(table.frame), 'row')} as unlabelled.")

    def attempt(copies: np.ndarray | None) -> Attempt:
        with about(first.label, said := list[str]()) as found:
            split = divide(rule, labels, copies, given, seed, options, found) if labels else parts
            fitted, table = _fit(frame, split, labels, unlabelled, target, earlier, options, found)
            keys = _copies([table], labels.values, found) if labels else None
            return Attempt(split, fitted, table, keys, said)

    # Copies are told by the columns in use, which are known only once rows were split and fitted.
    done = attempt(None)
    copies = done.copies
    if copies is not None and len(pd.unique(copies)) < len(copies):
        with about(first.label, notes) as found:
            rule = rule_with_copies(rule, copies, done.parts, found)
        done = attempt(copies) if rule.column is None else done
    parts, fitted, own, copies, said = done
    notes += said
    if labels is None:
        return _dataset({"train": own.take()}, fitted, unlabelled, len(first.frame), notes)

    tables, targets = [own], labels.values
    if test_source is not None:
        test = read_another(test_source, "test_data", first, options, notes)
        encoded, values = _encode_test(test, rule, fitted, labels, options, notes)
        tables, parts["test"] = [own, encoded], len(own) + np.arange(len(encoded))
        targets = np.concatenate([targets, values])
        copies = _copies(tables, targets, [])
    parts = unseen_parts(parts, copies, notes)
    splits = {
        name: (
            own.take(rows) if name not in given else tables[1].take(rows - len(own)),
            targets[rows],
        )
        for name, rows in parts.items()
    }
    if "test" in parts:
        unlabelled = [
            _apart_from_test(t, fitted, tables, targets, rule, parts, notes) for t in unlabelled
        ]
    dataset = _dataset(
        splits, fitted, unlabelled, len(frame if pool is None else first.frame), notes
    )
    dataset.holdout = holdout_of(rule, copies, parts)
    return dataset


def _dataset(
    splits: dict[str, Any],
    fitted: TablePreprocessing,
    unlabelled: list[Table],
    rows: int,
    notes: list[str],
) -> Dataset:
    if encoded := [_encode_unlabelled(t, fitted, notes) for t in unlabelled if len(t.frame)]:
        splits["unlabelled"] = np.concatenate(encoded)
    dataset = Dataset(**splits, classes=fitted.classes)
    dataset.preprocessing, dataset.notes = fitted, notes
    dataset.description = description(fitted, rows)
    return dataset


def _find_target(table: Table, target: str | None, required: bool, notes: list[str]) -> str | None:
    columns = table.frame.columns
    if target is None and required:
        target = str(columns[-1])
        notes.append(f"No --target was given, so it is the last column, {target!r}.")
    try:
        return None if target is None else find_column(str(target), columns, "--target")
    except DataError as error:
        hint = "" if table.named else " If the first row names them, add --header yes."
        raise DataError(f"{error}{hint}") from None


def _read_labels(
    table: Table, target: str | None, pooled: bool, options: ReadOptions, notes: list[str]
) -> tuple[Target | None, list[Table]]:
    """The labels, if there are any, and for a pool the rows without one."""
    if target is None:
        return None, []
    column = table.frame[target]
    if pooled and not (category_keys(column, real_spellings(options.not_missing)) != "").any():
        notes.append(f"The target {target!r} is empty, so all rows are unlabelled.")
        return None, []
    labels = fit_target(table.frame, target, options, notes)
    if not pooled or labels.keep.all():
        note_skipped(column, labels.keep, notes)
        return labels, []
    notes.append(f"Unlabelled: {locate(column, ~labels.keep)}.")
    return labels, [table._replace(frame=table.frame[~labels.keep])]


def reused(
    earlier: TablePreprocessing,
    target: str | None,
    classes: tuple[str, ...] | None,
    notes: list[str],
) -> TablePreprocessing:
    if target and match_column(target, [column.name for column in earlier.columns]):
        raise DataError(
            f"The target {target!r} is an input of the earlier run. Name another, or make that "
            f"run again with --ignore {target}."
        )
    notes.append(f"Encoded as in the earlier run: {listing(earlier.column_slices)}.")
    return dataclasses.replace(earlier, target=target, classes=classes)


def _fit(
    frame: pd.DataFrame,
    parts: Parts,
    labels: Target | None,
    unlabelled: list[Table],
    target: str | None,
    earlier: TablePreprocessing | None,
    options: ReadOptions,
    notes: list[str],
) -> tuple[TablePreprocessing, EncodedTable]:
    classes, later = labels.classes if labels else None, list[str]()
    if earlier is None:
        rows = stacked(frame.iloc[parts["train"]], [table.frame for table in unlabelled])
        fitted = TablePreprocessing.fit(rows, target, classes=classes, options=options, notes=notes)
    else:
        fitted = reused(earlier, target, classes, notes)
    table = fitted.encode(frame, notes=later)
    if labels:
        # Not the test rows, since columns are chosen by what these show.
        seen = np.concatenate([rows for name, rows in parts.items() if name != "test"])
        chosen = None if earlier else options
        fitted, table = without_leaks(fitted, table, seen, labels.values, chosen, later)
    notes += [*(() if earlier else describe_columns(fitted, frame)), *later]
    return fitted, table


def _copies(
    tables: Sequence[EncodedTable], target: np.ndarray, notes: list[str]
) -> np.ndarray | None:
    """A key for each row of the tables in turn; None if their rows repeat by nature."""
    table, own = joined(tables), len(tables[0])
    if (found := key_columns(table, own, target, notes)) is not None:
        return found[1]
    keys = column_digests(table, range(len(table.values)))
    if np.array_equal(keys[:own], keys[own:]):
        raise DataError(SAME_DATA)
    return None


def _apart_from_test(
    table: Table,
    fitted: TablePreprocessing,
    labelled: Sequence[EncodedTable],
    target: np.ndarray,
    rule: Rule,
    parts: Parts,
    notes: list[str],
) -> Table:
    """Unlabelled rows, less those that copy a test row or share its group."""
    with about(table.label, notes) as found:
        whole = joined([*labelled, fitted.encode(table.frame, notes=[])])
        shared, test = np.zeros(len(table.frame), bool), parts["test"]
        if (told := key_columns(whole, len(labelled[0]), target, [])) is not None:
            keys = told[1]
            shared = np.isin(keys[-len(shared) :], keys[test])
        if rule.column is not None and rule.groups is not None and len(labelled) == 1:
            shared |= in_groups_of(rule.column.iloc[test], table.frame)
        if shared.any():
            count = counted(int(shared.sum()), "unlabelled row")
            found.append(f"Left out {count} that copy a test row or share its group.")
    return table._replace(frame=table.frame[~shared])


def _encode_test(
    table: Table,
    rule: Rule,
    fitted: TablePreprocessing,
    labels: Target,
    options: ReadOptions,
    notes: list[str],
) -> tuple[EncodedTable, np.ndarray]:
    frame = table.frame
    with about(table.label, notes) as found:
        target = match_column(str(fitted.target), frame.columns)
        if target is None:
            raise DataError(
                f"It has no column {fitted.target!r}, and a test needs the target. Add it, or "
                "leave out --test-data to hold out a share of the training file."
            )
        found.append(f"Read {counted(len(frame), 'row')} to test on.")
        test = read_target(frame, target, labels, options, found)
        note_skipped(frame[target], test.keep, found)
        rows = rows_apart(rule, frame := frame[test.keep], options, found)
        encoded = fitted.encode(frame.iloc[rows], notes=found, check=not options.extrapolate)
        return encoded, test.values[rows]


def _encode_unlabelled(table: Table, fitted: TablePreprocessing, notes: list[str]) -> np.ndarray:
    with about(table.label, notes) as found:
        return fitted.encode(table.frame, notes=found).widen(np.arange(len(table.frame)))
