"""`PixelReader`: IDX images or the digits, to be read a pixel at a time."""

import dataclasses

import numpy as np

from ..arrays.idx_images import IdxReader
from ..assembly import Chosen, NewRows, Parts
from .preprocessing import SequencePreprocessing
from .reader import SequenceReader


class PixelReader(SequenceReader, IdxReader):
    """Reads, labels and splits as `IdxReader` does, and encodes as a `SequenceReader`."""

    manner = ", row by row"

    def fit_inputs(self, examples: np.ndarray) -> SequencePreprocessing:
        fitted = self.earlier or _fit(examples, self.white)
        return dataclasses.replace(fitted, target="label", white=self.white)

    def holdout(self, parts: Parts, chosen: Chosen) -> None:
        return None

    def read_new(self) -> list[NewRows]:
        self.fitted = dataclasses.replace(self.fitted, white=self.white)
        return super().read_new()


def _fit(pixels: np.ndarray, white: int) -> SequencePreprocessing:
    _, height, width, channels = pixels.shape
    # The mean and scale come from each channel's histogram, which needs no float copy.
    counts = np.zeros((channels, 256))
    for block in np.array_split(pixels, -(-len(pixels) // 4096)):
        counts += [np.bincount(block[..., c].ravel(), minlength=256) for c in range(channels)]
    shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / white
    mean = (shares * levels).sum(1)
    scale = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return SequencePreprocessing(
        "pixels",
        height * width,
        channels,
        mean=tuple(mean.tolist()),
        scale=tuple(np.where(scale > 0, scale, 1).tolist()),
        image_shape=(height, width, channels),
    )
