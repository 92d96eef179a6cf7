"""Optical flow as colours, the form in which SAVi predicts it."""

import numpy as np

from ..errors import DataError

# A motion of one fiftieth of the frame's diagonal is fully saturated.
SATURATION_GAIN = 50.0


def flow_to_rgb(flow: np.ndarray) -> np.ndarray:
    """Colours for `flow`, float `[..., H, W, 2]` (rows, columns) in pixels: uint8 `[..., H, W, 3]`.

    Hue is the direction and saturation the length, so that no motion is white.
    """
    flow = np.asarray(flow, np.float32)
    if flow.ndim < 3 or flow.shape[-1] != 2:
        raise DataError(f"flow has shape {flow.shape}; pass [..., height, width, 2].")
    down, right = flow[..., :1], flow[..., 1:]
    sextant = 3 * (np.arctan2(right, down) / np.float32(np.pi) + 1)
    gain = np.float32(SATURATION_GAIN / np.hypot(*flow.shape[-3:-1]))
    saturation = np.minimum(1, gain * np.hypot(down, right))
    turn = (sextant + np.array([5, 3, 1], np.float32)) % 6
    rgb = 1 - saturation * np.clip(np.minimum(turn, 4 - turn), 0, 1)
    return np.rint(255 * rgb).astype(np.uint8)
