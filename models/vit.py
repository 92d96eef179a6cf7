"""A vision transformer."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from . import _fields
from ._fields import Positive, Share
from ._layers import cut_patches, embed_patches, exact_gelu, head, self_attention

INIT: Any = nn.initializers.normal(0.02)


class Block(nn.Module):
    """A pre-norm transformer block, over `[batch, tokens, width]`."""

    heads: int
    dense_width: int
    dropout: float = 0.0
    layer_scale: bool = False
    epsilon: float = 1e-6
    exact_gelu: bool = False

    def _branch(self, y: jax.Array, name: str) -> jax.Array:
        if self.layer_scale:
            y *= self.param(name, nn.initializers.ones, y.shape[-1:], jnp.float32)
        return y

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        dropout = nn.Dropout(self.dropout, deterministic=not train, name="dropout")
        y = nn.LayerNorm(self.epsilon, name="attention_norm")(x)
        x = x + dropout(self._branch(self_attention(y, None, self.heads), "attention_gain"))
        y = nn.LayerNorm(self.epsilon, name="dense_norm")(x)
        y = nn.Dense(self.dense_width, name="dense_0")(y)
        y = nn.Dense(x.shape[-1], name="dense_1")(exact_gelu(y) if self.exact_gelu else nn.gelu(y))
        return x + dropout(self._branch(y, "dense_gain"))


class ViT(nn.Module):
    """Embedded patches, pre-norm transformer blocks, a mean over patches and a linear head.

    Images that the patch does not divide are padded with zeros at the bottom and right. The
    positions are learned, so the parameters fit one grid of patches, unless `grid` is set.

    Attributes:
        outputs: Size of the output, such as the number of classes. `None` makes an encoder, which
            returns what the head would read.
        patch_size: Side of a square patch, in pixels.
        width: Size of each patch's embedding; a multiple of `heads`.
        depth: Number of blocks.
        heads: Attention heads in each block.
        expansion: Hidden width of a block's dense layers, as a multiple of `width`.
        dropout: Share of each residual branch's outputs dropped in training.
        grid: Learn positions for this many patches a side, and resize them to suit any image.
            Pixels beyond the last whole patch are then left out.
        class_token: The head reads a learned token, in place of the mean.
        layer_scale: Each residual branch has a learned gain for each feature.
        dense_width: That hidden width itself, in place of `expansion`.
        epsilon: Of the layer norms.
        exact_gelu: Use the GELU itself, as PyTorch does, and not its approximation by tanh.
    """

    outputs: int | None
    patch_size: int = 4
    width: int = 64
    depth: int = 4
    heads: int = 4
    expansion: int = 2
    dropout: Share = 0.0
    grid: int | None = None
    class_token: bool = False
    layer_scale: bool = False
    dense_width: int | None = None
    epsilon: Positive = 1e-6
    exact_gelu: bool = False

    def __post_init__(self) -> None:
        _fields.check_fields(self, ViT)
        _fields.check_heads(self)
        super().__post_init__()

    def _embed_any_size(self, x: jax.Array, grid: int) -> jax.Array:
        x, size = _fields.as_images(self, x), self.patch_size
        rows, columns = (side // size for side in x.shape[1:3])
        _fields.require(self, rows and columns, "patch_size", f"images larger than {x.shape[1:3]}")
        patches = cut_patches(x[:, : rows * size, : columns * size], size)
        positions = self.param("position_embedding", INIT, (grid, grid, self.width), jnp.float32)
        # Pretrained positions were learned under PyTorch's bicubic, which is not JAX's usual one.
        method = jax.image.ResizeMethod.CUBIC_PYTORCH
        positions = jax.image.resize(positions, (rows, columns, self.width), method, False)
        return jax.lax.collapse(nn.Dense(self.width, name="embed")(patches) + positions, 1, 3)

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train: bool = False,
        *,
        pooled: bool = True,
        shown: jax.Array | None = None,
    ) -> jax.Array:
        """Map `[batch, H, W, C]` or `[batch, H, W]` to `[batch, outputs]`.

        Unless `pooled`, it returns `[batch, tokens, width]`: any class token, then the patches.
        With `shown`, `[batch, count]`, only the patches of those numbers are read.
        """
        if self.grid is None:
            x = embed_patches(self, x, self.patch_size, self.width)
        else:
            x = self._embed_any_size(x, self.grid)
        if shown is not None:
            x = jnp.take_along_axis(x, shown[..., None], 1)
        if self.class_token:
            token = self.param("class_token", INIT, (self.width,), jnp.float32)
            x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, self.width)), x], 1)
        dense_width = self.dense_width or self.expansion * self.width
        fields = (self.heads, dense_width, self.dropout, self.layer_scale, self.epsilon)
        for index in range(self.depth):
            x = Block(*fields, self.exact_gelu, name=f"block_{index}")(x, train)
        x = nn.LayerNorm(self.epsilon, name="final_norm")(x)
        return head(x[:, 0] if self.class_token else x.mean(1), self.outputs) if pooled else x
