"""A vision transformer."""

import flax.linen as nn
import jax

from . import _fields
from ._fields import Share
from ._layers import embed_patches, self_attention


class _Block(nn.Module):
    heads: int
    expansion: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        dropout = nn.Dropout(self.dropout, deterministic=not train, name="dropout")
        y = nn.LayerNorm(name="attention_norm")(x)
        x = x + dropout(self_attention(y, None, self.heads))
        y = nn.LayerNorm(name="dense_norm")(x)
        y = nn.gelu(nn.Dense(self.expansion * width, name="dense_0")(y))
        return x + dropout(nn.Dense(width, name="dense_1")(y))


class ViT(nn.Module):
    """Embedded patches, pre-norm transformer blocks, a mean over patches and a linear head.

    Images that the patch does not divide are padded with zeros at the bottom and right. The
    positions are learned, so the parameters fit one grid of patches.

    Attributes:
        outputs: Size of the output, such as the number of classes.
        patch_size: Side of a square patch, in pixels.
        width: Size of each patch's embedding; a multiple of `heads`.
        depth: Number of blocks.
        heads: Attention heads in each block.
        expansion: Hidden width of a block's dense layers, as a multiple of `width`.
        dropout: Share of each residual branch's outputs dropped in training.
    """

    outputs: int
    patch_size: int = 4
    width: int = 64
    depth: int = 4
    heads: int = 4
    expansion: int = 2
    dropout: Share = 0.0

    def __post_init__(self) -> None:
        _fields.check_fields(self, ViT)
        _fields.check_heads(self)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Map `[batch, H, W, C]` or `[batch, H, W]` to `[batch, outputs]`."""
        x = embed_patches(self, x, self.patch_size, self.width)
        for index in range(self.depth):
            x = _Block(self.heads, self.expansion, self.dropout, name=f"block_{index}")(x, train)
        x = nn.LayerNorm(name="final_norm")(x).mean(1)
        return nn.Dense(self.outputs, name="head")(x)
