"""Copies of Python values, of any size and depth, that can be put back into the same objects."""

import functools
import io
import random
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from trainalgo.data import Dataset
from trainalgo.data.files.reading import is_frame
from trainalgo.data.lazy_rows import LazyRows
from trainalgo.data.loaders.streams import StreamSplit

from .introspection import fields_of, is_array, is_code, is_made_of_fields, serialise, set_fields
from .snapshots import ATOMS, MISSING, Opaque, Same, checksum, is_constant, snapshot

BY_IDENTITY = (Opaque, Dataset, StreamSplit, LazyRows)
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, np.float32, np.float64})
# An array over SMALL_BYTES is copied again only once it changes; over HUGE_BYTES, to a file.
SMALL_BYTES, HUGE_BYTES = 1 << 16, 1 << 28
_has_fields: dict[type, bool] = {}
_resources: set[type] = set()


@dataclass(eq=False)
class Copy:
    """The contents of a container, an object, an array or a random generator at one moment.

    `parts` is a dict or a list of further copies; a set, an array or a DataFrame; or a tuple that
    holds the state of a generator or a tensor.
    """

    kind: type
    original: Any  # the object to refill; None if a checkpoint's copy has none yet
    parts: Any


@dataclass(eq=False)
class Held:
    """A value that cannot be copied, such as a function. `seen` tells whether it has changed."""

    original: Any
    seen: Any

    @property
    def is_resource(self) -> bool:
        """Whether this is a file, a figure, a writer or the like, which affects no result."""
        return type(self.original) in _resources


def _is_torchs(value: Any) -> bool:
    """Whether `value` is a PyTorch generator, or a tensor that NumPy can hold."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    is_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return type(value) is torch.Generator or (is_tensor and value.dtype != torch.bfloat16)


def has_state(value: Any) -> bool:
    """Whether the contents of `value` are read and set in one piece, as a generator's state is."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    is_generator = isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
    return is_generator or _is_torchs(value)


def _can_be_pickled(value: Any) -> bool:
    return serialise(value, write=lambda _: None, stand_in=lambda _: "")


