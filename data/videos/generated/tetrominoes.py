"""Seeded stills of three bevelled Tetris pieces that may touch, with their masks and boxes."""

import numpy as np

from .sprites import boxes_of

DEFAULT_CLIPS = 16384
DEFAULT_SIZE, PIECES, BLOCKS_ACROSS, SMALLEST_BLOCK = 35, 3, 7, 2
# So few colours that pieces often share one, and grouping by colour does not solve the task.
COLORS = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)], np.uint8)
OUTLINES = ("1111", "11 11", "111 010", "111 100", "111 001", "110 011", "011 110")
FACE, LIT_EDGE, DARK_EDGE = 208, 255, 144


def _pieces(block: int) -> list[np.ndarray]:
    """The brightness `[height, width]` of each of the 19 turned pieces; 0 is outside."""
    tile = np.full((block, block), FACE, np.uint8)
    tile[0], tile[:, 0] = LIT_EDGE, LIT_EDGE
    tile[-1], tile[:, -1] = DARK_EDGE, DARK_EDGE
    grids = [[list(map(int, row)) for row in outline.split()] for outline in OUTLINES]
    turned = {tuple(map(tuple, np.rot90(grid, turn))) for grid in grids for turn in range(4)}
    return [np.kron(np.array(grid, np.uint8), tile) for grid in sorted(turned)]


def _scene(
    random: np.random.RandomState, pieces: list[np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Labels and brightness, each `[size, size]`."""
    labels, light = np.zeros((2, size, size), np.uint8)
    for label in range(1, PIECES + 1):
        # After a few misses the shape is drawn again, since it may fit nowhere.
        for attempt in range(1 << 30):
            if attempt % 16 == 0:
                piece = pieces[random.randint(len(pieces))]
            top, left = (int(random.rand() * (size - side + 1)) for side in piece.shape)
            place = np.s_[top : top + piece.shape[0], left : left + piece.shape[1]]
            if not labels[place][piece > 0].any():
                break
        labels[place][piece > 0] = label
        light[place] += piece
    return labels, light


def generate(
    clips: int, *, seed: int, size: int | None = None, frames: int | None = None
) -> dict[str, np.ndarray]:
    """`clips` stills on black; by default 35x35, with blocks of 5 pixels.

    Returns uint8 `features` `[clips, 1, H, W, 3]`, uint8 `segmentations` `[clips, 1, H, W]` and
    `boxes` `[clips, 1, 3, 4]`.
    """
    size = DEFAULT_SIZE if size is None else size
    if frames not in (None, 1):
        raise ValueError(f"Tetrominoes are stills, so frames cannot be {frames}. Use 'sprites'.")
    if clips < 1 or size < BLOCKS_ACROSS * SMALLEST_BLOCK:
        raise ValueError(
            f"Tetrominoes need 1 or more clips and a size of {BLOCKS_ACROSS * SMALLEST_BLOCK} or "
            f"more; got clips={clips} and size={size}."
        )
    random = np.random.RandomState(seed)  # NumPy promises never to change its stream
    pieces = _pieces(size // BLOCKS_ACROSS)
    colors = COLORS[random.randint(len(COLORS), size=(clips, PIECES + 1))]
    features = np.empty((clips, 1, size, size, 3), np.uint8)
    labels = np.empty((clips, 1, size, size), np.uint8)
    for clip in range(clips):
        labels[clip, 0], light = _scene(random, pieces, size)
        features[clip, 0] = light[..., None] * colors[clip].take(labels[clip, 0], axis=0)
    return {"features": features, "segmentations": labels, "boxes": boxes_of(labels, PIECES)}
