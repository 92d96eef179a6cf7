"""AdaTape's reading of a bank: each example takes as many tokens as its own scores call for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

Carry = tuple[jax.Array, jax.Array, jax.Array]  # the query, the free entries and the confidence


class Tape(NamedTuple):
    tokens: jax.Array  # [batch, slots, width]; zero where not real
    real: jax.Array  # bool [batch, slots]
    ponder: jax.Array  # [batch]
    entries: jax.Array  # [batch, slots, entries per token]: what each slot was made from


def _best(
    query: jax.Array, bank: jax.Array, free: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """The indices `[batch, count]` of the best `free` entries, and those entries."""
    keys = bank[..., : query.shape[-1]]
    scores = query @ keys.T if bank.ndim == 2 else (query[:, None] * keys).sum(-1)
    scores = jnp.where(free, jax.lax.stop_gradient(scores).astype(jnp.float32), -jnp.inf)
    chosen = jax.lax.top_k(scores, count)[1]
    if bank.ndim == 2:
        return chosen, bank[chosen]
    return chosen, jnp.take_along_axis(bank, chosen[..., None], 1, mode="promise_in_bounds")


def read_fixed(query: jax.Array, bank: jax.Array, free: jax.Array, slots: int) -> Tape:
    """The `slots` best entries, unmerged. The arguments are those of `read_adaptively`."""
    chosen, entries = _best(query, bank, free, slots)
    real = jnp.take_along_axis(free, chosen, 1)
    return Tape(entries * real[..., None], real, jnp.zeros(len(query)), chosen[..., None])


def read_adaptively(
    query: jax.Array,
    bank: jax.Array,
    free: jax.Array,
    slots: int,
    threshold: float,
    penalty: str = "entropy",
    average_query: bool = True,
) -> Tape:
    """Merges `slots // threshold` unused entries into each token, until the example halts.

    Args:
        query: `[batch, d]`. An entry's key is its first d features.
        bank: `[entries, width]`, or `[batch, entries, width]`.
        free: bool `[batch, entries]`, false for those that may not be read. An example also halts
            when it has none left.
    """
    size, count = query.shape[-1], int(slots / threshold)

    def read_one(carry: Carry, _: None) -> tuple[Carry, Tape]:
        query, free, confidence = carry
        chosen, entries = _best(query, bank, free, count)
        usable = jnp.take_along_axis(free, chosen, 1)
        active = (confidence < threshold) & usable[:, 0]
        scores = (query[:, None] * entries[..., :size]).sum(-1).astype(jnp.float32) / size**0.5
        weights = jax.nn.softmax(jnp.where(usable, scores, jnp.finfo(jnp.float32).min))
        token = (weights[..., None] * entries).sum(1).astype(bank.dtype)
        doubt = 1 - (jnp.square(weights).sum(-1) if penalty == "entropy" else weights.max(-1))
        free &= (jnp.arange(free.shape[1]) != chosen[..., None]).all(1)
        query = (query + token[:, :size]) / 2 if average_query else token[:, :size]
        read = Tape(token * active[:, None], active, doubt * active, chosen)
        return (query, free, confidence + weights.max(-1)), read

    start = (query.astype(bank.dtype), free, jnp.zeros(len(query), jnp.float32))
    tape = jax.tree.map(lambda x: x.swapaxes(0, 1), jax.lax.scan(read_one, start, length=slots)[1])
    return tape._replace(ponder=tape.ponder.sum(1))
