"""What a class's methods do with a name, as far as their bytecode shows."""

import dis

from .user_code import own_function


def mentions(kind: type, method: str, name: str) -> bool:
    """Whether `method`, in `kind` or a base, uses an attribute or a global called `name`."""
    found = [vars(base)[method] for base in kind.__mro__ if method in vars(base)]
    codes = (getattr(getattr(one, "__wrapped__", one), "__code__", None) for one in found)
    return any(code and name in code.co_names for code in codes)


def constructor_uses(kind: type, name: str) -> bool:
    """Whether a user's `__init__` does more with `name` than to store it."""
    for function in (own_function(vars(base).get("__init__")) for base in kind.__mro__):
        as_argument = 0
        for step in dis.get_instructions(function) if function else ():
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                as_argument += names.count(name)
            if as_argument > 1 or (step.opname == "LOAD_ATTR" and name in names):
                return True
    return False
