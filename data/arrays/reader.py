"""A folder with `features.npy` and `target.npy`, memory-mapped, as a `Dataset`."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from .. import array_checks
from .. import labels as target_kinds
from ..copies import copies_among, row_digests
from ..dataset import Dataset, Holdout, one_hot_classes
from ..errors import DataError, counted, lines, listing, shorten
from ..files import folders
from ..lazy_rows import blocks, lazily, select
from ..options import ReadOptions
from ..tables.formats import limits
from .idx_images import description, reject_options

FILES = ("features.npy", "target.npy")
SAMPLE_ROWS = 100_000
Pair = tuple[np.ndarray, np.ndarray]


def map_array(path: Path) -> np.ndarray:
    """The array `[rows, ...]` in an .npy file, memory-mapped. Nothing is ever unpickled."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # a damaged header raises nearly any type
        if "Python objects" in str(error):
            raise DataError(
                f"{path} holds Python objects, and reading those could run any code. Save it "
                "again as numbers or strings, such as with .astype('float32') or .astype(str)."
            ) from None
        raise DataError(
            f"{path} is not a whole .npy file ({shorten(str(error), 120)}). Write it again with "
            "numpy.save."
        ) from error
    if not array.ndim or not array.size:
        raise DataError(f"{path} has shape {array.shape}; save an array with a row per example.")
    return array


def as_features(mapped: np.ndarray, rows: np.ndarray | None = None) -> Any:
    """Float32 `[rows, ...]`. Bytes with three axes or more are images, and scaled to [0, 1]."""
    mapped = mapped[:, None] if mapped.ndim == 1 else mapped
    return select(mapped, rows, np.float32, 255 if _holds_images(mapped) else 1)


def _holds_images(features: np.ndarray) -> bool:
    return features.dtype == np.uint8 and features.ndim >= 3


