"""TFRecord files of two families of published data sets.

Kubric's MOVi videos are read as TensorFlow Datasets stores them. DeepMind's multi-object stills are
Tetrominoes, CLEVR, Objects Room and Multi-dSprites.
"""

import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...errors import DataError, listing
from ...files.reading import decoding
from ...files.tfrecords import Example, read_examples
from ..clip import MAX_LABEL, Clip, Frame, Notes, check_frames
from .images import open_image

MOVI_FRAME_RATE = 12.0
# A multi-object record states neither its shape nor its data set; the image's size tells both.
SHAPES = {math.prod(s): s for s in ((35, 35, 3), (240, 320, 3), (64, 64, 3), (64, 64, 1))}
CLEVR_CROP = np.s_[29:221, 64:256]
CLEVR_SIZE = 128


def read_records(path: Path, max_objects: int | None, notes: Notes) -> Iterator[Clip]:
    """A clip for each record, but for multi-object scenes with more than `max_objects` objects."""
    example = None
    for example in read_examples(path):
        if "video" in example:
            notes.setdefault("MOVi", "Read the records as MOVi.")
            yield Clip(example.name, _movi_frames(example), MOVI_FRAME_RATE)
        elif "image" not in example or "mask" not in example:
            raise DataError(
                f"{example.name} has the features {listing(example) or 'none'}, but MOVi has "
                "'video', and the multi-object sets 'image' and 'mask'. Convert it to .npz."
            )
        elif clip := _multi_object_clip(example, max_objects, notes):
            yield clip
    if example is None:
        raise DataError(f"{path} is empty; download it again, or remove it.")


def _movi_frames(example: Example) -> Iterator[Frame]:
    """The frames of a record, with whichever of masks, boxes, backward flow and depth it has."""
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


def _multi_object_clip(example: Example, max_objects: int | None, notes: Notes) -> Clip | None:
    """A scene as a clip of one frame, or None if it has more than `max_objects` objects."""
    with decoding(example.name, "a multi-object scene"):
        image, masks = example.octets("image"), example.octets("mask")
        visible = example.floats("visibility") if "visibility" in example else None
    shape = SHAPES.get(image.size)
    if shape is None or not masks.size or masks.size % (shape[0] * shape[1]):
        raise DataError(
            f"{example.name} has an image of {image.size:,} bytes and masks of {masks.size:,}, "
            "unlike Tetrominoes, CLEVR, Objects Room and Multi-dSprites. Convert it to .npz."
        )
    height, width, channels = shape
    name = {35: "Tetrominoes", 240: "CLEVR"}.get(height)
    name = name or ("Objects Room" if visible is None else "Multi-dSprites")
    image = image.reshape(shape).repeat(3 // channels, -1)
    if name == "Multi-dSprites":
        masks = np.moveaxis(masks.reshape(height, width, -1), -1, 0)
    else:
        masks = masks.reshape(-1, height, width)
    remark = ""
    if name == "CLEVR":
        image, masks = image[CLEVR_CROP], masks[:, *CLEVR_CROP]
        remark = ", cropped to the central 192x192 pixels"
    elif name == "Objects Room":
        remark = "; label 0 is the sky, and the floor and walls count as objects 1 to 3"
    notes.setdefault(name, f"Read the records as {name}{remark}.")

    labels = masks.argmax(0)
    objects = labels.max() if visible is None else np.count_nonzero(visible[1:])
    if max_objects is not None and objects > max_objects:
        notes.setdefault("crowded", f"Left out the scenes with more than {max_objects} objects.")
        return None
    frame = {"features": image, "segmentations": labels}
    return Clip(example.name, [frame], usual_size=CLEVR_SIZE if name == "CLEVR" else None)
