"""Telling observers, callbacks that only look and so may change between runs, from the others."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from .bytecode import ATTRIBUTE, read
from .user_code import UserCode, own_function

# What can be taken from the algorithm, or called on it, without a change to the run.
READ_ONLY = frozenset(
    {"epoch", "step", "epochs", "steps", "history", "best_epoch", "best_weights", "finished"}
    | {"params", "state", "algo_state", "learning_rate", "batch_size", "seed", "model", "timings"}
    | {"logdir", "writer", "infer", "trained_model", "predict", "predict_proba", "embed"}
    | {"skipped_steps"}
)
CHANGING_CALLS = frozenset({"update", "setdefault", "pop", "popitem", "clear", "setattr"})


def is_observer(callback: Callable[..., Any], shared: Collection[int]) -> bool:
    """Whether its code shows that `callback` changes nothing of the run, nor any object whose id
    is in `shared`. In doubt, it is no observer."""
    inner = callback
    while isinstance(inner, functools.partial):
        inner = inner.func
    function = inner if inspect.isroutine(inner) else type(inner).__call__
    if (own := own_function(function)) is None:
        return str(getattr(function, "__module__", "")).startswith(("trainalgo", "builtins"))
    code = UserCode(hashing=False).follow(callback)
    if code.generators or not code.touched.keys().isdisjoint(shared):
        return False
    for reading in (read(reached.__code__) for reached in code.functions):
        names = {use.name for use in reading.uses}
        names |= {key for use in reading.uses for kind, key in use.steps if kind == ATTRIBUTE}
        if reading.assigns or reading.reflects or names & CHANGING_CALLS:
            return False
    algo = next(iter(inspect.signature(callback).parameters), None)
    uses = [use for use in read(own.__code__).uses if use.name == algo]
    return all(use.steps and use.steps[0][1] in READ_ONLY for use in uses)
