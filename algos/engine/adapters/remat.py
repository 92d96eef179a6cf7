"""Rematerialising the repeated blocks of any Linen model, without changing the model."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import flax.linen as nn

from ..errors import require


def _is_block(module: nn.Module) -> bool:
    """A numbered module of the model's own, such as "block_3", rather than one of Flax's layers."""
    is_numbered = re.search(r"\d$", module.name or "") is not None
    return is_numbered and not type(module).__module__.startswith("flax.")


@contextmanager
def rematerializing() -> Iterator[None]:
    """A context in which each outermost block keeps only its inputs for the backward pass."""
    inside = found = False

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal inside, found
        if inside or context.method_name != "__call__" or not _is_block(context.module):
            return call(*args, **kwargs)
        inside = found = True
        try:
            return nn.remat(lambda block: block(*args, **kwargs))(context.module)
        finally:
            inside = False

    with nn.intercept_methods(intercept):
        yield
    require(
        found,
        "rematerialize cannot take effect: the model has no numbered Linen submodules, such as "
        "block_0. Leave it off, and put nn.remat, nnx.remat or eqx.filter_checkpoint around its "
        "parts yourself.",
    )
