"""A multilayer perceptron."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from . import _fields
from ._fields import Share, SizesOrEmpty
from ._layers import Activation, Norm, activate, head, normalize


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
    hidden: SizesOrEmpty = (64, 64)
    dropout: Share = 0.0
    norm: Norm = None
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        _fields.check_fields(self, MLP)
        if self.outputs is None:  # an encoder needs at least one layer
            _fields.check_field(self, "hidden", Sequence[int])
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Map `[batch, ...]`, flattened after the first axis, to `[batch, outputs]`."""
        x = _fields.as_rows(self, x)
        for index, width in enumerate(self.hidden):
            # Batch norm subtracts any bias again.
            x = nn.Dense(width, use_bias=self.norm != "batch", name=f"dense_{index}")(x)
            x = normalize(x, self.norm, train, f"norm_{index}")
            x = activate(x, self.activation)
            x = nn.Dropout(self.dropout, deterministic=not train, name=f"dropout_{index}")(x)
        return head(x, self.outputs)
