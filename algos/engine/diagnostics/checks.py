"""`algo.check()`: looking for the usual mistakes on one small batch."""

import inspect
import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..algorithm.interface import Algorithm
from ..algorithm.step_spec import gradients_of, phases_of
from ..errors import ConfigError, listed
from ..run_state import RunState
from ..step.gradients import call_loss
from ..step.metrics import Mean
from ..step.state import Context, TrainState, make_context
from ..step.step import joined
from ..step.trees import Batch, Tree, fill, keep, named_leaves, row_count, same_leaves, to_host
from ..tracing.programs import ProgramCache
from .non_finite import non_finite_leaves

ROWS = 8
STEPS = 300
RATES = (1e-2, 1e-3)
# Layers behind one that starts at zero get their first gradient some steps in.
STEPS_FOR_GRADIENTS = 5


@dataclass
class CheckReport:
    """What `check` found. `problems` maps the name of each failed check to its finding."""

    problems: dict[str, str] = field(default_factory=dict)
    passed: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def _add(self, name: str, failed: object, finding: str) -> None:
        if failed:
            self.problems[name] = finding
        else:
            self.passed.append(name)

    def __repr__(self) -> str:
        lines = [f"ok       {name}" for name in self.passed]
        return "\n".join(lines + [f"PROBLEM  {name}: {p}" for name, p in self.problems.items()])


def _call_losses(
    algo: Algorithm, train: TrainState, batch: Batch, ctx: Context
) -> tuple[dict[str, Any], list[tuple[Any, Tree]]]:
    """Each phase's `Aux` by name, and the `(output, state)` of each call of the model."""
    calls: list[tuple[Any, Tree]] = []
    arguments = (train.params, train.state, batch, ctx)
    with algo._adapter.spying(calls):
        auxes = {phase.name: call_loss(phase.loss, *arguments)[1] for phase in phases_of(algo)}
    return auxes, calls


def _per_example(algo: Algorithm, weights: TrainState, batch: Batch) -> dict[str, jax.Array]:
    """Whatever evaluation computes row by row: the model's outputs, and per-example metrics."""
    auxes, calls = _call_losses(algo, weights, batch, make_context(weights, False, 0))
    metrics = joined({phase: aux.metrics for phase, aux in auxes.items()})
    values = {
        f"the metric {n!r}": m.values if isinstance(m, Mean) else m for n, m in metrics.items()
    }
    outputs = named_leaves([output for output, _ in calls])
    values |= {f"the model's output {path}": x for path, x in outputs.items()}
    rows = row_count(batch)
    return {name: x for name, x in values.items() if getattr(x, "shape", ())[:1] == (rows,)}


def _leaks(programs: ProgramCache, weights: TrainState, batch: Batch) -> list[str]:
    """The outputs for one row that change when all the other rows are replaced by copies of it."""
    leaking = set()
    original = programs.call(_per_example, weights, batch)
    for row in (0, row_count(batch) - 1):
        copies = jax.tree.map(lambda a, row=row: np.broadcast_to(a[row], a.shape), batch)
        for name, values in programs.call(_per_example, weights, copies).items():
            a, b = to_host(values)[row], to_host(original[name])[row]
            if not np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True):
                leaking.add(name.removesuffix(" 0"))
    return sorted(leaking)


def _dropped_state(algo: Algorithm, train: TrainState, batch: Batch) -> list[str]:
    """Collections that the model updates, and that no loss hands back."""
    dropped: set[str] = set()

    def trace(train: TrainState, batch: Batch) -> None:
        old = train.state
        auxes, calls = _call_losses(algo, train, batch, make_context(train, True, train.step))
        for name, leaves in old.items():
            updated = any(not same_leaves(leaves, new.get(name, leaves)) for _, new in calls)
            if updated and all(same_leaves(leaves, aux.state[name]) for aux in auxes.values()):
                dropped.add(name)

    jax.eval_shape(trace, train, batch)
    return sorted(dropped)


