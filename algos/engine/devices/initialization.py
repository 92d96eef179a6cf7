"""An algorithm's first weights and keys."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax

from trainalgo.data.loaders.whole import WholeBatches
from trainalgo.data.nesting import flat, nested

from ..algorithm.interface import Algorithm
from ..errors import require
from ..step.state import Rngs, seeded_rngs
from ..step.trees import Tree, as_arrays
from .array_feeds import to_device
from .placement import placement_for


def all_streams(seed: int, given: Any) -> Rngs:
    """The user's keys, and from the seed whichever of Flax's usual two they leave out."""
    require(
        isinstance(given, Mapping) and all(hasattr(key, "dtype") for key in given.values()),
        "rngs must be a dict of JAX keys, such as {'dropout': jax.random.key(1)}.",
    )
    return seeded_rngs(seed, dict(given))


def first_rows(algo: Algorithm, count: int) -> Tree:
    """The first `count` training rows as a batch on the device, or the first whole batch."""
    split = algo.fed_split("train")
    if isinstance(split, WholeBatches):
        return jax.device_put(split.first.tree)
    return nested(to_device({key: array[:count] for key, array in flat(split).items()}))


def first_fields(algo: Algorithm, params: Tree, state: Tree, rngs: Rngs | None) -> dict[str, Tree]:
    """The "params", "state" and "rngs". The model is initialised for what the user did not pass."""
    adapter, rngs = algo._adapter, all_streams(algo.seed, rngs or {})
    params, state = adapter.plain(params), adapter.plain_state(state)
    require(params is not None or adapter.model is not None, "Pass a model, or else params.")
    require(
        adapter.model is None or not (isinstance(params, dict) and "params" in params),
        "params holds a whole variables dict. Pass params=variables['params'], and the other "
        "collections as state.",
    )

    def inputs() -> tuple[tuple[Any, ...], dict[str, Any]]:
        first = first_rows(algo, algo.batch_size)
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
