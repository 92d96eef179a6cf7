"""Seeded videos of sprites that move, bounce and hide one another, with their ground truth."""

import numpy as np

from ..flow import flow_to_rgb

DEFAULT_CLIPS = 4096
DEFAULT_SIZE, DEFAULT_FRAMES, SMALLEST_SIZE = 32, 6, 8
FEWEST_OBJECTS, MOST_OBJECTS = 2, 4
# So few colours that objects often share one, and grouping by colour does not solve the task.
COLORS = np.array([(230, 60, 50), (60, 200, 80), (70, 110, 245), (240, 210, 60)], np.uint8)
# As shares of the side: the radius of a disc of the sprite's area, and the move in one frame.
RADII, SPEEDS = (0.11, 0.17), (0.015, 0.045)
BACKGROUND_DEPTH = 2.0 * MOST_OBJECTS
PIXELS_AT_ONCE = 1 << 20


def boxes_of(segmentations: np.ndarray, objects: int) -> np.ndarray:
    """From labels `[..., H, W]` to `[..., objects, 4]`: (ymin, xmin, ymax, xmax) in [0, 1].

    Box i bounds the visible pixels of label i + 1, and is zero if there are none.
    """
    masks = segmentations[..., None, :, :] == np.arange(1, objects + 1)[:, None, None]
    rows, columns = masks.any(-1), masks.any(-2)
    first = [line.argmax(-1) / line.shape[-1] for line in (rows, columns)]
    last = [1 - line[..., ::-1].argmax(-1) / line.shape[-1] for line in (rows, columns)]
    return (np.stack(first + last, -1) * rows.any(-1, keepdims=True)).astype(np.float32)


def _paths(random: np.random.RandomState, radius: np.ndarray, frames: int) -> np.ndarray:
    """Centres `[clips, 1 + frames, objects, 2]` in [0, 1], from one frame before the first."""
    margin = radius[..., None]
    start = random.uniform(margin, 1 - margin, (*radius.shape, 2))
    # Sprites may overlap at the start, but none lies so far under another as to be unseen.
    for index in range(1, MOST_OBJECTS):
        least = np.maximum(radius[:, :index], radius[:, index, None])
        while True:
            gaps = np.linalg.norm(start[:, :index] - start[:, index, None], axis=-1)
            close = (gaps < least).any(-1)
            if not close.any():
                break
            edge = margin[close, index]
            start[close, index] = random.uniform(edge, 1 - edge, (len(edge), 2))
    heading = random.uniform(0, 2 * np.pi, radius.shape)
    speed = random.uniform(*SPEEDS, (*radius.shape, 1))
    velocity = speed * np.stack([np.sin(heading), np.cos(heading)], -1)
    free = (start - margin)[:, None] + np.arange(-1, frames)[:, None, None] * velocity[:, None]
    span = (1 - 2 * margin)[:, None]
    return margin[:, None] + span - np.abs(free % (2 * span) - span)  # folded at the walls


def _inside(shape: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Whether points lie in a disc, square, diamond or triangle, each of area about pi."""
    y, x = np.broadcast_arrays(y, np.abs(x))
    inside = np.empty(y.shape, bool)
    outlines = (
        lambda y, x: y * y + x * x <= 1,
        lambda y, x: np.maximum(np.abs(y), x) <= 0.886,
        lambda y, x: np.abs(y) + x <= 1.253,
        lambda y, x: (y <= 0.9) & (x <= 0.59 * (y + 1.41)),
    )
    for kind, outline in enumerate(outlines):
        inside[shape == kind] = outline(y[shape == kind], x[shape == kind])
    return inside


def generate(
    clips: int, *, seed: int, size: int | None = None, frames: int | None = None
) -> dict[str, np.ndarray]:
    """`clips` videos of two to four sprites on a grey background; by default 6 frames of 32x32.

    Returns uint8 `features` and colour-coded backward `flow` `[clips, T, H, W, 3]`, uint8
    `segmentations` `[clips, T, H, W]`, `depth` `[clips, T, H, W, 1]`, `boxes` `[clips, T, 4, 4]`.
    """
    size = DEFAULT_SIZE if size is None else size
    frames = DEFAULT_FRAMES if frames is None else frames
    if clips < 1 or frames < 1 or size < SMALLEST_SIZE:
        raise ValueError(
            f"Sprites need 1 or more clips and frames, and a size of {SMALLEST_SIZE} or more; got "
            f"clips={clips}, frames={frames} and size={size}."
        )
    random = np.random.RandomState(seed)  # NumPy promises never to change its stream
    each = (clips, MOST_OBJECTS)
    count = random.randint(FEWEST_OBJECTS, MOST_OBJECTS + 1, clips)
    shape, radius = random.randint(4, size=each), random.uniform(*RADII, each)
    # Random, so that the order of the boxes does not tell which sprite is in front.
    layer = random.rand(*each).argsort(-1)
    grey = random.randint(0, 64, (clips, 1, 1)).repeat(3, -1).astype(np.uint8)
    colors = np.concatenate([grey, COLORS[random.randint(len(COLORS), size=each)]], 1)
    depths = np.pad(1.0 + layer, [(0, 0), (1, 0)], constant_values=BACKGROUND_DEPTH)
    paths = _paths(random, radius, frames)
    moves = np.pad(paths[:, :-1] - paths[:, 1:], [(0, 0), (0, 0), (1, 0), (0, 0)])
    # The moves are shares of the side, which is to say pixels of a frame of size 1.
    flows = flow_to_rgb(moves[..., None, None, :])[..., 0, 0, :]

    pixels = (clips, frames, size, size)
    out: dict[str, np.ndarray] = {
        "features": np.empty((*pixels, 3), np.uint8),
        "segmentations": np.zeros(pixels, np.uint8),
        "boxes": np.empty((clips, frames, MOST_OBJECTS, 4), np.float32),
        "flow": np.empty((*pixels, 3), np.uint8),
        "depth": np.empty((*pixels, 1), np.float32),
    }
    centers = (np.arange(size) + 0.5) / size
    time = np.arange(frames)[:, None, None]
    at_once = max(PIXELS_AT_ONCE // (frames * size * size), 1)
    for first in range(0, clips, at_once):
        part = slice(first, first + at_once)
        rows, labels = np.arange(clips)[part], out["segmentations"][part]
        for index in (-layer[part]).argsort(-1).T:  # from the back to the front
            offsets = centers - paths[rows, 1:, index][..., None]
            offsets = (offsets / radius[rows, index, None, None, None]).astype(np.float32)
            seen = _inside(shape[rows, index], offsets[:, :, 0, :, None], offsets[:, :, 1, None])
            seen &= (index < count[part])[:, None, None, None]
            np.copyto(labels, (index + 1).astype(np.uint8)[:, None, None, None], where=seen)
        row = rows[:, None, None, None]
        out["features"][part] = colors[row, labels]
        out["depth"][part] = depths[row, labels, None]
        out["flow"][part] = flows[row, time, labels]
        out["boxes"][part] = boxes_of(labels, MOST_OBJECTS)
    return out
