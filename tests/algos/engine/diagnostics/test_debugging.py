"""Non-finite steps, the eager switch and `check`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Regression, assert_close, assert_same, curves, differ, make

from trainalgo.algos import Aux, DivergenceError, Execution, Group, Optimization
from trainalgo.models import MLP


class Poisoned(Regression):
    bad_steps = (2, 3)
    part = "both"

    def init_algo_state(self, params, key):
        return 0

    def after_update(self, algo_state, params, aux):
        return algo_state + 1

    def _loss(self, params, state, batch, ctx):
        loss, aux = super()._loss(params, state, batch, ctx)
        bad = ctx.training & (self.bad_steps[0] <= ctx.step) & (ctx.step < self.bad_steps[1])
        if self.part == "loss":
            return loss + jnp.where(bad, jnp.inf, 0), aux
        if self.part == "gradient":  # the slope of a square root is infinite at zero
            bias = params["head"]["bias"].sum()
            return loss + jnp.sqrt(bias - jax.lax.stop_gradient(bias) + ~bad), aux
        return loss * jnp.where(bad, jnp.nan, 1), aux


@pytest.mark.parametrize("part", ["loss", "gradient", "both"])
def test_a_non_finite_step_is_skipped_whole(net, part):
    optimization = Optimization(ema_decay=0.9)
    algo = make(
        Poisoned, model=net(), steps_per_epoch=1, weight_decay=0.1, optimization=optimization
    )
    algo.part = part

    def moving():
        s = algo.train_state
        return s.params, s.state, s.optimizer_state, s.algo_state, s.ema_params

    algo.train_epoch(), algo.train_epoch()
    before = moving()
    with pytest.warns(RuntimeWarning, match="Skipped 1 of the first 3 steps"):
        algo.train_epoch()
    assert_same(moving(), before)
    assert np.isfinite(algo.train_epoch()["loss"])
    assert all(map(differ, moving(), before))
    assert algo.history["skipped_steps"].tolist() == [0, 0, 1, 1]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipped_steps_are_logged_and_left_out_of_the_means(tmp_path):
    algo = make(Poisoned, tmp_path)
    algo.run()
    assert np.isfinite(algo.history["train/loss"]).all()
    assert curves(tmp_path)["skipped_steps"] == [(4, 1), (8, 1)]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("log_every", [1, 1000])
def test_a_streak_stops_the_run_at_the_same_step_however_rarely_the_host_looks(net, log_every):
    algo = make(
        Poisoned,
        model=net(),
        steps_per_epoch=50,
        optimization=Optimization(max_skipped=5),
        execution=Execution(log_every_steps=log_every),
    )
    algo.part, algo.bad_steps = "gradient", (7, 14)
    message = r"at step 12: the 5 steps from step 8 on.*not finite for: head/bias\. "
    with pytest.raises(DivergenceError, match=message):
        algo.run()
    assert (algo.step, algo.algo_state) == (12, 7)
    algo.bad_steps = (0, 0)  # the object can be mended and run again
    algo.run()
    assert (algo.step, algo.algo_state) == (100, 95)


def test_debugging_shows_values_trains_alike_and_writes_nothing(net, tmp_path):
    seen = []

    class Prints(Regression):
        def _loss(self, params, state, batch, ctx):
            loss, aux = super()._loss(params, state, batch, ctx)
            if ctx.training and loss > 0:  # a branch on a value, which a trace cannot take
                seen.append(int(ctx.step))
            return loss, aux

    eager = make(Prints, tmp_path / "run", model=net(), steps=3, execution=Execution(debug=True))
    assert_close(eager.run(), make(model=net(), steps=3).run())
    assert seen == [0, 1, 2]
    assert not (tmp_path / "run").exists()


class Logarithm(Regression):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        logs = jnp.log(out)
        return logs.mean(), Aux(state)


class Root(Regression):
    def _loss(self, params, state, batch, ctx):
        length = jnp.linalg.norm(params["bias"])
        return 2 * length, Aux(state)


@pytest.mark.parametrize(
    ("kind", "line"), [(Logarithm, r"logs = jnp\.log"), (Root, "length = jnp")]
)
def test_debugging_points_at_the_first_nan_forwards_or_backwards(kind, line):
    with pytest.raises(DivergenceError, match=rf"NaN of step 1 .*test_debugging.py:\d+, `{line}"):
        make(kind, execution=Execution(debug=True)).run()


def test_check_passes_a_sound_algorithm_and_changes_nothing(net):
    algo = make(model=net())
    before = algo.train_state
    report = algo.check()
    assert report.ok, report
    assert len(report.passed) == 5
    assert_same(algo.train_state, before)


class Unused(nn.Module):
    @nn.compact
    def __call__(self, x):
        nn.Dense(2, name="spare")(x)
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(nn.Dense(16)(x))


class Leaky(nn.Module):
    @nn.compact
    def __call__(self, x):
        return MLP(1)(nn.BatchNorm(use_running_average=False)(x))


class Unreduced(Regression):
    def _loss(self, params, state, batch, ctx):
        return self.apply(params, state, ctx, batch["features"])[0], Aux()


class Forgets(Regression):
    def _loss(self, params, state, batch, ctx):
        return super()._loss(params, state, batch, ctx)[0], Aux(state)


class Broadcasts(Regression):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        return ((out - batch["target"]) ** 2).mean(), Aux(state)  # [rows, 1] against [rows]


@pytest.mark.parametrize(
    ("kind", "model", "problem", "text"),
    [
        (Regression, Unused(), "gradients", "none reaches spare/bias, spare/kernel."),
        (Unreduced, MLP(1), "loss", "must be a real scalar"),
        (Logarithm, MLP(1), "loss", "not finite"),
        (Regression, Leaky(), "independent examples", "the model's output"),
        (Forgets, MLP(1, norm="batch"), "state", "the model updates batch_stats"),
        (Broadcasts, MLP(1), "overfitting", "shapes that broadcast"),
    ],
)
def test_check_finds_each_mistake_and_no_other(kind, model, problem, text):
    report = make(kind, model=model).check()
    assert list(report.problems) == [problem]
    assert text in str(report)


def test_check_expects_no_gradient_for_frozen_parameters():
    assert make(model=Unused(), groups=[Group("spare", frozen=True)]).check().ok


class BadState(Regression):
    def init_algo_state(self, params, key):
        return -1.0

    def after_update(self, algo_state, params, aux):
        return jnp.sqrt(algo_state)


def test_a_nan_from_after_update_skips_the_step_and_is_located():
    algo = make(BadState, steps=3)
    before = algo.params
    with pytest.warns(RuntimeWarning, match="Skipped 3 of the first 3"):
        assert_same(algo.run()[0], before)
    with pytest.raises(DivergenceError, match=r"`return jnp\.sqrt\(algo_state\)`"):
        make(BadState, execution=Execution(debug=True)).run()


def test_debugging_blames_an_overflow_rather_than_the_nans_that_follow():
    class Overflows(Regression):
        def _loss(self, *args):
            return jnp.exp(1000 * super()._loss(*args)[0]), Aux()

    with pytest.raises(DivergenceError, match=r"first infinity .*`return jnp\.exp"):
        make(Overflows, execution=Execution(debug=True)).run()
