"""The convolutional workload's Flax model."""

import flax.linen as nn
import jax


class StridedCNN(nn.Module):
    """Written with `nn.Conv`, as a user would write it."""

    widths: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, channels in enumerate(self.widths):
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2, name=f"conv_{index}")(x))
        return nn.Dense(self.classes, name="head")(x.reshape(len(x), -1))
