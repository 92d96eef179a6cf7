"""A folder of images with a sub-folder per class, as a `Dataset`."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import array_checks
from ..arrays.idx_images import description, reject_table_options
from ..dataset import Dataset, Holdout
from ..errors import DataError, counted, listing, suggestion
from ..files import folders
from ..lazy_rows import select
from ..options import ReadOptions
from ..tables.formats import limits
from . import decoding, discovery
from .preprocessing import ImagePreprocessing


class Labelled(NamedTuple):
    """Images, as paths relative to `folder` that start with their class."""

    folder: Path
    names: list[str]

    def labels(self) -> list[str]:
        return [name.partition("/")[0] for name in self.names]


def load_image_folder(
    folder: Path,
    test_folder: Path | None,
    seed: int,
    options: ReadOptions,
    earlier: ImagePreprocessing | None = None,
) -> Dataset:
    """See `load_dataset`. With `earlier`, the images are prepared as that says."""
    reject_table_options(str(folder), options, "image_size")
    if options.image_size is not None:
        ImagePreprocessing(options.image_size)  # checks it
        if earlier and earlier.size != options.image_size:
            raise DataError(
                f"--image-size is {options.image_size}, but the earlier run's images had "
                f"{earlier.size} pixels a side. Leave it out."
            )
    notes: list[str] = []
    parts = _find_parts(folder, test_folder, notes)
    classes = _classes(parts["train"])
    targets = {split: _targets(part, classes) for split, part in parts.items()}

    fitted, decoded = earlier, {}
    for split, part in parts.items():  # train comes first, and decides the size and the levels
        decoded[split] = decoding.decode(*part, fitted, options.image_size, notes)
        fitted = decoded[split].fitted
    assert fitted is not None
    if fitted.levels:
        black, white = fitted.levels
        notes.append(f"In files of more than 8 bits, {black:g} is black and {white:g} is white.")
    keys = decoding.copy_keys(decoded)
    chosen, groups = folders.hold_out_copies(keys, targets["train"], seed, options, notes)
    splits = {
        split: (
            select(decoded[source].pixels, rows, np.float32, fitted.white),
            targets[source][rows],
        )
        for split, (source, rows) in chosen.items()
    }

    dataset = Dataset(**splits, classes=classes)
    dataset.holdout = Holdout(groups) if groups else None
    dataset.preprocessing = dataclasses.replace(fitted, classes=classes)
    rows = sum(len(targets[s]) for s in parts if s != "test" or test_folder is None)
    dataset.description = description(rows, classes)
    counts = np.bincount(targets["train"]).tolist()
    shown = [f"{label!r} ({count:,})" for label, count in zip(classes, counts, strict=True)]
    more = f" and {len(shown) - 20:,} more" if len(shown) > 20 else ""
    how = "as in the earlier run" if earlier else "--image-size sets this"
    dataset.notes = [
        f"Read {counted(sum(counts), 'image')} in {len(classes):,} classes from "
        f"{parts['train'].folder}: {', '.join(shown[:20])}{more}.",
        f"Images are resized to {fitted.size}x{fitted.size} ({how}), in "
        f"{'colour' if fitted.channels == 3 else 'grey'}.",
        *notes,
    ]
    folders.note_given(
        {split: part.folder for split, part in parts.items()}, options, dataset.notes
    )
    return dataset


def _find_parts(folder: Path, test_folder: Path | None, notes: list[str]) -> dict[str, Labelled]:
    folder, names = _inner(folder, discovery.find_images(folder, notes))
    splits = folders.split_folders(folder)
    # Trains are photographed too: train/ is a split only if it has folders of classes.
    inside = {split: _below(path, names) for split, path in splits.items()}
    if not any("/" in name for name in inside.get("train", ())):
        only_splits = splits and {n.partition("/")[0] for n in names if "/" in n} <= {
            path.name for path in splits.values()
        }
        if only_splits and "train" in splits:
            _labelled(splits["train"], inside["train"], notes)  # raises
        elif only_splits:
            raise DataError(
                f"{folder} has {listing(path.name for path in splits.values())}, but no images to "
                "train on. Add a folder train/, or name the one to train on as --data."
            )
        parts = _without_train_folder(folder, names, splits, notes)
        if test_folder is not None and (unused := parts.pop("test", None)):
            folders.note_skipped(*unused, "--test-data is the test", notes)
    else:
        tops = {path.name for path in splits.values()}
        outside = [name for name in names if name.partition("/")[0] not in tops]
        folders.note_skipped(folder, outside, "outside the folders of the splits", notes)
        parts = {}
        for split in filter(splits.__contains__, ("train", "validation", "test")):
            if split == "test" and test_folder is not None:
                folders.note_skipped(splits[split], inside[split], "--test-data is the test", notes)
            elif any("/" in name for name in inside[split]):
                parts[split] = _labelled(*_inner(splits[split], inside[split], True), notes)
            else:
                folders.note_skipped(splits[split], inside[split], "in no class's folder", notes)
    if test_folder is not None:
        if not test_folder.is_dir():
            raise DataError(f"--test-data {test_folder} is a file; give a folder like --data.")
        names = discovery.find_images(test_folder, notes)
        inner = folders.split_folders(test_folder).get("test")
        if inner and any("/" in name for name in _below(inner, names)):
            test_folder, names = inner, _below(inner, names)
        parts["test"] = _labelled(*_inner(test_folder, names), notes)
    return parts


def _without_train_folder(
    folder: Path, names: list[str], splits: dict[str, Path], notes: list[str]
) -> dict[str, Labelled]:
    """The classes at the top, with any splits beside them (test/cat) or in them (cat/test)."""
    parts = {}
    tops = {name.partition("/")[0] for name in names}
    for split, path in splits.items():
        inside = _below(path, names)
        if split != "train" and tops & {name.split("/")[0] for name in inside if "/" in name}:
            parts[split] = _labelled(path, inside, notes)
            names = [name for name in names if not name.startswith(f"{path.name}/")]
    whole = _labelled(folder, names, notes)
    second = [name.split("/")[1] if name.count("/") > 1 else "" for name in whole.names]
    named = folders.splits_among(set(second))
    by_split: dict[str, list[str]] = {"train": []}
    for name, part in zip(whole.names, second, strict=True):
        by_split.setdefault(named.get(part, "train"), []).append(name)
    if not by_split["train"] or parts:
        return {"train": whole, **parts}
    return {split: Labelled(folder, some) for split, some in by_split.items()}


def _below(folder: Path, names: list[str]) -> list[str]:
    """Those of `names`, which are relative to its parent, that are in `folder`."""
    prefix = f"{folder.name}/"
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _inner(folder: Path, names: list[str], namesake: bool = False) -> tuple[Path, list[str]]:
    """Steps into a folder that only wraps the rest, as unpacking an archive leaves one.

    With `namesake`, only into one that is called as its parent is.
    """
    while len({n.partition("/")[0] for n in names}) == 1 and all(n.count("/") > 1 for n in names):
        if namesake and names[0].partition("/")[0] != folder.name:
            break
        folder /= names[0].partition("/")[0]
        names = _below(folder, names)
    return folder, names


def _labelled(folder: Path, names: list[str], notes: list[str]) -> Labelled:
    found = Labelled(folder, [name for name in names if "/" in name])
    if not found.names:
        raise DataError(
            f"{folder} has {counted(len(names), 'image')}, and none in a sub-folder. Put each "
            "class in a folder of its own, as in cat/1.jpg and dog/1.jpg."
        )
    folders.note_skipped(folder, [n for n in names if "/" not in n], "in no class's folder", notes)
    present = {p.name for p in folder.iterdir() if p.is_dir() and not folders.is_hidden(p.name)}
    if empty := sorted(present.difference(found.labels())):
        notes.append(f"Skipped folders in {folder} that have no images: {listing(empty)}.")
    return found


def _classes(train: Labelled) -> tuple[str, ...]:
    classes = array_checks.class_names("train", np.array(list(set(train.labels())), object))
    if len(classes) < 2:
        raise DataError(
            f"{train.folder} has images of one class only, {classes[0]!r}. Give it a folder for "
            "each of two classes or more."
        )
    if len(classes) > limits.MAX_CLASSES:
        raise DataError(
            f"{train.folder} has {len(classes):,} folders, and the limit is "
            f"{limits.MAX_CLASSES:,} classes. Check that each folder is one class."
        )
    return classes


def class_positions(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Int32 `[rows]`, and -1 for no class. Case counts only where it tells classes apart."""

    def key(label: str) -> str:  # macOS stores accents apart from their letters
        return unicodedata.normalize("NFC", label).strip().casefold()

    exact = {label: index for index, label in enumerate(classes)}
    loose = {key(label): index for label, index in exact.items()}
    found = {label: exact.get(label, loose.get(key(label), -1)) for label in set(labels)}
    return np.array([found[label] for label in labels], np.int32)


def _targets(part: Labelled, classes: tuple[str, ...]) -> np.ndarray:
    labels = part.labels()
    target = class_positions(labels, classes)
    if unknown := sorted({labels[row] for row in np.flatnonzero(target < 0)}):
        raise DataError(
            f"{part.folder} has the folders {listing(unknown)}, but the training images have only "
            f"{listing(classes, 20)}.{suggestion(unknown[0], classes)} Rename or remove them."
        )
    return target
