"""`Dataset`: named splits of checked arrays."""

from __future__ import annotations

import copy
import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import array_checks, labels
from .copies import copies_among, note_copies
from .errors import DataError, listing, suggestion
from .frame_columns import column_names, in_order
from .lazy_rows import MappedRows, is_on_disk, lazily
from .loaders.batches import Columns, check_columns, choose_columns, fields, parts_of
from .loaders.indexed import first_example, indexed_split
from .loaders.libraries import is_indexed, is_source, renumbering, stated_classes
from .loaders.streams import LoaderPasses, StreamSplit
from .loaders.unlabelled import set_apart
from .loaders.whole import WholeBatches, WholePasses
from .nesting import nested
from .preprocessing import Preprocessing
from .split import Batch, Split
from .splitting import check_shares, split_rows


@dataclass(frozen=True)
class Holdout:
    """What the splits were held out by, which any further division of them must respect too.

    Attributes:
        groups: By split, int64 `[rows]`. Rows with one number belong on one side.
        times: By split, int64 `[rows]`. Larger numbers are later.
        digests: By split, uint64 `[rows]` of the examples as read, where padding or a tokenizer
            may give one example other `features` in another run.
        names: By split, uint64 `[rows]` of the name of each row's group, such as a patient's
            number, by which it is known in another file; 0 where it has none.
    """

    groups: dict[str, np.ndarray] = field(default_factory=dict)
    times: dict[str, np.ndarray] = field(default_factory=dict)
    digests: dict[str, np.ndarray] = field(default_factory=dict)
    names: dict[str, np.ndarray] = field(default_factory=dict)


