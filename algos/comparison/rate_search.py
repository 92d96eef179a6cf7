"""Training one network at several learning rates on several folds, with one compiled step."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import default_backend

from ..engine.devices.array_feeds import to_device
from ..engine.step.state import TrainState, make_context
from ..engine.step.step import train_step
from ..engine.step.trees import Batch, count_parameters
from ..finetuning import FineTuning
from ..runs.run_info import RunInfo

MOST_PARAMETERS_AT_ONCE = 10**8


def held_out_predictions(
    algo: FineTuning,
    rates: Sequence[float],
    folds: Sequence[np.ndarray],
    batches: Sequence[np.ndarray],
) -> np.ndarray:
    """Trains a copy of `algo`'s state for each rate and fold, and predicts after each round.

    Args:
        folds: the numbers of the training rows that each fold holds out.
        batches: for each fold, the row numbers `[rounds, steps, batch]` to train on.

    Returns:
        Probabilities, or values in the target's units: `[rates, rounds, rows, outputs]`, where the
        rows are those of `folds`, end to end.
    """
    task, start = RunInfo.of_algorithm(algo).require_task(), algo.train_state
    split, (spec, hyper) = algo.as_dataset()["train"], algo.describe_step()

    def one_round(
        data: Batch, train: TrainState, rate: jax.Array, batches: jax.Array, held: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        def step(train: TrainState, rows: jax.Array) -> tuple[TrainState, None]:
            batch = {name: array[rows] for name, array in data.items()}
            return train_step(spec, hyper._replace(learning_rate=rate), train, batch)[0], None

        train = jax.lax.scan(step, train, batches)[0]
        ctx = make_context(train, False, 0)
        named = {k: v[held] for k, v in algo.sequence_inputs(data).items()}
        out, _ = algo.apply(train.ema_params, train.state, ctx, data["features"][held], **named)
        return train, out if task.kind == "regression" else jax.nn.softmax(out)

    longest = max(map(len, folds))  # shorter folds repeat rows, so that all have one shape
    inputs = zip(batches, (np.resize(fold, longest) for fold in folds), strict=True)
    trials: list[Any] = [(np.float32(r), *fold) for r, fold in itertools.product(rates, inputs)]
    # One small network leaves an accelerator idle, but a CPU's cache holds no more than one.
    fits = len(trials) * count_parameters(start.params) <= MOST_PARAMETERS_AT_ONCE
    if default_backend() != "cpu" and fits:
        advance = jax.jit(jax.vmap(one_round, (None, 0, 0, 1, 0)))
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(trials), *x.shape)), start)
        all_rates, all_batches, all_held = map(np.stack, zip(*trials, strict=True))
        trials = [(all_rates, all_batches.transpose(1, 2, 0, 3), all_held)]
    else:
        advance = jax.jit(one_round)

    found, data = [], to_device(split)
    for rate, rounds, held in trials:
        train, curve = start, []
        for one in rounds:
            train, predictions = advance(data, train, rate, one, held)
            curve.append(predictions)
        found.append(np.stack(jax.device_get(curve), axis=-3))
    table = np.reshape(found, (len(rates), len(folds), len(batches[0]), longest, -1))
    if task.kind == "regression":  # on the host, where large targets keep their digits
        table = table.astype(split["target"].dtype) * task.spread + task.center
    return np.concatenate([table[:, i, :, : len(fold)] for i, fold in enumerate(folds)], 2)
