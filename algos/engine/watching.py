"""Compilation that follows an object's attributes.

`jax.jit` bakes in whatever a function reads from `self`. Here a trace records those reads.
Attributes that hold JAX arrays, and declared numbers, become inputs of the compiled function;
any other is remembered, and the function is traced again once it has changed.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from trainalgo.algos.engine.recompiles import Recompiles
from trainalgo.algos.engine.sharing import is_sharing
from trainalgo.algos.engine.snapshots import MISSING, Opaque, Same, snapshot
from trainalgo.algos.engine.user_code import outer_values

T = TypeVar("T")
VARIANTS_KEPT = 4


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
        self.objects: dict[str, Same] = {}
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
                self.reads[name], self.objects[name] = snapshot(value), Same(value)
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


def _still_is(owner: Watched, name: str, seen: Any) -> bool:
    value = getattr(owner, name, MISSING)
    return value is seen.value if type(seen) is Same else snapshot(value) == seen


class Variant:
    """The programs that hold for one combination of attribute values."""

    def __init__(
        self, owner: Watched, numbers: tuple[str, ...], arrays: frozenset[str], shared: bool
    ) -> None:
        self.owner, self.numbers, self.arrays = owner, numbers, arrays
        self.reads: dict[str, Any] = {}
        self.programs: dict[Hashable, Any] = {}
        self.shared = shared
        self.surroundings: Any = None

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
            same = functools.partial(_still_is, self.owner)
            steady = {name: seen for name, seen in recording.reads.items() if same(name, seen)}
            if wanted := recording.arrays & steady.keys():
                raise _NeedsInputs(wanted)
            # If the change was inside an object, its replacement can still be noticed.
            held = {name: seen for name, seen in recording.objects.items() if same(name, seen)}
            self.reads |= held | steady
            if self.shared:
                self.surroundings = self._surroundings(self.owner)
            return result

        return watched

    def _surroundings(self, owner: Any) -> Any:
        """The globals of the owner's traced methods and of its model's."""
        methods = [vars(kind).get(name) for kind in type(owner).__mro__ for name in self.reads]
        model = vars(type(vars(owner)["_adapter"].model)).values()
        return snapshot(outer_values([*methods, *model]))

    def suits(self, owner: Watched) -> bool:
        """For a new owner, which would have been traced with the globals as they are now."""
        return self.surroundings == self._surroundings(owner)

    def changed(self, owner: Watched) -> list[str]:
        return [name for name, seen in self.reads.items() if not _still_is(owner, name, seen)]

    def holds(self, owner: Watched, numbers: tuple[str, ...]) -> bool:
        return (
            numbers == self.numbers
            and not self.changed(owner)
            and all(_holds_arrays(getattr(owner, name, None)) for name in self.arrays)
        )


class Compiler:
    """Keeps the few latest variants of one function of `owner`.

    `numbers` names the numeric attributes to pass as inputs; `arrays` the attributes known in
    advance to hold arrays, which saves the trace that would discover them. Compilers of several
    owners of one class may share a list of `variants`.
    """

    def __init__(
        self,
        owner: Watched,
        numbers: Callable[[], tuple[str, ...]],
        variants: list[Variant],
        recompiles: Recompiles | None = None,
        arrays: tuple[str, ...] = (),
    ) -> None:
        self._owner, self._numbers, self._arrays = owner, numbers, frozenset(arrays)
        self._variants, self._recompiles = variants, recompiles
        self._shared = is_sharing()
        self._latest: Variant | None = None
        self._taken: weakref.WeakSet[Variant] = weakref.WeakSet()

    def _holding(self, numbers: tuple[str, ...]) -> Variant | None:
        for known in self._variants:
            if known.holds(self._owner, numbers) and (
                known in self._taken or known.suits(self._owner)
            ):
                known.owner = self._owner
                self._taken.add(known)
                return known
        return None

    def obstacles(self) -> list[str]:
        """The attributes for which the owner cannot use the latest variant."""
        holds = self._holding(self._numbers()) or not self._variants
        return [] if holds else self._variants[0].changed(self._owner) or ["a global"]

    def use(
        self, key: Hashable, build: Callable[[Variant], Any], call: Callable[[Any, Any], T]
    ) -> T:
        """`call(program, inputs)`, where `build` made the program for the current attributes."""
        numbers = self._numbers()
        variant = self._holding(numbers)
        if variant is None and self._recompiles and self._latest in self._variants:
            self._recompiles.attributes_changed(self._latest.changed(self._owner))
        variant = variant or Variant(self._owner, numbers, self._arrays, self._shared)
        while True:
            try:
                if key not in variant.programs:
                    variant.programs[key] = build(variant)
                result = call(variant.programs[key], variant.inputs())
                break
            except _NeedsInputs as needed:
                if variant in self._variants:
                    self._variants.remove(variant)
                variant = Variant(self._owner, numbers, variant.arrays | needed.names, self._shared)
        if variant not in self._variants:
            self._variants[:] = [variant, *self._variants[: VARIANTS_KEPT - 1]]
        self._latest = variant
        self._taken.add(variant)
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
