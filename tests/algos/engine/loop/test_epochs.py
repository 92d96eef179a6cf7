"""Budgets, the order of the data, evaluation splits, callbacks and early stopping."""

import jax
import numpy as np
import pytest
from support import Regression, assert_same, differ, make, regression_data

from trainalgo.algos import Aux, ConfigError, EarlyStopping, Total
from trainalgo.data import DataError, Dataset


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"epochs": 3}, [4, 8, 12]),
        ({"epochs": 1, "steps": 10}, [4, 8, 10]),
        ({"epochs": 2, "steps_per_epoch": 7}, [7, 14]),
        ({"epochs": 2, "batch_size": 63}, [1, 2]),  # no last batch of one row
        ({"epochs": 2, "batch_size": 1000}, [1, 2]),  # fewer rows than a batch still train
    ],
)
def test_budgets(options, steps):
    algo = make(**options)
    before = algo.params
    algo.run()
    assert algo.history["step"].tolist() == steps
    assert algo.history["epoch"].tolist() == list(range(1, len(steps) + 1))
    assert differ(before, algo.params)


def test_zero_steps_only_evaluates(net):
    algo = make(model=net(), steps=0)
    before = algo.params, algo.state
    assert_same(algo.run(), before)
    assert algo.history.to_dict("records") == [
        {"epoch": 0, "step": 0} | {f"validation/{k}": v for k, v in algo.evaluate().items()}
    ]


class Tracks(Regression):
    def _loss(self, params, state, batch, ctx):
        seen = jax.nn.one_hot(batch["features"][:, 0].astype(int), 10).sum(0)
        noise = jax.random.uniform(ctx.rng("noise"))
        metrics = {"seen": Total(seen), "noise": noise, "rows": len(batch["features"])}
        return params["bias"].sum(), Aux(state, metrics)


NUMBERS = np.arange(10.0)[:, None]


def test_an_epoch_takes_each_row_at_most_once_and_drops_other_rows_each_time():
    algo = make(Tracks, data=Dataset(NUMBERS), batch_size=3)
    seen = np.array([algo.train_epoch()["seen"] for _ in range(6)])
    assert (np.sort(seen) == [0] + [1] * 9).all()
    assert len(set(seen.argmin(1))) > 1


def test_evaluation_takes_every_row_and_keys_that_ignore_the_step():
    data = Dataset(NUMBERS, NUMBERS, latest=NUMBERS[:7], test=NUMBERS)
    algo = make(Tracks, data=data, batch_size=5, eval_batch_size={"validation": 4, "latest": 7})
    algo.run()
    history = algo.history
    assert algo.evaluate()["seen"].tolist() == [1] * 10
    assert history["validation/rows"][0] == pytest.approx((4 * 4 + 4 * 4 + 2 * 2) / 10)
    assert history["latest/rows"][0] == 7
    assert history["validation/noise"].nunique() == 1
    assert history["train/noise"].nunique() == 2
    assert "test/loss" not in history
    with pytest.raises(DataError, match="no split 'valdation'"):
        algo.evaluate("valdation")


def scripted(values, column="validation/score"):
    """A callback that supplies the watched metric and keeps each epoch's weights."""

    def callback(algo, row):
        row[column] = values[row["epoch"] - 1]
        callback.weights.append(jax.tree.map(np.array, (algo.params, algo.state)))

    callback.weights = []
    return callback


@pytest.mark.parametrize(
    ("values", "options", "epochs_run", "best"),
    [
        ([5, 3, 3, 4, 1, 1], {"mode": "min"}, 4, 2),  # a tie is no improvement
        ([1, 2, 1, 3, 2, 2], {"mode": "max"}, 6, 4),
        ([3, 2, 1, 1.5], {"mode": "min"}, 4, 3),  # the budget ends first
        ([np.nan, 2, np.nan, 3, 0], {"mode": "min"}, 4, 2),
        ([5, 4.9, 4.8, 1], {"mode": "min", "min_delta": 0.5}, 3, 1),
    ],
)
def test_early_stopping_waits_exactly_its_patience(values, options, epochs_run, best):
    callback = scripted(values)
    stopping = EarlyStopping("score", patience=2, **options)
    algo = make(epochs=len(values), early_stopping=stopping, callbacks=[callback])
    result = algo.run()
    assert (len(algo.history), algo.best_epoch) == (epochs_run, best)
    assert_same(result, callback.weights[best - 1])
    assert_same((algo.params, algo.state), result)


