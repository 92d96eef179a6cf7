"""VIME (Yoon et al., 2020): find the swapped cells, and restore them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from .base import PretextTrainingAlgo
from .parts import as_rows, mlp_head
from .settings import Amount, Share, Size


class VIME(PretextTrainingAlgo):
    """The mask's cross-entropy, summed over columns, plus the weighted mean squared error."""

    corruption: Share = 0.4
    reconstruction_weight: Amount = 100.0  # the paper's alpha
    head_width: Size = 256
    traced_settings = ("corruption", "reconstruction_weight")

    def heads(self) -> dict[str, nn.Module]:
        return {
            "decoder": mlp_head(self.head_width, self.columns.features),
            "detector": mlp_head(self.head_width, self.columns.count),
        }

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        columns, real = self.columns_of(batch), self.real_features(batch)
        noisy, mask = columns.swap(ctx.rng("swap"), batch["features"], self.corruption)
        out, state = self.apply(params, state, ctx, noisy, **self.sequence_inputs(batch))
        detection = optax.sigmoid_binary_cross_entropy(out["detector"], mask)
        detection = detection.sum(-1, where=None if real is None else columns.per_column(real))
        error = ((out["decoder"] - as_rows(batch["features"])) ** 2).mean(-1, where=real)
        if real is not None:
            error = jnp.where(real.any(-1), error, 0)
        metrics = {"mask_loss": detection, "reconstruction_loss": error}
        return (detection + self.reconstruction_weight * error).mean(), Aux(state, metrics)
