"""The protocol: whose labels count, what the intervals mean, and resuming."""

import json
import shutil
import signal

import numpy as np
import pytest
import threadpoolctl
from scipy import stats
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from support import ROOT, assert_close, assert_same

from trainalgo.algos import (
    Aux,
    Checkpoints,
    ConfigError,
    DivergenceError,
    Execution,
    PretextTrainingAlgo,
    RunDirectoryError,
    RunPaused,
    load_run,
    pretrain_and_compare,
)
from trainalgo.algos.comparison import baselines, identity, report, search
from trainalgo.algos.comparison.compare import ComparisonRun
from trainalgo.algos.comparison.networks import NetworkTrainer
from trainalgo.algos.comparison.rows import labelled_rows, pretext_data
from trainalgo.algos.comparison.scoring import Metric
from trainalgo.algos.comparison.stages import Outcome, Stages
from trainalgo.algos.encoders import Pretrained
from trainalgo.algos.tasks.resampling import wilson
from trainalgo.data import Dataset
from trainalgo.models import MLP

RANDOM = np.random.default_rng(0)
Y = RANDOM.integers(3, size=400)
X = (1.5 * RANDOM.normal(size=(3, 6))[Y] + RANDOM.normal(size=(400, 6))).astype(np.float32)
DATA = Dataset((X[:100], Y[:100]), test=(X[300:], Y[300:]), unlabelled=X[100:300])
ENCODER = MLP(None, (8,), norm="batch")
QUICK = {"folds": 2, "finetune_rates": [0.02], "finetune_steps": 60, "labels": 30}


def compare(logdir, data=DATA, algo="vime", **options):
    defaults = QUICK | {"model": ENCODER, "steps": 40, "batch_size": 32}
    return pretrain_and_compare(logdir, data, algo, **defaults | options)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    return compare(tmp_path_factory.mktemp("comparison"))


def test_every_model_is_scored_and_the_best_network_predicts(done):
    summary = json.loads((done.logdir / "summary.json").read_text())
    models = {"linear_probe", "finetune", "supervised", "logistic_regression", "boosted_trees"}
    assert summary["test"].keys() == summary["validation"].keys() == models
    assert all(entry["accuracy"] > 0.7 for entry in summary["test"].values())
    assert summary["labels"] == {"used": 30, "held_out": 30, "folds": 2, "test": 100}
    assert (summary["format"], summary["steps"], summary["pretext_rows"]) == (1, 40, 300)

    table = done.table.set_index(["split", "model"])["accuracy"]
    networks = table["validation"][["vime/linear_probe", "vime/finetune", "supervised"]]
    assert networks[summary["chosen"]] == networks.max()
    run = load_run(done.logdir)
    assert run.logdir == done.logdir / summary["model"] and str(run.logdir) in str(done)
    assert np.mean(run.predict(X[300:]) == Y[300:]) == table["test"][summary["chosen"]]
    assert_close(run.predict_proba(X), done.model.predict_proba(X))
    assert_close(run.embed(X), done.encoder.embed(X))
    assert len(list(done.logdir.glob("vime/pretext/*/labelled/metadata.tsv"))) == 1


@pytest.mark.slow
def test_neither_hidden_labels_nor_test_rows_have_any_say(done):
    visible = labelled_rows(DATA, 30, 2, "auto", 0).inputs["features"]
    hidden = ~(X[:100, None] == visible).all(-1).any(-1)
    assert hidden.sum() == 70
    train = (X[:100], np.where(hidden, (Y[:100] + 1) % 3, Y[:100]))
    other = compare(None, Dataset(train, test=(-X[300:], Y[:100]), unlabelled=X[100:300]))
    assert other.summary["validation"] == done.summary["validation"]
    assert other.summary["chosen"] == done.summary["chosen"]
    assert_same(other.model.params, done.model.params)


