"""Warm starts from trees, and from runs on other classes, encodings and models."""

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from flax.core import freeze
from flax.training.train_state import TrainState
from support import LinenNet, NNXNet, assert_close, assert_same, make, regression_data

from trainalgo.algos import ConfigError, Group, SupervisedTraining
from trainalgo.data import Dataset, load_dataset
from trainalgo.models import MLP

X = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)


def shifted(tree):
    return jax.tree.map(lambda leaf: leaf + 0.5, tree)


@pytest.mark.parametrize("form", [lambda p, s: (p, s), lambda p, s: freeze({"params": p, **s})])
def test_a_pair_and_a_variables_dict_bring_their_statistics(form):
    algo = make(model=LinenNet())
    weights = shifted((algo.params, algo.state))
    assert not algo.warm_start(form(*weights)).estimated
    assert_same((algo.params, algo.state), weights)


@pytest.mark.parametrize("net", [LinenNet, NNXNet])
def test_a_module_with_weights_and_a_train_state_are_sources(net):
    source = make(model=net())
    source.params, source.state = weights = shifted((source.params, source.state))
    for given in source.trained_model(), source.train_state, list(weights):
        algo = make(model=net())
        algo.warm_start(given)
        assert_same((algo.params, algo.state), weights)
    algo = make(model=net())
    assert algo.warm_start(TrainState(0, None, weights[0], None, None)).estimated
    assert_same(algo.params, weights[0])


def test_the_state_of_an_nnx_module_brings_its_statistics():
    algo = make(model=NNXNet())
    expected = shifted((algo.params, algo.state))
    algo.warm_start(shifted(nnx.state(NNXNet(), nnx.Any(nnx.Param, nnx.BatchStat))))
    assert_same((algo.params, algo.state), expected)


@pytest.mark.parametrize("net", [LinenNet, NNXNet])
def test_statistics_that_the_source_lacks_are_measured(net):
    data = regression_data(64)
    algo = make(model=net(), data=data, batch_size=64)
    params = jax.tree.map(lambda leaf: 100 * leaf, algo.params)
    assert algo.warm_start(params).estimated == ["bn/mean", "bn/var"]
    hidden = data["train"]["features"] @ np.asarray(params["hidden"]["kernel"])
    assert_close(
        algo.state["batch_stats"]["bn"], {"mean": hidden.mean(0), "var": hidden.var(0)}, 1e-4
    )


def test_statistics_that_cannot_be_measured_are_asked_for():
    algo = make(model=nn.Sequential([nn.Dense(1), nn.BatchNorm(use_running_average=True)]))
    before = algo.params
    with pytest.raises(ConfigError, match="no batch statistics for layers_1/mean"):
        algo.warm_start(shifted(before))
    assert_same(algo.params, before)


@pytest.mark.parametrize("options", [{"groups": [Group("bn", frozen=True)]}, {"epochs": 0}])
def test_params_without_a_state_get_the_statistics_that_no_step_will_update(options):
    data, params = regression_data(16), make(model=LinenNet()).params
    algo = make(model=LinenNet(), data=data, params=params, **options)
    hidden = data["train"]["features"] @ np.asarray(params["hidden"]["kernel"])
    assert_close(algo.state["batch_stats"]["bn"]["var"], hidden.var(0), 1e-4)


def classifier(classes, model=None, seed=0):
    data = Dataset((X, np.arange(12) % len(classes)), classes=classes)
    # The hidden layer is as wide as the head, so their shapes do not tell them apart.
    return SupervisedTraining(None, data, 4, model or MLP(3, (3,), activation="tanh"), seed=seed)


def test_the_head_follows_its_classes_by_name():
    source, algo = classifier(["cat", "dog", "owl"]), classifier(["owl", "fox", "cat"], seed=1)
    source.params, fresh = shifted(source.params), algo.params["head"]["kernel"]
    assert algo.warm_start(source).by_class == ["head/bias", "head/kernel"]
    assert_close(algo.infer(X)[:, [2, 0]], source.infer(X)[:, [0, 2]])
    assert_same(algo.params["head"]["kernel"][:, 1], fresh[:, 1])


def test_one_logit_changes_its_sign_with_the_order_of_the_classes():
    source, algo = (classifier(c, MLP(1, (3,))) for c in (["no", "yes"], ["yes", "no"]))
    source.params = shifted(source.params)
    algo.warm_start(source)
    assert_close(algo.predict_proba(X), source.predict_proba(X)[:, ::-1])


@pytest.mark.parametrize("outputs", [1, 2])
def test_probabilities_stay_the_same_under_other_class_weights(outputs):
    data, model = Dataset((X, np.arange(12) % 2)), MLP(outputs, (outputs,))
    source, algo = (
        SupervisedTraining(None, data, 4, model, class_weights=w) for w in ([1, 9], None)
    )
    source.params = shifted(source.params)
    assert algo.warm_start(source).converted == ["head/bias", "head/kernel"]
    assert_close(algo.predict_proba(X), source.predict_proba(X))


def test_values_stay_the_same_under_another_standardisation_of_the_same_quantity():
    def regressor(x, y):
        return SupervisedTraining(None, Dataset((x, y)), 4, MLP(1, ()), standardize_target=True)

    price, high = 100 + 10 * X[:, 0], X[:, 0] > 0
    source, algo, other = (
        regressor(X, price),
        regressor(X[high], price[high]),
        regressor(X, X[:, 0]),
    )
    kernel = np.eye(4, 1, dtype=np.float32) / X[:, 0].std()
    source.params = {"head": {"kernel": kernel, "bias": -X[:, 0].mean() * kernel[0]}}
    assert algo.warm_start(source).converted
    assert_close(algo.predict(X), price)
    assert not other.warm_start(source).converted
    assert_close(other.predict(X), X[:, 0])


def test_a_field_is_refused_only_if_the_same_weights_compute_something_else():
    source = classifier([*"abc"])
    with pytest.raises(ConfigError, match="activation was 'tanh' and is 'relu'"):
        classifier([*"abc"], MLP(3, (3,))).warm_start(source)
    for harmless in MLP(3, (3,), 0.5, activation="tanh"), MLP(3, (3, 3), activation="tanh"):
        assert "dense_0/kernel" in classifier([*"abc"], harmless).warm_start(source).loaded


def test_a_first_layer_for_other_columns_is_refused(tmp_path):
    def on(columns):
        table = pd.DataFrame(X, columns=columns).assign(y=["u", "v"] * 6)
        table.to_csv(tmp_path / "table.csv", index=False)
        return SupervisedTraining(None, load_dataset(tmp_path / "table.csv", target="y"), 4, MLP(2))

    source, algo = on([*"abcd"]), on([*"dcba"])
    with pytest.raises(ConfigError, match="dense_0/kernel expects other features"):
        algo.warm_start(source)
    assert algo.warm_start(source, match=("dense_1", "head")).kept[0] == "dense_0/bias"
