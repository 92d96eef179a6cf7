"""SimCLR (Chen et al., 2020): pick out a view's partner among all the views of the batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree, l2_normalize
from .base import PretextTrainingAlgo
from .parts import apply_to_each, mlp_head
from .settings import Positive, Share, Size, ViewSetting


class SimCLR(PretextTrainingAlgo):
    """The normalised temperature-scaled cross-entropy of two views."""

    views: ViewSetting = None
    corruption: Share = 0.4
    temperature: Positive = 0.3
    head_width: Size = 256
    projection_width: Size = 128
    traced_settings = ("corruption", "temperature")

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": mlp_head(self.head_width, self.projection_width)}

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        views = self.draw_views(batch, ctx)
        outputs, state = apply_to_each(self, params, state, ctx, views)
        first, second = (l2_normalize(out["projector"]) for out in outputs)
        both = jnp.concatenate([first, second])
        others = jnp.where(
            jnp.eye(len(both), dtype=bool), -jnp.inf, both @ both.T / self.temperature
        )
        partners = (first * second).sum(-1) / self.temperature
        return jax.nn.logsumexp(others, -1).mean() - partners.mean(), Aux(state)
