"""Scores with intervals, --folds and report.html, through the command and from Python."""

import ast
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from sklearn import metrics

from trainalgo.algos import (
    ConfigError,
    assess,
    cross_validate,
    list_runs,
    load_run,
    predict_file,
    supervised_recipe,
)
from trainalgo.algos.assessment import rivals
from trainalgo.algos.assessment.cross_validation import Folds
from trainalgo.data import ReadOptions, load_dataset
from trainalgo.scripts import cli

pytestmark = pytest.mark.slow
SMALL = "--model mlp --model-args hidden=4 --epochs 2 --numeric-bins 0"
TINY_ENSEMBLE = {"hidden": 4, "members": 2, "embedding": 0}


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(200, 2)), columns=["a", "b"])
    frame["y"] = np.where(frame["a"] + random.normal(size=200) > 0, "fraud", "not fraud")
    frame.to_csv("t.csv", index=False)
    return frame


def train(flags, *more):
    cli.main(["train-supervised", *flags.split(), *more])


def scores(run):
    return json.loads(Path(run, "summary.json").read_text())["scores"]


def page(run):
    return BeautifulSoup(Path(run, "report.html").read_text(encoding="utf-8"), "html.parser")


def test_the_report_agrees_with_predict_and_is_never_stale(frame, capsys):
    frame[:140].to_csv("t.csv", index=False)
    frame[140:].to_csv("test.csv", index=False)
    flags = f"--data t.csv --test-data test.csv {SMALL} --logdir run"
    train(flags)
    found, printed = scores("run")["test"], capsys.readouterr().out
    assert list(found["models"]) == ["network", "linear_model", "boosted_trees"]
    auc = found["models"]["boosted_trees"]["roc_auc"]
    assert "{value:.3f} ({low:.3f} to {high:.3f})".format(**auc) in printed
    peer = predict_file("run", "test.csv").attrs["metrics"]  # whose positive class is the first
    for name in ("accuracy", "balanced_accuracy", "roc_auc", "pr_auc"):
        assert found["models"]["network"][name]["value"] == pytest.approx(peer[name])
    row = [cell.text for cell in page("run").select("tr.marked td")]
    assert [row[2], row[3], row[5]] == [f"{peer[n]:.1%}" for n in ("precision", "recall", "f1")]

    train(f"{flags} --epochs 3 --no-report")
    assert not Path("run/report.html").exists()
    train("--logdir run --steps 0")
    assert f"trained for {load_run('run').step} steps" in page("run").text


def test_a_users_text_stays_text(frame):
    column, label = "</svg></td><script>alert(1)</script>", '"><img src=x onerror=alert(1)>'
    target, file, run = "</title><b>&amp;", "<i onclick=x>.csv", "r <u>'$(touch x)"
    frame = frame.replace("fraud", label).rename(columns={"a": column, "y": target})
    frame.to_csv(file, index=False)
    train(SMALL, "--data", file, "--logdir", run)
    found = page(run)
    assert not found.select("script, img, b, i, u, link, [src], [href], [onclick], [onerror]")
    assert found.title.text.endswith(target) and target in found.h1.text
    assert file in found.text and found.select_one(".matrix tbody th").text == label
    assert column in [cell.text for cell in found.select(".bars tbody th")]
    command, code = (block.text for block in found.select("pre"))
    assert shlex.split(command)[3] == str(Path(run).absolute())
    assert ast.parse(code).body[1].value.args[0].value == str(Path(run).absolute())


def test_importance_is_the_closed_form_for_a_linear_model():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.uniform(-1, 1, (1500, 2)), columns=["a", "unused"])
    frame["kind"] = random.choice([*"pqr"], 1500)
    terms = {"a": 2 * frame["a"], "kind": frame["kind"].map({"p": -1, "q": 0, "r": 1})}
    frame["y"] = sum(terms.values())
    data = load_dataset(frame, options=ReadOptions(test_share=0.7, numeric_bins=4))
    algo = supervised_recipe(
        None, data, "mlp", model_args={"hidden": ()}, epochs=60, learning_rate=0.05
    )
    algo.run()
    found = assess(algo).summary["importance"]["columns"]
    assert list(found) == ["a", "kind", "unused"] and abs(found["unused"]["value"]) < 0.005
    for name, term in terms.items():  # shuffling adds twice a term's variance to the squared error
        assert found[name]["low"] < 2 * term.var() / frame["y"].var() < found[name]["high"]
        assert found[name]["high"] - found[name]["low"] < 0.3


