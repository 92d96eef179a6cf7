"""All of the user's code that an algorithm can reach, and the variables which that code reads.

References are followed through globals, closures, containers and objects, into every module that
is not an installed library. A member of a class or of a module is reached once reached code
mentions its name. Of `cfg["decay"]` or `args.decay`, only that entry is read.

Each value gets a mark: the value itself if it is short, or else a text that is alike in every
process. Marking a function follows its references, and each reference is marked in turn.
"""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import os
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from types import CellType, FunctionType, ModuleType
from typing import Any

import flax.linen as nn
import numpy as np

from trainalgo.data import Dataset

from ..step.trees import detached
from .bytecode import ASSIGNED, ATTRIBUTE, GUARD, ITEM, SHOWN, Reading, Steps, read
from .clock_readings import is_clock_reading
from .digests import array_digest, digest
from .introspection import (
    fields_of,
    is_array,
    is_code,
    is_made_of_fields,
    is_own,
    is_own_module,
    packages_of,
    serialise,
)
from .snapshots import ATOMS, MISSING, Opaque

# A variable on which only these methods are called is a log, and no result depends on it.
ADDING = {(ATTRIBUTE, name) for name in ("append", "appendleft", "extend", "add", "write")}
UNCALLED = ("__repr__", "__str__", "__eq__", "__hash__", "__init_subclass__", "__annotate_func__")
GLOBAL_GENERATORS = {
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
    "random": random.random.__self__,  # type: ignore[attr-defined]
}
TORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson")
SECRET_NAME = re.compile("key|token|secret|passw|credential", re.IGNORECASE)
BUDGET_NAME = re.compile(r"(^|\W)((n|num|max|total|train)_?)?(epochs|steps)\W*$", re.IGNORECASE)
LONGEST_TEXT = 80
WHOLE: tuple[Steps, str] = ((), "")  # a use that may read all of a value


@dataclasses.dataclass(frozen=True)
class Variable:
    """A value that code reads from outside itself: `steps` lead to it from `root`."""

    name: str
    root: Any  # a module's globals, a closure's cell, a class or an instance
    steps: Steps

    @property
    def is_global(self) -> bool:
        """Whether the variable belongs to a module or a class."""
        is_globals = isinstance(self.root, dict) and "__builtins__" in self.root
        return is_globals or isinstance(self.root, type | ModuleType)

    def get(self) -> Any:
        return functools.reduce(_take, self.steps, self.root)

    def set(self, value: Any) -> None:
        holder, (kind, key) = functools.reduce(_take, self.steps[:-1], self.root), self.steps[-1]
        if kind == ITEM:
            holder[key] = value
        else:
            setattr(holder, key, value)


def _take(value: Any, step: tuple[str, Any]) -> Any:
    kind, key = step
    try:
        if kind == ATTRIBUTE:
            return getattr(value, key)
        if key in value:  # `value[key]` alone would add the key to a defaultdict
            return value[key]
        return MISSING
    except Exception:
        return MISSING


def _spelt(name: str, steps: Steps) -> str:
    return name + "".join(f".{key}" if kind == ATTRIBUTE else f"[{key!r}]" for kind, key in steps)


def _functions_of(member: Any) -> list[Any]:
    """The functions behind a class's member, such as a property's getter; none if it is data."""
    if isinstance(member, property):
        return [part for part in (member.fget, member.fset) if part]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, functools.cached_property | functools.partialmethod):
        return [member.func]
    return [member] if is_code(member) and hasattr(member, "__get__") else []


