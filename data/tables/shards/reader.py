"""A folder of Parquet shards as a `Dataset`, without ever holding the table."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from ...copies import unseen_rows
from ...dataset import Dataset
from ...errors import DataError, counted, listing
from ...files import folders
from ...files.cache import cache_folder, cached, check_room, fingerprint, mapped
from ...lazy_rows import select
from ...options import ReadOptions
from ...spelling import find_column, match_column, real_spellings
from ..formats.detect import about, note_unused
from ..leaks import without_leaks
from ..notes import describe_columns, description
from ..preprocessing import TablePreprocessing
from ..reader import reused
from ..splits import Parts, divide, holdout_of, rule_with_copies
from ..target_column import Target, note_unlabelled
from . import files, target_column
from . import splits as shard_splits
from .files import Shard

# The preprocessing is fitted on at most this much of the training rows.
SAMPLE_ROWS, SAMPLE_BYTES, FEWEST_SAMPLE_ROWS = 100_000, 128 << 20, 100
ENCODED_BYTES = 16 << 20
MOST_NOTES = 20
CACHE_ADVICE = (
    "Set XDG_CACHE_HOME to another folder, or need less room with --numeric-bins 0 or --ignore."
)


def load_shards(
    folder: Path,
    test_source: Path | None,
    target: str | None,
    seed: int,
    options: ReadOptions,
    earlier: TablePreprocessing | None = None,
) -> Dataset:
    """See `load_dataset`. With `earlier`, the rows are encoded as that says."""
    notes: list[str] = []
    if earlier is not None:
        real = (*options.not_missing, *real_spellings(earlier.classes or ()))
        options = dataclasses.replace(options, not_missing=real)
    parts = _find_parts(folder, test_source, notes)
    shards, columns = parts["train"], parts["train"][0].columns
    with about(folder, notes) as found:
        note_unused("Parquet or Feather", options, found)
        total = counted(sum(shard.rows for shard in shards), "row")
        found.append(
            f"Read {total} of {len(columns):,} columns in {counted(len(shards), 'shard')}."
        )
        if target is None:
            target = columns[-1 - len(shards[0].partition)]
            found.append(f"No --target was given, so it is the last column, {target!r}.")
        target = find_column(str(target), columns, "--target")
        task = target_column.decide_task(shards, target, options, found)
    for split, some in list(parts.items())[1:]:
        is_named = split == "test" and test_source is not None
        if not is_named and not target_column.are_labelled(some, _column(some, target), task):
            note_unlabelled(parts.pop(split)[0].path, split, notes)
    labels = {
        split: target_column.read_labels(some, _column(some, target), task, options, notes)
        for split, some in parts.items()
    }
    first = labels["train"]
    with about(folder, notes) as found:
        found.extend(target_column.describe(target, first, options))
        rule = shard_splits.find_shard_rule(shards, first, target, options, found)
    kept = np.flatnonzero(first.keep)

    def attempt(copies: np.ndarray | None) -> tuple[Parts, TablePreprocessing, Any, list[str]]:
        with about(folder, said := list[str]()) as found:
            held = divide(rule, first, copies, parts, seed, options, found)
            frame, rows = _sample(shards, kept[held["train"]], target, seed, found)
            values = first.values[held["train"][rows]]
            if earlier is not None:
                fitted = reused(earlier, target, first.classes, found)
            else:
                fitted = _fit(frame, target, first._replace(values=values), options, found)
            return held, fitted, (frame, values), said

    # As for one table, copies are told by the columns in use.
    held, fitted, sample, said = attempt(None)
    keys = shard_splits.shard_copies(parts, labels, fitted, sample, notes)
    if keys and len(np.unique(keys["train"])) < len(kept):
        rule = rule_with_copies(rule, keys["train"], held, notes)
        if rule.column is None:
            held, fitted, sample, said = attempt(keys["train"])
    notes += said
    del sample

    # Each split's file, and its positions among the labelled rows of that.
    chosen = {split: ("train", rows) for split, rows in held.items()}
    for split in list(parts)[1:]:
        with about(parts[split][0].path, notes) as found:
            rows = shard_splits.shard_rows_apart(rule, parts[split], labels[split], options, found)
        chosen[split] = split, rows
    if keys:
        unseen = unseen_rows({s: keys[file][rows] for s, (file, rows) in chosen.items()}, notes)
        chosen = {s: (file, rows[unseen[s]]) for s, (file, rows) in chosen.items()}
    features = {split: _encoded(some, fitted, notes) for split, some in parts.items()}
    splits = {
        split: (
            select(features[file], np.flatnonzero(labels[file].keep)[rows]),
            labels[file].values[rows],
        )
        for split, (file, rows) in chosen.items()
    }
    given = {s: f"{p[0].path}" + f" and {len(p) - 1} more" * (len(p) > 1) for s, p in parts.items()}
    folders.note_given(dict(given), options, notes)

    dataset = Dataset(**splits, classes=first.classes)
    dataset.preprocessing, dataset.notes = fitted, notes
    dataset.holdout = holdout_of(rule, keys.get("train"), {s: chosen[s][1] for s in held})
    own = [labels[split] for split in parts if split != "test" or test_source is None]
    dataset.description = description(fitted, sum(len(part.values) for part in own))
    return dataset


def _find_parts(folder: Path, test_source: Path | None, notes: list[str]) -> dict[str, list[Shard]]:
    parts = files.find_shards(folder, notes)
    if len(parts) == 1:  # whatever the files are called, they are what was named
        parts = {"train": parts.popitem()[1]}
    if "train" not in parts:
        raise DataError(f"{folder} has shards for {listing(parts)} only; add some to train on.")
    if test_source is not None:
        if "test" in parts:
            names = [shard.path.name for shard in parts["test"]]
            folders.note_skipped(folder, names, "--test-data is the test", notes)
        others = files.find_shards(test_source, notes)
        parts["test"] = others.get("test") or [shard for some in others.values() for shard in some]
    return parts


def _column(shards: Sequence[Shard], target: str) -> str:
    if (name := match_column(target, shards[0].columns)) is None:
        raise DataError(
            f"{shards[0].path} has no column {target!r}, and a held-out split needs the target. "
            "Add it, or keep unlabelled shards in another folder."
        )
    return name


def _sample(
    shards: Sequence[Shard], rows: np.ndarray, target: str, seed: int, notes: list[str]
) -> tuple[pd.DataFrame, np.ndarray]:
    """As many of the training `rows` `[count]` as are fitted on, and their positions in `rows`."""
    fitting = SAMPLE_BYTES // max(shard.row_bytes for shard in shards)
    most, chosen = min(SAMPLE_ROWS, max(fitting, FEWEST_SAMPLE_ROWS)), np.arange(len(rows))
    if len(rows) > most:
        notes.append(f"The preprocessing is fitted on {most:,} of the {len(rows):,} training rows.")
        # One row from each of `most` equal stretches: shards are often sorted.
        edges = np.arange(most + 1) * len(rows) // most
        chosen = np.random.RandomState([seed]).randint(edges[:-1], edges[1:])
    table = files.take(shards, rows[chosen])
    return files.as_frame(table, [target], rows[chosen], notes), chosen


def _fit(
    frame: pd.DataFrame, target: str, labels: Target, options: ReadOptions, notes: list[str]
) -> TablePreprocessing:
    fitted = TablePreprocessing.fit(
        frame, target, classes=labels.classes, options=options, notes=notes
    )
    leaks: list[str] = []
    fitted = _without_row_numbers(fitted, frame, options)
    table, rows = fitted.encode(frame, notes=[]), np.arange(len(frame))
    fitted, _ = without_leaks(fitted, table, rows, labels.values, options, leaks)
    notes += [*describe_columns(fitted, frame), *leaks]
    return fitted


def _without_row_numbers(
    fitted: TablePreprocessing, frame: pd.DataFrame, options: ReadOptions
) -> TablePreprocessing:
    """In a sample, row numbers are too sparse to be known by their values, but follow the index."""
    asked = {match_column(name, frame.columns) for name in options.numeric}
    numbering = [
        column.name
        for column in fitted.columns
        if column.kind == "numeric"
        and column.name not in asked
        and frame[column.name].dtype.kind in "iuf"
        and (frame[column.name] - frame.index).nunique(dropna=False) == 1
    ]
    columns = tuple(column for column in fitted.columns if column.name not in numbering)
    ignored = fitted.ignored | dict.fromkeys(numbering, "identifier")
    return dataclasses.replace(fitted, columns=columns, ignored=ignored) if columns else fitted


def _encoded(shards: Sequence[Shard], fitted: TablePreprocessing, notes: list[str]) -> np.ndarray:
    """A map of every row's features, float32 `[rows, width]`, from the cache if it has them."""
    shape = (sum(shard.rows for shard in shards), fitted.width)

    def write(entry: Path) -> Any:
        check_room(entry, 4 * shape[0] * shape[1])
        by_topic: dict[str, str] = {}
        most_rows = max(ENCODED_BYTES // (4 * fitted.width), 1)
        bar = tqdm(None, "Encoding", shape[0], unit=" rows", delay=2, leave=False, disable=None)
        with (entry / "features").open("wb") as file, bar:
            for shard, start, table in files.batches(shards, None, most_rows):
                with about(shard.path, []) as found:
                    rows = start + np.arange(len(table))
                    frame = files.as_frame(table, list(fitted.column_slices), rows, [])
                    features = fitted.encode(frame, notes=found).widen(np.arange(len(frame)))
                file.write(np.ascontiguousarray(features, np.float32).data)
                for note in found:  # the first of each kind on a column stands for the rest
                    topic = f"{note.split(' has ')[0]} {note.partition(';')[2]}"
                    by_topic.setdefault(topic, f"{shard.path.name}: {note}")
                bar.update(len(table))
        return list(by_topic.values())

    content = fingerprint(lambda: (shard.path for shard in shards))
    key = [content, [shard.partition for shard in shards], fitted.to_dict()]
    entry, found = cached(
        cache_folder(None, "tables"), key, write, "rows", CACHE_ADVICE, family=content
    )
    features = mapped(entry / "features", np.float32, shape)
    notes.extend(found[:MOST_NOTES])
    if found:
        left = f"; {len(found) - MOST_NOTES:,} more are left out" * (len(found) > MOST_NOTES)
        notes.append(f"Those are the first such cells of each column{left}.")
    notes.append(f"Encoded rows are kept in {entry} ({features.nbytes / 1e6:,.1f} MB).")
    return features
