"""AdaTape (Xue et al., 2023): a Transformer that appends as many tokens as an example needs."""

import math
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _fields, _sequences, _tape
from ._fields import CountOrZero, NonNegative, Positive, Share
from ._layers import embed_patches, self_attention
from .revisions import Revised, Revision

Gate = Callable[[jax.Array], jax.Array]


class _GatedMLP(nn.Module):
    expansion: int
    gate: Gate

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        both = nn.Dense(2 * self.expansion * x.shape[-1], name="dense_0")(x)
        value, gate = jnp.split(both, 2, -1)
        return nn.Dense(x.shape[-1], name="dense_1")(value * self.gate(gate))


class _Block(nn.Module):
    heads: int
    expansion: int
    dropout: float
    gate: Gate

    @nn.compact
    def __call__(
        self, x: jax.Array, real: jax.Array | None, tape_tokens: int, train: bool
    ) -> jax.Array:
        """The last `tape_tokens` tokens get dense layers of their own."""
        width, inputs = x.shape[-1], x.shape[1] - tape_tokens
        dropout = nn.Dropout(self.dropout, deterministic=not train, name="dropout")
        x += dropout(self_attention(nn.LayerNorm(name="attention_norm")(x), real, self.heads))
        normed = nn.LayerNorm(name="dense_norm")(x)
        y = nn.gelu(nn.Dense(self.expansion * width, name="dense_0")(normed[:, :inputs]))
        y = nn.Dense(width, name="dense_1")(y)
        if tape_tokens:
            tape = _GatedMLP(self.expansion, self.gate, name="tape")(normed[:, inputs:])
            y = jnp.concatenate([y, tape], 1)
        return x + dropout(y)


