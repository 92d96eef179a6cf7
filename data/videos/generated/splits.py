"""The generated video sets, as three splits."""

import numpy as np

from ...errors import DataError
from ...split import Batch
from ..options import VideoOptions
from . import sprites, tetrominoes

BUILT_IN = {"sprites": sprites, "tetrominoes": tetrominoes}
HELD_OUT_CLIPS = 256
MAX_BYTES = 16 << 30
# Every run is scored on the same clips, which no run trains on: training seeds start above these.
HELD_OUT_SEEDS = {"validation": 0, "test": 1}


def generate_splits(name: str, seed: int, options: VideoOptions) -> dict[str, Batch]:
    """The arrays of each split of the generator `name`."""
    if options.frame_step != 1:
        raise DataError(f"--frame-step applies to files, not to the built-in {name!r}; omit it.")
    generator = BUILT_IN[name]
    clips = options.clips or generator.DEFAULT_CLIPS
    plan = {"train": (clips, int(seed) + len(HELD_OUT_SEEDS))}
    for split, split_seed in HELD_OUT_SEEDS.items():
        share = getattr(options, f"{split}_share")
        if share != 0:
            rows = min(clips, HELD_OUT_CLIPS) if share is None else max(1, round(share * clips))
            plan[split] = (rows, split_seed)
    try:
        sample = generator.generate(1, seed=0, size=options.image_size, frames=options.frames and 1)
        clip_bytes = sum(array.nbytes for array in sample.values()) * (options.frames or 1)
        if (total := clip_bytes * sum(rows for rows, _ in plan.values())) > MAX_BYTES:
            raise ValueError(
                f"It would take {total / 2**30:,.0f} GiB of memory, and the limit is "
                f"{MAX_BYTES >> 30}. Lower --clips, --image-size or --frames."
            )
        splits = {
            split: generator.generate(
                rows, seed=own_seed, size=options.image_size, frames=options.frames
            )
            for split, (rows, own_seed) in plan.items()
        }
    except ValueError as error:
        raise DataError(f"{name!r} cannot be generated. {error}") from error
    if (objects := options.max_objects) is not None:
        for arrays in splits.values():
            labels, boxes = arrays["segmentations"], arrays["boxes"][:, :, :objects]
            labels[labels > objects] = 0
            arrays["boxes"] = np.pad(boxes, [(0, 0), (0, 0), (0, objects - boxes.shape[2]), (0, 0)])
    return splits
