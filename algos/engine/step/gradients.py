"""A phase's loss and gradient on one batch, whole or accumulated over micro-batches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..errors import ConfigError, require
from .metrics import Tally, tally_all
from .optimizers import Updater, make_updaters
from .spec import LossFn, StepSpec
from .state import Aux, Context, TrainState, lasting, make_context
from .trees import Batch, Tree, conform, fill, keep, new_containers, row_count, thaw


class Differentiated(NamedTuple):
    loss: jax.Array
    gradients: Tree
    aux: Aux
    tallies: dict[str, Tally]


def require_scalar(loss: Any) -> None:
    require(
        jnp.shape(loss) == () and jnp.issubdtype(jnp.result_type(loss), jnp.floating),
        f"The loss must be a real scalar, but it is {jnp.result_type(loss)} of shape "
        f"{jnp.shape(loss)}. Average it, as in `losses.mean()`.",
    )


def call_loss(
    loss_fn: LossFn, params: Tree, state: Tree, batch: Batch, ctx: Context
) -> tuple[jax.Array, Aux]:
    """Calls a standard loss, checks its result, and fills in the aux's state and weight."""
    own_batch = new_containers(batch)
    try:
        result = loss_fn(params, state, own_batch, replace(ctx))  # the copy counts calls from 0
    except (TypeError, AttributeError) as error:
        error.add_note(
            "The engine calls _loss(params, state, batch, ctx), where batch is a dict. If yours "
            "expects other arguments, it serves only a loop by hand; if not, the cause is above."
        )
        raise
    require(
        isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Aux),
        "On the engine, _loss must return a pair: `return loss, Aux(state, metrics={...})`. "
        f"It returned {jax.tree.map(lambda _: '...', result)!r:.120}.",
    )
    loss, aux = result
    require_scalar(loss)
    require(
        isinstance(aux.metrics, Mapping) and "loss" not in aux.metrics,
        "Aux.metrics must be a dict, and 'loss' is taken: the engine logs the loss itself.",
    )
    weight = row_count(batch) if aux.weight is None else aux.weight
    require(
        jnp.shape(weight) == (),
        f"Aux.weight must be a scalar, such as `mask.sum()`; its shape is {jnp.shape(weight)}.",
    )
    if aux.state is not None and ctx.training:
        fix = "Its first field is the state that `self.apply` returned; pass metrics by keyword."
        require(isinstance(aux.state, Mapping), f"Aux.state is not a dict. {fix}")
        state = conform("Aux.state", lasting(thaw(aux.state)), state, fix)
    return loss, replace(aux, state=state, weight=weight)


def _whole_batch(
    spec: StepSpec, updater: Updater, params: Tree, state: Tree, batch: Batch, ctx: Context
) -> Differentiated:
    def objective(free: Tree, batch: Batch) -> tuple[jax.Array, Aux]:
        with spec.differentiating():
            return call_loss(updater.phase.loss, fill(params, free), state, batch, ctx)

    def tallied(loss: jax.Array, aux: Aux) -> tuple[jax.Array, tuple[Aux, dict[str, Tally]]]:
        tallies = tally_all({**aux.metrics, "loss": loss}, aux.weight)
        return loss, (replace(aux, metrics=_arrays_only(aux.metrics)), tallies)

    free = keep(params, updater.trainable)
    if spec.differentiate is None:
        differentiated = jax.value_and_grad(lambda p: tallied(*objective(p, batch)), has_aux=True)
        (loss, (aux, tallies)), gradients = differentiated(free)
    else:
        value, gradients = _own_gradients(spec.differentiate(objective, free, batch, ctx), free)
        loss, (aux, tallies) = tallied(*value)
    if isinstance(aux.weight, jax.Array):
        # A mean over an empty mask is 0/0. It carries no information, and is no divergence.
        loss, gradients = jax.tree.map(
            lambda x: jnp.where(aux.weight != 0, x, 0), (loss, gradients)
        )
    return Differentiated(loss, gradients, aux, tallies)


