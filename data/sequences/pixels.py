"""Labelled images, to be read a pixel at a time."""

import dataclasses
from pathlib import Path

import numpy as np

from ..arrays import idx_images
from ..copies import note_copies, row_digests, unseen_rows
from ..splitting import split_rows
from .options import SequenceOptions
from .preprocessing import SequencePreprocessing

Labelled = tuple[np.ndarray, np.ndarray]  # uint8 [rows, height, width, channels], labels [rows]


def digits() -> Labelled:
    pixels, labels = idx_images.digits()
    return pixels.astype(np.uint8), labels


def read_pixels(
    folder: Path | None,
    test_folder: Path | None,
    seed: int,
    options: SequenceOptions,
    earlier: SequencePreprocessing | None,
    notes: list[str],
) -> tuple[dict[str, Labelled], SequencePreprocessing]:
    """The splits of an IDX folder, or without a `folder` of the built-in digits."""
    found = (digits(), None, None) if folder is None else idx_images.read_idx(folder, test_folder)
    whole, test, test_file = found
    if test_file is not None:
        notes.append(f"The test split is {test_file}.")
    pixels, labels = whole
    values, shape = np.unique(labels), pixels.shape[1:]
    test_share = options.share_to_test(test is not None)
    shares = {"validation": options.validation_share, "test": test_share}
    note_copies(copies := row_digests(pixels), notes, "image")
    parts = split_rows(len(labels), seed=seed, strata=labels, copies=copies, **shares)
    raw = {name: (pixels[rows], labels[rows]) for name, rows in parts.items()}
    if test is not None:
        keys = {name: copies[rows] for name, rows in parts.items()} | {"test": row_digests(test[0])}
        unseen = unseen_rows(keys, notes, "image")["test"]
        raw["test"] = test[0][unseen], test[1][unseen]
    notes.append(
        f"Read {len(labels):,} images of {'x'.join(map(str, shape))} in {len(values)} classes, "
        f"row by row: {folder or 'digits'}."
    )
    white = idx_images.DIGITS_WHITE if folder is None else 255
    fitted = earlier or _fit(raw["train"][0], white)
    splits = {n: (x, np.searchsorted(values, y).astype(np.int32)) for n, (x, y) in raw.items()}
    classes = tuple(map(str, values))
    return splits, dataclasses.replace(fitted, target="label", classes=classes, white=white)


def _fit(pixels: np.ndarray, white: int) -> SequencePreprocessing:
    _, height, width, channels = pixels.shape
    # From each channel's histogram, which needs no float copy of the images.
    counts = np.zeros((channels, 256))
    for block in np.array_split(pixels, -(-len(pixels) // 4096)):
        counts += [np.bincount(block[..., c].ravel(), minlength=256) for c in range(channels)]
    shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / white
    mean = (shares * levels).sum(1)
    scale = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return SequencePreprocessing(
        "pixels",
        height * width,
        channels,
        mean=tuple(mean.tolist()),
        scale=tuple(np.where(scale > 0, scale, 1).tolist()),
        image_shape=(height, width, channels),
    )
