"""From a method's name to its class."""

import importlib
import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..engine.errors import listed, nearest, require
from ..user_files import load_from_file
from . import METHODS, names_file
from .base import PretextTrainingAlgo

Method = type[PretextTrainingAlgo]
RESERVED = ("stages", "supervised", "initial_probe")  # the other folders of a comparison


def _find(algo: Any) -> tuple[str, Method]:
    if isinstance(algo, str) and names_file(algo):
        file, _, name = algo.rpartition(":")
        require(file and name, f"Name the class too, as in {algo.rstrip(':')}:MyMethod.")
        algo = load_from_file(file, name, "class", f"_method_{Path(file).stem}")
    elif isinstance(algo, str):
        hint = nearest(algo.lower(), [*METHODS, "all"])
        require(algo in METHODS, f"There is no method {algo!r}. {hint}")
        return algo, getattr(importlib.import_module(f".{algo}", __package__), METHODS[algo])
    require(
        isinstance(algo, type) and issubclass(algo, PretextTrainingAlgo),
        f"A method is a name or a subclass of PretextTrainingAlgo; got {algo!r:.80}.",
    )
    require(not inspect.isabstract(algo), f"{algo.__name__} has no _loss; write one.")
    return algo.__name__, algo


def find_methods(algos: Any, every: Iterable[str] = METHODS) -> dict[str, Method]:
    """The classes of one or several methods, by the name that labels their folders and results.

    "all" stands for `every`.
    """
    given = [algos] if isinstance(algos, str) or not isinstance(algos, Sequence) else algos
    found = [_find(a) for algo in given for a in (every if algo == "all" else [algo])]
    names = [name.lower() for name, _ in found]
    require(names, "Name at least one method, such as 'q_match'.")
    require(
        len({*names, *RESERVED}) == len(names) + len(RESERVED),
        f"The methods need different names, other than {listed(RESERVED)}; got {listed(names)}.",
    )
    return dict(found)
