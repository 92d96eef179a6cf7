"""`load_pretrained`, and the module that it returns."""

import os
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.data import TablePreprocessing
from trainalgo.data.encoder_inputs import ImageInputs, TextEmbedder, TextInputs
from trainalgo.models import _fields

from ..engine.adapters.sequence_inputs import Wrapper
from ..engine.errors import require
from ..engine.options import Group, check_amount, check_count
from ..engine.step.trees import Tree
from .architectures import Architecture, architecture_of
from .files import find_model
from .tensors import converted
from .text_embedder import FrozenTextEmbedder

NETWORK = "network"
MODELS_HELD = 2


class _Loaded(NamedTuple):
    source: str
    digest: str
    architecture: Architecture
    variables: Tree


_held: dict[str, _Loaded] = {}  # the latest models, by source; a module holds no arrays


def _load(name: str | os.PathLike[str]) -> _Loaded:
    folder = find_model(name)
    found = architecture_of(folder)
    tensors, digest = folder.tensors()
    inputs = found.inputs
    blank = np.zeros((1, 1), np.int32)
    if isinstance(inputs, ImageInputs):
        blank = np.zeros((1, inputs.size, inputs.size, 3), np.float32)
    shapes = jax.eval_shape(lambda: found.network.init(jax.random.key(0), blank))
    variables = converted(tensors, shapes, found.naming, folder.source)
    _held.pop(folder.source, None)
    for source in list(_held)[: 1 - MODELS_HELD]:
        del _held[source]
    return _held.setdefault(folder.source, _Loaded(folder.source, digest, found, variables))


class PretrainedEncoder(Wrapper, nn.Module):
    """A Linen module that is initialised to published weights, alone or inside another.

    It takes images in [0, 1], or token ids with their `lengths` and `segments`.

    Attributes:
        network: a `ViT`, `ResNet` or `BERT`.
        source: the name on the Hub with its revision after an @, or the folder.
        digest: the SHA-256 of the weights' file.
        image_size: the side that images of any other are stretched to. None for text.
        mean, spread: standardise each colour.
        outputs: the size of a new linear head, which starts at zero. None gives the embedding.
    """

    network: nn.Module
    source: str
    digest: str
    image_size: int | None = None
    mean: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    outputs: int | None = None

    @nn.nowrap
    def wrapped(self) -> nn.Module:
        return self.network

    @nn.nowrap
    def _loaded(self) -> _Loaded:
        loaded = _held.get(self.source) or _load(self.source)
        require(
            loaded.digest == self.digest,
            f"The weights in {self.source} have changed since this model was made from them. "
            "Restore them, or call load_pretrained again.",
        )
        return loaded

    @nn.nowrap
    def weights(self) -> Tree:
        """The published variables without any head, in NumPy, as `apply` takes them."""
        held = jax.tree.map(lambda leaf: leaf, self._loaded().variables)
        return {collection: {NETWORK: tree} for collection, tree in held.items()}

    @nn.nowrap
    def inputs(self) -> ImageInputs | TextInputs:
        """How the loaders are to resize images, or to tokenize texts."""
        own = self._loaded().architecture.inputs
        if isinstance(own, TextInputs):
            return own
        return ImageInputs(self.image_size or own.size, own.resizing, self.patch_size)

    @nn.nowrap
    def text_embedder(self) -> TextEmbedder:
        """A function from a list of texts to their embeddings."""
        inputs = self.inputs()
        assert isinstance(inputs, TextInputs)
        params = jax.device_put(self.weights()["params"])
        return FrozenTextEmbedder(self.clone(outputs=None), params, inputs)

    @nn.nowrap
    def groups(self, layer_decay: float = 0.8) -> list[Group]:
        """For fine-tuning: each block's rate is `layer_decay` times that of the block after it."""
        check_amount("layer_decay", layer_decay, positive=True)
        if hasattr(self.network, "stages"):
            first: tuple[str, ...] = ("stem_*",)
            blocks = [f"stage_{stage}_*" for stage in range(len(self.network.stages))]
        else:
            first = ("embed*", "*_embedding", *["class_token"] * bool(self.image_size))
            blocks = [f"block_{index}" for index in range(self.network.depth)]
        layers = [first, *((block,) for block in blocks)]
        return [
            Group(
                tuple(f"{NETWORK}/{pattern}" for pattern in patterns),
                rate_factor=layer_decay ** (len(blocks) - depth),
                name=f"layer_{depth}",
            )
            for depth, patterns in enumerate(layers)
        ]

    def _encode(self, x: jax.Array, train: bool, **named: Any) -> jax.Array:
        if self.is_initializing() and not self.has_variable("params", NETWORK):
            # Through a callback, or a compiled initialisation would hold the weights as constants.
            weights = self.weights()
            for collection, tree in jax.pure_callback(lambda: weights, weights).items():
                self.put_variable(collection, NETWORK, tree[NETWORK])
        if self.image_size is not None:
            x = (x - jnp.array(self.mean, x.dtype)) / jnp.array(self.spread, x.dtype)
        return self.network(x, train, **named)

    def _as_images(self, x: jax.Array) -> jax.Array:
        x = _fields.as_images(self, jnp.asarray(x))
        require(
            x.shape[-1] in (1, 3)
            and (x.dtype == jnp.uint8 or jnp.issubdtype(x.dtype, jnp.floating)),
            f"{self.source} takes images [batch, height, width, 1 or 3], as bytes or as floats in "
            f"[0, 1]; got {x.dtype} of shape {x.shape}.",
        )
        return x / 255 if x.dtype == jnp.uint8 else x

    def tokens(self, x: jax.Array, train: bool = False, **named: Any) -> jax.Array:
        """The last layer, of images at their own size or of token ids.

        That is `[batch, tokens, width]`, with a ViT's class token first; or a ResNet's
        `[batch, h, w, channels]`.
        """
        x = x if self.image_size is None else self._as_images(x)
        return self._encode(x, train, pooled=False, **named)

    @property
    def patch_size(self) -> int | None:
        return getattr(self.network, "patch_size", None)

    def patches(self, x: jax.Array) -> jax.Array:
        """Of a ViT's last block, its output and its attention's keys: `[batch, h, w, 2, width]`."""
        found, last = {}, f"block_{self.network.depth - 1}"

        def record(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            found[context.module.path[len(self.path) + 1 :]] = out = call(*args, **kwargs)
            return out

        with nn.intercept_methods(record):
            self.tokens(x)
        features, keys = found[last,], found[last, "attention", "key"]
        both = jnp.stack([features, keys.reshape(features.shape)], 2)[:, 1:]
        return both.reshape(len(x), -1, x.shape[2] // self.network.patch_size, *both.shape[2:])

    def embed(self, x: jax.Array, train: bool = False, **named: Any) -> jax.Array:
        """The embedding, `[batch, width]`."""
        if self.image_size is not None:
            x = self._as_images(x)
            x = jax.image.resize(
                x, (len(x), self.image_size, self.image_size, x.shape[3]), "linear"
            )
        return self._encode(x, train, **named)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False, **named: Any) -> jax.Array:
        """The embedding, or with a head `[batch, outputs]`. `named` go to the network."""
        x = self.embed(x, train, **named)
        if self.outputs is None:
            return x
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="head")(x)