class AdaTape(Revised, nn.Module):
    """Pre-norm Transformer blocks, before one of which each example reads a tape from a bank.

    It sows its ponder loss into "losses", and into "reported" each example's `sequence_length`
    (input and tape), `tape_length` and `ponder`. `SupervisedTraining` takes up both.

    Attributes:
        outputs: Size of the output. `None` makes an encoder.
        vocabulary: The number of token ids, if the input is tokens.
        one_hot: Encode tokens as one-hot vectors before a dense layer, in place of a table.
        patch_size: Pixels to a side of an input token, or steps of a sequence. `None` makes a whole
            sequence one token, with no positions in the bank, as the parity task does.
        bank: "input" embeds finer patches or single steps; "learned" is a shared table; `None`
            reads no tape, which leaves the plain Transformer.
        bank_patch_size: Pixels to a side of an entry, in the "input" bank of an image.
        bank_size: Entries of a "learned" bank.
        tape_length: The most tape tokens, the paper's T.
        threshold: An example halts once its tokens' largest weights add up to this. Each token
            merges `tape_length // threshold` entries.
        adaptive: If false, the `tape_length` best entries are appended unmerged.
        tape_layer: The block before which the tape is read.
        ponder: The penalty for undecided weights, "entropy" or "max".
        ponder_weight: Multiplies its mean in the loss.
        average_query: The next query is the mean of the last one and the token, not the token.
        query_noise: Deviation of the noise on the query in training.
        bank_dropout: Share of the entries that cannot be read, in training.
        tape_mlp: Pass tape tokens through a gated MLP before they are appended.
        separate_tape_layers: In later blocks, they have gated dense layers of their own.
        width, depth, heads, expansion, dropout: As in `ViT`. Keys are `width // heads` wide.
        pool: "mean", "max" or "sum" of the real tokens, or a "class" token. The query is that
            token, or else the mean.
        head_bias: The outputs' starting value; for a sigmoid loss, about -log(classes).
        revision: 1 gates by GELU in place of the sigmoid, as release 0.1 did.
    """

    outputs: int | None
    vocabulary: int | None = None
    one_hot: bool = False
    patch_size: int | None = 7
    bank: Literal["input", "learned", None] = "input"
    bank_patch_size: int = 4
    bank_size: int = 10_000
    tape_length: int = 8
    threshold: Positive = 2.0
    adaptive: bool = True
    tape_layer: CountOrZero = 1
    ponder: Literal["entropy", "max"] = "entropy"
    ponder_weight: NonNegative = 0.01
    average_query: bool = True
    query_noise: NonNegative = 0.0
    bank_dropout: Share = 0.0
    tape_mlp: bool = False
    separate_tape_layers: bool = False
    width: int = 64
    depth: int = 3
    heads: int = 4
    expansion: int = 2
    dropout: Share = 0.0
    pool: Literal["mean", "max", "sum", "class"] = "mean"
    head_bias: float = 0.0
    revision: Revision = None

    def __post_init__(self) -> None:
        _fields.check_fields(self, AdaTape)
        _fields.check_heads(self)
        if self.bank and self.tape_layer >= self.depth:
            raise ValueError(
                f"AdaTape has depth={self.depth}, so there is no block {self.tape_layer} to read "
                f"the tape before; use a tape_layer from 0 to {self.depth - 1}."
            )
        if self.bank and self.adaptive and self.threshold > self.tape_length:
            raise ValueError(
                f"AdaTape would merge no entries with threshold={self.threshold:g}; use at most "
                f"tape_length={self.tape_length}."
            )
        self._settle_revision()
        super().__post_init__()

    @nn.nowrap
    def _revisions_differ(self) -> bool:
        return bool(self.bank) and (self.tape_mlp or self.separate_tape_layers)

    def _embed_sequence(
        self, x: jax.Array, real: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
        """The input tokens, which of them are real, and the entries of an "input" bank."""
        x = _sequences.blank(x, real)
        batch, steps = x.shape[:2]
        size = self.patch_size or steps
        learned: jax.Array | None = self.get_variable("params", "position_embedding")
        tokens = -(-steps // size) if learned is None else len(learned)
        kernel: jax.Array | None = (self.get_variable("params", "embed") or {}).get("kernel")
        entries = _sequences.embed_steps(self, x, "bank_embed") if self.bank == "input" else None
        if self.vocabulary is not None:
            # A large vocabulary gets an embedding table, since one-hot vectors would be too wide.
            if self.one_hot or self.vocabulary <= self.width:
                x = jax.nn.one_hot(x, self.vocabulary)
            else:
                x = _sequences.embed_steps(self, x, "table")
            x = _sequences.blank(x, real)
        size = size if kernel is None else len(kernel) // x.shape[-1]
        if steps > tokens * size:
            raise ValueError(
                f"AdaTape has positions for {tokens * size} steps, but got {steps}. Cut the "
                "sequences, or train on longer ones."
            )
        used, init = -(-steps // size), nn.initializers.normal(0.02)
        x = jnp.pad(x, [(0, 0), (0, -steps % size), (0, 0)]).reshape(batch, used, -1)
        x = nn.Dense(self.width, name="embed")(x)
        x += self.param("position_embedding", init, (tokens, self.width))[:used]
        if entries is not None and self.patch_size:
            shape = (tokens * size, self.width)
            entries += self.param("bank_position_embedding", init, shape)[:steps]
        if real is not None:
            real = jnp.pad(real, [(0, 0), (0, -steps % size)]).reshape(batch, used, size).any(-1)
        return x, real, entries

    def _read(
        self, query: jax.Array, entries: jax.Array | None, free: jax.Array | None, train: bool
    ) -> _tape.Tape:
        if self.bank == "learned":
            init, shape = nn.initializers.truncated_normal(0.02), (self.bank_size, self.width)
            entries, free = self.param("bank", init, shape), None
        else:
            assert entries is not None
            entries = nn.Dense(self.width, name="bank_dense")(entries)
        size = entries.shape[-2]
        merged = int(self.tape_length / self.threshold) if self.adaptive else 1
        if size < (needed := merged * self.tape_length):
            if self.is_initializing():
                most = math.isqrt(int(size * self.threshold)) if self.adaptive else size
                raise ValueError(
                    f"AdaTape's bank has {size} entries, but {self.tape_length} tokens of {merged} "
                    f"need {needed}. Use tape_length={min(most, size)} or less, a higher "
                    "threshold, or a larger bank (bank_patch_size, or bank='learned')."
                )
            # A batch of short sequences has too few entries, so unreadable ones are added.
            free = jnp.ones(entries.shape[:2], bool) if free is None else free
            free = jnp.pad(free, [(0, 0), (0, needed - size)])
            entries, size = jnp.pad(entries, [(0, 0), (0, needed - size), (0, 0)]), needed
        free = jnp.ones((len(query), size), bool) if free is None else free
        if train and self.query_noise:
            noise = jax.random.normal(self.make_rng("dropout"), query.shape, query.dtype)
            query += self.query_noise * noise
        if train and self.bank_dropout:
            free &= ~jax.random.bernoulli(self.make_rng("dropout"), self.bank_dropout, free.shape)
        norm = nn.LayerNorm(name="bank_norm")
        query, bank = norm(query)[:, : self.width // self.heads], norm(entries)
        if not self.adaptive:
            return _tape.read_fixed(query, bank, free, self.tape_length)
        settings = (self.tape_length, self.threshold, self.ponder, self.average_query)
        return _tape.read_adaptively(query, bank, free, *settings)

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train: bool = False,
        lengths: ArrayLike | None = None,
        padding_mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Map images `[batch, H, W, C]` or sequences to `[batch, outputs]`.

        A sequence is `[batch, time, channels]`, or tokens `[batch, time]`, with `lengths`
        `[batch]` or a `padding_mask` `[batch, time]` that is true for real steps.
        """
        real = free = entries = None
        if x.ndim == 4:
            if self.bank == "input":
                entries = embed_patches(self, x, self.bank_patch_size, self.width, "bank_")
            x = embed_patches(self, x, self.patch_size or max(x.shape[1:3]), self.width)
        else:
            x = _sequences.as_steps(self, x)
            free = _sequences.real_steps(x, lengths, padding_mask)
            x, real, entries = self._embed_sequence(x, free)
        if self.pool == "class":
            token = self.param("class_token", nn.initializers.zeros, (1, 1, self.width))
            x = jnp.concatenate([token.repeat(len(x), 0), x], 1)
            real = None if real is None else jnp.pad(real, [(0, 0), (1, 0)], constant_values=True)

        tape_tokens, gate = 0, nn.gelu if self.revision == 1 else nn.sigmoid
        for index in range(self.depth):
            if self.bank and index == self.tape_layer:
                query = x[:, 0] if self.pool == "class" else _sequences.pool(x, real, "mean")
                tape = self._read(query, entries, free, train)
                tokens = tape.tokens
                if self.tape_mlp:
                    tokens = _GatedMLP(self.expansion, gate, name="tape_mlp")(tokens)
                real = jnp.ones(x.shape[:2], bool) if real is None else real
                x, real = jnp.concatenate([x, tokens], 1), jnp.concatenate([real, tape.real], 1)
                tape_tokens = self.tape_length * self.separate_tape_layers
                if self.adaptive and not self.is_initializing():
                    self.sow("losses", "ponder", self.ponder_weight * tape.ponder)
                    self.sow("reported", "ponder", tape.ponder)
                    self.sow("reported", "tape_length", tape.real.sum(1))
                    self.sow("reported", "sequence_length", real.sum(1))
            block = _Block(self.heads, self.expansion, self.dropout, gate, name=f"block_{index}")
            x = block(x, real, tape_tokens, train)

        x = nn.LayerNorm(name="final_norm")(x)
        x = x[:, 0] if self.pool == "class" else _sequences.pool(x, real, self.pool)
        if self.outputs is None:
            return x
        zeros, bias = nn.initializers.zeros, nn.initializers.constant(self.head_bias)
        return nn.Dense(self.outputs, kernel_init=zeros, bias_init=bias, name="head")(x)
