"""Reading whatever holds weights: runs, modules, train states, pairs and trees."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn

from ...engine.adapters import adapt
from ...engine.adapters.base import lasting
from ...engine.adapters.layers import STATISTICS
from ...engine.errors import require
from ...engine.step.trees import Tree, thaw
from ..run_info import RunInfo
from ..trained_run import info_of
from .probes import Probe


class Source(NamedTuple):
    """Weights, and what is known of the model and the data that they were trained for."""

    params: Tree
    state: Tree
    model: Any = None
    info: RunInfo = RunInfo()


def read_source(probe: Probe, given: Any) -> Source:
    plain = probe.adapter.plain
    if info := info_of(given):
        return Source(thaw(given.params), thaw(given.state), given.model, info)
    if isinstance(given, nn.Module):
        require(given.scope, "This Linen module is not bound to weights. Pass its variables.")
        variables = thaw(dict(given.variables))
        return Source(variables.get("params", {}), lasting(variables), given.clone(parent=None))
    if callable(given):  # an NNX module; `adapt` refuses any other callable
        return Source(*adapt(given).own_weights() or ({}, {}))
    is_pair = type(given) in (tuple, list) and len(given) == 2
    if is_pair and isinstance(given[0], Mapping):
        return Source(plain(given[0]), plain(given[1] or {}))
    if hasattr(given, "params"):  # a TrainState, Flax's or the engine's
        state = getattr(given, "state", {STATISTICS: getattr(given, STATISTICS, {})})
        return Source(plain(given.params), thaw(state), getattr(given, "model", None))
    tree = plain(given)
    if isinstance(tree, dict) and "params" in tree and "params" not in probe.algo.params:
        return Source(tree["params"], lasting(tree))
    # The whole state of an NNX module has its statistics among its parameters.
    return Source(tree, {STATISTICS: tree})
