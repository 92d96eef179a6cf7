"""Whose a function or an object is: the user's, or a library's."""

import functools
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable, Collection
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

FRAMEWORKS = ("trainalgo", "flax", "jax", "optax")


@functools.cache
def is_installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    path = Path(file)
    return "site-packages" in path.parts or any(map(path.is_relative_to, folders))


def is_own_module(name: str, file: str | None, packages: Collection[str] = ()) -> bool:
    """Whether the module is the user's: it is not installed, or belongs to one of `packages`."""
    package = name.partition(".")[0]
    if package in FRAMEWORKS:
        return False
    if package == "__main__" or package in packages:
        return True
    if file is not None:
        return not is_installed(file)
    # Without a file it is built in, a namespace of installed packages, or typed in.
    folders = getattr(sys.modules.get(name), "__path__", ())
    return package not in sys.stdlib_module_names and not any(map(is_installed, folders))


def is_own(value: Any, packages: Collection[str] = ()) -> bool:
    """For a function, a class or a module."""
    if isinstance(value, FunctionType):  # `__module__` would tell of the function that it wraps
        names = value.__globals__
    elif isinstance(value, ModuleType):
        names = vars(value)
    else:
        name = str(getattr(value, "__module__", "builtins"))
        module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
        names = {"__name__": name, "__file__": getattr(module, "__file__", None)}
    return is_own_module(names.get("__name__") or "__main__", names.get("__file__"), packages)


def is_array(value: Any) -> bool:
    """NumPy's, JAX's or PyTorch's. Subclasses that hold more, such as a mask, are not."""
    plain = type(value) in (np.ndarray, np.memmap) or isinstance(value, jax.Array)
    return plain or (type(value).__module__.startswith("torch") and hasattr(value, "__array__"))


def is_code(value: Any) -> bool:
    """A function, a method, a class, a module, or a wrapper of a function such as `jax.jit`'s."""
    if isinstance(value, type | ModuleType | FunctionType):
        return True
    return callable(value) and (
        "__wrapped__" in getattr(value, "__dict__", ()) or hasattr(type(value), "__self__")
    )


def serialise(value: Any, write: Callable[[Any], Any], stand_in: Callable[[Any], Any]) -> bool:
    """Writes a library's object as pickle would, for comparing; it is never read back.

    `stand_in` gives a string for each array, set and piece of code in it. Returns False for a
    resource, such as a file, a writer or a figure, which holds a lock, a handle or a cycle.
    """

    class Sink:
        def write(self, data: Any) -> None:
            write(data)

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if part is not value and (is_array(part) or is_code(part) or type(part) is set):
                return str(stand_in(part))
            return None

    writer = Writer(Sink(), protocol=4)
    writer.fast = True  # no memo, which would tell equal strings apart by their identity
    try:
        writer.dump(value)
    except Exception:
        return False
    return True


def is_resource(value: Any) -> bool:
    return not serialise(value, lambda _: None, lambda _: "")
