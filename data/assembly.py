"""The one pipeline from files to a `Dataset`: a `Reader` knows a format, and `assemble` the steps.

A new format of arrays subclasses `arrays.reader.ArrayReader`, which needs only `read`.
"""

import abc
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from .copies import copy_groups, note_copies, unseen_rows
from .dataset import Dataset, Holdout
from .encoder_inputs import PretrainedInputs
from .errors import DataError, counted
from .labels import Labels
from .lazy_rows import end_to_end, lazily
from .options import ReadOptions
from .preprocessing import Preprocessing
from .split import SPLIT_ORDER, Batch
from .splitting import RowsBySplit, split_rows

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Request:
    """The arguments of a `load_*` function or of `read_new_rows`.

    Attributes:
        path, test_path: Paths that exist; for tables, also DataFrames.
        built_in: Whether `path` is only the name of a built-in data set.
        target: A column's name; for a table, perhaps several.
        earlier: The preprocessing of the run that is continued, or that is to predict.
        pool: For `load_pool`, any further files or folders of unlabelled rows; otherwise None.
        keep: For prediction, the further columns to copy to the results.
        notes: Gains a sentence on whatever is understood, guessed or skipped.
        rows: By split, the numbers of its rows among the labelled ones, in place of drawn rows.
        pretrained: The encoder whose inputs the examples are to be.
    """

    path: Any
    options: ReadOptions
    test_path: Any = None
    target: Any = None
    seed: int = 0
    earlier: Preprocessing | None = None
    pool: Sequence[Any] | None = None
    needs_target: bool = False
    built_in: bool = False
    keep: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    rows: RowsBySplit | None = None
    pretrained: PretrainedInputs | None = None


class Examples(NamedTuple):
    """What one file or folder holds, in its own order."""

    source: Path  # as notes and errors name it
    raw: Any  # [rows, ...], in whatever form the reader's `encode` takes
    labels: Any = None  # [rows] as they are written, if there are any
    columns: "pd.DataFrame | None" = None  # [rows] for --group-by and --time-by to choose from
    label_file: Path | None = None  # if the labels are not in `source`
    identifiers: Mapping[str, Any] | None = None  # [rows in the file], to copy to predictions
    readable: np.ndarray | None = None  # bool [rows in the file], if `raw` lacks some


class NewRows(NamedTuple):
    """Examples to predict for."""

    inputs: Batch  # the model's, [readable rows, ...], and perhaps `sample_weight`
    identifiers: Mapping[str, Any]  # [rows]
    labels: Any = None  # [readable rows] as they are written, if any; of several, a DataFrame
    readable: np.ndarray | None = None  # bool [rows]; None if all are


@dataclass(eq=False)
class Part:
    """The labelled examples of a split that the user gave. Other splits are drawn from `train`."""

    split: str
    examples: Examples
    labels: Labels
    keys: np.ndarray | None = None  # uint64 [labelled rows], equal for copies, if looked for

    def every_row(self) -> "Selection":
        return Selection(self, np.arange(len(self.labels.values)))


class Selection(NamedTuple):
    """The rows of a finished split: the `rows` `[count]` among the labelled ones of `part`."""

    part: Part
    rows: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        """`[count]`: where those rows are in `part.examples.raw`."""
        keep = self.part.labels.keep
        return self.rows if keep.all() else np.flatnonzero(keep)[self.rows]

    @property
    def keys(self) -> np.ndarray:
        assert self.part.keys is not None
        return self.part.keys[self.rows]


Parts = dict[str, Part]  # `train` comes first
Chosen = dict[str, Selection]  # in `SPLIT_ORDER`


