"""The losses of slots on a backbone's features, frame by frame."""

import jax
import jax.numpy as jnp

from trainalgo.models._slots.matching import unit

CONTRAST_TEMPERATURE, NEVER = 0.1, -1e9


def _mean(terms: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.where(valid, terms, 0).sum(-1) / jnp.maximum(valid.sum(-1), 1)


def feature_error(predicted: jax.Array, features: jax.Array, valid: jax.Array) -> jax.Array:
    """DINOSAUR's: the mean squared error `[...]` of the `valid` of `[..., N, channels]`."""
    return _mean(jnp.square(predicted - features).mean(-1), valid)


def similarity_error(
    logits: jax.Array, keys: jax.Array, following: jax.Array, valid: jax.Array, temperature: float
) -> jax.Array:
    """VideoSAUR's: the cross-entropy `[...]` of `logits` `[..., N, N]` for where each patch goes.

    The target is a softmax over the positive cosines between a patch's key and those of the
    `following` frame, each `[..., N, channels]`.
    """
    cosines = jnp.einsum("...nd,...md->...nm", unit(keys), unit(following))
    real = valid[..., None, :]
    scores = jnp.where(cosines < 0, NEVER, cosines / temperature)
    target = jax.nn.softmax(jnp.where(real, scores, 2 * NEVER))
    return _mean(-(target * jax.nn.log_softmax(jnp.where(real, logits, NEVER))).sum(-1), valid)


def contrast_error(slots: jax.Array, real: jax.Array) -> jax.Array:
    """SlotContrast's: each slot picks out its predecessor among the slots of the whole batch.

    From `slots` `[rows, T, K, width]` and the `real` frames `[rows, T]` to `[rows, T - 1]`.
    """
    rows, frames, count, _ = slots.shape
    pooled = unit(slots).swapaxes(0, 1).reshape(frames, rows * count, -1)
    logits = jnp.einsum("tid,tjd->tij", pooled[1:], pooled[:-1]) / CONTRAST_TEMPERATURE
    logits = jnp.where(real.T[:-1].repeat(count, 1)[:, None], logits, NEVER)
    errors = -jnp.diagonal(jax.nn.log_softmax(logits), axis1=1, axis2=2)
    return jnp.where(real[:, 1:], errors.reshape(frames - 1, rows, count).mean(-1).T, 0)
