"""Compilation that follows what a function reads.

`jax.jit` bakes in whatever a function reads from `self`, from globals and from closures. Here a
trace records those reads. Attributes that hold JAX arrays, and declared numbers, become inputs of
the compiled function; any other value is remembered, and the function is traced again once that
has changed.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import flax.linen as nn
import jax
import numpy as np

from .bytecode import ATTRIBUTE, ITEM
from .recompiles import Recompiles
from .sharing import Pool, active_pool, shared_jit
from .snapshots import MISSING, Opaque, Same, snapshot
from .user_code import UserCode, Variable

T = TypeVar("T")
VARIANTS_KEPT = 4
NEVER_TRACED = (
    *("run", "fit", "epoch_loop", "train_epoch", "evaluate", "epoch_metrics", "can_be_best"),
    *("_engine", "dataset", "callbacks"),
)
# The attributes that only the engine reads, and that may hold functions of the user's.
TRACED_CODE = ("_optimizer_spec", "learning_rate", "groups", "weight_decay_mask")
_last_traced: dict[Any, int] = {}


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


def _outer_variables(owner: Watched) -> list[Variable]:
    """What the owner's traced methods, its model and its optimiser read besides its attributes."""
    held = vars(owner)
    code = UserCode(owner, skipped=NEVER_TRACED, hashing=False)
    code.follow(held["_adapter"].model, held["_adapter"].eval_model, *map(held.get, TRACED_CODE))
    found = [variable for variable in code.variables.values() if variable.root is not owner]
    if isinstance(held["_adapter"].model, nn.Module):  # a field may hold a configuration
        found.append(Variable("the model", held["_adapter"], ((ATTRIBUTE, "model"),)))
    # IPython's autoreload swaps the code inside the same functions.
    return [*found, *code.held, Variable("the code", {0: code.functions}, ((ITEM, 0),))]


def _forget_stale_traces(variables: list[Variable], snapshots: list[Any], clear: bool) -> None:
    """JAX keeps its traces of inner functions, such as a scan's body, with what they read."""
    now = {
        (id(variable.root), variable.steps): hash(repr(seen))
        for variable, seen in zip(variables, snapshots, strict=True)
        if variable.is_global  # another closure, for one, is another function
    }
    if clear and any(_last_traced.get(place, value) != value for place, value in now.items()):
        jax.clear_caches()
    _last_traced.update(now)


class Variant:
    """The programs that hold for one combination of values.

    Attributes:
        reads, outer: snapshots of the owner's attributes, and of other variables, that were read.
    """

    def __init__(
        self, owner: Watched, numbers: tuple[str, ...], arrays: frozenset[str], pool: Pool | None
    ) -> None:
        self.owner, self.numbers, self.arrays, self.pool = owner, numbers, arrays, pool
        self.reads: dict[str, Any] = {}
        self.programs: dict[Hashable, Any] = {}
        self._variables = _outer_variables(owner)
        self.outer = dict(enumerate(self._snapshots()))
        _forget_stale_traces(self._variables, list(self.outer.values()), clear=True)

    def _snapshots(self) -> list[Any]:
        return [snapshot(variable.get()) for variable in self._variables]

    def jit(self, function: Callable[..., T], donated: int | None = None) -> Callable[..., T]:
        """`jax.jit`, whose executable serves other algorithms too under `shared_compilation`."""
        return shared_jit(function, self.pool, donated)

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
            after = self._snapshots()
            self.outer = {i: seen for i, seen in self.outer.items() if seen == after[i]}
            _forget_stale_traces(self._variables, after, clear=False)
            return result

        return watched

    def changed_outside(self) -> list[str]:
        seen = ((self._variables[index], before) for index, before in self.outer.items())
        return [variable.name for variable, before in seen if snapshot(variable.get()) != before]

    def changed(self) -> list[str]:
        own = [name for name, seen in self.reads.items() if not _still_is(self.owner, name, seen)]
        return own or self.changed_outside()

    def holds(self, numbers: tuple[str, ...]) -> bool:
        return (
            numbers == self.numbers
            and not self.changed()
            and all(_holds_arrays(getattr(self.owner, name, None)) for name in self.arrays)
        )


class Compiler:
    """Keeps the few latest variants of one function of `owner`.

    `numbers` names the numeric attributes to pass as inputs; `arrays` the attributes known in
    advance to hold arrays, which saves the trace that would discover them.
    """

    def __init__(
        self,
        owner: Watched,
        numbers: Callable[[], tuple[str, ...]],
        recompiles: Recompiles | None = None,
        arrays: tuple[str, ...] = (),
    ) -> None:
        self._owner, self._numbers, self._arrays = owner, numbers, frozenset(arrays)
        self._recompiles, self._pool = recompiles, active_pool()
        self._variants: list[Variant] = []  # the latest first

    def _new_variant(self, numbers: tuple[str, ...]) -> Variant:
        for latest in self._variants[:1]:
            if self._recompiles:
                self._recompiles.attributes_changed(latest.changed())
            if latest.changed_outside():
                jax.clear_caches()  # see `_forget_stale_traces`
        return Variant(self._owner, numbers, self._arrays, self._pool)

    def use(
        self, key: Hashable, build: Callable[[Variant], Any], call: Callable[[Any, Any], T]
    ) -> T:
        """`call(program, inputs)`, where `build` made the program for the current attributes."""
        numbers = self._numbers()
        holding = (known for known in self._variants if known.holds(numbers))
        variant = next(holding, None) or self._new_variant(numbers)
        while True:
            try:
                if key not in variant.programs:
                    variant.programs[key] = build(variant)
                result = call(variant.programs[key], variant.inputs())
                break
            except _NeedsInputs as needed:
                if variant in self._variants:
                    self._variants.remove(variant)
                variant = Variant(self._owner, numbers, variant.arrays | needed.names, self._pool)
        others = [known for known in self._variants if known is not variant]
        self._variants = [variant, *others[: VARIANTS_KEPT - 1]]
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

            return variant.jit(variant.watch(rebuilt))

        key = (function, structure, static)
        return self.use(key, build, lambda program, inputs: program(inputs, leaves))


def _is_static(leaf: Any) -> bool:
    if isinstance(leaf, bool | np.bool_ | str):
        return True
    return not (hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex))
