"""A saved run's masks for one clip, as files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from trainalgo.data import VideoOptions, load_videos
from trainalgo.data.errors import counted
from trainalgo.data.files.reading import existing_path
from trainalgo.data.videos.clip import Canvas
from trainalgo.data.videos.generated.splits import BUILT_IN
from trainalgo.data.videos.reader import WholeClip, read_clip
from trainalgo.models import SlotModel

from ..engine.errors import ConfigError, require
from ..runs.result_files import check_replaceable, replacing, write_results
from ..runs.run_info import ClipRecord
from ..runs.trained_run import TrainedRun
from . import drawing, mask_files
from .segmenting import in_slices, prompted, slot_model_of

MASKS, OVERLAY, VIDEO, BOXES = "masks.npy", "overlay.gif", "overlay.mp4", "boxes.csv"
ARRAY_SUFFIXES = (".npy", ".npz")
SMALLEST_SHOWN, LARGEST_SHOWN, USUAL_FRAMES_PER_SECOND = 192, 320, 8.0


def read_as_trained(trained: ClipRecord, data: str, patch: int = 1) -> WholeClip:
    size = max(trained.size)
    if data in BUILT_IN:
        test = load_videos(data, options=VideoOptions(image_size=size, clips=1))["test"]
        arrays = {name: array[0] for name, array in test.items()}
        names = [f"{index:05}" for index in range(len(arrays["features"]))]
        return WholeClip(arrays, None, names, lambda: arrays["features"])
    is_video = Path(data).suffix not in ARRAY_SUFFIXES
    levels = (0, 65535) if trained.predates_levels and is_video else trained.levels
    return read_clip(data, VideoOptions(image_size=size, **trained.reading), levels, patch)


def _check_output(folder: Path, data: str) -> None:
    require(
        not folder.is_file() and folder.suffix not in (".gif", ".npy", ".mp4", ".csv", ".png"),
        f"{folder} names a file. Name a folder, which will get the masks and {OVERLAY}.",
    )
    require(
        folder.resolve() != Path(data).expanduser().resolve(),
        f"{folder} is the clip itself, and the results would be read as part of it. Name another.",
    )
    for name in (MASKS, OVERLAY, VIDEO, BOXES):
        check_replaceable(folder / name)


def _given_prompt(
    boxes: Sequence[float], mask: str | None, frame: np.ndarray, canvas: Canvas, fit: str
) -> dict[str, np.ndarray]:
    """The first frame's "boxes" on the canvas and, from a `mask`, its "segmentations"."""
    from trainalgo.data.videos.formats.images import read_mask
    from trainalgo.data.videos.resizing import ClipResizer

    first = {"features": frame}
    if mask is not None:
        first["segmentations"] = read_mask(
            existing_path(mask, "--mask"), "in --data", frame.shape[:2]
        )
    else:
        require(len(boxes) % 4 == 0, "--boxes takes four numbers an object: ymin xmin ymax xmax.")
        first["boxes"] = given = np.reshape(boxes, (-1, 4)).astype(np.float32)
        require(
            0 <= given.min() <= given.max() <= 1, "--boxes are shares of the sides, from 0 to 1."
        )
        require(
            (given[:, :2] <= given[:, 2:]).all(), "--boxes are ymin xmin ymax xmax, in that order."
        )
    fitted = ClipResizer(str(mask), canvas, fit, None)(first)
    require(fitted["boxes"].any(), f"{mask or '--boxes'} marks no object in what the run sees.")
    return {name: fitted[name] for name in ("boxes", "segmentations") if name in fitted}


def _own_prompt(model: SlotModel, clip: WholeClip, data: str) -> dict[str, np.ndarray]:
    """A conditioned run starts from the clip's own ground truth, as it was scored."""
    has_boxes = "boxes" in clip.arrays and clip.arrays["boxes"][0].any()
    require(
        has_boxes or model.matching or not model.conditioned,
        f"This run starts its slots from the first frame's boxes, and {data} has none there. "
        "Pass --boxes with ymin xmin ymax xmax, from 0 to 1, for each object, or a --mask. Or "
        "train a run that needs no boxes, with --model unconditioned.",
    )
    names = ("boxes", "segmentations") if model.initial == "mask" else ("boxes",)
    return {
        n: clip.arrays[n][0] for n in names if n in clip.arrays and has_boxes * model.conditioned
    }


def _at_own_size(masks: np.ndarray, size: tuple[int, ...], canvas: Canvas, fit: str) -> np.ndarray:
    """Labels of a frame of `size`, from `masks` `[K, H, W]` on the canvas; 0 beyond a crop."""
    from PIL import Image

    from trainalgo.data.videos.resizing import FrameLayout

    layout, labels = FrameLayout(size[0], size[1], canvas, fit), np.zeros(size, np.uint8)
    shown, (height, width) = masks[:, : layout.shown[0], : layout.shown[1]], layout.extent.tolist()
    own = [
        Image.fromarray(mask).resize((width, height), Image.Resampling.BILINEAR) for mask in shown
    ]
    labels[layout.window] = np.array(own).argmax(0)
    return labels


