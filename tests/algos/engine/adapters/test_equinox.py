"""Equinox modules: they train as by hand, and come back as themselves."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same

from trainalgo.algos import (
    Aux,
    ConfigError,
    Group,
    Optimization,
    RunDirectoryError,
    SimCLR,
    SupervisedTraining,
    TrainingAlgo,
    load_run,
)
from trainalgo.algos.engine.step.trees import named_leaves
from trainalgo.algos.engine.tracing.jaxprs import equations
from trainalgo.data import Dataset

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
Y = X[:, :2] * X[:, 2:]
KEY = jax.random.key(0)


class Fit(TrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        return ((out - batch["target"]) ** 2).mean(), Aux(state)

    def run(self):
        return self.fit()


def fit(model, logdir=None, **settings):
    return Fit(logdir, Dataset((X, Y)), 8, model, **settings)


class Net(eqx.Module):
    hidden: eqx.nn.Linear
    bn: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear
    order: jax.Array
    activation: object = eqx.field(static=True)

    def __init__(self, seed=0, rate=0.0, activation=jnp.tanh, mode="batch"):
        first, second = jax.random.split(jax.random.key(seed))
        self.hidden = eqx.nn.Linear(4, 6, use_bias=False, key=first)
        self.bn = eqx.nn.BatchNorm(6, "rows", momentum=0.9, mode=mode)
        self.dropout, self.head = eqx.nn.Dropout(rate), eqx.nn.Linear(6, 2, key=second)
        self.order, self.activation = jnp.roll(jnp.arange(4), seed), activation

    def embed(self, x, state, inference=False):
        x, state = self.bn(self.hidden(x[self.order]), state, inference=inference)
        return self.activation(x), state

    def __call__(self, x, state, key, inference=False):
        x, state = self.embed(x, state, inference)
        return self.head(self.dropout(x, key=key)), state


net = eqx.nn.make_with_state(Net)


def by_rows(module, state, x, inference):
    def one(row):
        return module(row, state, KEY, inference)

    return jax.vmap(one, out_axes=(0, None), axis_name="rows")(x)


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def test_steps_match_a_loop_of_equinox_and_optax():
    module, state = net()
    algo = fit(module, state=state, learning_rate=0.05, weight_decay=0.3)

    def mask(tree):
        return jax.tree.map(lambda leaf: leaf.ndim == 2, tree)

    optimizer = optax.adamw(0.05, weight_decay=0.3, mask=mask)
    moments = optimizer.init(eqx.filter(module, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(module, state, moments, x, y):
        def loss(module):
            out, new = by_rows(module, state, x, False)
            return ((out - y) ** 2).mean(), new

        gradients, state = eqx.filter_grad(loss, has_aux=True)(module)
        free = eqx.filter(module, eqx.is_inexact_array)
        updates, moments = optimizer.update(gradients, moments, free)
        return eqx.apply_updates(module, updates), state, moments

    for x, y in zip(np.split(X, 4), np.split(Y, 4), strict=True):
        algo.train_step({"features": x, "target": y})
        module, state, moments = step(module, state, moments, x, y)
    trained, held = algo.trained_model()
    assert type(trained) is Net and trained.bn.inference and trained.dropout.inference
    assert_close(arrays((trained, held)), arrays((module, state)))
    assert_close(algo.infer(X[:8]), by_rows(module, state, X[:8], True)[0])
    assert algo.infer(X[:8], method="embed").shape == (8, 6)


def test_each_way_to_hand_over_the_state_gives_the_same_dicts():
    module, state = net()
    algos = [fit((module, state)), fit(module, state=state), fit(Net())]
    assert list(named_leaves(algos[0].params)) == [
        *("bn/bias", "bn/scale", "head/bias", "head/weight", "hidden/weight")
    ]
    assert list(named_leaves(algos[0].state)) == [
        *(f"batch_stats/bn/{name}" for name in ("batch_counter", "mean", "var")),
        "buffers/order",
    ]
    for algo in algos[1:]:
        assert_same((algo.params, algo.state), (algos[0].params, algos[0].state))
    with pytest.raises(ConfigError, match=r"model=\(module, state\)"):
        fit(module)
    with pytest.raises(ConfigError, match="The State has nothing for bn"):
        fit((Net(), state))


def test_a_run_resumes_exactly_loads_and_knows_its_static_fields(tmp_path):
    whole = fit(net(rate=0.3), epochs=2)
    fit(net(rate=0.3), tmp_path, epochs=1).run()
    assert_same(fit(net(rate=0.3), tmp_path, epochs=2).run(), whole.run())
    loaded = load_run(tmp_path, model=net(seed=1, rate=0.3)[0]).trained_model()
    assert type(loaded[0]) is Net
    assert_same(arrays(loaded), arrays(whole.trained_model()))
    with pytest.raises(RunDirectoryError, match=r"model\.dropout\.p was 0\.3"):
        fit(net(rate=0.4), tmp_path, epochs=2).run()
    for other in (net(rate=0.3, activation=jax.nn.relu), net(seed=1, rate=0.3)):
        with pytest.raises(RunDirectoryError, match="different run"):
            fit(other, tmp_path, epochs=2).run()


def test_dropout_differs_by_row_and_by_call_and_is_off_in_evaluation():
    algo = fit(eqx.nn.Dropout(0.5), params={"w": 1.0})
    ones, ctx = jnp.ones((2, 64)), algo.context()
    first, second = (algo.apply({}, {}, ctx, ones)[0] for _ in range(2))
    assert set(np.unique(first)) == {0, 2}
    assert (first[0] != first[1]).any() and (first != second).any()
    assert_same(algo.apply({}, {}, algo.context(False), ones)[0], ones)


@pytest.mark.slow
def test_a_sequential_classifies_predicts_and_exports(tmp_path):
    def make():
        layers = [eqx.nn.Linear(4, 8, key=KEY), eqx.nn.BatchNorm(8, "batch", mode="ema")]
        layers += [eqx.nn.Dropout(0.1), eqx.nn.MLP(8, 2, 8, 1, key=KEY)]
        return eqx.nn.make_with_state(eqx.nn.Sequential)(layers)

    labels = (X[:, 0] > 0).astype(int)
    algo = SupervisedTraining(tmp_path, Dataset((X, labels)), 32, make(), None, 0.05, epochs=25)
    algo.run()
    assert (algo.predict(X) == labels).mean() > 0.9
    run = load_run(tmp_path, model=make())
    assert_close(run.export().call(X[:5]), algo.predict_proba(X)[:5])


def test_decay_spares_every_gain_and_bias():
    parts = [eqx.nn.LayerNorm((2, 2)), eqx.nn.RMSNorm(2), eqx.nn.GroupNorm(1, 2)]
    parts += [eqx.nn.GRUCell(2, 2, key=KEY), eqx.nn.WeightNorm(eqx.nn.Linear(2, 2, key=KEY))]
    table = fit(eqx.nn.Sequential(parts), weight_decay=0.1)._engine.reporter.parameter_table(None)
    decayed = [line.split()[0] for line in table.splitlines() if line.rstrip().endswith("yes")]
    assert decayed == ["layers/3/weight_hh", "layers/3/weight_ih", "layers/4/layer/weight"]


def test_a_frozen_batch_norm_normalises_by_its_statistics():
    module, state = net()
    algo = fit((module, state), groups=[Group("bn", frozen=True)])
    loss = algo.train_step({"features": X, "target": Y})["loss"]
    assert_close(loss, ((by_rows(module, state, X, True)[0] - Y) ** 2).mean())
    assert_same(arrays(algo.trained_model()[1]), arrays(state))


class Centred(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return (x - x.mean(0)) @ self.weight


class Mapped(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, x):
        return jax.vmap(self.layer)(x)


def declaring(kind, vmap):
    return type(kind)(kind.__name__, (kind,), {"vmap": vmap})


def test_a_wrong_guess_about_the_batch_is_an_error():
    weight, layer = jnp.asarray(X[:4, :2]), eqx.nn.Linear(4, 4, key=KEY)
    with pytest.raises(ConfigError, match="with different results"):
        fit(Centred(weight)).infer(X)
    with pytest.raises(ConfigError, match=r"fails on one example.*vmap = False"):
        fit(Mapped(layer)).infer(X)
    with pytest.raises(ConfigError, match="takes one example"):  # 4 rows would fit its 4 inputs
        fit(declaring(eqx.nn.Sequential, False)([layer])).infer(X[:4])
    x = X[:8]
    assert_close(fit(declaring(Centred, False)(weight)).infer(x), (x - x.mean(0)) @ weight)
    expected = (x - x.mean(1, keepdims=True)) @ weight
    assert_close(fit(declaring(Centred, True)(weight)).infer(x), expected)
    algo = fit(layer)
    assert_close(algo.apply(algo.params, {}, algo.context(), x[0], vmap=False)[0], layer(x[0]))


def test_a_module_that_suits_both_needs_no_declaration():
    class Either(eqx.Module):
        weight: jax.Array
        dropout: eqx.nn.Dropout

        def __call__(self, key, x):
            return self.dropout(jnp.tanh(x @ self.weight), key=key)

    algo = fit(Either(jnp.asarray(X[:4, :2]), eqx.nn.Dropout(0.5)))
    algo.train_step({"features": X, "target": Y})
    assert_close(algo.infer(X[:8]), np.tanh(X[:8] @ algo.params["weight"]))


def test_tied_weights_are_one_parameter():
    class Tied(eqx.Module):
        shared: eqx.nn.Shared

        def __call__(self, x):
            first, second = self.shared()
            return second(first(x))[:2]

    layers = tuple(eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(KEY))
    tied = Tied(eqx.nn.Shared(layers, lambda pair: pair[1].weight, lambda pair: pair[0].weight))
    algo = fit(tied, optimizer="sgd", learning_rate=0.1)
    algo.train_step({"features": X, "target": Y})
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: ((jax.vmap(m)(X) - Y) ** 2).mean()))(tied)
    expected = layers[0].weight - 0.1 * gradient.shared.pytree[0].weight
    assert_close(algo.trained_model().shared()[1].weight, expected)
    with pytest.raises(ConfigError, match="one tied parameter"):
        fit(tied, groups=[Group("pytree/1", frozen=True)])


class Seen(NamedTuple):
    calls: jax.Array
    total: jax.Array


class Counting(eqx.Module):
    layer: eqx.nn.Linear
    index: eqx.nn.StateIndex

    def __init__(self):
        self.layer = eqx.nn.Linear(4, 2, key=KEY)
        self.index = eqx.nn.StateIndex(Seen(jnp.array(0), jnp.zeros(4)))

    def __call__(self, x, memory: eqx.nn.State):
        seen = memory.get(self.index)
        seen = Seen(seen.calls + 1, seen.total + jax.lax.psum(x, "batch"))
        return self.layer(x), memory.set(self.index, seen)


def test_a_state_of_the_users_own_keeps_its_containers():
    algo = fit(eqx.nn.make_with_state(Counting)(), epochs=1)
    algo.run()
    algo.model, algo.eval_model = algo.model, algo.model  # neither may lose the State
    module, state = algo.trained_model()
    assert_close(state.get(module.index), Seen(4, X.sum(0)))


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_bfloat16_reaches_the_products_and_spares_the_statistics(mode):
    algo = fit(net(mode=mode), optimization=Optimization(precision="bfloat16"))
    traced = jax.make_jaxpr(lambda x: algo.apply(algo.params, algo.state, algo.context(), x))(X)
    products = [e for e, _ in equations(traced) if e.primitive.name == "dot_general"]
    assert {v.aval.dtype.name for e in products for v in e.invars} == {"bfloat16"}
    assert "bfloat16" not in {aval.dtype.name for aval in traced.out_avals}


def test_a_warm_start_takes_a_module_and_refuses_another_activation():
    algo, source = fit(net()), net(seed=1)
    algo.warm_start(source)
    assert_same(arrays(algo.trained_model()), arrays(source))
    with pytest.raises(ConfigError, match="computes something else"):
        algo.warm_start(net(activation=jax.nn.relu))


@pytest.mark.slow
def test_a_warm_start_moves_the_rows_of_a_head_to_their_classes():
    def classifier(classes):
        data = Dataset((X, np.arange(32) % 3), classes=classes)
        mlp = eqx.nn.MLP(4, 3, 8, 1, use_final_bias=False, key=KEY)
        return SupervisedTraining(None, data, 8, mlp)

    source, algo = classifier(["a", "b", "c"]), classifier(["c", "a", "b"])
    assert algo.warm_start(source).by_class == ["layers/1/weight"]
    assert_close(algo.infer(X), source.infer(X)[:, [2, 0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_statistics_that_a_source_lacks_are_measured(mode):
    algo = Fit(None, Dataset((X, Y)), 32, net(mode=mode), learning_rate=0.0)
    assert algo.warm_start(algo.params).estimated == ["bn/mean", "bn/var"]
    expected = by_rows(*net(mode=mode), X, False)[0]
    algo.train_step({"features": X, "target": Y})
    np.testing.assert_allclose(algo.infer(X), expected, atol=1e-3)


@pytest.mark.slow
def test_an_encoder_is_pretrained_and_taken_back(tmp_path):
    algo = SimCLR(tmp_path, Dataset(X), 16, net(rate=0.1), epochs=2)
    algo.run()
    run, bare = load_run(tmp_path, model=net()[0]), fit(net(rate=0.1))
    assert not bare.warm_start(run).kept
    assert bare.state["batch_stats"]["bn"]["batch_counter"] > 0
    assert_close(run.embed(X), by_rows(*bare.trained_model(), X, True)[0])


@pytest.mark.slow
def test_a_loaded_pair_gets_the_lengths_that_its_module_takes(tmp_path):
    class Pooled(eqx.Module):
        head: eqx.nn.Linear
        norm: eqx.nn.BatchNorm

        def __call__(self, x, state, lengths=4):
            return self.norm(self.head(x * (jnp.arange(4) < lengths)), state)

    parts = eqx.nn.Linear(4, 2, key=KEY), eqx.nn.BatchNorm(2, "batch", mode="batch")
    pair = eqx.nn.make_with_state(Pooled)(*parts)
    rows = {"features": X, "lengths": np.arange(32) % 4 + 1, "target": Y}
    algo = SupervisedTraining(tmp_path, Dataset(rows), 8, pair, epochs=1)
    algo.run()
    run = load_run(tmp_path, model=pair)
    assert_close(run.predict(rows), algo.predict(rows))
    assert_close(run.export().call(X, lengths=rows["lengths"].astype(np.int32)), algo.predict(rows))
