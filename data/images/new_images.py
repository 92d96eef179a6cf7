"""New image files to predict for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, counted, listing
from ..files.reading import existing_path
from ..lazy_rows import LazyRows
from . import discovery
from .preprocessing import ImagePreprocessing
from .reader import class_positions


class ImageRows(LazyRows):
    """Float32 `[rows, size, size, channels]`, decoded from the files whenever it is indexed."""

    def __init__(self, folder: Path, names: Sequence[str], fitted: ImagePreprocessing) -> None:
        super().__init__((len(names), *fitted.shape), np.float32)
        self._folder, self._names, self._fitted = folder, names, fitted

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self._fitted.transform([self._folder / self._names[row] for row in rows])


def read_new_images(
    data: str, fitted: ImagePreprocessing, notes: list[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], np.ndarray | None]:
    """One image file, or every image at any depth below a folder, in sorted order.

    Returns:
        The inputs: `features`, an `ImageRows`. Take it a slice at a time to keep memory flat.
        The identifiers: `file`, each image's path relative to the folder, object `[rows]`.
        The labels as the run spells them, object `[rows]`, if every image is in a sub-folder
        named as one of its classes; otherwise None.

    Raises:
        DataError: Here for a bad header, and on indexing `features` for damage further in.
    """
    path = existing_path(data, "--data")
    folder = path if path.is_dir() else path.parent
    names = discovery.find_images(path, notes) if path.is_dir() else [path.name]
    if not names or path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".npy"):
        raise DataError(
            f"The run was trained on images, but {path} has none. Name an image, or a folder "
            "of PNG, JPEG, WebP, TIFF, BMP or GIF files."
        )
    seen = discovery.survey(folder, names)
    notes += [f"Read {counted(len(names), 'image')} from {path}.", *seen.notes]
    if fitted.channels == 1 and not seen.grey:
        notes.append("The run was trained on grey images, so those in colour are made grey.")
    features: Any = ImageRows(folder, names, fitted)
    labels = _labels(names, fitted.classes or (), notes)
    return {"features": features}, {"file": np.array(names, object)}, labels


def _labels(names: list[str], classes: Sequence[str], notes: list[str]) -> np.ndarray | None:
    """From the outermost level of folders at which every image has a class."""
    depth, hint = min(name.count("/") for name in names), None
    for level in range(depth if classes else 0):
        labels = [name.split("/")[level] for name in names]
        positions = class_positions(labels, classes)
        if positions.min() >= 0:
            return np.array(classes, object)[positions]
        if positions.max() >= 0:
            unknown = sorted({labels[row] for row in np.flatnonzero(positions < 0)})
            hint = f"the run has no class {listing(unknown)}"
    if not depth and class_positions([n.partition("/")[0] for n in names], classes).max() >= 0:
        hint = "some images are in no class's folder"
    if hint:
        notes.append(f"The folders are not taken as labels, since {hint}.")
    return None