def test_an_ensemble_without_a_test_is_scored_out_of_fold(frame, monkeypatch):
    frame["y"], learned, fit = frame["a"] + frame["b"] ** 2, [], rivals._each_output

    def spy(part, *arguments):
        learned.append((set(part.learned["target"]), set(part.held["target"])))
        return fit(part, *arguments)

    monkeypatch.setattr(rivals, "_each_output", spy)
    data = load_dataset(frame, options=ReadOptions(test_share=0))
    algo = supervised_recipe(None, data, model_args=TINY_ENSEMBLE, epochs=2)
    algo.run()
    found, truth = assess(algo), algo.dataset["train"]["target"]
    entry = found.summary["validation"]
    peer = metrics.root_mean_squared_error(truth, algo.predict_out_of_fold())
    assert entry["models"]["network"]["rmse"]["value"] == pytest.approx(peer, 1e-5)
    assert entry["rows"] == 200 and "coverage" not in entry
    assert [(len(a | b), len(a & b)) for a, b in learned] == [(200, 0)] * 4
    assert "chosen on these rows" in str(found) and "chosen on these rows" in found.html

    algo = supervised_recipe(None, load_dataset(frame), model_args=TINY_ENSEMBLE, epochs=2)
    algo.run()
    low, high = algo.predict_interval((test := algo.dataset["test"])["features"])
    held = np.mean((low <= test["target"]) & (test["target"] <= high))
    assert assess(algo).summary["test"]["coverage"]["y"]["value"] == pytest.approx(held)


def test_folds_score_every_row_once_and_resume(frame):
    flags = f"--data t.csv {SMALL} --folds 2 --logdir run"
    train(flags)
    found, chances = scores("run")["cross_validation"], np.full(200, np.nan)
    for number, rows in enumerate(Folds.of("t.csv", None, ReadOptions(), 2, 0, {}).rows, 1):
        fold = load_run(f"run/folds/{number}-of-2")
        assert fold.preprocessing.columns[0].centre == pytest.approx(
            frame["a"][rows["train"]].median()
        )
        chances[rows["test"]] = fold.predict_proba(frame.iloc[rows["test"]])[:, 0]
        own = metrics.roc_auc_score(frame["y"][rows["test"]] == "fraud", chances[rows["test"]])
        assert found["folds"][number - 1]["network"] == pytest.approx(own)
    pooled = metrics.roc_auc_score(frame["y"] == "fraud", chances)
    assert found["models"]["network"]["roc_auc"]["value"] == pytest.approx(pooled)
    assert list_runs("run")["cross_validation/roc_auc"][0] == pytest.approx(pooled)
    assert "test" not in json.loads(Path("run/summary.json").read_text())

    saved = {path: path.stat().st_mtime_ns for path in Path("run").rglob("manifest.json")}
    train("--logdir run --steps 0")
    assert scores("run")["cross_validation"] == found
    with pytest.raises(SystemExit, match="these folds have not been trained"):
        train("--logdir run --steps 0 --folds 3")
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("manifest.json")} == saved


def test_folds_pause_restart_and_repeat_from_config_and_from_python(frame):
    frame[:160].to_csv("t.csv", index=False)
    frame[160:].to_csv("test.csv", index=False)
    flags = f"--data t.csv --test-data test.csv {SMALL} --epochs 1 --folds 2 --logdir run"
    for _ in range(40):
        try:
            train(f"{flags} --max-time 0.000001")
            break
        except SystemExit as paused:
            assert paused.code == 75 and not Path("run/summary.json").exists()
    train("--config run --logdir again")
    same = {"model": "mlp", "model_args": {"hidden": 4}, "epochs": 1, "folds": 2}
    found = cross_validate(None, "t.csv", "test.csv", options=ReadOptions(numeric_bins=0), **same)
    assert scores("run") == scores("again") == found.summary
    assert (found.summary["cross_validation"]["rows"], found.summary["test"]["rows"]) == (160, 40)
    train(f"{flags} --learning-rate 0.1 --checkpoints.restart faster --no-report")
    assert (
        Path("run/earlier-1/folds/2-of-2").is_dir() and Path("run/earlier-1/report.html").exists()
    )
    assert list(scores("run")["cross_validation"]["models"]) == ["network"]


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_several_weighted_outputs_are_scored_as_predict_scores_them(task, frame):
    p, q = frame["a"] + frame["b"] ** 2, 100 * frame["b"]
    p, q = (p, q) if task == "regression" else ((p > 1) * 1, (q > 0) * 1)
    frame = frame[["a", "b"]].assign(w=np.arange(200) % 4, p=p.mask(p.index % 7 == 0), q=q)
    frame[:140].to_csv("t.csv", index=False)
    frame[140:].to_csv("test.csv", index=False)
    outputs = f"--target p,q --task {task} --weight w"
    train(f"--data t.csv --test-data test.csv {outputs} {SMALL} --logdir run")
    found, peer = scores("run")["test"], predict_file("run", "test.csv").attrs["metrics"]
    for name in ["r2"] if task == "regression" else ["accuracy", "f1_macro", "roc_auc"]:
        assert found["models"]["network"][name]["value"] == pytest.approx(peer[name], 1e-4)
    assert [len(found["outputs"][name]) for name in "pq"] == [3, 3]
    assert "A closer look at q" in page("run").text


