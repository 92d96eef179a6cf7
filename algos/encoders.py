"""Any module as an encoder, and the models that put heads on one.

Checkpoints and pickles store these classes by name, the private ones too.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainalgo.models import vit

from .engine.adapters import adapt
from .engine.adapters.base import Adapter, with_mode
from .engine.adapters.layers import STATISTICS
from .engine.adapters.linen import in_mode
from .engine.adapters.sequence_inputs import Wrapper, unwrapped
from .engine.errors import require
from .engine.step.state import Context
from .engine.step.trees import Tree

EMBEDDING, STANDARDIZATION = "embedding", "standardization"


class _FromNNX(Wrapper, nn.Module):
    """An NNX or Equinox module inside a Linen one, with its own weights under their own paths."""

    adapter: Adapter

    @nn.nowrap
    def wrapped(self) -> Any:
        return self.adapter.model

    @nn.compact
    def __call__(self, *args: Any, train: bool = False, **named: Any) -> Any:
        first_params, first_state = self.adapter.own_weights() or ({}, {})
        if not self.is_initializing():  # an Equinox module may have come without its State
            given: Any = self.variables
            first_state = {k: given[k] for k in given if k == STATISTICS} | first_state
        params = {name: self.param(name, lambda _, v=v: v) for name, v in first_params.items()}
        held = {
            kind: {name: self.variable(kind, name, lambda v=v: v) for name, v in tree.items()}
            for kind, tree in first_state.items()
        }
        state = {kind: {n: v.value for n, v in tree.items()} for kind, tree in held.items()}
        key = self.make_rng("dropout") if self.has_rng("dropout") else jax.random.PRNGKey(0)
        ctx = Context(train, jnp.int32(0), None, {"params": key, "dropout": key}, ())
        out, state = self.adapter.apply(params, state, ctx, args, named)
        for kind, tree in held.items() if train and not self.is_initializing() else ():
            for name, variable in tree.items():
                variable.value = state[kind][name]
        return out


def as_linen(model: Any) -> nn.Module:
    require(model is not None, "model is None; pass an encoder, such as MLP(None, norm='batch').")
    return model if isinstance(model, nn.Module) else _FromNNX(adapt(model))


def call_child(module: nn.Module, name: str, train: bool, *args: Any, **named: Any) -> Any:
    """Applies `module` as the child `name` of the module that is running."""
    mode: Any = in_mode(module, train)
    child: Any = module.copy(name=name, **mode)
    return child(*args, **with_mode(child.__call__, train, args, named))


def embedding_in(output: Any) -> Any:
    """`[batch, width]`: the output itself, or a dict's entry for it. None if there is none."""
    if isinstance(output, Mapping):
        names = (EMBEDDING, "encoded", "pretext")
        return next((embedding_in(output[name]) for name in names if name in output), None)
    return output.reshape(len(output), -1) if getattr(output, "ndim", 0) else None


def require_embedding(output: Any) -> Any:
    embedding = embedding_in(output)
    require(
        embedding is not None,
        f"The encoder must return an array [batch, ...], or a dict with an {EMBEDDING!r}.",
    )
    return embedding


class _Scope(nn.Module):
    """Holds the encoder and the heads of a `PretextModel` under one name."""

    @nn.compact
    def __call__(self, model: "PretextModel", x: jax.Array, train: bool, named: Any) -> Any:
        embedding = require_embedding(call_child(model.encoder, "encoder", train, x, **named))
        outputs = {name: call_child(head, name, train, embedding) for name, head in model.heads}
        return {EMBEDDING: embedding, **outputs}


class _TokenScope(nn.Module):
    @nn.compact
    def __call__(self, model: "TokenModel", x: jax.Array, train: bool, named: Any) -> Any:
        positions = named.pop("positions", None)
        encoded = call_child(model.encoder, "encoder", train, x, **named)
        require(
            isinstance(encoded, Mapping) and "steps" in encoded,
            "The encoder must return a dict with 'steps' [batch, time, width], as FNet and S5 do.",
        )
        if positions is None and not self.is_initializing():
            return {EMBEDDING: require_embedding(encoded)}
        steps = encoded["steps"]
        steps = steps if positions is None else jnp.take_along_axis(steps, positions[..., None], 1)
        steps = nn.LayerNorm(name="norm")(nn.gelu(nn.Dense(steps.shape[-1], name="dense")(steps)))
        decoder = nn.Dense(
            model.encoder.vocabulary, kernel_init=nn.initializers.normal(0.02), name="decoder"
        )
        return {EMBEDDING: require_embedding(encoded), "logits": decoder(steps)}


