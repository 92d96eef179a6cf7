"""Turning copies of Python values into what a checkpoint holds, and back. See `docs/resume.md`.

Containers and objects are stored as plain dicts and lists. Tables by path, such as "cfg['rates']",
say the rest: `kinds` names the class, and `in_place` lists the objects to refill, not to replace.
A value that a file cannot hold, such as a function, has the kind `LIVE`. The resumed program must
make it again, and `marks` shows whether it has.
"""

import copy
import dataclasses
import random
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from trainalgo.data.files.reading import is_frame

from ..step.trees import same_structure, with_leaves
from ..tracing.python_state import Values
from ..tracing.snapshots import MISSING
from ..tracing.user_code import UserCode
from ..tracing.value_copies import (
    PLAIN_TYPES,
    Copier,
    Copy,
    Held,
    are_equal,
    has_state,
    part_of,
    put_back,
)
from .json_values import RECORDS, is_encodable
from .older_formats import LEAVES, values_of_format_2

LIVE, MEMORY = "<live>", "memory["
# `load_run` reads these attributes without the program, so they are always stored in full.
STANDALONE = ("memory", "run_records")
BUILT_IN = (dict, list, tuple, set, deque, np.ndarray)
LIBRARY_CLASSES = (Counter, OrderedDict, Namespace, SimpleNamespace, *RECORDS.values())
LIBRARY_GENERATORS = (random.Random, np.random.RandomState)


def _by_name(classes: Iterable[type]) -> dict[str, type]:
    return {kind.__qualname__: kind for kind in (*LIBRARY_CLASSES, *LIBRARY_GENERATORS, *classes)}


def _leaves(held: Held) -> list[Any] | None:
    """The leaves of a pytree such as a `FrozenDict`, if it is one and they can be stored."""
    try:
        leaves = jax.tree.leaves(held.original)
    except Exception:
        return None
    return leaves if leaves and leaves[0] is not held.original and is_encodable(leaves) else None


def _mark(value: Any) -> str:
    return str(UserCode().mark(value))


class Packer:
    """Packs `values`, given their copies from the start of the run's `first` loop and from the
    `start` of the current one. Those show what has changed, and whether it was changed in place."""

    def __init__(self, values: Values, first: Values, start: Values, classes: list[type]) -> None:
        self._classes = _by_name(classes)
        self._kinds: dict[str, str] = {}
        self._in_place: list[str] = []
        self.made: dict[str, Any] = {}  # by path, changed values that only the program can make
        self.stuck: list[str] = []  # paths changed in place, in an object that no file can hold
        self._values: dict[str, Any] = {}
        for name, value in values.items():
            at_first = MISSING if name in STANDALONE else first.get(name, MISSING)
            self._values[name] = self._plain(value, at_first, start.get(name, MISSING), name)

    @property
    def needed(self) -> list[str]:
        """The paths in `made` that could affect a result: all but files, figures and the like."""
        return [path for path, made in self.made.items() if not getattr(made, "is_resource", False)]

    def packed(self) -> dict[str, Any]:
        marks = {p: _mark(self.made[p].original) for p in self.needed if self._kinds[p] == LIVE}
        tables = {"kinds": self._kinds, "in_place": self._in_place, "marks": marks}
        return {"values": self._values, **tables}

    def _left_to_program(self, value: Any, first: Any, start: Any, path: str) -> None:
        """Notes that the value at `path` is not stored. None takes its place in the file."""
        self._kinds[path] = LIVE
        if are_equal(value, first):
            return
        self.made[path] = value if isinstance(value, Copy | Held) else Held(value, None)
        is_same_object = getattr(start, "original", MISSING) is self.made[path].original
        if is_same_object and not are_equal(value, start):
            self.stuck.append(path)

    def _plain(self, value: Any, first: Any, start: Any, path: str) -> Any:
        """What to store for one result of `Copier.copy`."""
        if isinstance(value, Copy):
            return self._plain_copy(value, first, start, path)
        if isinstance(value, Held):
            return self._plain_held(value, first, start, path)
        return value if is_encodable(value) else self._left_to_program(value, first, start, path)

    def _plain_copy(self, value: Copy, first: Any, start: Any, path: str) -> Any:
        kind, parts = value.kind, value.parts
        is_bulky = kind is np.ndarray or is_frame(parts)
        if is_bulky and are_equal(value, first) and are_equal(value, start):
            return self._left_to_program(value, first, start, path)
        # Of a dict, only the keys must be encodable here. Items are packed one by one below.
        if not (type(parts) is list or is_encodable(list(parts) if type(parts) is dict else parts)):
            return self._left_to_program(value, first, start, path)
        if getattr(start, "original", None) is value.original:
            self._in_place.append(path)
        if has_state(value.original) and is_encodable(value.original):  # a NumPy generator
            return put_back(dataclasses.replace(value, original=copy.deepcopy(value.original)))
        if kind in RECORDS.values() and is_encodable(value.original):
            return value.original  # options are frozen, so the original still equals its copy
        if kind not in BUILT_IN and not is_frame(parts):
            self._kinds[path] = kind.__qualname__
            known = (self._classes.get(kind.__qualname__), getattr(first, "kind", None))
            if kind not in known and not path.startswith(MEMORY):
                self.made[path] = value
        if type(parts) not in (dict, list):
            return parts

        def inner(key: Any, part: Any) -> Any:
            if type(part) in PLAIN_TYPES:
                return part
            return self._plain(part, part_of(first, key), part_of(start, key), f"{path}[{key!r}]")

        if type(parts) is dict:
            return {key: inner(key, part) for key, part in parts.items()}
        items = [inner(index, part) for index, part in enumerate(parts)]
        if kind is deque:
            return deque(items, value.original.maxlen)
        return tuple(items) if issubclass(kind, tuple) else items

    def _plain_held(self, value: Held, first: Any, start: Any, path: str) -> Any:
        if is_encodable(value.original):
            return value.original
        is_new = getattr(start, "original", None) is not value.original
        if is_new and not are_equal(value, first) and (leaves := _leaves(value)):
            self._kinds[path] = LEAVES
            if not (isinstance(first, Held) and same_structure(value.original, first.original)):
                self.made[path] = value
            return leaves
        return self._left_to_program(value, first, start, path)