def load_array_folder(
    folder: Path, test_folder: Path | None, seed: int, options: ReadOptions
) -> Dataset:
    """See `load_dataset`."""
    reject_options(f"{folder} holds arrays", options, "task")
    notes: list[str] = []
    places = folders.split_folders(folder)
    places = {"train": places.get("train", folder)} | places
    if test_folder is not None:
        if not test_folder.is_dir():
            raise DataError(f"--test-data {test_folder} is a file; give a folder like --data.")
        places["test"] = folders.split_folders(test_folder).get("test", test_folder)
    pairs = {split: _read_pair(split, place) for split, place in places.items()}
    used = {place / name for place in places.values() for name in FILES}
    others = [name for name in folders.walk(folder) if folder / name not in used]
    folders.note_skipped(folder, others, "not used", notes)

    features, first = pairs["train"]
    values = _class_values(places["train"] / FILES[1], first, options.task, _holds_images(features))
    sample = np.asarray(first[:: len(first) // SAMPLE_ROWS + 1])
    kind = target_kinds.float_type(sample) if values is None else np.int32
    targets = {s: _encoded(places[s] / FILES[1], p[1], values, kind) for s, p in pairs.items()}
    if values is None and first.ndim == 1:
        _note_outliers(np.asarray(first), notes)
    for split, (other, _) in pairs.items():
        if other.shape[1:] != features.shape[1:] or _holds_images(other) != _holds_images(features):
            raise DataError(
                f"{places[split] / FILES[0]} holds {other.dtype} rows of shape {other.shape[1:]}, "
                f"but training has {features.dtype} {features.shape[1:]}. Save both alike."
            )
    strata = None if values is None else targets["train"]
    chosen, groups = folders.hold_out_copies(_keys(pairs), strata, seed, options, notes, "row")
    splits = {
        split: (as_features(pairs[source][0], rows), lazily(targets[source])[rows])
        for split, (source, rows) in chosen.items()
    }

    classes = None if values is None else [_spelling(value) for value in values.tolist()]
    dataset = Dataset(**splits, classes=classes)
    dataset.holdout = Holdout(groups) if groups else None
    rows = sum(len(targets[s]) for s in pairs if s != "test" or test_folder is None)
    dataset.description = description(rows, classes)
    scaling = "as images, scaled to [0, 1]" if _holds_images(features) else "without any scaling"
    task = "Classification" if classes else "Regression"
    dataset.notes = [
        f"Read {counted(len(features), 'row')} of {features.dtype}{list(features.shape[1:])} from "
        f"{places['train']}, {scaling}.",
        f"{task}{' (--task overrides this)' if options.task == 'auto' else ''}"
        + (f": the classes are {listing(classes, 20)}." if classes else "."),
        *notes,
    ]
    folders.note_given(dict(places), options, dataset.notes)
    return dataset


def _keys(pairs: dict[str, Pair]) -> dict[str, np.ndarray]:
    """For each split, uint64 `[rows]` that are equal for copies, unless rows repeat by nature."""
    kind = None if _holds_images(features := pairs["train"][0]) else np.float32
    keys = {split: row_digests(pair[0], kind) for split, pair in pairs.items()}
    repeats = len(np.unique(keys["train"])) < len(features)
    if repeats and copies_among({"features": features}) is None:
        numbers = itertools.count()
        return {split: np.fromiter(numbers, np.uint64, len(own)) for split, own in keys.items()}
    return keys


def _read_pair(split: str, folder: Path) -> Pair:
    """Features `[rows, ...]` and targets `[rows, ...]`, both checked."""
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise DataError(
            f"{folder} has no {' or '.join(missing)}; it has "
            f"{listing(folders.walk(folder), 5) or 'no files'}. Name the arrays {listing(FILES)}."
        )
    features, target = (map_array(folder / name) for name in FILES)
    try:
        array_checks.as_arrays(split, (features, target))
        array_checks.as_numbers(split, "features", features)
        if target.dtype.kind not in "US":
            array_checks.as_numbers(split, "target", target)
    except DataError as error:
        raise DataError(f"{folder}: {error}".replace(f" of split {split!r}", "")) from None
    if "c" in (features.dtype.kind, target.dtype.kind):
        raise DataError(f"{folder} holds complex numbers; save each part as a feature of its own.")
    if target.size == len(target):
        return features, target.reshape(-1)
    labels = one_hot_classes(target) if target.ndim == 2 and target.dtype.kind in "biuf" else None
    return features, target if labels is None else labels


def _note_outliers(target: np.ndarray, notes: list[str]) -> None:
    if (rows := np.flatnonzero(target_kinds.far_out(target))).size:
        notes.append(
            f"Warning: the target has {listing(np.unique(target[rows]).tolist(), 3)} on "
            f"{lines(rows.tolist(), 'row')}, {target_kinds.FAR_OUT_ADVICE}"
        )


def _class_values(path: Path, target: np.ndarray, task: str, of_images: bool) -> np.ndarray | None:
    """The distinct labels in order, or None for regression."""
    text = target.dtype.kind in "US"
    if text and (task == "regression" or target.ndim > 1):
        raise DataError(f"{path} holds text, so it must be one class name per row; check --task.")
    if task == "regression" or (target.ndim > 1 and task == "auto"):
        return None
    if target.ndim > 1:
        raise DataError(
            f"{path} has shape {target.shape}; save one label per row, or one-hot rows."
        )
    guessing = task == "auto" and not text
    most = min(limits.MAX_CLASSES, max(len(target) // 2, 2))
    values = np.array(target[:0])
    counts: np.ndarray = np.zeros(0)
    for _, block in blocks(target):
        values, found = np.unique(np.concatenate([values, block]), return_inverse=True)
        counts = np.bincount(found, np.concatenate([counts, np.ones(len(block))]))
        if guessing and len(values) > most:
            return None
        if len(values) > limits.MAX_CLASSES:
            raise DataError(
                f"{path} has more than {limits.MAX_CLASSES:,} different values, which is "
                "the limit on classes. Check --task, or merge rare ones."
            )
    if len(values) < 2:
        raise DataError(f"{path} is always {values[0].item()!r}, so there is nothing to learn.")
    # The array has no name to go by, but the whole numbers that come with images are labels.
    if guessing and not target_kinds.are_classes(values, counts, "label" * of_images):
        return None
    return values


def _encoded(path: Path, target: np.ndarray, values: np.ndarray | None, kind: Any) -> np.ndarray:
    """Int32 positions in `values`, `[rows]`, or else floats of `kind` in the target's shape."""
    if (target.dtype.kind in "US") != (values is not None and values.dtype.kind in "US"):
        raise DataError(
            f"{path} holds {target.dtype}, unlike the training target; save both alike."
        )
    if values is None:
        return select(target, None, kind)
    codes = np.empty(target.shape, np.int32)
    for start, block in blocks(target):
        block = block.astype(values.dtype.kind) if values.dtype.kind in "US" else block
        found = np.searchsorted(values, block).clip(max=len(values) - 1)
        if (unseen := values[found] != block).any():
            raise DataError(
                f"{path} has the labels {listing(np.unique(block[unseen]).tolist())}, which the "
                "training target never has. Correct or remove those rows."
            )
        codes[start : start + len(block)] = found
    return codes


def _spelling(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
