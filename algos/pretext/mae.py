"""MAE (He et al., 2022): restore the patches that a ViT was not shown."""

from typing import Any

import jax
import jax.numpy as jnp

from trainalgo.models import ViT
from trainalgo.models._layers import cut_patches

from ..encoders import PatchModel
from ..engine.adapters.sequence_inputs import unwrapped
from ..engine.errors import require
from ..engine.step.state import Aux, Context
from ..engine.step.trees import Batch, Tree
from ..views.defaults import default_views
from ..views.images import ImageViews
from .base import PretextTrainingAlgo
from .settings import Share, Size, ViewSetting


class MAE(PretextTrainingAlgo):
    """`model` is a `ViT(None)`. The loss is the squared error of each hidden patch, standardised.

    Attributes:
        views: of which one is drawn. By default it only crops, and flips if the data may be.
        hidden_share: of each image's patches.
    """

    views: ViewSetting = None
    hidden_share: Share = 0.75
    decoder_width: Size = 64
    decoder_depth: Size = 2

    def _default_views(self, model: Any) -> ImageViews:
        found = default_views(self.as_dataset(), model)
        usual = found if isinstance(found, ImageViews) else ImageViews()
        return ImageViews(usual.crop, flip=usual.flip, jitter=0, grey=0, blur=0)

    def _with_heads(self, model: Any) -> Any:
        if isinstance(model, PatchModel):
            return model
        require(
            isinstance(unwrapped(model), ViT) and getattr(model, "outputs", None) is None,
            "MAE needs a vision transformer without a head, such as ViT(None), or --model vit.",
        )
        return PatchModel(model, width=self.decoder_width, depth=self.decoder_depth)

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        x = self.draw_views(batch, ctx, 1)[0]["features"]
        x, vit = x.reshape(*x.shape[:3], -1), unwrapped(self.model)
        size = vit.patch_size
        whole = x[:, : x.shape[1] // size * size, : x.shape[2] // size * size] if vit.grid else x
        patches = jax.lax.collapse(cut_patches(whole.astype(jnp.float32), size), 1, 3)
        count = round((1 - self.hidden_share) * patches.shape[1])
        require(
            0 < count < patches.shape[1],
            f"hidden_share={self.hidden_share} must hide some of the {patches.shape[1]} patches "
            "and show some. Change it, or lower the ViT's patch_size.",
        )
        order = jax.random.uniform(ctx.rng("hidden"), patches.shape[:2]).argsort(1)
        out, state = self.apply(params, state, ctx, x, shown=order[:, :count])
        errors = (out["patches"] - jax.nn.standardize(patches, epsilon=1e-6)) ** 2
        return jnp.take_along_axis(errors.mean(-1), order[:, count:], 1).mean(), Aux(state)
