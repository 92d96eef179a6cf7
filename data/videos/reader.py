"""Clips and stills, with whatever ground truth they have, as a `Dataset` or one at a time."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path

import numpy as np

from ..dataset import Dataset
from ..errors import DataError, counted
from ..files.levels import Levels
from ..files.reading import existing_path
from ..split import SPLIT_ORDER, Batch, rows_in
from .clip import Notes
from .decoded_clips import DTYPES, DecodedClips, decode
from .discovery import ClipSource, find_sources, group_by_split
from .generated.splits import BUILT_IN, generate_splits
from .options import VideoOptions
from .rows import Spans, arrange, hold_out, without_copies

DEFAULT_FRAMES = 24
NOUNS = {
    "frames": "frame folder",
    "animation": "image file",
    "video": "video file",
    "array": "NumPy file",
    "record": "TFRecord file",
}


def read_videos(
    data: str | os.PathLike[str],
    test_data: str | os.PathLike[str] | None,
    seed: int,
    options: VideoOptions,
) -> Dataset:
    """See `load_videos`."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**31:
        raise DataError(f"seed is {seed!r}, but must be a whole number from 0 to {2**31 - 1}.")
    notes: list[str] = []
    levels = None
    if isinstance(data, str) and data in BUILT_IN:
        if test_data is not None:
            raise DataError(f"The built-in {data!r} takes no --test-data; omit it.")
        splits = generate_splits(data, seed, options)
        notes.append(f"Generated {data!r} with seed {seed}; all seeds share the held-out clips.")
    else:
        path = existing_path(data, "--data", BUILT_IN)
        test_path = None if test_data is None else existing_path(test_data, "--test-data")
        splits, levels = _read_splits(path, test_path, seed, options, notes)

    train, rows = splits["train"], {name: rows_in(split) for name, split in splits.items()}
    _, frames, size, _, _ = train["features"].shape
    description = {
        "rows": sum(count for name, count in rows.items() if name != "test" or test_data is None),
        "frames": frames,
        "size": size,
        "max_objects": train["boxes"].shape[2] if "boxes" in train else None,
        "arrays": list(train),
        **({"levels": list(levels)} if levels else {}),
    }
    truth = ", ".join(key for key in train if key not in ("features", "padding_mask"))
    notes += [
        f"A training row is {counted(frames, 'frame')} of {size}x{size} pixels, with "
        f"{truth or 'no ground truth'}.",
        f"Rows per split: {', '.join(f'{count:,} {name}' for name, count in rows.items())}.",
    ]
    dataset = Dataset(**splits)
    dataset.description, dataset.notes = description, notes
    return dataset


def read_clip(
    path: str | os.PathLike[str],
    options: VideoOptions = VideoOptions(),  # noqa: B008 (frozen)
    levels: Sequence[float] | None = None,
) -> tuple[dict[str, np.ndarray], float | None]:
    """One whole clip, and its frames per second if the file tells.

    The arrays are those of `load_videos` without the rows axis, so `features` is `[T, H, W, 3]`.
    `options.frames`, `options.clips` and the shares do not apply. `levels` are black and white in
    frames of more than 8 bits, as in a data set's `description`; by default the clip's own.
    """
    sources = find_sources(existing_path(path, "--data"), {})
    if len(sources) > 1:
        raise DataError(f"{path} holds several clips; name one, such as {sources[0].path}.")
    store = decode(sources, replace(options, clips=2), (levels[0], levels[1]) if levels else None)
    if len(store.lengths) > 1:
        raise DataError(f"{path} holds several clips; name one, saved in a file of its own.")
    return dict(store.arrays), store.frame_rate


