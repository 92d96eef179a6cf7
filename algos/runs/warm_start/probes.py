"""`Probe`: learning about weights by applying the model to a few training rows."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.data.loaders.whole import WholeBatches
from trainalgo.data.nesting import nested
from trainalgo.data.split import Split

from ...engine.adapters.base import Adapter
from ...engine.algorithm.interface import Algorithm
from ...engine.devices.array_feeds import to_device
from ...engine.devices.initialization import first_rows
from ...engine.step.state import Context, seeded_rngs
from ...engine.step.trees import Batch, Tree, named_leaves, path_name, row_count, to_host
from ..forward import compile_forward

REGARDLESS = "To copy the weights regardless, pass (source.params, source.state)."
PROBED_ROWS, MEASURED_ROWS = 4, 2048
Weights = tuple[Tree, Tree]  # (params, state)
Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # the model's arguments, by position and by name


class Probe:
    """Applies an algorithm's model, with any weights, to its first training rows."""

    def __init__(self, algo: Algorithm) -> None:
        self.algo, self.adapter = algo, algo._adapter

    def inputs_of(self, batch: Batch) -> Inputs:
        args = tuple(self.algo.model_inputs(batch))
        return args, self.algo.sequence_inputs(batch) if len(args) == 1 else {}

    @functools.cached_property
    def inputs(self) -> Inputs:
        return self.inputs_of(first_rows(self.algo, PROBED_ROWS))

    def training_batches(self) -> Iterator[Batch]:
        """The batches of about the first `MEASURED_ROWS` rows. Training is not affected."""
        split, size = self.algo.fed_split("train"), self.algo.batch_size
        if isinstance(split, WholeBatches):
            some: Iterator[Any] = itertools.islice(split.batches(1), -(-MEASURED_ROWS // size))
            yield from (jax.device_put(batch.tree) for batch in some)
        elif not Split.of(split).seekable:  # slicing a stream leaves its position as it is
            rows = {name: column[: max(MEASURED_ROWS, size)] for name, column in split.items()}
            for start in range(0, max(row_count(rows) - size, 0) + 1, size):
                yield nested(to_device({name: a[start : start + size] for name, a in rows.items()}))
        else:
            yield from self.algo.first_batches(-(-MEASURED_ROWS // size))

    def forward(
        self, inputs: Inputs | None = None, adapter: Adapter | None = None
    ) -> Callable[[Weights], Tree]:
        """A function from weights to the output in evaluation mode."""
        (args, named), forward = inputs or self.inputs, compile_forward(adapter or self.adapter)
        return lambda weights: forward(*weights, *args, **named)

    def turned_forward(self, inputs: Inputs | None = None) -> Callable[[Weights], Tree]:
        """`forward`, for parameters that have been through `Adapter.turned`."""
        forward = self.forward(inputs)
        return lambda weights: forward((self.adapter.turned(weights[0]), weights[1]))

    def jaxpr(self) -> Any:
        """The model in evaluation mode. Its variables are the weights, and then the inputs."""

        def apply(weights: Weights, inputs: Inputs) -> Tree:
            ctx = Context(False, jnp.int32(0), None, seeded_rngs(0), (0,))
            return self.adapter.apply(*weights, ctx, *inputs)

        return jax.make_jaxpr(apply)((self.algo.params, self.algo.state), self.inputs).jaxpr

    def first_parameter(self) -> str | None:
        """The path of the parameter that the inputs meet first."""
        jaxpr, weights = self.jaxpr(), (self.algo.params, self.algo.state)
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


def map_paths(tree: Tree, paths: Collection[str], change: Callable[[str, Any], Any]) -> Tree:
    """`tree` with `change(path, leaf)` in place of the leaves at `paths`."""
    return jax.tree.map_with_path(
        lambda p, leaf: change(path_name(p), leaf) if path_name(p) in paths else leaf, tree
    )


def outputs_agree(a: Tree, b: Tree) -> bool:
    return all(
        x.shape == y.shape and np.allclose(x, y, 1e-3, 1e-3 * abs(y).max(), equal_nan=True)
        for x, y in zip(*(map(to_host, jax.tree.leaves(t)) for t in (a, b)), strict=True)
    )
