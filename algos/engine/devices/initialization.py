"""An algorithm's first weights and keys."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ..algorithm.interface import Algorithm
from ..errors import require
from ..step.state import Rngs, seeded_rngs
from ..step.trees import Tree, as_arrays, thaw
from .array_feeds import to_device
from .placement import placement_for


def all_streams(seed: int, given: Any) -> Rngs:
    """The user's keys, and from the seed whichever of Flax's usual two they leave out."""
    require(
        isinstance(given, Mapping) and all(hasattr(key, "dtype") for key in given.values()),
        "rngs must be a dict of JAX keys, such as {'dropout': jax.random.key(1)}.",
    )
    return seeded_rngs(seed, dict(given))


def first_fields(algo: Algorithm, params: Tree, state: Tree, rngs: Rngs | None) -> dict[str, Tree]:
    """The "params", "state" and "rngs". The model is initialised for what the user did not pass."""
    adapter, rngs = algo._adapter, all_streams(algo.seed, rngs or {})
    params, state = adapter.plain(params), thaw(state)
    require(params is not None or adapter.model is not None, "Pass a model, or else params.")
    require(
        adapter.model is None or not (isinstance(params, dict) and "params" in params),
        "params holds a whole variables dict. Pass params=variables['params'], and the other "
        "collections as state.",
    )

    def inputs() -> tuple[tuple[Any, ...], dict[str, Any]]:
        first = to_device({k: a[: algo.batch_size] for k, a in algo.fed_split("train").items()})
        args = tuple(algo.model_inputs(first))
        return args, algo.sequence_inputs(first) if len(args) == 1 else {}

    if params is None:
        params, fresh_state = adapter.init(rngs, inputs, placement_for(algo.execution).weights)
        state = fresh_state if state is None else state
    elif state is None:
        # With params given, neither the data nor the model need suit the engine. A missing
        # collection is then reported by Flax when the model is applied.
        with contextlib.suppress(Exception):
            state = adapter.init(rngs, inputs, placement_for(algo.execution).weights)[1]
    return {"params": as_arrays(params), "state": as_arrays(state or {}), "rngs": rngs}
