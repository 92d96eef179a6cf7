"""FNet (Lee-Thorp et al., 2022): a Transformer encoder that mixes tokens by Fourier transform."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _fields, _fourier, _sequences
from ._fields import CountOrZero, Share
from ._layers import self_attention
from .revisions import FIRST, LATEST, Revised, Revision

Mixing = Literal["fourier", "attention", "linear", "random", "identity"]
EPSILON = 1e-12
INIT: dict[str, Any] = {"kernel_init": nn.initializers.normal(0.02)}
Mix = Callable[[jax.Array], jax.Array]


def _mixes_after_attention(mixings: list[str]) -> bool:
    """Whether what attention makes of the padding can reach a real step."""
    later = itertools.dropwhile(lambda mixing: mixing != "attention", mixings)
    return bool(set(later) - {"attention", "identity"})


class _Block(nn.Module):
    mixing: str
    heads: int
    expansion: int
    dropout: float
    mask_queries: bool

    def _matrix(self, name: str, size: int) -> jax.Array:
        if self.mixing == "linear":
            return self.param(name, INIT["kernel_init"], (size, size))
        draw = nn.initializers.normal(size**-0.5)
        return self.variable(
            "constants", name, lambda: draw(self.make_rng("params"), (size, size))
        ).value

    @nn.compact
    def __call__(
        self, x: jax.Array, real: jax.Array | None, fourier: Mix | None, train: bool
    ) -> jax.Array:
        _, length, width = x.shape
        if fourier and self.mixing == "fourier":
            mixed = fourier(x)
        elif self.mixing == "attention":
            mixed = self_attention(x, real, self.heads, self.mask_queries, **INIT)
        elif self.mixing == "identity":
            mixed = x
        else:
            over_time = self._matrix("time_mixing", length).astype(x.dtype)
            over_width = self._matrix("width_mixing", width).astype(x.dtype)
            mixed = jnp.einsum("st,btw->bsw", over_time, x @ over_width)
        x = nn.LayerNorm(EPSILON, name="mixing_norm")(x + mixed)
        y = nn.gelu(nn.Dense(self.expansion * width, name="dense_0", **INIT)(x))
        y = nn.Dense(width, name="dense_1", **INIT)(y)
        y = nn.Dropout(self.dropout, deterministic=not train, name="dropout")(y)
        return nn.LayerNorm(EPSILON, name="dense_norm")(x + y)


class FNet(Revised, nn.Module):
    """Token, position and segment embeddings, post-norm blocks, pooling and a tanh head.

    The transform mixes padding in, so every input is blanked past its end and padded to `length`.
    How far the caller had padded it then changes nothing.

    Attributes:
        outputs: Size of the output. `None` makes an encoder, which returns a dict of "embedding",
            `[batch, width]`, and "steps", `[batch, time, width]`.
        vocabulary: The number of token ids, if the input is tokens.
        one_hot: Encode tokens as one-hot vectors before a dense layer, in place of a table.
        length: The most steps. Default: as many as the first batch has.
        width: Features at each step.
        depth: Number of blocks.
        expansion: Hidden width of a block's dense layers, as a multiple of `width`.
        mixing: "fourier", "attention", learned "linear" or frozen "random" matrices, or "identity".
        transform: "fft", "matrix", or "auto": the FFT if the order is 1, which the FFT needs.
        order: The power of the Fourier transform: 1 is the usual one, and 0 mixes nothing.
        learn_order: Train the order, one for all blocks, starting from `order`.
        attention_layers: How many blocks use attention in place of `mixing`.
        attention_layout: Where they are: "top", "bottom", "middle" or "interleaved".
        heads: Attention heads.
        dropout: Share of features dropped in training.
        pool: The "first" step, in which the transform sums all, or the "mean" of the real steps.
        revision: 1 places and masks a hybrid's attention as release 0.1 did.
    """

    outputs: int | None
    vocabulary: int | None = None
    one_hot: bool = False
    length: int | None = None
    width: int = 64
    depth: int = 2
    expansion: int = 4
    mixing: Mixing = "fourier"
    transform: Literal["auto", "fft", "matrix"] = "auto"
    order: float = 1.0
    learn_order: bool = False
    attention_layers: CountOrZero = 0
    attention_layout: Literal["top", "bottom", "middle", "interleaved"] = "top"
    heads: int = 4
    dropout: Share = 0.0
    pool: Literal["first", "mean"] = "first"
    revision: Revision = None

    def __post_init__(self) -> None:
        _fields.check_fields(self, FNet)
        name, fractional = type(self).__name__, self.learn_order or self.order != 1
        if self.attention_layers > self.depth:
            raise ValueError(
                f"{name} has depth={self.depth}; use at most as many attention_layers."
            )
        self._settle_revision()
        mixings = self._mixings(self.revision)
        if "attention" in mixings:
            _fields.check_heads(self)
        if fractional and "fourier" not in mixings:
            raise ValueError(f"No block of this {name} has Fourier mixing; leave the order out.")
        if fractional and self.transform == "fft":
            raise ValueError("The FFT has order 1; for another order, use transform='matrix'.")
        if self.learn_order and self.order % 2 == 0:
            raise ValueError(
                f"The gradient of the order is zero at order={self.order:g}, so it would never "
                "move. Start it elsewhere, such as order=0.5."
            )
        super().__post_init__()

    @nn.nowrap
    def _mixings(self, revision: int | None) -> list[str]:
        count, depth = self.attention_layers, self.depth
        middle = (depth - count + (revision != 1)) // 2
        first = {"top": depth - count, "middle": middle}.get(self.attention_layout, 0)
        attending = [first + index for index in range(count)]
        if self.attention_layout == "interleaved":
            attending = [
                (index + 1) * depth // count - 1 if revision == 1 else index * (depth // count)
                for index in range(count)
            ]
        return ["attention" if index in attending else self.mixing for index in range(depth)]

    @nn.nowrap
    def _revisions_differ(self) -> bool:
        mixings = self._mixings(LATEST)
        return mixings != self._mixings(FIRST) or _mixes_after_attention(mixings)

    def _fourier(self, length: int) -> Mix:
        order: float | jax.Array = self.order
        if self.learn_order:
            order = self.param("order", lambda _: jnp.float32(self.order)).astype(jnp.float32)
        elif order == 1 and self.transform != "matrix":
            return _fourier.mix_by_fft
        matrices = [_fourier.fourier_matrix(size, order) for size in (length, self.width)]
        return lambda x: _fourier.mix_by_matrix(x, *matrices)

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train: bool = False,
        lengths: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        padding_mask: ArrayLike | None = None,
    ) -> _sequences.Output:
        """Map tokens `[batch, time]`, or `[batch, time, channels]`, to `[batch, outputs]`.

        Args:
            lengths: `[batch]`; later steps are padding.
            segments: `[batch, time]`: 0 in the first text of a pair and 1 in the second.
            padding_mask: `[batch, time]`, true for real steps.
        """
        x = _sequences.as_steps(self, x)
        real, given = _sequences.real_steps(x, lengths, padding_mask), x.shape[1]
        learned: jax.Array | None = self.get_variable("params", "position_embedding")
        length = (self.length or given) if learned is None else len(learned)
        if given > length:
            raise ValueError(
                f"{type(self).__name__} has positions for {length} steps, but got {given}. Cut the "
                "sequences, or train a model with a greater length."
            )
        segments = jnp.zeros(x.shape[:2], int) if segments is None else jnp.asarray(segments)
        mixings = self._mixings(self.revision)
        if given < length and set(mixings) - {"attention", "identity"}:
            real = jnp.ones(x.shape[:2], bool) if real is None else real
            x, segments, real = (
                jnp.pad(a, [(0, 0), (0, length - given)] + [(0, 0)] * (a.ndim - 2))
                for a in (x, segments, real)
            )

        x = _sequences.embed_steps(self, _sequences.blank(x, real), **INIT)
        positions = self.param("position_embedding", INIT["kernel_init"], (length, self.width))
        x += positions[: x.shape[1]]
        first, second = self.param("segment_embedding", INIT["kernel_init"], (2, self.width))
        x += jnp.where(_sequences.blank(segments, real)[..., None] == 0, first, second)
        x = nn.Dense(self.width, name="project", **INIT)(nn.LayerNorm(EPSILON, name="norm")(x))
        x = nn.Dropout(self.dropout, deterministic=not train, name="dropout")(x)
        fourier = self._fourier(length) if "fourier" in mixings else None
        mask_queries = self.revision != 1 and _mixes_after_attention(mixings)
        for index, mixing in enumerate(mixings):
            fields = (mixing, self.heads, self.expansion, self.dropout, mask_queries)
            x = _Block(*fields, name=f"block_{index}")(x, real, fourier, train)

        pooled = _sequences.pool(x, real, self.pool)
        if self.outputs is None:
            return {"embedding": pooled, "steps": x[:, :given]}
        pooled = nn.tanh(nn.Dense(self.width, name="pooler", **INIT)(pooled))
        return nn.Dense(self.outputs, name="head", **INIT)(pooled)


class Transformer(FNet):
    """`FNet` with attention in every block, as the baseline of equal width and depth."""

    mixing: Mixing = "attention"
