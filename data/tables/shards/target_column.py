"""The target column of Parquet shards, read in batches as a single table's would be whole."""

from collections.abc import Sequence

import numpy as np

from ... import labels
from ...errors import DataError, counted
from ...files.reading import about
from ...labels import NEEDS_LABELS, Labels
from ...options import ReadOptions
from ..columns.strings import distinct_text
from ..target_column import fit_target, has_labels, note_skipped, read_target
from . import files
from .files import Shard

SAMPLE_ROWS = 100_000


def decide_task(
    shards: Sequence[Shard], name: str, options: ReadOptions, notes: list[str]
) -> Labels:
    """The labels of a sample, with a row of every distinct value so that no class is missed."""
    total = files.count_rows(shards)
    random, rows, start = np.random.RandomState(0), [], 0
    seen: set[str] = set()
    for _, frame in files.frames(shards, [name], name):
        chosen = random.random_sample(len(frame)) * total < SAMPLE_ROWS
        # A target with more values than the limit on classes is a quantity, or is refused.
        if len(seen) <= labels.MAX_CLASSES + 100:
            codes, text = distinct_text(frame[name])
            new = np.array([cell not in seen for cell in text.tolist()])
            chosen[np.unique(codes, return_index=True)[1][new]] = True
            seen.update(text.tolist())
        rows.append(start + np.flatnonzero(chosen))
        start += len(frame)
    sample = np.concatenate(rows)
    frame = files.take(shards, sample, [name], name)
    task = fit_target(frame, name, options, found := list[str]())
    # The other notes would give the counts of the sample.
    notes.extend(note for note in found if note.startswith("Warning"))
    return task


def are_labelled(shards: Sequence[Shard], name: str, task: Labels) -> bool:
    return any(has_labels(frame[name], task) for _, frame in files.frames(shards, [name], name))


def read_labels(
    shards: Sequence[Shard], name: str, task: Labels, options: ReadOptions, notes: list[str]
) -> Labels:
    """Every row's target, in the terms of `task`."""
    total = files.count_rows(shards)
    keep, values = np.zeros(total, bool), np.empty(total, task.values.dtype)
    start = kept = 0
    skipped: list[str] = []
    respelt: list[str] = []
    for shard, frame in files.frames(shards, [name], name):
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
