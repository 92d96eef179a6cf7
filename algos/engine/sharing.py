"""Letting algorithm objects use what an earlier one compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_pool: ContextVar[dict[Any, Any] | None] = ContextVar("trainalgo_pool", default=None)


@contextmanager
def shared_compilation() -> Iterator[None]:
    """Algorithms of one class that are constructed within it compile their steps only once.

    Their models, their shapes and whatever `_loss` reads must be equal, or they compile as usual.
    The seed, the learning rate, the weight decay and `traced_settings` may differ. The data's
    arrays, and the globals of other modules, must not change within the block.
    """
    token = _pool.set(current_pool())
    try:
        yield
    finally:
        _pool.reset(token)


def is_sharing() -> bool:
    return _pool.get() is not None


def current_pool() -> dict[Any, Any]:
    """Where an algorithm that is being constructed keeps what others may use too."""
    pool = _pool.get()
    return {} if pool is None else pool
