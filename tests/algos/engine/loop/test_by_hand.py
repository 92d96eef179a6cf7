"""Loops that a subclass writes from the base class's members."""

import os
import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import FrozenDict, freeze
from support import LinenNet, Regression, assert_close, assert_same, curves, differ, make

from trainalgo.algos import (
    ConfigError,
    DivergenceError,
    EarlyStopping,
    Optimization,
    RunPaused,
    TrainingAlgo,
    l2_normalize,
)


class ByHand(TrainingAlgo):
    traces = 0

    def _loss(self, params, x, y, train, reduction="mean"):
        self.traces += 1
        out, state = self.model.apply(
            {"params": params, **self.state}, x, train, rngs=self.rngs, mutable=["batch_stats"]
        )
        return getattr(jnp, reduction)((out[:, 0] - y) ** 2), state

    def run(self):
        grad_fn = self.get_grad_fn()
        for epoch in range(self.epochs):
            for batch in self.batches():
                gradients, self.state = grad_fn(
                    self.params, batch["features"], batch["target"], True
                )
                self.params, self.optimizer_state = self.update_model(
                    self.params, gradients, self.optimizer_state
                )
                self.update_rngs()
            self.writer.add_scalar("epoch", epoch, epoch)
        return self.params, self.state


def arrays(algo):
    return algo.dataset["train"]["features"], algo.dataset["train"]["target"]


def test_a_hand_loop_learns_without_retracing(tmp_path):
    algo = make(ByHand, tmp_path, model=LinenNet(), epochs=30, learning_rate=0.03)
    before = algo.loss(algo.params, *arrays(algo), False)[0]
    algo.run()
    assert algo.loss(algo.params, *arrays(algo), False)[0] < before / 10
    assert algo.traces == 3  # loss, gradient, and a first that finds out self.state is read
    assert curves(tmp_path)["epoch"][-1] == (29, 29)


def test_rngs_read_from_self_are_current():
    algo = make(ByHand, model=LinenNet(0.5))
    losses = [algo.loss(algo.params, *arrays(algo), True)[0] for _ in range(2)]
    before = dict(algo.rngs)
    algo.update_rngs()
    assert type(algo.rngs) is dict
    assert all(differ(before[name], key) for name, key in algo.rngs.items())
    assert losses[0] == losses[1] != algo.loss(algo.params, *arrays(algo), True)[0]


def test_the_rngs_argument_is_used(net):
    def trained(key):
        return make(model=net(), rngs={"dropout": jax.random.key(key)}).run()

    first = trained(1)
    assert_same(first, trained(1))
    assert differ(first, trained(2))


def test_strings_and_booleans_are_static():
    algo = make(ByHand, model=LinenNet())
    mean = algo.loss(algo.params, *arrays(algo), train=False)[0]
    total = algo.loss(algo.params, *arrays(algo), False, reduction="sum")[0]
    assert total == pytest.approx(64 * mean)


def test_gradients_match_the_closed_form():
    algo = make()
    x, y = arrays(algo)
    batch = {"features": x, "target": y}
    gradients, aux = algo.get_grad_fn()(algo.params, algo.state, batch, algo.context())
    error = (x @ algo.params["kernel"])[:, 0] - y
    assert_close(gradients, {"kernel": 2 * x.T @ error[:, None] / 64, "bias": 2 * error.mean()})
    assert_close(aux.metrics["mae"], abs(error))


def test_update_model_keeps_its_arguments_and_their_container_type():
    algo = make(optimizer="sgd", learning_rate=0.5, params=freeze(make().params))
    params, state = freeze(algo.params), algo.optimizer_state
    ones = jax.tree.map(jnp.ones_like, params)
    new, _ = algo.update_model(params, ones, state)
    assert isinstance(new, FrozenDict)
    assert_close(new, jax.tree.map(lambda p: p - 0.5, params))
    algo.learning_rate = 2
    assert_close(algo.update_model(params, ones, state)[0], jax.tree.map(lambda p: p - 2, params))


