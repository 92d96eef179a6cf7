"""Which sub-folders of a folder of images are splits, and which are classes."""

from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, counted, listing
from ..files import folders
from ..split import SPLIT_ORDER
from . import discovery


class ImageFiles(NamedTuple):
    folder: Path
    names: list[str]  # paths relative to `folder`

    def top_folders(self) -> list[str]:
        return [name.partition("/")[0] for name in self.names]


def find_splits(folder: Path, test_folder: Path | None, notes: list[str]) -> dict[str, ImageFiles]:
    """The images of each split that is given, `train` first, all in the folders of classes."""
    folder, names = _inner(folder, discovery.find_images(folder, notes))
    splits = folders.split_folders(folder)
    # A class may be called train, so train/ is a split only if it has folders of classes.
    inside = {split: _below(path, names) for split, path in splits.items()}
    if not any("/" in name for name in inside.get("train", ())):
        only_splits = splits and {n.partition("/")[0] for n in names if "/" in n} <= {
            path.name for path in splits.values()
        }
        if only_splits and "train" in splits:
            _in_classes(splits["train"], inside["train"], notes)  # raises, as none is in a class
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
        for split in filter(splits.__contains__, SPLIT_ORDER):
            if split == "test" and test_folder is not None:
                folders.note_skipped(splits[split], inside[split], "--test-data is the test", notes)
            elif any("/" in name for name in inside[split]):
                parts[split] = _in_classes(*_inner(splits[split], inside[split], True), notes)
            else:
                folders.note_skipped(splits[split], inside[split], "in no class's folder", notes)
    if test_folder is not None:
        folders.check_test_folder(test_folder)
        names = discovery.find_images(test_folder, notes)
        inner = folders.split_folders(test_folder).get("test")
        if inner and any("/" in name for name in _below(inner, names)):
            test_folder, names = inner, _below(inner, names)
        parts["test"] = _in_classes(*_inner(test_folder, names), notes)
    return parts


def _without_train_folder(
    folder: Path, names: list[str], splits: dict[str, Path], notes: list[str]
) -> dict[str, ImageFiles]:
    """The classes at the top, with any splits beside them (test/cat) or in them (cat/test)."""
    parts = {}
    tops = {name.partition("/")[0] for name in names}
    for split, path in splits.items():
        inside = _below(path, names)
        if split != "train" and tops & {name.split("/")[0] for name in inside if "/" in name}:
            parts[split] = _in_classes(path, inside, notes)
            names = [name for name in names if not name.startswith(f"{path.name}/")]
    whole = _in_classes(folder, names, notes)
    second = [name.split("/")[1] if name.count("/") > 1 else "" for name in whole.names]
    named = folders.splits_among(set(second))
    by_split: dict[str, list[str]] = {"train": []}
    for name, part in zip(whole.names, second, strict=True):
        by_split.setdefault(named.get(part, "train"), []).append(name)
    if not by_split["train"] or parts:
        return {"train": whole, **parts}
    return {split: ImageFiles(folder, some) for split, some in by_split.items()}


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


def _in_classes(folder: Path, names: list[str], notes: list[str]) -> ImageFiles:
    found = ImageFiles(folder, [name for name in names if "/" in name])
    if not found.names:
        raise DataError(
            f"{folder} has {counted(len(names), 'image')}, and none in a sub-folder. Put each "
            "class in a folder of its own, as in cat/1.jpg and dog/1.jpg."
        )
    folders.note_skipped(folder, [n for n in names if "/" not in n], "in no class's folder", notes)
    present = {name for name, is_folder in folders.entries(folder).items() if is_folder}
    if empty := sorted(present.difference(found.top_folders())):
        notes.append(f"Skipped folders in {folder} that have no images: {listing(empty)}.")
    return found
