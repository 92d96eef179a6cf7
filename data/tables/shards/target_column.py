"""The target column of Parquet shards, read in batches as a single table's would be whole."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ...errors import DataError, counted, listing, shorten
from ...options import ReadOptions
from ..columns.cell_parsing import distinct_text
from ..formats import limits
from ..formats.detect import about
from ..target_column import NEEDS_LABELS, Target, fit_target, has_labels, note_skipped, read_target
from . import files
from .files import Shard

SAMPLE_ROWS = 100_000


def _frames(shards: Sequence[Shard], name: str) -> Iterator[tuple[Shard, pd.DataFrame]]:
    for shard, start, table in files.batches(shards, name):
        with about(shard.path, []):
            frame = files.as_frame(table, [name], start + np.arange(len(table)), [])
        yield shard, frame


def decide_task(
    shards: Sequence[Shard], name: str, options: ReadOptions, notes: list[str]
) -> Target:
    """From a sample of the rows and one row of every other value, so that no class is missed."""
    total = sum(shard.rows for shard in shards)
    random, rows, start = np.random.RandomState(0), [], 0
    seen: set[str] = set()
    for _, frame in _frames(shards, name):
        chosen = random.random_sample(len(frame)) * total < SAMPLE_ROWS
        # Beyond the limit on classes it is a quantity, or is refused.
        if len(seen) <= limits.MAX_CLASSES + 100:
            codes, text = distinct_text(frame[name])
            new = np.array([cell not in seen for cell in text.tolist()])
            chosen[np.unique(codes, return_index=True)[1][new]] = True
            seen.update(text.tolist())
        rows.append(start + np.flatnonzero(chosen))
        start += len(frame)
    sample = np.concatenate(rows)
    frame = files.as_frame(files.take(shards, sample, name), [name], sample, [])
    task = fit_target(frame, name, options, found := list[str]())
    notes.extend(note for note in found if note.startswith("Warning"))  # the rest count the sample
    return task


def are_labelled(shards: Sequence[Shard], name: str, task: Target) -> bool:
    return any(has_labels(frame[name], task) for _, frame in _frames(shards, name))


def read_labels(
    shards: Sequence[Shard], name: str, task: Target, options: ReadOptions, notes: list[str]
) -> Target:
    """Every row's target, in the terms of `task`."""
    total = sum(shard.rows for shard in shards)
    keep, values = np.zeros(total, bool), np.empty(total, task.values.dtype)
    start = kept = 0
    skipped: list[str] = []
    respelt: list[str] = []
    for shard, frame in _frames(shards, name):
        column, here = frame[name], keep[start : start + len(frame)]
        if has_labels(column, task):
            with about(shard.path, [] if respelt else respelt) as found:
                part = read_target(frame, name, task, options, found)
            here[:], values[kept : kept + len(part.values)] = part.keep, part.values
            kept += len(part.values)
        if not skipped:
            with about(shard.path, skipped) as found:
                note_skipped(column, here, found)
        start += len(frame)
    if not kept:
        raise DataError(f"{shards[0].path}: The target {name!r} has no labels; {NEEDS_LABELS}")
    notes += respelt + skipped
    if skipped and len(shards) + (total > files.BATCH_ROWS) > 1:
        notes.append(f"In all, {counted(total - kept, 'row')} with no usable target are skipped.")
    return task._replace(keep=keep, values=values[:kept])


def describe(name: str, labels: Target, options: ReadOptions) -> Iterator[str]:
    guessed = " (--task overrides this)" if options.task == "auto" else ""
    if labels.classes is None:
        low, high = labels.values.min(), labels.values.max()
        yield f"Regression{guessed}: {name!r} runs from {low:g} to {high:g}."
        return
    counts = dict(zip(labels.classes, np.bincount(labels.values).tolist(), strict=True))
    shown = [f"{shorten(label)!r} ({count:,})" for label, count in counts.items()]
    more = f" and {len(shown) - 20:,} more" if len(shown) > 20 else ""
    yield f"Classification{guessed}: {name!r} has {', '.join(shown[:20])}{more}."
    if single := [label for label, count in counts.items() if count == 1]:
        yield f"Classes with one row, kept for training (typos?): {listing(single)}."
