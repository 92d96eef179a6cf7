"""The jitted pieces from which a subclass can write its own loop."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict, freeze

from ..errors import DivergenceError, listed, require, warn
from ..step.gradients import require_scalar
from ..step.optimizers import frozen_statistics, make_updaters
from ..step.transformations import has_evaluation_weights
from ..step.trees import Tree, named_leaves, thaw

if TYPE_CHECKING:
    from ...base import TrainingAlgo
    from ..wiring import Engine


def call_own_loss(algo: "TrainingAlgo", *args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
    store = algo._engine.store
    with frozen_statistics(algo.groups, store.peek("params"), store.peek("state")):
        result = algo._loss(*args, **kwargs)
    algo._engine.recompiles.traced_call("_loss", algo._loss, args, kwargs)
    require(
        isinstance(result, tuple) and len(result) == 2,
        "_loss must return a pair, (loss, aux). Use None for aux if there is nothing to add.",
    )
    require_scalar(result[0])
    return result


def own_gradients(algo: "TrainingAlgo", params: Tree, *args: Any, **kwargs: Any) -> Any:
    return jax.grad(lambda free: call_own_loss(algo, free, *args, **kwargs), has_aux=True)(params)


def _guarded_update(
    algo: "TrainingAlgo", params: Tree, gradients: Tree, state: Tree, counts: jax.Array
) -> tuple[Tree, Tree, jax.Array]:
    updaters = make_updaters(algo, params)
    require(len(updaters) == 1, "update_model serves one optimiser; phases need train_epoch().")
    require(
        algo.optimization.ema_decay is None and algo.optimization.microbatches == 1,
        "ema_decay and microbatches cannot take effect in update_model, which is handed one "
        "finished gradient. Train with train_epoch(), or leave them out.",
    )
    require(
        not has_evaluation_weights(state),
        "This optimiser steps through other weights than those to evaluate, and update_model "
        "returns only one set. Train with train_epoch(), which keeps both.",
    )
    stepped = updaters[0].step(params, gradients, state)
    counts = jnp.where(stepped.applied, counts * np.array([1, 0], np.int32), counts + 1)
    return stepped.params, stepped.optimizer_state, counts


class HandUpdates:
    """`update_model`, with the engine's guard against non-finite gradients."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._counts: Any = np.zeros(2, np.int32)  # skipped in all, and in a row
        self._calls = self._reported = 0

    @property
    def skipped(self) -> int:
        return int(np.asarray(self._counts)[0])

    @property
    def calls(self) -> int:
        return self._calls

    def update(self, params: Tree, gradients: Tree, state: Tree) -> tuple[Tree, Tree]:
        engine = self._engine
        new_params, new_state, counts = engine.hand_compiler.call(
            _guarded_update, thaw(params), thaw(gradients), state, self._counts
        )
        if not isinstance(counts, jax.core.Tracer):  # it is one inside the user's own jit
            self._counts, self._calls = counts, self._calls + 1
            # Looking waits for the device, so it is not done at every call.
            if self._calls % engine.algo.optimization.max_skipped == 0:
                self._check_streak(gradients)
            engine.session.signals.raise_if_requested()
        return freeze(new_params) if isinstance(params, FrozenDict) else new_params, new_state

    def _check_streak(self, gradients: Tree) -> None:
        skipped, streak = np.asarray(self._counts).tolist()
        if streak >= self._engine.algo.optimization.max_skipped:
            self._counts = np.array([skipped, 0], np.int32)
            leaves = named_leaves(gradients).items()
            names = [name for name, leaf in leaves if not np.isfinite(np.square(leaf).sum())]
            raise DivergenceError(
                f"Training stopped at step {self._calls}: the last {streak} gradients were not "
                f"finite, most recently for: {listed(names)}. Lower the learning rate or check "
                "the loss."
            )

    def report(self) -> None:
        if self.skipped > self._reported:
            self._reported = self.skipped
            warn(
                f"update_model skipped {self.skipped} of {self._calls} steps, whose gradient was "
                "not finite."
            )
