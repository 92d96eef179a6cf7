"""Phases that repeat or wait, side batches, and the hooks for gradients and evaluated weights."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Regression, assert_close, assert_same, make

from trainalgo.algos import (
    Aux,
    ConfigError,
    EarlyStopping,
    Execution,
    Phase,
    RunDirectoryError,
    RunPaused,
    Total,
    TrainingAlgo,
    load_run,
)
from trainalgo.data import DataError, Dataset

ROWS = np.arange(24, dtype=np.float32)


class Means(TrainingAlgo):
    """Two scalars that each descend towards the mean of their batch, the second plus the first."""

    repeats = every = 1

    def __init__(self, logdir=None, data=None, **options):
        options = {"optimizer": "sgd", "learning_rate": 0.25, "epochs": 1} | options
        data = data or (lambda: iter([ROWS]))
        super().__init__(logdir, data, 2, None, params={"a": 0.0, "b": 0.0}, **options)

    def phases(self):
        return [
            Phase("a", self.first, "a", repeats=self.repeats),
            Phase("b", self._loss, "b", every=self.every),
        ]

    def first(self, params, state, batch, ctx):
        metrics = {"updates": Total(1), "noise": Total(jax.random.normal(ctx.rng("x")) ** 2)}
        return ((params["a"] - batch["features"]) ** 2).mean() / 2, Aux(metrics=metrics)

    def _loss(self, params, state, batch, ctx):
        return ((params["b"] - params["a"] - batch["features"]) ** 2).mean() / 2, Aux()

    def run(self):
        return self.fit()


@pytest.mark.parametrize(("repeats", "every"), [(3, 1), (1, 4), (2, 3)])
def test_phases_repeat_on_other_rows_and_wait_their_turn(repeats, every):
    algo = Means(schedule="cosine")
    algo.repeats, algo.every = repeats, every
    params, _ = algo.run()

    steps, a, b, b_losses = ROWS.reshape(-1, 2 * repeats), 0.0, 0.0, []
    for step, rows in enumerate(steps):
        rates = 0.25 * (1 + np.cos(np.pi * np.array([step, step + 1 - every]) / len(steps))) / 2
        for repeat in range(repeats):
            a -= rates[0] * (a - rows[repeat::repeats].mean())
        if (step + 1) % every == 0:
            b_losses.append(((b - a - rows[::repeats]) ** 2).mean() / 2)
            b -= rates[1] * (b - a - rows[::repeats].mean())
    assert (params["a"], params["b"]) == pytest.approx((a, b), 1e-5)
    row = algo.history.iloc[0]
    assert (row["step"], row["train/updates"]) == (len(steps), 12)
    assert row["train/b_loss"] == pytest.approx(np.mean(b_losses), 1e-5)


def test_each_repeat_has_keys_of_its_own():
    once, thrice = Means(steps=1), Means(steps=1)
    thrice.repeats = 3
    once.run(), thrice.run()
    assert thrice.history["train/noise"][0] != pytest.approx(3 * once.history["train/noise"][0])


def test_some_phase_must_run_in_each_step():
    class Idle(Regression):
        def phases(self):
            return [Phase("main", self._loss, every=2)]

    with pytest.raises(ConfigError, match="Let one run in each step"):
        make(Idle).run()


class TwoSplits(TrainingAlgo):
    """Counts how often each row of either split is drawn."""

    def __init__(self, logdir, data, **options):
        options |= {"params": {"w": 1.0}, "side_batches": {"unlabelled": 6}, "epochs": 6}
        super().__init__(logdir, data, 2, None, **options)

    def init_algo_state(self, params, key):
        return jnp.zeros((2, 18))

    def after_update(self, algo_state, params, aux):
        return algo_state + aux.extras

    def _loss(self, params, state, batch, ctx):
        x = batch["features"]
        if not ctx.training:
            return (params["w"] * x).mean(), Aux()
        u = batch["unlabelled"]["features"]
        counts = jnp.stack([jax.nn.one_hot(rows.astype(int), 18).sum(0) for rows in (x, u)])
        order = (u * jnp.arange(len(u))).mean()
        return (params["w"] * x.mean() - order) ** 2, Aux(extras=counts, metrics={"x": x})

    def run(self):
        return self.fit()


def shuffled(epoch):
    yield np.random.default_rng(epoch).permutation(ROWS[:18])


@pytest.mark.parametrize("side", [ROWS[:18], shuffled], ids=["arrays", "stream"])
@pytest.mark.parametrize("device_data_mb", [2048, 0])
def test_side_batches_make_their_own_passes_and_resume(side, device_data_mb, at_steps, tmp_path):
    def build(logdir):
        data = Dataset(ROWS[:4], ROWS[:3], unlabelled=side)
        return TwoSplits(logdir, data, execution=Execution(device_data_mb=device_data_mb))

    whole = build(None)
    whole.run()
    assert whole.algo_state.tolist() == [[6] * 4 + [0] * 14, [4] * 18]
    assert whole.history["train/x"].tolist() == [1.5] * 6 and "unlabelled/loss" not in whole.history
    for step in (1, 5, 8):
        at_steps[step] = signal.SIGTERM
        with pytest.raises(RunPaused):
            build(tmp_path).run()
    assert_same(build(tmp_path).run()[0], whole.params)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_endless_side_stream_is_recognised_by_the_rows_that_it_gave(tmp_path):
    def build(late):
        def endless():
            yield from [ROWS[:18]] * 200  # beyond the rows that are read for checks
            while True:
                yield ROWS[:18] * late

        data = Dataset(ROWS[:4], unlabelled=endless)
        algo = TwoSplits(tmp_path, data)
        algo.steps, algo.steps_per_epoch = 700, 700
        return algo

    first = build(1).run()[0]
    assert_same(build(1).run()[0], first)
    with pytest.raises(RunDirectoryError, match="the data 'unlabelled' is different"):
        build(0).run()


def test_a_side_split_of_equal_length_is_shuffled_apart():
    data = Dataset(ROWS, other=ROWS)
    algo = Regression(None, data, 24, None, params={"w": 0.0}, side_batches={"other": 24})
    batch = next(algo.batches())
    assert sorted(batch["other"]["features"]) == sorted(batch["features"])
    assert (batch["other"]["features"] != batch["features"]).any()
    with pytest.raises(DataError, match="Did you mean 'other'"):
        algo.side_batches = {"others": 2}


class Signs(Regression):
    def differentiate(self, loss, params, batch, ctx):
        value, gradients = super().differentiate(loss, params, batch, ctx)
        return value, jax.tree.map(jnp.sign, gradients)


def test_a_hook_replaces_the_gradient_and_keeps_the_metrics():
    options = {"optimizer": "sgd", "learning_rate": 0.125, "steps": 1}
    usual, signs = make(**options), make(Signs, **options)
    first = usual.params
    expected = jax.tree.map(lambda a, b: a + 0.125 * np.sign(b - a), first, usual.run()[0])
    assert_close(signs.run()[0], expected, 1e-6)
    assert signs.history["train/mae"].equals(usual.history["train/mae"])


def test_a_hook_that_returns_only_gradients_is_told_the_form():
    class Bare(Regression):
        def differentiate(self, loss, params, batch, ctx):
            return jax.grad(loss, has_aux=True)(params, batch)[0]

    with pytest.raises(ConfigError, match=r"Return `\(\(loss, aux\), gradients\)`"):
        make(Bare).run()


class Teacher(Regression):
    def init_algo_state(self, params, key):
        return params

    def after_update(self, algo_state, params, aux):
        return jax.tree.map(lambda old, new: (old + new) / 2, algo_state, params)

    def weights_to_evaluate(self, params, state, algo_state):
        return algo_state, state


@pytest.mark.parametrize("stopping", [None, EarlyStopping(patience=None)])
def test_a_hook_chooses_what_is_evaluated_returned_and_loaded(stopping, at_steps, tmp_path):
    options = {"learning_rate": 0.1, "early_stopping": stopping}
    at_steps[2] = signal.SIGTERM
    algo = make(Teacher, tmp_path, **options)
    with pytest.raises(RunPaused):
        algo.run()
    assert_same(load_run(tmp_path).params, algo.algo_state)

    algo, plain = make(Teacher, tmp_path, **options), make(**options)
    params, _ = algo.run()
    assert_close(algo.train_state.params, plain.run()[0])
    assert_same(params, algo.algo_state)
    assert_same(load_run(tmp_path).params, params)
    scored = make(params=params).evaluate("validation")["loss"]
    assert algo.history["validation/loss"].iloc[-1] == pytest.approx(scored, 1e-6)