class Reader(abc.ABC):
    """One kind of data. An instance serves one request, and may keep what it has learnt so far.

    `assemble` goes through the methods in the order in which they are written here. Prediction
    calls only `read_new`.

    Attributes:
        noun: What notes call an example.
        preprocessing: The class of `earlier` and `fitted`.
        has_own_pool: Whether `encode` adds the unlabelled split by itself, and `pool` stays empty.
        earlier: The request's preprocessing, if it is of that class.
        fitted: The preprocessing that the data set will have, or that prediction applies.
        pool: The examples without labels, in parts under names of their own.
    """

    noun: ClassVar[str] = "row"
    preprocessing: ClassVar[type] = NoneType
    has_own_pool: ClassVar[bool] = False

    def __init__(self, request: Request) -> None:
        self.request, self.options, self.notes = request, request.options, request.notes
        usable = isinstance(request.earlier, self.preprocessing)
        self.earlier: Any = request.earlier if usable else None
        self.fitted: Any = self.earlier
        self.pool: Parts = {}

    @abc.abstractmethod
    def check_request(self) -> None:
        """Raises for an argument or option that does not apply to this kind of data."""

    def reject_target(self, fact: str) -> None:
        """Raises if --target is given. `fact` says what the path is, in place of a table."""
        if self.request.target is not None:
            path = self.request.path
            raise DataError(f"--target names a table's column, but {path} {fact}; omit it.")

    def find_splits(self) -> dict[str, Any]:
        """The source that `read` takes for each split that is given, `train` first."""
        path, test_path = self.request.path, self.request.test_path
        return {"train": path} | ({} if test_path is None else {"test": test_path})

    @abc.abstractmethod
    def read(self, source: Any, split: str | None) -> Examples:
        """Every example of one source. `split` is None for examples to predict for."""

    @abc.abstractmethod
    def fit_labels(self, train: Examples) -> Labels:
        """Decides between classes and quantities, and encodes the training labels."""

    @abc.abstractmethod
    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels | None:
        """The labels of a further split in the terms of `train`; None to leave that split out."""

    def read_unlabelled(self, train: Part) -> Iterable[Examples]:
        """The examples of the request's `pool`, which must be like those of `train`."""
        return (self.read(source, None) for source in self.request.pool or ())

    def keep_apart(self, part: Part) -> None:  # noqa: B027 (optional)
        """Drops the labels of held-out rows that share a group or a time with training."""

    def split_and_fit(self, parts: Parts) -> RowsBySplit:
        """Draws the missing splits from `train`, and fits on the rows that are left to train on."""
        self.find_copies(parts | self.pool)
        drawn = self.request.rows or self.divide(parts, parts["train"].keys, self.notes)
        self.fit(parts, drawn, self.notes)
        return drawn

    def find_copies(self, parts: Parts) -> None:  # noqa: B027 (optional)
        """Sets the `keys` of every part, unless equal examples are not to count as copies."""

    def shares(self, parts: Parts) -> dict[str, float]:
        """The share of the training file that each held-out split takes; 0 if it is given."""
        given = parts.keys() if self.request.test_path is None else {*parts, "test"}
        return {
            n: 0 if n in given else getattr(self.options, f"{n}_share") for n in SPLIT_ORDER[1:]
        }

    def divide(self, parts: Parts, copies: np.ndarray | None, notes: list[str]) -> RowsBySplit:
        """The labelled rows of `train`, drawn at random within each class. See `split_rows`."""
        labels, shares = parts["train"].labels, self.shares(parts)
        if not labels.present:
            return {"train": np.arange(len(labels.keep))}
        if copies is not None:
            note_copies(copies, notes, self.noun)
        rows, seed = len(labels.values), self.request.seed
        return split_rows(rows, seed=seed, strata=labels.strata, copies=copies, **shares)

    def fit(self, parts: Parts, drawn: RowsBySplit, notes: list[str]) -> None:  # noqa: B027
        """Sets `fitted` from the rows `drawn["train"]`, if this kind has a preprocessing."""

    def shares_with_test(self, some: Selection, test: Selection) -> np.ndarray:
        """Bool `[rows]`: which of `some` unlabelled rows must not pre-train, as `test` has them."""
        return (
            np.zeros(len(some.rows), bool)
            if some.part.keys is None
            else np.isin(some.keys, test.keys)
        )

    @abc.abstractmethod
    def encode(self, chosen: Chosen) -> dict[str, Batch]:
        """The model's inputs for each split: `features` `[rows, ...]`, and any further arrays."""

    def holdout(self, parts: Parts, chosen: Chosen) -> Holdout | None:
        """The groups of copies within the splits, or None if no example has a copy."""
        if parts["train"].keys is None:
            return None
        # Groups are numbered through the drawn splits first. Stored folds depend on that order.
        names = sorted(chosen, key=lambda name: list(parts).index(chosen[name].part.split))
        groups = copy_groups(np.concatenate([chosen[name].keys for name in names]))
        if groups is None:
            return None
        ends = np.cumsum([len(chosen[name].rows) for name in names])[:-1]
        return Holdout(dict(zip(names, np.split(groups, ends), strict=True)))

    def describe(self, parts: Parts, chosen: Chosen) -> dict[str, Any]:
        """The entries of `Dataset.description` that differ from the usual. May add notes."""
        for split, source in self.given_sources(parts).items():
            effect = f", so --{split}-share has no effect" * self.options.sets_share(split)
            self.notes.append(f"The {split} split is {source}{effect}.")
        return {}

    def given_sources(self, parts: Parts) -> dict[str, object]:
        """Where the splits other than `train` came from, for a note on each."""
        return {split: part.examples.source for split, part in parts.items() if split != "train"}

    @abc.abstractmethod
    def read_new(self) -> Iterable[NewRows]:
        """Every example of the request's path, in its order, in pieces that fit in memory."""


