"""Finding the clips under a path: which files belong together, and to which split."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from os.path import splitext
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, counted, listing
from ..files.folders import SPLIT_NAMES, entries, natural_order, split_named
from .clip import Notes
from .formats.images import is_animation

SUFFIXES = {
    "image": "png jpg jpeg bmp webp tif tiff ppm pgm",
    "animation": "gif apng",
    "video": "mp4 m4v mov 3gp mkv webm avi mpg mpeg ts mts m2ts flv ogv wmv y4m",
    "array": "npz npy",
}
KINDS = {f".{suffix}": kind for kind, names in SUFFIXES.items() for suffix in names.split()}
FRAME_FOLDERS = ("jpegimages", "frames", "images", "rgb")
MASK_FOLDERS = ("annotations", "masks", "segmentations", "annotations_unsupervised")
OTHER_FOLDERS = ("depth", "flow")
ACCEPTED = "folders of frames, GIF, MP4 and similar, .npz, and MOVi or multi-object TFRecords"


class ClipSource(NamedTuple):
    """One file, or with the kind "frames" the images of one folder and their masks."""

    kind: str
    path: Path
    frames: tuple[str, ...] = ()  # names, which take a fifth of the memory of paths
    mask_folder: Path | None = None
    masks: tuple[str, ...] = ()

    def frame_files(self) -> list[Path]:
        return [self.path / name for name in self.frames]

    def mask_files(self) -> list[Path]:
        return [self.mask_folder / name for name in self.masks] if self.mask_folder else []

    def files(self) -> list[Path]:
        return self.frame_files() + self.mask_files() or [self.path]


def find_sources(path: Path, notes: Notes) -> list[ClipSource]:
    """Every clip file and folder of frames at or below `path`, in natural order."""
    path = Path(os.path.abspath(path))  # masks may lie beside a folder above "."
    if not path.is_dir():
        if (kind := _kind(path.name)) is None or not path.is_file():
            packed = path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z")
            fix = "Unpack it and name the folder." if packed else "Convert it, or correct its name."
            raise DataError(f"{path} is not among what can be read: {ACCEPTED}. {fix}")
        return [ClipSource("animation" if kind == "image" else kind, path)]

    skipped: list[str] = []
    try:
        sources = list(_walk(path, set(), skipped, notes))
    except OSError as error:
        raise DataError(
            f"{error.filename} cannot be listed ({error.strerror}); repair or remove it."
        ) from error
    if not sources:
        found = f"only {listing(skipped, 4)}" if skipped else "nothing"
        raise DataError(f"{path} holds {found}. Name a folder with any of: {ACCEPTED}.")
    if skipped:
        notes[f"skipped {path}"] = f"Skipped in {path.name}, as not clips: {listing(skipped, 4)}."
    return _without_copies(sources, notes)


def _kind(name: str) -> str | None:
    if re.search(r"\.tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?$", name, re.IGNORECASE):
        return "record"
    return KINDS.get(splitext(name)[1].lower())


def _frame_order(name: str) -> tuple[list[str | int], str]:
    return natural_order(splitext(name)[0].casefold()), name


def _walk(folder: Path, seen: set[str], skipped: list[str], notes: Notes) -> Iterator[ClipSource]:
    if (real := os.path.realpath(folder)) in seen:  # links may form a loop
        return
    seen.add(real)
    images: list[str] = []
    found: list[ClipSource] = []
    for name in sorted(is_folder := entries(folder), key=_frame_order):
        path, kind = folder / name, _kind(name)
        if is_folder[name]:
            if name.lower() in OTHER_FOLDERS:
                skipped.append(name)
            elif name.lower() not in MASK_FOLDERS:
                found += _walk(path, seen, skipped, notes)
        elif kind is None:
            skipped.append(name)
        elif not path.is_file():
            raise DataError(f"{path} is a broken link or not a regular file; repair or remove it.")
        elif kind == "image":
            images.append(name)
        else:
            found.append(ClipSource(kind, path))

    stems = {source.path.stem for source in found}
    if found and (len(images) == 1 or all(splitext(name)[0] in stems for name in images)):
        skipped += images  # previews of the clips beside them
    elif images and is_animation(folder / images[0]):
        yield from (ClipSource("animation", folder / name) for name in images)
    elif images:
        yield _frames(folder, images, notes)
        beside = [source for source in found if source.path.parent == folder]
        extras = {source for source in beside if source.path.suffix == ".npy"}  # such as poses
        skipped += sorted(source.path.name for source in extras)
        found = [source for source in found if source not in extras]
    yield from found


def _frames(folder: Path, names: list[str], notes: Notes) -> ClipSource:
    """The clip of the images `names`, with their masks if every frame has one."""
    like_masks = [n for n in names if re.search(r"(?<![a-z])(mask|seg(mentation)?)s?(?![a-z])", n)]
    if 0 < len(like_masks) < len(names) <= 8 * len(like_masks):
        raise DataError(
            f"{folder} mixes frames with masks such as {like_masks[0]}. Move the masks into a "
            "folder 'masks' inside it, named like their frames."
        )
    source = ClipSource("frames", folder, tuple(names))
    if (mask_folder := _mask_folder(folder)) is None:
        return source
    masks = [name for name in entries(mask_folder) if _kind(name) in ("image", "animation")]
    # Masks match frames by name, or else by number, which pairs frame_7.jpg with mask_007.png.
    for key in (lambda name: splitext(name)[0], lambda n: tuple(_frame_order(n)[0][1::2])):
        by_key, wanted = {key(name): name for name in masks}, [key(name) for name in names]
        if len(by_key) == len(masks) and len(by_key.keys() & wanted) == len(names):
            paired = tuple(by_key[each] for each in wanted)
            return source._replace(mask_folder=mask_folder, masks=paired)
    stems = {splitext(name)[0] for name in masks}
    lacking = [name for name in names if splitext(name)[0] not in stems]
    notes.setdefault(
        "partial masks",
        f"The masks in {mask_folder} are not used, as there is none for "
        f"{counted(len(lacking), 'frame')} of {len(names):,}: {listing(lacking, 3)}.",
    )
    return source


def _mask_folder(folder: Path) -> Path | None:
    """The folder of masks: Annotations/480p/swan for JPEGImages/480p/swan, or swan/masks."""
    places = [(folder, Path())] + [
        (above.parent, folder.relative_to(above))
        for above in (folder, *folder.parents[:2])
        if above.name.lower() in FRAME_FOLDERS
    ]
    for parent, below in places:
        for name in MASK_FOLDERS:
            for spelling in (name, name.capitalize()):
                if (twin := parent / spelling / below).is_dir():
                    return twin
    return None


def _without_copies(sources: list[ClipSource], notes: Notes) -> list[ClipSource]:
    """Keeps one resolution of DAVIS and refuses two of MOVi, lest a clip be in two splits."""
    shards = Counter(
        s.path.name for s in sources if re.search(r".-\w+\.tfrecord-\d+-of-", s.path.name)
    )
    if twice := [s.path for s in sources if shards[s.path.name] > 1]:
        folders = sorted({str(path.parent) for path in twice})
        raise DataError(
            f"{twice[0].name} is in both {folders[0]} and {folders[1]}; name one of these folders."
        )
    kept: dict[Path, ClipSource] = {}
    for source in sources:
        resolution, identity = source.path.parent, source.path
        if re.fullmatch(r"\d+p|Full-Resolution", resolution.name):
            identity = resolution.parent / "*" / source.path.name
        if (first := kept.setdefault(identity, source)) is not source:
            notes.setdefault(
                "resolutions",
                f"Clips in {resolution.name} that are also in {first.path.parent.name} are read "
                "only from there.",
            )
    return list(kept.values())


def group_by_split(
    root: Path, sources: list[ClipSource], notes: Notes
) -> dict[str, list[ClipSource]]:
    """The splits that the folders below `root` name, or else the words in all the paths."""
    groups: dict[str, list[ClipSource]] = {}  # the key "" holds the clips of no split
    in_folders: dict[str, list[ClipSource]] = {}
    for source in sources:
        parts = Path(os.path.relpath(source.path, root)).parts
        words = re.findall("[a-z]+", "/".join(parts).lower())
        by_folder = next(filter(None, map(split_named, parts[:-1])), "")
        by_word = next(filter(None, map(SPLIT_NAMES.get, words)), "")
        groups.setdefault(by_folder or by_word, []).append(source)
        in_folders.setdefault(by_folder, []).append(source)
    if "train" in groups and "" not in groups:
        return groups
    outside = in_folders.pop("", [])
    if in_folders.keys() - {"train"} and ("train" in in_folders or outside):
        if in_folders.setdefault("train", outside) is not outside:
            names = listing((source.path.name for source in outside), 4)
            notes[f"outside {root}"] = f"Skipped, as outside the folders of the splits: {names}."
        return in_folders
    # A few clips may have "train" or "test" in their names by chance, but not most of them.
    if {"train", ""} < groups.keys() and 2 * len(groups[""]) < len(sources):
        raise DataError(
            f"Most clips in {root} are named for a split, but {groups[''][0].path.name} is not. "
            "Rename or remove it, or put the clips in folders train/, val/ and test/."
        )
    return {"train": sources}
