"""Copies of an algorithm's attributes, so that what `run` changes survives a resume."""

import copy
import random
from collections import deque
from typing import Any

import numpy as np

from trainalgo.algos.engine.snapshots import MISSING, is_record, snapshot

# The caller states these anew for each run, so a checkpoint never brings back the old ones.
PER_RUN = frozenset(
    {"_engine", "attachments", "callbacks", "checkpoints", "execution", "epochs", "steps"}
    | {"eval_batch_size"}
)
LARGEST_COPIED_BYTES = 1 << 20
LONGEST_DEEP_COPY = 64

Values = dict[str, Any]


def is_mutable_record(value: Any) -> bool:
    frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return not frozen and is_record(value)


def _copy(value: Any) -> Any:
    """Deep where that is cheap: it happens several times an epoch, and logs grow long."""
    if isinstance(value, dict) or is_mutable_record(value):
        twin = copy.copy(value)
        entries = twin if isinstance(twin, dict) else vars(twin)
        for key in entries:
            entries[key] = _copy(entries[key])
        return twin
    if type(value) is list:
        return [_copy(item) for item in value] if len(value) <= LONGEST_DEEP_COPY else list(value)
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return copy.deepcopy(value)
    if type(value) in (set, deque) or (
        type(value) is np.ndarray and value.nbytes <= LARGEST_COPIED_BYTES
    ):
        return value.copy()
    return value


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a is not b:
        return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()
    return a is b or snapshot(a) == snapshot(b)


def capture(algo: Any) -> Values:
    return {name: _copy(value) for name, value in vars(algo).items() if name not in PER_RUN}


def changes(now: Values, before: Values) -> Values:
    return {name: v for name, v in now.items() if not _equal(v, before.get(name, MISSING))}


def _refill(held: Any, value: Any) -> Any:
    """`held`, changed in place to equal `value` if it can be: `run` may have an alias of it."""
    if isinstance(held, dict) and isinstance(value, dict):  # a defaultdict stays one
        items = {key: _refill(held.get(key), item) for key, item in value.items()}
        held.clear()
        for key, item in items.items():
            held[key] = item
    elif type(held) is not type(value):
        return value
    elif is_mutable_record(held):
        _refill(vars(held), vars(value))
    elif type(held) is list:
        held[:] = value
    elif type(held) is np.random.Generator and type(held.bit_generator) is type(
        value.bit_generator
    ):
        held.bit_generator.state = value.bit_generator.state
    else:
        return value
    return held


def restore(algo: Any, values: Values) -> None:
    current = vars(algo)
    for name, value in changes(values, current).items():
        current[name] = _refill(current.get(name), _copy(value))
