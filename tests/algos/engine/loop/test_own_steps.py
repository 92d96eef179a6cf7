"""`train_step`, `train_steps`, runs without data, and evaluation of some rows."""

import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Crash, Regression, assert_close, assert_same, curves, make, regression_data

from trainalgo.algos import (
    Aux,
    Checkpoints,
    ConfigError,
    DivergenceError,
    EarlyStopping,
    Execution,
    Optimization,
    RunPaused,
    TrainingAlgo,
    load_run,
)

DATA = regression_data()


class Strikes:
    """An installed library's kind of object: the run neither saves nor compares it."""

    __module__ = "pytest"

    def __init__(self):
        self.planned = {}

    def __call__(self, step):
        event = self.planned.pop(step, None)
        if event is Crash:
            raise Crash
        if event:
            signal.raise_signal(event)

    def __reduce__(self):
        raise TypeError


STRIKES = Strikes()


class ByBatches(Regression):
    def run(self):
        for _ in self.epoch_loop():
            for batch in self.batches("train"):
                self.train_step(batch)
            self.evaluate("validation")
        return self.params, self.state


class OnPolicy(Regression):
    """Each batch depends on the present weights, a generator, and the step before."""

    def run(self):
        random, loss = np.random.default_rng(0), 0.0
        for _ in self.epoch_loop():
            self.train_steps(2)
            offset = float(self.params["bias"][0])
            for _ in range(3):
                STRIKES(self.step)
                x = random.normal(size=(8, 4))
                y = self.infer(x)[:, 0] / 2 + x[:, 0] + offset + loss / 10
                loss = float(self.train_step({"features": x, "target": y})["loss"])
            self.evaluate("validation")
            self.learning_rate *= 0.9
        return self.params, self.state


class InPieces(Regression):
    pieces = (1, 3)

    def run(self):
        for _ in self.epoch_loop():
            self.memory["losses"] = [self.train_steps(count)["loss"] for count in self.pieces]
            self.evaluate("validation")
        return self.params, self.state


class ManyPieces(InPieces):
    pieces = (1,) * 8


@pytest.fixture(autouse=True)
def nothing_planned():
    STRIKES.planned.clear()


@pytest.mark.parametrize("kind", [ByBatches, InPieces])
def test_steps_of_ones_own_are_those_of_train_epoch(kind, net, tmp_path):
    options = {"optimization": Optimization(ema_decay=0.9), "epochs": 3}
    usual, own = make(model=net(), **options), make(kind, tmp_path, model=net(), **options)
    assert_close(own.run(), usual.run(), 1e-5)
    assert list(own.history) == list(usual.history)
    np.testing.assert_allclose(own.history, usual.history, 1e-4)
    assert_same(load_run(tmp_path).params, own.params)
    assert [step for step, _ in curves(tmp_path)["train/loss"]] == [4, 8, 12]


def test_each_call_returns_the_means_of_its_own_steps():
    single, pieces = make(epochs=1), make(InPieces, epochs=1)
    losses = [float(single.train_step(batch)["loss"]) for batch in single.batches("train")]
    pieces.run()
    assert pieces.memory["losses"] == pytest.approx([losses[0], np.mean(losses[1:])], 1e-5)
    assert pieces.history["train/loss"][0] == pytest.approx(np.mean(losses), 1e-5)


@pytest.mark.parametrize("event", [signal.SIGTERM, signal.SIGINT, Crash])
@pytest.mark.parametrize("same_object", [False, True])
def test_batches_from_the_present_weights_resume_exactly(event, same_object, tmp_path):
    whole = make(OnPolicy, epochs=3)
    whole.run()
    algo = make(OnPolicy, tmp_path, epochs=3)
    for step, saved in (3, 2), (9, 7), (12, 12):
        STRIKES.planned[step] = event
        with pytest.raises((RunPaused, KeyboardInterrupt, Crash)):
            algo.run()
        assert load_run(tmp_path).step == algo.step == saved
        algo = algo if same_object else make(OnPolicy, tmp_path, epochs=3)
    assert_same(algo.run()[0], whole.params)
    assert algo.history.equals(whole.history)


@pytest.mark.parametrize(("kind", "stops"), [(InPieces, (1, 3, 6)), (ManyPieces, (3, 7, 14))])
def test_train_steps_resumes_exactly(kind, stops, at_steps, tmp_path):
    whole = make(kind)
    whole.run()
    for step in stops:
        at_steps[step] = signal.SIGTERM
        with pytest.raises(RunPaused):
            make(kind, tmp_path).run()
    algo = make(kind, tmp_path)
    assert_same(algo.run()[0], whole.params)
    assert algo.history.equals(whole.history) and algo.memory == whole.memory


def test_a_requeued_job_gets_on_however_short_its_time(tmp_path):
    whole = make(ByBatches, epochs=3)
    whole.run()
    for _ in range(2):
        with pytest.raises(RunPaused):
            make(ByBatches, tmp_path, epochs=3, execution=Execution(max_time=1e-9)).run()
    assert load_run(tmp_path).step == 8
    assert_same(make(ByBatches, tmp_path, epochs=3).run()[0], whole.params)


def test_an_optimiser_that_is_made_between_own_steps_is_made_again(tmp_path):
    class Switches(Regression):
        def run(self):
            for epoch in self.epoch_loop():
                for number, batch in enumerate(self.batches("train")):
                    if (epoch, number) == (1, 2):
                        self.optimizer = optax.sgd(0.05, momentum=0.9)
                    STRIKES(self.step)
                    self.train_step(batch)
            return self.params, self.state

    whole = make(Switches, epochs=4)
    whole.run()
    STRIKES.planned[13] = signal.SIGTERM
    with pytest.raises(RunPaused):
        make(Switches, tmp_path, epochs=4).run()
    assert_same(make(Switches, tmp_path, epochs=4).run()[0], whole.params)


