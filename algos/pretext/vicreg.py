"""VICReg (Bardes et al., 2022): two views agree, while their features vary and stay apart."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from .base import PretextTrainingAlgo
from .parts import apply_to_each, mlp_head
from .settings import Amount, Share, Size, ViewSetting


def _variance(z: jax.Array) -> jax.Array:
    return jax.nn.relu(1 - jnp.sqrt(z.var(0) + 1e-4)).mean()


def _covariance(z: jax.Array) -> jax.Array:
    centered = z - z.mean(0)
    covariance = centered.T @ centered / max(len(z) - 1, 1)  # evaluation may end on one row
    return (jnp.where(jnp.eye(z.shape[1]), 0, covariance) ** 2).sum() / z.shape[1]


class VICReg(PretextTrainingAlgo):
    """The three terms are taken on an expander's output, as in the paper."""

    views: ViewSetting = None
    corruption: Share = 0.4
    invariance_weight: Amount = 25.0
    variance_weight: Amount = 25.0
    covariance_weight: Amount = 1.0
    head_width: Size = 256
    projection_width: Size = 256
    traced_settings = ("corruption", "invariance_weight", "variance_weight", "covariance_weight")

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": mlp_head(self.head_width, self.projection_width)}

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        views = self.draw_views(batch, ctx)
        outputs, state = apply_to_each(self, params, state, ctx, views)
        first, second = (out["projector"] for out in outputs)
        terms = {
            "invariance_loss": ((first - second) ** 2).mean(),
            "variance_loss": _variance(first) + _variance(second),
            "covariance_loss": _covariance(first) + _covariance(second),
        }
        weights = (self.invariance_weight, self.variance_weight, self.covariance_weight)
        loss = sum(weight * term for weight, term in zip(weights, terms.values(), strict=True))
        return jnp.asarray(loss), Aux(state, terms)
