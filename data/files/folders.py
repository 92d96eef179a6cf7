"""What a folder of data holds: its files, its kind, and which of its parts are splits."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..errors import DataError, counted, listing
from ..split import VALIDATION_NAMES
from . import idx

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys((*VALIDATION_NAMES, "development"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_NAME = re.compile(r"(?i)\.(png|jpe?g|jpe|jfif|gif|webp|bmp|tiff?|p[bgpn]m|avif)$")
SHARD_NAME = re.compile(r"(?i)\.(parquet|parq|pq)$")
FILES_TO_JUDGE_BY = 1000


def split_named(name: str) -> str | None:
    """The split that a folder's name stands for: "validation" for `Dev` or `val_set`."""
    return SPLIT_NAMES.get(re.sub(r"[-_ ]?(set|data|split)$", "", name.lower()))


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each of some sibling names that stands for one.

    Longer names count if they differ in that word alone, as `seg_train` and `seg_test` do.
    """
    names = list(names)
    found = {name: split for name in names if (split := split_named(name))}
    patterns: dict[str, dict[str, str]] = {}
    for name in names:
        for word in re.finditer("[a-z]+", name.lower()):
            if split := SPLIT_NAMES.get(word[0]):
                pattern = f"{name[: word.start()]}/{name[word.end() :]}"
                patterns.setdefault(pattern, {})[name] = split
    alike = [group for group in patterns.values() if {"train"} < set(group.values())]
    return alike[0] if len(alike) == 1 and "train" not in found.values() else found


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts frame2 before frame10. Its odd items are the numbers in `name`."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def entries(folder: Path, hidden: list[str] | None = None) -> dict[str, bool]:
    """The sorted names in `folder`, and whether each is a folder.

    Hidden names, such as `.DS_Store`, go to `hidden` instead.
    """
    try:
        with os.scandir(folder) as found:
            every = dict(sorted((entry.name, entry.is_dir()) for entry in found))
    except OSError as error:
        raise DataError(
            f"{folder} cannot be read ({error.strerror}); check its permissions and links."
        ) from error
    for name in [name for name in every if name.startswith(".") or name == "__MACOSX"]:
        del every[name]
        if hidden is not None:
            hidden.append(name)
    return every


def walk(folder: Path, hidden: list[str] | None = None, once: bool = False) -> Iterator[str]:
    """The files at any depth, as relative paths with `/`, sorted by each part of the path.

    Hidden files and folders go to `hidden` instead. Links are followed, but never in a loop; with
    `once`, a folder that several links lead to is read only under its first name.
    """

    def below(prefix: str, seen: set[str]) -> Iterator[str]:
        if (real := os.path.realpath(folder / prefix)) in seen:
            return
        seen.add(real)
        found = entries(folder / prefix, left_out := list[str]())
        if hidden is not None:
            hidden.extend(prefix + name for name in left_out)
        for name, is_folder in found.items():
            if is_folder:
                yield from below(f"{prefix}{name}/", seen if once else set(seen))
            else:
                yield prefix + name

    return below("", set())


def holds_idx(folder: Path) -> bool:
    return any(idx.FILE_NAME.fullmatch(name.lower()) for name in entries(folder))


def kind_of(folder: Path) -> str:
    """One of "idx", "images", "shards" and "arrays", by which files are commonest."""
    counts = {"images": 0, "shards": 0, "arrays": 0}
    names: list[str] = []
    if holds_idx(folder):
        return "idx"
    for name in walk(folder):
        if name.lower() in ("features.npy", "train/features.npy"):
            return "arrays"
        counts["images"] += bool(IMAGE_NAME.search(name))
        counts["shards"] += bool(SHARD_NAME.search(name))
        counts["arrays"] += name.lower().endswith(".npy")
        names += [name] if len(names) < 4 else []
        if sum(counts.values()) >= FILES_TO_JUDGE_BY:
            break
    if not any(counts.values()):
        raise DataError(
            f"The folder {folder} has no IDX files such as train-images-idx3-ubyte.gz, no images "
            "(PNG, JPEG, WebP, TIFF, BMP or GIF), no Parquet files and no features.npy; it has "
            f"{'files such as ' + listing(names) if names else 'no files'}. For a table, name "
            "its file."
        )
    return max(reversed(counts), key=counts.__getitem__)


def split_folders(folder: Path) -> dict[str, Path]:
    """The sub-folders that are named as splits, by split."""
    found: dict[str, Path] = {}
    names = [name for name, is_folder in entries(folder).items() if is_folder]
    for name, split in splits_among(names).items():
        if found.setdefault(split, path := folder / name) != path:
            raise DataError(f"{found[split]} and {path} are both the {split} split; keep one.")
    return found


def check_test_folder(path: Path) -> None:
    if not path.is_dir():
        raise DataError(f"--test-data {path} is a file; give a folder like --data.")


def note_skipped(folder: Path, names: Sequence[str], why: str, notes: list[str]) -> None:
    if names:
        notes.append(
            f"Skipped {counted(len(names), 'file')} in {folder} ({why}): {listing(names, 5)}."
        )
