"""Runs whose epochs change in length along the way."""

import signal

import numpy as np
import pytest
from support import Regression, assert_same_run, curves, make, regression_data, until_done

from trainalgo.algos import Aux, Execution, Schedule, Total
from trainalgo.data import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:Compiling")


def after_the_first_epoch(**values):
    def assign(algo, row):
        for name, value in values.items():
            setattr(algo, name, value)

    return [assign]


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ({"batch_size": 12}, [4, 9, 14]),
        ({"batch_size": 20}, [4, 7, 10]),
        ({"steps_per_epoch": 5}, [4, 9, 14]),
        ({"dataset": regression_data(rows=100)}, [4, 10, 16]),
    ],
)
def test_the_epoch_after_a_change_is_a_whole_one(change, steps):
    algo = make(epochs=3, callbacks=after_the_first_epoch(**change))
    algo.run()
    assert list(algo.history["step"]) == steps


@pytest.mark.parametrize("device_data_mb", [0, 100])
def test_each_pass_still_has_every_row_once(device_data_mb):
    class Counting(Regression):
        def _loss(self, params, state, batch, ctx):
            loss, _ = super()._loss(params, state, batch, ctx)
            return loss, Aux(state, {"seen": Total(batch["row"].sum(0))})

    train = regression_data(rows=60)["train"] | {"row": np.eye(60, dtype="f")}
    algo = make(Counting, data=Dataset(train), execution=Execution(device_data_mb=device_data_mb))
    for algo.batch_size in (15, 12, 12, 20):
        np.testing.assert_array_equal(algo.train_epoch()["seen"], np.ones(60))
    rows = sum(batch["row"].sum(0) for batch in algo.batches("train"))
    np.testing.assert_array_equal(rows, np.ones(60))


def test_a_schedule_spans_the_steps_taken_and_those_left(tmp_path):
    options = {"schedule": Schedule("cosine"), "execution": Execution(log_every_steps=1)}
    growing = after_the_first_epoch(batch_size=32)
    make(logdir=tmp_path, epochs=3, learning_rate=1.0, callbacks=growing, **options).run()
    rates = [rate for _, rate in curves(tmp_path)["learning_rate"]]
    shares = np.r_[np.arange(4) / 12, np.arange(4, 8) / 8]
    np.testing.assert_allclose(rates, (1 + np.cos(np.pi * shares)) / 2, atol=1e-6)


@pytest.mark.parametrize("batch_size", [12, 20])
def test_such_a_run_resumes_bit_for_bit(batch_size, tmp_path, at_steps):
    def build(logdir=tmp_path):
        callbacks = after_the_first_epoch(batch_size=batch_size)
        return make(logdir=logdir, epochs=3, schedule=Schedule("cosine"), callbacks=callbacks)

    whole = build(None)
    whole.run()
    at_steps.update(dict.fromkeys((2, 4, 6, 8), signal.SIGTERM))
    resumed, stops = until_done(build)
    assert stops == [2, 4, 6, 8]
    assert_same_run(whole, resumed)
