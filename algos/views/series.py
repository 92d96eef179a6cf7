"""`SeriesViews`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from trainalgo.models import _sequences

from ..engine.adapters.sequence_inputs import NAMES
from ..engine.errors import require
from ..engine.options import check_amount
from ..engine.step.random_bits import hashed_key
from ..engine.step.trees import Batch
from .drawing import check_share

SPANS = 3


@dataclass(frozen=True)
class SeriesViews:
    """A crop with blank spans, scaled and with noise, drawn for each series on its own.

    It takes floats `[batch, time(, channels)]`. Shares are of a row's own `lengths`, and padding
    comes back as zeros.

    Attributes:
        crop: the least share of the steps that a crop keeps. It moves to the start, with its
            `timesteps`, and `lengths` says where it ends. 1 leaves all steps in place.
        mask: the largest share of the steps that three spans set to zero.
        scale: the deviation of the logarithm of each channel's factor.
        jitter: the deviation of the noise, as a share of the channel's deviation within the row.
    """

    crop: float = 0.8
    mask: float = 0.1
    scale: float = 0.1
    jitter: float = 0.02

    def __post_init__(self) -> None:
        check_amount("crop", self.crop, positive=True)
        check_share("crop", self.crop)
        check_share("mask", self.mask)
        check_amount("scale", self.scale)
        check_amount("jitter", self.jitter)

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        given = jnp.asarray(batch["features"])
        require(
            given.ndim in (2, 3) and jnp.issubdtype(given.dtype, jnp.floating),
            "SeriesViews takes floats [batch, time, channels]; got "
            f"{given.dtype} of shape {given.shape}.",
        )
        crop_key, span_key, scale_key, noise_key = jax.random.split(key, 4)
        batch = self._cropped(crop_key, batch) if self.crop < 1 else batch
        x, steps = batch["features"].reshape(*given.shape[:2], -1), jnp.arange(given.shape[1])
        lengths, real = lengths_of(batch), real_steps(batch)[..., None]
        x, count = jnp.where(real, x, 0), real.sum(1, keepdims=True).clip(1)
        if self.jitter:
            offsets = jnp.where(real, x - x.sum(1, keepdims=True) / count, 0)
            deviation = jnp.sqrt((offsets**2).sum(1, keepdims=True) / count)
            x += self.jitter * deviation * jax.random.normal(hashed_key(noise_key), x.shape)
        x *= jnp.exp(self.scale * jax.random.normal(scale_key, (len(x), 1, x.shape[2])))
        luck = jax.random.uniform(span_key, (2, SPANS, len(x), 1))
        widths = jnp.floor(luck[0] * self.mask / SPANS * lengths[:, None])
        starts = jnp.floor(luck[1] * (lengths[:, None] - widths + 1))
        blank = ((starts <= steps) & (steps < starts + widths)).any(0)[..., None]
        x = jnp.where(real & ~blank, x, 0)
        return {**batch, "features": x.reshape(given.shape).astype(given.dtype)}

    def _cropped(self, key: jax.Array, batch: Batch) -> Batch:
        lengths = lengths_of(batch)
        luck = jax.random.uniform(key, (2, len(lengths)))
        kept = jnp.ceil((self.crop + (1 - self.crop) * luck[0]) * lengths).astype(lengths.dtype)
        starts = (luck[1] * (lengths - kept + 1)).astype(lengths.dtype)
        names = [name for name in ("features", *NAMES) if name in batch and name != "lengths"]
        cropped = {name: from_step(batch[name], starts) for name in names}
        if "padding_mask" in batch:  # for a model that takes no lengths
            cropped["padding_mask"] *= jnp.arange(batch["features"].shape[1]) < kept[:, None]
        return {**batch, **cropped, "lengths": kept}


def real_steps(batch: Batch) -> jax.Array:
    """Bool `[batch, time]`, false for padding."""
    x = batch["features"]
    real = _sequences.real_steps(x, batch.get("lengths"), batch.get("padding_mask"))
    return jnp.ones(x.shape[:2], bool) if real is None else real


def lengths_of(batch: Batch) -> jax.Array:
    """Int32 `[batch]`: the steps up to each row's last real one."""
    real = real_steps(batch)
    return (real * jnp.arange(1, real.shape[1] + 1, dtype=jnp.int32)).max(1)


def from_step(x: jax.Array, starts: jax.Array) -> jax.Array:
    """`x` `[batch, time, ...]`, with each row rolled to begin at its step in `starts` `[batch]`."""
    return jax.vmap(lambda row, start: jnp.roll(row, -start, 0))(x, starts)
