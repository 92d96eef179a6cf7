"""Compilation that follows an object's attributes.

`jax.jit` bakes in whatever a function reads from `self`. Here a trace records those reads.
Attributes that hold JAX arrays, and declared numbers, become inputs of the compiled function;
any other is remembered, and the function is traced again once it has changed.
"""

import dataclasses
import random
import threading
import types
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import flax.linen as nn
import jax
import numpy as np

T = TypeVar("T")
MISSING = object()
VARIANTS_KEPT = 4
LARGEST_COMPARED_BYTES = 1 << 16
DEEPEST_OBJECT = 3


class Opaque:
    """Marks objects that are compared by identity, never by content."""


class _Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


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
        return _Same(value.__func__)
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
    sealed = Opaque | nn.Module | type | types.ModuleType | types.FunctionType | jax.Array
    if depth == DEEPEST_OBJECT or isinstance(value, sealed) or not hasattr(value, "__dict__"):
        return _Same(value)
    # Only a record is wholly described by its fields: any two partials have the same, none.
    return type(value) if is_record(value) else _Same(value), snapshot(vars(value), depth + 1)


def _holds_arrays(value: Any) -> bool:
    try:
        leaves = jax.tree.leaves(value)
    except ValueError:  # JAX cannot flatten a dict whose keys do not sort
        return False
    return bool(leaves) and all(isinstance(leaf, jax.Array) for leaf in leaves)


class _Recording:
    def __init__(self, owner: "Watched", inputs: dict[str, Any]) -> None:
        self.owner, self.inputs, self.outer = owner, inputs, _thread.recording
        self.reads: dict[str, Any] = {}
        self.objects: dict[str, _Same] = {}
        self.arrays: set[str] = set()

    def read(self, name: str) -> Any:
        if name in self.inputs:
            return self.inputs[name]
        if name == "_engine" or name.startswith("__"):
            return object.__getattribute__(self.owner, name)
        value = MISSING
        try:
            if self.outer is not None and self.outer.owner is self.owner:
                value = self.outer.read(name)
            else:
                value = object.__getattribute__(self.owner, name)
            return value
        finally:
            # A property is a function of other attributes, which are recorded themselves.
            computed = isinstance(getattr(type(self.owner), name, None), property)
            if name not in self.reads and not (computed and name not in self.owner._stored):
                self.reads[name], self.objects[name] = snapshot(value), _Same(value)
                if _holds_arrays(value):
                    self.arrays.add(name)


class _Thread(threading.local):
    recording: _Recording | None = None


_thread = _Thread()


class Watched(Opaque):
    """A base class whose attribute reads a `Compiler` can see."""

    _stored: tuple[str, ...] = ()
    """The exceptions: properties that are backed by the engine."""

    if not TYPE_CHECKING:  # it would make every attribute of a subclass valid to mypy

        def __getattribute__(self, name):
            recording = _thread.recording
            if recording is None or recording.owner is not self:
                return object.__getattribute__(self, name)
            return recording.read(name)


def is_tracing(owner: Watched) -> bool:
    return _thread.recording is not None and _thread.recording.owner is owner


@contextmanager
def overriding(owner: Watched, **values: Any) -> Iterator[None]:
    """Within the block, reading these attributes of `owner` gives `values`."""
    layer = _Recording(owner, values)
    _thread.recording = layer
    try:
        yield
    finally:
        _thread.recording = layer.outer


class _NeedsInputs(Exception):
    def __init__(self, names: set[str]) -> None:
        self.names = names


