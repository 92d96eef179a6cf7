"""Dividing labelled sequences, whatever they were read from, into splits."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..copies import SPLIT_ORDER, digests_of
from ..dataset import Holdout
from ..errors import DataError
from ..files import folders
from ..options import flag
from ..spelling import tidy
from ..tables.formats.detect import about
from ..tables.splits import divide, find_rule, holdout_of, rows_apart, unseen_parts
from ..tables.target_column import (
    fit_target,
    has_labels,
    note_skipped,
    note_unlabelled,
    read_target,
)
from .options import SequenceOptions

Splits = dict[str, tuple[Any, np.ndarray]]  # raw examples and their targets [rows]


class Labelled(NamedTuple):
    path: Path
    examples: list[Any]
    labels: pd.Series  # named as the target
    columns: pd.DataFrame | None = None  # what else is known of each example


class Divided(NamedTuple):
    splits: Splits
    classes: tuple[str, ...] | None
    holdout: Holdout


def divide_examples(
    files: Mapping[str, Labelled],
    test_named: bool,
    seed: int,
    options: SequenceOptions,
    noun: str,
    notes: list[str],
) -> Divided:
    """The examples that have a label. Splits that `files` lacks are drawn from its `train`.

    So are those without labels, unless the user named that test file.
    """
    whole, reading = files["train"], options.for_tables()
    name = str(whole.labels.name)
    with about(whole.path, notes) as found:
        for option in ("group_by", "time_by") if whole.columns is None else ():
            if getattr(options, option) is not None:
                raise DataError(f"{flag(option)} names a column, and this format has none.")
        labels = fit_target(whole.labels.to_frame(), name, reading, found)
        note_skipped(whole.labels, labels.keep, found)
    files = dict(files)
    for split, file in list(files.items())[1:]:
        if not (split == "test" and test_named) and not has_labels(file.labels, labels):
            note_unlabelled(files.pop(split).path, split, notes)
    options.share_to_test("test" in files)
    with about(whole.path, notes) as found:
        examples = [whole.examples[row] for row in np.flatnonzero(labels.keep)]
        columns = pd.DataFrame() if whole.columns is None else whole.columns[labels.keep]
        rule, digests = find_rule(columns, name, reading, found), [_digests(examples)]
        parts = divide(rule, labels, digests[0], files, seed, reading, found, noun)
    targets = [labels.values]
    for split, file in list(files.items())[1:]:
        with about(file.path, notes) as found:
            read = read_target(file.labels.to_frame(), name, labels, reading, found)
            note_skipped(file.labels, read.keep, found)
            rows = np.arange(len(read.values))
            if file.columns is not None:
                rows = rows_apart(rule, file.columns[read.keep], reading, found)
        parts[split] = len(examples) + np.arange(len(rows))
        examples += (given := [file.examples[row] for row in np.flatnonzero(read.keep)[rows]])
        digests.append(_digests(given))
        targets.append(read.values[rows])
    if "validation" in files:
        folders.note_given({"validation": files["validation"].path}, reading, notes)
    copies, target = np.concatenate(digests), np.concatenate(targets)
    parts = unseen_parts({s: parts[s] for s in SPLIT_ORDER if s in parts}, copies, notes, noun)
    holdout = holdout_of(rule, copies, parts) or Holdout()
    return Divided(
        {split: ([examples[row] for row in rows], target[rows]) for split, rows in parts.items()},
        labels.classes,
        dataclasses.replace(holdout, digests={s: copies[rows] for s, rows in parts.items()}),
    )


def _digests(examples: list[Any]) -> np.ndarray:
    return digests_of(map(_content, examples))


def _content(example: tuple[Any, ...]) -> Any:
    """What makes two examples copies: texts up to case and spacing, and numbers at any time."""
    if isinstance(example[0], str):
        return "\n".join(tidy(text).casefold() for text in example)
    values = example[0].astype(np.float32)
    return np.where(np.isnan(values), np.float32("nan"), values + 0)