def test_the_optimizer_is_readable_and_assignable():
    algo = make(learning_rate=0.1, weight_decay=0.5)
    params, ones = algo.params, jax.tree.map(jnp.ones_like, algo.params)
    updates, _ = algo.optimizer.update(ones, algo.optimizer_state, params)
    assert_close(updates, {"kernel": -0.1 - 0.05 * params["kernel"], "bias": np.array([-0.1])})
    algo.optimizer = own = optax.sgd(3.0, momentum=0.9)
    algo.optimizer_state = own.init(params)
    assert algo.optimizer is own
    new, _ = algo.update_model(params, ones, algo.optimizer_state)
    assert_close(new, jax.tree.map(lambda p: p - 3, params))


def test_the_members_work_inside_the_users_own_jit():
    algo = make(optimizer="sgd", learning_rate=0.1)
    batch, ctx = next(algo.batches()), algo.context()

    def step(params, state):
        return algo.update_model(params, algo.get_grad_fn()(params, {}, batch, ctx)[0], state)

    assert_close(
        jax.jit(step)(algo.params, algo.optimizer_state), step(algo.params, algo.optimizer_state)
    )


def test_update_model_skips_non_finite_gradients_and_stops_a_streak():
    algo = make()
    bad = {"kernel": jnp.full((4, 1), jnp.nan), "bias": jnp.ones(1)}
    before = algo.params, algo.optimizer_state
    assert_same(algo.update_model(before[0], bad, before[1]), before)
    assert algo.skipped_steps == 1
    with pytest.raises(DivergenceError, match=r"step 20.*for: kernel\."):
        for _ in range(50):
            algo.update_model(before[0], bad, before[1])


def test_a_loss_without_a_model_or_data():
    class Bowl(TrainingAlgo):
        def _loss(self, params):
            return (params["w"] - 3) ** 2, None

        def run(self):
            for _ in range(2):
                gradients, _ = self.get_grad_fn()(self.params)
                self.params, _ = self.update_model(self.params, gradients, self.optimizer_state)
            return self.params, self.state

    algo = Bowl(None, None, 1, None, None, 0.25, params={"w": 1.0}, optimizer="sgd")
    assert algo.run() == ({"w": 2.5}, {})


def test_changing_state_inside_the_loss_is_refused():
    class Impure(Regression):
        def _loss(self, *args):
            self.update_rngs()

    with pytest.raises(ConfigError, match="rngs cannot be assigned inside"):
        make(Impure).run()


def test_options_that_a_hand_loop_ignores_are_reported():
    with pytest.warns(RuntimeWarning, match="had no effect"):
        make(ByHand, model=LinenNet(), early_stopping=EarlyStopping()).run()


def test_a_signal_stops_a_hand_loop_at_once():
    class Signalled(Regression):
        def run(self):
            os.kill(os.getpid(), signal.SIGTERM)
            pytest.fail("the signal was held back")

    with pytest.raises(RunPaused):
        make(Signalled).run()


def test_both_abstract_members_are_required():
    class NoRun(TrainingAlgo):
        def _loss(self):
            pass

    with pytest.raises(TypeError, match="run"):
        NoRun(None, None, 1, nn.Dense(1))


def test_the_path_masks():
    params = {"my_pretext": {"bias": 0, "bias_2": 0}, "head": {"kernel": 0, "bias": 0}}
    assert TrainingAlgo.generate_parameter_ancestors(params, "pretext") == {
        "my_pretext": {"bias": True, "bias_2": True},
        "head": {"kernel": False, "bias": False},
    }
    assert make().is_leaf_name(freeze(params), "bias").unfreeze() == {
        "my_pretext": {"bias": True, "bias_2": False},
        "head": {"kernel": False, "bias": True},
    }


def test_l2_normalize():
    x = jnp.array([[3.0, 4.0], [0.0, 0.0]])
    assert_close(l2_normalize(x), np.array([[0.6, 0.8], [0, 0]]))
    assert_close(l2_normalize(x, axis=0), np.array([[1, 1], [0, 0]]))
    assert np.isfinite(jax.grad(lambda x: l2_normalize(x).sum())(x)).all()
    assert l2_normalize(x.astype(jnp.float16))[1].tolist() == [0, 0]


def test_optimisation_that_needs_the_engine_is_refused():
    algo = make(ByHand, model=LinenNet(), optimization=Optimization(ema_decay=0.9), epochs=1)
    with pytest.raises(ConfigError, match="cannot take effect in update_model"):
        algo.run()
