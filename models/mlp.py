"""A multilayer perceptron."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from . import _fields
from ._layers import NORMS, normalize


class MLP(nn.Module):
    """Hidden layers of dense, norm, activation and dropout, then a linear head.

    Attributes:
        outputs: Size of the output, such as the number of classes. `None` leaves the head out,
            which makes an encoder.
        hidden: Width of each hidden layer; `()` gives a linear model.
        dropout: Share of hidden units dropped in training.
        norm: `None`, `"batch"` or `"layer"`.
        activation: Name of the activation, such as `"relu"` or `"gelu"`.
    """

    outputs: int | None
    hidden: Sequence[int] = (64, 64)
    dropout: float = 0.0
    norm: str | None = None
    activation: str = "relu"

    def __post_init__(self) -> None:
        _fields.check_optional_counts(self, "outputs")
        _fields.check_sizes(self, "hidden", allow_empty=self.outputs is not None)
        _fields.check_dropout(self)
        _fields.check_choice(self, "norm", NORMS)
        _fields.check_choice(self, "activation", _fields.ACTIVATIONS)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Map `[batch, ...]`, flattened after the first axis, to `[batch, outputs]`."""
        x = _fields.as_rows(self, x)
        for index, width in enumerate(self.hidden):
            # Batch norm subtracts any bias again.
            x = nn.Dense(width, use_bias=self.norm != "batch", name=f"dense_{index}")(x)
            x = normalize(x, self.norm, train, f"norm_{index}")
            x = _fields.ACTIVATIONS[self.activation](x)
            x = nn.Dropout(self.dropout, deterministic=not train, name=f"dropout_{index}")(x)
        return x if self.outputs is None else nn.Dense(self.outputs, name="head")(x)