@pytest.mark.slow
def test_every_stage_resumes_to_the_same_result(done, tmp_path, at_steps, monkeypatch):
    tuned, tune = [], NetworkTrainer._tune
    monkeypatch.setattr(NetworkTrainer, "_tune", lambda *args: tuned.append(1) or tune(*args))
    at_steps |= {25: signal.SIGTERM}
    with pytest.raises(RunPaused):
        compare(tmp_path)
    with pytest.raises(RunDirectoryError, match="has not ended"):
        load_run(tmp_path)
    at_steps |= {2: signal.SIGTERM}  # within the probe's refit
    with pytest.raises(RunPaused):
        compare(tmp_path)
    with pytest.raises(RunPaused, match="max_time"):
        compare(tmp_path, execution=Execution(max_time=1e-3))
    resumed = compare(tmp_path)
    assert resumed.summary == done.summary and len(tuned) == 3
    assert_same(resumed.model.params, done.model.params)

    next(tmp_path.glob("stages/boosted*")).write_bytes(b"PK")
    with pytest.warns(RuntimeWarning, match="damaged"):
        again = compare(tmp_path)
    assert again.summary == done.summary and len(tuned) == 3
    assert_same(again.model.params, done.model.params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": 40}, "labels was 30 and is now 40"),
        ({"algo": "dino"}, "algo was vime"),
        ({"data": Dataset((X, Y))}, "data 'train' is different"),
        ({"data": Dataset(**DATA.splits, classes=[*"abc"])}, "data classes is different"),
        ({"reconstruction_weight": 2.0}, "reconstruction_weight was 100.0"),
    ],
)
def test_a_different_comparison_changes_nothing_in_the_folder(done, change, message):
    def files():
        return {path: path.read_bytes() for path in done.logdir.rglob("*") if path.is_file()}

    before = files()
    with pytest.raises(RunDirectoryError, match=message):
        compare(done.logdir, attachments={"config.json": {}}, **change)
    assert files() == before


@pytest.mark.slow
def test_more_labels_reuse_an_encoder_for_numbers(done, tmp_path):
    data = Dataset((X[:300], 50 + 10 * X[:300, 0]), test=(X[300:], 50 + 10 * X[300:, 0]))
    options = QUICK | {"labels": None, "folds": 1}
    earlier = shutil.copytree(done.logdir, tmp_path / "earlier")
    result = pretrain_and_compare(tmp_path / "later", data, from_run=earlier, **options)
    test = result.summary["test"]
    assert test["ridge_regression"]["rmse"] < 0.1 < test["finetune"]["rmse"] < 5
    assert "ridge regression" in result.summary["cautions"][0]
    assert "vime fine-tune" in str(result) and "lower is better" in str(result)
    shutil.rmtree(earlier)
    assert_close(load_run(tmp_path / "later").embed(X), done.encoder.embed(X))


@pytest.mark.slow
def test_other_settings_move_aside_whole_and_a_longer_budget_keeps_the_old_networks(done, tmp_path):
    first = shutil.copytree(done.logdir, tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="reconstruction_weight was 100.0.*run-2"):
        other = compare(first, reconstruction_weight=2.0, checkpoints=Checkpoints(on_change="new"))
    assert other.logdir == tmp_path / "run-2"
    assert (first / "summary.json").read_bytes() == (done.logdir / "summary.json").read_bytes()
    longer = compare(first, steps=60)
    assert longer.summary["settings"]["vime/finetune"]["run"] == "vime/finetune-2"
    assert longer.summary["settings"]["supervised"]["run"] == "supervised"
    assert_same(*(load_run(run / "vime/finetune").params for run in (first, done.logdir)))


@pytest.mark.parametrize("metric", ["accuracy", "roc_auc"])
def test_a_rare_class_gets_cautions_and_no_verdict(metric):
    data = Dataset((X[:60], np.arange(60) < 3), test=(X[60:80], np.zeros(20, bool)))
    rows, score = labelled_rows(data, None, 2, "auto", 0), Metric.named("classification", metric)
    outcomes = {
        name: Outcome({}, np.tile([p, 1 - p], (60, 1)), np.tile([p, 1 - p], (20, 1)))
        for name, p in {"vime/finetune": 0.6, "supervised": 0.7, "boosted_trees": 0.95}.items()
    }
    scored = report.score_all(outcomes, rows, score)
    assert report.verdict(scored, "vime/finetune", rows, score)["pretraining"] == "unknown"
    cautions = report.cautions(scored, "supervised", rows, score)
    assert cautions[-1] == "The test has no row of 'True'."
    assert [c[:41] for c in cautions[:-1]] == (
        ["No network beats always answering 'False'"] if metric == "accuracy" else []
    )