def _own_gradients(result: Any, params: Tree) -> tuple[tuple[jax.Array, Aux], Tree]:
    fix = "Return `((loss, aux), gradients)`, as `jax.value_and_grad(loss, has_aux=True)` does."
    match result:
        case ((loss, Aux() as aux), gradients):
            require_scalar(loss)
            return (loss, aux), conform("The gradient from differentiate", gradients, params, fix)
    raise ConfigError(
        f"differentiate returned {jax.tree.map(lambda _: '...', result)!r:.120}. {fix}"
    )


def _arrays_only(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if isinstance(value, jax.Array)}


def loss_and_gradients(
    spec: StepSpec, updater: Updater, params: Tree, state: Tree, batch: Batch, ctx: Context
) -> Differentiated:
    """The gradients hold None for the parameters that the phase does not train."""
    parts = spec.optimization.microbatches
    if parts == 1:
        return _whole_batch(spec, updater, params, state, batch, ctx)
    for leaf in jax.tree.leaves(batch):
        require(
            jnp.ndim(leaf), "microbatches divides a batch by rows, and this one holds a scalar."
        )
        fitting = max(len(leaf) // parts, 1) * parts
        require(
            len(leaf) % parts == 0,
            f"A batch of {len(leaf)} rows cannot be split into {parts} microbatches; use a "
            f"batch_size of {fitting} or {fitting + parts}, or fewer microbatches.",
        )

    def accumulate(carry: Any, piece: Any) -> tuple[Any, Any]:
        (state, total), (index, rows) = carry, piece
        own_ctx = replace(ctx, _position=(*ctx._position, index))
        found = _whole_batch(spec, updater, params, state, rows, own_ctx)
        weight = jnp.asarray(found.aux.weight, jnp.float32)
        total = jax.tree.map(lambda t, g: t + (weight * g).astype(t.dtype), total, found.gradients)
        handed_on = (found.aux.metrics, found.aux.extras)
        return (found.aux.state, total), (found.loss, weight, found.tallies, handed_on)

    # Slices stay sharded by row. A reshape would shard the parts instead, and several devices
    # would then compute the same rows.
    pieces = jax.tree.map(lambda x: jnp.stack(jnp.split(x, parts)), batch)
    zeros = jax.tree.map(jnp.zeros_like, keep(params, updater.trainable))
    (new_state, total), (losses, weights, tallies, handed_on) = jax.lax.scan(
        accumulate, (state, zeros), (jnp.arange(parts), pieces)
    )
    weight = weights.sum()
    divisor = jnp.where(weight != 0, weight, 1)

    def whole_shapes() -> Any:
        aux = call_loss(updater.phase.loss, params, state, batch, ctx)[1]
        return _arrays_only(aux.metrics), aux.extras

    def join(stacked: jax.Array, whole: Any) -> jax.Array:
        """Rows are concatenated. Of the rest, integers are counts, and floats are means."""
        grown = [axis for axis, size in enumerate(whole.shape) if size != stacked.shape[axis + 1]]
        require(
            len(grown) < 2,
            f"An extra of shape {whole.shape} relates rows to each other, so microbatches cannot "
            "put it together. Pass what it is computed from instead.",
        )
        if grown:
            return jnp.concatenate(list(stacked), grown[0])
        if jnp.issubdtype(whole.dtype, jnp.integer):
            return stacked.sum(0, dtype=whole.dtype)
        shares = (weights / divisor).reshape(-1, *(1,) * whole.ndim)
        return jnp.where(shares != 0, shares * stacked, 0).sum(0).astype(whole.dtype)

    if jax.tree.leaves(handed_on):
        handed_on = jax.tree.map(join, handed_on, jax.eval_shape(whole_shapes))
    return Differentiated(
        (losses * weights).sum() / divisor,
        jax.tree.map(lambda t: (t / divisor).astype(t.dtype), total),
        Aux(new_state, handed_on[0], weight, handed_on[1]),
        {name: stacked.summed() for name, stacked in tallies.items()},
    )


def phase_gradients(
    spec: StepSpec, train: TrainState, batch: Batch
) -> list[tuple[jax.Array, Tree]]:
    """Each phase's loss and gradients, all at the weights of `train`."""
    ctx = make_context(train, True, train.step)
    return [
        loss_and_gradients(spec, updater, train.params, train.state, batch, ctx)[:2]
        for updater in make_updaters(spec, train.params)
    ]
