"""What the sequence models share: their inputs, padding and pooling."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# A sequence model returns `[batch, outputs]`, or as an encoder a dict of "embedding" and "steps".
Output = jax.Array | dict[str, jax.Array]


def as_steps(model: nn.Module, x: jax.Array) -> jax.Array:
    """Tokens `[batch, time]` if the model has a `vocabulary`, else `[batch, time, channels]`."""
    name, x = type(model).__name__, jnp.asarray(x)
    whole = jnp.issubdtype(x.dtype, jnp.integer)
    if model.vocabulary is not None and not (whole and x.ndim == 2):
        raise ValueError(
            f"{name} has a vocabulary, so it expects integer tokens [batch, time], but got "
            f"{x.dtype} of shape {x.shape}. For measurements, leave vocabulary out."
        )
    if model.vocabulary is not None:
        return x
    if whole and x.ndim == 2:
        raise ValueError(
            f"{name} got integers of shape {x.shape}. If they are tokens, set vocabulary to their "
            "number; if they are measurements, convert them to floats."
        )
    if x.ndim not in (2, 3) or 0 in x.shape[1:]:
        raise ValueError(
            f"{name} expects sequences, [batch, time, channels] or [batch, time], but got shape "
            f"{x.shape}. Reshape images to [batch, height * width, channels]."
        )
    return x[..., None] if x.ndim == 2 else x


def real_steps(
    x: jax.Array, lengths: ArrayLike | None, padding_mask: ArrayLike | None
) -> jax.Array | None:
    """Bool `[batch, time]`, true where `x` holds data; None if neither argument is given."""
    for name, given, rank in ("lengths", lengths, 1), ("padding_mask", padding_mask, 2):
        if given is not None and jnp.shape(given) != x.shape[:rank]:
            raise ValueError(
                f"{name} has shape {jnp.shape(given)}, but sequences of shape {x.shape} need "
                f"{x.shape[:rank]}."
            )
    real = None if padding_mask is None else jnp.asarray(padding_mask) != 0
    if lengths is None:
        return real
    within = jnp.arange(x.shape[1]) < jnp.asarray(lengths)[:, None]
    return within if real is None else within & real


def blank(x: jax.Array, real: jax.Array | None, value: float = 0) -> jax.Array:
    """`x` with `value` wherever `real`, which covers its leading axes, is false."""
    if real is None:
        return x
    return jnp.where(real.reshape(real.shape + (1,) * (x.ndim - real.ndim)), x, value)


def embed_steps(model: nn.Module, x: jax.Array, name: str = "embed", **init: Any) -> jax.Array:
    """Each token or vector of channels as a vector of `model.width`."""
    if model.vocabulary is not None and not model.one_hot:
        table = {"embedding_init": init["kernel_init"]} if init else {}
        return nn.Embed(model.vocabulary, model.width, name=name, **table)(x)
    if model.vocabulary is not None:
        x = jax.nn.one_hot(x, model.vocabulary)
    return nn.Dense(model.width, name=name, **init)(x)


def pool(x: jax.Array, real: jax.Array | None, how: str, axis: int = 1) -> jax.Array:
    """`[batch, width]` from the real steps of `x`, whose time is on `axis`, 0 or 1."""
    if how == "max":
        return blank(x, real, -jnp.inf).max(axis)
    if how in ("first", "last"):
        if real is None:
            return jax.lax.index_in_dim(x, 0 if how == "first" else -1, axis, keepdims=False)
        seen = real.cumsum(axis)
        real = real & (seen == (1 if how == "first" else seen.max(axis, keepdims=True)))
    total = blank(x, real).sum(axis)
    if how != "mean":
        return total
    return total / (x.shape[axis] if real is None else real.sum(axis).clip(1)[:, None])
