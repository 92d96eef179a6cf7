"""A saved run's masks for one clip, as files."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainalgo.data import VideoOptions, load_videos
from trainalgo.data.videos.generated.splits import BUILT_IN
from trainalgo.data.videos.reader import read_clip

from ..engine.errors import ConfigError, require
from ..runs.result_files import check_replaceable, replacing
from ..runs.run_info import ClipRecord
from ..runs.trained_run import TrainedRun
from . import drawing
from .segmenting import segment_videos, slot_model_of

MASKS, OVERLAY = "masks.npy", "overlay.gif"
ARRAY_SUFFIXES = (".npy", ".npz")
SMALLEST_SHOWN, USUAL_FRAMES_PER_SECOND = 192, 8.0


def read_as_trained(trained: ClipRecord, data: str) -> tuple[dict[str, np.ndarray], float | None]:
    """The arrays `[T, ...]` of the clip at `data`, and its frames per second if they are known."""
    size = max(trained.size)
    if data in BUILT_IN:
        test = load_videos(data, options=VideoOptions(image_size=size, clips=1))["test"]
        return {name: array[0] for name, array in test.items()}, None
    is_video = Path(data).suffix not in ARRAY_SUFFIXES
    levels = (0, 65535) if trained.predates_levels and is_video else trained.levels
    return read_clip(data, VideoOptions(image_size=size, **trained.reading), levels)


def _check_output(folder: Path, data: str) -> None:
    require(
        not folder.is_file() and folder.suffix not in (".gif", ".npy", ".mp4", ".csv"),
        f"{folder} names a file. Name a folder, which will get {MASKS} and {OVERLAY}.",
    )
    require(
        folder.resolve() != Path(data).expanduser().resolve(),
        f"{folder} is the clip itself, and the results would be read as part of it. Name another.",
    )
    for name in (MASKS, OVERLAY):
        check_replaceable(folder / name)


def _first_boxes(
    clip: dict[str, np.ndarray], given: Sequence[float], fit: str, data: str
) -> np.ndarray:
    """`[objects, 4]` within the square frame. `given` are shares of the clip's own sides."""
    if not given:
        require(
            "boxes" in clip and clip["boxes"][0].any(),
            f"This run starts its slots from the first frame's boxes, and {data} has none there. "
            "Pass --boxes with ymin xmin ymax xmax, from 0 to 1, for each object. Or train a run "
            "that needs no boxes, with --model unconditioned.",
        )
        return clip["boxes"][0]
    require(fit != "crop", "This run crops its clips, so save the boxes with the clip in an .npz.")
    require(len(given) % 4 == 0, "--boxes takes four numbers an object: ymin xmin ymax xmax.")
    boxes = np.reshape(given, (-1, 4)).astype(np.float32)
    require(0 <= boxes.min() <= boxes.max() <= 1, "--boxes are shares of the sides, from 0 to 1.")
    if "padding_mask" not in clip:
        return boxes
    filled = [clip["padding_mask"][0].any(axis).mean() for axis in (1, 0)]
    return boxes * np.tile(filled, 2).astype(np.float32)


def predict_clip(
    run: TrainedRun, data: str, folder: str | os.PathLike[str], boxes: Sequence[float] = ()
) -> list[str]:
    """Writes `masks.npy`, uint8 `[T, H, W]`, and `overlay.gif`, and returns notes for the user."""
    if (trained := run.info.clips) is None:
        raise ConfigError(f"{run.logdir} is not a slot run, so it cannot segment clips.")
    folder, reading = Path(folder).expanduser(), trained.reading
    _check_output(folder, data)
    model, _ = slot_model_of(run)
    require(model.conditioned or not boxes, "This run starts from no boxes; leave out --boxes.")
    clip, rate = read_as_trained(trained, data)
    frames, valid, first = clip["features"], clip.get("padding_mask"), None
    if model.conditioned:
        first = _first_boxes(clip, boxes, reading.get("fit", "pad"), data)[None]
    labels = segment_videos(run, frames[None], first, None if valid is None else valid[None])[0]
    if valid is not None:  # the padding that made the frames square is no part of the clip
        rows, columns = (np.flatnonzero(valid[0].any(axis)) for axis in (1, 0))
        inside = np.s_[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        frames, labels = frames[inside], labels[inside]

    colors = drawing.palette(int(labels.max()) + 1)
    factor = -(-SMALLEST_SHOWN // max(labels.shape[1:]))
    shown = (
        drawing.enlarge(np.hstack([frame, drawing.overlay(frame, mask, colors)]), factor)
        for frame, mask in zip(frames, labels, strict=True)
    )
    gif = drawing.encode_gif(shown, rate or USUAL_FRAMES_PER_SECOND)
    with replacing(folder / OVERLAY) as partial:
        partial.write_bytes(gif)
    with replacing(folder / MASKS) as partial:
        np.save(partial, labels)
    notes = [f"Wrote {folder / MASKS}, of shape {labels.shape}, and {folder / OVERLAY}"]
    if (step := reading.get("frame_step", 1)) > 1:
        notes.insert(0, f"As in training, one frame in {step} is read: mask t is frame {step} * t.")
    return notes
