"""Self-attention that hides padding."""

from typing import Any

import flax.linen as nn
import jax


def self_attention(
    x: jax.Array, real: jax.Array | None, heads: int, mask_queries: bool = False, **init: Any
) -> jax.Array:
    """Self-attention over `x` `[batch, time, width]` that ignores steps where `real` is false.

    With `mask_queries`, a padded step also attends to all steps alike.
    """
    mask = None if real is None else real[:, None, None, :]
    if mask_queries and real is not None:
        mask = nn.make_attention_mask(real, real, dtype=bool)
    return nn.MultiHeadDotProductAttention(heads, name="attention", **init)(x, mask=mask)