class Unpacker:
    """Turns `packed` back into `values` for `PythonState.restore`, reusing the `live` objects."""

    def __init__(self, packed: dict[str, Any], live: Values, classes: list[type]) -> None:
        self._packed = packed if "kinds" in packed else values_of_format_2(packed, live)
        self._classes, self._in_place = _by_name(classes), set(self._packed["in_place"])
        self.missing: list[str] = []  # paths that the program should have made again, and has not
        found = {
            name: self._copy(value, live.get(name, MISSING), name)
            for name, value in self._packed["values"].items()
        }
        self.values = {name: value for name, value in found.items() if value is not MISSING}

    def _lacking(self, live: Any, path: str) -> Any:
        self.missing.append(path)
        return live

    def _copy(self, value: Any, live: Any, path: str) -> Any:
        """The copy for one stored `value`. `live` is the copy of what is at its `path` now."""
        name = self._packed["kinds"].get(path)
        held = live.original if isinstance(live, Copy | Held) else live
        if name == LIVE:
            mark = self._packed["marks"].get(path)
            return live if mark is None or mark == _mark(held) else self._lacking(live, path)
        if name == LEAVES:
            if len(jax.tree.leaves(held)) != len(value):
                return self._lacking(live, path)
            return Copier().copy(with_leaves(held, value))
        kind: Any = type(value)
        if name is not None:
            kind = type(held) if type(held).__qualname__ == name else self._classes.get(name)
        if kind is None and not path.startswith(MEMORY):
            return self._lacking(live, path)
        kind = kind or dict  # in `memory`, an unknown class such as defaultdict becomes a dict
        original = held if path in self._in_place and type(held) is kind else None
        if name is None and kind not in (dict, list, tuple, deque):  # decoded whole, as an array is
            copied = Copier().copy(value)
            if isinstance(copied, Copy) and original is not None and kind not in RECORDS.values():
                copied.original = original
            return copied
        if original is None and not issubclass(kind, tuple):
            original = _blank(kind, held, value)
        if has_state(original):
            return Copy(kind, original, value)
        parts = {}
        for key, part in value.items() if type(value) is dict else enumerate(value):
            if part is None or type(part) not in PLAIN_TYPES:  # None may stand for a `LIVE` value
                part = self._copy(part, part_of(live, key), f"{path}[{key!r}]")
            parts[key] = None if part is MISSING else part
        return Copy(kind, original, parts if type(value) is dict else list(parts.values()))


def _blank(kind: type, like: Any, value: Any) -> Any:
    """An instance of `kind` to fill, made without calling a constructor of the user's."""
    if kind is deque:
        return deque(maxlen=value.maxlen)
    if type(like) is kind:
        return copy.deepcopy(like) if has_state(like) else copy.copy(like)
    return kind() if kind in LIBRARY_GENERATORS else kind.__new__(kind)  # type: ignore[call-overload]
