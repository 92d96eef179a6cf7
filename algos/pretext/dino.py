"""DINO (Caron et al., 2021): match a slow teacher's sharpened choice among prototypes."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainalgo.models import MLP

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from .base import PretextTrainingAlgo
from .parts import apply_to_each, cosines, cross_entropy, follow
from .settings import Positive, Share, Size, ViewSetting


class _Head(nn.Module):
    width: int
    bottleneck: int
    prototypes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The projection `[batch, bottleneck]`, and its cosines `[batch, prototypes]`."""
        z = MLP(self.bottleneck, (self.width, self.width), activation="gelu", name="mlp")(x)
        shape = (self.prototypes, self.bottleneck)
        prototypes = self.param("prototypes", nn.initializers.normal(self.bottleneck**-0.5), shape)
        return z, cosines(z, prototypes)


class DINO(PretextTrainingAlgo):
    """The teacher is a moving average of the student, with batch statistics of its own."""

    views: ViewSetting = None
    corruption: Share = 0.4
    temperature: Positive = 0.1
    teacher_temperature: Positive = 0.04
    momentum: Share = 0.99
    center_momentum: Share = 0.9
    head_width: Size = 256
    projection_width: Size = 64
    prototypes: Size = 256
    traced_settings = ("corruption", "temperature", "teacher_temperature", "momentum")

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": _Head(self.head_width, self.projection_width, self.prototypes)}

    def init_algo_state(self, params: Tree, key: jax.Array) -> Tree:
        center = jnp.zeros(self.prototypes)
        return {"teacher": params, "state": self.state, "center": center, "started": False}

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        own = jax.lax.stop_gradient(ctx.algo_state)
        views = self.draw_views(batch, ctx)
        taught, teacher_state = apply_to_each(self, own["teacher"], own["state"], ctx, views)
        learnt, state = apply_to_each(self, params, state, ctx, views)
        teacher, student = (
            jnp.stack([o["projector"][1] for o in outs]) for outs in (taught, learnt)
        )
        mean = teacher.mean((0, 1))
        center = jnp.where(own["started"], own["center"], mean)
        truth = jax.nn.softmax((teacher - center) / self.teacher_temperature)
        extras = {
            "state": {kind: teacher_state[kind] for kind in own["state"]},
            "center": follow(center, mean, self.center_momentum),
        }
        return cross_entropy(truth, student[::-1] / self.temperature), Aux(state, extras=extras)

    def after_update(self, algo_state: Tree, params: Tree, aux: Aux) -> Tree:
        teacher = follow(algo_state["teacher"], params, self.momentum)
        return {"teacher": teacher, "started": True, **aux.extras}
