"""Most tests compile much and compute little, so XLA is told to spend less on their programs."""

import os
from contextlib import contextmanager

import jax
import pytest
from jax._src import compiler

FLAG = "jax_disable_most_optimizations"
# The older emitters compile in half the time. JAX 0.11 has dropped them, and refuses the option.
OLD_EMITTERS = "xla_cpu_use_fusion_emitters" if jax.__version_info__ < (0, 11) else None


@contextmanager
def unoptimised():
    """Holds for this process, and for any that it starts meanwhile."""
    get_options = compiler.get_compile_options

    def with_old_emitters(*args, **kwargs):
        options = get_options(*args, **kwargs)
        options.env_option_overrides = [*options.env_option_overrides, (OLD_EMITTERS, False)]
        return options

    get_options(1, 1)  # XLA reads its flags once, and must not take the children's for good
    before = jax.config.read(FLAG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(FLAG.upper(), "1")
        if OLD_EMITTERS:
            patch.setattr(compiler, "get_compile_options", with_old_emitters)
            patch.setenv("XLA_FLAGS", f"{os.getenv('XLA_FLAGS', '')} --{OLD_EMITTERS}=false")
        jax.config.update(FLAG, True)
        try:
            yield
        finally:
            jax.config.update(FLAG, before)
