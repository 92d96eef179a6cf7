"""Clips and stills, with whatever ground truth they have, as a `Dataset` or one at a time."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from ..dataset import Dataset
from ..errors import DataError, counted
from ..files.reading import existing_path
from ..split import rows_in
from .generated.splits import BUILT_IN, generate_splits
from .options import VideoOptions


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
        from .splits import read_splits  # imports Pillow

        path = existing_path(data, "--data", BUILT_IN)
        test_path = None if test_data is None else existing_path(test_data, "--test-data")
        splits, levels = read_splits(path, test_path, seed, options, notes)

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
    from .decoded_clips import decode
    from .discovery import find_sources

    sources = find_sources(existing_path(path, "--data"), {})
    if len(sources) > 1:
        raise DataError(f"{path} holds several clips; name one, such as {sources[0].path}.")
    store = decode(sources, replace(options, clips=2), (levels[0], levels[1]) if levels else None)
    if len(store.lengths) > 1:
        raise DataError(f"{path} holds several clips; name one, saved in a file of its own.")
    return dict(store.arrays), store.frame_rate
