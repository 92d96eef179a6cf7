"""A loss that has only gained metrics goes on with its run. Any edit beyond that is refused."""

import shutil

import numpy as np
import pytest
from support import Crash, LinenNet, assert_same, make, regression_data

from trainalgo.algos import (
    Aux,
    Checkpoints,
    Execution,
    Optimization,
    RunDirectoryError,
    RunPaused,
    SupervisedTraining,
    load_run,
)
from trainalgo.models import MLP

PROGRAM = """
import math, jax, jax.numpy as jnp, numpy as np
from support import Crash, make
from trainalgo.algos import Aux, Collected, Mean, Phase, Total, TrainingAlgo, Variance

CFG, LOG = {"gain": 1.0}, []

def squared(error):
    return error**2

def cool(algo, row):
    row["rate"] = algo.learning_rate
    algo.learning_rate *= 0.5 + 0.1 * row["validation/mae"]

class Own(TrainingAlgo):
    stage, limit = 1, 0.5
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        error = (out * np.array([1.0, 0.0])).sum(1) - batch["target"]
        metrics = {"mae": abs(error), "rmse": Mean(error**2, 1.0, math.sqrt)}
        metrics["median"] = Collected(lambda e: np.quantile(e, 0.5), (error,))
        #more
        return CFG["gain"] * squared(error).mean(), Aux(state, metrics)
    def run(self):
        for epoch in self.epoch_loop():
            means = self.train_epoch()
            print(epoch, means)
            print(self.evaluate("validation"))
            self.weight_decay = 0.01 * means["rmse"]
            #body
        return self.params, self.state

algo = make(Own, logdir, learning_rate=0.1, callbacks=[cool], **options)
"""
ADDED = ("#more", 'metrics["close"] = abs(error) < self.limit\n        #more')


def build(logdir, *edits, **options):
    text = PROGRAM
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    exec(text, names := {"__name__": "__main__", "logdir": logdir, "options": options})
    return names["algo"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    algo = build(tmp_path_factory.mktemp("metrics") / "run")
    algo.run()
    return algo


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.logdir, tmp_path / "run")


def test_a_finished_run_is_still_itself_and_can_be_scored_anew(finished, copy):
    rows = regression_data()["validation"]
    error = rows["features"] @ finished.params["kernel"][:, 0] + finished.params["bias"]
    algo = build(copy, ADDED)
    assert algo.evaluate()["close"] == pytest.approx(np.mean(abs(error - rows["target"]) < 0.5))
    assert_same(algo.run(), (finished.params, finished.state))
    assert algo.history.equals(finished.history)


def test_a_run_goes_on_through_two_additions(finished, copy):
    build(copy, ADDED, epochs=3).run()
    second = ("#more", 'metrics["a"] = Total(jnp.ones(3)); metrics["z"] = Variance(error)')
    algo, fresh = build(copy, ADDED, second, epochs=4), build(None, epochs=4)
    assert_same(algo.run(), fresh.run())
    assert algo.history[fresh.history.columns].equals(fresh.history)
    assert algo.history["train/close"].isna().tolist() == [True, True, False, False]
    assert algo.history["validation/z"].isna().tolist() == [True, True, True, False]
    with pytest.raises(RunDirectoryError, match="different run"):
        build(copy, ADDED, second, ("< self.limit", "> self.limit"), epochs=4).run()


@pytest.mark.parametrize(
    "edit",
    [
        ("return error**2", "return error**4"),
        ("[1.0, 0.0]", "[1.0, 0.5]"),
        ('"gain": 1.0', '"gain": 2.0'),
        ('"mae": abs(error)', '"mae": 2 * abs(error)'),
        ('"mae": abs(error), ', ""),
        ("math.sqrt", "math.exp"),
        ("e, 0.5", "e, 0.9"),
        ("Aux(state, metrics)", "Aux(state, metrics, weight=1)"),
        ("#more", "if len(error) == 5: metrics['mae'] *= 2"),  # only the last batch of evaluation
        ("#more", "if self.epoch == 1: error *= 2"),
        ("0.01 * means", "0.02 * means"),
        ("0.5 + 0.1", "0.6 + 0.1"),
    ],
    ids=lambda edit: edit[1],
)
def test_any_other_edit_beside_it_is_refused(edit, copy):
    with pytest.raises(RunDirectoryError, match="different run"):
        build(copy, ADDED, edit).run()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "edit", "reason"),
    [
        (("#body", "self.learning_rate /= len(means)"), None, r"run\(\) takes the metrics as a"),
        (('row["validation/mae"]', 'row.get("validation/close", 1)'), None, "looks up 'close'"),
        (("#body", "self.stage = 2"), ("#more", "if self.stage == 2: error *= 2"), "uses stage"),
        (("#body", 'CFG["late"] = 1'), ("#more", 'if "late" in CFG: error *= 2'), "uses CFG"),
        (("#body", "LOG.append(epoch)"), ("#more", "if LOG: error *= 2"), "uses LOG"),
        (("#body", 'CFG["gain"] = 2.0'), ('CFG["gain"] *', 'CFG["gain"] ** 2 *'), "was edited"),
    ],
    ids=["whole", "optional", "attribute", "global", "log", "retraced"],
)
def test_an_addition_is_refused_where_the_past_may_have_differed(before, edit, reason, tmp_path):
    build(tmp_path, before).run()
    with pytest.raises(RunDirectoryError, match=reason):
        build(tmp_path, before, ADDED, *filter(None, [edit])).run()


