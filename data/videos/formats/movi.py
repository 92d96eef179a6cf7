"""Kubric's MOVi videos, as TensorFlow Datasets stores them."""

import io
from collections.abc import Iterator

import numpy as np

from ...files.reading import decoding
from ...files.tfrecords import Example
from ..clip import MAX_LABEL, Clip, Frame, check_frames
from .images import open_image

FRAME_RATE = 12.0


def movi_clip(example: Example) -> Clip:
    """The frames of a record, with whichever of masks, boxes, backward flow and depth it has."""
    return Clip(example.name, _frames(example), FRAME_RATE)


def _frames(example: Example) -> Iterator[Frame]:
    with decoding(example.name, "a MOVi video"):
        pictures = {
            key: example.strings(key)
            for key in ("video", "segmentations", "depth")
            if key in example
        }
        count = len(pictures["video"])
        check_frames(example.name, count)
        if not count or any(len(each) != count for each in pictures.values()):
            found = ", ".join(f"{len(each)} of {key}" for key, each in pictures.items())
            raise ValueError(f"its frames are {found}")
        boxes = flow = None
        if "instances/bboxes/ragged_flat_values" in example:
            boxes = _boxes(example, count)
        if "backward_flow" in example:
            flow = _dequantise(example, "backward_flow", example.integers("backward_flow"))
            flow = flow.reshape(count, -1)

        for index in range(count):
            decoded = {key: _decode(each[index], example.name) for key, each in pictures.items()}
            video = decoded.pop("video")
            sides = video.shape[:2]
            if video.shape[2:] != (3,) or any(each.shape != sides for each in decoded.values()):
                raise ValueError(f"the pictures of frame {index} do not fit each other")
            frame = {"features": video, **decoded}
            if "depth" in frame:
                frame["depth"] = _dequantise(example, "depth", frame["depth"])
            if flow is not None:
                frame["flow"] = flow[index].reshape(*sides, 2)
            if boxes is not None:
                frame["boxes"] = boxes[index]
            yield frame


def _decode(content: bytes, name: str) -> np.ndarray:
    with open_image(io.BytesIO(content), name) as image:
        return np.asarray(image)


def _dequantise(example: Example, key: str, values: np.ndarray) -> np.ndarray:
    """Maps 16-bit `values` onto the range that the record stores for `key`."""
    low, high = limits = example.floats(f"metadata/{key}_range")
    if not np.isfinite(limits).all():
        raise ValueError(f"its {key} ranges from {low} to {high}")
    return low + (high - low) * (values.astype(np.float32) / 65535)


def _boxes(example: Example, count: int) -> np.ndarray:
    """The boxes `[frames, instances, 4]`, from each instance's list of the frames that show it."""
    lengths = example.integers("instances/bboxes/ragged_row_lengths_0")
    corners = example.floats("instances/bboxes/ragged_flat_values").reshape(-1, 4)
    frames = example.integers("instances/bbox_frames/ragged_flat_values")
    if len(lengths) > MAX_LABEL or not lengths.sum() == len(corners) == len(frames):
        raise ValueError("its boxes do not match its instances")
    if ((frames < 0) | (frames >= count)).any() or not np.isfinite(corners).all():
        raise ValueError("a box lies outside the video")
    boxes = np.zeros((count, len(lengths), 4), np.float32)
    boxes[frames, np.repeat(np.arange(len(lengths)), lengths)] = corners
    return boxes
