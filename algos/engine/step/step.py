"""The pure functions at the centre: one training step, and one batch of evaluation."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from ..errors import listed, require
from ..tracing.attribute_reads import overriding
from .gradients import call_loss, loss_and_gradients
from .metrics import Collected, Tally, tally, tally_all
from .optimizers import (
    DEFAULT_GROUP,
    Stepped,
    Updater,
    by_phase,
    frozen_state,
    join_phases,
    make_updaters,
)
from .state import TrainState, make_context
from .transformations import evaluation_weights, has_evaluation_weights
from .trees import Batch, Tree, choose, conform, fill, global_norm, keep, row_count

if TYPE_CHECKING:
    from ...base import TrainingAlgo


class Report(NamedTuple):
    tallies: dict[str, Tally]
    gauges: dict[str, jax.Array]
    """Values of which only the latest is of interest, by TensorBoard tag."""


def joined(by_name: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The metrics of all phases. A name that several report gets each phase's name in front."""
    uses = Counter(name for metrics in by_name.values() for name in metrics)
    pairs = [
        (f"{phase}_{name}" if uses[name] > 1 else name, metric)
        for phase, metrics in by_name.items()
        for name, metric in metrics.items()
    ]
    twice = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    require(
        not twice,
        f"Two metrics would be called {listed(twice)}, since the loss and any name that phases "
        "share get the phase's name in front. Rename one.",
    )
    return dict(pairs)


def _objective(algo: "TrainingAlgo", updater: Updater, params: Tree, *rest: Any) -> dict[str, Any]:
    """The loss at other weights, for line searches such as optax.lbfgs, and SAM's gradient."""
    loss_fn, trainable = updater.phase.loss, updater.trainable

    def value_fn(free: Tree) -> jax.Array:
        return call_loss(algo, loss_fn, fill(params, free), *rest)[0]

    def grad_fn(free: Tree, _: int) -> Tree:
        return loss_and_gradients(algo, loss_fn, trainable, fill(params, free), *rest).gradients

    return {"value_fn": value_fn, "grad_fn": grad_fn}


def _gauges(updater: Updater, state: Tree, suffix: str, stepped: Stepped) -> dict[str, Any]:
    gauges = {
        f"norms/gradients{suffix}": stepped.norm,
        f"norms/clipped_gradients{suffix}": stepped.clipped_norm,
    }
    for group, rate in updater.rates(state).items():
        label = "" if group == DEFAULT_GROUP else f"/{group}"
        gauges[f"learning_rate{suffix}{label}"] = rate
    return gauges


def _moving_average(average: Tree, params: Tree, decay: float, count: jax.Array) -> Tree:
    """Debiased as Adam's moments are, so that the initial weights leave no trace."""
    share = (1 - decay) / -jnp.expm1(count * jnp.log(jnp.float32(decay)))

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        return (old + jnp.minimum(share, 1) * (new - old)).astype(old.dtype)

    return jax.tree.map(blend, average, params)