@pytest.mark.parametrize("ending", ["break", "return", "held", "stop", "no loop"])
def test_the_best_weights_are_returned_however_the_run_ends(ending, net):
    class Leaves(Regression):
        def run(self):
            if ending == "held":
                self.loop = self.epoch_loop()
            for epoch in {"no loop": range(3), "held": getattr(self, "loop", 0)}.get(
                ending
            ) or self.epoch_loop():
                self.train_epoch()
                if epoch == 2 and ending in ("return", "held"):
                    return self.params, self.state
                if epoch == 2 and ending == "break":
                    break
                if epoch == 2:
                    self.stop()
            return self.params, self.state

    callback = scripted([2, 1, 3, 0])
    stopping = EarlyStopping("score", "min")
    algo = make(Leaves, model=net(), epochs=4, early_stopping=stopping, callbacks=[callback])
    result = algo.run()
    assert len(algo.history) == 3
    assert_same(result, callback.weights[1])


def test_a_larger_budget_goes_on_from_the_last_weights():
    def build(epochs):
        stopping = EarlyStopping("score", "min")
        return make(epochs=epochs, early_stopping=stopping, callbacks=[scripted([1, 2, 3, 0])])

    algo = build(3)
    algo.run()
    algo.epochs = 4
    assert_same(algo.run(), build(4).run())


def test_the_watched_split_is_evaluated_even_if_run_forgets():
    class Forgets(Regression):
        def run(self):
            return self.fit(splits=[])

    algo = make(Forgets, early_stopping=EarlyStopping("mae"), learning_rate=0.1)
    algo.run()
    assert algo.evaluate()["mae"] == algo.history["validation/mae"].min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"early_stopping": EarlyStopping("mse")}, "Did you mean 'validation/mae'"),
        ({"early_stopping": EarlyStopping("thing"), "callbacks": [print]}, "Is a higher 'thing'"),
        (
            {"early_stopping": EarlyStopping(), "data": Dataset(regression_data()["train"])},
            "no 'validation' split",
        ),
    ],
)
def test_a_metric_that_cannot_be_watched_fails_before_training(options, message):
    algo = make(**options)
    with pytest.raises(ConfigError, match=message):
        algo.run()
    assert algo.step == 0


def test_callbacks_see_each_row_and_can_stop():
    seen = []

    def callback(algo, row):
        seen.append((row["epoch"], len(algo.history), row["validation/loss"]))
        if row["epoch"] == 2:
            algo.stop()

    algo = make(epochs=9, callbacks=[callback])
    algo.run()
    assert seen == [(n + 1, n + 1, loss) for n, loss in enumerate(algo.history["validation/loss"])]
    assert algo.epoch == 2


def test_a_loop_that_never_steps_cannot_spend_a_budget_of_steps():
    class Idle(Regression):
        def run(self):
            list(self.epoch_loop())

    with pytest.raises(ConfigError, match="took none"):
        make(Idle, steps=5).run()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss, state: loss, "must return a pair"),
        (lambda loss, state: (loss, state), "must return a pair"),
        (lambda loss, state: (loss[None], Aux(state)), r"real scalar.*\(1,\)"),
        (lambda loss, state: (loss, Aux({"mae": loss})), "pass metrics by keyword"),
        (lambda loss, state: (loss, Aux(state, {"a": [loss]})), "metric 'a' is a list"),
        (lambda loss, state: (loss, Aux(state, weight=loss[None])), "weight must be a scalar"),
    ],
)
def test_a_malformed_loss_is_explained(result, message):
    class Malformed(Regression):
        def _loss(self, params, state, batch, ctx):
            return result(params["bias"].sum(), state)

    with pytest.raises(ConfigError, match=message):
        make(Malformed).run()


def test_integers_that_jax_would_wrap_are_refused():
    with pytest.raises(ConfigError, match="beyond int32"):
        make(data=Dataset((np.full((4, 1), 2**40), np.zeros(4))))


def test_evaluating_the_training_split_leaves_its_running_means_alone(net):
    plain, nosy = make(model=net()), make(model=net(), callbacks=[lambda a, _: a.evaluate("train")])
    plain.run(), nosy.run()
    assert nosy.history["train/loss"].equals(plain.history["train/loss"])
    assert nosy.history["train_evaluated/loss"].iloc[-1] == plain.evaluate("train")["loss"]


def test_the_best_epochs_algorithm_state_comes_back_with_its_weights():
    class Counts(Regression):
        def init_algo_state(self, params, key):
            return 0

        def after_update(self, algo_state, params, aux):
            return algo_state + 1

    stopping = EarlyStopping("score", "min")
    algo = make(Counts, epochs=3, early_stopping=stopping, callbacks=[scripted([2, 1, 3])])
    algo.run()
    assert (algo.algo_state, algo.train_state.algo_state) == (8, 12)


def test_a_loss_that_ignores_its_parameters_is_reported():
    class Slip(Regression):
        def _loss(self, params, state, batch, ctx):
            return super()._loss(self.params, state, batch, ctx)

    with pytest.warns(RuntimeWarning, match="gradient at step 4 is exactly zero"):
        make(Slip).run()
