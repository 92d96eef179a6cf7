"""The encoder of TS2Vec (Yue et al., 2022): residual blocks of dilated convolutions in time."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from . import _fields
from ._fields import CountOrZero, Share
from ._layers import exact_gelu, head
from ._sequences import Output, blank, pool, real_steps

# PyTorch's default. With Flax's, three times the variance, the blocks drown their shortcuts.
INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
LAGS, FINEST = (1, 2, 4, 8, 16), 1e-3  # the second in deviations of the row
QUIET = 1e-2  # the magnitude below which a spectrum counts as silent, for a signal of RMS 1


class _Block(nn.Module):
    width: int
    dilation: int
    projects: bool

    def _convolve(self, x: jax.Array, real: jax.Array, name: str) -> jax.Array:
        """Three taps side by side and one product, which a CPU is quicker at than a convolution."""
        x, time = blank(exact_gelu(x), real), x.shape[1]
        reach = min(self.dilation, time)
        padded = jnp.pad(x, [(0, 0), (reach, reach), (0, 0)])
        taps = jnp.concatenate([padded[:, :time], x, padded[:, 2 * reach :]], -1)
        return nn.Dense(self.width, kernel_init=INIT, name=name)(taps)

    @nn.compact
    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        y = self._convolve(self._convolve(x, real, "conv_0"), real, "conv_1")
        return y + (
            nn.Dense(self.width, kernel_init=INIT, name="shortcut")(x) if self.projects else x
        )


class DilatedCNN(nn.Module):
    """A linear layer, blocks of two convolutions of dilation 1, 2, 4 ..., and a maximum over time.

    The defaults are the paper's. Padding has no effect on the result.

    Attributes:
        outputs: Size of the output, such as the number of classes. `None` makes an encoder, which
            returns a dict of "embedding" and "steps".
        width: Channels of the blocks.
        depth: Number of blocks before the last.
        last_width: Channels of the last block.
        patch_size: The blocks take this many steps as one, which divides their cost by as much.
        reads: What the first layer makes of a patch. `"values"` is linear. `"changes"` averages a
            hidden layer over its steps' values and their changes since 1, 2, 4, 8 and 16 steps
            before, so it matters little where a patch begins. `"spectra"` suits sound.
        pool: `"max"` over time, or `"both"` for the mean of the positive part beside it.
        dropout: Share of the last block's outputs dropped in training.
    """

    outputs: int | None
    width: int = 64
    depth: CountOrZero = 10
    last_width: int = 320
    patch_size: int = 1
    reads: Literal["values", "changes", "spectra"] = "values"
    pool: Literal["max", "both"] = "max"
    dropout: Share = 0.1

    def __post_init__(self) -> None:
        _fields.check_fields(self, DilatedCNN)
        super().__post_init__()

    def _embed(self, x: jax.Array, real: jax.Array) -> jax.Array:
        """`[batch, time, channels]`, with zeros for padding, to `[batch, patches, width]`."""
        embed, size = nn.Dense(self.width, name="embed"), self.patch_size
        if self.reads == "values":
            return embed(jax.lax.collapse(_in_patches(x, size), 2))
        if self.reads == "spectra":
            return embed(jax.lax.collapse(_log_spectra(x, size), 2))
        steps = blank(nn.relu(nn.Dense(self.width, name="steps")(_changes(x, real))), real)
        counts = _in_patches(real, size).sum(2, keepdims=True).clip(1)
        hidden, values = (_in_patches(y, size).sum(2) / counts.astype(y.dtype) for y in (steps, x))
        return embed(hidden) + nn.Dense(self.width, use_bias=False, name="shortcut")(values)

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train: bool = False,
        *,
        lengths: ArrayLike | None = None,
        padding_mask: ArrayLike | None = None,
        hidden: jax.Array | None = None,
    ) -> Output:
        """Map `[batch, time(, channels)]` to `[batch, outputs]`.

        Patches where `hidden`, bool `[batch, patches]`, is true become zero after the first layer.
        """
        x = jnp.asarray(x)
        if x.ndim not in (2, 3) or not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(
                f"DilatedCNN expects series of floats, [batch, time, channels], but got {x.dtype} "
                f"of shape {x.shape}. Use CNN for images, and FNet or S5 for tokens."
            )
        real = real_steps(x, lengths, padding_mask)
        real = jnp.ones(x.shape[:2], bool) if real is None else real
        x = self._embed(blank(x.reshape(*x.shape[:2], -1), real), real)
        real = _in_patches(real, self.patch_size).any(2)
        x = x if hidden is None else blank(x, ~hidden)
        for index in range(self.depth + 1):
            last = index == self.depth
            width = self.last_width if last else self.width
            x = _Block(width, 2**index, last, name=f"block_{index}")(x, real)
        x = nn.Dropout(self.dropout, deterministic=not train, name="dropout")(x)
        embedding = blank(pool(x, real, "max"), real.any(1))  # padding alone has no maximum
        if self.pool == "both":
            embedding = jnp.concatenate([embedding, pool(nn.relu(x), real, "mean")], -1)
        if self.outputs is None:
            return {"embedding": embedding, "steps": blank(x, real)}
        return head(embedding, self.outputs)


def _in_patches(x: jax.Array, size: int) -> jax.Array:
    """`[batch, time, ...]` to `[batch, patches, size, ...]`, padding with 0."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size), *[(0, 0)] * (x.ndim - 2)])
    return x.reshape(len(x), -1, size, *x.shape[2:])


def _log_spectra(x: jax.Array, size: int) -> jax.Array:
    """`[batch, patches, size + 1, channels]`, under a Hann window of two patches."""
    patches = _in_patches(x, size)
    following = jnp.pad(patches[:, 1:], [(0, 0), (0, 1), (0, 0), (0, 0)])
    window = np.hanning(2 * size + 1)[:-1, None].astype(np.float32)
    spectra = jnp.fft.rfft(jnp.concatenate([patches, following], 2) * window, axis=2, norm="ortho")
    return (jnp.log(abs(spectra) + QUIET) / 2 + 1).astype(x.dtype)  # about -1 to 2


def _changes(x: jax.Array, real: jax.Array) -> jax.Array:
    """`[batch, time, 23 * channels]`: each value, its row's scale, and two orders of differences.

    Differences are on logarithmic scales, so that a ripple shows beside a spike.
    """

    def mean(values: jax.Array) -> jax.Array:
        return pool(values, real, "mean")[:, None]

    centred = x - mean(x)
    deviation = jnp.sqrt(mean(centred**2) + 1e-8)
    z = centred / deviation
    earlier = np.arange(x.shape[1])[:, None, None] - np.outer([1, 2], LAGS)  # [time, 2, lags]
    past, known = z[:, earlier.clip(0)], real[:, earlier.clip(0)] & (earlier >= 0)
    slopes = z[:, :, None] - past[:, :, 0]
    changes = jnp.stack([slopes, slopes - (past[:, :, 0] - past[:, :, 1])], 2)
    changes = jax.lax.collapse(blank(changes, known & known[:, :, :1]), 2)
    sizes = abs(changes)
    relative = jnp.sign(changes) * jnp.log(1 + sizes / (mean(sizes) + FINEST))
    scale = jnp.broadcast_to(jnp.log(deviation) / 2, x.shape)
    parts = [x, z, scale, 1.5 * relative, jnp.log(sizes + FINEST) / 3 + 1]  # each about -2 to 2
    return jnp.concatenate(parts, -1).astype(x.dtype)
