"""`ShardReader`: the steps of `TableReader`, on samples and batches in place of the whole table."""

import contextlib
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
from ...labels import Labels
from ...lazy_rows import select
from ...options import ReadOptions
from ...spelling import find_column, match_column
from ...split import Batch
from ...splitting import SAME_DATA, RowsBySplit
from ..copies import joined, key_columns
from ..formats.detect import note_unused
from ..leaks import without_leaks
from ..notes import describe_columns
from ..preprocessing import TablePreprocessing
from ..reader import TableReader
from ..sources import Table
from ..target_column import describe_target
from ..times import in_time_order, joint_times, time_columns
from . import encoded_rows, files, target_column
from .files import Shard

# The preprocessing is fitted on at most this much of the training rows.
SAMPLE_ROWS, SAMPLE_BYTES, FEWEST_SAMPLE_ROWS = 100_000, 128 << 20, 100


class ShardReader(TableReader):
    """Its examples are lists of `Shard`s, and their `labels` the name of the target column."""

    target: str
    _sought_copies = False

    def check_request(self) -> None:
        if self.request.pool is not None:
            raise DataError(
                f"{self.request.path} is a folder of Parquet shards, but pre-training holds its "
                "table in memory. Name one file."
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
            if (name := match_column(self.target, first.columns)) is None:
                raise DataError(
                    f"{first.path} has no column {self.target!r}, and a held-out split needs the "
                    "target. Add it, or keep unlabelled shards in another folder."
                )
            return Examples(first.path, source, name)
        with about(self.request.path, self.notes) as found:
            note_unused("Parquet or Feather", self.options, found)
            found.append(
                f"Read {counted(files.count_rows(source), 'row')} of {len(first.columns):,} "
                f"columns in {counted(len(source), 'shard')}."
            )
            self.target = self.find_target(list(first.columns), -1 - len(first.partition), found)
        return Examples(self.request.path, source, self.target)

    def fit_labels(self, train: Examples) -> Labels:
        with about(train.source, self.notes) as found:
            task = target_column.decide_task(train.raw, self.target, self.options, found)
        labels = target_column.read_labels(train.raw, self.target, task, self.options, self.notes)
        with about(train.source, self.notes) as found:
            found.extend(describe_target(self.target, labels, self.options))
        return labels

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels | None:
        shards, name, task = examples.raw, examples.labels, train.labels
        if self.must_have_labels(split) or target_column.are_labelled(shards, name, task):
            return target_column.read_labels(shards, name, task, self.options, self.notes)
        return None

    def columns_of(self, part: Part) -> pd.DataFrame:
        """Only the column that a flag names, or those that the first batch is in the order of."""
        shards, options = part.examples.raw, self.options
        names: list[str | None] = []
        wanted = options.group_by or options.time_by
        if part.split != "train":
            names = [match_column(wanted or "", shards[0].columns)]
        elif wanted is not None:
            flag = "--group-by" if options.group_by else "--time-by"
            names = [find_column(wanted, shards[0].columns, flag)]
        elif options.split == "auto":
            names = [*_ordering_columns(shards, self.target, options)]
        rows = np.flatnonzero(part.labels.keep)
        found = [files.take(shards, rows, [name], name) for name in dict.fromkeys(names) if name]
        return pd.concat(found, axis="columns") if found else pd.DataFrame(index=range(len(rows)))

    def fit(self, parts: Parts, drawn: RowsBySplit, notes: list[str]) -> None:
        """Fits on a sample. The first fit also tells the copies, which takes a pass."""
        train, rows = parts["train"], drawn["train"]
        shards, labels = train.examples.raw, train.labels
        with about(train.examples.source, notes) as found:
            rows = rows[_sample(shards, len(rows), self.request.seed, found)]
            frame = files.take(
                shards, np.flatnonzero(labels.keep)[rows], [self.target], None, found
            )
            target = labels.values[rows]
            if self.earlier is not None:
                self.fitted = self.reuse_earlier(labels, found)
            else:
                fitted = self.fit_afresh(frame, labels, found)
                fitted, leaks = _without_row_numbers(fitted, frame, self.options), list[str]()
                table, every = fitted.encode(frame, notes=[]), np.arange(len(frame))
                self.fitted = without_leaks(fitted, table, every, target, self.options, leaks)[0]
                found += [*describe_columns(self.fitted, frame), *leaks]
                del table
        if not self._sought_copies:
            self._sought_copies = True
            self._set_keys(parts, frame, target)

    def _set_keys(self, parts: Parts, sample: pd.DataFrame, target: np.ndarray) -> None:
        """`sample` and its `target` show which columns tell copies, if any do."""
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
            yield self.new_rows(self.as_new(Table(folder, frame, np.ones(len(frame), bool))))
            done += len(frame)


def _ordering_columns(shards: Sequence[Shard], target: str, options: ReadOptions) -> Iterator[str]:
    """The columns of times that the first batch is in the order of."""
    _, head = next(files.frames(shards, [target]))
    for names in time_columns(head, target):
        with contextlib.suppress(DataError):
            if in_time_order(joint_times(head, names, options), fewest=0):
                yield from (name for name in names if name in shards[0].columns)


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
    """Ignores columns that follow the index: a sample's row numbers are too sparse to look so."""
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
