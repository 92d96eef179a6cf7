"""Making a copied output layer answer in this run's terms: its classes, units and class weights."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ..engine.devices.state_holder import Weights
from ..engine.errors import listed, require
from ..engine.step.trees import Tree, named_leaves, shapes, to_host
from ..tasks.task import Task
from . import probes

if TYPE_CHECKING:
    from ..base import TrainingAlgo

REGARDLESS = "To copy the weights regardless, pass (source.params, source.state)."


def by_class(
    algo: "TrainingAlgo", new: Weights, loaded: list[str], theirs: Any, ours: Any
) -> tuple[Tree, list[str]]:
    """The parameters with each class's column moved to its new place, and the paths that moved."""
    widths = {(len(ours),), (1,)} if len(ours) == 2 else {(len(ours),)}
    at_risk = [p for p, s in shapes(new[0]).items() if s[-1:] in widths and p in loaded]
    if tuple(theirs) == tuple(ours) or len(theirs) != len(ours) or not at_risk:
        return new[0], []
    run = probes.forward(algo._adapter, probes.first_inputs(algo))
    width = getattr(jax.eval_shape(run, new), "shape", ())[-1:]
    if width not in widths:  # it scores no classes
        return new[0], []
    one_logit = width == (1,)
    head = probes.output_layer(run, new, lambda a: -a if one_logit else jnp.roll(a, 1, -1))
    require(
        head,
        f"The source's classes are {listed(theirs)}, and these are {listed(ours)}, but no "
        f"one layer gives their scores. Leave out those that do with match=. {REGARDLESS}",
    )
    fresh = named_leaves(algo.params)
    places = np.array([theirs.index(label) if label in theirs else -1 for label in ours])

    def moved(path: str, leaf: jax.Array) -> jax.Array:
        if one_logit:
            return -leaf if places.tolist() == [1, 0] else fresh[path]
        return jnp.where(places >= 0, leaf[..., places], fresh[path])

    paths = [path for path in head if path in loaded]
    return probes.changed(new[0], paths, moved), paths


def _change_of_units(algo: "TrainingAlgo", new: Weights, old: Task, now: Task) -> Any:
    """None for another quantity than the source's, which the unconverted outputs fit better."""
    scale, shift = (
        np.ravel(old.spread / now.spread),
        np.ravel((old.center - now.center) / now.spread),
    )
    if (scale == 1).all() and not shift.any():
        return None
    batch = next(probes.training_batches(algo))
    truth = (to_host(batch["target"]) - now.center) / now.spread
    truth = truth.reshape(len(truth), -1)
    outputs = probes.forward(algo._adapter, probes.inputs_of(algo, batch))(new)
    outputs = to_host(outputs).reshape(truth.shape)
    errors = [np.square(values - truth).mean() for values in (outputs * scale + shift, outputs)]
    return (scale, shift) if errors[0] < errors[1] else None


def _change_of_weights(old: Task, now: Task, width: int) -> Any:
    """Class weights multiply the odds that a model learns."""
    was, weights = (np.asarray(task.class_weights or 1.0) for task in (old, now))
    if old.class_weights == now.class_weights or not (was.all() and weights.all()):
        return None
    if old.sigmoid or now.sigmoid:  # there the change is no shift
        return None
    shift = np.log(weights / was)
    return 1.0, np.diff(shift) if width == 1 else shift


def converted(algo: "TrainingAlgo", new: Weights, old: Task, now: Task) -> tuple[Tree, list[str]]:
    """For a whole copied model: parameters that predict under `now` what it did under `old`."""
    if (old.kind, old.target_shape) != (now.kind, now.target_shape):
        return new[0], []
    run = probes.forward(algo._adapter, probes.first_inputs(algo))
    shape = jax.eval_shape(run, new).shape
    if now.kind == "regression":
        change = _change_of_units(algo, new, old, now)
    else:
        change = _change_of_weights(old, now, shape[-1] if len(shape) > 1 else 1)
    if change is None or len(shape) != 2:
        return new[0], []
    scale, shift = change

    def moved(_: str, leaf: jax.Array) -> jax.Array:
        return (leaf * scale + (shift if leaf.ndim == 1 else 0)).astype(leaf.dtype)

    head = probes.output_layer(run, new, lambda a: -2 * a)  # no activation passes that on
    params = probes.changed(new[0], head, moved)
    if probes.agree(run((params, new[1])), run(new) * scale + shift):
        return params, head
    return new[0], []
