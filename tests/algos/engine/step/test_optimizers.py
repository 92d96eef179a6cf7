"""Groups, decay, clipping, complex parameters, phases and the moving average."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import LinenNet, Regression, assert_close, assert_same, curves, differ, make

from trainalgo.algos import Aux, ConfigError, Execution, Group, Optimization, Phase, Schedule
from trainalgo.algos.engine.step.trees import named_leaves
from trainalgo.models import MLP

pytestmark = pytest.mark.filterwarnings("ignore:The gradient")


def test_twenty_steps_match_a_numpy_statement_of_adamw():
    algo = make(
        model=MLP(1, (5, 3), activation="tanh"),
        steps=20,
        learning_rate=0.02,
        weight_decay=0.1,
        schedule=Schedule("cosine", warmup_steps=4),
        optimization=Optimization(clip_norm=2.0),
        groups=[
            Group("dense_0", frozen=True),
            Group("head", learning_rate=0.05, weight_decay=0.3),
        ],
    )
    p = {name: np.array(leaf, np.float64) for name, leaf in named_leaves(algo.params).items()}
    batches = [jax.device_get(batch) for _ in range(5) for batch in algo.batches()]
    m, v, clipped = {}, {}, []
    for t, batch in enumerate(batches):
        h0 = np.tanh(batch["features"] @ p["dense_0/kernel"] + p["dense_0/bias"])
        h1 = np.tanh(h0 @ p["dense_1/kernel"] + p["dense_1/bias"])
        d_out = 2 * (h1 @ p["head/kernel"] + p["head/bias"] - batch["target"][:, None]) / 16
        d_h1 = d_out @ p["head/kernel"].T * (1 - h1**2)
        g = {"head/kernel": h1.T @ d_out, "head/bias": d_out.sum(0)}
        g |= {"dense_1/kernel": h0.T @ d_h1, "dense_1/bias": d_h1.sum(0)}
        norm = np.sqrt(sum((x**2).sum() for x in g.values()))
        clipped.append(norm > 2)
        shape = (t + 1) / 4 if t < 4 else (1 + np.cos(np.pi * (t - 4) / 16)) / 2
        for name, gradient in g.items():
            gradient = gradient * min(1, 2 / norm)
            m[name] = 0.9 * m.get(name, 0) + 0.1 * gradient
            v[name] = 0.999 * v.get(name, 0) + 0.001 * gradient**2
            adam = (
                m[name] / (1 - 0.9 ** (t + 1)) / (np.sqrt(v[name] / (1 - 0.999 ** (t + 1))) + 1e-8)
            )
            rate, decay = (0.05, 0.3) if name.startswith("head") else (0.02, 0.1)
            p[name] = p[name] - rate * shape * (adam + decay * name.endswith("kernel") * p[name])
    assert 0 < sum(clipped) < 20
    assert_close(named_leaves(algo.run()[0]), p, 2e-5)


class Flat(Regression):
    """No gradient, so that only decay moves anything."""

    def _loss(self, params, state, batch, ctx):
        return jnp.float32(0), Aux()


def decayed(**options):
    algo = make(Flat, steps=1, learning_rate=1.0, weight_decay=0.5, **options)
    algo.params = jax.tree.map(jnp.ones_like, algo.params)
    return {name for name, leaf in named_leaves(algo.run()[0]).items() if (leaf == 0.5).all()}


def test_decay_spares_biases_and_every_kind_of_norm(net):
    boxed = nn.with_partitioning(nn.initializers.ones, (None,))

    class Norms(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=True)(nn.LayerNorm()(nn.Dense(4)(x)))
            x = nn.RMSNorm(name="ln", scale_init=boxed)(nn.GroupNorm(2)(x))
            x = nn.WeightNorm(nn.Dense(4, name="wrapped"))(x)
            return nn.Dense(1, name="normal_head")(x)

    assert decayed(model=Norms()) == {"Dense_0/kernel", "wrapped/kernel", "normal_head/kernel"}
    assert decayed(model=net()) == {"hidden/kernel", "head/kernel"}


@pytest.mark.parametrize(
    "mask",
    [
        {"hidden": False, "bn": True, "head": True},
        lambda params: Regression.generate_parameter_ancestors(params, "head"),
    ],
)
def test_the_users_mask_narrows_the_decay(mask):
    assert decayed(model=LinenNet(), weight_decay_mask=mask) == {"head/kernel"}


def test_frozen_means_weights_and_statistics_alike(net):
    algo = make(model=net(), weight_decay=0.5, groups=[Group(("hidden", "bn"), frozen=True)])
    before, statistics = algo.params, algo.state
    params, state = algo.run()
    assert_same(
        (params["hidden"], params["bn"], state), (before["hidden"], before["bn"], statistics)
    )
    assert differ(params["head"], before["head"])
    assert "hidden+bn (frozen)" in algo.parameter_table()


def test_unfreezing_takes_effect_and_keeps_the_other_groups_moments():
    head = Group("head", rate_factor=2)
    algo = make(model=LinenNet(), groups=[head, Group("*", frozen=True)])
    algo.train_epoch()
    before, moments = algo.params["hidden"], algo.optimizer_state["groups"]["head"]
    algo.groups = [head]
    assert_same(algo.optimizer_state["groups"]["head"], moments)
    algo.train_epoch()
    assert differ(algo.params["hidden"], before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [Group("hed")]}, "'hed' matches no parameter"),
        ({"groups": [Group(("head", "hid"))]}, "'hid' matches no parameter"),
        ({"groups": [Group("*"), Group("head")]}, "earlier groups take all"),
        ({"groups": [Group("*", frozen=True)]}, "Nothing is left to train"),
        ({"groups": [Group("head", optax.sgd(1), learning_rate=1)]}, "cannot take effect"),
        ({"weight_decay": 0.1, "weight_decay_mask": False}, "applies to no parameter"),
        ({"weight_decay": 0.1, "optimizer": "adam"}, "applies to no parameter"),
        ({"weight_decay_mask": {"nothing": True}}, "shaped like the parameters"),
        ({"optimizer": "adamv"}, "Did you mean"),
        ({"schedule": optax.constant_schedule(1)}, "goes in learning_rate"),
    ],
)
def test_recipes_that_cannot_work_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        make(model=LinenNet(), **options)


class Slope(Regression):
    def _loss(self, params, state, batch, ctx):
        return sum(leaf.sum() for leaf in jax.tree.leaves(params)), Aux()


def test_each_group_has_its_own_optimiser():
    zeros = {name: np.zeros(1, np.float32) for name in ("a", "b", "c", "d_1", "d_10")}
    groups = [
        Group("a", optax.sgd(3.0)),
        Group("b", "momentum", learning_rate=1.0),
        Group(lambda path: path == "c", optax.sgd, optax.linear_schedule(4, 0, 2)),
        Group("d_1", rate_factor=10),
    ]
    algo = make(Slope, params=zeros, steps=2, groups=groups, optimizer="sgd", learning_rate=0.1)
    assert_close(algo.run()[0], {"a": -6, "b": -2.9, "c": -6, "d_1": -2, "d_10": -0.2})


def test_optimisers_that_need_the_loss_get_it():
    algo = make(optimizer=optax.lbfgs(), batch_size=64, steps=15)
    x, y = algo.dataset["train"].values()
    exact = np.linalg.lstsq(np.c_[x, np.ones(64)], y)[0]
    assert_close(algo.run()[0], {"kernel": exact[:4, None], "bias": exact[4:]}, 1e-3)


def test_complex_parameters_descend_and_count_twice(tmp_path):
    class Complex(Regression):
        def _loss(self, params, state, batch, ctx):
            return (abs(params["z"] - (3 + 4j)) ** 2).sum(), Aux()

    options = {"params": {"z": np.zeros(1, np.complex64)}, "learning_rate": 0.1}
    execution = Execution(log_every_steps=1)
    algo = make(Complex, tmp_path, optimizer="sgd", steps=1, execution=execution, **options)
    assert_close(algo.run()[0]["z"], 0.6 + 0.8j)
    logged = curves(tmp_path)
    assert logged["norms/gradients"] == [(1, pytest.approx(10))]
    assert logged["norms/parameters"] == [(1, pytest.approx(1))]
    assert "2 parameters" in algo.parameter_table()
    assert_close(make(Complex, steps=300, **options).run()[0]["z"], 3 + 4j, 1e-3)


def test_the_moving_average_is_evaluated_and_returned(net):
    path = []
    algo = make(
        model=net(),
        epochs=5,
        steps_per_epoch=1,
        learning_rate=0.1,
        optimization=Optimization(ema_decay=0.8),
        callbacks=[lambda algo, _: path.append(algo.params)],
    )
    params, state = algo.run()
    weights = 0.8 ** np.arange(5)[::-1]
    assert_close(params, jax.tree.map(lambda *p: np.average(p, 0, weights), *path))
    assert_same(algo.train_state.params, path[-1])
    plain = make(model=net(), params=params, state=state)
    assert plain.evaluate()["loss"] == algo.history["validation/loss"].iloc[-1]


class Alternates(Regression):
    def phases(self):
        return [Phase("first", self._loss, "a"), Phase("second", self.follow, "b", rate_factor=2)]

    def _loss(self, params, state, batch, ctx):
        return (params["a"] - 8) ** 2 + params["b"], Aux()

    def follow(self, params, state, batch, ctx):
        return self.scale * (params["b"] - params["a"]) ** 2, Aux()


def test_a_phase_sees_the_update_of_the_one_before():
    algo = make(
        Alternates, params={"a": 0.0, "b": 0.0}, optimizer="sgd", learning_rate=0.125, steps=1
    )
    assert algo.run()[0] == {"a": 2, "b": 1}
    row = algo.history.iloc[0]
    assert (row["train/first_loss"], row["train/second_loss"], row["train/loss"]) == (64, 4, 68)
    assert sorted(algo.optimizer_state) == ["first", "second"]


def test_a_failing_phase_undoes_the_one_before():
    algo = make(Alternates, params={"a": 0.0, "b": 0.0}, steps=1)
    algo.scale, before = np.nan, algo.optimizer_state
    with pytest.warns(RuntimeWarning, match="Skipped 1"):
        assert algo.run()[0] == {"a": 0, "b": 0}
    assert_same(algo.optimizer_state, before)


def test_statistics_without_parameters_can_be_frozen():
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, x, use_running_average=True):
            norm = nn.BatchNorm(use_running_average, use_bias=False, use_scale=False, name="bn")
            return nn.Dense(1)(norm(x))

    before = make(model=Plain()).state
    assert differ(make(model=Plain()).run()[1], before)
    assert_same(make(model=Plain(), groups=[Group("bn", frozen=True)]).run()[1], before)