def test_an_interrupted_epoch_keeps_its_sums_and_shows_no_part_of_a_mean(finished, tmp_path):
    with pytest.raises(RunPaused):
        build(tmp_path, execution=Execution(max_time=1e-9)).run()
    assert 0 < load_run(tmp_path).step < 4
    algo = build(tmp_path, ADDED)
    assert_same(algo.run(), (finished.params, finished.state))
    assert algo.history[finished.history.columns].equals(finished.history)
    assert algo.history["train/close"].isna().tolist() == [True, False]
    assert algo.history["validation/close"].notna().all()


@pytest.mark.slow
def test_an_epoch_that_was_trained_and_evaluated_has_the_new_columns_too(tmp_path):
    crash = ("#body", "if options['epochs'] == 2: raise Crash")
    with pytest.raises(Crash):
        build(tmp_path, crash, epochs=2).run()
    algo = build(tmp_path, crash, ADDED, epochs=3)
    algo.callbacks.append(lambda algo, row: print(row["train/close"], row["validation/close"]))
    algo.run()
    seen = algo.history[["train/close", "validation/close"]].isna().all(axis=1)
    assert seen.tolist() == [True, False, False]


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("microbatches", [1, 2])
def test_dropout_statistics_and_accumulation_resume_bit_for_bit(microbatches, tmp_path):
    options = {"model": LinenNet(), "optimization": Optimization(microbatches=microbatches)}
    build(tmp_path, **options).run()
    longer = build(tmp_path, ADDED, epochs=4, **options)
    assert_same(longer.run(), build(None, epochs=4, **options).run())


@pytest.mark.slow
def test_a_loop_of_own_batches_and_phases_may_gain_a_metric(tmp_path):
    own = ("self.train_epoch()", "self.train_step(next(self.first_batches(1)))")
    phases = "def phases(self): return [Phase('a', self._loss), Phase('b', self._loss, every=2)]"
    edits = [own, ("def run", f"{phases}\n    def run"), ('0.01 * means["rmse"]', "0.01")]
    edits += [("validation/mae", "validation/a_mae")]
    build(tmp_path, *edits).run()
    assert_same(build(tmp_path, *edits, ADDED, epochs=4).run(), build(None, *edits, epochs=4).run())


@pytest.mark.slow
def test_a_subclass_may_add_a_metric_to_a_built_in_run(tmp_path):
    class Scored(SupervisedTraining):
        def _loss(self, params, state, batch, ctx):
            loss, aux = super()._loss(params, state, batch, ctx)
            return loss, Aux(aux.state, aux.metrics | {"size": batch["target"]}, aux.weight)

    def run(kind, logdir, epochs):
        options = {"task": "regression", "checkpoints": Checkpoints(keep=1), "epochs": epochs}
        return make(kind, logdir, model=MLP(1, hidden=(4,)), **options).run()

    run(SupervisedTraining, tmp_path, 1)
    assert_same(run(Scored, tmp_path, 2), run(SupervisedTraining, None, 2))


TREES = """
import collections, numpy as np
from trainalgo.algos import Aux, TrainingAlgo

Rows = collections.namedtuple("Rows", "x y")
X = np.arange(16.0).reshape(8, 2) / 9

class Own(TrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        x, y = batch if isinstance(batch, tuple) else (batch["s"]["x"], batch["s"]["y"])
        error = x @ params - y
        metrics = {}
        #more
        return (error**2).mean(), Aux(state, metrics)
    def run(self):
        for _ in self.epoch_loop():
            if self.dataset is None:
                self.train_step(Rows(X, X[:, 0]))
            else:
                self.train_epoch()
        return self.params, self.state

def stream():
    yield {"s": {"x": X, "y": X[:, 0]}}

algo = Own(logdir, stream if streamed else None, 4, None, params=np.zeros(2), epochs=epochs)
"""


@pytest.mark.parametrize("streamed", [True, False], ids=["nested stream", "named tuple"])
def test_a_metric_can_be_added_whatever_holds_the_batch(streamed, tmp_path):
    def run(logdir, epochs, line=""):
        names = {"__name__": "__main__", "logdir": logdir, "epochs": epochs, "streamed": streamed}
        exec(TREES.replace("#more", line), names)
        names["algo"].run()
        return names["algo"]

    run(tmp_path, 1)
    with pytest.raises(RunDirectoryError, match="was edited"):
        run(tmp_path, 2, 'metrics["mae"] = abs(error); error *= 2')
    longer = run(tmp_path, 2, 'metrics["mae"] = abs(error)')
    assert_same(longer.params, run(None, 2).params)
    assert longer.history["train/mae"].isna().tolist() == [True, False]
