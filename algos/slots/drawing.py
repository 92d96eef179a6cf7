"""Frames, labels and boxes as pictures: uint8 arrays that end in `[H, W, 3]`."""

import colorsys
import io
from collections.abc import Iterable, Sequence

import numpy as np

FEWEST_HUES = 6  # so that a label keeps its colour across clips with few objects


def palette(labels: int) -> np.ndarray:
    """`[labels or more, 3]`: black for label 0, then evenly spaced hues."""
    hues = max(labels - 1, FEWEST_HUES)
    colors = [colorsys.hsv_to_rgb(index / hues, 1, 1) for index in range(hues)]
    return as_bytes(np.array([(0, 0, 0), *colors]))


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """RGB bytes from bytes, or from floats in [0, 1], with one channel or three."""
    if pixels.dtype != np.uint8:
        pixels = np.rint(255 * np.nan_to_num(pixels.astype(np.float32)).clip(0, 1)).astype(np.uint8)
    return np.broadcast_to(pixels, (*pixels.shape[:-1], 3))


def overlay(frames: np.ndarray, labels: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """The colours of `labels` `[..., H, W]` over `frames`, which turn grey so as not to clash."""
    grey = as_bytes(frames).mean(-1, keepdims=True)
    return (0.55 * grey + 0.45 * colors[labels]).astype(np.uint8)


def with_boxes(frame: np.ndarray, boxes: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """`frame` with the outline of each of `boxes` `[objects, 4]`, in its label's colour."""
    frame = as_bytes(frame).copy()
    for label, box in enumerate(boxes, 1):
        top, left, bottom, right = np.rint(box * np.tile(frame.shape[:2], 2)).astype(int)
        if bottom > top and right > left:
            frame[[top, bottom - 1], left:right] = colors[label]
            frame[top:bottom, [left, right - 1]] = colors[label]
    return frame


def tile(rows: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """From K rows of frames `[T, H, W, 3]` to one picture, `[K * H, T * W, 3]`."""
    return np.concatenate([np.concatenate(list(row), 1) for row in rows])


def enlarge(pictures: np.ndarray, factor: int) -> np.ndarray:
    return pictures.repeat(factor, -3).repeat(factor, -2)


def encode_gif(frames: Iterable[np.ndarray], frames_per_second: float) -> bytes:
    from PIL import Image

    images = (Image.fromarray(np.ascontiguousarray(frame)) for frame in frames)
    # Viewers slow down a GIF whose frames last under 20 ms.
    duration, file = max(1000 / frames_per_second, 20), io.BytesIO()
    next(images).save(file, "GIF", save_all=True, append_images=images, duration=duration, loop=0)
    return file.getvalue()