def _write_small(folder: Path, clip: WholeClip, labels: np.ndarray, colors: np.ndarray) -> Any:
    """Writes the files that have the run's frame size, and returns the shape of `labels` there."""
    frames = clip.arrays["features"]
    if (valid := clip.arrays.get("padding_mask")) is not None:  # padding is no part of the clip
        rows, columns = (np.flatnonzero(valid[0].any(axis)) for axis in (1, 0))
        inside = np.s_[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        frames, labels = frames[inside], labels[inside]
    side = max(labels.shape[1:])
    factor, step = -(-SMALLEST_SHOWN // side), -(-side // LARGEST_SHOWN)
    shown = (
        drawing.enlarge(np.hstack([frame, drawing.overlay(frame, mask, colors)]), factor)
        for frame, mask in zip(frames[:, ::step, ::step], labels[:, ::step, ::step], strict=True)
    )
    gif = drawing.encode_gif(shown, clip.frame_rate or USUAL_FRAMES_PER_SECOND)
    with replacing(folder / OVERLAY) as partial:
        partial.write_bytes(gif)
    with replacing(folder / MASKS) as partial:
        np.save(partial, labels)
    return labels.shape


def predict_clip(
    run: TrainedRun,
    data: str,
    folder: str | os.PathLike[str],
    boxes: Sequence[float] = (),
    mask: str | None = None,
) -> list[str]:
    """Writes the clip's masks, overlays and boxes into `folder`, and returns notes for the user."""
    import pandas as pd

    if (trained := run.info.clips) is None:
        raise ConfigError(f"{run.logdir} is not a slot run, so it cannot segment clips.")
    folder, fit = Path(folder).expanduser(), trained.reading.get("fit", "pad")
    _check_output(folder, data)
    (model, variables), is_given = slot_model_of(run), bool(boxes or mask)
    require(not (boxes and mask), "Give either --boxes or --mask.")
    require(
        model.conditioned or model.matching or not is_given,
        f"This run starts from no boxes; leave out --{'mask' if mask else 'boxes'}.",
    )
    patch = model.backbone.patch_size if model.backbone else 1
    clip = read_as_trained(trained, data, patch)
    for name in clip.names:
        check_replaceable(folder / f"{name}.png")
    video, first = clip.arrays["features"], next(iter(clip.own_frames()))
    canvas = Canvas(video.shape[1], video.shape[2], patch)
    if is_given:
        prompt = _given_prompt(boxes, mask, first, canvas, fit)
    else:
        prompt = _own_prompt(model, clip, data)
    model = prompted(model, prompt.get("boxes"), prompt.get("segmentations"))
    arrays: dict[str, Any] = {
        n: clip.arrays[n][None] for n in ("features", "padding_mask") if n in clip.arrays
    }
    arrays |= {name: array[None, None] for name, array in prompt.items()}
    slices = in_slices(model, variables, arrays, ("masks",))
    each: Iterator[np.ndarray] = (masks for out in slices for masks in out["masks"][0])

    small, rows, colors = np.empty(video.shape[:3], np.uint8), [], None
    with ExitStack() as stack:
        append = None
        if mask_files.can_write_video():
            rate = clip.frame_rate or USUAL_FRAMES_PER_SECOND
            append = stack.enter_context(
                mask_files.video_writer(folder / VIDEO, first.shape[:2], rate)
            )
        for index, (frame, masks) in enumerate(zip(clip.own_frames(), each, strict=True)):
            colors, name = drawing.palette(len(masks)), clip.names[index]
            small[index] = masks.argmax(0)
            labels = _at_own_size(masks, frame.shape[:2], canvas, fit)
            mask_files.write_mask(folder / f"{name}.png", labels)
            rows += mask_files.box_rows(name, labels, first=int(model.conditioned))
            if append:
                append(drawing.overlay(frame, labels, colors))
    assert colors is not None
    mask_files.remove_other_masks(folder, clip.names)
    write_results(folder / BOXES, pd.DataFrame(rows, columns=mask_files.BOX_COLUMNS))
    shape = _write_small(folder, clip, small, colors)

    how = f"the first frame's {'mask' if model.initial == 'mask' else 'boxes'}"
    notes = [
        f"Wrote {counted(len(clip.names), 'PNG mask')} of {first.shape[1]}x{first.shape[0]} to "
        f"{folder}, with {BOXES}, {f'{VIDEO}, ' * bool(append)}{OVERLAY} and {MASKS}, of shape "
        f"{shape}.",
        f"The slots start from {how if model.conditioned else 'no prompt'}.",
    ]
    asked = np.flatnonzero(prompt["boxes"].any(1)) + 1 if prompt else ()
    if lost := sorted({*map(int, asked)} - {row[1] for row in rows}):
        notes.append(
            f"No pixel went to the objects {lost}, which may be too small. Train with a larger "
            "--image-size."
        )
    if not append:
        notes.append(f"With PyAV, from pip install av, there would be an {VIDEO} too.")
    if (step := trained.reading.get("frame_step", 1)) > 1:
        notes.append(f"As in training, one frame in {step} is read: mask t is frame {step} * t.")
    return notes