class _PatchScope(nn.Module):
    @nn.compact
    def __call__(self, model: "PatchModel", x: jax.Array, train: bool, shown: Any) -> Any:
        if shown is None and not self.is_initializing():
            return {EMBEDDING: call_child(model.encoder, "encoder", train, x)}
        network, width = unwrapped(model), model.width
        size = network.patch_size
        count = math.prod(s // size if network.grid else -(-s // size) for s in x.shape[1:3])
        shown = jnp.zeros((len(x), 1), jnp.int32) if shown is None else shown
        tokens = call_child(model.encoder, "encoder", train, x, pooled=False, shown=shown)
        seen = nn.Dense(width, name="decoder_embed")(tokens[:, -shown.shape[1] :])
        y = jnp.broadcast_to(self.param("mask_token", vit.INIT, (width,)), (len(x), count, width))
        y = y.astype(seen.dtype).at[jnp.arange(len(x))[:, None], shown].set(seen)
        y += self.param("position_embedding", vit.INIT, (count, width))
        for index in range(model.depth):
            y = vit.Block(math.gcd(width, 4), 2 * width, name=f"decoder_{index}")(y, train)
        values = size * size * math.prod(x.shape[3:])
        patches = nn.Dense(values, name="decoder_head")(nn.LayerNorm(name="decoder_norm")(y))
        return {EMBEDDING: tokens.mean(1), "patches": patches}


class PretextModel(Wrapper, nn.Module):
    """An encoder and named heads on it. All their parameters lie under "pretext"."""

    encoder: nn.Module
    heads: tuple[tuple[str, nn.Module], ...] = dataclasses.field(
        default=(), metadata={"recipe": False}
    )

    @nn.nowrap
    def wrapped(self) -> nn.Module:
        return self.encoder

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False, **named: Any) -> dict[str, Any]:
        """Maps `[batch, ...]` to "embedding", `[batch, width]`, and each head's output."""
        return _Scope(name="pretext")(self, x, train, named)


class TokenModel(PretextModel):
    """An encoder of tokens, and a head that predicts those at some positions."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False, **named: Any) -> dict[str, Any]:
        """Gives "embedding" and, with `positions` `[batch, n]`, "logits" `[batch, n, tokens]`."""
        return _TokenScope(name="pretext")(self, x, train, named)


class PatchModel(PretextModel):
    """A ViT, and a decoder of `depth` blocks of `width` that restores all patches from some."""

    width: int = 64
    depth: int = 2

    @nn.compact
    def __call__(  # type: ignore[override]
        self, x: jax.Array, train: bool = False, shown: jax.Array | None = None
    ) -> dict[str, Any]:
        """Gives "embedding" and, from the patches `shown`, "patches" `[batch, all, values]`."""
        return _PatchScope(name="pretext")(self, x, train, shown)


class EncoderWithHead(Wrapper, nn.Module):
    """An encoder and a linear layer. A `frozen` encoder stays in evaluation mode.

    If it is `published`, an encoder of images or tokens from `load_pretrained`, the layer reads its
    embedding less an origin and over a scale, from the collection "standardization". One rate
    then suits any encoder. Floats `[batch, width]` count as embeddings that were computed earlier.
    """

    body: nn.Module
    outputs: int
    frozen: bool = False
    published: bool = False

    @nn.nowrap
    def wrapped(self) -> nn.Module:
        return self.body

    @nn.compact
    def embed(self, x: jax.Array, train: bool = False, **named: Any) -> jax.Array:
        """Maps `[batch, ...]` to `[batch, width]`."""
        train = train and not self.frozen
        return require_embedding(call_child(self.body, "encoder", train, x, **named))

    @nn.compact
    def read_out(self, embedding: jax.Array) -> jax.Array:
        """Maps `[batch, width]` to `[batch, outputs]`."""
        if self.published:
            origin = self.variable(STANDARDIZATION, "origin", jnp.zeros, embedding.shape[1:]).value
            scale = self.variable(STANDARDIZATION, "scale", jnp.ones, ()).value
            embedding = (embedding - origin) / scale
        # The head starts at zero, since random weights' gradients would disturb the encoder.
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="head")(embedding)

    def __call__(self, x: jax.Array, train: bool = False, **named: Any) -> jax.Array:
        """Maps `[batch, ...]` to `[batch, outputs]`."""
        is_embedded = self.published and x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.floating)
        return self.read_out(x if is_embedded else self.embed(x, train, **named))


def encoder_rename(source: Any, params: Tree) -> dict[str, str]:
    """The `rename` with which a model of these `params` takes the encoder inside `source`."""
    if isinstance(source, PretextModel) and "pretext" not in params:
        return {"pretext/encoder": "encoder" if "encoder" in params else ""}
    if isinstance(source, EncoderWithHead) and "encoder" not in params:
        return {"encoder": ""}
    return {}


class Pretrained(NamedTuple):
    """An encoder and its own weights."""

    encoder: nn.Module
    params: Tree
    state: Tree

    @classmethod
    def within(cls, model: Any, params: Tree, state: Tree) -> "Pretrained":
        """The encoder inside a pretext run's `model`, or all of a model that has no heads."""
        if not isinstance(model, PretextModel):
            return cls(as_linen(model), params, state)

        def part(tree: Tree) -> Tree:
            return tree.get("pretext", {}).get("encoder", {})

        held = {kind: part(tree) for kind, tree in state.items()}
        return cls(model.encoder, part(params), {kind: t for kind, t in held.items() if t})
