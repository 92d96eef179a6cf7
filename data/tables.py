"""A table, and perhaps further ones to test or pre-train on, as a `Dataset`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trainalgo.data.cells import category_keys, locate
from trainalgo.data.dataset import Dataset
from trainalgo.data.errors import DataError, counted, listing
from trainalgo.data.options import ReadOptions
from trainalgo.data.preprocessing import TablePreprocessing
from trainalgo.data.spelling import find_column, match_column, real_spellings
from trainalgo.data.table_formats import about
from trainalgo.data.table_leaks import leak_notes
from trainalgo.data.table_notes import describe_columns, describe_overlap, description
from trainalgo.data.table_sources import Source, Table, read_another, read_first, stacked
from trainalgo.data.table_splits import note_test_overlap, split_table
from trainalgo.data.targets import Target, fit_target, note_skipped, read_target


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
        frame, parts = first.frame, {"train": np.arange(len(first.frame))}
        if labels:
            frame, test_share = frame[labels.keep], options.test_share * (test_source is None)
            parts = split_table(frame, labels, test_share, seed, options, found)
        elif options.group_by or options.time_by:
            found.append("With no labels there is nothing for --group-by or --time-by to split.")
    for other in pool or ():
        unlabelled.append(table := read_another(other, "unlabelled", first, options, notes, target))
        notes.append(f"{table.label.name}: Read {counted(len(table.frame), 'row')} as unlabelled.")

    classes = labels.classes if labels else None
    with about(first.label, notes) as found:
        if earlier is None:
            rows = stacked(frame.iloc[parts["train"]], [table.frame for table in unlabelled])
            fitted = TablePreprocessing.fit(
                rows, target, classes=classes, options=options, notes=found
            )
            found.extend(describe_columns(fitted, frame))
        else:
            fitted = reused(earlier, target, classes, found)
        splits = _encode(frame, labels, parts, fitted, found)
    if test_source is not None and labels:
        test = read_another(test_source, "test_data", first, options, notes)
        splits["test"] = _encode_test(test, frame, fitted, labels, options, notes)
    if encoded := [_encode_unlabelled(table, fitted, notes) for table in unlabelled]:
        splits["unlabelled"] = np.concatenate(encoded)
        if pool and "test" in splits:
            notes.extend(describe_overlap(splits["test"][0], encoded[-1]))

    dataset = Dataset(**splits, classes=classes)
    dataset.preprocessing, dataset.notes = fitted, notes
    dataset.description = description(fitted, len(frame if pool is None else first.frame))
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


def _encode(
    frame: pd.DataFrame,
    labels: Target | None,
    parts: dict[str, np.ndarray],
    fitted: TablePreprocessing,
    notes: list[str],
) -> dict[str, Any]:
    features = fitted.transform(frame, notes=notes)
    if labels is None:
        return {"train": features}
    # Not the test rows, since the user may choose columns by these notes.
    seen = np.concatenate([rows for name, rows in parts.items() if name != "test"])
    notes.extend(leak_notes(frame.iloc[seen], labels.values[seen], labels.classes, fitted))
    return {name: (features[rows], labels.values[rows]) for name, rows in parts.items()}


def _encode_test(
    table: Table,
    training: pd.DataFrame,
    fitted: TablePreprocessing,
    labels: Target,
    options: ReadOptions,
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray]:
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
        note_test_overlap(training, frame[test.keep], options, found)
        return fitted.transform(frame[test.keep], notes=found), test.values


def _encode_unlabelled(table: Table, fitted: TablePreprocessing, notes: list[str]) -> np.ndarray:
    with about(table.label, notes) as found:
        return fitted.transform(table.frame, notes=found)
