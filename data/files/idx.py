"""Folders of IDX files, the format of MNIST and its relatives."""

import math
import re
from pathlib import Path

import numpy as np

from ..errors import DataError, listing
from .reading import read_bytes

FILE_NAME = re.compile(
    r"(?!\.)(?P<prefix>.*?)(?P<part>images|labels)[-._]idx\d[-._][a-z]+(\.(gz|bz2|xz|zip))?"
)
INTEGER_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4"}


def find_pairs(folder: Path) -> dict[str, tuple[Path, Path]]:
    """The images file and labels file of `train` and `test`, for each that `folder` holds."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise DataError(f"{folder} cannot be read: {error}") from error
    groups: dict[str, dict[str, Path]] = {}
    for path in paths:  # sorted, so an unpacked file is preferred to its .gz
        if match := FILE_NAME.fullmatch(path.name.lower()):
            groups.setdefault(match["prefix"], {}).setdefault(match["part"], path)
    if not groups:
        raise DataError(
            f"The folder {folder} has no IDX files such as train-images-idx3-ubyte.gz; it has "
            f"{listing(path.name for path in paths) or 'no files'}. For a table, name its file."
        )
    pairs: dict[str, tuple[Path, Path]] = {}
    for prefix, parts in groups.items():
        for part in {"images", "labels"} - set(parts):
            raise DataError(f"{next(iter(parts.values()))} has no {part} file beside it; add it.")
        split = "test" if re.search("t10k|test", prefix) else "train"
        if split in pairs:
            raise DataError(
                f"{folder} has two sets of {split} files, {pairs[split][0].name} and "
                f"{parts['images'].name}; keep one data set per folder."
            )
        pairs[split] = parts["images"], parts["labels"]
    return pairs


def pair_to_score(folder: Path) -> tuple[Path, Path]:
    """The folder's test files, or its training files if it has no test files."""
    pairs = find_pairs(folder)
    return pairs.get("test") or pairs["train"]


def read_pair(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Images, uint8 `[rows, height, width, channels]`, and their integer labels, `[rows]`."""
    images, labels = _read_array(images_path), _read_array(labels_path)
    if images.ndim not in (3, 4) or images.dtype != np.uint8 or not images.size:
        raise DataError(
            f"{images_path} holds {images.dtype} values of shape {images.shape}, but images are "
            "bytes of shape (rows, height, width). Check that it is the right file."
        )
    if labels.ndim != 1:
        raise DataError(
            f"{labels_path} holds an array of shape {labels.shape}, not one label per image. "
            "Check that it is the right file."
        )
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} has {len(images):,} images but {labels_path} has {len(labels):,} "
            "labels. Use files from the same data set and split."
        )
    return images[..., None] if images.ndim == 3 else images, labels


def _read_array(path: Path) -> np.ndarray:
    content = read_bytes(path)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in INTEGER_TYPES:
        raise DataError(
            f"{path} is not an IDX file of integers: "
            + (f"it starts with {content[:16]!r}" if content else "it is empty")
            + ". Download or copy it again."
        )
    dtype, rank = np.dtype(INTEGER_TYPES[content[2]]), content[3]
    start = 4 + 4 * rank
    if len(content) < start or rank > 4:
        raise DataError(f"{path} has a truncated or damaged header. Download or copy it again.")
    shape = tuple(np.frombuffer(content, ">u4", rank, offset=4).tolist())
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise DataError(
            f"{path} is {'truncated' if len(content) < expected else 'too long'}: its shape "
            f"{shape} takes {expected:,} bytes, but it has {len(content):,}. Download or copy it "
            "again."
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
