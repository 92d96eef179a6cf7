"""Finding the images below a folder, and checking them before any is used."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..errors import DataError, listing
from ..files import folders, levels, pictures

UNREAD_PICTURES = (".heic", ".heif", ".svg", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".psd", ".jxl")


class Survey(NamedTuple):
    """What the headers of some images say."""

    areas: np.ndarray  # int64 [images], in pixels
    jpegs: np.ndarray  # bool [images]
    deep: list[str]  # the files with more than 8 bits
    grey: bool  # whether every image is grey
    notes: list[str]

    @property
    def usual_side(self) -> int:
        """The median, over the images, of the side of a square of the same area."""
        return round(math.sqrt(np.sort(self.areas)[len(self.areas) // 2]))


def find_images(folder: Path, notes: list[str]) -> list[str]:
    """Sorted relative paths. A file that is not named as an image counts if it opens as one."""
    images: list[str] = []
    hidden: list[str] = []
    unread, others = [], []
    with pictures.own_limit():
        for name in folders.walk(folder, hidden):
            if name.lower().endswith(UNREAD_PICTURES):
                unread.append(name)
            elif _is_image(folder / name):
                images.append(name)
            else:
                others.append(name)
    folders.note_skipped(folder, unread, "not read: convert to JPEG or PNG", notes)
    folders.note_skipped(folder, others, "not images", notes)
    folders.note_skipped(folder, hidden, "hidden", notes)
    return images


def _is_image(path: Path) -> bool:
    if not path.is_file() and path.exists():  # opening a pipe would wait for ever
        return False
    if folders.IMAGE_NAME.search(path.name):
        return True
    try:
        with pictures.opened(path):
            return True
    except DataError as error:
        return isinstance(error, pictures.TooLarge)


def survey(folder: Path, names: Sequence[str]) -> Survey:
    """Reads every header, which is quick, and refuses what is too large or is no image."""
    areas, jpegs, deep = [], [], []
    grey, animated, damaged = True, [], {}
    with pictures.own_limit():
        for name in tqdm(names, "Checking", unit=" images", delay=2, leave=False, disable=None):
            try:
                with pictures.opened(folder / name) as image:
                    areas.append(image.width * image.height)
                    jpegs.append(image.format in ("JPEG", "MPO"))
                    deep += [name] if levels.is_deep(image) else []
                    grey = grey and pictures.is_grey(image)
                    animated += [name] if pictures.is_animated(image) else []
            except pictures.TooLarge:
                raise
            except DataError as error:
                damaged[name] = str(error)
    refuse_damaged(damaged)
    notes = [f"Only the first frame is used of {listing(animated, 5)}."] if animated else []
    return Survey(np.array(areas, np.int64), np.array(jpegs), deep, grey, notes)


def common_levels(folder: Path, names: Sequence[str]) -> levels.Levels | None:
    """One scale for all of `names`, the files of more than 8 bits, which takes reading them."""
    ranges, damaged = [], {}
    with pictures.own_limit():
        for name in tqdm(names, "Measuring", unit=" images", delay=2, leave=False, disable=None):
            try:
                ranges.append(pictures.value_range(folder / name))
            except DataError as error:
                damaged[name] = str(error)
    refuse_damaged(damaged)
    return levels.levels_of(float(np.min(ranges)), float(np.max(ranges))) if ranges else None


def refuse_damaged(damaged: dict[str, str]) -> None:
    """Raises if any file is `damaged`, which has their messages. All are named at once."""
    if damaged:
        first, *others = damaged
        shown = ", ".join(others[:50]) + (" and more" if len(others) > 50 else "")
        also = f" Nor can {len(others):,} more be read: {shown}." if others else ""
        raise DataError(damaged[first] + also)
