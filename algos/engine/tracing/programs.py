"""A cache of compiled functions that follows what each one reads.

`jax.jit` bakes in whatever a function reads from `self`, from globals and from closures. Here a
trace records those reads. Attributes that hold JAX arrays, and declared numbers, become inputs of
the compiled function; any other value is remembered, and the function is traced again once that
has changed.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from .attribute_reads import Watched, holds_arrays, overriding
from .recompiles import Recompiles
from .sharing import Pool, active_pool, shared_jit
from .snapshots import MISSING, Same, Watch
from .user_code import Variable

T = TypeVar("T")
VARIANTS_KEPT = 4
_last_traced: dict[Any, int] = {}  # for each global variable, a hash of it at the latest trace


class _NeedsInputs(Exception):
    """Ends a trace that read arrays from the attributes named in `args`, to pass them as inputs."""


def _still_is(owner: Watched, name: str, seen: Watch | Same) -> bool:
    value = getattr(owner, name, MISSING)
    return value is seen.value if isinstance(seen, Same) else seen.matches(value)


def _forget_stale_traces(variables: list[Variable], watches: list[Watch], clear: bool) -> None:
    """Clears JAX's cached traces of inner functions, such as a scan's body, if a global changed."""
    now = {
        (id(variable.root), variable.steps): hash(repr(watch.seen))
        for variable, watch in zip(variables, watches, strict=True)
        if variable.is_global  # JAX tells closures apart by itself
    }
    if clear and any(_last_traced.get(place, value) != value for place, value in now.items()):
        jax.clear_caches()
    _last_traced.update(now)


class TracedVariant:
    """The compiled programs for one combination of the values that their traces read.

    The attributes named in `numbers` and `arrays` are inputs. All others are baked in.
    """

    def __init__(
        self, owner: Watched, numbers: tuple[str, ...], arrays: frozenset[str], pool: Pool | None
    ) -> None:
        self.owner, self.numbers, self.arrays, self.pool = owner, numbers, arrays, pool
        self.programs: dict[Hashable, Any] = {}
        self._reads: dict[str, Watch | Same] = {}  # each attribute that is baked in
        self._variables = owner._outer_variables()
        self._outer = dict(enumerate(self._watches()))  # by index into `_variables`
        _forget_stale_traces(self._variables, list(self._outer.values()), clear=True)

    def _watches(self) -> list[Watch]:
        return [Watch(variable.get()) for variable in self._variables]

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
            with overriding(self.owner, **inputs) as recording:
                result = function(self.owner, *args)
            # An attribute that tracing itself changes, such as a counter, must not cause a retrace.
            same = functools.partial(_still_is, self.owner)
            steady = {name: seen for name, seen in recording.reads.items() if same(name, seen)}
            if wanted := recording.arrays & steady.keys():
                raise _NeedsInputs(*wanted)
            # An object that tracing changes in place is still watched for being replaced.
            held = {name: seen for name, seen in recording.objects.items() if same(name, seen)}
            self._reads |= held | steady
            after = self._watches()
            self._outer = {i: seen for i, seen in self._outer.items() if seen.seen == after[i].seen}
            _forget_stale_traces(self._variables, after, clear=False)
            return result

        return watched

    def changed_outside(self) -> list[str]:
        """The globals, closures and class members that have changed since the trace."""
        seen = ((self._variables[index], before) for index, before in self._outer.items())
        return [variable.name for variable, before in seen if not before.matches(variable.get())]

    def changed(self) -> list[str]:
        own = [name for name, seen in self._reads.items() if not _still_is(self.owner, name, seen)]
        return own or self.changed_outside()

    def is_current(self, numbers: tuple[str, ...]) -> bool:
        return (
            numbers == self.numbers
            and not self.changed()
            and all(holds_arrays(getattr(self.owner, name, None)) for name in self.arrays)
        )


class ProgramCache:
    """Keeps the few latest variants of some functions of `owner`.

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
        self._variants: list[TracedVariant] = []  # the latest first

    def _new_variant(self, numbers: tuple[str, ...]) -> TracedVariant:
        if self._variants:
            latest = self._variants[0]
            if self._recompiles:
                self._recompiles.attributes_changed(latest.changed())
            if latest.changed_outside():
                jax.clear_caches()  # see `_forget_stale_traces`
        return TracedVariant(self._owner, numbers, self._arrays, self._pool)

    def use(
        self, key: Hashable, build: Callable[[TracedVariant], Any], call: Callable[[Any, Any], T]
    ) -> T:
        """`call(program, inputs)`, where `build` made the program for the current attributes."""
        numbers = self._numbers()
        current = (known for known in self._variants if known.is_current(numbers))
        variant = next(current, None) or self._new_variant(numbers)
        while True:
            try:
                if key not in variant.programs:
                    variant.programs[key] = build(variant)
                result = call(variant.programs[key], variant.inputs())
                break
            except _NeedsInputs as needed:
                if variant in self._variants:
                    self._variants.remove(variant)
                arrays = variant.arrays.union(needed.args)
                variant = TracedVariant(self._owner, numbers, arrays, self._pool)
        others = [known for known in self._variants if known is not variant]
        self._variants = [variant, *others[: VARIANTS_KEPT - 1]]
        return result

    def get(self, key: Hashable, build: Callable[[TracedVariant], T]) -> tuple[T, dict[str, Any]]:
        """The program and its inputs. `build` must do all the tracing that the program needs."""
        return self.use(key, build, lambda program, inputs: (program, inputs))

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """`function(owner, *args, **kwargs)`, jitted. Leaves that are not numbers are static."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        static = tuple((i, leaf) for i, leaf in enumerate(leaves) if _is_static(leaf))
        for index, _ in static:
            leaves[index] = None

        def build(variant: TracedVariant) -> Any:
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
