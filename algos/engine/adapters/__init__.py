"""The only code that touches a model. `adapt` picks the `base.Adapter` for its library.

`linen` and `nnx` initialise and apply a model on plain nested dicts. `layers` steps in between a
model and its layers, which `precision` uses for bfloat16. `remat` and `convolutions` change how
Linen blocks and convolutions run, and `sequence_inputs` finds what a model takes by name.
"""

from typing import Any

import flax.linen as nn

from ..errors import require
from .base import Adapter, NoModel
from .linen import LinenAdapter


def adapt(model: Any, eval_model: Any = None) -> Adapter:
    if model is None:
        return NoModel(None, None)
    if isinstance(model, nn.Module) and isinstance(eval_model, nn.Module | None):
        return LinenAdapter(model, eval_model)
    # NNX takes a while to import, and Linen users need not wait for it.
    from flax.nnx import Module

    from .nnx import NNXAdapter

    require(
        isinstance(model, Module) and isinstance(eval_model, Module | None),
        "model and eval_model must be instances of Flax modules, both Linen or both NNX, such as "
        f"MLP(hidden=(64,), outputs=10); got {model!r:.80} and {eval_model!r:.80}.",
    )
    return NNXAdapter(model, eval_model)
