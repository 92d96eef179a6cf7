"""A residual multilayer perceptron for tables."""

import flax.linen as nn
import jax

from . import _fields
from ._fields import Share
from ._layers import Activation, Norm, activate, head, normalize


class _Block(nn.Module):
    expansion: int
    dropout: float
    norm: Norm
    activation: Activation

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        y = normalize(x, self.norm, train, "norm")
        y = nn.Dense(self.expansion * width, name="dense_0")(y)
        y = activate(y, self.activation)
        y = nn.Dropout(self.dropout, deterministic=not train, name="dropout")(y)
        return x + nn.Dense(width, name="dense_1")(y)


class ResidualMLP(nn.Module):
    """A linear embedding, pre-norm residual blocks, then norm, activation and a linear head.

    Attributes:
        outputs: Size of the output, such as the number of classes. `None` leaves the head out,
            which makes an encoder.
        width: Width of the residual stream.
        depth: Number of blocks, each with two dense layers.
        expansion: A block's hidden width, as a multiple of `width`.
        dropout: Share of each block's hidden units dropped in training.
        norm: `"layer"`, `"batch"` or `None`.
        activation: Name of the activation, such as `"relu"` or `"gelu"`.
    """

    outputs: int | None
    width: int = 128
    depth: int = 2
    expansion: int = 2
    dropout: Share = 0.1
    norm: Norm = "layer"
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        _fields.check_fields(self, ResidualMLP)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Map `[batch, ...]`, flattened after the first axis, to `[batch, outputs]`."""
        x = nn.Dense(self.width, name="embed")(_fields.as_rows(self, x))
        for index in range(self.depth):
            x = _Block(
                self.expansion, self.dropout, self.norm, self.activation, name=f"block_{index}"
            )(x, train)
        x = activate(normalize(x, self.norm, train, "final_norm"), self.activation)
        return head(x, self.outputs)
