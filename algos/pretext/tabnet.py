"""TabNet's pre-training (Arik and Pfister, 2021), on any encoder: restore hidden cells."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from .base import PretextTrainingAlgo
from .parts import as_rows, mlp_head
from .settings import Share, Size


class TabNetReconstruction(PretextTrainingAlgo):
    """The mean squared error of the hidden features, each in its batch's standard deviations."""

    corruption: Share = 0.5
    head_width: Size = 256
    traced_settings = ("corruption",)

    def heads(self) -> dict[str, nn.Module]:
        return {"decoder": mlp_head(self.head_width, self.columns.features)}

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        columns, real = self.columns_of(batch), self.real_features(batch)
        visible, mask = columns.hide(ctx.rng("hide"), batch["features"], self.corruption)
        out, state = self.apply(params, state, ctx, visible, **self.sequence_inputs(batch))
        x, mask = as_rows(batch["features"]), columns.per_feature(mask)
        # By its range, since rounding leaves a constant feature a tiny deviation.
        if real is None:
            deviation = jnp.where(jnp.ptp(x, 0) > 0, x.std(0), 1)
        else:
            varies = x.max(0, initial=-jnp.inf, where=real) > x.min(0, initial=jnp.inf, where=real)
            deviation = jnp.where(varies, x.std(0, where=real), 1)
        errors = jnp.where(mask, (out["decoder"] - x) / deviation, 0)
        return (errors**2).sum() / jnp.maximum(mask.sum(), 1), Aux(state, weight=mask.sum())
