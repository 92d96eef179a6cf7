"""Loading a run without its data, warm starts, and runs of every released format."""

import copy
import json
import pickle
import shutil

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from support import ROOT, LinenNet, Regression, assert_close, assert_same, make

from trainalgo.algos import (
    ConfigError,
    EarlyStopping,
    Optimization,
    RunDirectoryError,
    load_run,
    predict_file,
)
from trainalgo.algos.engine.storage.checkpoints import FORMAT
from trainalgo.models import MLP
from trainalgo.scripts import train_supervised

X = np.ones((3, 4), np.float32)
FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize(
    "options",
    [
        {"early_stopping": EarlyStopping("loss", "max")},
        {"optimization": Optimization(ema_decay=0.9)},
    ],
    ids=["best", "average"],
)
def test_a_loaded_run_has_what_run_returned(net, tmp_path, options):
    algo = make(logdir=tmp_path, model=net(), **options)
    result = algo.run()
    loaded = load_run(tmp_path, model=net())
    assert_same((loaded.params, loaded.state), result)
    assert_close(loaded.infer(X), algo.infer(X))
    assert type(loaded.trained_model()) is net
    pd.testing.assert_frame_equal(loaded.history, algo.history)
    with pytest.raises(ConfigError, match="not built in"):
        load_run(tmp_path).infer(X)


def test_a_folder_without_a_run_is_named(tmp_path):
    with pytest.raises(RunDirectoryError, match="holds no checkpoint"):
        load_run(tmp_path / "nothing")


@pytest.mark.slow
def test_a_warm_start_copies_what_fits_and_reports_the_rest(tmp_path):
    source = make(logdir=tmp_path, model=MLP(1, (8, 6, 2), norm="batch"))
    params, state = source.run()
    algo = make(model=MLP(1, (8, 6), norm="batch"))
    fresh = algo.params
    report = algo.warm_start(tmp_path, match=("*_0", "head"))
    assert report.loaded == ["dense_0/kernel", "head/bias", "norm_0/bias", "norm_0/scale"]
    assert report.mismatched == ["head/kernel"]
    assert report.kept == ["dense_1/kernel", "norm_1/bias", "norm_1/scale"]
    assert report.unused == ["dense_2/kernel", "norm_2/bias", "norm_2/scale"]
    assert_same(algo.params["dense_0"], params["dense_0"])
    assert_same(algo.params["dense_1"], fresh["dense_1"])
    assert_same(algo.state["batch_stats"]["norm_0"], state["batch_stats"]["norm_0"])


def test_a_warm_start_can_rename_and_must_match_something():
    source, algo = {"old": {"kernel": np.ones((4, 8))}}, make(model=LinenNet())
    with pytest.raises(ConfigError, match="No parameter of the source fits"):
        algo.warm_start(source)
    assert algo.warm_start(source, rename={"old": "hidden"}).loaded == ["hidden/kernel"]
    assert (algo.params["hidden"]["kernel"] == 1).all()


@pytest.mark.filterwarnings("ignore:Resuming")  # under other library versions
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_of_each_format_opens_predicts_and_continues(version, tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "fixture")
    expected = json.loads((folder / "run" / "summary.json").read_text())
    loaded = load_run(folder / "run")
    table = pd.read_csv(folder / "table.csv")
    assert (loaded.step, loaded.finished, loaded.classes) == (
        expected["steps"],
        True,
        ("no", "yes"),
    )
    assert_close(loaded.predict_proba(table)[:, 1], np.loadtxt(folder / "probabilities.txt"), 1e-4)

    flags = ["--config", folder / "run", "--data", folder / "table.csv", "--logdir", folder / "run"]
    train_supervised.main([*map(str, flags), "--epochs", "4"])
    longer = load_run(folder / "run").history
    assert len(longer) == 4
    pd.testing.assert_frame_equal(longer[:3], loaded.history)


def test_what_run_does_after_its_loop_is_loaded_too_and_is_not_done_twice(tmp_path):
    class Negates(Regression):
        def run(self):
            self.params = jax.tree.map(lambda p: -p, self.fit()[0])
            return self.params, self.state

    result = make(Negates, tmp_path).run()
    assert_same(load_run(tmp_path).params, result[0])
    assert_same(make(Negates, tmp_path).run(), result)


@pytest.mark.parametrize(
    ("name", "data"), [("s5", "series.ts"), ("fnet", "texts.csv"), ("adatape", "pictures")]
)
def test_runs_on_sequences_and_images_of_format_1_predict_as_they_did(name, data):
    folder = FIXTURES / "preprocessing-1"
    found = predict_file(folder / name, folder / data).iloc[:, -1]
    np.testing.assert_allclose(found, np.loadtxt(folder / f"{name}.txt"), atol=1e-4)


@pytest.mark.parametrize("name", ["comparison-1", "format-2/run"])
def test_a_loaded_run_can_be_pickled_and_copied_after_use(name, tmp_path):
    run = load_run(FIXTURES / name)
    x = np.ones((2, *run.info.task.feature_shape), np.float32)
    uses = ["predict_proba", "embed"] if name == "comparison-1" else ["predict_proba"]
    expected = [getattr(run, use)(x) for use in uses]
    joblib.dump(run, tmp_path / "run")
    for twin in pickle.loads(pickle.dumps(run)), copy.deepcopy(run), joblib.load(tmp_path / "run"):
        assert_same([getattr(twin, use)(x) for use in uses], expected)
