"""Labelled images as a `Dataset`."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ..copies import row_digests
from ..dataset import Dataset, Holdout
from ..errors import DataError, listing
from ..files import folders, idx
from ..options import ReadOptions, flag

Labelled = tuple[np.ndarray, np.ndarray]  # pixels [rows, height, width, channels], labels [rows]
DIGITS_WHITE = 16


def digits() -> Labelled:
    """scikit-learn's 8x8 handwritten digits."""
    from sklearn import datasets

    found = datasets.load_digits()
    return found.images[..., None], found.target


def load_digits(seed: int, options: ReadOptions) -> Dataset:
    return _build("digits", digits(), None, DIGITS_WHITE, seed, options)


def read_idx(
    folder: Path, test_folder: Path | None
) -> tuple[Labelled, Labelled | None, Path | None]:
    """The training images and, if there are any, the test images and their file."""
    pairs = idx.find_pairs(folder)
    if "train" not in pairs:
        raise DataError(f"{folder} has only test files; add train-images and train-labels files.")
    test_paths = pairs.get("test") if test_folder is None else idx.pair_to_score(test_folder)

    train, test = idx.read_pair(*pairs["train"]), None
    if test_paths is not None:
        test = idx.read_pair(*test_paths)
        if test[0].shape[1:] != train[0].shape[1:]:
            raise DataError(
                f"{test_paths[0]} has images of shape {test[0].shape[1:]} but {pairs['train'][0]} "
                f"has {train[0].shape[1:]}. Use files from the same data set."
            )
        if unseen := np.setdiff1d(test[1], train[1]).tolist():
            raise DataError(
                f"{test_paths[1]} has the labels {listing(unseen)}, which {pairs['train'][1]} "
                "never has. Use files from the same data set."
            )
    return train, test, None if test_paths is None else test_paths[0]


def load_idx(folder: Path, test_folder: Path | None, seed: int, options: ReadOptions) -> Dataset:
    """A folder of IDX files, tested on its own test files or on those of `test_folder`."""
    train, test, test_file = read_idx(folder, test_folder)
    dataset = _build(str(folder), train, test, 255, seed, options)
    if test_file is not None:
        unused = test_folder is None and options.test_share not in (0, ReadOptions.test_share)
        so = ", so --test-share has no effect" if unused else ""
        dataset.notes.append(f"The test split is {test_file}{so}.")
    return dataset


def _build(
    source: str, data: Labelled, test: Labelled | None, white: int, seed: int, options: ReadOptions
) -> Dataset:
    reject_table_options(source, options)
    pixels, labels = data
    values = np.unique(labels)
    given = {"train": data} | ({} if test is None else {"test": test})
    keys = {name: row_digests(images) for name, (images, _) in given.items()}
    notes: list[str] = []
    chosen, groups = folders.hold_out_copies(keys, labels, seed, options, notes)
    raw = {name: [a[rows] for a in given[source]] for name, (source, rows) in chosen.items()}
    splits = {
        name: (np.divide(x, white, dtype=np.float32), np.searchsorted(values, y).astype(np.int32))
        for name, (x, y) in raw.items()
    }
    classes = [str(value) for value in values]
    dataset = Dataset(**splits, classes=classes)
    dataset.description = description(len(labels), classes)
    size = "x".join(map(str, pixels.shape[1:]))
    dataset.notes = [f"Read {len(labels):,} images of {size} in {len(classes)} classes: {source}."]
    dataset.notes += notes
    dataset.holdout = Holdout(groups) if groups else None
    return dataset


def description(rows: int, classes: Sequence[str] | None) -> dict[str, Any]:
    """The `data` entry of summary.json, for data without columns."""
    names = None if classes is None else list(classes)
    return {"rows": rows, "classes": names, "numeric": [], "categorical": [], "ignored": []}


def reject_table_options(source: str, options: ReadOptions, *usable: str) -> None:
    task = () if options.task == "regression" else ("task",)
    reject_options(f"{source} is a set of images in classes", options, *task, *usable)


def reject_options(fact: str, options: ReadOptions, *usable: str) -> None:
    """Raises if any field is set but the shares and `usable`. `fact` says what the data is."""
    for field in fields(options):
        if field.name in (*usable, "validation_share", "test_share"):
            continue
        if getattr(options, field.name) != getattr(ReadOptions(), field.name):
            use = "folders of image files" if field.name == "image_size" else "tables"
            raise DataError(f"{flag(field.name)} is for {use}, but {fact}; leave it out.")
