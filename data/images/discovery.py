"""Finding the image files below a folder, and which sub-folders are splits and which classes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, counted, listing
from ..files import folders, pictures
from ..split import SPLIT_ORDER

UNREAD_PICTURES = (".heic", ".heif", ".svg", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".psd", ".jxl")
UNLABELLED_FOLDER = re.compile(r"(?i)(^|/)_?unlabell?ed/")


class ImageFiles(NamedTuple):
    folder: Path
    names: list[str]  # sorted paths relative to `folder`

    def top_folders(self) -> list[str]:
        """The sub-folder that each image is in. Images directly in `folder` are left out."""
        return [name.partition("/")[0] for name in self.names if "/" in name]

    def below(self, sub_folder: str) -> "ImageFiles":
        prefix = f"{sub_folder}/"
        names = [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)]
        return ImageFiles(self.folder / sub_folder, names)

    def outside(self, *sub_folders: str) -> "ImageFiles":
        names = [name for name in self.names if name.partition("/")[0] not in sub_folders]
        return ImageFiles(self.folder, names)


def find_images(folder: Path, notes: list[str]) -> ImageFiles:
    """The images at any depth. A file without an image's suffix counts if it opens as one."""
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
    return ImageFiles(folder, images)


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


def without_labels(files: ImageFiles, named: Sequence[Path]) -> tuple[ImageFiles, ImageFiles]:
    """The images in the folders of classes, and those that are only to pre-train on.

    The second lie in a folder such as unlabelled/, or in a set that has no two classes. Images
    within the folders `named` are in neither, since those are read on their own.
    """
    top = files.folder.resolve()
    inner = (path.resolve() for path in named)
    read = tuple(f"{p.relative_to(top).as_posix()}/" for p in inner if p.is_relative_to(top))
    names = [name for name in files.names if not name.startswith(read)]
    labelled = [name for name in names if not UNLABELLED_FOLDER.search(name)]
    parents = {name.rpartition("/")[0] for name in labelled}
    levels = {part for parent in parents for part in parent.split("/")} - {""}
    if len(parents - {""}) < 2 or len(levels - {*folders.splits_among(levels)}) < 2:
        labelled = []
    return files._replace(names=labelled), files._replace(names=sorted({*names} - {*labelled}))


def find_splits(
    files: ImageFiles, test_folder: Path | None, notes: list[str]
) -> dict[str, ImageFiles]:
    """The images of each split that is given, `train` first, all in the folders of classes."""
    files = _unwrapped(files)
    named = folders.split_folders(files.folder)
    splits = {split: files.below(path.name) for split, path in named.items()}
    # A class may be called train, so train/ is a split only if it has folders of classes.
    if "train" in splits and splits["train"].top_folders():
        outside = files.outside(*(path.name for path in named.values()))
        folders.note_skipped(*outside, "outside the folders of the splits", notes)
        parts = {}
        for split in (name for name in SPLIT_ORDER if name in splits):
            if split == "test" and test_folder is not None:
                folders.note_skipped(*splits[split], "--test-data is the test", notes)
            elif splits[split].top_folders():
                parts[split] = _in_classes(_unwrapped(splits[split], only_namesakes=True), notes)
            else:
                folders.note_skipped(*splits[split], "in no class's folder", notes)
    else:
        parts = _without_train_folder(files, splits, notes)
        if test_folder is not None and "test" in parts:
            folders.note_skipped(*parts.pop("test"), "--test-data is the test", notes)
    if test_folder is not None:
        folders.check_test_folder(test_folder)
        files = find_images(test_folder, notes)
        inner = folders.split_folders(test_folder).get("test")
        if inner and files.below(inner.name).top_folders():
            files = files.below(inner.name)
        parts["test"] = _in_classes(_unwrapped(files), notes)
    return parts


def _without_train_folder(
    files: ImageFiles, splits: dict[str, ImageFiles], notes: list[str]
) -> dict[str, ImageFiles]:
    """The classes at the top, with any splits beside them (test/cat) or in them (cat/test)."""
    split_names = [inside.folder.name for inside in splits.values()]
    if splits and not files.outside(*split_names).top_folders():
        if "train" in splits:
            _in_classes(splits["train"], notes)  # raises, as no image is in a class's folder
        raise DataError(
            f"{files.folder} has {listing(split_names)}, but no images to train on. Add a folder "
            "train/, or name the one to train on as --data."
        )
    parts, tops = {}, {name.partition("/")[0] for name in files.names}
    for split, inside in splits.items():
        if split != "train" and tops.intersection(inside.top_folders()):
            parts[split], files = _in_classes(inside, notes), files.outside(inside.folder.name)
    whole = _in_classes(files, notes)
    second_level = [name.split("/")[1] if name.count("/") > 1 else "" for name in whole.names]
    named = folders.splits_among(set(second_level))
    by_split: dict[str, list[str]] = {"train": []}
    for name, sub_folder in zip(whole.names, second_level, strict=True):
        by_split.setdefault(named.get(sub_folder, "train"), []).append(name)
    if not by_split["train"] or parts:
        return {"train": whole, **parts}
    return {split: ImageFiles(files.folder, names) for split, names in by_split.items()}


def _unwrapped(files: ImageFiles, only_namesakes: bool = False) -> ImageFiles:
    """Steps into folders that only wrap the rest, as unpacking an archive leaves them.

    With `only_namesakes`, a wrapper must have its parent's name, as in train/train/cat.
    """
    while len(tops := set(files.top_folders())) == 1 and all(n.count("/") > 1 for n in files.names):
        if only_namesakes and tops != {files.folder.name}:
            break
        files = files.below(*tops)
    return files


def _in_classes(files: ImageFiles, notes: list[str]) -> ImageFiles:
    """The images that are in a sub-folder, which is their class. Raises if there are none."""
    folder, names = files
    if not files.top_folders():
        raise DataError(
            f"{folder} has {counted(len(names), 'image')}, and none in a sub-folder. Put each "
            "class in a folder of its own, as in cat/1.jpg and dog/1.jpg."
        )
    folders.note_skipped(folder, [n for n in names if "/" not in n], "in no class's folder", notes)
    present = {name for name, is_folder in folders.entries(folder).items() if is_folder}
    present = {name for name in present if not UNLABELLED_FOLDER.search(f"{name}/")}
    if empty := sorted(present.difference(files.top_folders())):
        notes.append(f"Skipped folders in {folder} that have no images: {listing(empty)}.")
    return ImageFiles(folder, [name for name in names if "/" in name])