def test_a_search_that_only_diverges_is_an_error():
    rows = labelled_rows(DATA, 30, 2, "auto", 0)
    trainer = NetworkTrainer(rows, Metric.named("classification", None), [1e30], 60, 0)
    with pytest.raises(DivergenceError, match="Lower the fine-tuning rates"):
        trainer._tune(Pretrained(ENCODER, None, None), frozen=False)


class Exploding(PretextTrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        return self.apply(params, state, ctx, batch["features"])[0].sum() * np.nan, Aux()


class Spreading(PretextTrainingAlgo):
    strength = 1.0

    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        return self.strength * ((out.var(0) - 1) ** 2).mean(), Aux(state)


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.slow
def test_own_subclasses_join_in_and_one_failure_spares_the_others():
    result = compare(None, algo=[Exploding, Spreading], strength=2.0)
    assert result.encoder.strength == 2 and result.summary["algo"] == "Spreading"
    assert "Exploding failed" in str(result) and "Spreading fine-tune" in str(result)
    assert result.encoder.params.keys() == {"dense_0", "norm_0"}


@pytest.mark.slow
def test_the_search_takes_the_steps_that_the_engine_would():
    rows = labelled_rows(Dataset((X[:40], Y[:40]), (X[40:], Y[40:])), None, None, "auto", 0)
    trainer = NetworkTrainer(rows, Metric.named("classification", "loss"), [1e-6, 0.01], 40, 0)
    source = Pretrained(ENCODER, None, None)
    tuned = trainer._tune(source, frozen=False)
    assert tuned.settings == {"learning_rate": 0.01, "steps": 40}
    algo = trainer._build(None, source, False, **tuned.settings)
    algo.dataset = Dataset((X[:40], Y[:40]))  # one batch, so that the order plays no part
    algo.run()
    assert_close(tuned.held_out, algo.predict_proba(X[40:]), 1e-3)


@pytest.mark.slow
def test_trials_run_together_as_they_do_in_turn(monkeypatch):
    rows = labelled_rows(DATA, 31, 2, "auto", 0)
    trainer = NetworkTrainer(rows, Metric.named("classification", None), [1e-6, 0.01], 40, 0)
    found = []
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(search, "default_backend", lambda backend=backend: backend)
        found.append(trainer._tune(Pretrained(ENCODER, None, None), frozen=False))
    assert found[0].settings == found[1].settings
    assert_close(found[0].held_out, found[1].held_out, 1e-3)


def test_folds_hold_each_label_out_once_and_the_budget_includes_validation():
    data = Dataset((X[:200], Y[:200]), (X[200:300], Y[200:300]), (X[300:], Y[300:]))
    rows = labelled_rows(data, 0.2, None, "auto", 1)
    assert len(rows.target) == 60 and list(rows.data) == ["train"]
    assert sorted(np.concatenate(rows.folds)) == list(range(60)) and len(rows.folds) == 5
    counts = [np.bincount(rows.target[fold], minlength=3) for fold in rows.folds]
    assert np.ptp(counts, axis=0).max() <= 1
    assert [len(fold) for fold in labelled_rows(data, 60, 1, "auto", 1).folds] == [12]
    pool = pretext_data(data, 0)
    both = np.concatenate([pool[name]["features"] for name in pool])
    assert sorted(both[:, 0]) == sorted(X[:300, 0]) and pool.rows("validation") == 32


def test_baselines_predict_out_of_fold_as_scikit_learn_does():
    x = X[:50] / X[:50].std()
    rows = labelled_rows(Dataset((x, x[:, 0] + RANDOM.normal(size=50))), None, 5, "auto", 0)
    found = baselines.linear_model(rows, Metric.named("regression", None))
    splits = [(rows.trained_on(fold), fold) for fold in rows.folds]
    peer = cross_val_predict(Ridge(found.settings["penalty"]), x, rows.target, cv=splits)
    assert_close(found.held_out[:, 0], peer[np.concatenate(rows.folds)], 0.03)


@pytest.mark.slow
def test_a_fold_may_lack_classes():
    data = Dataset((X[:5], np.array([0, 0, 0, 0, 2])), test=(X[5:7], np.array([1, 2])))
    with pytest.warns(RuntimeWarning, match="None of the 5 labels is 1"):
        rows = labelled_rows(data, None, 5, "auto", 0)
    metric = Metric.named("classification", None)
    for found in (baselines.linear_model(rows, metric), baselines.boosted_trees(rows, metric, 0)):
        assert found.held_out.shape == (5, 3) and not found.test[:, 1].any()


def test_baselines_fit_on_one_thread_of_each_pool(monkeypatch):
    seen, fit = [], HistGradientBoostingClassifier.fit

    def spy(*args):
        seen.extend(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        return fit(*args)

    monkeypatch.setattr(HistGradientBoostingClassifier, "fit", spy)
    monkeypatch.setattr(baselines, "ROUNDS", (1,))
    wide = Dataset((RANDOM.normal(size=(600, 500)), np.arange(600) % 2))
    with threadpoolctl.threadpool_limits(2):
        rows = labelled_rows(wide, None, 1, "auto", 0)
        baselines.boosted_trees(rows, Metric.named("classification", None), 0)
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {2}
    assert set(seen) == {1}


def test_a_large_target_keeps_its_digits():
    target = 1.7e9 + 10 * X[:60, 0].astype(float)
    rows = labelled_rows(Dataset((X[:60], target)), None, 2, "auto", 0)
    found = baselines.linear_model(rows, Metric.named("regression", None))
    assert np.abs(found.held_out[:, 0] - target[np.concatenate(rows.folds)]).max() < 0.5


def test_scores_and_intervals_match_their_peers():
    random = np.random.default_rng(1)
    truth = (random.random(1500) < 0.3).astype(int)
    base = truth + random.normal(size=1500)
    shares = [1 / (1 + np.exp(0.5 - x)) for x in (base, base + 0.2 * (2 * truth - 1))]
    a, b = (np.stack([1 - p, p], 1) for p in shares)
    found = Metric.named("classification", None).report({"a": a, "b": b}, truth, "a")["b"]
    assert found["balanced_accuracy"] == metrics.balanced_accuracy_score(truth, b.argmax(1))
    assert found["loss"] == pytest.approx(metrics.log_loss(truth, b))
    right = [guess.argmax(1) == truth for guess in (a, b)]
    peer = stats.binomtest(int(right[1].sum()), 1500).proportion_ci(method="wilson")
    assert found["interval"] == pytest.approx(tuple(peer))
    paired = stats.ttest_rel(*(x.astype(float) for x in right[::-1])).confidence_interval()
    assert found["difference_interval"] == pytest.approx(tuple(paired), abs=0.003)
    assert wilson(1.0, 10)[0] == pytest.approx(0.7225, abs=1e-4)


@pytest.mark.parametrize(
    ("metric", "interval", "expected"),
    [
        ("accuracy", (0.01, 0.2), "helped"),
        ("accuracy", (0.0, 0.2), "unclear"),
        ("accuracy", (-0.2, -0.1), "hurt"),
        ("loss", (-0.2, -0.1), "helped"),
        ("roc_auc", (np.nan, np.nan), "unknown"),
    ],
)
def test_the_verdict_follows_the_paired_interval(metric, interval, expected):
    rows = labelled_rows(DATA, 30, 2, "auto", 0)
    scored = {split: {"x": {"difference_interval": interval}} for split in report.SPLITS}
    found = report.verdict(scored, "x", rows, Metric.named("classification", metric))
    assert found["pretraining"] == expected


def test_the_rows_that_chose_a_network_do_not_judge_it_beside_a_test():
    rows = labelled_rows(Dataset((X[:300], Y[:300]), test=(X[350:], Y[350:])), None, 2, "auto", 0)
    intervals = {"validation": (0.01, 0.2), "test": (-0.1, 0.1)}
    scored = {split: {"x": {"difference_interval": ends}} for split, ends in intervals.items()}
    found = report.verdict(scored, "x", rows, Metric.named("classification", None))
    assert (found["pretraining"], found["split"]) == ("unclear", "test")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "qmatch"}, "Did you mean 'q_match'"),
        ({"algo": MLP}, "subclass of PretextTrainingAlgo"),
        ({"algo": PretextTrainingAlgo}, "has no _loss"),
        ({"algo": ["vime", "all"]}, "different names"),
        ({"algo": "absent.py:Mine"}, "not a Python file"),
        ({"labels": 101}, "at most the 100 labelled rows"),
        ({"labels": 1.5}, "fraction"),
        ({"labels": 0.01}, "At least 4 labels are needed, not 1"),
        ({"folds": 31}, "Use fewer folds"),
        ({"metric": "rmse"}, "no metric 'rmse' for classification"),
        ({"reconstruction": 1}, "Did you mean 'reconstruction_weight'"),
        ({"xyz": 1}, "Its own settings are: corruption, reconstruction_weight"),
        ({"data": Dataset((X, Y - 1))}, "split called 'unlabelled'"),
        ({"corruption": 2}, "between 0 and 1"),
        ({"finetune_rates": []}, "empty"),
        ({"from_run": "earlier"}, "leave out"),
        ({"data": Dataset((X, Y, {"sample_weight": Y}))}, "counts all rows alike"),
        ({"data": Dataset((X, Y), test=(X[:9], Y[:9]))}, "Every test row copies"),
        ({"data": Dataset(X)}, "no target"),
        ({"data": Dataset((X, Y), extra=X)}, "split extra has no use"),
        ({"data": Dataset((X, np.eye(3)[Y]))}, "one class number"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        compare(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_comparison_of_format_1_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "comparison-1", tmp_path / "run")
    run, x = load_run(folder), np.eye(3, dtype=np.float32)
    assert_close(run.predict_proba(x)[:, 1], np.array([0.555813, 0.506456, 0.520771]))
    assert_close(run.embed(x), np.array([[0, 1.277521], [0, 0.045977], [0.248983, 0.246534]]))
    with pytest.raises(RunDirectoryError, match="labels was 40 and is now 30"):
        compare(folder, folds=2, finetune_rates=[0.01], finetune_steps=20, data=Dataset((X, Y)))

    # Its data was not kept, so its own record stands in for the same question.
    asked = json.loads((folder / "comparison.json").read_text())["identity"]
    asked |= identity._meaning(("0", "1"), None, ())
    for _ in range(2):  # the second time, from the record as this release writes it
        stages = Stages(folder, Checkpoints(), Execution())
        found = stages.run(asked, [], lambda s=stages: s.once("boosted_trees", s.key, pytest.fail))
        assert found.settings == {"leaves": 6, "rounds": 20}


@pytest.mark.parametrize(("kind", "kept"), [("table", "a/finetune"), ("series", "a/linear_probe")])
def test_one_lucky_row_does_not_choose_a_network_of_series(kind, kept):
    rows = labelled_rows(DATA, None, 2, "auto", 0)
    truth = np.eye(3)[rows.held_out_target]
    sure = np.r_[np.roll(truth[:1], 1, 1), truth[1:]]  # 99 of 100, and a Brier score of 0.02
    hesitant = 0.3 + 0.1 * truth  # 100 of 100, and 0.54
    found = {"a/linear_probe": sure, "a/finetune": hesitant}
    trainer = NetworkTrainer(rows, Metric.named(rows.kind, None), (0.01,), 1, 0, kind)
    outcomes = {name: Outcome({}, held_out, np.zeros(0)) for name, held_out in found.items()}
    assert ComparisonRun(None, trainer, {}, outcomes=outcomes)._best(outcomes) == kept
