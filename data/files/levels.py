"""Pixels of more than 8 bits, and which of their values stand for black and white."""

import math
import os
import re
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..errors import DataError

Levels = tuple[float, float]  # black and white
SIGNED = (-1, 1)
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
OVERSHOOT = 0.1  # of interpolation and noise, in floats from 0 to 1
NARROW = 1 / 8  # of the brightest value, as the range of a thermal camera is


def levels_of(low: float, high: float) -> Levels:
    """For a data set with values from `low` to `high`: the fewest bits that hold them."""
    if low >= -OVERSHOOT and NARROW <= high <= 1 + OVERSHOOT:
        return 0, 1
    if -1 - OVERSHOOT <= low < -OVERSHOOT and high <= 1 + OVERSHOOT:
        return SIGNED
    if low < high and (low < 0 or high < 1 or high - low < NARROW * high):
        return low, high
    return 0, 2 ** max(math.ceil(high).bit_length(), 8) - 1


def _rawmode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def is_deep(image: Any) -> bool:
    """By its header, before it is loaded."""
    if image.mode == "F" or image.mode.startswith("I"):
        return True
    tiles = image.tile if image.format in ("PNG", "TIFF") else None
    return bool(tiles and DEEP_COLOUR.fullmatch(_rawmode(tiles[0])))


def _low_bytes(image: Any) -> np.ndarray | None:
    """Pillow keeps the high byte of a 16-bit colour, and the low one if told the other order."""
    if image.format not in ("PNG", "TIFF") or getattr(image, "is_animated", False):
        return None
    if (image.tile and not is_deep(image)) or not os.path.isfile(image.filename):
        return None
    with Image.open(image.filename, formats=[image.format]) as twin:
        if not is_deep(twin) or twin.mode != image.mode:
            return None
        for index, tile in enumerate(twin.tile):
            mode = _rawmode(tile)[:-1] + ("L" if _rawmode(tile).endswith("B") else "B")
            arguments = (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode
            twin.tile[index] = tile._replace(args=arguments)
        return np.asarray(ImageOps.exif_transpose(twin))


def deep_pixels(image: Image.Image, name: object) -> np.ndarray | None:
    """Upright float32 `[H, W, 1 or 3]` in the file's own values, or None if it has 8 bits.

    A fourth channel, if there is one, is the opacity from 0 to 1.
    """
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(ImageOps.exif_transpose(image)).astype(np.float32)[..., None]
        if not np.isfinite(pixels).all():
            raise DataError(f"{name} has pixels that are NaN or infinite; fill them in.")
        return pixels
    if (low := _low_bytes(image)) is None:
        return None
    pixels = np.asarray(ImageOps.exif_transpose(image), np.float32) * 256
    if pixels.shape != low.shape:  # it was resized after it was opened
        return None
    pixels += low
    pixels[..., 3:] /= 65535
    return pixels


def scaled(pixels: np.ndarray, levels: Levels, background: float, name: object) -> np.ndarray:
    """`deep_pixels` with black at 0 and white at 1, laid on `background`."""
    black, white = levels
    shades = (pixels[..., :3] - np.float32(black)) / np.float32(white - black)
    if (np.abs(shades - 0.5) > 1.5).mean() > 0.5:
        raise DataError(
            f"{name} has values from {pixels[..., :3].min():g} to {pixels[..., :3].max():g}, but "
            f"those of the training images go from {black:g} to {white:g}. Save it on their scale."
        )
    if pixels.shape[-1] == 4:
        shades = shades * pixels[..., 3:] + np.float32(background) * (1 - pixels[..., 3:])
    return shades


def evident_levels(pixels: np.ndarray, image: Image.Image, name: object) -> Levels:
    """For one deep image among those of 8 bits, where no data set gives it a scale."""
    low, high = float(pixels[..., :3].min()), float(pixels[..., :3].max())
    if image.mode == "F" and low >= -OVERSHOOT and high <= 1 + OVERSHOOT:
        return 0, 1
    if image.mode in ("I", "F") and low >= 0 and high <= 255:
        return 0, 255
    if low >= 0 and (high == 0 or 2**14 <= high < 2**16):  # beyond any 14-bit camera
        return 0, 65535
    raise DataError(
        f"{name} has values from {low:g} to {high:g}, but the training images have 8 bits, so it "
        "is not known which value is white. Save it with 8 bits."
    )
