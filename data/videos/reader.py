"""Clips and stills, with whatever ground truth they have, as a `Dataset` or one at a time."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..dataset import Dataset
from ..encoder_inputs import ImageInputs, PretrainedInputs, inputs_for
from ..errors import DataError, counted
from ..files.reading import existing_path
from ..split import SPLIT_ORDER, Batch, rows_in
from .clip import Canvas, Notes
from .decoded_clips import DTYPES, DecodedClips, decode, own_frames
from .discovery import ClipSource, find_sources, group_by_split
from .generated.splits import BUILT_IN, generate_splits
from .options import SEEN_CLIPS, VideoOptions
from .rows import Spans, arrange, hold_out, without_copies

DEFAULT_FRAMES, WHOLE_FRAMES = 24, 128
GENERATED_PATCHES = 8  # along a side, for a pretrained encoder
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
    pretrained: PretrainedInputs | None = None,
) -> Dataset:
    """See `load_videos`."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**31:
        raise DataError(f"seed is {seed!r}, but must be a whole number from 0 to {2**31 - 1}.")
    notes: list[str] = []
    facts: dict[str, Any] = {}
    inputs = inputs_for(pretrained, ImageInputs, "--data holds clips")
    if inputs and not inputs.patch:
        raise DataError("Slots need an encoder with patches, such as facebook/dinov2-small.")
    patch = inputs.patch if inputs else 1
    if isinstance(data, str) and data in BUILT_IN:
        if test_data is not None:
            raise DataError(f"The built-in {data!r} takes no --test-data; omit it.")
        if inputs:
            patches = round(options.image_size / patch) if options.image_size else GENERATED_PATCHES
            options = replace(options, image_size=patch * max(patches, 1))
        splits = generate_splits(data, seed, options)
        notes.append(f"Generated {data!r} with seed {seed}; all seeds share the held-out clips.")
    else:
        path = existing_path(data, "--data", BUILT_IN)
        test_path = None if test_data is None else existing_path(test_data, "--test-data")
        splits, facts = _read_splits(path, test_path, seed, options, patch, notes)

    train, rows = splits["train"], {name: rows_in(split) for name, split in splits.items()}
    _, frames, height, width, _ = train["features"].shape
    description = {
        "rows": sum(count for name, count in rows.items() if name != "test" or test_data is None),
        "frames": frames,
        "size": max(height, width),
        "max_objects": train["boxes"].shape[2] if "boxes" in train else None,
        "arrays": list(train),
        **facts,
    }
    truth = ", ".join(key for key in train if key not in ("features", "padding_mask"))
    notes += [
        f"A training row is {counted(frames, 'frame')} of {width}x{height} pixels, with "
        f"{truth or 'no ground truth'}.",
        f"Rows per split: {', '.join(f'{count:,} {name}' for name, count in rows.items())}.",
    ]
    dataset = Dataset(**splits)
    dataset.description, dataset.notes = description, notes
    return dataset


class WholeClip(NamedTuple):
    """One clip, on a canvas of its own.

    Attributes:
        arrays: those of `load_videos` without the rows axis, so `features` is `[T, H, W, 3]`.
        frame_rate: of the frames that were read, if the file tells.
        names: of those frames: their files' names without the suffix, or else their numbers.
        own_frames: reads them again, at their own size.
    """

    arrays: dict[str, np.ndarray]
    frame_rate: float | None
    names: list[str]
    own_frames: Callable[[], Iterable[np.ndarray]]


def read_clip(
    path: str | os.PathLike[str],
    options: VideoOptions = VideoOptions(),  # noqa: B008 (frozen)
    levels: Sequence[float] | None = None,
    patch: int = 1,
) -> WholeClip:
    """`options.frames`, `options.clips` and the shares do not apply.

    `levels` are black and white in frames of more than 8 bits, as in a data set's `description`; by
    default the clip's own. `patch` is that of a pretrained encoder.
    """
    source, *others = find_sources(existing_path(path, "--data"), {})
    if others:
        raise DataError(f"{path} holds several clips; name one, such as {source.path}.")
    scale = (levels[0], levels[1]) if levels else None
    store = decode([source], replace(options, clips=2), scale, patch=patch)
    step = options.frame_step
    if len(store.lengths) > 1:
        raise DataError(f"{path} holds several clips; name one, saved in a file of its own.")
    names = [file.stem for file in source.frame_files()[::step]]
    names = names or [source.path.stem] * (source.kind == "animation")  # a still
    if len(set(names)) < store.lengths[0]:
        names = [f"{step * index:05}" for index in range(store.lengths[0])]
    again = functools.partial(own_frames, source, options, store.levels)
    return WholeClip(dict(store.arrays), store.frame_rate, names, again)