class Dataset:
    """Named splits, each a dict of arrays with one row per example.

    A split is given as a dict of arrays, as `(features, target)`, as
    `(features, target, dict_of_extras)` or as a bare array of features. The usual keys are
    `features` `[rows, ...]`, `target` `[rows]`, `lengths` `[rows]`, and `timesteps` and
    `padding_mask` `[rows, time]`. Numeric NumPy arrays are neither copied nor cast. A target of
    strings or booleans becomes int32 positions in `classes`. Further keywords name further splits.
    Dicts may be nested, and NaN in `target` marks a missing label.
    Large memory maps are read a block at a time, here and in training.

    A split may also be a PyTorch `DataLoader`, a Hugging Face or Grain data set, an object with
    `as_numpy_iterator`, or a function that returns an iterator of batches.

    Args:
        classes: The labels, in the order of the model's outputs.
        columns: For such sources, from each key of a batch to a column, a list of columns to put
            side by side, or a position in a tuple. Default: the usual names, such as "image".
        batched: Whether they yield batches or single examples, where that cannot be seen. With
            "whole", each batch is any pytree, of any shapes, and makes one step as it is.

    Attributes:
        splits: The arrays, by split and key.
        classes: The label that each integer target stands for, or None if there are no names.
        preprocessing: What turned a table, image files or raw sequences into `features`, or None.
        feature_names: The columns of `features` if that was a DataFrame; otherwise empty.
        holdout: The groups, times and digests of the rows, which further splits respect, or None.
        description: What `load_dataset` read, as plain JSON values; otherwise empty.
        notes: Sentences for the user on what was understood and what was guessed.

    Raises:
        DataError: For input that could not train, naming the split, key and first bad row.
    """

    def __init__(
        self,
        train: Any,
        validation: Any = None,
        test: Any = None,
        *,
        classes: Iterable[Any] | None = None,
        columns: Any = None,
        batched: Any = None,
        **more_splits: Any,
    ) -> None:
        keywords = {"validation": validation, "test": test, "classes": classes}
        keywords |= {"columns": columns, "batched": batched}
        _reject_typos(more_splits, [name for name, value in keywords.items() if value is None])
        held_out = {"validation": validation, "test": test, **more_splits}
        given = {"train": train} | {name: s for name, s in held_out.items() if s is not None}
        self.classes: tuple[str, ...] | None = None if classes is None else _as_classes(classes)
        self.preprocessing: Preprocessing | None = None
        self.holdout: Holdout | None = None
        self.description: dict[str, Any] = {}
        self.notes: list[str] = []
        self._frame_columns: dict[str, tuple[str, ...]] = {}  # by key, from the first DataFrame
        self._stated: tuple[str, ...] = ()  # the class names that the first source states, in order
        self.splits: dict[str, Batch] = {}
        _check_source_options(given, columns, batched)
        if batched == "whole":
            for name, source in given.items():
                passes = WholePasses(name, source, columns, True, {}, self._numbering)
                self.splits[name] = WholeBatches(passes)
        else:
            self._add_splits(set_apart(given, columns, self.notes), columns, batched)

    @classmethod
    def empty(cls) -> Dataset:
        """What an algorithm reads for `dataset=None`: a training split with no arrays."""
        made = cls(np.zeros(1))
        made.splits["train"] = {}
        return made

    def with_splits(
        self,
        splits: Mapping[str, Any],
        *,
        classes: Iterable[Any] | None = None,
        holdout: Holdout | None = None,
        notes: Iterable[str] = (),
    ) -> Dataset:
        """A copy with other `splits`, of the same classes, preprocessing and feature names.

        Splits that are not this data set's own are checked. `classes` replaces the labels, `notes`
        are appended, and `holdout` describes the new splits.
        """
        twin = copy.copy(self)
        twin.classes = self.classes if classes is None else _as_classes(classes)
        twin.splits, twin.holdout, twin.notes = dict(splits), holdout, [*self.notes, *notes]
        twin._frame_columns = dict(self._frame_columns)
        twin._add_splits({n: s for n, s in splits.items() if s is not self.splits.get(n)})
        return twin

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self._frame_columns.get("features", ())

    def _add_splits(
        self, given: Mapping[str, Any], columns: Columns | None = None, batched: bool | None = None
    ) -> None:
        read: dict[str, Any] = {
            name: self._open(name, split, columns, batched)
            if is_source(split)
            else {key: self._aligned(key, a) for key, a in array_checks.by_key(name, split).items()}
            for name, split in given.items()
        }
        # A stream is checked by its first rows now, and batch by batch later.
        sources = {name: split for name, split in read.items() if isinstance(split, LoaderPasses)}
        splits = {
            name: array_checks.as_arrays(name, split.sample if name in sources else split)
            for name, split in read.items()
        }
        self.splits |= splits
        self._encode_targets(splits, sources)
        for name, split in splits.items():
            split.update({key: array_checks.as_numbers(name, key, a) for key, a in split.items()})
            array_checks.check_alike(name, split, self.split("train"))
            if self.classes is not None and "target" in split:
                array_checks.check_labels(name, split["target"], self.classes)
        self.splits |= {name: nested(split) for name, split in splits.items()}
        for name, source in sources.items():
            self.splits[name] = StreamSplit(source, splits[name], self.classes)

    def _aligned(self, key: str, value: Any) -> Any:
        if names := column_names(value):
            return in_order(value, self._frame_columns.setdefault(key, names))
        return value

    def _numbering(self, name: str, stated: list[str] | None) -> np.ndarray | None:
        """This data set's number for each class that a source states; None if they agree."""
        if stated and not self._stated:
            self.classes = self.classes or _as_classes(stated)
            # `classes` may reorder the names, or else it replaces them.
            self._stated = self.classes if set(stated) <= set(self.classes) else tuple(stated)
        return renumbering(name, stated, self._stated)

    def _open(self, name: str, given: Any, columns: Columns | None, batched: bool | None) -> Any:
        """Another library's data, as a dict of arrays or as a `LoaderPasses`."""
        split: Any
        if is_indexed(given) and not batched:
            first = fields(first_example(name, given))
            offered, chosen = list(first), choose_columns(name, first, columns)
            split = indexed_split(name, given, chosen)
            numbers = self._numbering(name, stated_classes(given, chosen.get("target")))
            if numbers is not None:
                split["target"] = numbers[split["target"]]
        else:
            split = LoaderPasses(
                name, given, columns, batched, self._frame_columns, self._numbering
            )
            offered, chosen = split.fields, split.columns
        used = {part for column in chosen.values() for part in parts_of(column)}
        if columns is None and (unused := [str(c) for c in offered if c not in used]):
            self.notes.append(
                f"Split {name!r}: left out {listing(unused)}, for holding no numbers."
            )
        return split

    def _encode_targets(
        self, splits: dict[str, Batch], sources: Mapping[str, LoaderPasses]
    ) -> None:
        targets = {name: s["target"] for name, s in splits.items() if "target" in s}
        named = [name for name, target in targets.items() if labels.holds_names(target)]
        if named and self.classes is None:
            if numbered := [name for name in targets if name not in named]:
                raise DataError(
                    f"'target' holds names in split {named[0]!r} but numbers in split "
                    f"{numbered[0]!r}; use one kind, or say which number is which with classes=."
                )
            found = targets[named[0]]
            if named[0] in sources and found.dtype == bool:
                found = np.array([False, True])
            elif named[0] in sources:
                found = sources[named[0]].targets("List the labels in classes=.")
            self.classes = labels.class_names(named[0], found)
        for name in named:
            encoded = labels.encode_target(name, targets[name], self.classes or ())
            splits[name]["target"] = encoded

    @classmethod
    def from_arrays(
        cls,
        features: Any,
        target: Any = None,
        *,
        validation_share: float = 0.1,
        test_share: float = 0.0,
        seed: int = 0,
        stratify: bool | None = None,
        sample_weight: Any = None,
    ) -> Dataset:
        """Divides `features` `[rows, ...]` and `target` `[rows, ...]` into seeded splits.

        Either may be a dict of such arrays. The shares are of all rows, and 0 leaves that split
        out. `stratify` keeps each class's proportion in every split, and at least one row of it in
        `train`. By default it is on for targets that look like classes: names, one-hot rows, or
        integers that repeat.
        Copies of a row of features stay in one split, unless rows agree by chance, as those of a
        few categories do. `sample_weight` `[rows]` is divided with the rows.
        The rows are copied, but those of a memory map above 32 MiB stay on disk, as `MappedRows`.
        """
        check_shares(validation_share=validation_share, test_share=test_share)
        if stratify is not None and not isinstance(stratify, bool | np.bool_):
            raise DataError("stratify takes True, False or None; the classes come from target.")
        given = features if target is None else (features, target)
        if sample_weight is not None:
            given = {**array_checks.by_key("train", given), "sample_weight": sample_weight}
        whole = cls(given)
        split = whole.split("train")
        strata = None
        if stratify is None or stratify:
            strata = labels.strata_of(split.get("target"), sure=bool(stratify or whole.classes))
        if stratify and strata is None:
            raise DataError("stratify=True needs a target with one class per row.")
        if validation_share == test_share == 0:
            return whole
        copies = copies_among(split)
        parts = split_rows(
            whole.rows("train"),
            validation=validation_share,
            test=test_share,
            seed=seed,
            strata=strata,
            copies=copies,
        )
        splits = {
            name: {k: _take(a, rows) for k, a in split.items()} for name, rows in parts.items()
        }
        if copies is None:
            return whole.with_splits(splits)
        note_copies(copies, notes := list[str]())
        groups = {name: copies[rows] for name, rows in parts.items()}
        return whole.with_splits(splits, holdout=Holdout(groups), notes=notes)

    def split(self, name: str) -> Split:
        """`self[name]`, behind the interface that arrays and streams share."""
        return Split.of(self[name])

    def rows(self, name: str) -> int:
        """The number of examples in a split. Counting those of a stream may take a pass.

        Whole batches count as one each.
        """
        return self.split(name).rows()

    def __getitem__(self, name: str) -> Batch:
        if name not in self.splits:
            raise DataError(
                f"There is no split {name!r}; the splits are {listing(self.splits)}."
                + suggestion(str(name), self.splits)
            )
        return self.splits[name]

    def __contains__(self, name: object) -> bool:
        return name in self.splits

    def __iter__(self) -> Iterator[str]:
        return iter(self.splits)

    def __repr__(self) -> str:
        sizes = ", ".join(
            f"{name}={self.rows(name):,}" if self.split(name).seekable else f"{name}=streamed"
            for name in self
        )
        keys = ", ".join(
            f"{key}: {array.dtype}[{', '.join(['rows', *map(str, array.shape[1:])])}]"
            for key, array in self.split("train").items()
        )
        classes = "" if self.classes is None else f"; classes: {listing(self.classes, 10)}"
        return f"Dataset({sizes} rows; {keys}{classes})"


