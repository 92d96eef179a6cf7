"""The pure functions at the centre: one training step, and one batch of evaluation."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..errors import listed, require
from .gradients import call_loss, loss_and_gradients
from .masks import DEFAULT_GROUP, frozen_state
from .metrics import Collected, Tally, tally, tally_all
from .optimizers import Updater, by_phase, join_phases, make_updaters
from .spec import Hyper, Phase, StepSpec, batches_per_step
from .state import Aux, Context, TrainState, make_context
from .transformations import evaluation_weights, has_evaluation_weights
from .trees import Batch, Tree, choose, conform, fill, global_norm, keep, row_count

REPEATS = 1 << 30  # folded into a repeat's keys, apart from the numbers of phases and micro-batches


class Report(NamedTuple):
    """What a step tells of itself.

    Attributes:
        tallies: by metric, what the batch adds to its sums.
        gauges: by TensorBoard tag, scalars of which only the latest is of interest.
    """

    tallies: dict[str, Tally]
    gauges: dict[str, jax.Array]

    def means(self) -> dict[str, jax.Array]:
        """The batch's own metrics, but for those that must be finished on the host."""
        return {
            name: t.sums if t.finish is None else t.average(t.sums)
            for name, t in self.tallies.items()
            if t.finish in (None, float)
        }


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


def _objective(spec: StepSpec, updater: Updater, params: Tree, *rest: Any) -> dict[str, Any]:
    """The loss at other weights, for line searches such as optax.lbfgs, and SAM's gradient."""

    def value_fn(free: Tree) -> jax.Array:
        return call_loss(updater.phase.loss, fill(params, free), *rest)[0]

    def grad_fn(free: Tree, _: int) -> Tree:
        return loss_and_gradients(spec, updater, fill(params, free), *rest).gradients

    return {"value_fn": value_fn, "grad_fn": grad_fn}


def _gauges(
    rates: dict[str, jax.Array], suffix: str, norm: jax.Array, clipped: jax.Array
) -> dict[str, Any]:
    gauges = {
        f"norms/gradients{suffix}": norm,
        f"norms/clipped_gradients{suffix}": clipped,
    }
    for group, rate in rates.items():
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


class _Carry(NamedTuple):
    """What the updates of one step hand on. `finite` is false once any has failed."""

    params: Tree
    state: Tree
    optimizer_state: Tree
    finite: jax.Array


class _PhaseReport(NamedTuple):
    loss: jax.Array
    tallies: dict[str, Tally]
    norms: tuple[jax.Array, jax.Array]  # the last gradient's, before and after clipping


def _batches(batch: Batch, count: int) -> list[Batch]:
    """`count` batches from one. Each takes every `count`-th row, so that it stays sharded."""
    if count == 1:
        return [batch]
    require(
        all(jnp.ndim(leaf) and len(leaf) >= count for leaf in jax.tree.leaves(batch)),
        f"A phase repeats {count} times on other rows, so each array of a batch needs as many.",
    )
    return [
        jax.tree.map(lambda x, i=i: x[i::count][: len(x) // count], batch) for i in range(count)
    ]


def _run_phase(
    spec: StepSpec,
    hyper: Hyper,
    updater: Updater,
    held: Tree,
    guard: bool,
    carry: _Carry,
    batches: list[Batch],
    ctx: Context,
) -> tuple[_Carry, _PhaseReport, Aux]:
    """A phase's updates, one for each of `batches`. `held` is the frozen part of the state."""
    found = []
    for repeat, batch in enumerate(batches):
        params, state, optimizer_state, finite = carry
        own = replace(ctx, _position=(*ctx._position, REPEATS + repeat)) if repeat else ctx
        loss, gradients, aux, tallies = loss_and_gradients(spec, updater, params, state, batch, own)
        stepped = updater.step(
            hyper,
            params,
            gradients,
            optimizer_state,
            finite & jnp.isfinite(loss),
            guard,
            value=loss,
            **_objective(spec, updater, params, state, batch, own),
        )
        carry = _Carry(
            stepped.params, fill(aux.state, held), stepped.optimizer_state, stepped.applied
        )
        found.append((loss, tallies))
    if len(found) > 1:
        losses, stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *found)
        loss, tallies = losses.mean(), {name: t.summed() for name, t in stacked.items()}
    return carry, _PhaseReport(loss, tallies, (stepped.norm, stepped.clipped_norm)), aux


def _if_due(
    due: jax.Array, run: Callable[[_Carry], tuple[_Carry, _PhaseReport, Aux]], carry: _Carry
) -> tuple[_Carry, _PhaseReport]:
    """A phase that is not due changes nothing, and adds no rows to its metrics."""
    traced = jax.jit(lambda carry: run(carry)[:2])  # so that the loss is traced once for both uses
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced, carry)[1])
    return jax.lax.cond(due, traced, lambda carry: (carry, nothing), carry)


