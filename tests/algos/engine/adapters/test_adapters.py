"""Linen and NNX models: modes, collections, random streams and precision."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import LinenNet, NNXNet, Regression, assert_close, assert_same, differ, make

from trainalgo.algos import Aux, ConfigError, Group, Optimization
from trainalgo.algos.engine.tracing.jaxprs import equations

X = np.random.default_rng(1).standard_normal((5, 4)).astype(np.float32)


def test_evaluation_matches_a_numpy_statement_of_the_trained_network(net):
    algo = make(model=net(), epochs=40, learning_rate=0.03)
    params, state = jax.tree.map(np.asarray, algo.run())
    stats, norm = state["batch_stats"]["bn"], params["bn"]
    hidden = (X @ params["hidden"]["kernel"] - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
    expected = np.tanh(hidden * norm["scale"] + norm["bias"]) @ params["head"]["kernel"]
    assert_close(algo.infer(X), expected + params["head"]["bias"])
    assert_close(algo.trained_model()(X), algo.infer(X))
    losses = algo.history["validation/loss"]
    assert losses.iloc[-1] < losses.iloc[0] / 5


def test_batch_statistics_follow_their_formula(net):
    algo = make(model=net(), steps=1)
    hidden = next(algo.batches())["features"] @ algo.params["hidden"]["kernel"]
    stats = algo.run()[1]["batch_stats"]["bn"]
    assert_close(stats, {"mean": 0.1 * hidden.mean(0), "var": 0.9 + 0.1 * hidden.var(0)})


def test_dropout_differs_at_every_step(net):
    algo = make(model=net(0.5), learning_rate=0.0, batch_size=64, epochs=4)
    algo.run()
    assert np.diff(np.sort(algo.history["train/loss"])).min() > 1e-4


def test_the_users_nnx_module_is_left_alone():
    model = NNXNet()
    before = jax.tree.map(np.array, nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))
    algo = make(model=model)
    algo.run()
    trained = algo.trained_model()
    assert isinstance(trained, NNXNet)
    assert differ(trained.head.kernel[...], model.head.kernel[...])
    assert_same(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)), before)


def test_nnx_lists_tied_weights_counters_and_call_time_rngs():
    class Calls(nnx.Variable):
        pass

    class Tied(nnx.Module):
        def __init__(self):
            shared = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.layers = nnx.List([shared, shared, nnx.Linear(4, 1, rngs=nnx.Rngs(1))])
            self.drop, self.calls = nnx.Dropout(0.1), Calls(jnp.int32(0))

        def __call__(self, x, rngs=None):
            self.calls[...] += 1
            for layer in self.layers:
                x = layer(self.drop(x, rngs=rngs))
            return x

    algo = make(model=Tied())
    params, state = algo.run()
    trained = algo.trained_model()
    assert sorted(params["layers"]) == ["0", "2"]
    assert state == {"Calls": {"calls": 8}}
    assert trained.layers[0] is trained.layers[1]
    assert_same(trained.layers[1].kernel[...], params["layers"]["0"]["kernel"])


class Mode(nn.Module):
    training: bool = True

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(x) * 0 + self.training


class Flag(nn.Module):
    @nn.compact
    def __call__(self, x, *, deterministic):
        return nn.Dense(1)(x) * 0 + (not deterministic)


class NNXMode(nnx.Module):
    def __init__(self):
        self.training, self.dense = True, nnx.Linear(4, 1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dense(x) * 0 + self.training


class Outputs(Regression):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        assert "intermediates" not in state
        return out.mean(), Aux(state)


@pytest.mark.parametrize(
    ("model", "eval_model", "evaluated"),
    [
        (Mode(), None, 0),
        (Mode(False), None, 0),
        (NNXMode(), None, 0),
        (Mode(), Mode(False), 0),
        (Mode(), Mode(True), 1),
        (Flag(), None, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:The gradient")
def test_each_way_of_telling_a_model_its_mode(model, eval_model, evaluated):
    algo = make(Outputs, model=model, eval_model=eval_model)
    assert (algo.train_epoch()["loss"], algo.evaluate()["loss"]) == (1, evaluated)


def test_other_collections_advance_in_training_only():
    class Counts(nn.Module):
        @nn.compact
        def __call__(self, x):
            calls = self.variable("counters", "calls", lambda: -1)
            calls.value += 1
            self.sow("intermediates", "x", x)
            return nn.Dense(1)(x + jax.random.normal(self.make_rng("jitter"), x.shape))

    assert make(Outputs, model=Counts()).run()[1] == {"counters": {"calls": 8}}


def test_collections_are_initialised_when_only_params_are_given():
    params = make(model=LinenNet(), seed=5).params
    algo = make(model=LinenNet(), params=params)
    assert_same(algo.params, params)
    assert_same(algo.state["batch_stats"]["bn"]["var"], jnp.ones(8))


def test_bfloat16_computes_narrow_and_keeps_weights_wide(net):
    options = {"learning_rate": 0.01, "epochs": 5}
    narrow = make(model=net(), optimization=Optimization(precision="bfloat16"), **options)
    jaxpr = jax.make_jaxpr(narrow.get_step_fn())(narrow.train_state, next(narrow.batches()))
    products = [e for e, _ in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert {e.invars[0].aval.dtype.name for e in products if e.outvars[0].aval.ndim} == {"bfloat16"}
    result = narrow.run()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == {"float32"}
    assert_close(result, make(model=net(), **options).run(), 0.03)


def test_a_model_class_in_place_of_an_instance_is_refused():
    with pytest.raises(ConfigError, match="instances of Flax modules"):
        make(model=LinenNet)


def test_two_calls_in_one_loss_get_two_dropout_masks(net):
    class TwoViews(Regression):
        def _loss(self, params, state, batch, ctx):
            a, b = (self.apply(params, state, ctx, batch["features"])[0] for _ in range(2))
            return abs(a - b).mean(), Aux()

    algo = make(TwoViews, model=net(0.5))
    assert algo.train_epoch()["loss"] > 0.1
    assert algo.evaluate()["loss"] == 0


def test_assigning_an_nnx_module_brings_its_weights_unless_they_are_the_first_ones():
    model = NNXNet()
    algo = make(model=model)
    trained = algo.run()
    model.drop.rate = 0.0
    algo.model = model
    assert_same((algo.params, algo.state), trained)
    model.head.bias[...] += 5
    algo.model = model
    assert algo.params["head"]["bias"] == 5
    assert make(model=NNXNet(), params=nnx.state(model, nnx.Param)).params["head"]["bias"] == 5


def test_a_tied_parameter_cannot_be_frozen_under_one_name_only():
    model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(ConfigError, match="one tied parameter"):
        make(model=model, groups=[Group("layers/1", frozen=True)])


def test_a_whole_number_among_the_models_inputs_is_static():
    class Pools(nn.Module):
        @nn.compact
        def __call__(self, x, count):
            return nn.Dense(count)(x)

    class Counted(Regression):
        def model_inputs(self, batch):
            return batch["features"], 3

    assert make(Counted, model=Pools()).params["Dense_0"]["kernel"].shape == (4, 3)