def assemble(reader: Reader) -> Dataset:
    """Reads, labels, splits, fits, encodes and describes the data of the reader's request."""
    request, notes = reader.request, reader.notes
    reader.check_request()
    parts = _read_parts(reader)
    labels = parts["train"].labels
    own = [part for split, part in parts.items() if split != "test" or request.test_path is None]
    description = {
        "rows": sum(len(part.labels.values) for part in own),
        "classes": None if labels.classes is None else list(labels.classes),
        "numeric": [],
        "categorical": [],
        "ignored": [],
    }
    for part in parts.values():
        reader.keep_apart(part)
    chosen = _choose_rows(parts, reader.split_and_fit(parts), reader.noun, notes)
    pool = _choose_unlabelled(reader, chosen.get("test"))
    splits = reader.encode(chosen | pool)
    if more := [splits.pop(name) for name in pool]:
        splits["unlabelled"] = {key: end_to_end([some[key] for some in more]) for key in more[0]}
    for name, (part, rows) in chosen.items() if labels.present else ():
        splits[name]["target"] = lazily(part.labels.values)[rows]
        if part.labels.weights is not None:
            splits[name]["sample_weight"] = part.labels.weights[rows]
    description |= reader.describe(parts, chosen)
    sizes = ", ".join(f"{len(split['features']):,} {name}" for name, split in splits.items())
    notes.append(f"Rows per split, with seed {request.seed}: {sizes}.")
    dataset = Dataset(**splits, classes=labels.classes)
    dataset.preprocessing, dataset.holdout = reader.fitted, reader.holdout(parts, chosen)
    dataset.description, dataset.notes = description, notes
    return dataset


def _read_parts(reader: Reader) -> Parts:
    sources = reader.find_splits()
    examples = reader.read(sources.pop("train"), "train")
    parts = {"train": (train := Part("train", examples, reader.fit_labels(examples)))}
    for split, source in sources.items() if train.labels.present else ():
        examples = reader.read(source, split)
        if (labels := reader.encode_labels(examples, split, train)) is not None:
            parts[split] = Part(split, examples, labels)
        else:
            reader.notes.append(
                f"{examples.source.name} has no labels, so the {split} rows come from the "
                "training data."
            )
    if reader.request.pool is not None and not reader.has_own_pool:
        reader.pool = _read_pool(reader, train)
    return parts


def _read_pool(reader: Reader, train: Part) -> Parts:
    found = [(some, np.ones(len(some.raw), bool)) for some in reader.read_unlabelled(train)]
    for examples, rows in found:
        count = counted(len(rows), reader.noun)
        reader.notes.append(f"{examples.source.name}: Read {count} as unlabelled.")
    if not train.labels.keep.all():
        found.append((train.examples, ~train.labels.keep))
    names = (
        f"unlabelled {number}" if number > 1 else "unlabelled" for number in itertools.count(1)
    )
    return {
        name: Part(name, examples, Labels.absent(int(rows.sum()))._replace(keep=rows))
        for name, (examples, rows) in zip(names, found, strict=False)
    }


def _choose_unlabelled(reader: Reader, test: Selection | None) -> Chosen:
    chosen: Chosen = {}
    for name, part in reader.pool.items():
        rows = (every := part.every_row()).rows
        if test and (shared := reader.shares_with_test(every, test)).any():
            count = counted(int(shared.sum()), f"unlabelled {reader.noun}")
            reader.notes.append(f"Left out {count} that the test has, or whose group it has.")
            rows = rows[~shared]
        chosen |= {name: Selection(part, rows)} if len(rows) else {}
    return chosen


def _choose_rows(parts: Parts, drawn: RowsBySplit, noun: str, notes: list[str]) -> Chosen:
    """The drawn and the given splits, less the held-out copies of rows in an earlier split."""
    found = {name: Selection(parts["train"], rows) for name, rows in drawn.items()}
    for name in parts.keys() - found.keys():
        found[name] = parts[name].every_row()
    chosen = {name: found[name] for name in SPLIT_ORDER if name in found}
    if parts["train"].keys is None:
        return chosen
    unseen = unseen_rows({name: some.keys for name, some in chosen.items()}, notes, noun)
    return {name: Selection(part, rows[unseen[name]]) for name, (part, rows) in chosen.items()}