def train_step(
    spec: StepSpec, hyper: Hyper, train: TrainState, batch: Batch
) -> tuple[TrainState, Report]:
    """One step: each phase in turn on `batch`, a pytree of arrays `[rows, ...]`.

    If a loss, a gradient or the new `algo_state` is not finite, only the counters change.
    """
    updaters = make_updaters(spec, train.params)
    several, batches = len(updaters) > 1, _batches(batch, batches_per_step(spec.phases))
    # An update guards itself. If a later update or `after_update` can still fail, the whole step
    # is undone at the end instead.
    chained = several or len(batches) > 1
    undoes = chained or bool(_inexact_leaves(train.algo_state))
    held = keep(train.state, frozen_state(spec.groups, train.params, train.state))
    params, state, optimizer_states = train.params, train.state, []
    reported: dict[str, dict[str, Tally]] = {}
    gauges: dict[str, Any] = {}
    total_loss = jnp.float32(0)
    # The state freezes after `max_skipped` steps in a row, whenever the host comes to look.
    finite = alive = train.streak < spec.optimization.max_skipped

    for index, (updater, optimizer_state) in enumerate(
        zip(updaters, by_phase(updaters, train.optimizer_state), strict=True)
    ):
        phase, carry = updater.phase, _Carry(params, state, optimizer_state, finite)
        ctx = make_context(train, True, train.step, *([index] if index else []))
        guard = chained or not undoes  # a later update must not start from NaN
        run = functools.partial(
            _run_phase, spec, hyper, updater, held, guard, batches=batches[: phase.repeats], ctx=ctx
        )
        if phase.every == 1:
            carry, report, aux = run(carry)
        else:
            carry, report = _if_due((train.step + 1) % phase.every == 0, run, carry)
        params, state, _, finite = carry
        optimizer_states.append(carry.optimizer_state)
        reported[phase.name] = report.tallies
        total_loss += report.loss
        rates = updater.rates(hyper, optimizer_state)
        gauges |= _gauges(rates, f"/{phase.name}" if several else "", *report.norms)

    tallies = joined(reported)
    if several:
        tallies["loss"] = tally("loss", total_loss, row_count(batches[0]))
    algo_state = train.algo_state
    if spec.after_update is not None:
        algo_state = conform(
            "The result of after_update",
            spec.after_update(params, state, aux, ctx),
            train.algo_state,
            "Return what init_algo_state returned, with new values.",
        )
    # NaN only: an infinity can be meant, as the start of a running minimum is.
    if leaves := _inexact_leaves(algo_state):
        finite &= ~jnp.isnan(global_norm(leaves))  # quicker on a CPU than a test of each value
    ema_params, found = train.ema_params, evaluation_weights(optimizer_states, params)
    if spec.optimization.ema_decay is not None:
        updates = train.step - train.skipped + 1
        ema_params = _moving_average(ema_params, found, spec.optimization.ema_decay, updates)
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


def eval_step(
    phases: Sequence[Phase], weights: TrainState, batch: Batch, first_row: ArrayLike
) -> tuple[dict[str, Tally], dict[str, Collected]]:
    """What `batch`, which starts at `first_row` of its split, adds to each metric."""
    ctx = make_context(weights, False, first_row)
    reported: dict[str, dict[str, Any]] = {}
    total_loss = jnp.float32(0)
    for phase in phases:
        loss, aux = call_loss(phase.loss, weights.params, weights.state, batch, ctx)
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
