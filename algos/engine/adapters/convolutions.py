"""Flax's small convolutions as matrix products, which a CPU trains up to twice as fast.

Products also keep their speed in a compiled loop, where XLA's own convolution loses most of it.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

MOST_CELLS = 9  # from 5x5 on, copying the patches costs what the product gains
MOST_PATCH_BYTES = 64 << 20  # the patches stay in memory for the backward pass


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
    """`lax.conv_general_dilated` for `x` `[batch, *space, in]` and `kernel` `[*cells, in, out]`."""

    def native(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    cells = kernel.shape[:-2]
    dense = {*options["lhs_dilation"], *options["rhs_dilation"], options["feature_group_count"]}
    own_type = options.get("preferred_element_type") or options.get("out_sharding")
    if dense != {1} or own_type or math.prod(cells) > MOST_CELLS:
        return native(x, kernel)
    out = jax.eval_shape(native, x, kernel).shape
    if not 0 < math.prod((*out[:-1], *kernel.shape[:-1])) * x.dtype.itemsize <= MOST_PATCH_BYTES:
        return native(x, kernel)
    pads = padding
    if isinstance(padding, str):
        pads = lax.padtype_to_pads(x.shape[1:-1], cells, strides, padding)

    def by_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
        edges = [(low, high, 0) for low, high in ((0, 0), *pads, (0, 0))]
        x = lax.pad(x, jnp.zeros((), x.dtype), edges)
        reach = [(size - 1) * stride + 1 for size, stride in zip(out[1:-1], strides, strict=True)]
        shifted = []  # for each cell of the kernel, the inputs under it: [batch, *out_space, in]
        for cell in itertools.product(*map(range, cells)):
            limits = (len(x), *map(sum, zip(cell, reach, strict=True)), x.shape[-1])
            shifted.append(lax.slice(x, (0, *cell, 0), limits, (1, *strides, 1)))
        patches, weights = (lax.collapse(a, 0, -1) for a in (jnp.concatenate(shifted, -1), kernel))
        return jnp.dot(patches, weights, precision=options["precision"]).reshape(out)

    return lax.platform_dependent(x, kernel, cpu=by_product, default=native)


def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A Linen interceptor that gives `convolve` to each `nn.Conv` with no function of its own."""
    layer = context.module
    if type(layer) is nn.Conv and layer.conv_general_dilated is None:
        object.__setattr__(layer, "conv_general_dilated", convolve)  # on the bound copy alone
    return call(*args, **kwargs)