class Variant:
    """The programs that hold for one combination of attribute values."""

    def __init__(self, owner: Watched, numbers: tuple[str, ...], arrays: frozenset[str]) -> None:
        self.owner, self.numbers, self.arrays = owner, numbers, arrays
        self.reads: dict[str, Any] = {}
        self.programs: dict[Hashable, Any] = {}

    def inputs(self) -> dict[str, Any]:
        """The current values of the attributes that are passed in rather than baked in."""
        values = {name: getattr(self.owner, name) for name in (*self.numbers, *self.arrays)}
        # Always floats, so that going from 0 to 0.1 is no change of type.
        return {
            name: float(value) if isinstance(value, int | np.generic) else value
            for name, value in values.items()
        }

    def watch(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function(owner, *args)` as a function of `(inputs, *args)`, for jit to trace."""

        def watched(inputs: dict[str, Any], *args: Any) -> T:
            recording = _thread.recording = _Recording(self.owner, inputs)
            try:
                result = function(self.owner, *args)
            finally:
                _thread.recording = recording.outer
            # What the trace itself changed, such as a counter, would never compare equal again.
            steady = {name: seen for name, seen in recording.reads.items() if self._is(name, seen)}
            if wanted := recording.arrays & steady.keys():
                raise _NeedsInputs(wanted)
            # If the change was inside an object, its replacement can still be noticed.
            held = {name: same for name, same in recording.objects.items() if self._is(name, same)}
            self.reads |= held | steady
            return result

        return watched

    def _is(self, name: str, seen: Any) -> bool:
        value = getattr(self.owner, name, MISSING)
        return value is seen.value if isinstance(seen, _Same) else snapshot(value) == seen

    def holds(self, numbers: tuple[str, ...]) -> bool:
        return (
            numbers == self.numbers
            and all(self._is(name, seen) for name, seen in self.reads.items())
            and all(_holds_arrays(getattr(self.owner, name, None)) for name in self.arrays)
        )


class Compiler:
    """Keeps the few latest variants of one function of `owner`.

    `numbers` names the numeric attributes to pass as inputs; `arrays` the attributes known in
    advance to hold arrays, which saves the trace that would discover them.
    """

    def __init__(
        self, owner: Watched, numbers: Callable[[], tuple[str, ...]], arrays: tuple[str, ...] = ()
    ) -> None:
        self._owner, self._numbers, self._arrays = owner, numbers, frozenset(arrays)
        self._variants: list[Variant] = []

    def use(
        self, key: Hashable, build: Callable[[Variant], Any], call: Callable[[Any, Any], T]
    ) -> T:
        """`call(program, inputs)`, where `build` made the program for the current attributes."""
        numbers = self._numbers()
        variant = next((known for known in self._variants if known.holds(numbers)), None)
        variant = variant or Variant(self._owner, numbers, self._arrays)
        while True:
            try:
                if key not in variant.programs:
                    variant.programs[key] = build(variant)
                result = call(variant.programs[key], variant.inputs())
                break
            except _NeedsInputs as needed:
                if variant in self._variants:
                    self._variants.remove(variant)
                variant = Variant(self._owner, numbers, variant.arrays | needed.names)
        if variant not in self._variants:
            self._variants = [variant, *self._variants[: VARIANTS_KEPT - 1]]
        return result

    def get(self, key: Hashable, build: Callable[[Variant], T]) -> tuple[T, dict[str, Any]]:
        """The program and its inputs. `build` must do all the tracing that the program needs."""
        return self.use(key, build, lambda program, inputs: (program, inputs))

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """`function(owner, *args, **kwargs)`, jitted. Leaves that are not numbers are static."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        static = tuple((i, leaf) for i, leaf in enumerate(leaves) if _is_static(leaf))
        for index, _ in static:
            leaves[index] = None

        def build(variant: Variant) -> Any:
            def rebuilt(owner: Watched, leaves: list[Any]) -> T:
                fixed = dict(static)
                leaves = [fixed.get(index, leaf) for index, leaf in enumerate(leaves)]
                args, kwargs = jax.tree.unflatten(structure, leaves)
                return function(owner, *args, **kwargs)

            return jax.jit(variant.watch(rebuilt))

        key = (function, structure, static)
        return self.use(key, build, lambda program, inputs: program(inputs, leaves))


def _is_static(leaf: Any) -> bool:
    if isinstance(leaf, bool | np.bool_ | str):
        return True
    return not (hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex))
