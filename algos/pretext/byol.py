"""BYOL (Grill et al., 2020): predict a slow teacher's projection of the other view."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree, l2_normalize
from .base import PretextTrainingAlgo
from .parts import apply_to_each, follow, mlp_head
from .settings import Share, Size, ViewSetting


class _Head(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        """The projection and the prediction, both `[batch, outputs]`."""
        z = mlp_head(self.width, self.outputs, "mlp")(x, train)
        return z, mlp_head(self.width, self.outputs, "predictor")(z, train)


class BYOL(PretextTrainingAlgo):
    """The teacher is a moving average, whose `momentum` rises to 1 on a cosine over the budget."""

    views: ViewSetting = None
    corruption: Share = 0.4
    momentum: Share = 0.99
    head_width: Size = 256
    projection_width: Size = 128
    traced_settings = ("corruption", "momentum")

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": _Head(self.head_width, self.projection_width)}

    def init_algo_state(self, params: Tree, key: jax.Array) -> Tree:
        return {"teacher": params, "state": self.state, "budget": np.float32(np.inf)}

    def train_epoch(self) -> dict[str, Any]:
        # The budget is state and no setting, so that a longer one continues the same run.
        self.algo_state = self.algo_state | {"budget": np.float32(self.controls().total_steps)}
        return super().train_epoch()

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        own, views = jax.lax.stop_gradient(ctx.algo_state), self.draw_views(batch, ctx)
        taught, teacher_state = apply_to_each(self, own["teacher"], own["state"], ctx, views)
        learnt, state = apply_to_each(self, params, state, ctx, views)
        targets = l2_normalize(jnp.stack([out["projector"][0] for out in taught]))
        guesses = l2_normalize(jnp.stack([out["projector"][1] for out in learnt]))
        progress = jnp.minimum(ctx.step / own["budget"], 1)
        momentum = 1 - (1 - self.momentum) * (1 + jnp.cos(jnp.pi * progress)) / 2
        extras = {kind: teacher_state[kind] for kind in own["state"]}, momentum
        return (2 - 2 * (guesses * targets[::-1]).sum(-1)).mean(), Aux(state, extras=extras)

    def after_update(self, algo_state: Tree, params: Tree, aux: Aux) -> Tree:
        state, momentum = aux.extras
        teacher = follow(algo_state["teacher"], params, momentum)
        return algo_state | {"teacher": teacher, "state": state}