def _read_splits(
    path: Path, test_path: Path | None, seed: int, options: VideoOptions, notes: list[str]
) -> tuple[dict[str, Batch], Levels | None]:
    """The arrays of each split that is not turned off, and the levels of any deep frames."""
    remarks: Notes = {}
    groups = _groups(path, test_path, options, remarks)
    stores: dict[str, DecodedClips] = {}
    levels = None
    for name in SPLIT_ORDER:
        if name in groups:
            stores[name] = store = decode(groups[name], options, levels)
            size, levels = store.arrays["features"].shape[1], store.levels
            options = replace(options, image_size=size)  # later splits follow the first
            notes.append(_summary(groups[name], store, name if len(groups) > 1 else None))
            remarks = store.notes | remarks
    notes += remarks.values()

    shares = {name: getattr(options, f"{name}_share") for name in ("test", "validation")}
    shares = {name: share for name, share in shares.items() if share != 0 and name not in groups}
    # Published records are shuffled already, and rows in file order need no second copy on disk.
    shuffled = _are_records(groups, "train")
    clips = {name: Spans.whole(store) for name, store in stores.items()}
    clips |= hold_out(clips["train"], shares, None if shuffled else seed, notes)
    clips = without_copies(clips, notes, "clip")

    names: list[str] = [name for name in SPLIT_ORDER if name in clips]
    frames = {n: min(options.frames or DEFAULT_FRAMES, int(clips[n].lengths.max())) for n in names}
    rows = {name: clips[name].cut(frames[name]) for name in names}
    if any(len(rows[name].starts) > len(clips[name].starts) for name in names):
        notes.append(f"Clips are cut into rows of {counted(max(frames.values()), 'frame')}.")
    rows = without_copies(rows, notes, "row")  # different clips may share a row
    shapes = _shared_shapes(stores, notes)
    if any("padding_mask" in store.arrays for store in stores.values()) or any(
        (rows[name].lengths < frames[name]).any() for name in names
    ):
        shapes["padding_mask"] = shapes["features"][:2]
        notes.append("Frames that are not square and rows that are short are padded and masked.")
    splits = {
        name: {
            key: arrange(rows[name], frames[name], key, shape)
            for key, shape in shapes.items()
            if key == "padding_mask" or key in rows[name].store.arrays
        }
        for name in names
    }
    return splits, stores["train"].levels


def _are_records(groups: dict[str, list[ClipSource]], split: str) -> bool:
    return {source.kind for source in groups.get(split, ())} == {"record"}


def _groups(
    path: Path, test_path: Path | None, options: VideoOptions, notes: Notes
) -> dict[str, list[ClipSource]]:
    """The sources of each split that the files or --test-data give, unless its share is 0."""
    groups = group_by_split(path, find_sources(path, notes), notes)
    if options.test_share == 0:
        groups.pop("test", None)
    if test_path is not None:
        found = find_sources(test_path, notes)
        groups["test"] = group_by_split(test_path, found, notes).get("test", found)
        tested = {source.path.resolve() for source in groups["test"]}
        if both := [source.path for source in groups["train"] if source.path.resolve() in tested]:
            raise DataError(
                f"{both[0]} is in both --data and --test-data. Keep the test clips apart, or omit "
                "--test-data to hold out a share."
            )
    elif "test" not in groups and options.test_share is None and _are_records(groups, "validation"):
        groups["test"] = groups.pop("validation")  # papers report MOVi's validation split
        notes["test"] = "There are no test files, so the validation files are the test split."
    if options.validation_share == 0:
        groups.pop("validation", None)
    return groups


def _summary(sources: list[ClipSource], store: DecodedClips, split: str | None) -> str:
    kinds = Counter(source.kind for source in sources)
    files = ", ".join(counted(count, NOUNS[kind]) for kind, count in kinds.items())
    low, high = int(store.lengths.min()), int(store.lengths.max())
    frames = ("" if low == high else f"{low:,} to ") + counted(high, "frame")
    return (
        f"Read {counted(len(store.lengths), 'clip')} of {frames} from {files}"
        + (f" as {split}" if split else "")
        + f"; decoded in {store.folder}."
    )


def _shared_shapes(stores: dict[str, DecodedClips], notes: list[str]) -> dict[str, tuple[int, ...]]:
    """A frame's shape in each array that all splits have, and in masks, which any may lack."""
    shapes = {}
    for key in DTYPES:
        found = [store.arrays[key].shape[1:] for store in stores.values() if key in store.arrays]
        if not found or key == "padding_mask":
            continue
        lacking = [name for name, store in stores.items() if key not in store.arrays]
        if not lacking or key == "segmentations":
            shapes[key] = max(found)
        else:
            notes.append(f"{key!r} is left out, as the {lacking[0]} clips lack it.")
    return shapes
