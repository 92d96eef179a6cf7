"""What applying a model to a few training rows shows about its weights."""

from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.data.loaders.streams import Stream

from ..engine.adapters.base import Adapter
from ..engine.adapters.layers import STATISTICS
from ..engine.devices.array_feeds import to_device
from ..engine.devices.state_holder import Weights
from ..engine.step.state import Context, seeded_rngs
from ..engine.step.trees import Batch, Tree, named_leaves, path_name, row_count, to_host

if TYPE_CHECKING:
    from ..base import TrainingAlgo

ROWS, STATISTICS_ROWS = 4, 2048
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def changed(tree: Tree, paths: Collection[str], change: Callable[[str, Any], Any]) -> Tree:
    """`tree` with `change(path, leaf)` in place of the leaves at `paths`."""
    return jax.tree.map_with_path(
        lambda p, leaf: change(path_name(p), leaf) if path_name(p) in paths else leaf, tree
    )


def inputs_of(algo: "TrainingAlgo", batch: Batch) -> Inputs:
    args = tuple(algo.model_inputs(batch))
    return args, algo.sequence_inputs(batch) if len(args) == 1 else {}


def first_inputs(algo: "TrainingAlgo") -> Inputs:
    return inputs_of(algo, to_device({k: a[:ROWS] for k, a in algo.fed_split("train").items()}))


def _apply(adapter: Adapter, weights: Weights, inputs: Inputs, training: bool, index: Any) -> Any:
    ctx = Context(training, jnp.int32(0), None, seeded_rngs(0), (index,))
    return adapter.apply(*weights, ctx, *inputs)


def forward(adapter: Adapter, inputs: Inputs) -> Callable[[Weights], Any]:
    """From weights to the output in evaluation mode."""
    return jax.jit(lambda weights: _apply(adapter, weights, inputs, False, 0)[0])


def agree(a: Tree, b: Tree) -> bool:
    return all(
        x.shape == y.shape and np.allclose(x, y, 1e-3, 1e-3 * abs(y).max(), equal_nan=True)
        for x, y in zip(*(map(to_host, jax.tree.leaves(t)) for t in (a, b)), strict=True)
    )


def first_parameter(adapter: Adapter, weights: Weights, inputs: Inputs) -> str | None:
    """The path of the parameter that the inputs meet first."""
    jaxpr = jax.make_jaxpr(lambda w, x: _apply(adapter, w, x, False, 0))(weights, inputs).jaxpr
    origins = dict(zip(map(id, jaxpr.invars), named_leaves(weights[0]), strict=False))
    reached = set(map(id, jaxpr.invars[len(jax.tree.leaves(weights)) :]))
    for equation in jaxpr.eqns:
        given = list(map(id, equation.invars))
        origin = next((origins[v] for v in given if v in origins), None)
        if not reached.isdisjoint(given):
            if origin:
                return origin
            reached.update(map(id, equation.outvars))
        elif origin:
            origins |= dict.fromkeys(map(id, equation.outvars), origin)
    return None


def output_layer(
    run: Callable[[Weights], Any], weights: Weights, move: Callable[[Any], Any]
) -> list[str]:
    """The leaves of the layer on which `move`, such as swapping columns, moves the output alike."""
    width, layers = jax.eval_shape(run, weights).shape[-1:], dict[str, list[str]]()
    for path, leaf in named_leaves(weights[0]).items():
        if leaf.shape[-1:] == width:
            layers.setdefault(path.rpartition("/")[0], []).append(path)
    random = np.random.default_rng(0)
    for paths in layers.values():
        # At random, since a layer of zeros would pass whatever it is.
        params = changed(
            weights[0], paths, lambda _, a: random.normal(size=a.shape).astype(a.dtype)
        )
        before = run((params, weights[1]))
        after = run((changed(params, paths, lambda _, leaf: move(leaf)), weights[1]))
        if agree(after, move(before)) and not agree(after, before):
            return paths
    return []


def training_batches(algo: "TrainingAlgo") -> Iterator[Batch]:
    split, size = algo.fed_split("train"), algo.batch_size
    if isinstance(split, Stream):  # its first rows, which leaves its place as it is
        rows = {name: column[: max(STATISTICS_ROWS, size)] for name, column in split.items()}
        for start in range(0, max(row_count(rows) - size, 0) + 1, size):
            yield to_device({name: array[start : start + size] for name, array in rows.items()})
    else:
        yield from algo.first_batches(-(-STATISTICS_ROWS // size))


def batch_statistics(algo: "TrainingAlgo", weights: Weights, paths: list[str]) -> dict[str, Any]:
    """The running statistics at `paths`, averaged over batches; NaN if never updated."""
    params, state = weights

    @jax.jit
    def measure(params: Tree, inputs: Inputs, index: Any) -> dict[str, jax.Array]:
        def updated(start: int) -> dict[str, jax.Array]:
            held = changed(state[STATISTICS], paths, lambda _, leaf: jnp.full_like(leaf, start))
            new = _apply(algo._adapter, (params, state | {STATISTICS: held}), inputs, True, index)
            return named_leaves(new[1][STATISTICS])

        # new = momentum * old + (1 - momentum) * batch, so two starts reveal the momentum. The
        # second is large, or rounding beside a large variance would hide it.
        far = 2**30
        low, high = updated(0), updated(far)
        return {path: low[path] / (1 - (high[path] - low[path]) / far) for path in paths}

    batches = enumerate(training_batches(algo))
    found = [measure(params, inputs_of(algo, batch), index) for index, batch in batches]
    return {path: np.mean([to_host(one[path]) for one in found], 0) for path in paths}
