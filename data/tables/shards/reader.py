"""`ShardReader`: the steps of `TableReader`, on samples and batches in place of the whole table."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from ...assembly import Chosen, Examples, NewRows, Part, Parts
from ...dataset import Holdout
from ...errors import DataError, counted, listing
from ...files import folders
from ...files.reading import about
from ...labels import MAX_CLASSES, NEEDS_LABELS, Labels
from ...lazy_rows import select
from ...options import ReadOptions
from ...spelling import Target, find_column, match_column, target_columns
from ...split import Batch
from ...splitting import SAME_DATA, RowsBySplit
from .. import row_weights, targets
from ..columns.strings import distinct_strings
from ..copies import joined, key_columns
from ..formats.detect import note_unused
from ..formats.rows import Table
from ..leaks import without_leaks
from ..notes import describe_columns
from ..preprocessing import TablePreprocessing
from ..reader import TableReader
from ..target_column import note_skipped
from ..times import time_orders
from ..units import names_a_unit
from . import encoded_rows, files
from .files import Shard

# The preprocessing is fitted on at most this much of the training rows.
SAMPLE_ROWS, SAMPLE_BYTES, FEWEST_SAMPLE_ROWS = 100_000, 128 << 20, 100
TARGET_SAMPLE_ROWS = 100_000  # from which the task is decided


class ShardReader(TableReader):
    """Reads lists of `Shard`s. Their `Examples.labels` are empty, and only name the target."""

    target: Target
    _sought_copies = False

    def check_request(self) -> None:
        if self.request.pool is not None:
            raise DataError(
                f"{self.request.path} is a folder of Parquet shards, but pre-training holds its "
                "table in memory. Name one file."
            )
        if self.request.pretrained is not None or getattr(self.earlier, "encoder", None):
            raise DataError(
                f"{self.request.path} is a folder of Parquet shards, but a table whose text is "
                "encoded is held in memory. Name one file."
            )
        super().check_request()

    def find_splits(self) -> dict[str, list[Shard]]:
        folder, test_path = self.request.path, self.request.test_path
        splits = files.find_shards(folder, self.notes)
        if len(splits) == 1:  # a folder of test files alone is still the data that was named
            splits = {"train": splits.popitem()[1]}
        if "train" not in splits:
            raise DataError(
                f"{folder} has shards for {listing(splits)} only; add some to train on."
            )
        if test_path is not None:
            unused = [shard.path.name for shard in splits.get("test", ())]
            folders.note_skipped(folder, unused, "--test-data is the test", self.notes)
            others = files.find_shards(test_path, self.notes)
            splits["test"] = others.get("test") or list(chain(*others.values()))
        return splits

    def read(self, source: list[Shard], split: str | None) -> Examples:
        first = source[0]
        if split != "train":
            with about(first.path, []):
                fix = "Add it, or keep unlabelled shards in another folder."
                name = targets.matched(self.target, first.columns, "a held-out split", fix)
            return Examples(first.path, source, pd.Series(name=name))
        with about(self.request.path, self.notes) as found:
            note_unused("Parquet or Feather", self.options, found)
            found.append(
                f"Read {counted(files.count_rows(source), 'row')} of {len(first.columns):,} "
                f"columns in {counted(len(source), 'shard')}."
            )
            self.find_target(list(first.columns), len(first.columns) - len(first.partition), found)
        return Examples(self.request.path, source, pd.Series(name=self.target))

    def fit_labels(self, train: Examples) -> Labels:
        """Decides the task from a sample, and then reads every label."""
        shards, name = train.raw, self.target
        with about(train.source, self.notes) as found:
            columns = target_columns(name)
            sample = files.take(shards, _target_sample(shards, columns), columns, [], only=True)
            task = targets.fit(sample, name, self.options, of_sample := list[str]())
            del sample
            # Only warnings are kept, since the other notes count the sample's rows.
            found.extend(note for note in of_sample if note.startswith("Warning"))
        labels = self._read_labels(shards, name, task)
        with about(train.source, self.notes) as found:
            found.extend(targets.describe(name, labels, self.options))
        return labels

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels | None:
        shards, name, task = examples.raw, examples.labels.name, train.labels
        frames = files.frames(shards, target_columns(name), only=True)
        if self.must_have_labels(split) or any(
            targets.has_labels(f, name, task) for _, f in frames
        ):
            return self._read_labels(shards, name, task)
        return None

    def _read_labels(self, shards: Sequence[Shard], name: Target, task: Labels) -> Labels:
        """Every row's target, in the terms of `task`, and its weight."""
        total = files.count_rows(shards)
        keep = np.zeros(total, bool)
        values = np.empty((total, *task.values.shape[1:]), task.values.dtype)
        with about(shards[0].path, self.notes) as found:
            weight = self.weight_among(shards[0].columns, found)
        weights = np.ones(total if self.weight else 0, np.float32)
        columns = [*target_columns(name), *filter(None, [weight])]
        start = kept = 0
        skipped: list[str] = []
        respelt: list[str] = []
        for shard, frame in files.frames(shards, columns, only=True):
            column, here = targets.cells_of(frame, name), keep[start : start + len(frame)]
            if targets.has_labels(frame, name, task):
                with about(shard.path, [] if respelt else respelt) as found:
                    part = targets.read(frame, name, task, self.options, found)
                    rows = slice(kept, kept + len(part.values))
                    here[:], values[rows] = part.keep, part.values
                    if weight:
                        weights[rows] = row_weights.read_weights(
                            frame, weight, here, self.options, found
                        )
                kept += len(part.values)
            if not skipped:
                with about(shard.path, skipped) as found:
                    note_skipped(column, here, found)
            start += len(frame)
        if not kept:
            raise DataError(f"{shards[0].path}: The target {name!r} has no labels; {NEEDS_LABELS}")
        self.notes += respelt + skipped
        if skipped and len(shards) + (total > files.BATCH_ROWS) > 1:
            count = counted(total - kept, "row")
            self.notes.append(f"In all, {count} with no usable target are skipped.")
        labels = task._replace(
            keep=keep, values=values[:kept], weights=weights[:kept] if self.weight else None
        )
        with about(shards[0].path.parent, self.notes) as found:
            return row_weights.described(labels, weight, found) if weight else labels

    def columns_of(self, part: Part) -> pd.DataFrame:
        """Only the column that a flag names, or the times and units that the first batch shows."""
        shards, options = part.examples.raw, self.options
        names: list[str | None] = []
        wanted, columns = options.group_by or options.time_by, shards[0].columns
        if part.split != "train":
            known = () if self.rule.columns is None else self.rule.columns
            names = [match_column(str(name), columns) for name in known]
        elif wanted is not None:
            flag = "--group-by" if options.group_by else "--time-by"
            names = [find_column(wanted, columns, flag)]
        elif options.split == "auto":
            _, head = next(files.frames(shards, target_columns(self.target)))
            orders = time_orders(head, self.target, options, fewest=0)
            names = [name for order, _ in orders for name in order if name in columns]
            names += [
                n for n in columns if names_a_unit(n) and n in head and head[n].duplicated().any()
            ]
            del head
        rows = np.flatnonzero(part.labels.keep)
        found = [files.take(shards, rows, [n], [], only=True) for n in dict.fromkeys(names) if n]
        return pd.concat(found, axis="columns") if found else pd.DataFrame(index=range(len(rows)))

    def fit(self, parts: Parts, drawn: RowsBySplit, notes: list[str]) -> None:
        """Fits on a sample. The first call also finds the copies, in one pass over the shards."""
        train, rows = parts["train"], drawn["train"]
        shards, labels = train.examples.raw, train.labels
        with about(train.examples.source, notes) as found:
            rows = rows[_sample(shards, len(rows), self.request.seed, found)]
            frame = files.take(
                shards, np.flatnonzero(labels.keep)[rows], target_columns(self.target), found
            )
            target = labels.values[rows]
            if self.earlier is not None:
                self.fitted = self.reuse_earlier(labels, found)
            else:
                fitted = self.fit_afresh(frame, labels, found)
                fitted, leaks = _without_row_numbers(fitted, frame, self.options), list[str]()
                table, every = fitted.encode(frame, notes=[]), np.arange(len(frame))
                units = None if self.rule.units is None else self.rule.units[rows]
                self.fitted, _ = without_leaks(
                    fitted, table, every, target, self.options, leaks, units
                )
                found += [*describe_columns(self.fitted, frame), *leaks]
                del table
        if not self._sought_copies:
            self._sought_copies = True
            self._set_keys(parts, frame, target)

    def _set_keys(self, parts: Parts, sample: pd.DataFrame, target: np.ndarray) -> None:
        """Digests every row. `sample` and its `target` show which columns to compare, if any."""
        shards = {split: part.examples.raw for split, part in parts.items()}
        paths = {split: [shard.path.resolve() for shard in shards[split]] for split in shards}
        if paths.get("test") == paths["train"]:
            raise DataError(SAME_DATA)
        firsts = (next(encoded_rows.batches(some, self.fitted)) for some in [*shards.values()][1:])
        tables = [self.fitted.encode(sample, notes=[]), *(table for _, table, _ in firsts)]
        if (found := key_columns(joined(tables), len(sample), target, self.notes)) is not None:
            for split, part in parts.items():
                digests = encoded_rows.digests(shards[split], self.fitted, found[0])
                part.keys = digests[part.labels.keep]

    def find_copies(self, parts: Parts) -> None:
        """`fit` has found the copies in every part already."""

    def encode(self, chosen: Chosen) -> dict[str, Batch]:
        parts = dict.fromkeys(some.part for some in chosen.values())
        maps = {p: encoded_rows.features(p.examples.raw, self.fitted, self.notes) for p in parts}
        return {
            name: {"features": select(maps[some.part], some.positions)}
            for name, some in chosen.items()
        }

    def holdout(self, parts: Parts, chosen: Chosen) -> Holdout | None:
        return super().holdout({"train": parts["train"]}, chosen)

    def given_sources(self, parts: Parts) -> dict[str, object]:
        given = {split: part.examples.raw for split, part in parts.items() if split != "train"}
        return {
            s: f"{p[0].path}" + f" and {len(p) - 1} more" * (len(p) > 1) for s, p in given.items()
        }

    def read_new(self) -> Iterator[NewRows]:
        folder, known = self.request.path, list(self.fitted.column_slices)
        if not any(map(folders.SHARD_NAME.search, folders.walk(folder))):
            raise DataError(
                f"The run was trained on a table, but the folder {folder} has no Parquet shards. "
                "Name a file."
            )
        found = chain(*files.find_shards(folder, self.notes).values())
        shards = sorted(found, key=lambda shard: folders.natural_order(str(shard.path)))
        self.notes.append(
            f"Read {counted(len(shards), 'shard')}, in the order of their names and numbers."
        )
        done = 0
        for _, frame in files.frames(shards, known):
            frame.index = pd.Index(done + 1 + np.arange(len(frame)))
            yield self.new_rows(Table(frame, source=folder))
            done += len(frame)


