"""Q-Match (Mulc and Dwibedi, 2023): match a clean row's distribution over a queue of others."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree, l2_normalize
from ..engine.tracing.compiling import PlatformJit
from .base import PretextTrainingAlgo
from .parts import apply_to_each, cross_entropy, follow, mlp_head
from .settings import Positive, Share, Size, ViewSetting


@functools.partial(PlatformJit, static_argnums=1)  # one compilation, not one per operation
def _random_directions(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return l2_normalize(jax.random.normal(key, shape))


class QMatch(PretextTrainingAlgo):
    """A student that sees a view of a row learns which queued rows its teacher finds it like."""

    views: ViewSetting = None
    corruption: Share = 0.4
    teacher_corruption: Share = 0.0
    temperature: Positive = 0.1
    teacher_temperature: Positive = 0.04
    momentum: Share = 0.0
    centered: bool = True
    """Subtract the batch's mean projection. Otherwise all rows can drift to one direction."""
    queue_size: Size = 512
    head_width: Size = 256
    projection_width: Size = 128
    traced_settings = ("corruption", "temperature", "teacher_temperature", "momentum")

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": mlp_head(self.head_width, self.projection_width)}

    def init_algo_state(self, params: Tree, key: jax.Array) -> Tree:
        queue = _random_directions(key, (self.queue_size, self.projection_width))
        return {"teacher": params, "queue": queue}

    def _direction(self, projection: jax.Array) -> jax.Array:
        return l2_normalize(projection - projection.mean(0) if self.centered else projection)

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        own, clean = jax.lax.stop_gradient(ctx.algo_state), batch
        noisy = self.draw_view(batch, ctx.rng("student"))
        if self.teacher_corruption:
            columns, key = self.columns_of(batch), ctx.rng("teacher")
            swapped, _ = columns.swap(key, batch["features"], self.teacher_corruption)
            clean = {**batch, "features": swapped}
        (taught,), _ = apply_to_each(self, own["teacher"], state, ctx, [clean])
        teacher = self._direction(taught["projector"])
        (out,), state = apply_to_each(self, params, state, ctx, [noisy])
        truth = jax.nn.softmax((teacher / self.teacher_temperature) @ own["queue"].T)
        logits = (self._direction(out["projector"]) / self.temperature) @ own["queue"].T
        return cross_entropy(truth, logits), Aux(state, extras=teacher)

    def after_update(self, algo_state: Tree, params: Tree, aux: Aux) -> Tree:
        return {
            "teacher": follow(algo_state["teacher"], params, self.momentum),
            "queue": jnp.concatenate([aux.extras, algo_state["queue"]])[: self.queue_size],
        }
