"""Images as sequences of embedded patches."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from . import _fields


def _patches(x: jax.Array, size: int) -> jax.Array:
    """Cut `[batch, H, W, C]` into `[batch, rows, columns, size * size * C]`, padding with 0."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size), (0, -x.shape[2] % size), (0, 0)])
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // size, size, width // size, size, channels)
    return jax.lax.collapse(x.swapaxes(2, 3), 3)


def embed_patches(
    model: nn.Module, x: jax.Array, size: int, width: int, prefix: str = ""
) -> jax.Array:
    """`[batch, patches, width]`, with learned positions. The parameters become `model`'s."""
    patches = _patches(_fields.as_images(model, x), size)
    grid, name = patches.shape[1:3], f"{prefix}position_embedding"
    learned: jax.Array | None = model.get_variable("params", name)
    if learned is not None and learned.shape[:2] != grid:
        rows, columns = (side * size for side in learned.shape[:2])
        raise ValueError(
            f"{type(model).__name__} has positions for a {learned.shape[:2]} grid of patches, but "
            f"shape {x.shape} gives {grid}; resize the images to {rows}x{columns}."
        )
    x = nn.Dense(width, name=f"{prefix}embed")(patches)
    x = x + model.param(name, nn.initializers.normal(0.02), x.shape[1:], jnp.float32)
    return jax.lax.collapse(x, 1, 3)
