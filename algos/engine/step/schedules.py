"""The learning rate as a function of the number of updates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..options import Schedule


def scheduled_rate(
    schedule: Schedule, base: Any, count: Any, total_steps: Any, plateau_scale: Any = 1.0
) -> jax.Array:
    """The rate of update number `count`, from zero. Every argument but the first may be traced."""
    t = jnp.asarray(count, jnp.float32)
    warmup = schedule.warmup_steps
    decay_steps = schedule.decay_steps or jnp.maximum(total_steps - warmup, 1)
    progress = jnp.maximum(t - warmup, 0) / decay_steps
    floor = jnp.minimum(schedule.min_rate, base)
    rate = jnp.maximum(base * plateau_scale, floor)

    if schedule.factors:
        cycle = progress % 1
        factors: dict[str, Callable[[], Any]] = {
            "constant": lambda: 1.0,
            "linear_warmup": lambda: jnp.minimum(1, t / warmup),
            "rsqrt_decay": lambda: jax.lax.rsqrt(jnp.maximum(t, max(warmup, 1))),
            "rsqrt_normalized_decay": lambda: jnp.sqrt(warmup / jnp.maximum(t, warmup)),
            "linear_decay": lambda: 1 - cycle,
            "cosine_decay": lambda: _half_cosine(cycle),
        }
        # "constant" is the base rate itself; a string without it is only the other factors.
        rate = rate if "constant" in schedule.factors else jnp.asarray(plateau_scale, jnp.float32)
        for name in schedule.factors:
            rate = rate * factors[name]()
        return rate

    if schedule.shape.strip() == "cosine":
        rate = floor + (rate - floor) * _half_cosine(jnp.minimum(progress, 1))
    return rate * jnp.minimum(1, (t + 1) / warmup) if warmup else rate


def _half_cosine(fraction: jax.Array) -> jax.Array:
    return (1 + jnp.cos(jnp.pi * fraction)) / 2