def _adam_step(
    algo: Algorithm, train: TrainState, batch: Batch, moments: Tree, rate: float
) -> tuple[TrainState, Tree, jax.Array, dict[str, jax.Array]]:
    """One step of plain Adam with fixed keys, so that warm-up and noise cannot hide a fault.

    Also returns the loss, and whether each parameter got a gradient.
    """
    results = gradients_of(algo, train, batch)
    gradients = jax.tree.map(jnp.zeros_like, train.params)
    reached: dict[str, jax.Array] = {}
    for _, own in results:
        gradients = fill(gradients, jax.tree.map(jnp.conj, own))
        reached |= {name: jnp.any(leaf != 0) for name, leaf in named_leaves(own).items()}
    updates, moments = optax.adam(rate).update(gradients, moments)
    inexact = jax.tree.map(lambda x: jnp.issubdtype(x.dtype, jnp.inexact), train.params)
    moved = optax.apply_updates(keep(train.params, inexact), keep(updates, inexact))
    loss = jnp.stack([loss for loss, _ in results]).sum()
    return replace(train, params=fill(train.params, moved)), moments, loss, reached


def run_checks(algo: Algorithm, run: RunState, programs: ProgramCache) -> CheckReport:
    parts = algo.optimization.microbatches
    rows = math.ceil(ROWS / parts) * parts
    is_whole = run.feed().shapes_vary  # such a batch cannot be taken apart by rows
    batch = jax.tree.map(
        lambda x: to_host(x) if is_whole else to_host(x)[:rows], run.feed().batch(0)
    )
    start = replace(run.train.complete(), optimizer_state=None, ema_params=None)
    try:
        inspect.signature(algo._loss).bind(*range(4))
    except TypeError:
        raise ConfigError("check() needs the signature _loss(params, state, batch, ctx).") from None
    try:
        results = programs.call(gradients_of, start, batch)
    except ConfigError as error:
        return CheckReport({"loss": str(error)})
    if broken := non_finite_leaves(results):  # named "phase/0" or "phase/1/parameter"
        where = listed(
            name.split("/", 2)[2] if name.count("/") > 1 else "the loss" for name in broken
        )
        finding = f"not finite: {where}. Execution(debug=True) finds the operation."
        return CheckReport({"loss": finding})
    report = CheckReport(passed=["loss"])

    first = lowest = float(sum(loss for loss, _ in results))
    goal = first - abs(first) / 2
    reached: dict[str, bool] = {}
    for rate in RATES:
        train, moments = start, optax.adam(rate).init(start.params)
        for step in range(STEPS):
            train, moments, loss, now = programs.call(_adam_step, train, batch, moments, rate)
            lowest = min(lowest, float(loss))
            reached = {name: reached.get(name, False) or bool(now[name]) for name in now}
            # Phases may be adversaries, whose losses are not meant to fall.
            if step >= STEPS_FOR_GRADIENTS and (lowest <= goal or len(results) > 1):
                break
        if lowest <= goal or len(results) > 1:
            break

    dead = [name for name, got_one in reached.items() if not got_one]
    report._add(
        "gradients",
        dead,
        f"none reaches {listed(dead)}. Look for an unused layer, stop_gradient or argmax; freeze "
        "what is meant to stay.",
    )
    dropped = _dropped_state(algo, start, batch)
    report._add(
        "state",
        dropped,
        f"the model updates {listed(dropped)}, but Aux does not get the state that apply returned.",
    )
    if not is_whole:
        own = {name: rows for name, rows in batch.items() if name not in algo.side_batches}
        leaking = _leaks(programs, run.weights(), own)
        report._add(
            "independent examples",
            leaking,
            f"in evaluation, {listed(leaking)} for one example depends on the other examples in "
            "its batch. Look for batch norm left in training mode, or a mean, softmax or reshape "
            "over the batch axis.",
        )
    if len(results) == 1:
        report._add(
            "overfitting",
            lowest > goal,
            f"on one batch of {row_count(batch)} rows, {STEPS} steps of Adam took the loss only "
            f"from {first:.4g} to {lowest:.4g}. Unless that is its floor, look for mismatched "
            "shapes that broadcast, a softmax applied twice, or inputs that are ignored.",
        )
    return report
