"""For tests that compile much and compute little."""

from contextlib import contextmanager

import jax

FLAG = "jax_disable_most_optimizations"


@contextmanager
def unoptimised():
    """Also a decorator. XLA then spends far less on machine code that runs for a few steps."""
    before = jax.config.read(FLAG)
    jax.config.update(FLAG, True)
    try:
        yield
    finally:
        jax.config.update(FLAG, before)
