"""Seeding a loader that draws on the global generators, without disturbing their other users."""

import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_swapping = threading.RLock()


class Global(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seeded_state: Callable[[int], Any]


def _globals() -> dict[str, Global]:
    torch = sys.modules["torch"]
    return {
        "python": Global(random.getstate, random.setstate, lambda s: random.Random(s).getstate()),
        "numpy": Global(
            np.random.get_state, np.random.set_state, lambda s: np.random.RandomState(s).get_state()
        ),
        "torch": Global(
            lambda: torch.get_rng_state().numpy(),
            lambda state: torch.set_rng_state(torch.from_numpy(state)),
            lambda s: torch.Generator().manual_seed(s).get_state().numpy(),
        ),
    }


def seeded(elements: Iterator[Any], seed: int, used: set[str], probing: bool) -> Iterator[Any]:
    """`elements`, each made while the global generators named in `used` follow from `seed`.

    Other generators are left alone, as another thread may be drawing on them. `probing` seeds
    them all, and adds to `used` those whose state changes.
    """
    swapped = {name: one for name, one in _globals().items() if probing or name in used}
    if not swapped:
        yield from elements
        return
    seeds = dict(zip(_globals(), np.random.SeedSequence(seed).generate_state(3), strict=True))
    states = {name: one.seeded_state(int(seeds[name])) for name, one in swapped.items()}
    while True:
        with _swapping:
            outer = {name: one.get_state() for name, one in swapped.items()}
            try:
                for name, one in swapped.items():
                    one.set_state(states[name])
                element = next(elements, StopIteration)
                before, states = states, {name: one.get_state() for name, one in swapped.items()}
            finally:
                for name, one in swapped.items():
                    one.set_state(outer[name])
        if probing:
            used.update(n for n in states if pickle.dumps(states[n]) != pickle.dumps(before[n]))
        if element is StopIteration:
            return
        yield element
