"""Convolution and pooling, written so that XLA trains them quickly on a CPU.

On a CPU, the gradient of XLA's own convolution runs an order of magnitude slower inside a compiled
loop than outside one, and that of `reduce_window` is slow everywhere.
"""

from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax import lax


def _padding(x: jax.Array, size: int, stride: int, centered: bool) -> list[tuple[int, int]]:
    """Flax's "SAME", which under a stride pads more after than before; or PyTorch's `size // 2`."""
    if centered:
        return [(size // 2, size // 2)] * 2
    return lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), "SAME")


def _windows(x: jax.Array, size: int, stride: int, fill: float, centered: bool) -> list[jax.Array]:
    """Return what each cell of a sliding square window sees, in row-major order.

    `x` is `[batch, height, width, channels]`, and is padded with `fill`. Each of the
    `size ** 2` results is `[batch, ceil(height / stride), ceil(width / stride), channels]`.
    """
    padding = _padding(x, size, stride, centered)
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    batch, height, width, channels = x.shape
    return [
        lax.slice(
            x,
            (0, row, column, 0),
            (batch, height - size + row + 1, width - size + column + 1, channels),
            (1, stride, stride, 1),
        )
        for row in range(size)
        for column in range(size)
    ]


def _conv_by_matmul(x: jax.Array, kernel: jax.Array, stride: int, centered: bool) -> jax.Array:
    patches = jnp.concatenate(_windows(x, len(kernel), stride, 0, centered), axis=-1)
    y = lax.collapse(patches, 0, 3) @ lax.collapse(kernel, 0, 3)
    return y.reshape(*patches.shape[:3], kernel.shape[-1])


def _conv_native(x: jax.Array, kernel: jax.Array, stride: int, centered: bool) -> jax.Array:
    layout, padding = ("NHWC", "HWIO", "NHWC"), _padding(x, len(kernel), stride, centered)
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


class Conv(nn.Module):
    """`nn.Conv(features, (size, size), stride, use_bias=False)`, with the same parameters.

    The platform alone picks the formulation, when the program is compiled, so runs repeat and
    checkpoints move between devices. There is no bias because normalisation always follows.
    `centered` pads as `padding=size // 2` does, for an odd size.
    """

    features: int
    size: int = 3
    stride: int = 1
    centered: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Map `[batch, H, W, C]` to `[batch, ceil(H / stride), ceil(W / stride), features]`."""
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.linear.default_kernel_init, shape, jnp.float32)
        x, kernel = promote_dtype(x, kernel, dtype=None)
        return lax.platform_dependent(
            x,
            kernel,
            cpu=partial(_conv_by_matmul, stride=self.stride, centered=self.centered),
            default=partial(_conv_native, stride=self.stride, centered=self.centered),
        )


def max_pool(x: jax.Array, window: tuple[int, int]) -> jax.Array:
    """Take the maximum of each tile of `[batch, H, W, C]`; the last tiles may be partial.

    Equal maxima share the gradient, where `nn.max_pool` gives it all to one of them.
    """
    batch, height, width, channels = x.shape
    rows, columns = -(-height // window[0]), -(-width // window[1])
    padding = [(0, 0), (0, rows * window[0] - height), (0, columns * window[1] - width), (0, 0)]
    x = jnp.pad(x, padding, constant_values=-jnp.inf)
    return x.reshape(batch, rows, window[0], columns, window[1], channels).max((2, 4))


def sliding_max_pool(x: jax.Array, size: int, stride: int, centered: bool) -> jax.Array:
    """Max-pool `[batch, H, W, C]` with windows that may overlap, padded as `Conv` does."""
    return reduce(jnp.maximum, _windows(x, size, stride, -jnp.inf, centered))


def average_to_grid(x: jax.Array, size: int) -> jax.Array:
    """Average `[batch, H, W, C]` over near-equal bands, to at most `size` rows and columns."""
    for axis in (1, 2):
        if x.shape[axis] > size:
            edges = [band * x.shape[axis] // size for band in range(1, size)]
            x = jnp.stack([band.mean(axis) for band in jnp.split(x, edges, axis)], axis)
    return x
