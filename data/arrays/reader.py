"""`ArrayReader`: all that a format of arrays needs, but for reading its files."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import array_checks, labels
from ..assembly import Chosen, Examples, NewRows, Part, Parts, Reader
from ..copies import copies_among, row_digests
from ..errors import DataError, counted, lines, listing
from ..labels import Labels
from ..lazy_rows import select
from ..split import Batch


class ArrayReader(Reader):
    """A subclass writes `read`, which returns `Examples(path, features, labels)`.

    `features` is a NumPy array or memory map of numbers, `[rows, ...]`. Bytes with three axes or
    more are images, and are scaled to [0, 1]. `labels` are names or numbers `[rows]`, one-hot rows,
    several quantities `[rows, ...]`, or None for a file without any. Strings are always classes.
    """

    def check_request(self) -> None:
        self.reject_target("is a folder" if self.request.path.is_dir() else "holds arrays")
        self.check_options()

    def check_options(self) -> None:
        self.options.reject_unused(f"{self.request.path} holds arrays", "task")

    def fit_labels(self, train: Examples) -> Labels:
        _check(train)
        if train.labels is None:
            return Labels.absent(len(train.raw))
        target = labels.one_per_row(train.labels)
        source, of_images = train.label_file or train.source, _holds_images(train.raw)
        found = labels.fit_array(source, target, self.options.task, of_images)
        if found.classes is None and target.ndim == 1:
            self._note_outliers(np.asarray(target))
        return found

    def _note_outliers(self, target: np.ndarray) -> None:
        if (rows := np.flatnonzero(labels.far_out(target))).size:
            self.notes.append(
                f"Warning: the target has {listing(np.unique(target[rows]).tolist(), 3)} on "
                f"{lines(rows.tolist(), 'row')}, {labels.FAR_OUT_ADVICE}"
            )

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels:
        _check_alike(examples, train.examples.raw)
        if examples.labels is None:
            raise DataError(f"{examples.source} has no labels; {labels.NEEDS_LABELS}")
        source, like = examples.label_file or examples.source, train.labels
        target = labels.one_per_row(examples.labels)
        return labels.encode_array(source, target, like.distinct, like.values.dtype)

    def read_unlabelled(self, train: Part) -> Iterator[Examples]:
        for examples in super().read_unlabelled(train):
            _check_alike(examples := examples._replace(labels=None), train.examples.raw)
            yield examples

    def find_copies(self, parts: Parts) -> None:
        features = parts["train"].examples.raw
        dtype = None if _holds_images(features) else np.float32
        keys = {split: row_digests(part.examples.raw, dtype) for split, part in parts.items()}
        may_be_chance = features.ndim <= 2 and len(np.unique(keys["train"])) < len(features)
        if not (may_be_chance and copies_among({"features": features}) is None):
            for split, part in parts.items():
                part.keys = keys[split]

    def features(self, raw: np.ndarray, rows: np.ndarray | None) -> Any:
        """Float32 `[count, ...]` for the `rows` `[count]`, or all. Large files stay on disk."""
        raw = raw[:, None] if raw.ndim == 1 else raw
        return select(raw, rows, np.float32, 255 if _holds_images(raw) else 1)

    def encode(self, chosen: Chosen) -> dict[str, Batch]:
        return {
            name: {"features": self.features(some.part.examples.raw, some.positions)}
            for name, some in chosen.items()
        }

    def describe(self, parts: Parts, chosen: Chosen) -> dict[str, Any]:
        self.notes[:0] = self.summary(parts["train"])
        return super().describe(parts, chosen)

    def summary(self, train: Part) -> Iterator[str]:
        """The first notes, on what the training file holds."""
        raw, classes = train.examples.raw, train.labels.classes
        scaling = "as images, scaled to [0, 1]" if _holds_images(raw) else "without any scaling"
        yield (
            f"Read {counted(len(raw), 'row')} of {raw.dtype}{list(raw.shape[1:])} from "
            f"{train.examples.source}, {scaling}."
        )
        if train.labels.present:
            task = labels.task_name(train.labels, self.options.task)
            yield task + (f": the classes are {listing(classes, 20)}." if classes else ".")

    def read_new(self) -> list[NewRows]:
        examples = self.read(self.request.path, None)
        known = None if examples.labels is None else labels.one_per_row(examples.labels)
        if known is not None and known.shape != (len(examples.raw),):
            self.notes.append(
                f"{(examples.label_file or examples.source).name} does not hold one label for "
                "each row, so there are no metrics."
            )
            known = None
        inputs = {"features": self.features(examples.raw, None)}
        return [NewRows(inputs, examples.identifiers or {}, known, examples.readable)]


def _holds_images(features: np.ndarray) -> bool:
    return features.dtype == np.uint8 and features.ndim >= 3


def _check(examples: Examples) -> None:
    """Raises unless there are as many labels as rows, and all numbers are real and finite."""
    try:
        arrays = array_checks.as_arrays("train", (examples.raw, examples.labels))
        for key, array in arrays.items():
            if key == "features" or array.dtype.kind not in "OUS":
                array_checks.as_numbers("train", key, array, complete=True)
    except DataError as error:
        message = str(error).replace(" of split 'train'", "").replace("Split 'train'", "It")
        raise DataError(f"{examples.source}: {message}") from None
    target = arrays.get("target", np.zeros(0))
    names = labels.one_per_row(target).astype(str) if target.dtype.kind in "OUS" else None
    if names is not None and (blank := np.char.strip(names) == "").any():
        rows = lines(np.nonzero(blank)[0].tolist(), "row")
        raise DataError(f"{examples.source} has an empty label on {rows}. Fill in or drop those.")
    if any(array.dtype.kind == "c" for array in arrays.values()):
        raise DataError(
            f"{examples.source} holds complex numbers; save each part as a feature of its own."
        )


def _check_alike(examples: Examples, theirs: np.ndarray) -> None:
    _check(examples)
    ours = examples.raw
    if ours.shape[1:] != theirs.shape[1:] or _holds_images(ours) != _holds_images(theirs):
        raise DataError(
            f"{examples.source} holds {ours.dtype} rows of shape {ours.shape[1:]}, but "
            f"training has {theirs.dtype} {theirs.shape[1:]}. Save both alike."
        )