def load_pretrained(
    name: str | os.PathLike[str], outputs: int | None = None, *, image_size: int | None = None
) -> PretrainedEncoder:
    """A DINOv2, ViT, ResNet or BERT with its published weights, to use as any other model.

    Args:
        name: on the Hugging Face Hub, perhaps with a revision as in "facebook/dinov2-small@main";
            or a folder with the same files.
        outputs: adds a linear head of this size. By default it returns the embedding.
        image_size: the side of its images, in place of the one that it was published with.
    """
    check_count("outputs", outputs, optional=True)
    check_count("image_size", image_size, optional=True)
    # A revision on the Hub never changes, but a folder may have.
    is_pinned = isinstance(name, str) and name in _held and not os.path.isdir(name)
    source, digest, found, _ = _held[str(name)] if is_pinned else _load(name)
    size = getattr(found.inputs, "size", None)
    require(size or image_size is None, f"{name} encodes text; leave out image_size.")
    fields = (image_size or size, found.mean, found.spread, outputs)
    return PretrainedEncoder(found.network, source, digest, *fields)


def pretrained_in(model: Any) -> PretrainedEncoder | None:
    """The pretrained encoder that `model` is, or wraps."""
    while isinstance(model, Wrapper) and not isinstance(model, PretrainedEncoder):
        model = model.wrapped()
    return model if isinstance(model, PretrainedEncoder) else None


def encoder_record(model: Any, preprocessing: Any) -> dict[str, str] | None:
    """The "source" and "digest" of the encoder in a run's model, or of its table's text columns."""
    if encoder := pretrained_in(getattr(model, "backbone", model)):
        return {"source": encoder.source, "digest": encoder.digest}
    return preprocessing.encoder if isinstance(preprocessing, TablePreprocessing) else None
