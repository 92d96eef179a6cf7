"""Records of values, for telling later in the same process whether they have changed."""

import dataclasses
import types
from collections import deque
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import xxhash

from ..step.trees import detached
from .introspection import fields_of, is_array, is_code, is_made_of_fields, serialise

MISSING = object()
ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic)
EXACT_TYPES = frozenset({type(None), bool, int, str})
BLOCK_VALUES = 1 << 18


class Opaque:
    """Marks objects that are compared by identity, never by content."""

    def _compared(self) -> dict[str, Any]:
        """The values that represent this object in the identity of a run whose code reads it."""
        return {}


class Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"Same({id(self.value)})"


def checksum(array: np.ndarray) -> tuple[Any, ...]:
    """The type, the shape and a hash of every byte, taken at about the speed of memory."""
    hasher = xxhash.xxh3_128()
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for block in np.nditer(array, flags, buffersize=BLOCK_VALUES, order="C"):
        hasher.update(np.ascontiguousarray(block).view(np.uint8).data)
    return array.dtype, array.shape, hasher.digest()


def is_constant(array: np.ndarray) -> bool:
    """Whether this process cannot write to `array`, as with a file that is mapped for reading."""
    return not array.flags.writeable and (
        not isinstance(array.base, np.ndarray) or is_constant(array.base)
    )


def _container(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, dict | types.MappingProxyType):
        return {key: snapshot(item, within) for key, item in list(value.items())}
    return [snapshot(item, within) for item in value]


def snapshot(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A record of `value` that compares unequal after a change, in place or by assignment.

    `within` has the ids of the enclosing objects, so that a cycle ends.
    """
    if (kind := type(value)) in EXACT_TYPES:
        return kind, value
    if isinstance(value, ATOMS):
        inexact = isinstance(value, float | complex | np.generic)
        return repr(value) if inexact else (type(value), value)  # NaN must equal itself
    if kind in (dict, list, tuple) and id(value) not in within:  # a fast path
        return _container(value, (*within, id(value)))
    if is_code(value):
        # The code object counts too, since IPython's autoreload swaps it inside the same function.
        function = getattr(value, "__func__", value)
        owner = snapshot(value.__self__, within) if hasattr(type(value), "__self__") else None
        label = value.__name__ if isinstance(value, types.BuiltinMethodType) else Same(function)
        return label, Same(getattr(function, "__code__", None)), owner
    if id(value) in within or isinstance(value, Opaque | jax.Array):
        return Same(value)
    within = (*within, id(value))
    if is_array(value):
        array = np.asarray(detached(value))
        if array.dtype.hasobject:
            return snapshot(array.tolist(), within)
        return Same(value) if value is not array and is_constant(array) else checksum(array)
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, dict | types.MappingProxyType | list | tuple | deque):
        return _container(value, within)
    if isinstance(value, nn.Module):
        names = [name for name in value.__dataclass_fields__ if name != "parent"]
        return Same(value), [snapshot(getattr(value, name, None), within) for name in names]
    if is_made_of_fields(value):
        return type(value), snapshot(fields_of(value), within)
    hasher, parts = xxhash.xxh3_128(), []
    if serialise(value, hasher.update, lambda part: parts.append(snapshot(part, within))):
        return hasher.digest(), parts
    return Same(value)


def _functions_if_frozen(value: Any) -> list[Any] | None:
    """The functions in a value that cannot change in place but for their code; otherwise None."""
    kind = type(value)
    if kind is types.FunctionType:
        return [value]
    if isinstance(value, (*ATOMS, Opaque, jax.Array, type)) or value is MISSING:
        return []
    if kind is types.MethodType:
        parts = [value.__func__, value.__self__]
    elif kind is tuple:
        parts = list(value)
    elif isinstance(value, nn.Module):
        parts = [getattr(value, n, None) for n in value.__dataclass_fields__ if n != "parent"]
    elif dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        parts = list(fields_of(value).values())
    else:
        return [] if kind is types.ModuleType else None
    found = list(map(_functions_if_frozen, parts))
    return None if None in found else [function for some in found for function in some or ()]


class Watch:
    """A snapshot that is quick to check for a frozen value, since that is done at each step."""

    def __init__(self, value: Any) -> None:
        self.seen, self._value, functions = snapshot(value), value, _functions_if_frozen(value)
        self._codes = None if functions is None else [(f, f.__code__) for f in functions]

    def matches(self, value: Any) -> bool:
        """Whether `value` is as the watched one was."""
        # A method is a new object at each look-up, and equal for the same function and owner.
        is_same = value is self._value or (type(value) is types.MethodType and value == self._value)
        if is_same and self._codes is not None:
            return all(function.__code__ is code for function, code in self._codes)
        return bool(snapshot(value) == self.seen)
