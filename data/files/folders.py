"""What a folder of data holds: its files, its kind, and which of its parts are splits."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..copies import copy_groups, note_copies, unseen_rows
from ..errors import DataError, counted, listing
from ..options import ReadOptions
from ..splitting import split_rows
from . import idx

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "development"), "validation"),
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


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def walk(folder: Path, hidden: list[str] | None = None) -> Iterator[str]:
    """The files at any depth, as relative paths with `/`, sorted by each part of the path.

    Hidden files and folders, such as `.DS_Store`, go to `hidden` instead.
    """

    def below(prefix: str, parents: frozenset[str]) -> Iterator[str]:
        here = folder / prefix
        if (real := os.path.realpath(here)) in parents:  # links may form a loop
            return
        try:
            with os.scandir(here) as entries:
                found = sorted((entry.name, entry.is_dir()) for entry in entries)
        except OSError as error:
            raise DataError(
                f"{here} cannot be read ({error.strerror}); check its permissions and links."
            ) from error
        for name, is_folder in found:
            if is_hidden(name):
                if hidden is not None:
                    hidden.append(prefix + name)
            elif is_folder:
                yield from below(f"{prefix}{name}/", parents | {real})
            else:
                yield prefix + name

    return below("", frozenset())


def kind_of(folder: Path) -> str:
    """One of "idx", "images", "shards" and "arrays", by which files are commonest."""
    counts = {"images": 0, "shards": 0, "arrays": 0}
    names: list[str] = []
    if any(idx.FILE_NAME.fullmatch(path.name.lower()) for path in folder.glob("*[iI][dD][xX]*")):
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
    names = sorted(path.name for path in folder.iterdir() if path.is_dir())
    for name, split in splits_among(names).items():
        if found.setdefault(split, path := folder / name) != path:
            raise DataError(f"{found[split]} and {path} are both the {split} split; keep one.")
    return found


def note_skipped(folder: Path, names: Sequence[str], why: str, notes: list[str]) -> None:
    if names:
        notes.append(
            f"Skipped {counted(len(names), 'file')} in {folder} ({why}): {listing(names, 5)}."
        )


def hold_out(
    rows: int,
    given: Sequence[str],
    strata: np.ndarray | None,
    seed: int,
    options: ReadOptions,
    copies: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Row numbers for `train`, and for those of the other splits that are not `given`."""
    return split_rows(
        rows,
        validation=0 if "validation" in given else options.validation_share,
        test=0 if "test" in given else options.test_share,
        seed=seed,
        strata=strata,
        copies=copies,
    )


def hold_out_copies(
    keys: Mapping[str, np.ndarray],
    strata: np.ndarray | None,
    seed: int,
    options: ReadOptions,
    notes: list[str],
    noun: str = "image",
) -> tuple[dict[str, tuple[str, np.ndarray]], dict[str, np.ndarray]]:
    """Splits of examples, from the digests `[rows]` of `train` and of any other given split.

    Returns:
        For each split, the given one that it comes from and its rows in that; and each split's
        groups of copies, int64 `[rows]`, unless no example has a copy.
    """
    held = hold_out(len(keys["train"]), list(keys), strata, seed, options, keys["train"])
    note_copies(keys["train"], notes, noun)
    chosen = {split: ("train", rows) for split, rows in held.items()}
    chosen |= {split: (split, np.arange(len(keys[split]))) for split in keys if split != "train"}
    by_split = {split: keys[source][rows] for split, (source, rows) in chosen.items()}
    kept = unseen_rows(by_split, notes, noun)
    chosen = {split: (source, rows[kept[split]]) for split, (source, rows) in chosen.items()}
    groups = copy_groups(np.concatenate([by_split[split][kept[split]] for split in chosen]))
    ends = np.cumsum([len(kept[split]) for split in chosen])[:-1]
    return chosen, {} if groups is None else dict(zip(chosen, np.split(groups, ends), strict=True))


def note_given(given: dict[str, object], options: ReadOptions, notes: list[str]) -> None:
    """Says where the splits other than `train` came from."""
    for split, source in given.items():
        if split != "train":
            share = f"{split}_share"
            unused = getattr(options, share) not in (0, getattr(ReadOptions, share))
            effect = f", so --{split}-share has no effect" if unused else ""
            notes.append(f"The {split} split is {source}{effect}.")