def _inexact_leaves(tree: Tree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def train_step(algo: "TrainingAlgo", train: TrainState, batch: Batch) -> tuple[TrainState, Report]:
    """Runs every phase on `batch`. If anything is non-finite, only the counters change."""
    updaters = make_updaters(algo, train.params)
    several = len(updaters) > 1
    # A phase can guard its own update, but what may fail after it must undo that update too.
    undoes = several or bool(_inexact_leaves(train.algo_state))
    held = keep(train.state, frozen_state(algo.groups, train.params, train.state))
    params, state, optimizer_states = train.params, train.state, []
    reported: dict[str, dict[str, Tally]] = {}
    gauges: dict[str, Any] = {}
    total_loss = jnp.float32(0)
    # After too long a streak nothing moves, so the outcome is the same whenever the host looks.
    finite = alive = train.streak < algo.optimization.max_skipped

    for index, (updater, optimizer_state) in enumerate(
        zip(updaters, by_phase(updaters, train.optimizer_state), strict=True)
    ):
        phase = updater.phase
        ctx = make_context(train, True, train.step, *([index] if index else []))
        loss, gradients, aux, reported[phase.name] = loss_and_gradients(
            algo, phase.loss, updater.trainable, params, state, batch, ctx
        )
        stepped = updater.step(
            params,
            gradients,
            optimizer_state,
            finite & jnp.isfinite(loss),
            guard=several or not undoes,  # a later phase must not start from NaN
            value=loss,
            **_objective(algo, updater, params, state, batch, ctx),
        )
        params, state, finite = stepped.params, fill(aux.state, held), stepped.applied
        optimizer_states.append(stepped.optimizer_state)
        total_loss += loss
        gauges |= _gauges(updater, optimizer_state, f"/{phase.name}" if several else "", stepped)

    tallies = joined(reported)
    if several:
        tallies["loss"] = tally("loss", total_loss, row_count(batch))
    with overriding(algo, step=train.step, params=params, state=state, rngs=ctx._streams()):
        algo_state = algo.after_update(train.algo_state, params, aux)
    algo_state = conform(
        "The result of after_update",
        algo_state,
        train.algo_state,
        "Return what init_algo_state returned, with new values.",
    )
    # NaN only: an infinity can be meant, as the start of a running minimum is.
    if leaves := _inexact_leaves(algo_state):
        finite &= ~jnp.isnan(global_norm(leaves))  # quicker on a CPU than a test of each value
    ema_params, found = train.ema_params, evaluation_weights(optimizer_states, params)
    if algo.optimization.ema_decay is not None:
        updates = train.step - train.skipped + 1
        ema_params = _moving_average(ema_params, found, algo.optimization.ema_decay, updates)
    elif ema_params is not None and has_evaluation_weights(optimizer_states):
        ema_params = found

    moved = {"params": params, "optimizer_state": join_phases(updaters, optimizer_states)}
    updated = replace(train, state=state, algo_state=algo_state, ema_params=ema_params)
    if undoes:
        updated = choose(finite, replace(updated, **moved), train)
    else:
        updated = replace(choose(finite, updated, train), **moved)
    dropped = (alive & ~finite).astype(jnp.int32)
    new = replace(
        updated,
        step=train.step + alive.astype(jnp.int32),
        skipped=train.skipped + dropped,
        streak=jnp.where(finite, 0, train.streak + dropped),
    )
    tallies = jax.tree.map(lambda sums: jnp.where(finite, sums, 0), tallies)
    return new, Report(tallies, gauges | {"skipped_steps": new.skipped, "streak": new.streak})


def step_with_means(
    algo: "TrainingAlgo", train: TrainState, batch: Batch
) -> tuple[TrainState, dict[str, jax.Array]]:
    """`train_step`, with this batch's metrics as plain arrays."""
    train, report = train_step(algo, train, batch)
    means = {
        name: t.sums if t.finish is None else t.average(t.sums)
        for name, t in report.tallies.items()
        if t.finish in (None, float)  # any other finish runs on the host
    }
    return train, means


def eval_step(
    algo: "TrainingAlgo", weights: TrainState, batch: Batch, first_row: Any
) -> tuple[dict[str, Tally], dict[str, Collected]]:
    """What `batch`, which starts at `first_row` of its split, adds to each metric."""
    phases = list(algo.phases())
    ctx = make_context(weights, False, first_row)
    reported: dict[str, dict[str, Any]] = {}
    total_loss = jnp.float32(0)
    for phase in phases:
        loss, aux = call_loss(algo, phase.loss, weights.params, weights.state, batch, ctx)
        reported[phase.name] = {**aux.metrics} | tally_all(
            {**aux.metrics, "loss": loss}, aux.weight
        )
        total_loss += loss
    metrics = joined(reported)
    tallies = {name: m for name, m in metrics.items() if isinstance(m, Tally)}
    collected = {name: m for name, m in metrics.items() if isinstance(m, Collected)}
    if len(phases) > 1:
        tallies["loss"] = tally("loss", total_loss, row_count(batch))
    return tallies, collected
