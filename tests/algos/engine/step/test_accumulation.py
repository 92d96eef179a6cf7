"""Micro-batches give the update of the whole batch."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Regression, assert_close, make

from trainalgo.algos import Aux, ConfigError, Mean, Optimization
from trainalgo.data import Dataset

SGD = {"optimizer": "sgd", "learning_rate": 0.1}


def both(kind, parts, **options):
    optimizations = (Optimization(), Optimization(microbatches=parts))
    algos = [make(kind, optimization=chosen, **SGD, **options) for chosen in optimizations]
    assert_close(*(algo.run() for algo in algos))
    np.testing.assert_allclose(algos[0].history, algos[1].history, rtol=1e-4)
    return algos


@pytest.mark.parametrize("model", [None, nnx.Linear(4, 1, rngs=nnx.Rngs(0))], ids=["linen", "nnx"])
def test_a_per_example_loss(model):
    both(Regression, 4, model=model)


class PerToken(Regression):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        errors, mask = (out[..., 0] - 1) ** 2, batch["padding_mask"]
        loss = (errors * mask).sum() / mask.sum()  # 0/0 for an empty mask
        return loss, Aux(state, {"error": Mean(errors, mask), "twice": 2 * loss}, weight=mask.sum())


def tokens(lengths):
    features = np.random.default_rng(0).standard_normal((len(lengths), 6, 2))
    return Dataset({"features": features, "padding_mask": np.arange(6) < np.c_[lengths]})


@pytest.mark.parametrize("parts", [2, 8])
def test_a_per_token_loss_with_unequal_and_empty_masks(parts):
    data = tokens([6, 0, 0, 1, 0, 3, 0, 0])
    kernel = make(PerToken, data=data).params["kernel"]
    _, split = both(PerToken, parts, data=data, batch_size=8)
    real = data["train"]["features"][data["train"]["padding_mask"]]
    assert split.history["train/loss"][0] == pytest.approx(((real @ kernel - 1) ** 2).mean())
    assert split.skipped_steps == 0


@pytest.mark.filterwarnings("ignore:The gradient")
def test_a_batch_with_no_tokens_at_all_is_no_divergence():
    _, split = both(PerToken, 2, data=tokens([0, 0]), batch_size=2)
    assert split.skipped_steps == 0


def test_after_update_runs_once_and_sees_the_whole_batch():
    class Centres(Regression):
        def init_algo_state(self, params, key):
            return {"calls": 0, "rows": jnp.zeros((16, 4)), "centre": jnp.zeros(4), "count": 0}

        def after_update(self, algo_state, params, aux):
            return {"calls": algo_state["calls"] + 1, **aux.extras}

        def _loss(self, params, state, batch, ctx):
            x = batch["features"]  # a micro-batch has as many rows as the centre has entries
            return params["bias"].sum(), Aux(
                extras={"rows": x, "centre": x.mean(0), "count": (x > 0).sum()}
            )

    whole, split = both(Centres, 4)
    assert_close(split.algo_state, whole.algo_state)
    assert split.algo_state["calls"] == 8


def test_batch_norm_and_dropout_run_on_each_part(net):
    algo = make(model=net(), steps=1, optimization=Optimization(microbatches=2))
    first, second = jnp.split(next(algo.batches())["features"] @ algo.params["hidden"]["kernel"], 2)
    mean = algo.run()[1]["batch_stats"]["bn"]["mean"]
    assert_close(mean, 0.09 * first.mean(0) + 0.1 * second.mean(0))


def test_parts_must_divide_the_batch():
    with pytest.raises(ConfigError, match="use a batch_size of 15 or 18"):
        make(optimization=Optimization(microbatches=3)).run()
