"""Deep images, which have more than 8 bits a channel, and their black and white levels."""

import math
import os
import re

import numpy as np
from PIL import Image, ImageFile, ImageOps

from ..errors import DataError

Levels = tuple[float, float]  # the values that stand for black and white
SIGNED = (-1, 1)
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
OVERSHOOT = 0.1  # how far interpolation and noise may take floats outside 0 to 1
NARROW = 1 / 8  # a range below this share of its top, such as a thermal camera's, is stretched


def levels_of(low: float, high: float) -> Levels:
    """The levels of a data set with values from `low` to `high`; usually the fewest bits for it."""
    if low >= -OVERSHOOT and NARROW <= high <= 1 + OVERSHOOT:
        return 0, 1
    if -1 - OVERSHOOT <= low < -OVERSHOOT and high <= 1 + OVERSHOOT:
        return SIGNED
    if low < high and (low < 0 or high < 1 or high - low < NARROW * high):
        return low, high
    return 0, 2 ** max(math.ceil(high).bit_length(), 8) - 1


def _rawmode(tile: "ImageFile._Tile") -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def is_deep(image: Image.Image) -> bool:
    """Whether an image has more than 8 bits a channel. Call this before the image is loaded."""
    if is_deep_grey(image):
        return True
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    return bool(tiles and DEEP_COLOUR.fullmatch(_rawmode(tiles[0])))


def _low_bytes(image: ImageFile.ImageFile) -> np.ndarray | None:
    """The low byte of each 16-bit colour, uint8 `[H, W, C]`, or None if the file has none.

    Pillow keeps only the high byte, so the file is read again with its byte order swapped.
    """
    if image.format not in ("PNG", "TIFF") or getattr(image, "is_animated", False):
        return None
    if (image.tile and not is_deep(image)) or not os.path.isfile(image.filename):
        return None
    with Image.open(image.filename, formats=[image.format]) as twin:
        if not is_deep(twin) or twin.mode != image.mode:
            return None
        for index, tile in enumerate(twin.tile):
            mode = _rawmode(tile)[:-1] + ("L" if _rawmode(tile).endswith("B") else "B")
            arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            twin.tile[index] = tile._replace(args=arguments)
        return np.asarray(ImageOps.exif_transpose(twin))


def deep_pixels(image: Image.Image, name: object) -> np.ndarray | None:
    """Upright float32 `[H, W, 1 or 3]` in the file's own values, or None if it has 8 bits.

    A fourth channel, if there is one, is the opacity from 0 to 1.
    """
    if is_deep_grey(image):
        pixels = np.asarray(ImageOps.exif_transpose(image)).astype(np.float32)[..., None]
        if not np.isfinite(pixels).all():
            raise DataError(f"{name} has pixels that are NaN or infinite; fill them in.")
        return pixels
    if not isinstance(image, ImageFile.ImageFile) or (low := _low_bytes(image)) is None:
        return None
    pixels = np.asarray(ImageOps.exif_transpose(image), np.float32) * 256
    if pixels.shape != low.shape:  # the image was resized after it was opened
        return None
    pixels += low
    pixels[..., 3:] /= 65535
    return pixels


def scaled(pixels: np.ndarray, levels: Levels, background: float, name: object) -> np.ndarray:
    """Scales `deep_pixels` so that black is 0 and white is 1, and lays them on `background`."""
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
    """The levels of a deep image given to a run that was trained on 8 bits, if they are clear."""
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
