"""`ColumnReader`: the labels, groups and times of examples that a table's rows describe."""

import itertools

import numpy as np
import pandas as pd

from ..assembly import Chosen, Examples, Part, Parts, Reader
from ..dataset import Holdout
from ..files.reading import about
from ..labels import Labels
from ..splitting import RowsBySplit
from .splits import Rule, divide_by_column, find_rule, holdout_of, rows_apart
from .target_column import fit_target, has_labels, note_skipped, read_target


class ColumnReader(Reader):
    """Its `Examples.labels` are a Series of cells, named as the target."""

    rule = Rule()

    def label_frame(self, examples: Examples) -> pd.DataFrame:
        """The target column, with any columns that show how the file writes its numbers."""
        return examples.labels.to_frame()

    def fit_labels(self, train: Examples) -> Labels:
        with about(train.source, self.notes) as found:
            labels = fit_target(self.label_frame(train), train.labels.name, self.options, found)
            self.note_unlabelled_rows(train, labels.keep, found)
        return labels

    def note_unlabelled_rows(self, train: Examples, keep: np.ndarray, notes: list[str]) -> None:
        note_skipped(train.labels, keep, notes)

    def must_have_labels(self, split: str) -> bool:
        """A test file that the user named must. One found in the folder may be for a contest."""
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

    def target_of(self, examples: Examples) -> str | None:
        return None if examples.labels is None else examples.labels.name

    def keep_apart(self, part: Part) -> None:
        """Finds the `rule` in the training file, and applies it to the others."""
        with about(part.examples.source, self.notes) as found:
            if part.split != "train":
                rows = rows_apart(self.rule, self.columns_of(part), self.options, found)
                part.labels = part.labels.take(rows)
            elif part.labels.present:
                target = self.target_of(part.examples)
                self.rule = find_rule(self.columns_of(part), target, self.options, found)
            elif self.options.group_by or self.options.time_by:
                found.append(
                    "With no labels there is nothing for --group-by or --time-by to split."
                )

    def divide(self, parts: Parts, copies: np.ndarray | None, notes: list[str]) -> RowsBySplit:
        """A group or a time decides before `copies` do. Copies that it parts are not scored."""
        train, shares = parts["train"], self.shares(parts)
        with about(train.examples.source, notes) as found:
            if self.rule.column is None:
                return super().divide(parts, copies, found if any(shares.values()) else [])
            return divide_by_column(self.rule, train.labels, shares, self.request.seed, found)

    def holdout(self, parts: Parts, chosen: Chosen) -> Holdout | None:
        """Groups and times are known only of the training file, and copies of all the files."""
        covered = parts if self.rule.column is None else {"train": parts["train"]}
        sizes = (len(part.labels.values) for part in covered.values())
        starts = dict(zip(covered, itertools.accumulate(sizes, initial=0), strict=False))
        rows = {n: starts[p.split] + some for n, (p, some) in chosen.items() if p.split in covered}
        keys = [part.keys for part in covered.values() if part.keys is not None]
        return holdout_of(self.rule, np.concatenate(keys) if keys else None, rows)
