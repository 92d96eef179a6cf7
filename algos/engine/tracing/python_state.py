"""The state of a run that lives in Python: attributes, outer variables and the locals of `run`."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .snapshots import MISSING, Same
from .user_code import Variable
from .value_copies import Copier, Copy, Held, are_equal, put_back

OUTER, LOCAL = "the variable ", "the local "

Values = dict[str, Any]
"""Results of `Copier.copy`, by name. A variable's name, unlike an attribute's, has a prefix."""


def changes(now: Values, before: Values) -> Values:
    return {name: v for name, v in now.items() if not are_equal(v, before.get(name, MISSING))}


def _is_data(copy: Any) -> bool:
    parts = copy.parts if isinstance(copy, Copy) else ()
    inner = parts.values() if isinstance(parts, dict) else parts if type(parts) is list else ()
    return not isinstance(copy, Held) and all(map(_is_data, inner))


def for_next_call(values: Values) -> Values:
    """`values` less the locals that hold a file or a closure, which outlive no call of `run`."""
    return {n: v for n, v in values.items() if not n.startswith(LOCAL) or _is_data(v)}


class PythonState:
    """Copies the attributes of `owner` and the watched variables, and restores such copies."""

    def __init__(self, owner: object, ignored: Collection[str]) -> None:
        self._owner, self._ignored, self._copier = owner, ignored, Copier()
        self.steerable = False  # whether the loop runs code of the user's that could change the run
        self.classes: list[type] = []  # the user's classes, whose instances a checkpoint may hold
        self._variables: dict[str, Variable] = {}
        self._latest: Values = {}
        self._last_locals: Values = {}

    def watch(self, outer: Iterable[Variable], local: Iterable[Variable]) -> None:
        self._variables = {OUTER + variable.name: variable for variable in outer}
        self._variables |= {LOCAL + variable.name: variable for variable in local}
        self._last_locals = {}

    def leave_frames(self) -> None:
        """Stops watching locals, but keeps their latest copies for the next call of `run`."""
        if any(name.startswith(LOCAL) for name in self._variables):
            seen = {name: v for name, v in self._latest.items() if name.startswith(LOCAL)}
            self._last_locals = for_next_call(seen)
        self._variables = {n: v for n, v in self._variables.items() if not n.startswith(LOCAL)}

    def live(self) -> dict[str, Any]:
        values = {name: v for name, v in vars(self._owner).items() if name not in self._ignored}
        values |= {name: variable.get() for name, variable in self._variables.items()}
        return {name: value for name, value in values.items() if value is not MISSING}

    def capture(self) -> Values:
        self._copier.next_round()
        copies = {
            name: Held(value, Same(value)) if name == "dataset" else self._copier.copy(value)
            for name, value in self.live().items()
        }
        self._latest = self._last_locals | copies
        return self._latest

    def restore(self, values: Values) -> None:
        for _ in range(2):  # refilling an object also changes its aliases, so look a second time
            live, copies = self.live(), self.capture()
            if not (differing := changes(values, copies)):
                return
            for name, copy in differing.items():
                if name.startswith((OUTER, LOCAL)) and name not in self._variables:
                    continue
                if (value := put_back(copy, copies.get(name))) is live.get(name, MISSING):
                    continue
                if name in self._variables:
                    self._variables[name].set(value)
                else:
                    vars(self._owner)[name] = value

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Undoes, after the block, whatever was assigned or changed within it."""
        values = self.capture()
        try:
            yield
        finally:
            self.restore(values)
            for name in self.capture().keys() - values.keys():
                vars(self._owner).pop(name, None)
