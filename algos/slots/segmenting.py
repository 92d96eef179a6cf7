"""Applying a trained slot model to clips of any length, a few frames at a time."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.models import SlotModel
from trainalgo.models._slots.matching import key_frames

from ..engine.errors import require
from ..engine.options import check_count
from ..engine.step.trees import Tree, to_host
from ..engine.tracing.compiling import PlatformJit
from .clips import check_clips
from .patches import PATCHES, cached_patches

SLICE_FRAMES, CLIPS_AT_ONCE = 6, 8


@functools.partial(PlatformJit, static_argnums=0)
def _start(model: SlotModel, variables: Tree, key: jax.Array, inputs: dict[str, Any]) -> Any:
    return model.apply(variables, **inputs, rngs={"slots": key}, method="start")


@functools.partial(PlatformJit, static_argnums=(0, 1))
def _advance(
    model: SlotModel, names: tuple[str, ...], variables: Tree, carry: Any, inputs: dict[str, Any]
) -> tuple[Any, dict[str, jax.Array]]:
    out: Any = model.apply(variables, **inputs, carry=carry)
    return out["carry"], {name: out[name] for name in names}


def slot_model_of(source: Any) -> tuple[SlotModel, Tree]:
    """The model and variables of an algorithm or a loaded run."""
    bound = source.trained_model() if hasattr(source, "trained_model") else source
    require(
        isinstance(bound, SlotModel) and bound.scope is not None,
        "Segmenting needs a SlotAttentionTraining, or what load_run returns for one; got a "
        f"{type(bound).__name__}.",
    )
    return bound.unbind()


def prompted(model: SlotModel, boxes: Any, mask: Any) -> SlotModel:
    """`model`; or, as a matching one starts from any prompt or none, that for the one given."""
    if not model.matching:
        return model
    if boxes is None and mask is None:
        return model.clone(initial="parts", slots=model.found_slots)
    return model.clone(initial="boxes" if mask is None else "mask", slots=None)


def in_slices(
    model: SlotModel,
    variables: Tree,
    arrays: Mapping[str, Any],
    names: tuple[str, ...],
    seed: int = 0,
    frames: int = SLICE_FRAMES,
) -> Iterator[dict[str, np.ndarray]]:
    """The outputs called `names`, for one slice of `frames` after another.

    Only one slice of `arrays`, each `[clips, T, ...]`, is read and on the device at a time.
    """
    video, variables = arrays["features"], jax.tree.map(jnp.asarray, variables)
    valid = arrays.get("padding_mask", np.broadcast_to(True, video.shape[:4]))
    clips = {"video": video, "padding_mask": valid}
    if model.backbone is not None:
        clips[PATCHES] = cached_patches(model.backbone, variables["params"]["backbone"], video)
    rows, times = np.arange(len(video))[:, None], np.zeros((len(video), 1), int)
    if model.initial == "parts":
        times = np.asarray(key_frames(valid.any((2, 3)).sum(1), video.shape[1]))
    opening = {name: array[rows, times] for name, array in clips.items()}
    if model.conditioned:
        opening["boxes"] = np.asarray(arrays["boxes"][:, 0], np.float32)
    if model.initial == "mask":
        opening["mask"] = np.asarray(arrays["segmentations"][:, 0], np.int32)
    carry = _start(model, variables, jax.random.key(seed), opening)
    frames = min(frames, video.shape[1])
    for first in range(0, video.shape[1], frames):
        # The last slice is padded to the same shape, so that nothing is compiled again.
        times, count = first + np.arange(frames)[None], min(frames, video.shape[1] - first)
        part = {name: a[rows, times.clip(max=video.shape[1] - 1)] for name, a in clips.items()}
        in_clip = times < video.shape[1]
        part["padding_mask"] = (part["padding_mask"] != 0) & in_clip[..., None, None]
        carry, out = _advance(model, names, variables, carry, part)
        yield {name: to_host(array)[:, :count] for name, array in out.items()}


def segment_videos(
    source: Any,
    videos: Any,
    boxes: Any = None,
    padding_mask: Any = None,
    *,
    mask: Any = None,
    seed: int = 0,
    slice_frames: int = SLICE_FRAMES,
) -> np.ndarray:
    """The slot that each pixel belongs to, uint8 `[clips, T, H, W]`.

    Args:
        source: a `SlotAttentionTraining`, or a run of one from `load_run`.
        videos: `[clips, T, H, W, 3]`, uint8 or floats in [0, 1]. It may be memory-mapped.
        boxes: for a conditioned model, the first frame's, `[clips, objects, 4]`. Box i becomes
            slot i + 1. `MatchingSlots` track boxes or a `mask`, and with neither find the objects.
        padding_mask: `[clips, T, H, W]`, true for real pixels.
        mask: for `MatchingSlots`, the first frame's labels `[clips, H, W]`, 0 for the background.
        seed: decides random initial slots.
        slice_frames: frames that the device holds at once. The result does not depend on it.
    """
    check_count("slice_frames", slice_frames)
    model, variables = slot_model_of(source)
    require(mask is None or model.matching, "Only MatchingSlots start from a mask; pass boxes.")
    require(mask is None or boxes is None, "Pass either boxes or a mask.")
    arrays, model = {"features": np.asarray(videos)}, prompted(model, boxes, mask)
    if mask is not None and arrays["features"].ndim == 5:
        shape, mask = arrays["features"].shape[:4], np.asarray(mask)
        wanted = (shape[0], *shape[2:])
        require(
            mask.shape == wanted, f"mask must be the first frame's, {wanted}, not {mask.shape}."
        )
        arrays["segmentations"] = np.broadcast_to(mask[:, None], shape)
        boxes = np.zeros((len(mask), int(np.clip(mask.max(), 1, 255)), 4))  # they give the count
    if padding_mask is not None:
        arrays["padding_mask"] = np.asarray(padding_mask)
    if boxes is not None and arrays["features"].ndim == 5:
        shape = np.shape(boxes)
        require(
            len(shape) == 3, f"boxes must be the first frame's, [clips, objects, 4], not {shape}."
        )
        every_frame = (shape[0], arrays["features"].shape[1], *shape[1:])
        arrays["boxes"] = np.broadcast_to(np.asarray(boxes)[:, None], every_frame)
    check_clips("the input", arrays, model, targets=False)
    labels = np.empty(arrays["features"].shape[:4], np.uint8)
    together = 1 if model.backbone else CLIPS_AT_ONCE
    for row in range(0, len(labels), together):
        rows = slice(row, row + together)
        some = {name: array[rows] for name, array in arrays.items()}
        slices = in_slices(model, variables, some, ("segmentation",), seed + row, slice_frames)
        for index, out in enumerate(slices):
            labels[rows, index * slice_frames : (index + 1) * slice_frames] = out["segmentation"]
    return labels
