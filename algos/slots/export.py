"""A saved run's masks for one clip, as files."""

import os
from pathlib import Path

import numpy as np

from trainalgo.algos.engine.errors import require
from trainalgo.algos.slots import drawing
from trainalgo.algos.slots.segmenting import MEMORY_KEY, segment_videos, slot_model_of
from trainalgo.algos.trained_run import TrainedRun
from trainalgo.data import VideoOptions, load_videos
from trainalgo.data.video_built_in import BUILT_IN
from trainalgo.data.videos import read_clip

SMALLEST_SHOWN, USUAL_FRAMES_PER_SECOND = 192, 8.0


def _read(run: TrainedRun, data: str) -> tuple[dict[str, np.ndarray], float | None]:
    """The clip, sized as the run's own were."""
    size = max(run.memory[MEMORY_KEY]["size"])
    if data in BUILT_IN:
        test = load_videos(data, options=VideoOptions(size=size, clips=1))["test"]
        return {name: array[0] for name, array in test.items()}, None
    return read_clip(data, VideoOptions(size=size, **run.memory.get("reading", {})))


def export_masks(run: TrainedRun, data: str, folder: str | os.PathLike[str]) -> list[Path]:
    """Writes `masks.npy`, uint8 `[T, H, W]`, and `overlay.gif`, and returns their paths."""
    folder = Path(folder)
    require(
        not folder.is_file(),
        f"{folder} is a file. Name a folder, which will get masks.npy and overlay.gif.",
    )
    model, _ = slot_model_of(run)
    clip, rate = _read(run, data)
    require(
        "boxes" in clip or not model.conditioned,
        f"This run starts its slots from the first frame's boxes, and {data} has none. Save the "
        "clip as an .npz with 'features' [T, H, W, 3] and 'boxes' [T, objects, 4], as (ymin, xmin, "
        "ymax, xmax) in [0, 1], of which only the first frame's are read. Or train a run that "
        "needs no boxes, with --model unconditioned.",
    )
    frames, valid = clip["features"], clip.get("padding_mask")
    boxes = clip["boxes"][None, 0] if model.conditioned else None
    labels = segment_videos(run, frames[None], boxes, None if valid is None else valid[None])[0]
    if valid is not None:  # the padding that made the frames square is no part of the clip
        rows, columns = (np.flatnonzero(valid[0].any(axis)) for axis in (1, 0))
        inside = np.s_[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        frames, labels = frames[inside], labels[inside]

    colors, factor = (
        drawing.palette(int(labels.max()) + 1),
        -(-SMALLEST_SHOWN // max(labels.shape[1:])),
    )
    shown = (
        drawing.enlarge(np.hstack([frame, drawing.overlay(frame, mask, colors)]), factor)
        for frame, mask in zip(frames, labels, strict=True)
    )
    gif = drawing.encode_gif(shown, rate or USUAL_FRAMES_PER_SECOND)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "masks.npy", labels)
    (folder / "overlay.gif").write_bytes(gif)
    return [folder / "masks.npy", folder / "overlay.gif"]
