"""Fixed features on which a linear model is a strong rival: for images, series and sound."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from trainalgo.data.lazy_rows import blocks

from ..pretext.corruption import real_features

Inputs = Mapping[str, np.ndarray]
Features = Callable[[Inputs], np.ndarray]
"""From a split's inputs to `[rows, features]`."""

MOST_VALUES = 4096
CELLS, ORIENTATIONS = 7, 12
TAPS, FEATURES_PER_KERNEL, MOST_DILATIONS, MOST_ROCKET_VALUES = 9, 119, 32, 10**8
KERNELS = np.array(
    [3 * np.isin(range(TAPS), high) - 1 for high in itertools.combinations(range(TAPS), 3)],
    np.float32,
)
BANDS = 24


def as_table(inputs: Inputs) -> np.ndarray:
    """The values as they are, with zeros for any padding."""
    x = np.asarray(inputs["features"])
    real, x = real_features(x.shape, inputs), x.reshape(len(x), -1)
    return x if real is None else np.where(real, x, 0)


def thinned(inputs: Inputs) -> np.ndarray:
    """`as_table` of every so-many-th step or pixel, for rows of more than 4,096 values."""
    found = []
    for start, x in blocks(inputs["features"]):
        rest = {n: a[start : start + len(x)] for n, a in inputs.items() if n != "features"}
        x, axes = as_table(rest | {"features": x}).reshape(x.shape), max(x.ndim - 2, 1)
        stride = int(np.ceil((x[0].size / MOST_VALUES) ** (1 / axes)))
        found.append(x[:, *[slice(None, None, stride)] * axes].reshape(len(x), -1))
    return np.concatenate(found)


def oriented_gradients(inputs: Inputs) -> np.ndarray:
    """Histograms of oriented gradients (Dalal and Triggs, 2005), beside each cell's mean colour."""
    return np.concatenate([_histograms(x) for _, x in blocks(inputs["features"], 1 << 20)])


def _histograms(images: np.ndarray) -> np.ndarray:
    x = images.reshape(*images.shape[:3], -1) / np.float32(255 if images.dtype == np.uint8 else 1)
    down, across = np.gradient(x.mean(3), axis=(1, 2))
    turns = np.arctan2(down, across)[..., None] * np.float32(ORIENTATIONS / (2 * np.pi))
    gaps = (turns - np.arange(ORIENTATIONS, dtype=np.float32) + 1) % ORIENTATIONS - 1
    votes = np.hypot(down, across)[..., None] * (1 - abs(gaps)).clip(0)
    # A pixel is shared between its nearest cells, so that a small shift makes a small change.
    rows, columns = (
        (1 - abs((np.arange(side) + 0.5) * CELLS / side - 0.5 - np.arange(CELLS)[:, None])).clip(0)
        for side in x.shape[1:3]
    )
    rows, columns = ((w / w.sum(1, keepdims=True)).astype(np.float32) for w in (rows, columns))
    both = np.concatenate([votes, x], 3)
    cells = np.einsum("ih,nhwc,jw->nijc", rows, both, columns, optimize=True)
    votes, colours = cells[..., :ORIENTATIONS], cells[..., ORIENTATIONS:]
    energy = votes.sum(3, keepdims=True)
    shares = np.sqrt(votes / (energy + 0.5 * energy.mean((1, 2), keepdims=True) + 1e-9))
    return np.concatenate([shares, colours / 2], 3).reshape(len(x), -1)


def _series_in(inputs: Inputs, frame: int | None) -> Iterator[np.ndarray]:
    """Each row's real steps `[time, channels]`; with `frame`, its log energies in 24 bands."""
    for row in range(len(inputs["features"])):
        one = {name: np.asarray(array[row : row + 1]) for name, array in inputs.items()}
        x, real = one["features"][0], real_features(one["features"].shape, one)
        x = x.reshape(len(x), -1).astype(np.float32)
        x = x if real is None or not real.any() else x[real.reshape(x.shape)[:, 0]]
        yield x if frame is None else _band_energies(x.mean(1), frame)