def _check_source_options(given: Mapping[str, Any], columns: Any, batched: Any) -> None:
    check_columns(columns)
    is_whole = isinstance(batched, str) and batched == "whole"
    if not (batched is None or isinstance(batched, bool) or is_whole):
        raise DataError(f"batched takes True, False or None, or 'whole'; got {batched!r:.80}.")
    for name, split in given.items():
        if isinstance(split, Mapping) and is_source(split.get("train")):
            raise DataError(f"Split {name!r} is a dict of splits; unpack it: Dataset(**splits).")
        if is_whole and not (isinstance(split, list) or is_source(split)):
            raise DataError(
                f"With batched='whole', split {name!r} must be a loader, a function or a list of "
                "batches. Put a single batch in a list."
            )
    if (
        not is_whole
        and (columns, batched) != (None, None)
        and not any(map(is_source, given.values()))
    ):
        raise DataError("columns and batched are for loaders; name arrays in a dict instead.")


def _take(array: np.ndarray, rows: np.ndarray) -> Any:
    # One number per row, such as a label or a length, is small enough to hold.
    stays = is_on_disk(array) and array.size > len(array)
    return MappedRows(array, rows) if stays else lazily(array)[rows]


def _reject_typos(names: Iterable[str], unused_keywords: list[str]) -> None:
    for name in names:
        for keyword in unused_keywords:
            if re.fullmatch(rf"{keyword}(_.+|\d+)|..+{keyword}", name):
                continue  # test_2, ood_test and latest are deliberate
            similarity = difflib.SequenceMatcher(None, name.lower(), keyword).ratio()
            if similarity >= 0.75 or (len(name) >= 3 and keyword.startswith(name)):
                raise DataError(
                    f"Dataset got the keyword {name!r}. Did you mean {keyword!r}? If it is a "
                    "further split, give it a more distinct name."
                )


def _as_classes(classes: Iterable[Any]) -> tuple[str, ...]:
    if isinstance(classes, str | set) or not isinstance(classes, Iterable):
        raise DataError(
            f"classes is {classes!r}, but must list the labels in order, as in "
            "classes=['cat', 'dog'] or classes=range(10)."
        )
    names = tuple(str(label) for label in classes)
    if not names:
        raise DataError("classes is empty; list the labels, or leave it out.")
    if repeated := [label for label, count in Counter(names).items() if count > 1]:
        raise DataError(f"classes repeats {listing(repeated)}; list each label once.")
    return names
