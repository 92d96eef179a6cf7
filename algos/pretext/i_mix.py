"""i-Mix (Lee et al., 2021), in its N-pair form: tell which two rows a blend was made from."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..engine.step.random_bits import symmetric_beta
from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from .base import PretextTrainingAlgo
from .parts import apply_to_each, cosines, cross_entropy, mlp_head
from .settings import Positive, Size, ViewSetting


class IMix(PretextTrainingAlgo):
    """Each row keeps the larger part of a Beta(`mixup`, `mixup`) split with a random partner."""

    views: ViewSetting = None
    mixup: Positive = 1.0
    temperature: Positive = 0.1
    head_width: Size = 256
    projection_width: Size = 128
    traced_settings = ("temperature",)

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": mlp_head(self.head_width, self.projection_width)}

    def _draw(self, ctx: Context, rows: int) -> tuple[jax.Array, jax.Array]:
        """Each row's own share and its partner, both `[batch]`."""
        key = ctx.rng("share")
        if self.mixup == 1:  # the same distribution, from half as many draws
            share = jax.random.uniform(key, (rows,))
        else:
            share = symmetric_beta(key, self.mixup, (rows,))
        return jnp.maximum(share, 1 - share), jax.random.permutation(ctx.rng("partner"), rows)

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        first, second = self.draw_views(batch, ctx) if self.views else (batch, batch)
        x = first["features"]
        share, partner = self._draw(ctx, len(x))

        def blend(rows: jax.Array) -> jax.Array:
            own = share.reshape(-1, *(1,) * (rows.ndim - 1))
            return own * rows + (1 - own) * rows[partner]

        blended, real = blend(x), self.real_features(first)
        if real is not None:
            blended = jnp.where(real[partner].reshape(x.shape), blended, x)
        views = [{**first, "features": blended}, second]
        (mixed, clean), state = apply_to_each(self, params, state, ctx, views)
        logits = cosines(mixed["projector"], clean["projector"]) / self.temperature
        return cross_entropy(blend(jnp.eye(len(x))), logits), Aux(state)
