"""Trains a network for each rate and fold on one compiled program, without a run for each."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import default_backend

from trainalgo.data.lazy_rows import lazily

from ..engine.devices.array_feeds import to_device
from ..engine.reporting.progress_bar import Bar
from ..engine.step.state import TrainState, make_context
from ..engine.step.step import train_step
from ..engine.step.trees import Batch, count_parameters
from ..engine.tracing.compiling import PlatformJit
from ..finetuning import FineTuning
from ..runs.run_info import RunInfo

MOST_PARAMETERS_AT_ONCE, MOST_BYTES_AT_ONCE = 10**8, 1 << 25


def _steps_at_once(steps: int, bytes_per_step: int) -> int:
    """The largest divisor of `steps` whose batches fit in the memory that is set aside, or 1."""
    most = max(MOST_BYTES_AT_ONCE // bytes_per_step, 1)
    return max(count for count in range(1, min(most, steps) + 1) if not steps % count)


def held_out_predictions(
    algo: FineTuning,
    rates: Sequence[float],
    folds: Sequence[np.ndarray],
    batches: Sequence[np.ndarray],
    bar: Bar,
) -> np.ndarray:
    """Trains a copy of `algo`'s state for each rate and fold, and predicts after each round.

    Args:
        folds: the numbers of the training rows that each fold holds out.
        batches: for each fold, the row numbers `[rounds, steps, batch]` to train on.

    Returns:
        Probabilities, or values in the target's units: `[rates, rounds, rows, outputs]`, where the
        rows are those of `folds`, end to end.
    """
    task, start = RunInfo.of(algo).require_task(), algo.train_state
    split, (spec, hyper) = algo.as_dataset()["train"], algo.describe_step()
    names = ("features", *algo.sequence_inputs(split))

    def advance(train: TrainState, rate: jax.Array, batches: Batch) -> TrainState:
        def step(train: TrainState, batch: Batch) -> tuple[TrainState, None]:
            return train_step(spec, hyper._replace(learning_rate=rate), train, batch)[0], None

        return jax.lax.scan(step, train, batches)[0]

    def predict(train: TrainState, held: Batch) -> jax.Array:
        ctx, named = make_context(train, False, 0), algo.sequence_inputs(held)
        out, _ = algo.apply(train.ema_params, train.state, ctx, held["features"], **named)
        return out if task.kind == "regression" else jax.nn.softmax(out)

    # Rows are read in blocks of one shape, so the data may stay on disk. Short folds repeat rows.
    longest = max(map(len, folds))
    blocks = math.ceil(longest / algo.batch_size_of())
    shape = (blocks, math.ceil(longest / blocks))
    inputs = zip(batches, (np.resize(fold, shape) for fold in folds), strict=True)
    trials: list[Any] = [(np.float32(r), *fold) for r, fold in itertools.product(rates, inputs)]
    # An accelerator runs all trials at once. A CPU is quicker with one at a time in its cache.
    fits = len(trials) * count_parameters(start.params) <= MOST_PARAMETERS_AT_ONCE
    functions: Any = advance, predict
    if default_backend() != "cpu" and fits:
        functions = jax.vmap(advance, (0, 0, 1)), jax.vmap(predict)
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(trials), *x.shape)), start)
        all_rates, all_batches, all_held = map(np.stack, zip(*trials, strict=True))
        trials = [(all_rates, all_batches.transpose(1, 2, 0, 3), all_held.swapaxes(0, 1))]
    take_steps, predict_block = map(PlatformJit, functions)
    per_round, rows_per_step = batches[0].shape[1], trials[0][1][0, 0].size
    at_once = _steps_at_once(per_round, rows_per_step * split["features"][:1].nbytes)

    def read(rows: np.ndarray, keys: Iterable[str]) -> Batch:
        return to_device({key: lazily(split[key])[rows] for key in keys})

    found = []
    done = itertools.count(per_round, per_round)
    bar.open(0, len(trials) * len(batches[0]) * per_round)
    for rate, rounds, held in trials:
        train, curve = start, []
        for one in rounds:
            for some in one.reshape(-1, at_once, *one.shape[1:]):
                train = take_steps(train, rate, read(some, split))
            parts = jax.device_get([predict_block(train, read(some, names)) for some in held])
            curve.append(np.concatenate(parts, -2)[..., :longest, :])
            bar.advance(next(done))
        found.append(np.stack(curve, axis=-3))
    table = np.reshape(found, (len(rates), len(folds), len(batches[0]), longest, -1))
    if task.kind == "regression":  # on the host, where large targets keep their digits
        table = table.astype(split["target"].dtype) * task.spread + task.center
    return np.concatenate([table[:, i, :, : len(fold)] for i, fold in enumerate(folds)], 2)
