"""A backbone's patches for clips: each frame is encoded once, and kept on disk."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.data.lazy_rows import LazyRows

from ..engine.step.trees import Tree
from ..engine.tracing.compiling import PlatformJit
from ..pretrained.embedding import cached_blocks, weights_tag

PATCHES, FRAMES_PER_ENTRY = "patches", 128


@functools.partial(PlatformJit, static_argnums=0)
def _encode(backbone: Any, params: Tree, block: Any) -> jax.Array:
    patches = backbone.apply({"params": params}, block["features"], method="patches")
    return patches.clip(-6e4, 6e4).astype(jnp.float16)


class _InClips(LazyRows):
    """`frames` `[clips * T, ...]` as `[clips, T, ...]`. A part of a clip is read by itself."""

    def __init__(self, frames: Any, clips: int) -> None:
        super().__init__((clips, len(frames) // clips, *frames.shape[1:]), frames.dtype)
        self._frames, self._numbers = frames, np.arange(len(frames)).reshape(clips, -1)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        return self._frames[self._numbers[rows]]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 2 and all(i is not ... for i in index):
            return self._frames[self._numbers[index]]
        return super().__getitem__(index)


def cached_patches(backbone: Any, params: Tree, video: Any) -> LazyRows:
    """What `SlotModel.encode` gives for `video` `[clips, T, H, W, 3]`, in float16."""
    frames = {"features": np.asarray(video).reshape(-1, *video.shape[2:])}
    encode = functools.partial(_encode, backbone, params)
    tag = weights_tag(backbone, params, PATCHES)
    return _InClips(cached_blocks(encode, frames, tag, FRAMES_PER_ENTRY), len(video))