class UserCode:
    """What can be reached from the values given to `follow`, and from the methods of `owner`.

    Args:
        owner: an algorithm. Its methods that override the framework's are where the search starts,
            and its attributes are read like variables.
        skipped: members of `owner` that are never followed, even if code mentions them.
        hashing: whether to hash the arrays, which only `facts` needs.
        budget: the run's epochs or steps. A variable of that value, named like `EPOCHS`, is marked
            "the budget", so that raising it extends the run and does not make another.
    """

    def __init__(
        self,
        owner: Any = None,
        skipped: Collection[str] = (),
        hashing: bool = True,
        budget: int | None = None,
    ) -> None:
        self._owner, self._skipped, self._hashing, self._budget = owner, skipped, hashing, budget
        self.variables: dict[str, Variable] = {}  # by a name that is alike in every process
        self.held: list[Variable] = []  # the objects in methods, partials and default arguments
        self.functions: list[FunctionType] = []
        self.generators: dict[str, Any] = {}  # the global random generators that code draws from
        self.environment: dict[str, str] = {}  # a digest of each environment variable it reads
        self.touched: dict[int, Any] = {}  # by id, the objects in the variables, logs included
        self._reflects = False  # whether code can reach members without naming them
        self._facts: dict[str, Any] = {}
        self._marks: dict[int, tuple[Any, Any]] = {}  # by id; the value is kept so no id is reused
        self._places: set[Any] = set()  # the root and steps of each variable that was reached
        self._attribute_uses: dict[str, dict[tuple[Steps, str], None]] = {}  # as ordered sets
        self._namespaces: list[Any] = []  # the owner, classes and modules whose members may count
        self._members: set[Any] = set()  # the uses of their members that were followed
        self._packages = packages_of(owner)
        if owner is not None:
            kinds = type(owner).__mro__
            # A class made by calling `type` on an abstract base has "abc" as its module.
            made = [kind for kind in kinds if kind.__module__ == "abc" and kind is not abc.ABC]
            own = [kind for kind in kinds if self._is_own(kind) or kind in made]
            self._namespaces = [owner, *own]
            self._expand()

    def follow(self, *values: Any, name: str | None = None) -> "UserCode":
        """Follows the code in `values`. With a `name`, their marks become facts as well."""
        for value in values:
            mark = self.mark(value)
            if name is not None:
                self._note(name, mark)
        self._expand()
        return self

    def follow_loop(
        self, body: Reading, names: dict[str, Any], own: Any, carried: Collection[str]
    ) -> None:
        """Follows the body of a loop outside `run`, with the globals `names` and the locals `own`.

        A variable that the body assigns counts only if its value is `carried` to the next turn.
        """
        self._note("the loop's body", body.digest)
        assigned = {use.name for use in body.uses if use.then == ASSIGNED} - {*carried}
        uses = []
        for use in body.uses:
            if use.name in assigned:
                use = use._replace(scope="")
            elif use.scope in ("local", "enclosing") and use.name in own:
                self._reach(use.name, own, ((ITEM, use.name),), use.steps, use.then)
            uses.append(use)
        self._follow_uses(body._replace(uses=tuple(uses)), names, {})
        self._expand()

    @property
    def classes(self) -> list[type]:
        return [namespace for namespace in self._namespaces if isinstance(namespace, type)]

    def facts(self) -> dict[str, Any]:
        """A plain value or a digest for each function, as "name()", and for each variable."""
        return dict(self._facts)

    def uses_of(self, attribute: str) -> list[Steps]:
        """What the code takes from attributes of this name, whatever their object."""
        return [steps for steps, _ in self._attribute_uses.get(attribute, ())]

    def _is_own(self, value: Any) -> bool:
        return is_own(value, self._packages)

    def _note(self, name: str, mark: Any) -> str:
        """Records a fact and returns its name, numbered as in "f() (2)" if that was taken."""
        unique, number = name, 1
        while unique in self._facts:
            number += 1
            unique = f"{name} ({number})"
        self._facts[unique] = mark
        return unique

    def hold(self, name: str, value: Any) -> None:
        """Notes an object that code reaches through no variable, as a method does its `self`."""
        held = any(variable.get() is value for variable in self.held)
        if not (held or isinstance(value, (*ATOMS, Opaque)) or is_code(value)):
            self.touched[id(value)] = value
            self.held.append(Variable(f"{name} ({len(self.held) + 1})", {0: value}, ((ITEM, 0),)))

    # From code to variables.

    def _follow_uses(
        self, reading: Reading, names: MutableMapping[str, Any], cells: Mapping[str, CellType]
    ) -> None:
        self._reflects |= reading.reflects
        for text in reading.strings:  # as in getattr(self, "cfg"), which may read all of it
            self._attribute_uses.setdefault(text, {})[WHOLE] = None
        for use in reading.uses:
            for index, (kind, key) in enumerate(use.steps):
                if kind == ATTRIBUTE:
                    rest = use.steps[index + 1 :]
                    self._attribute_uses.setdefault(key, {})[rest, use.then] = None
            if use.scope == "global" and (use.name in names or use.then == ASSIGNED):
                self._reach(use.name, names, ((ITEM, use.name),), use.steps, use.then)
            elif use.scope == "enclosing" and use.name in cells and use.name != "__class__":
                contents = ((ATTRIBUTE, "cell_contents"),)
                self._reach(use.name, cells[use.name], contents, use.steps, use.then)
        for name in reading.imports:
            self._import(name, names.get("__package__"))

    def _import(self, name: str, package: str | None) -> None:
        """Follows a module of the user's that a function imports. It may not be loaded yet."""
        with contextlib.suppress(Exception):  # the function's own import will raise it
            name = importlib.util.resolve_name(name, package)
            top = importlib.util.find_spec(name.partition(".")[0])
            files = [top.origin, *(top.submodule_search_locations or ())] if top else []
            file = next(filter(None, files), None)
            has_source = top and top.origin not in ("built-in", "frozen")
            if has_source and is_own_module(name, file, self._packages):
                self.mark(importlib.import_module(name))

    def _can_enter(self, value: Any, step: tuple[str, Any]) -> bool:
        """Whether `step` takes a part of `value` that can be marked alone, unlike a method."""
        kind, key = step
        if value is self._owner or isinstance(value, ATOMS) or is_array(value):
            return False
        if kind == ITEM:
            return isinstance(value, Mapping) and isinstance(key, ATOMS)
        if isinstance(value, Opaque):
            return False
        member = inspect.getattr_static(type(value) if not is_code(value) else value, key, None)
        if isinstance(value, type):
            return self._is_own(value) and not _functions_of(member)
        if isinstance(value, ModuleType) or key in getattr(value, "__dict__", ()):
            return True
        # A library's configuration object, such as absl's flags, serves entries by `__getattr__`.
        made_up = member is None and not self._is_own(type(value))
        return made_up and hasattr(type(value), "__getattr__") and not hasattr(value, "dtypes")

    def _reach(self, name: str, root: Any, start: Steps, steps: Steps, then: str) -> None:
        """Records the variable at `start` from `root`, narrowed by as many `steps` as possible."""
        value, taken = functools.reduce(_take, start, root), 0
        if value is os or value is os.environ:
            keys = [key for kind, key in steps[:2] if kind == ITEM and isinstance(key, str)]
            for key in keys[:1] if then not in (GUARD, SHOWN) else ():
                self.environment[key] = digest([ascii(os.environ.get(key))])
            return
        for step in steps:
            if not self._can_enter(value, step):
                break
            if isinstance(value, ModuleType) and not self._is_own(value):
                self._note_generator(functools.reduce(_take, steps[taken:], value))
                return
            value, taken = _take(value, step), taken + 1
        rest = steps[taken:]
        if then == SHOWN and not rest:
            return
        if then == GUARD and type(value) in (*ATOMS, dict, list, set):
            return  # a guard decides when the run is interrupted, and not what it computes
        if not isinstance(value, ATOMS) and not is_code(value):
            self.touched[id(value)] = value
        if len(rest) == 1 and rest[0] in ADDING and not self._is_own(type(value)):
            return
        if (place := (id(root), start + steps[:taken])) not in self._places:
            self._places.add(place)
            self._note_generator(value)
            mark = self._entry_mark(spelt := _spelt(name, steps[:taken]), value)
            if value is not self._owner and not isinstance(value, ModuleType):
                spelt = self._note(spelt, mark)
                self.variables[spelt] = Variable(spelt, root, place[1])

    def _note_generator(self, function: Any) -> None:
        is_torchs = str(getattr(function, "__module__", "")).startswith("torch")
        if is_torchs and getattr(function, "__name__", "").startswith(TORCH_DRAWS):
            self.generators["torch"] = sys.modules["torch"].default_generator
        for name, generator in GLOBAL_GENERATORS.items():
            if callable(function) and getattr(function, "__self__", None) is generator:
                self.generators[name] = generator

    def _expand(self) -> None:
        """Follows the members that code mentions, until their code mentions no new ones."""
        followed = None
        while followed != len(self._members):
            followed = len(self._members)
            for namespace in self._namespaces:  # the list grows during the loop
                for name, member in list(vars(namespace).items()):
                    self._reach_member(namespace, name, member)

    def _reach_member(self, namespace: Any, name: str, member: Any) -> None:
        """Follows a member that code mentions, or that Python or a library may call by itself."""
        is_class = isinstance(namespace, type)
        is_owners = namespace is self._owner or (is_class and isinstance(self._owner, namespace))
        functions = _functions_of(member) if is_class else []
        if is_owners and (name in self._skipped or name.startswith("__")):
            return
        if name.startswith(("__", "_abc_")):
            if not functions or name in UNCALLED:
                return
            wanted = True
        else:
            bases = namespace.__mro__ if is_class else ()
            overrides = any(name in vars(base) and not self._is_own(base) for base in bases)
            wanted = overrides or self._reflects
        uses = list(self._attribute_uses.get(name, ()))
        for steps, then in [WHOLE] if wanted or (functions and uses) else uses:
            if (key := (id(namespace), name, steps, then)) in self._members:
                continue
            self._members.add(key)
            for function in functions:
                self.mark(function)
            is_shadowed = is_owners and is_class and name in vars(self._owner)
            if not (functions or is_shadowed):
                label = name if is_owners else f"{namespace.__name__}.{name}"
                self._reach(label, namespace, ((ATTRIBUTE, name),), steps, then)

    # From values to marks and code.

    def mark(self, value: Any) -> Any:
        """`value` itself if it is a short JSON value, or a text that is alike in every process."""
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if is_clock_reading(value):
            return "a time"
        if type(value) in (type(None), bool, int) or (type(value) is float and np.isfinite(value)):
            return value
        if type(value) is str:
            return value if len(value) <= LONGEST_TEXT else digest([ascii(value)])
        if value is MISSING:
            return "absent"
        if value is self._owner:
            return "the algorithm"
        if id(value) not in self._marks:
            self._marks[id(value)] = value, "a cycle"
            self._marks[id(value)] = value, self._composite_mark(value)
        return self._marks[id(value)][1]

    def _entry_mark(self, name: Any, value: Any) -> Any:
        is_budget = type(value) is int and value == self._budget and BUDGET_NAME.search(str(name))
        if type(value) is str and SECRET_NAME.search(str(name)):  # no secret is stored or shown
            return digest([ascii(value)])
        return "the budget" if is_budget else self.mark(value)

    def _joined(self, label: str, parts: Iterable[Any]) -> str:
        text = ", ".join(map(ascii, parts))
        return f"{label}({text if len(text) <= LONGEST_TEXT else digest([text])})"

    def _entries(self, label: str, entries: Mapping[Any, Any]) -> str:
        items = list(entries.items())  # marking can import a module, which may add entries
        pairs = [(self.mark(key), self._entry_mark(key, item)) for key, item in items]
        return self._joined(label, sorted(pairs, key=ascii))

    def _composite_mark(self, value: Any) -> str:
        kind = type(value)
        if is_code(value):
            return self._code_mark(value)
        if is_array(value):
            return array_digest(detached(value)) if self._hashing else ""
        if self._is_own(kind):
            self.mark(kind)
        if isinstance(value, Opaque):
            return self._entries(kind.__name__, value._compared())
        if isinstance(value, Dataset):
            splits = {name: dict(split) for name, split in value.splits.items()}
            return self._entries("Dataset", {"splits": splits, "classes": value.classes})
        if isinstance(value, np.random.Generator):
            entropy = getattr(value.bit_generator.seed_seq, "entropy", 0)
            if isinstance(entropy, int) and entropy >= 2**96:  # seeded by the operating system
                return "an unseeded generator"
        if isinstance(value, dict):
            return self._entries(kind.__name__, value)
        if isinstance(value, list | tuple | deque):
            return self._joined(kind.__name__, map(self.mark, list(value)))
        if isinstance(value, set | frozenset):
            return self._joined("set", sorted(map(self.mark, value), key=ascii))
        if isinstance(value, functools.partial):
            for argument in (*value.args, *value.keywords.values()):
                self.hold("a partial function's argument", argument)
            return self._joined("partial", map(self.mark, (value.func, value.args, value.keywords)))
        if dataclasses.is_dataclass(value) and (
            isinstance(value, nn.Module) or not self._is_own(kind)
        ):
            names = [field.name for field in dataclasses.fields(value) if field.name != "parent"]
            entries = {name: getattr(value, name, None) for name in names}
            if isinstance(value, nn.Module) and value.scope is not None:
                entries["variables"] = dict(value.variables)
            return self._entries(kind.__name__, entries)
        if is_made_of_fields(value) or (hasattr(value, "__dict__") and self._is_own(kind)):
            return self._entries(kind.__name__, fields_of(value))
        hasher = hashlib.sha256()
        is_value = serialise(value, hasher.update, self.mark)
        return f"{kind.__name__} {hasher.hexdigest()[:16]}" if is_value else kind.__name__

    def _code_mark(self, value: Any) -> str:
        name = str(getattr(value, "__name__", type(value).__name__))
        if isinstance(value, type | ModuleType):
            for part in value.__mro__ if isinstance(value, type) else (value,):
                if self._is_own(part) and not any(part is known for known in self._namespaces):
                    self._namespaces.append(part)
            return name
        if isinstance(value, FunctionType) and self._is_own(value):
            return self._function_mark(value)
        held = getattr(value, "__dict__", {})
        parts = [getattr(value, "__func__", None)] if inspect.ismethod(value) else []
        if hasattr(type(value), "__self__"):
            owner = value.__self__
            is_global = any(owner is generator for generator in GLOBAL_GENERATORS.values())
            if not (is_global or isinstance(owner, ModuleType)):
                self.hold(f"the object of {name}()", owner)
                parts.append(owner)
        elif "__wrapped__" in held:  # a `custom_vjp` also holds its two rules
            parts = [part for part in held.values() if is_code(part)]
        elif isinstance(value, FunctionType):  # an Optax schedule keeps its numbers in cells
            parts = [_take(cell, (ATTRIBUTE, "cell_contents")) for cell in value.__closure__ or ()]
        return self._joined(name, map(self.mark, parts))

    def _function_mark(self, function: FunctionType) -> str:
        self.functions.append(function)
        reading = read(function.__code__)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.hold(f"a default of {function.__name__}()", default)
        defaults = self.mark([function.__defaults__, function.__kwdefaults__])
        mark = digest([reading.digest, defaults])
        self._note(f"{function.__name__}()", mark)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._follow_uses(reading, function.__globals__, cells)
        return mark


def own_function(value: Callable[..., Any] | None) -> FunctionType | None:
    """The function behind a method or a decorator, unless it is a library's."""
    value = getattr(value, "__func__", value)
    value = inspect.unwrap(value) if callable(value) else value
    return value if isinstance(value, FunctionType) and is_own(value) else None
