"""The heads and losses that several methods share."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainalgo.models import MLP

from ..engine.step.state import Context
from ..engine.step.trees import Batch, Tree, l2_normalize
from .base import PretextTrainingAlgo
from .corruption import Scalar


def mlp_head(width: int, outputs: int, name: str | None = None) -> nn.Module:
    return MLP(outputs, hidden=(width,), norm="batch", name=name)


def cosines(a: jax.Array, b: jax.Array) -> jax.Array:
    """The cosine similarities `[n, m]` of the rows of `a`, `[n, width]`, and `b`, `[m, width]`."""
    return l2_normalize(a) @ l2_normalize(b).T


def cross_entropy(truth: jax.Array, logits: jax.Array) -> jax.Array:
    """The mean over rows, for probabilities and logits `[batch, classes]`."""
    return -(truth * jax.nn.log_softmax(logits)).sum(-1).mean()


def follow(teacher: Tree, student: Tree, momentum: Scalar) -> Tree:
    """The teacher's parameters after one step of an exponential moving average."""
    return jax.tree.map(lambda old, new: momentum * old + (1 - momentum) * new, teacher, student)


def apply_to_each(
    algo: PretextTrainingAlgo, params: Tree, state: Tree, ctx: Context, views: list[Batch]
) -> tuple[list[Tree], Tree]:
    """One call for each view, so that batch norm does not mix their statistics."""
    outputs = []
    for view in views:
        named = algo.sequence_inputs(view)
        output, state = algo.apply(params, state, ctx, view["features"], **named)
        outputs.append(output)
    return outputs, state


def as_rows(x: jax.Array) -> jax.Array:
    """`x` flattened to floats `[batch, features]`."""
    return jnp.asarray(x, float).reshape(len(x), -1)