@pytest.mark.parametrize("tie", ["group_by", "time_by", "copies"])
def test_folds_obey_groups_times_and_copies(tie, frame):
    keys = np.random.default_rng(1).integers(40, size=200)
    if tie == "copies":
        frame, options = frame.iloc[keys], ReadOptions()
    else:
        frame, options = frame.assign(key=keys), ReadOptions(**{tie: "key"})
    folds = Folds.of(frame, "y", options, 4, 0, {}).rows
    for rows in folds:
        train, validation, test = (keys[rows[name]] for name in ("train", "validation", "test"))
        assert sum(len(set(some)) for some in (train, validation, test)) == len(
            {*train, *validation, *test}
        )
        assert tie != "time_by" or train.max() < validation.min() <= validation.max() < test.min()
    scored = np.sort(np.concatenate([rows["test"] for rows in folds]))
    first = np.sort(keys)[100] if tie == "time_by" else 0
    assert len(folds) == 4 and np.array_equal(scored, np.flatnonzero(keys >= first))


def test_folds_leave_out_what_a_warm_start_has_seen(frame):
    frame[:120].to_csv("old.csv", index=False)
    train(f"--data old.csv {SMALL} --test-share 0 --validation-share 0 --logdir old")
    train(f"--data t.csv {SMALL} --warm-start old --folds 2 --logdir new")
    assert scores("new")["cross_validation"]["rows"] == 80
    assert "trained on them: 120 rows" in page("new").text
    with pytest.raises(SystemExit, match="trained on all the rows"):
        train(f"--data old.csv {SMALL} --warm-start old --folds 2 --logdir refused")


def test_urls_debug_runs_sweeps_and_runs_with_nothing_held_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    train(f"--data t.csv {SMALL} --folds 2 --logdir file://{tmp_path}/remote")
    assert f"--run file://{tmp_path}/remote" in page("remote").text
    assert load_run("remote/folds/2-of-2").finished
    capsys.readouterr()
    train(f"--data t.csv {SMALL} --debug --logdir debug")
    assert "with 95% intervals" in capsys.readouterr().out and not Path("debug").exists()
    cli.main(["sweep", *f"--data t.csv {SMALL} --seeds 1 --logdir sweep".split()])
    assert [*Path("sweep").rglob("summary.json")] and not [*Path("sweep").rglob("report.html")]
    train(f"--data t.csv {SMALL} --test-share 0 --validation-share 0 --logdir all")
    assert "No rows were held out" in page("all").text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train-supervised --data t.csv --folds 1", "--folds must be"),
        ("train-supervised --data t.csv --folds 201", "only 200 labelled rows"),
        ("train-supervised --data t.csv --folds 3 --test-share 0.3", "Leave out --test-share"),
        (
            "train-supervised --data t.csv --folds 3 --checkpoints.on-change continue",
            "new --logdir",
        ),
        ("train-supervised --folds 3", "--folds is for tables"),
        ("sweep --data t.csv --folds 3", "A sweep takes no --folds"),
    ],
)
def test_unsound_folds_are_refused_before_training(command, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        cli.main([*command.split(), "--logdir", "run"])
    assert not Path("run").exists()


def test_only_a_supervised_run_on_a_table_is_assessed():
    with pytest.raises(ConfigError, match="with its table"):
        assess("runs/first")
