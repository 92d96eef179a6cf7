"""TS2Vec (Yue et al., 2022): where two crops overlap, each step picks out itself in the other."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..engine.errors import require
from ..engine.step.random_bits import hashed_key
from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from ..views.drawing import draw, in_turn
from ..views.series import SeriesViews, from_step, lengths_of, real_steps
from .base import PretextTrainingAlgo
from .parts import follow
from .settings import Share, ViewSetting

EXCLUDED = -1e30  # a logit that, unlike minus infinity, has a gradient


def _contrast(z: jax.Array, real: jax.Array, rivals: Any = True) -> jax.Array:
    """InfoNCE `[groups, members]` within each group of `[2, groups, members, width]`.

    Only `real` members are negatives, and only of those that `rivals` `[members, members]` allows.
    """
    both, count = jnp.concatenate([z[0], z[1]], 1), z.shape[2]
    others = np.tile(np.broadcast_to(rivals, (count, count)), (2, 2)) & ~np.eye(
        2 * count, dtype=bool
    )
    logits = jnp.where(others & jnp.tile(real, 2)[:, None], both @ both.mT, EXCLUDED)
    totals = jax.nn.logsumexp(logits, -1)
    return (totals[:, :count] + totals[:, count:]) / 2 - (z[0] * z[1]).sum(-1)


def hierarchical_loss(z: jax.Array, real: jax.Array) -> jax.Array:
    """For two views `[2, batch, time, width]` whose overlap is the first steps, `real`.

    Each level halves the time by its maxima, and counts if any of the overlap is left. The levels
    lie end to end, since a loss for each would take several times as long to compile.
    """
    levels, time = [(z, real)], z.shape[2]
    while (half := z.shape[2] // 2) > 0:
        z, real = jnp.maximum(z[:, :, : 2 * half : 2], z[:, :, 1::2]), real[:, 1::2]
        levels.append((z, real))
    z, real = (
        jnp.concatenate(parts, axis)
        for parts, axis in zip(zip(*levels, strict=True), (2, 1), strict=True)
    )
    level = np.repeat(np.arange(len(levels)), [own.shape[1] for _, own in levels])
    across_time = [
        _contrast(z[:, :, part], real[:, part], level[part, None] == level[part])
        for part in (slice(time), slice(time, None))
    ]
    losses = (_contrast(z.swapaxes(1, 2), real.T).T + jnp.concatenate(across_time, 1)) / 2
    in_level = np.eye(len(levels), dtype=np.float32)[level]
    totals, counts = jnp.where(real, losses, 0).sum(0) @ in_level, real.sum(0) @ in_level
    return (totals / counts.clip(1)).sum() / (counts > 0).sum().clip(1)


def _between(low: Any, high: Any, luck: jax.Array) -> jax.Array:
    """A whole number from `low` to `high`, by `luck` in [0, 1)."""
    return jnp.minimum(low + (luck * (high - low + 1)).astype(jnp.int32), high)


class TS2Vec(PretextTrainingAlgo):
    """`model` returns "steps", as `DilatedCNN(None)` does. The weights are the mean over all steps.

    Attributes:
        views: drawn before the two crops. They must leave the steps in place, so a
            `SeriesViews` does without its own crop.
        hidden_share: of the steps, or the encoder's patches, that each crop hides.
    """

    views: ViewSetting = None
    hidden_share: Share = 0.5

    def _default_views(self, model: Any) -> None:
        return None

    def init_algo_state(self, params: Tree, key: jax.Array) -> Tree:
        return {"mean": params, "count": jnp.zeros(())}

    def after_update(self, algo_state: Tree, params: Tree, aux: Aux) -> Tree:
        count = algo_state["count"] + 1
        return {"mean": follow(algo_state["mean"], params, 1 - 1 / count), "count": count}

    def weights_to_evaluate(self, params: Tree, state: Tree, algo_state: Tree) -> tuple[Tree, Tree]:
        return algo_state["mean"], state

    def _encode(
        self, params: Tree, state: Tree, ctx: Context, view: Batch, crop: jax.Array
    ) -> tuple[jax.Array, Tree]:
        """The "steps" of `view`, of which the encoder sees the patches in `crop` `[batch, n]`."""
        x, size = view["features"], getattr(self.model, "patch_size", 1)
        hidden = jax.random.bernoulli(hashed_key(ctx.rng("hidden")), self.hidden_share, crop.shape)
        mask = real_steps(view) & crop.repeat(size, 1)[:, : x.shape[1]]
        taken = inspect.signature(self.model.__call__).parameters
        require("padding_mask" in taken, "TS2Vec needs an encoder that takes a padding_mask.")
        named = self.sequence_inputs(view) | {"padding_mask": mask}
        if "hidden" in taken:
            named["hidden"] = hidden
        else:
            x = jnp.where(hidden.reshape(hidden.shape + (1,) * (x.ndim - 2)), 0, x)
        out, state = self.apply(params, state, ctx, x, **named)
        require(
            isinstance(out, Mapping) and out.get("steps", x[:0]).shape[:2] == crop.shape,
            "TS2Vec needs an encoder that returns 'steps' [batch, time, width], such as "
            "DilatedCNN(None).",
        )
        return out["steps"], state

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        size, rows = getattr(self.model, "patch_size", 1), len(batch["features"])
        steps = jnp.arange(-(-batch["features"].shape[1] // size))
        lengths = -(-lengths_of(batch)[:, None] // size)
        luck = jax.random.uniform(ctx.rng("crops"), (4, rows, 1))
        overlap = jnp.minimum(_between(2, lengths.max(), luck[0, 0]), lengths)
        start = _between(0, lengths - overlap, luck[1])
        first, end = _between(0, start, luck[2]), _between(start + overlap, lengths, luck[3])
        left, right = (first <= steps) & (steps < start + overlap), (start <= steps) & (steps < end)
        pair = [batch, batch]
        if self.views:
            views = [
                replace(v, crop=1) if isinstance(v, SeriesViews) else v for v in in_turn(self.views)
            ]
            pair = [draw(views, ctx.rng(f"view_{index}"), batch, index) for index in range(2)]
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), *pair)
        z, state = self._encode(params, state, ctx, both, jnp.concatenate([left, right]))
        z = from_step(z, jnp.tile(start[:, 0], 2)).reshape(2, rows, *z.shape[1:])
        return hierarchical_loss(z, steps < overlap), Aux(state)
