"""SimSiam (Chen and He, 2021): predict the other view's projection, which is held still."""

import flax.linen as nn
import jax

from trainalgo.models import MLP

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree, l2_normalize
from .base import PretextTrainingAlgo
from .parts import apply_to_each
from .settings import Share, Size, ViewSetting


class _Head(nn.Module):
    width: int
    bottleneck: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        """The projection and the prediction, both `[batch, width]`."""
        z = MLP(self.width, (self.width, self.width), norm="batch", name="mlp")(x, train)
        z = nn.BatchNorm(not train, momentum=0.9, use_bias=False, use_scale=False, name="norm")(z)
        return z, MLP(self.width, (self.bottleneck,), norm="batch", name="predictor")(z, train)


class SimSiam(PretextTrainingAlgo):
    """The negative cosine between each view's prediction and the other's projection."""

    views: ViewSetting = None
    corruption: Share = 0.4
    head_width: Size = 256
    predictor_width: Size = 64
    traced_settings = ("corruption",)

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": _Head(self.head_width, self.predictor_width)}

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        views = self.draw_views(batch, ctx)
        outputs, state = apply_to_each(self, params, state, ctx, views)
        (z1, guess1), (z2, guess2) = (map(l2_normalize, out["projector"]) for out in outputs)
        z1, z2 = jax.lax.stop_gradient((z1, z2))
        return -(guess1 * z2 + guess2 * z1).sum(-1).mean() / 2, Aux(state)
