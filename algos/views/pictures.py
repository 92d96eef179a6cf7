"""A picture of some rows beside their views, for TensorBoard."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from ..engine.step.trees import Batch
from ..engine.tracing.compiling import PlatformJit
from .drawing import Views, draw, in_turn
from .series import lengths_of

ROWS, LINES = 8, 4
PANEL_HEIGHT, PANEL_WIDTH, GAP, SMALLEST_SIDE = 64, 192, 2, 56
INKS = ((31, 119, 180), (255, 127, 14), (44, 160, 44), (214, 39, 40))


def _images(x: np.ndarray, low: float, high: float) -> np.ndarray:
    x = x.reshape(*x.shape[:3], -1)
    x = x if x.shape[3] == 3 else x[..., :1].repeat(3, 3)
    zoom = max(SMALLEST_SIDE // x.shape[1], 1)
    pixels = ((x - low) / (high - low)).clip(0, 1) * 255
    return pixels.round().astype(np.uint8).repeat(zoom, 1).repeat(zoom, 2)


def _curves(x: np.ndarray, lengths: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Each row is drawn to the scale of its `clean` self."""
    from PIL import Image, ImageDraw

    panels = []
    for row, length, whole in zip(x, lengths, clean, strict=True):
        panel = Image.new("RGB", (PANEL_WIDTH, PANEL_HEIGHT), "white")
        heights = 0.9 - 0.8 * (row[:length] - whole.min()) / (np.ptp(whole) or 1)
        across = np.arange(length) * PANEL_WIDTH / len(row)
        for channel, ink in zip(heights.reshape(length, -1).T, INKS, strict=False):
            points = np.stack([across, channel * PANEL_HEIGHT], 1)
            ImageDraw.Draw(panel).line(points.ravel().tolist(), ink)
        panels.append(np.asarray(panel))
    return np.stack(panels)


def picture_of(views: Views, split: Batch, as_images: bool) -> np.ndarray:
    """Uint8 `[height, width, 3]`: some rows of `split`, above a line for each of several views."""
    rows = np.unique(np.linspace(0, len(split["features"]) - 1, ROWS).astype(int))
    batch = {name: array[rows] for name, array in split.items()}
    one, turns = PlatformJit(functools.partial(draw, views), static_argnums=2), len(in_turn(views))
    drawn = [one(jax.random.key(line), batch, line % turns) for line in range(LINES)]
    return _contact_sheet([batch, *drawn], as_images)


def _contact_sheet(batches: Sequence[Batch], as_images: bool) -> np.ndarray:
    arrays = [np.asarray(batch["features"], np.float32) for batch in batches]
    if as_images:
        low, high = min(arrays[0].min(), 0), max(arrays[0].max(), 1)
        lines = [_images(x, low, high) for x in arrays]
    else:
        lengths = [np.asarray(lengths_of(batch)).clip(1) for batch in batches]
        lines = [_curves(*pair, arrays[0]) for pair in zip(arrays, lengths, strict=True)]
    height, width = (max(line.shape[axis] for line in lines) + GAP for axis in (1, 2))
    sheet = np.full((len(lines), height, len(lines[0]), width, 3), 160, np.uint8)
    for cells, line in zip(sheet, lines, strict=True):
        cells[: line.shape[1], :, : line.shape[2]] = line.swapaxes(0, 1)
    return sheet.reshape(len(lines) * height, -1, 3)