def _keeps_state_in_fields(value: Any) -> bool:
    """Whether copying the attributes copies all of `value`, as for a record or a fitted scaler."""
    kind = type(value)
    if kind not in _has_fields:
        found = is_made_of_fields(value)
        plain = hasattr(value, "__dict__") and not isinstance(value, nn.Module | Enum)
        plain &= (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
        if plain and not found and _can_be_pickled(value):
            state = value.__getstate__() or {}
            found = isinstance(state, dict) and vars(value).keys() <= state.keys()
        _has_fields[kind] = found
    return _has_fields[kind]


def _held(value: Any) -> Held:
    # The objects that a method or a partial function carries are variables of their own.
    if isinstance(value, (*BY_IDENTITY, functools.partial)) or type(value) in _resources:
        return Held(value, Same(value))
    if hasattr(type(value), "__self__"):
        return Held(value, (value.__name__, Same(value.__self__)))
    seen = snapshot(value)
    if type(seen) is Same and not is_array(value):
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return Held(value, object())  # an iterator may have moved on, so it always differs
        _resources.add(type(value))
    return Held(value, seen)


class Copier:
    """Makes copies. An unchanged large array shares its copy with the previous round."""

    def __init__(self) -> None:
        self._arrays: dict[Any, np.ndarray] = {}
        self._earlier: dict[Any, np.ndarray] = {}

    def next_round(self) -> None:
        self._earlier, self._arrays = self._arrays, {}

    def _array(self, array: np.ndarray) -> np.ndarray:
        if is_constant(array):
            return array
        if array.nbytes <= SMALL_BYTES:
            return np.array(array)
        key = checksum(array)
        if (copy := self._arrays.get(key, self._earlier.get(key))) is None:
            if array.nbytes <= HUGE_BYTES:
                copy = np.array(array)
            else:
                with tempfile.TemporaryFile() as file:
                    copy = np.asarray(np.memmap(file, array.dtype, "w+", shape=array.shape))
                copy[...] = array
        self._arrays[key] = copy
        return copy

    def _state(self, value: Any) -> Any:
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, np.random.RandomState):
            return value.get_state(legacy=False)
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        return self._array((value if is_array(value) else value.get_state()).numpy(force=True))

    def copy(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """A `Copy`, a `Held`, or `value` itself if it is a number, a text or a JAX array."""
        kind = type(value)
        if kind in PLAIN_TYPES or value is MISSING or isinstance(value, (*ATOMS, jax.Array)):
            return value
        if id(value) in within:
            return Held(value, Same(value))
        if isinstance(value, BY_IDENTITY) or is_code(value):
            return _held(value)
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return Copy(np.ndarray, value, self._array(value))
        if has_state(value):
            return Copy(kind, value, (self._state(value),))
        if is_frame(value):  # a shallow copy will do, since pandas copies on write
            return Copy(kind, value, value.copy(deep=False))
        if kind is set:
            return Copy(kind, value, set(value))
        inner = functools.partial(self.copy, within=(*within, id(value)))
        if isinstance(value, list | tuple | deque):
            plain = PLAIN_TYPES.issuperset(map(type, value))  # a fast path for long logs
            return Copy(kind, value, list(value if plain else map(inner, value)))
        if isinstance(value, dict) or _keeps_state_in_fields(value):
            entries = value if isinstance(value, dict) else fields_of(value)
            return Copy(kind, value, {key: inner(item) for key, item in list(entries.items())})
        return _held(value)


def are_equal(a: Any, b: Any) -> bool:
    """Whether two results of `Copier.copy` have the same contents."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Held):
        return bool(a.seen == b.seen)
    if not isinstance(a, Copy):
        return bool(snapshot(a) == snapshot(b))
    if a.kind is not b.kind:
        return False
    a, b = a.parts, b.parts
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(are_equal, a.values(), b.values()))
    if isinstance(a, list):
        return len(a) == len(b) and all(map(are_equal, a, b))
    if is_frame(a):
        return bool(a.equals(b))
    return a is b or bool(snapshot(a) == snapshot(b))


def _set_state(value: Any, state: Any) -> None:
    if isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif is_array(value):
        value.data = sys.modules["torch"].tensor(state, device=value.device)
    else:
        value.set_state(sys.modules["torch"].tensor(state))


def part_of(parent: Any, key: Any) -> Any:
    """The copy of one entry or field of the copy `parent`, or `MISSING`."""
    parts = parent.parts if isinstance(parent, Copy) else None
    if isinstance(parts, dict):
        return parts.get(key, MISSING)
    return parts[key] if type(parts) is list and type(key) is int and key < len(parts) else MISSING


def put_back(copy: Any, live: Any = MISSING) -> Any:
    """Refills the object that was copied with the contents that it had then, and returns it.

    `live` is a copy of the present value. Parts that are unchanged stay, with their aliases.
    """
    if not isinstance(copy, Copy):
        return copy.original if isinstance(copy, Held) else copy
    if are_equal(copy, live):
        return live.original
    kind, value, parts = copy.kind, copy.original, copy.parts
    if type(parts) is list:
        parts = [put_back(part, part_of(live, index)) for index, part in enumerate(parts)]
    if kind is np.ndarray:
        fits = value is not None and (value.shape, value.dtype) == (parts.shape, parts.dtype)
        if fits and (value is parts or checksum(value) == checksum(parts)):
            return value
        value = value if fits and value.flags.writeable else np.empty_like(parts)
        value[...] = parts
    elif is_frame(parts):
        value = kind() if value is None else value
        value.__init__(parts.copy(deep=False))
    elif issubclass(kind, tuple):
        if value is None or list(map(id, value)) != list(map(id, parts)):
            value = tuple.__new__(kind, parts)
    elif has_state(value):
        _set_state(value, *parts)
    elif isinstance(parts, dict):
        entries = {key: put_back(item, part_of(live, key)) for key, item in parts.items()}
        if not isinstance(value, dict):
            set_fields(value, entries)
        else:
            if list(value) != list(entries):  # restores the order of the keys too
                value.clear()
            for key, item in entries.items():
                value[key] = item
    else:
        value.clear()
        (value.update if kind is set else value.extend)(parts)
    copy.original = value
    return value
