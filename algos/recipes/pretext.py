"""The encoders of `train-pretext`. Its other defaults are those of `pretrain_and_compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from ..engine.options import check_choice
from ..pretext import DEFAULT_ENCODER
from .shared import Settings, build_model

if TYPE_CHECKING:
    import flax.linen as nn

EncoderName = Literal["mlp", "resmlp"]
ENCODERS: dict[str, tuple[str, Settings]] = {
    "mlp": ("MLP", DEFAULT_ENCODER),
    "resmlp": ("ResidualMLP", {"width": 192, "norm": "batch", "dropout": 0.0}),
}


def pretext_encoder(model: EncoderName = "mlp", model_args: Settings | None = None) -> nn.Module:
    """The encoder that `trainalgo train-pretext` would build, for `pretrain_and_compare`."""
    check_choice("model", model, EncoderName)
    return build_model(model, *ENCODERS[model], model_args, outputs=None)
