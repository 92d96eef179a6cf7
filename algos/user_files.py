"""Loading a class or a function that the user names as FILE.py:NAME."""

import importlib.util
import sys
import traceback
from pathlib import Path

from .engine.errors import ConfigError, nearest, require


def load_from_file(file: str, name: str, kind: str, module_name: str) -> object:
    """Runs `file` as the module `module_name`. `kind` is "class" or "function", for messages."""
    path = Path(file).expanduser().absolute()
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"There is no file {path}, or it is not a Python file like my_file.py.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as `python FILE` does, for imports beside the file
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f", line {frames[-1].lineno}," if frames else ""
        raise ConfigError(f"{path}{where} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module_name]
    require(
        callable(vars(module).get(name)), f"{path} has no {kind} {name!r}. {nearest(name, own)}"
    )
    return vars(module)[name]
