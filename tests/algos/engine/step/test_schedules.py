import numpy as np
import optax
import pytest
from support import Regression, curves, make

from trainalgo.algos import Aux, ConfigError, Execution, Schedule
from trainalgo.algos.engine.step.schedules import scheduled_rate

FACTOR_STEPS = [0, 500, 1000, 26000, 51000, 101000]
FACTOR_VALUES = {
    "constant * constant": [0.5] * 6,
    "linear_warmup": [0, 0.5, 1, 1, 1, 1],
    "rsqrt_decay": [0.031623, 0.031623, 0.031623, 0.006202, 0.004428, 0.003147],
    "rsqrt_normalized_decay": [1, 1, 1, 0.196116, 0.140028, 0.099504],
    "linear_decay": [1, 1, 1, 0.75, 0.5, 1],
    "cosine_decay": [1, 1, 1, 0.853553, 0.5, 1],
    "constant * linear_warmup*cosine_decay": [0, 0.25, 0.5, 0.426777, 0.25, 0.5],
}


@pytest.mark.parametrize("factors", FACTOR_VALUES)
def test_factor_strings(factors):
    schedule = Schedule(factors, warmup_steps=1000, decay_steps=100_000)
    rates = [scheduled_rate(schedule, 0.5, step, 0) for step in FACTOR_STEPS]
    np.testing.assert_allclose(rates, FACTOR_VALUES[factors], atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(), [2, 2, 2, 2, 2, 2]),
        (Schedule(warmup_steps=4), [0.5, 1, 1.5, 2, 2, 2]),
        (Schedule("cosine", decay_steps=2), [2, 1, 0, 0, 0, 0]),  # it never rises again
        (Schedule("cosine", warmup_steps=2, min_rate=1), [1, 2, 2, 1.5, 1, 1]),
        (Schedule("cosine", warmup_steps=4), [0.5, 1, 1.5, 2, 2, 0]),  # no steps left to decay
        (Schedule("constant * rsqrt_decay"), 2 / np.sqrt([1, 1, 2, 3, 4, 5])),
    ],
)
def test_named_shapes_over_a_budget_of_four(schedule, expected):
    rates = [scheduled_rate(schedule, 2.0, step, 4) for step in range(6)]
    np.testing.assert_allclose(rates, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "message"),
    [("cosin", "Did you mean 'cosine'"), ("constant * linear_warmup", "needs warmup_steps")],
)
def test_bad_schedules_are_refused(shape, message):
    with pytest.raises(ConfigError, match=message):
        Schedule(shape)


class Slope(Regression):
    """With SGD, each step lowers the bias by the rate."""

    def _loss(self, params, state, batch, ctx):
        return params["bias"].sum(), Aux(metrics={"error": 1.0})


def test_an_optax_schedule_is_followed_and_logged(tmp_path):
    rate, execution = optax.linear_schedule(4, 0, 4), Execution(log_every_steps=1)
    algo = make(Slope, tmp_path, optimizer="sgd", learning_rate=rate, steps=4, execution=execution)
    assert algo.run()[0]["bias"] == -10
    assert curves(tmp_path)["learning_rate"] == [(1, 4), (2, 3), (3, 2), (4, 1)]


def test_a_plateau_counts_epochs_and_acts_on_top_of_the_shape(tmp_path):
    schedule = Schedule(
        warmup_steps=16, min_rate=3, plateau_patience=1, plateau_factor=0.5, plateau_metric="error"
    )
    make(Slope, tmp_path, learning_rate=16, epochs=8, schedule=schedule).run()
    rates = [rate for _, rate in curves(tmp_path)["learning_rate"]]
    assert rates == [4, 8, 12, 8, 8, 4, 4, 3]
