"""What a Python value is: the user's own or a library's; code, an array, or a set of fields."""

import copyreg
import dataclasses
import functools
import pickle
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import flax.linen as nn
import jax
import numpy as np

FRAMEWORKS = ("trainalgo", "flax", "jax", "optax")


@functools.cache
def is_installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    path = Path(file)
    return "site-packages" in path.parts or any(map(path.is_relative_to, folders))


def packages_of(algo: object) -> set[str]:
    """The packages that define `algo`'s classes. They are the user's even if they are installed."""
    packages = {kind.__module__.partition(".")[0] for kind in type(algo).__mro__}
    return packages - sys.stdlib_module_names


def is_own_module(name: str, file: str | None, packages: Collection[str]) -> bool:
    """Whether the module is the user's: it is not installed, or belongs to one of `packages`."""
    package = name.partition(".")[0]
    if package in FRAMEWORKS:
        return False
    if package == "__main__" or package in packages:
        return True
    if file is not None:
        return not is_installed(file)
    # A module without a file is built in, a namespace of installed packages, or typed in.
    folders = getattr(sys.modules.get(name), "__path__", ())
    return package not in sys.stdlib_module_names and not any(map(is_installed, folders))


def is_own_globals(names: Mapping[str, Any], packages: Collection[str] = ()) -> bool:
    return is_own_module(names.get("__name__") or "__main__", names.get("__file__"), packages)


def is_own(value: Any, packages: Collection[str] = ()) -> bool:
    """Whether a function, a class or a module is the user's."""
    if isinstance(value, FunctionType):  # a decorator's `__module__` is the wrapped function's
        return is_own_globals(value.__globals__, packages)
    if isinstance(value, ModuleType):
        return is_own_globals(vars(value), packages)
    name = str(getattr(value, "__module__", "builtins"))
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    return is_own_module(name or "__main__", getattr(module, "__file__", None), packages)


def is_array(value: Any) -> bool:
    """An array of NumPy, JAX or PyTorch, but no subclass that holds more, such as a mask."""
    plain = type(value) in (np.ndarray, np.memmap) or isinstance(value, jax.Array)
    return plain or (type(value).__module__.startswith("torch") and hasattr(value, "__array__"))


def is_code(value: Any) -> bool:
    """A function, a method, a class, a module, or a wrapper of a function such as `jax.jit`'s."""
    if isinstance(value, type | ModuleType | FunctionType):
        return True
    return callable(value) and (
        "__wrapped__" in getattr(value, "__dict__", ()) or hasattr(type(value), "__self__")
    )


def is_record(value: Any) -> bool:
    """A dataclass instance or a namespace, which consists of nothing but its fields."""
    if isinstance(value, type | nn.Module) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace)


def _slots(kind: type) -> list[str]:
    return copyreg._slotnames(kind)  # type: ignore[attr-defined]


def is_made_of_fields(value: Any) -> bool:
    """A record, an object of the user's, or a node of a pytree, such as an `nnx.Param`."""
    kind = type(value)
    if isinstance(value, nn.Module | Enum) or not (hasattr(value, "__dict__") or _slots(kind)):
        return False
    is_node = not jax.tree_util.all_leaves([value]) and not isinstance(value, functools.partial)
    return is_record(value) or is_own(kind) or is_node


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, less the bookkeeping of NNX."""
    fields = {n: getattr(value, n) for n in _slots(type(value)) if hasattr(value, n)}
    fields |= getattr(value, "__dict__", {})
    return {n: v for n, v in fields.items() if not n.startswith(("_pytree__", "_trace_state"))}


def set_fields(value: Any, fields: dict[str, Any]) -> None:
    for name in fields_of(value).keys() - fields.keys():
        object.__delattr__(value, name)
    for name, field in fields.items():
        if name in _slots(type(value)):
            object.__setattr__(value, name, field)
        else:
            vars(value)[name] = field


def serialise(value: Any, write: Callable[[Any], Any], stand_in: Callable[[Any], Any]) -> bool:
    """Pickles a library's object to `write`, only to hash it. The bytes are never loaded.

    `stand_in` replaces each array, set and piece of code within. Returns False for a resource, such
    as a file, a writer or a figure, whose lock, handle or cycle cannot be pickled in this way.
    """

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if part is not value and (is_array(part) or is_code(part) or type(part) is set):
                return str(stand_in(part))
            return None

    writer = Writer(SimpleNamespace(write=write), protocol=4)
    writer.fast = True  # no memo, which would tell equal strings apart by their identity
    try:
        writer.dump(value)
    except Exception:
        return False
    return True
