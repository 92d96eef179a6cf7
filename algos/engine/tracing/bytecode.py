"""What a function's bytecode says: a digest of it, and the names that it reads."""

import bisect
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from .digests import digest

ATTRIBUTE, ITEM = ".", "[]"
Steps = tuple[tuple[str, Any], ...]
"""A path into a value: `cfg.loss["decay"]` is `((".", "loss"), ("[]", "decay"))` from `cfg`."""

# Opcodes that compute nothing, and that vary with the layout of lines or the version of Python.
PADDING = ("NOP", "EXTENDED_ARG", "PRECALL", "PUSH_NULL", "RESUME", "NOT_TAKEN")
SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "enclosing", "FAST": "local"}
SPELLINGS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "FORMAT_SIMPLE": "FORMAT_VALUE",
}
LOADS_BY_NAME = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR")
NO_FALLTHROUGH = ("RETURN", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
STOPPING_CALLS = ("kill", "raise_signal", "exit", "_exit")
SHOWING_CALLS = ("print", "pprint", "debug", "info", "warning")
ASSIGNED, GUARD, SHOWN = "assigned", "guard", "shown"


class Operation(NamedTuple):
    name: str
    argument: Any
    offset: int


class _Target(int):
    """The argument of a jump: the offset that it leads to."""


class Use(NamedTuple):
    """One appearance of a variable, with the attributes and constant items taken from it.

    `then` says what becomes of the value: the next opcode, such as "STORE_ATTR"; `ASSIGNED`;
    `GUARD` within an `if` that only stops the program; or `SHOWN` if the value is only printed.
    """

    scope: str  # "global", "enclosing" or "local"; empty if the value comes from an expression
    name: str
    steps: Steps
    then: str


class Reading(NamedTuple):
    """What `read` finds in a function and in the functions defined within it."""

    digest: str
    uses: tuple[Use, ...]
    strings: frozenset[str]  # constants and imported names, any of which could name an attribute
    imports: tuple[str, ...]  # the modules that its own import statements name
    reflects: bool  # whether it can reach attributes without naming them, as through `vars`
    assigns: bool  # whether it assigns to anything but its local variables


def operations_of(code: CodeType) -> Iterator[Operation]:
    """The instructions of `code`, spelt alike in all versions of Python."""
    for step in dis.get_instructions(code):
        name, argument = SPELLINGS.get(step.opname, step.opname), step.argval
        if name.count("FAST") == 2:  # Python 3.13 fuses two loads or stores that share a line
            first = "STORE_FAST" if name.startswith("STORE") else "LOAD_FAST"
            second = "STORE_FAST" if name.endswith("STORE_FAST") else "LOAD_FAST"
            yield Operation(first, argument[0], step.offset)
            yield Operation(second, argument[1], step.offset)
        elif name == "BINARY_OP":
            taken = step.argrepr == ITEM
            yield Operation("BINARY_SUBSCR" if taken else name, step.argrepr, step.offset)
        elif step.opcode in dis.hasjrel:
            yield Operation(name, _Target(argument), step.offset)
        elif name not in PADDING:
            yield Operation(name, argument, step.offset)


def steps_from(operations: list[Operation], start: int) -> tuple[Steps, int]:
    """The attributes and constant items taken from index `start` on, and the index after them."""
    steps: list[tuple[str, Any]] = []
    while True:
        ahead = operations[start : start + 4]
        names = [operation.name for operation in ahead]
        if names[:2] == ["LOAD_CONST", "BINARY_SUBSCR"]:
            steps.append((ITEM, ahead[0].argument))
            start += 2
        elif names[:1] != ["LOAD_ATTR"]:
            return tuple(steps), start
        elif ahead[0].argument in ("get", "getenv") and (
            names[1:3] == ["LOAD_CONST", "CALL"] or names[1:] == ["LOAD_CONST"] * 2 + ["CALL"]
        ):
            steps.append((ITEM, ahead[1].argument))
            start += names.index("CALL") + 1
        else:
            steps.append((ATTRIBUTE, ahead[0].argument))
            start += 1


def _end_of_guard(operations: list[Operation], start: int) -> int:
    """The last index of the `if` that tests `start`, if its block stops the program; else 0."""
    targets: list[int] = []
    stopping = False
    for index in range(start, len(operations) - 1):
        name, argument, _ = operations[index]
        stopping |= name == "LOAD_ATTR" and argument in STOPPING_CALLS
        if name == "RAISE_VARARGS" or (stopping and name == "POP_TOP"):
            return index if targets and max(targets) <= operations[index + 1].offset else 0
        leaves = isinstance(argument, _Target) or name.startswith("RETURN")
        if name.startswith("POP_JUMP"):
            targets.append(argument)
        elif leaves or (not targets and name.startswith(("STORE", "POP_TOP"))):
            return 0
    return 0


def _printed(operations: list[Operation]) -> set[int]:
    """The indices within the arguments of statements that print or log, and call nothing else."""
    found: set[int] = set()
    for start, (name, argument, _) in enumerate(operations):
        if name in LOADS_BY_NAME and argument in SHOWING_CALLS:
            for index in range(start + 1, len(operations) - 1):
                later = operations[index].name
                if later.startswith("CALL") and operations[index + 1].name == "POP_TOP":
                    found |= set(range(start + 1, index))
                if later.startswith(("CALL", "STORE", "POP", "RETURN")):
                    break
    return found


def _uses(operations: list[Operation]) -> Iterator[Use]:
    index, guard_end, printed = 0, 0, _printed(operations)
    while index < len(operations):
        name, argument, _ = operations[index]
        verb, scope = (*name.split("_"), "")[:2]
        if name == "LOAD_ATTR" or (verb == "LOAD" and scope in SCOPES):
            guard_end = guard_end if index < guard_end else _end_of_guard(operations, index)
            steps, after = steps_from(operations, index + (name != "LOAD_ATTR"))
            then = operations[after].name if after < len(operations) else ""
            then = SHOWN if index in printed else then
            yield Use(SCOPES.get(scope, ""), argument, steps, GUARD if index < guard_end else then)
            index = after
            continue
        if name == "MAKE_CELL":  # an inner function reads this local variable
            yield Use("local", argument, (), name)
        elif verb == "STORE" and scope in SCOPES:
            yield Use(SCOPES[scope], argument, (), GUARD if index < guard_end else ASSIGNED)
        index += 1


def _constant(value: Any) -> str:
    # A set is sorted, since its order differs between processes.
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _reflects(operations: list[Operation], index: int) -> bool:
    name, argument, _ = operations[index]
    if name not in LOADS_BY_NAME:
        return False
    if argument == "getattr":  # `getattr(variable, "name")` does name its attribute
        after = [step.name for step in operations[steps_from(operations, index + 2)[1] :][:3]]
        return after[0] != "LOAD_CONST" or "CALL" not in after
    return argument in ("vars", "globals", "__dict__")


def _assigns(operation: Operation) -> bool:
    verb, _, place = operation.name.partition("_")
    is_merge = operation[:2] == ("BINARY_OP", "|=")
    return is_merge or (verb in ("STORE", "DELETE") and place != "FAST")


def _read(operations: list[Operation]) -> Reading:
    uses, pieces = list(_uses(operations)), []
    strings: set[str] = set()
    imports: list[str] = []
    reflects = any(_reflects(operations, index) for index in range(len(operations)))
    assigns = any(map(_assigns, operations))
    for index, (name, argument, _) in enumerate(operations):
        if index + 1 < len(operations) and operations[index + 1].argument == "__firstlineno__":
            continue  # from Python 3.13 on, a class body stores its line number
        if isinstance(argument, CodeType):
            inner = read(argument)
            uses += [use._replace(scope="") if use.scope == "local" else use for use in inner.uses]
            strings |= inner.strings
            imports += inner.imports
            reflects |= inner.reflects
            assigns |= inner.assigns
            argument = inner.digest
        elif isinstance(argument, _Target):  # counted in operations, so that padding plays no part
            argument = sum(other.offset < argument for other in operations) - index
        elif name == "IMPORT_NAME":
            imports.append("." * operations[index - 2].argument + argument)
        elif name in ("LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_CONST"):
            texts = argument if isinstance(argument, tuple | frozenset) else (argument,)
            strings |= {text for text in texts if isinstance(text, str)}
        pieces.append(f"{name} {_constant(argument)}\n")
    hashed = digest(pieces)
    return Reading(hashed, tuple(uses), frozenset(strings), tuple(imports), reflects, assigns)


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    """The `Reading` of a function's code. Comments, docstrings and line numbers play no part."""
    return _read(list(operations_of(code)))


def loop_operations(code: CodeType, offset: int) -> list[Operation] | None:
    """The body of the `for` loop that is fetching a value at `offset`, if any."""
    operations = list(operations_of(code))
    head = [operation for operation in operations if operation.offset <= offset][-1]
    if head.name != "FOR_ITER":
        return None
    return [op for op in operations if head.offset < op.offset < head.argument]


def read_loop(code: CodeType, offset: int) -> Reading | None:
    operations = loop_operations(code, offset)
    return None if operations is None else _read(operations)


@functools.lru_cache(maxsize=256)
def live_names(code: CodeType, offset: int) -> frozenset[str]:
    """Liveness analysis: the variables that `code` may read after `offset`, before assigning."""
    operations = list(operations_of(code))
    offsets = [operation.offset for operation in operations]
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    live: list[frozenset[str]] = [frozenset()] * (len(operations) + 1)
    before = None
    while live != before:
        before = list(live)
        for index, (name, argument, at) in reversed(list(enumerate(operations))):
            jumps = [handler.target for handler in handlers if handler.start <= at < handler.end]
            jumps += [argument] if isinstance(argument, _Target) else []
            after = [bisect.bisect_left(offsets, jump) for jump in jumps]
            after += [] if name.startswith(NO_FALLTHROUGH) else [index + 1]
            names = frozenset().union(*(live[next_index] for next_index in after))
            verb, scope = (*name.split("_"), "")[:2]
            if scope in SCOPES and verb in ("LOAD", "STORE"):
                names = names | {argument} if verb == "LOAD" else names - {argument}
            live[index] = names
    return live[bisect.bisect_right(offsets, offset) - 1] | {*code.co_cellvars}


def counting_wrapper(code: CodeType, offset: int) -> str | None:
    """The name of `enumerate` or `zip`, if the `for` loop that is at `offset` goes over one."""
    before = [operation for operation in operations_of(code) if operation.offset <= offset]
    if before[-1].name != "FOR_ITER":
        return None
    for name, argument, _ in reversed(before[:-1]):
        if name.startswith(("STORE", "POP", "RETURN", "END")):
            break
        if name in ("LOAD_GLOBAL", "LOAD_NAME") and argument in ("enumerate", "zip"):
            return argument
    return None