def _target_sample(shards: Sequence[Shard], columns: Sequence[str]) -> np.ndarray:
    """Random rows, `[count]`, and a row of each value in the `columns`, so as to miss no class."""
    total = files.count_rows(shards)
    random, rows, start = np.random.RandomState(0), [], 0
    seen: dict[str, set[str]] = {name: set() for name in columns}
    for _, frame in files.frames(shards, columns, only=True):
        chosen = random.random_sample(len(frame)) * total < TARGET_SAMPLE_ROWS
        for name, values in seen.items():
            # A target with more values than the limit on classes is a quantity, or is refused.
            if len(values) <= MAX_CLASSES + 100:
                codes, text = distinct_strings(frame[name])
                new = np.array([cell not in values for cell in text])
                chosen[np.unique(codes, return_index=True)[1][new]] = True
                values.update(text)
        rows.append(start + np.flatnonzero(chosen))
        start += len(frame)
    return np.concatenate(rows)


def _sample(shards: Sequence[Shard], rows: int, seed: int, notes: list[str]) -> np.ndarray:
    """The positions, `[count]`, of those of the training `rows` that are fitted on."""
    fitting = SAMPLE_BYTES // max(shard.row_bytes for shard in shards)
    if rows <= (most := min(SAMPLE_ROWS, max(fitting, FEWEST_SAMPLE_ROWS))):
        return np.arange(rows)
    notes.append(f"The preprocessing is fitted on {most:,} of the {rows:,} training rows.")
    # One row is drawn from each of `most` equal stretches, since shards are often sorted.
    edges = np.arange(most + 1) * rows // most
    return np.random.RandomState([seed]).randint(edges[:-1], edges[1:])


def _without_row_numbers(
    fitted: TablePreprocessing, frame: pd.DataFrame, options: ReadOptions
) -> TablePreprocessing:
    """Ignores columns of row numbers, which the fit misses in a sample since they have gaps."""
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
