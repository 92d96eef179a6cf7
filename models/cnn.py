"""A small convolutional network."""

from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from . import _fields
from ._fields import Share
from ._layers import Activation, activate, convolve, head, normalize

# The head sees at most this many rows and columns, which bounds its size for any image.
GRID = 4


def _average_to_grid(x: jax.Array, size: int) -> jax.Array:
    """Average `[batch, H, W, C]` over near-equal bands, to at most `size` rows and columns."""
    for axis in (1, 2):
        if x.shape[axis] > size:
            edges = [band * x.shape[axis] // size for band in range(1, size)]
            x = jnp.stack([band.mean(axis) for band in jnp.split(x, edges, axis)], axis)
    return x


class CNN(nn.Module):
    """Stages of 3x3 convolution, 2x2 max pooling, norm and activation, then a dense head.

    A side of 4 or less is not pooled further. One that is still longer after the last stage is
    averaged down to 4, so large images need no more parameters than small ones.

    Attributes:
        outputs: Size of the output, such as the number of classes. `None` makes an encoder, which
            returns what the head would read.
        channels: Channels of each stage.
        width: Width of the dense layer before the head. `None` leaves it out.
        dropout: Share of that layer's inputs and outputs dropped in training.
        norm: `"batch"` or `"layer"` (over the channels of each pixel).
        activation: Name of the activation, such as `"relu"` or `"gelu"`.
    """

    outputs: int | None
    channels: Sequence[int] = (16, 32, 64)
    width: int | None = 128
    dropout: Share = 0.1
    norm: Literal["batch", "layer"] = "batch"
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        _fields.check_fields(self, CNN)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Map `[batch, H, W, C]` or `[batch, H, W]` to `[batch, outputs]`."""
        dropout = nn.Dropout(self.dropout, deterministic=not train, name="dropout")
        x = _fields.as_images(self, x)
        for index, channels in enumerate(self.channels):
            x = convolve(x, channels, f"conv_{index}")
            # Pooling first leaves the norm and the activation a quarter of the work.
            window = tuple(2 if side > GRID else 1 for side in x.shape[1:3])
            x = nn.max_pool(x, window, window, "SAME")
            x = activate(normalize(x, self.norm, train, f"norm_{index}"), self.activation)
        x = jax.lax.collapse(_average_to_grid(x, GRID), 1)
        if self.width is not None:
            x = activate(nn.Dense(self.width, name="dense")(dropout(x)), self.activation)
        return head(dropout(x), self.outputs)
