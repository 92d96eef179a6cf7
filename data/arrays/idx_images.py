"""Images in numbered classes: a folder of IDX files such as MNIST's, or the built-in digits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import labels
from ..assembly import Chosen, Examples, Part, Parts
from ..errors import DataError
from ..files import idx
from .reader import ArrayReader

DIGITS_WHITE = 16


class IdxReader(ArrayReader):
    """Examples are uint8 `[rows, height, width, channels]`, and are held in memory."""

    noun = "image"
    manner = ""  # words that a subclass adds to the first note, such as ", row by row"

    @property
    def white(self) -> int:
        return DIGITS_WHITE if self.request.built_in else 255

    def check_options(self) -> None:
        fact = f"{self.request.path} is a set of images in classes"
        self.options.reject_unused(fact, *self.options.task_if_classes())

    def find_splits(self) -> dict[str, Any]:
        """The images file and the labels file of each split."""
        folder, test_folder = self.request.path, self.request.test_path
        if self.request.built_in:
            return {"train": None}
        pairs = idx.find_pairs(folder)
        if "train" not in pairs:
            raise DataError(
                f"{folder} has only test files; add train-images and train-labels files."
            )
        return pairs | ({} if test_folder is None else {"test": idx.pair_to_score(test_folder)})

    def read(self, source: Any, split: str | None) -> Examples:
        if self.request.built_in:
            from sklearn import datasets

            digits = datasets.load_digits()
            return Examples(Path("digits"), digits.images[..., None].astype("uint8"), digits.target)
        images_file, labels_file = source if split else idx.pair_to_score(source)
        if split is None:
            self.notes.append(f"Read {images_file}.")
        pixels, numbers = idx.read_pair(images_file, labels_file)
        return Examples(images_file, pixels, numbers, label_file=labels_file)

    def fit_labels(self, train: Examples) -> labels.Labels:
        return labels.encode_array(train.source, train.labels, np.unique(train.labels))

    def features(self, raw: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        return np.divide(raw if rows is None else raw[rows], self.white, dtype=np.float32)

    def summary(self, train: Part) -> Iterator[str]:
        rows, *shape = train.examples.raw.shape
        yield (
            f"Read {rows:,} images of {'x'.join(map(str, shape))} in "
            f"{len(train.labels.classes or ())} classes{self.manner}: {self.request.path}."
        )

    def describe(self, parts: Parts, chosen: Chosen) -> dict[str, Any]:
        return super().describe(parts, chosen) | {"rows": len(parts["train"].examples.raw)}
