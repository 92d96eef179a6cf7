"""Frames beside their masks, and the pixels of each slot."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..display.figures import new_figure
from ..engine.options import check_count
from ..slots import drawing
from ..slots.clips import ARRAYS, check_clips
from ..slots.segmenting import SLICE_FRAMES, in_slices, slot_model_of
from .splits import rows_to_show

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_COLUMNS, TILE_INCHES, WHITE = 12, 0.55, 255


def plot_slots(
    source: Any, split: Any = None, *, clips: int | None = None, frames: int = 4
) -> "Figure":
    """The first clips side by side: frames, reconstruction, masks, and the pixels of each slot.

    Args:
        source: a `SlotAttentionTraining`, or a run of one from `load_run`.
        split: the name of one of the algorithm's splits, a dict like one, or videos
            `[clips, T, H, W, 3]`. Default: "validation", or "train" if there is none.
        clips: how many. Default: as many as fill twelve columns.
        frames: of each clip, evenly spaced from its first to its last.
    """
    check_count("clips", clips, optional=True)
    check_count("frames", frames)
    model, variables = slot_model_of(source)
    given, _ = rows_to_show(source, split)
    check_clips("the split", given, model, targets=False)
    length = given["features"].shape[1]
    frames = min(frames, length)
    times = np.linspace(0, length - 1, frames).round().astype(int)
    clips = clips or max(USUAL_COLUMNS // frames, 1)
    arrays = {name: np.asarray(given[name][:clips]) for name in ARRAYS if name in given}

    names = ("segmentation", "masks", *(["rgb"] if "rgb" in model.targets else []))
    parts = []
    for index, part in enumerate(in_slices(model, variables, arrays, names)):
        here = times[times // SLICE_FRAMES == index] % SLICE_FRAMES
        parts.append({name: array[:, here] for name, array in part.items()})
    out = {name: np.concatenate([part[name] for part in parts], 1) for name in names}
    strips = _strips({name: array[:, times] for name, array in arrays.items()}, out)

    pictures = np.stack(list(strips.values()), 1)  # [clips, strips, frames, H, W, 3]
    tall, wide = pictures.shape[3:5]
    gap = max(tall // 24, 1)
    pictures = np.pad(pictures, [*[(0, 0)] * 3, (0, gap), (0, gap), (0, 0)], constant_values=WHITE)
    height = TILE_INCHES * len(strips) * tall / wide + 0.2
    width = TILE_INCHES * frames + 1.2 / len(pictures) + 0.05
    figure, panels = new_figure(1, len(pictures), width, height)
    for panel, clip in zip(panels, pictures, strict=True):
        panel.imshow(drawing.tile(clip), interpolation="nearest")
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
    panels[0].set_yticks((np.arange(len(strips)) + 0.5) * (tall + gap), list(strips))
    panels[0].tick_params(length=0)
    return figure


def _strips(clips: dict[str, np.ndarray], out: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Pictures `[clips, frames, H, W, 3]`, by their label."""
    frames, slots = drawing.as_bytes(clips["features"]), out["masks"].shape[2]
    colors = drawing.palette(max(slots, int(np.max(clips.get("segmentations", 0))) + 1))
    strips = {"frames": frames}
    if "rgb" in out:
        strips["reconstruction"] = drawing.as_bytes(out["rgb"])
    if "segmentations" in clips:
        strips["true masks"] = colors[clips["segmentations"].astype(np.uint8)]
    strips["predicted masks"] = colors[out["segmentation"]]
    for slot in range(slots):
        mask = out["masks"][:, :, slot, ..., None]
        strips[f"slot {slot}"] = drawing.as_bytes(mask * frames / 255 + (1 - mask) * 0.85)
    valid = np.asarray(clips.get("padding_mask", True), bool)[..., None]
    return {name: np.where(valid, strip, np.uint8(WHITE)) for name, strip in strips.items()}
