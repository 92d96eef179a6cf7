"""The parts of a slot model around its attention: encoder, predictor and decoder."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from ._conv import Conv
from ._slot_geometry import make_grid, with_corners


class Perceptron(nn.Module):
    """One hidden ReLU layer."""

    hidden: int
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.outputs, name="out")(nn.relu(nn.Dense(self.hidden, name="hidden")(x)))


class DenseWeights(nn.Module):
    """The kernel and bias of an `nn.Dense`, for a caller that rearranges its product."""

    inputs: int
    outputs: int

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        shape = (self.inputs, self.outputs)
        return (
            self.param("kernel", nn.linear.default_kernel_init, shape, jnp.float32),
            self.param("bias", nn.initializers.zeros, shape[1:], jnp.float32),
        )


class _SmallConv(Conv):
    """`Conv` with a bias, so that its parameters are those of `nn.Conv`."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x) + self.param("bias", nn.initializers.zeros, (self.features,))


def _conv(features: int, size: int, stride: int, name: str) -> nn.Module:
    # `Conv` is quick on a CPU but holds size**2 copies of its input, too many beyond 3x3.
    if size <= 3:
        return _SmallConv(features, size, stride, name=name)
    return nn.Conv(features, (size, size), stride, name=name)


class Encoder(nn.Module):
    """Convolutions, then optionally a position embedding, and optionally an MLP."""

    channels: Sequence[int]
    strides: Sequence[int]
    kernel_size: int
    mlp: int
    positions: str | None  # "linear", "corners", or None to leave them to the slots
    last_relu: bool  # before the position embedding

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        """Map `[frames, H, W, C]` to `[frames, h, w, channels[-1]]`."""
        x = frames
        for index, (channels, stride) in enumerate(zip(self.channels, self.strides, strict=True)):
            x = nn.relu(x) if index else x
            x = _conv(channels, self.kernel_size, stride, f"conv_{index}")(x)
        if self.positions:
            grid = jnp.asarray(make_grid(*x.shape[1:3]), x.dtype).reshape(*x.shape[1:3], 2)
            grid = with_corners(grid) if self.positions == "corners" else grid
            x = (nn.relu(x) if self.last_relu else x) + nn.Dense(x.shape[-1], name="position")(grid)
        if self.mlp:
            x = Perceptron(self.mlp, x.shape[-1], name="mlp")(nn.LayerNorm(name="norm")(x))
        return x


class Predictor(nn.Module):
    """A post-norm transformer block over the slots `[batch, K, width]`."""

    heads: int
    mlp: int

    @nn.compact
    def __call__(self, z: jax.Array) -> jax.Array:
        attended = nn.MultiHeadDotProductAttention(self.heads, name="attention")(z)
        z = nn.LayerNorm(name="attention_norm")(z + attended)
        return nn.LayerNorm(name="mlp_norm")(z + Perceptron(self.mlp, z.shape[-1], name="mlp")(z))


class Decoder(nn.Module):
    """The spatial broadcast decoder. Without `strides`, its layers are dense, pixel by pixel."""

    channels: Sequence[int]
    strides: Sequence[int]
    kernel_size: int
    outputs: int
    head_scale: float

    @nn.compact
    def __call__(self, z: jax.Array, grid: jax.Array) -> jax.Array:
        """From slots `[n, width]` on `grid` `[n or 1, h, w, 2 or 4]` to `[n, H, W, outputs]`.

        H and W are h and w times the strides.
        """
        slopes, origin = DenseWeights(grid.shape[-1], z.shape[-1], name="position")()
        z, grid = (z + origin)[:, None, None], grid.astype(z.dtype)
        if self.strides:
            x, size = z + grid @ slopes, self.kernel_size
            for index, stride in enumerate(self.strides):
                channels, name = self.channels[index], f"conv_{index}"
                if stride > 1:
                    x = nn.ConvTranspose(channels, (size, size), (stride, stride), name=name)(x)
                else:
                    x = _conv(channels, size, 1, name)(x)
                x = nn.relu(x)
            shape = x.shape[:3]
        else:
            # The first layer is linear in the slot and the grid, so neither is tiled for it.
            kernel, bias = DenseWeights(z.shape[-1], self.channels[0], name="dense_0")()
            x = nn.relu(z @ kernel + bias + grid @ (slopes @ kernel))
            shape, x = x.shape[:3], jax.lax.collapse(x, 0, 3)
            for index, channels in enumerate(self.channels[1:], 1):
                x = nn.relu(nn.Dense(channels, name=f"dense_{index}")(x))
        start = nn.initializers.variance_scaling(self.head_scale**2, "fan_in", "truncated_normal")
        return nn.Dense(self.outputs, kernel_init=start, name="head")(x).reshape(*shape, -1)
