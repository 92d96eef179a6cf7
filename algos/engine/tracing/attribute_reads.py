"""Recording which attributes of an object a trace reads, and substituting tracers for some."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import jax

from .snapshots import MISSING, Opaque, Same, Watch
from .user_code import Variable


def holds_arrays(value: Any) -> bool:
    try:
        leaves = jax.tree.leaves(value)
    except ValueError:  # JAX cannot flatten a dict whose keys do not sort
        return False
    return bool(leaves) and all(isinstance(leaf, jax.Array) for leaf in leaves)


class Recording:
    """The reads of `owner`'s attributes during a trace. Those in `inputs` read as given there."""

    def __init__(self, owner: "Watched", inputs: dict[str, Any]) -> None:
        self.owner, self.inputs, self.outer = owner, inputs, _thread.recording
        self.reads: dict[str, Any] = {}  # a snapshot of each other attribute that was read
        self.objects: dict[str, Same] = {}  # which object each of those attributes held
        self.arrays: set[str] = set()  # the attributes that hold JAX arrays, and could be inputs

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
                self.reads[name], self.objects[name] = Watch(value), Same(value)
                if holds_arrays(value):
                    self.arrays.add(name)


class _Thread(threading.local):
    recording: Recording | None = None


_thread = _Thread()


class Watched(Opaque):
    """A base class whose attribute reads a `Recording` can see."""

    _stored: tuple[str, ...] = ()
    """Properties that are recorded like attributes, since they compute nothing from others."""

    def _outer_variables(self) -> list[Variable]:
        """What the traced methods read besides attributes: globals, closures and class members."""
        return []

    if not TYPE_CHECKING:  # with `__getattribute__`, mypy would accept any attribute's name

        def __getattribute__(self, name):
            recording = _thread.recording
            if recording is None or recording.owner is not self:
                return object.__getattribute__(self, name)
            return recording.read(name)


def is_tracing(owner: Watched) -> bool:
    return _thread.recording is not None and _thread.recording.owner is owner


@contextmanager
def overriding(owner: Watched, /, **values: Any) -> Iterator[Recording]:
    """Within the block, these attributes of `owner` read as `values`, and others are recorded."""
    recording = _thread.recording = Recording(owner, values)
    try:
        yield recording
    finally:
        _thread.recording = recording.outer
