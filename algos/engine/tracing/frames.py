"""The user's functions that are waiting for an epoch loop, and their local variables."""

import ctypes
import inspect
import sys
from types import FrameType
from typing import Any

from .bytecode import ITEM, live_names
from .introspection import is_own_globals, packages_of
from .user_code import Variable


class Locals:
    """The local variables of a running frame, to read and to assign."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    def __contains__(self, name: str) -> bool:
        return name in self._frame.f_locals

    def __getitem__(self, name: str) -> Any:
        return self._frame.f_locals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._frame.f_locals[name] = value
        if sys.version_info < (3, 13):  # before 3.13, f_locals is a copy that must be written back
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))


def own_callers(algo: Any, below: FrameType | None) -> list[FrameType]:
    """The user's frames on the stack, innermost first, as far as the frame `below`."""
    packages, found, frame = packages_of(algo), [], inspect.currentframe()
    while frame is not None and frame is not below:
        if is_own_globals(frame.f_globals, packages):
            found.append(frame)
        frame = frame.f_back
    return found


def carried_names(frame: FrameType) -> frozenset[str]:
    """The variables whose present values the frame's code may still read."""
    return live_names(frame.f_code, frame.f_lasti)


def local_variables(frames: list[FrameType]) -> list[Variable]:
    """The locals that `frames` may still read, less the running generator that is the loop."""
    found = []
    for frame in frames:
        code, held = frame.f_code, Locals(frame)
        for name in sorted(carried_names(frame) & {*code.co_varnames, *code.co_cellvars}):
            if not getattr(frame.f_locals.get(name), "gi_running", False):
                found.append(Variable(f"{name} in {code.co_name}()", held, ((ITEM, name),)))
    return found
