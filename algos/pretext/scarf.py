"""SCARF (Bahri et al., 2022): pair each row with its copy, in which some cells are redrawn."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.data.split import Split

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from .base import PretextTrainingAlgo
from .parts import apply_to_each, cosines, cross_entropy, mlp_head
from .settings import Positive, Share, Size, ViewSetting

MOST_POOL_VALUES = 1 << 22


class SCARF(PretextTrainingAlgo):
    """The new values come from the training rows, or from a sample of 4M values of them."""

    views: ViewSetting = None
    corruption: Share = 0.3
    temperature: Positive = 1.0
    head_width: Size = 256
    projection_width: Size = 128
    traced_settings = ("corruption", "temperature")
    _pool: jax.Array | None
    _real_in_pool: jax.Array | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._keep_pool()

    def _keep_pool(self) -> None:
        train = self.as_dataset()["train"]
        if not Split.of(train).seekable:  # a stream's passes may differ, so the batch is the pool
            self._pool = self._real_in_pool = None
            return
        x = train["features"]
        most = max(MOST_POOL_VALUES // self.columns.features, self.batch_size)
        rows = np.sort(np.random.RandomState(self.seed).permutation(len(x))[:most])
        self._pool = jnp.asarray(x[rows])
        named = {name: jnp.asarray(a[rows]) for name, a in self.sequence_inputs(train).items()}
        self._real_in_pool = self.real_features(named | {"features": self._pool})

    def heads(self) -> dict[str, nn.Module]:
        return {"projector": mlp_head(self.head_width, self.projection_width)}

    def _corrupted(self, key: jax.Array, batch: Batch) -> jax.Array:
        x, columns = batch["features"], self.columns_of(batch)
        pool = (x, columns.real) if self._pool is None else (self._pool, self._real_in_pool)
        return columns.redraw(key, x, self.corruption, *pool)[0]

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        noisy = self.draw_view(batch, ctx.rng("redraw"))
        (other, clean), state = apply_to_each(self, params, state, ctx, [noisy, batch])
        logits = cosines(clean["projector"], other["projector"]) / self.temperature
        return cross_entropy(jnp.eye(len(logits)), logits), Aux(state)

    def run(self) -> tuple[Tree, Tree]:
        self._keep_pool()  # the data may have been replaced
        return super().run()
