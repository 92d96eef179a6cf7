"""Making a copied output layer answer in this run's terms: its classes, units and class weights.

Parameters come and go as `Adapter.turned` gives them, with a layer's outputs along the last axis.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.errors import listed, require
from ...engine.step.trees import Tree, named_leaves, shapes, to_host
from ...tasks.task import Task
from .probes import REGARDLESS, Probe, Weights, map_paths, outputs_agree

Affine = tuple[np.ndarray | float, np.ndarray]  # a scale and a shift for each output


def _output_layer(
    forward: Callable[[Weights], jax.Array],
    weights: Weights,
    move: Callable[[jax.Array], jax.Array],
) -> list[str]:
    """The output layer's paths, found as the layer where `move` on weights moves the output too."""
    width, layers = jax.eval_shape(forward, weights).shape[-1:], dict[str, list[str]]()
    for path, leaf in named_leaves(weights[0]).items():
        if leaf.shape[-1:] == width:
            layers.setdefault(path.rpartition("/")[0], []).append(path)
    random = np.random.default_rng(0)
    for paths in layers.values():
        # The layer gets random weights, since zeros would pass the test under any `move`.
        params = map_paths(
            weights[0], paths, lambda _, a: random.normal(size=a.shape).astype(a.dtype)
        )
        before = forward((params, weights[1]))
        after = forward((map_paths(params, paths, lambda _, leaf: move(leaf)), weights[1]))
        if outputs_agree(after, move(before)) and not outputs_agree(after, before):
            return paths
    return []


def reorder_classes(
    probe: Probe, new: Weights, loaded: list[str], theirs: Sequence[str], ours: Sequence[str]
) -> tuple[Tree, list[str]]:
    """The parameters with each class's column moved to its new place, and the paths that moved."""
    widths = {(len(ours),), (1,)} if len(ours) == 2 else {(len(ours),)}
    at_risk = [p for p, s in shapes(new[0]).items() if s[-1:] in widths and p in loaded]
    if tuple(theirs) == tuple(ours) or len(theirs) != len(ours) or not at_risk:
        return new[0], []
    forward = probe.turned_forward()
    width = getattr(jax.eval_shape(forward, new), "shape", ())[-1:]
    if width not in widths:  # the model's output is no score for each class
        return new[0], []
    one_logit = width == (1,)
    head = _output_layer(forward, new, lambda a: -a if one_logit else jnp.roll(a, 1, -1))
    require(
        head,
        f"The source's classes are {listed(theirs)}, and these are {listed(ours)}, but no "
        f"one layer gives their scores. Leave out those that do with match=. {REGARDLESS}",
    )
    fresh = named_leaves(probe.adapter.turned(probe.algo.params))
    places = np.array([theirs.index(label) if label in theirs else -1 for label in ours])

    def moved(path: str, leaf: jax.Array) -> jax.Array:
        if one_logit:
            return -leaf if places.tolist() == [1, 0] else fresh[path]
        return jnp.where(places >= 0, leaf[..., places], fresh[path])

    paths = [path for path in head if path in loaded]
    return map_paths(new[0], paths, moved), paths


def _change_of_units(probe: Probe, new: Weights, old: Task, now: Task) -> Affine | None:
    """From `old` to `now` units. None if unconverted outputs fit better, as for a new quantity."""
    scale = np.ravel(old.spread / now.spread)
    shift = np.ravel((old.center - now.center) / now.spread)
    if (scale == 1).all() and not shift.any():
        return None
    batch = next(probe.training_batches())
    truth = (to_host(batch["target"]) - now.center) / now.spread
    truth = truth.reshape(len(truth), -1)
    outputs = to_host(probe.turned_forward(probe.inputs_of(batch))(new)).reshape(truth.shape)
    errors = [np.nansum(np.square(values - truth)) for values in (outputs * scale + shift, outputs)]
    return (scale, shift) if errors[0] < errors[1] or np.isnan(truth).all() else None


def _change_of_weights(old: Task, now: Task, width: int) -> Affine | None:
    """Class weights multiply the odds that a model learns, and so shift its logits."""
    was, weights = (np.asarray(task.class_weights or 1.0) for task in (old, now))
    if old.class_weights == now.class_weights or not (was.all() and weights.all()):
        return None
    if old.sigmoid or now.sigmoid:  # under a sigmoid for each class, no shift has that effect
        return None
    shift = np.log(weights / was)
    return 1.0, np.diff(shift) if width == 1 else shift


def convert_outputs(probe: Probe, new: Weights, old: Task, now: Task) -> tuple[Tree, list[str]]:
    """Parameters that predict under `now` what `new` did under `old`, and the changed paths."""
    if (old.kind, old.target_shape) != (now.kind, now.target_shape):
        return new[0], []
    forward = probe.turned_forward()
    shape = jax.eval_shape(forward, new).shape
    if now.kind == "regression":
        change = _change_of_units(probe, new, old, now)
    else:
        change = _change_of_weights(old, now, shape[-1] if len(shape) > 1 else 1)
    if change is None or len(shape) != 2:
        return new[0], []
    scale, shift = change

    def moved(_: str, leaf: jax.Array) -> jax.Array:
        return (leaf * scale + (shift if leaf.ndim == 1 else 0)).astype(leaf.dtype)

    head = _output_layer(forward, new, lambda a: -2 * a)  # this passes no activation unchanged
    params = map_paths(new[0], head, moved)
    if outputs_agree(forward((params, new[1])), forward(new) * scale + shift):
        return params, head
    return new[0], []
