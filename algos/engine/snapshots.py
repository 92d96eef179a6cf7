"""Records of values, for telling later whether they have changed."""

import dataclasses
import random
import types
from argparse import Namespace
from collections import deque
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

MISSING = object()
LARGEST_COMPARED_BYTES = 1 << 16
DEEPEST_OBJECT = 3


class Opaque:
    """Marks objects that are compared by identity, never by content."""


class Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value


class _Alike(Same):
    """For a model: another that computes the same is equal too."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Alike) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or _blueprint(self.value) == _blueprint(other.value)


class Blueprinted(Opaque):
    """Marks objects that are compared by their `blueprint`."""

    blueprint: Any


def _blueprint(value: Any) -> Any:
    if isinstance(value, Blueprinted):
        return value.blueprint
    fields = [name for name in value.__dataclass_fields__ if name != "parent"]
    return Same(value.scope), snapshot([getattr(value, name, None) for name in fields])


def is_record(value: Any) -> bool:
    """Whether it is a dataclass instance or a namespace: nothing but its fields."""
    if isinstance(value, type | nn.Module) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace | Namespace)


def snapshot(value: Any, depth: int = 0) -> Any:
    """A record of `value` that compares unequal after a change, in place or by assignment."""
    if value is None or isinstance(value, str | int | bytes):
        return type(value), value
    if isinstance(value, float | complex | np.generic):
        return repr(value)  # NaN must equal itself
    if isinstance(value, types.MethodType):
        # IPython's autoreload swaps the code inside the same function.
        return Same(value.__func__), Same(getattr(value.__func__, "__code__", None))
    if isinstance(value, np.ndarray) and value.nbytes <= LARGEST_COMPARED_BYTES:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, Mapping):
        return {key: snapshot(item, depth) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [snapshot(item, depth) for item in value]
    if isinstance(value, np.random.Generator):
        return snapshot(value.bit_generator.state)
    if isinstance(value, np.random.RandomState | random.Random):
        return snapshot(value.__getstate__())
    if isinstance(value, nn.Module | Blueprinted):
        return _Alike(value)
    sealed = Opaque | type | types.ModuleType | types.FunctionType | jax.Array
    if depth == DEEPEST_OBJECT or isinstance(value, sealed) or not hasattr(value, "__dict__"):
        return Same(value)
    # Only a record is wholly described by its fields: any two partials have the same, none.
    return type(value) if is_record(value) else Same(value), snapshot(vars(value), depth + 1)