def _band_energies(wave: np.ndarray, hop: int) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(wave, hop), 2 * hop)[::hop]
    power = abs(np.fft.rfft(frames * np.hanning(2 * hop))) ** 2
    starts = np.unique((np.geomspace(1, 7, BANDS + 1)[:-1] - 1) * hop // 6).astype(int)
    return np.log(np.add.reduceat(power, starts, 1) + 1e-3).astype(np.float32)


def _convolved(x: np.ndarray, dilation: int, weights: np.ndarray) -> np.ndarray:
    """`[kernels, time]` from `[time, channels]`, padded with zeros."""
    padded = np.pad(x, [(TAPS // 2 * dilation,) * 2, (0, 0)])
    taps = np.concatenate([padded[tap * dilation :][: len(x)] for tap in range(TAPS)], 1)
    return weights @ taps.T


class MiniRocket:
    """MiniRocket (Dempster et al., 2021): how often each of 84 fixed filters exceeds some levels.

    The levels are quantiles on rows of `inputs`. Series may differ in length. With `frame`, rows
    are sound, and are filtered as band energies every `frame` samples.
    """

    def __init__(self, inputs: Inputs, seed: int, frame: int | None = None) -> None:
        rows, random = list(_series_in(inputs, frame)), np.random.RandomState(seed)
        each = int(
            np.clip(MOST_ROCKET_VALUES // (len(rows) * len(KERNELS)), 8, FEATURES_PER_KERNEL)
        )
        widest = max((np.median([*map(len, rows)]) - 1) / (TAPS - 1), 1)
        spaced = np.geomspace(1, widest, min(each, MOST_DILATIONS)).astype(int)
        dilations, counts = np.unique(np.resize(spaced, each), return_counts=True)
        quantiles = iter(np.arange(1, each * len(KERNELS) + 1) * (1 + 5**0.5) / 2 % 1)
        self._frame, self._filters, channels = frame, [], rows[0].shape[1]
        for dilation, count in zip(dilations.tolist(), counts, strict=True):
            sizes = 2 ** random.uniform(0, np.log2(min(channels, TAPS) + 1), (len(KERNELS), 1))
            summed = random.rand(len(KERNELS), channels).argsort(1) < sizes.astype(int)
            weights = (KERNELS[..., None] * summed[:, None]).reshape(len(KERNELS), -1)
            levels = [
                np.quantile(
                    _convolved(rows[random.randint(len(rows))], dilation, kernel),
                    [*itertools.islice(quantiles, count)],
                )
                for kernel in weights
            ]
            self._filters.append((dilation, weights, np.array(levels, np.float32)[..., None]))
        found = np.stack([*map(self._shares, rows)])
        self._known, self._mean, self._spread = (
            (inputs["features"], found),
            found.mean(0),
            found.std(0),
        )

    def _shares(self, x: np.ndarray) -> np.ndarray:
        shares = []
        for index, (dilation, weights, levels) in enumerate(self._filters):
            above, reach = _convolved(x, dilation, weights)[:, None] > levels, TAPS // 2 * dilation
            # Every other filter leaves out the steps at which it reaches into the padding.
            inner = slice(reach, -reach) if len(x) > 2 * reach else slice(None)
            for part in above[index % 2 :: 2], above[1 - index % 2 :: 2, :, inner]:
                counts = np.bitwise_count(np.packbits(part, -1)).sum(-1, np.float32)
                shares.append(counts.ravel() / part.shape[-1])
        return np.concatenate(shares)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        """`[rows, features]`, standardised by the rows that it was made from."""
        known, found = self._known
        if inputs["features"] is not known:
            found = np.stack([*map(self._shares, _series_in(inputs, self._frame))])
        return (found - self._mean) / np.where(self._spread > 0, self._spread, 1)
