"""Copies of Python values in the form that a checkpoint holds. `docs/resume.md` describes it.

What a file cannot hold, such as a function, is left to the program: it must have made that again
by the time the values are restored, and a mark shows whether it has.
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
BUILT_IN = (dict, list, tuple, set, np.ndarray)
LIBRARY_CLASSES = (Counter, OrderedDict, Namespace, SimpleNamespace, *RECORDS.values())
LIBRARY_GENERATORS = (random.Random, np.random.RandomState)


def _by_name(classes: Iterable[type]) -> dict[str, type]:
    return {kind.__qualname__: kind for kind in (*LIBRARY_CLASSES, *LIBRARY_GENERATORS, *classes)}


def _leaves(held: Held) -> list[Any] | None:
    """Of a pytree, such as a `FrozenDict`."""
    try:
        leaves = jax.tree.leaves(held.original)
    except Exception:
        return None
    return leaves if leaves and leaves[0] is not held.original and is_encodable(leaves) else None


def _mark(value: Any) -> str:
    return str(UserCode().mark(value))


class Packer:
    """Packs `values` beside their copies from when the `first` loop, and the current one, began.

    Attributes:
        made: by path, the copies of what only the program can make, where that has changed.
        stuck: the paths of what has changed within an object that a file cannot hold.
    """

    def __init__(self, values: Values, first: Values, start: Values, classes: list[type]) -> None:
        self._classes = _by_name(classes)
        self._kinds: dict[str, str] = {}
        self._in_place: list[str] = []
        self.made: dict[str, Any] = {}
        self.stuck: list[str] = []
        self._values = {
            name: self._plain(
                value,
                MISSING if name in STANDALONE else first.get(name, MISSING),
                start.get(name, MISSING),
                name,
            )
            for name, value in values.items()
        }

    @property
    def needed(self) -> list[str]:
        """The paths of `made` without which the run could compute something else."""
        return [path for path, made in self.made.items() if not getattr(made, "is_resource", False)]

    def packed(self) -> dict[str, Any]:
        marks = {p: _mark(self.made[p].original) for p in self.needed if self._kinds[p] == LIVE}
        found = {"kinds": self._kinds, "in_place": self._in_place, "marks": marks}
        return {"values": self._values, **found}

    def _left_to_program(self, value: Any, first: Any, start: Any, path: str) -> None:
        self._kinds[path] = LIVE
        if are_equal(value, first):
            return
        self.made[path] = value if isinstance(value, Copy | Held) else Held(value, None)
        if getattr(start, "original", MISSING) is self.made[path].original:
            self.stuck += [path] * (not are_equal(value, start))

    def _plain(self, value: Any, first: Any, start: Any, path: str) -> Any:
        if not isinstance(value, Copy | Held):
            return (
                value if is_encodable(value) else self._left_to_program(value, first, start, path)
            )
        if isinstance(value, Held):
            return self._plain_held(value, first, start, path)
        kind, parts = value.kind, value.parts
        if (
            (kind is np.ndarray or is_frame(parts))
            and are_equal(value, first)
            and are_equal(value, start)
        ):
            return self._left_to_program(value, first, start, path)
        if not (type(parts) is list or is_encodable(list(parts) if type(parts) is dict else parts)):
            return self._left_to_program(value, first, start, path)
        if getattr(start, "original", None) is value.original:
            self._in_place.append(path)
        if has_state(value.original) and is_encodable(value.original):
            return put_back(dataclasses.replace(value, original=copy.deepcopy(value.original)))
        if kind in RECORDS.values() and is_encodable(value.original):
            return value.original  # they are frozen
        if kind not in (*BUILT_IN, deque) and not is_frame(parts):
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
    """Makes copies that `PythonState.restore` takes, on the structure of the `live` values.

    Attributes:
        missing: the paths of what the program should have made again, and has not.
    """

    def __init__(self, packed: dict[str, Any], live: Values, classes: list[type]) -> None:
        self._packed = packed if "kinds" in packed else values_of_format_2(packed, live)
        self._classes, self._in_place = _by_name(classes), set(self._packed["in_place"])
        self.missing: list[str] = []
        found = {
            name: self._copy(value, live.get(name, MISSING), name)
            for name, value in self._packed["values"].items()
        }
        self.values = {name: value for name, value in found.items() if value is not MISSING}

    def _lacking(self, live: Any, path: str) -> Any:
        self.missing.append(path)
        return live

    def _copy(self, value: Any, live: Any, path: str) -> Any:
        name = self._packed["kinds"].get(path)
        held = getattr(live, "original", live) if isinstance(live, Copy | Held) else live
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
        kind = kind or dict  # in the memory, a defaultdict may come back as a dict
        original = held if path in self._in_place and type(held) is kind else None
        if name is None and kind not in (dict, list, tuple, deque):
            copied = Copier().copy(value)
            if isinstance(copied, Copy) and original is not None and kind not in RECORDS.values():
                copied.original = original
            return copied
        if original is None and not issubclass(kind, tuple):
            original = _blank(kind, held, value)
        if has_state(original):
            return Copy(kind, original, value)
        entries = value.items() if type(value) is dict else enumerate(value)
        parts = {
            key: part
            if type(part) in PLAIN_TYPES and part is not None
            else self._copy(part, part_of(live, key), f"{path}[{key!r}]")
            for key, part in entries
        }
        parts = {key: None if part is MISSING else part for key, part in parts.items()}
        return Copy(kind, original, parts if type(value) is dict else list(parts.values()))


def _blank(kind: type, like: Any, value: Any) -> Any:
    """An instance to fill. No constructor of the user's is called."""
    if kind is deque:
        return deque(maxlen=value.maxlen)
    if type(like) is kind:
        return copy.deepcopy(like) if has_state(like) else copy.copy(like)
    return kind() if kind in LIBRARY_GENERATORS else kind.__new__(kind)  # type: ignore[call-overload]
