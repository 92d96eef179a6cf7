"""Layers that the models share."""

import flax.linen as nn
import jax

NORMS = (None, "batch", "layer")

# Flax's 0.99 still holds 5% of its initial statistics after 300 steps, which spoils the
# evaluation of short runs; 0.9 has forgotten them after 100.
BATCH_NORM_MOMENTUM = 0.9


def normalize(x: jax.Array, kind: str | None, train: bool, name: str) -> jax.Array:
    """Normalise the last axis of `x`, with a layer of the calling module named `name`."""
    if kind == "batch":
        return nn.BatchNorm(not train, momentum=BATCH_NORM_MOMENTUM, name=name)(x)
    if kind == "layer":
        return nn.LayerNorm(name=name)(x)
    return x
