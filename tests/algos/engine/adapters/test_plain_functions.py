"""`model=None`: parameters of any structure, and a loss of plain functions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from support import assert_close, assert_same

from trainalgo.algos import Aux, ConfigError, TrainingAlgo, load_run

W = np.arange(3, dtype=np.float32)


class Layer(NamedTuple):
    weight: Any
    bias: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Head:
    weight: Any


class Shrinking(TrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(params)) / 2, Aux()

    def run(self):
        return self.fit()


def shrinking(params, logdir=None, steps=2):
    return Shrinking(
        logdir, None, None, None, None, 0.5, params=params, steps=steps, optimizer="sgd"
    )


@pytest.mark.parametrize("params", [W, [(W, 1.0), (), (2 * W, None), {3: W, 10: [3 * W]}]])
def test_any_pytree_trains_resumes_and_loads_in_its_own_structure(tmp_path, params):
    shrinking(params, tmp_path, steps=1).run()
    trained, _ = shrinking(params, tmp_path).run()
    loaded = load_run(tmp_path).params
    assert jax.tree.structure(trained) == jax.tree.structure(loaded) == jax.tree.structure(params)
    assert_close(trained, jax.tree.map(lambda leaf: leaf / 4, params))
    assert_same(loaded, trained)


def test_records_load_as_named_tuples_and_start_another_run(tmp_path):
    params = (Layer(W, 1.0), Head(2 * W))
    result = shrinking(params, tmp_path).run()
    layer, head = load_run(tmp_path).params
    assert_close([layer.weight, layer.bias, head.weight], [W / 4, 0.25, W / 2])
    for source in (tmp_path, result, result[0]):
        algo = shrinking(params)
        algo.warm_start(source)
        assert_same(algo.params, result[0])


def test_leaves_that_could_not_train_are_refused():
    with pytest.raises(ConfigError, match=r"0 at 1, and integers are not trained\. Write 0\.0"):
        shrinking((W, 0))
    with pytest.raises(ConfigError, match="at activation, which is no array"):
        shrinking({"weight": W, "activation": abs})
