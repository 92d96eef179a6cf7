"""What a user's functions consist of and refer to, for noticing that they were edited."""

import contextlib
import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from trainalgo.algos.engine.fingerprints import digest

LIBRARIES = ("trainalgo", "flax", "jax", "optax")


def own_function(value: Any) -> FunctionType | None:
    """The function behind a method, property or decorator, unless it is a library's."""
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType):
        value = inspect.unwrap(value)
    if not isinstance(value, FunctionType):
        return None
    return None if (value.__module__ or "").partition(".")[0] in LIBRARIES else value


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def mentioned_names(function: FunctionType) -> set[str]:
    return {name for code in _nested(function.__code__) for name in code.co_names}


def _outer_values(function: FunctionType) -> dict[str, Any]:
    """The globals and enclosing variables that it reads."""
    values = {
        instruction.argval: function.__globals__.get(instruction.argval)
        for code in _nested(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _with_neighbours(candidates: Iterable[Any]) -> list[FunctionType]:
    """The user's functions among `candidates`, and those that they call in their own module."""
    found = list(filter(None, map(own_function, candidates)))
    for function in found:  # it grows on the way
        for other in filter(None, map(own_function, _outer_values(function).values())):
            if other.__globals__ is function.__globals__ and other not in found:
                found.append(other)
    return found


def _pieces(function: FunctionType) -> Iterator[Any]:
    yield from (repr(v) for v in function.__defaults__ or () if isinstance(v, int | float))
    for code in _nested(function.__code__):
        yield from (code.co_code, *code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, frozenset):  # its order differs between processes
                yield from sorted(map(repr, constant))
            elif not isinstance(constant, CodeType) and (
                constant is None or constant != function.__doc__
            ):
                yield repr(constant)


def code_digest(*candidates: Any) -> str:
    """Of the bytecode, which comments and layout leave alone. Empty if none is the user's."""
    functions = _with_neighbours(candidates)
    return digest(piece for f in functions for piece in _pieces(f)) if functions else ""


def outer_values(candidates: Iterable[Any]) -> list[dict[str, Any]]:
    """All that the functions read from outside."""
    return [_outer_values(function) for function in _with_neighbours(candidates)]


def outer_numbers(candidates: Iterable[Any]) -> dict[str, str]:
    """The numbers that the functions read from outside, but for names that start with "_"."""
    return {
        name: repr(value)
        for function in _with_neighbours(candidates)
        for name, value in _outer_values(function).items()
        if isinstance(value, int | float) and not name.startswith("_")
    }
