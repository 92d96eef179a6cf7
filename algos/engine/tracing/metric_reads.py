"""Which metrics the user's code reads on the host, and which names it assigns, by its bytecode.

Metrics reach that code as what a training call or `evaluate` returns, as `history`, and as the row
of a callback. Each is followed through the variables that hold it.
"""

import dis
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from .bytecode import ATTRIBUTE, ITEM, SHOWING_CALLS, Operation, operations_of, steps_from

CALLS = ("train_epoch", "train_steps", "train_step", "evaluate")
TABLES = ("history", "history_rows")
LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")
ENDS = ("CALL", "STORE", "POP", "RETURN", "FOR_ITER", "JUMP")
Holder = tuple[CodeType | None, str]  # a local variable of that code, or any other of that name


class Body(NamedTuple):
    """A function's operations, or those of one of its loops."""

    code: CodeType
    operations: list[Operation]


class ReadsAll(Exception):
    """The function named in `args` uses metrics in another way than by a fixed name."""


def bodies(code: CodeType, operations: list[Operation] | None = None) -> Iterator[Body]:
    """`code`, or these `operations` of it, and the functions that are defined within."""
    operations = list(operations_of(code)) if operations is None else operations
    yield Body(code, operations)
    for operation in operations:
        if isinstance(operation.argument, CodeType):
            yield from bodies(operation.argument)


def names_under(opcodes: tuple[str, ...], found: Iterable[Body]) -> set[str]:
    return {op.argument for body in found for op in body.operations if op.name in opcodes}


def assigned_names(found: list[Body]) -> set[str]:
    """The attributes and outer variables that the code may assign, other than by constructing."""
    found = [b for b in found if b.code.co_name not in ("__init__", "__post_init__", "setup")]
    stores = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_NAME", "STORE_DEREF")
    names = names_under(stores, found)
    for body in found:
        if "setattr" in body.code.co_names:
            names |= {text for text in body.code.co_consts if isinstance(text, str)}
    return names


def _after_call(body: Body, index: int) -> int:
    """The index after the call of the method that is loaded at `index`."""
    depth, start = 0, body.operations[index].offset
    for step in dis.get_instructions(body.code):
        if step.offset >= start:
            depth += dis.stack_effect(step.opcode, step.arg)
            if depth < 0 or step.opcode in dis.hasjrel:
                break
            if depth == 0 and step.opname.startswith("CALL"):
                return sum(operation.offset <= step.offset for operation in body.operations)
    raise ReadsAll(body.code.co_name)


def _is_printed(operations: list[Operation], first: int, after: int) -> bool:
    """Whether the expression between these indices goes straight into a call such as `print`."""
    start = max((i + 1 for i in range(first) if operations[i].name.startswith(ENDS)), default=0)
    head = [op for op in operations[start:first] if op.name.startswith("LOAD")][:1]
    if not head or operations[start - 1].name.startswith("CALL"):
        return False
    steps, _ = steps_from(operations, operations.index(head[0]) + 1)
    callee = steps[-1][1] if steps else head[0].argument
    rest = itertools.dropwhile(lambda op: not op.name.startswith(ENDS), operations[after:])
    ends = [operation.name.partition("_")[0] for operation in itertools.islice(rest, 2)]
    return callee in SHOWING_CALLS and ends == ["CALL", "POP"]


def _holder(code: CodeType, operation: Operation) -> Holder:
    return code if "FAST" in operation.name else None, operation.argument


def _follow(body: Body, first: int, after: int, keys: set[str], holders: set[Holder]) -> None:
    """Notes what becomes of the metrics that the operations from `first` up to `after` give."""
    code, operations = body
    steps, _ = steps_from(operations, after)
    way: list[Any] = [s for s in steps if s != (ATTRIBUTE, "iloc") and type(s[1]) is not int]
    names = [operation.name for operation in operations[after : after + 2]] + [""]
    earlier = operations[first - 1]
    if way and way[0][0] == ITEM and isinstance(way[0][1], str):
        keys.add(way[0][1])
    elif names[0] == "CONTAINS_OP" and earlier.name == "LOAD_CONST":
        keys.add(str(earlier.argument))
    elif names[0].startswith(("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")):
        holders.add(_holder(code, operations[after]))
    elif not (
        names[0] == "POP_TOP"
        or names[:2] == ["LOAD_CONST", "STORE_SUBSCR"]
        or way[:1] == [(ATTRIBUTE, "update")]
        or (names[0] == "RETURN_VALUE" and code.co_name in CALLS)
        or _is_printed(operations, first, after)
    ):
        raise ReadsAll(code.co_name)


def keys_read(found: list[Body], rows: Iterable[tuple[CodeType, str]]) -> set[str]:
    """The names that the code looks up among metrics. `rows` are the arguments that get a row.

    Raises `ReadsAll` in any doubt.
    """
    keys: set[str] = set()
    holders: set[Holder] = {(c if n not in c.co_cellvars else None, n) for c, n in rows}
    known = None
    while known != len(holders):
        known = len(holders)
        for body in found:
            for index, operation in enumerate(body.operations):
                name, argument, _ = operation
                if name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and argument in CALLS:
                    _follow(body, index, _after_call(body, index), keys, holders)
                elif name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and argument in TABLES:
                    _follow(body, index, index + 1, keys, holders)
                elif name == "LOAD_CONST" and argument in (*CALLS, *TABLES):
                    if "getattr" in body.code.co_names:
                        raise ReadsAll(body.code.co_name)
                elif name.startswith(LOADS) and _holder(body.code, operation) in holders:
                    _follow(body, index, index + 1, keys, holders)
    return keys