def _read_splits(
    path: Path,
    test_path: Path | None,
    seed: int,
    options: VideoOptions,
    patch: int,
    notes: list[str],
) -> tuple[dict[str, Batch], dict[str, Any]]:
    """The arrays of each split that is not turned off, and further entries of the description."""
    remarks: Notes = {}
    groups = _groups(path, test_path, options, remarks)
    stores: dict[str, DecodedClips] = {}
    levels, canvas = None, None
    for name in SPLIT_ORDER:
        if name in groups:
            stores[name] = store = decode(groups[name], options, levels, canvas, patch)
            _, height, width, _ = store.arrays["features"].shape
            levels, canvas = store.levels, Canvas(height, width, patch)  # later splits follow
            notes.append(_summary(groups[name], store, name if len(groups) > 1 else None))
            remarks = store.notes | remarks
    notes += remarks.values()

    shares = {name: getattr(options, f"{name}_share") for name in ("test", "validation")}
    shares = {name: share for name, share in shares.items() if share != 0 and name not in groups}
    # Published records are shuffled already, and rows in file order need no second copy on disk.
    shuffled = _are_records(groups, "train")
    clips = {name: Spans.whole(store) for name, store in stores.items()}
    clips |= hold_out(clips["train"], shares, None if shuffled else seed, notes)
    facts: dict[str, Any] = (
        {"levels": list(stores["train"].levels)} if stores["train"].levels else {}
    )
    spared = None
    # On a pretrained encoder, copies of test clips are taken to be meant too.
    if test_path and (patch > 1 or _shares_a_file(groups)):
        learned = Spans.whole(stores["train"]).digests()
        if seen := int(np.isin(clips["test"].digests(), learned).sum()):
            spared, facts[SEEN_CLIPS] = "test", seen
            notes.append(_seen_note(seen))
    clips = without_copies(clips, notes, "clip", spared)

    names: list[str] = [name for name in SPLIT_ORDER if name in clips]
    usual = {n: WHOLE_FRAMES if patch > 1 and n != "train" else DEFAULT_FRAMES for n in names}
    frames = {n: min(options.frames or usual[n], int(clips[n].lengths.max())) for n in names}
    rows = {name: clips[name].cut(frames[name]) for name in names}
    if cut := [frames[n] for n in names if len(rows[n].starts) > len(clips[n].starts)]:
        which = "Training clips" if max(cut) < max(frames.values()) else "Clips"
        notes.append(f"{which} are cut into rows of {counted(max(cut), 'frame')}.")
    rows = without_copies(rows, notes, "row", spared)  # different clips may share a row
    shapes = _shared_shapes(stores, notes)
    if any("padding_mask" in store.arrays for store in stores.values()) or any(
        (rows[name].lengths < frames[name]).any() for name in names
    ):
        shapes["padding_mask"] = shapes["features"][:2]
        notes.append(
            f"Frames {'of another shape' if patch > 1 else 'that are not square'} and rows that "
            "are short are padded and masked."
        )
    splits = {
        name: {
            key: arrange(rows[name], frames[name], key, shape)
            for key, shape in shapes.items()
            if key == "padding_mask" or key in rows[name].store.arrays
        }
        for name in names
    }
    return splits, facts


def _seen_note(count: int) -> str:
    return (
        f"--data holds {counted(count, 'clip')} of --test-data too. Training sees their frames and "
        "never their masks, so the test scores are not those of new footage."
    )


def _shares_a_file(groups: dict[str, list[ClipSource]]) -> bool:
    train, test = ({source.path.resolve() for source in groups[n]} for n in ("train", "test"))
    return bool(train & test)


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