def test_a_budget_in_steps_is_not_overrun_and_drives_the_schedule():
    options = {"steps": 6, "schedule": "cosine", "optimizer": "sgd", "learning_rate": 0.1}
    usual, own = make(**options), make(ByBatches, **options)
    assert_close(own.run(), usual.run(), 1e-6)
    assert own.history["step"].tolist() == [4, 6]
    with pytest.raises(ConfigError, match="Give the budget as steps="):
        make(ByBatches, schedule="cosine").run()


def test_outside_a_loop_steps_make_epochs_of_their_own(tmp_path):
    class Bare(Regression):
        def run(self):
            for step in range(7):
                self.train_step({k: a[step : step + 4] for k, a in DATA["train"].items()})
            return self.params, self.state

    algo = make(Bare, tmp_path, steps_per_epoch=3, execution=Execution(log_every_steps=2))
    algo.run()
    assert algo.history["step"].tolist() == [3, 6, 7]
    assert {2, 4, 6} <= {step for step, _ in curves(tmp_path)["recent/loss"]}
    algo.train_steps(5)
    assert algo.history["step"].tolist() == [3, 6, 7, 12]


def test_a_batch_is_any_pytree_of_any_shapes_and_is_copied():
    class Sums(TrainingAlgo):
        def _loss(self, params, state, batch, ctx):
            (x, _), scale = batch["pair"], batch["meta"]["scale"]
            return (scale * (x - params["w"]) ** 2).sum() / 2, Aux()

        def run(self): ...

    algo = Sums(None, None, None, None, params={"w": 0.0}, optimizer="sgd", learning_rate=0.1)
    w = 0.0
    for rows in (3, 5, 3):
        x = np.arange(rows, dtype=np.float32)
        algo.train_step({"pair": (x, None), "meta": {"scale": 0.5}})
        w += 0.1 * 0.5 * (x - w).sum()
        x[:] = 99
    assert float(algo.params["w"]) == pytest.approx(w, 1e-6)
    with pytest.raises(ConfigError, match="holds numbers"):
        algo.train_step({"pair": (x, "text"), "meta": {"scale": 0.5}})


def test_own_steps_that_stay_non_finite_are_explained():
    algo = make(optimization=Optimization(max_skipped=3), execution=Execution(log_every_steps=5))
    batch = next(algo.first_batches(1))
    with pytest.raises(DivergenceError, match="kernel"):
        for _ in range(10):
            algo.train_step(batch | {"target": batch["target"] * np.nan})


class Root(TrainingAlgo):
    """Finds the square root of 2 at points that it draws itself."""

    def model_inputs(self, batch):
        return (jnp.zeros((1, 1)),)

    def _loss(self, params, state, batch, ctx):
        assert batch == {}
        out, _ = self.apply(params, state, ctx, jax.random.uniform(ctx.rng("x"), (8, 1)))
        return ((out - 2**0.5) ** 2).mean(), Aux()

    def run(self):
        return self.fit()


def test_a_run_without_data_learns_and_resumes(at_steps, tmp_path):
    def build(logdir, **options):
        stopping = EarlyStopping("train/loss", patience=None)
        return Root(logdir, None, None, nn.Dense(1), None, 0.1, early_stopping=stopping, **options)

    whole = build(None, steps=250)
    whole.run()
    assert whole.history["step"].tolist() == [100, 200, 250]
    assert whole.infer(np.ones((1, 1))) == pytest.approx(2**0.5, abs=1e-2)
    assert whole.evaluate("train")["loss"] < 1e-4
    at_steps[130] = signal.SIGTERM
    with pytest.raises(RunPaused):
        build(tmp_path, steps=250, checkpoints=Checkpoints()).run()
    assert_same(build(tmp_path, steps=250).run()[0], whole.params)
    with pytest.raises(ConfigError, match="Give the budget as steps="):
        build(None).run()


def test_evaluation_takes_rows_or_a_limit_of_batches():
    algo = make(eval_batch_size=4)
    x, y = (DATA["validation"][key] for key in ("features", "target"))
    errors = (algo.infer(x)[:, 0] - y) ** 2
    assert algo.evaluate("validation", batches=2)["loss"] == pytest.approx(errors[:8].mean(), 1e-5)
    assert algo.evaluate((x[3:10], y[3:10]))["loss"] == pytest.approx(errors[3:10].mean(), 1e-5)

    algo.callbacks = [lambda algo, row: algo.evaluate((x[:5], y[:5]), name="probe")]
    algo.run()
    final = ((algo.infer(x[:5])[:, 0] - y[:5]) ** 2).mean()
    assert algo.history["probe/loss"].iloc[-1] == pytest.approx(final, 1e-5)
    with pytest.raises(ConfigError, match="another name"):
        algo.evaluate((x, y), name="validation")


def test_an_endless_stream_is_evaluated_up_to_the_limit():
    def endless():
        while True:
            yield DATA["validation"]

    algo = make(data={"train": DATA["train"], "validation": endless}, eval_batch_size=4)
    expected = make(eval_batch_size=4).evaluate("validation", batches=3)
    assert algo.evaluate("validation", batches=3) == pytest.approx(expected)


def test_each_batch_of_a_long_infer_gets_noise_of_its_own(tmp_path):
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x) + jax.random.normal(self.make_rng("dropout"), (len(x), 1))

    algo = make(logdir=tmp_path, model=Noisy(), epochs=1)
    algo.run()
    for run in algo, load_run(tmp_path, Noisy()):
        samples = run.infer(np.zeros((1100, 4)))
        assert len(np.unique(samples)) > 1090
        assert_same(run.infer(np.zeros((1100, 4))), samples)
