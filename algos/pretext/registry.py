"""From a method's name to its class, and the default settings with which it is run."""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainalgo.data import Dataset

from ..engine.errors import listed, nearest, require
from ..engine.options import Schedule
from ..engine.step.optimizers import is_opaque
from ..user_files import load_from_file
from . import METHODS, WARMUP_STEPS, names_file
from .base import PretextTrainingAlgo
from .settings import declared

Method = type[PretextTrainingAlgo]
DEFAULT_STEPS, MOST_EPOCHS = 8000, 200
SHORTEST_EPOCH, LONGEST_EPOCH = 20, 400
WIDEST_AT_FULL_LENGTH = 800  # rows with more features than this get fewer steps
DEFAULT_RATE, DEFAULT_DECAY = 5e-3, 0.1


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


def find_methods(algos: Any) -> dict[str, Method]:
    """The classes of one or several methods, by the name that labels their folders and results."""
    given = [algos] if isinstance(algos, str) or not isinstance(algos, Sequence) else algos
    found = [_find(a) for algo in given for a in (METHODS if algo == "all" else [algo])]
    names = [name.lower() for name, _ in found]
    require(names, "Name at least one method, such as 'q_match'.")
    require(
        len({*names, "stages", "supervised"}) == len(names) + 2,
        f"The methods need different names, other than stages and supervised; got {listed(names)}.",
    )
    return dict(found)


def settings_for(
    method: Method, all_methods: Sequence[Method], given: Mapping[str, Any], data: Dataset
) -> dict[str, Any]:
    """The settings `given`, without those that only other methods take, and with defaults."""
    own = declared(method, PretextTrainingAlgo)
    foreign = {n for other in all_methods for n in declared(other, PretextTrainingAlgo)} - set(own)
    settings = {name: value for name, value in given.items() if name not in foreign}
    if "epochs" not in settings:
        rows, width = len(data["train"]["features"]), data["train"]["features"][0].size
        # Patience counts epochs, so unbounded epochs would stop tiny data at once, and huge never.
        epoch = int(np.clip(rows // max(settings["batch_size"], 1), SHORTEST_EPOCH, LONGEST_EPOCH))
        settings.setdefault("steps_per_epoch", epoch)
        affordable = int(DEFAULT_STEPS * min(1, max(WIDEST_AT_FULL_LENGTH / width, 0.1)))
        settings.setdefault("steps", min(affordable, MOST_EPOCHS * epoch))
    if not is_opaque(settings.get("optimizer")):
        settings.setdefault("learning_rate", DEFAULT_RATE)
        settings.setdefault("schedule", Schedule("cosine", warmup_steps=WARMUP_STEPS))
        # Decay reaches only parameters under "pretext", which a method without heads may lack.
        has_scope = method.heads is not PretextTrainingAlgo.heads
        decays = has_scope and settings.get("optimizer") != "adam"
        settings.setdefault("weight_decay", DEFAULT_DECAY if decays else 0.0)
    return settings
