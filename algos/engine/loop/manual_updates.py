"""The jitted pieces from which a subclass can write its own loop."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict, freeze

from trainalgo.data.nesting import nested

from ..adapters.layers import frozen_statistics
from ..algorithm.interface import Algorithm
from ..algorithm.step_spec import hyper_of, spec_of, train_step_of
from ..devices.step_programs import Programs
from ..errors import DivergenceError, listed, require, warn
from ..run_state import RunState
from ..step.gradients import require_scalar
from ..step.optimizers import make_updaters
from ..step.state import TrainState
from ..step.transformations import has_evaluation_weights
from ..step.trees import Batch, Tree, named_leaves, thaw
from ..tracing.snapshots import Opaque
from .signals import Signals


def _step_with_means(
    algo: Algorithm, train: TrainState, batch: Batch
) -> tuple[TrainState, dict[str, jax.Array]]:
    train, report = train_step_of(algo, train, batch)
    return train, report.means()


def _guarded_update(
    algo: Algorithm, params: Tree, gradients: Tree, state: Tree, counts: jax.Array
) -> tuple[Tree, Tree, jax.Array]:
    updaters = make_updaters(spec_of(algo), params)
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
    stepped = updaters[0].step(hyper_of(algo), params, gradients, state)
    counts = jnp.where(stepped.applied, counts * np.array([1, 0], np.int32), counts + 1)
    return stepped.params, stepped.optimizer_state, counts


class ManualUpdates(Opaque):
    """The user's own `_loss`, its gradient and one update, each compiled.

    Attributes:
        calls: how often `update` has been called.
    """

    def __init__(
        self, algo: Algorithm, run: RunState, programs: Programs, signals: Signals
    ) -> None:
        self._algo, self._run, self._programs, self._signals = algo, run, programs, signals
        self._counts: Any = np.zeros(2, np.int32)  # skipped in all, and in a row
        self._passes = itertools.count()
        self.calls = self._reported = 0

    @property
    def skipped(self) -> int:
        return int(np.asarray(self._counts)[0])

    def _own_loss(self, algo: Algorithm, *args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        holder = self._run.train
        with frozen_statistics(algo.groups, holder.peek("params"), holder.peek("state")):
            result = algo._loss(*args, **kwargs)
        self._programs.recompiles.traced_call("_loss", algo._loss, args, kwargs)
        require(
            isinstance(result, tuple) and len(result) == 2,
            "_loss must return a pair, (loss, aux). Use None for aux if there is nothing to add.",
        )
        require_scalar(result[0])
        return result

    def _own_gradients(self, algo: Algorithm, params: Tree, *args: Any, **kwargs: Any) -> Any:
        return jax.grad(lambda p: self._own_loss(algo, p, *args, **kwargs), has_aux=True)(params)

    def batches(self, split: str, looping: bool) -> Iterator[Batch]:
        if split != "train":
            (feed := self._run.feeds.evaluated(split)).refresh()
            return (nested(batch) for _, batch in feed.batches())
        # Inside epoch_loop() the order follows the epoch, so that a resumed run repeats none.
        index = self._run.progress.epoch if looping else next(self._passes)
        return map(nested, self._run.feed().one_pass(index))

    def loss(self, *args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        return self._programs.by_hand.call(self._own_loss, *args, **kwargs)

    def gradients(self, *args: Any, **kwargs: Any) -> tuple[Tree, Any]:
        return self._programs.by_hand.call(self._own_gradients, *args, **kwargs)

    def step(self, train: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        return self._programs.training.call(_step_with_means, train, batch)

    def update(self, params: Tree, gradients: Tree, state: Tree) -> tuple[Tree, Tree]:
        """One optimiser step, with the engine's guard against non-finite gradients."""
        new_params, new_state, counts = self._programs.by_hand.call(
            _guarded_update, thaw(params), thaw(gradients), state, self._counts
        )
        if not isinstance(counts, jax.core.Tracer):  # as it is inside the user's own jit
            self._counts, self.calls = counts, self.calls + 1
            # Reading the counts waits for the device, so not every call does.
            if self.calls % self._algo.optimization.max_skipped == 0:
                self._check_streak(gradients)
            self._signals.raise_if_requested()
        return freeze(new_params) if isinstance(params, FrozenDict) else new_params, new_state

    def _check_streak(self, gradients: Tree) -> None:
        skipped, streak = np.asarray(self._counts).tolist()
        if streak >= self._algo.optimization.max_skipped:
            self._counts = np.array([skipped, 0], np.int32)
            leaves = named_leaves(gradients).items()
            names = [name for name, leaf in leaves if not np.isfinite(np.square(leaf).sum())]
            raise DivergenceError(
                f"Training stopped at step {self.calls}: the last {streak} gradients were not "
                f"finite, most recently for: {listed(names)}. Lower the learning rate or check "
                "the loss."
            )

    def report(self) -> None:
        if self.skipped > self._reported:
            self._reported = self.skipped
            warn(
                f"update_model skipped {self.skipped} of {self.calls} steps, whose gradient was "
                "not finite."
            )
