"""LeJEPA (Balestriero and LeCun, 2025): views agree, and their projections look Gaussian."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.models import MLP

from ..engine.errors import require
from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree, l2_normalize
from .base import PretextTrainingAlgo
from .parts import apply_to_each
from .settings import Share, Size, ViewSetting

FREQUENCIES = np.linspace(0, 3, 17, dtype=np.float32)


def sigreg(z: jax.Array, directions: jax.Array) -> jax.Array:
    """The Epps-Pulley statistic of `[views, batch, width]` along unit `[directions, width]`.

    It is the distance between the rows' characteristic function and a standard Gaussian's.
    """
    angles = (z @ directions.T)[..., None] * FREQUENCIES
    gaussian = np.exp(-(FREQUENCIES**2) / 2)
    errors = (jnp.cos(angles).mean(1) - gaussian) ** 2 + jnp.sin(angles).mean(1) ** 2
    return 2 * z.shape[1] * jnp.trapezoid(errors * gaussian, FREQUENCIES).mean()


class LeJEPA(PretextTrainingAlgo):
    """It has no teacher and no predictor: SIGReg alone keeps the projections from collapsing."""

    views: ViewSetting = None
    corruption: Share = 0.4
    view_count: Size = 4
    sigreg_weight: Share = 0.02
    directions: Size = 256
    head_width: Size = 256
    projection_width: Size = 16
    traced_settings = ("corruption", "sigreg_weight")

    def heads(self) -> dict[str, nn.Module]:
        require(self.view_count > 1, "view_count must be 2 or more, since views are compared.")
        return {"projector": MLP(self.projection_width, (self.head_width,) * 2, norm="batch")}

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        views = self.draw_views(batch, ctx, self.view_count)
        outputs, state = apply_to_each(self, params, state, ctx, views)
        z = jnp.stack([out["projector"] for out in outputs])
        drawn = jax.random.normal(ctx.rng("directions"), (self.directions, z.shape[2]))
        invariance, shape = z.var(0).mean(), sigreg(z, l2_normalize(drawn))
        loss = (1 - self.sigreg_weight) * invariance + self.sigreg_weight * shape
        return loss, Aux(state, {"invariance_loss": invariance, "sigreg_loss": shape})
