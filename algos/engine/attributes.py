"""Copies of an algorithm's attributes, so that what `run` changes survives a resume."""

from typing import Any

import numpy as np

from trainalgo.algos.engine.watching import MISSING, snapshot

# The caller states these anew for each run, so a checkpoint never brings back the old ones.
PER_RUN = frozenset(
    {"_engine", "attachments", "callbacks", "checkpoints", "execution", "epochs", "steps"}
    | {"eval_batch_size"}
)
LARGEST_COPIED_BYTES = 1 << 20
LONGEST_DEEP_COPY = 64

Values = dict[str, Any]


def _copy(value: Any) -> Any:
    """Deep where that is cheap: it happens several times an epoch, and logs grow long."""
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) is list:
        return [_copy(item) for item in value] if len(value) <= LONGEST_DEEP_COPY else list(value)
    if type(value) is set or (type(value) is np.ndarray and value.nbytes <= LARGEST_COPIED_BYTES):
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


def restore(algo: Any, values: Values) -> None:
    """Lists and dicts are refilled in place, since `run` may hold them under another name."""
    current = vars(algo)
    for name, value in changes(values, current).items():
        held, value = current.get(name), _copy(value)
        if type(held) is type(value) is list:
            held[:] = value
        elif type(held) is type(value) is dict:
            held.clear()
            held.update(value)
        else:
            current[name] = value
