import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from support import ROOT, TABLE_METHODS

from trainalgo.algos import load_run
from trainalgo.data import TablePreprocessing
from trainalgo.scripts import cli, train_pretext

STORED = ROOT / "tests" / "fixtures" / "comparisons"
PRETEXT = "--model-args hidden=8 --steps 40 --batch-size 32"
LABELS = "--folds 2 --finetune-rates 0.02 --finetune-steps 60"
OWN = """
from neighbour import NOISE
from trainalgo.algos import Aux, PretextTrainingAlgo
from trainalgo.models import MLP

class Mine(PretextTrainingAlgo):
    noise = NOISE

    def heads(self):
        return {"decoder": MLP(self.columns.features, ())}

    def _loss(self, params, state, batch, ctx):
        x = batch["features"]
        visible, _ = self.columns.hide(ctx.rng("hide"), x, self.noise)
        out, state = self.apply(params, state, ctx, visible)
        return ((out["decoder"] - x) ** 2).mean(), Aux(state)
"""


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    kind = random.integers(2, size=300)
    frame = pd.DataFrame({"id": [f"c{i}" for i in range(300)]})
    frame["size"], frame["age"] = (4 * kind + random.normal(size=(2, 300))).round(3)
    frame["colour"] = random.choice([*"rgb"], 300)
    frame["kind"] = np.array(["Small", "Large"])[kind]
    frame.assign(kind=frame["kind"].where(frame.index < 60)).to_csv("shop.csv", index=False)
    return frame


def run(command):
    cli.main(command.split())


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.slow
def test_empty_targets_pre_train_and_the_named_model_predicts(table, capsys):
    run(f"train-pretext --data shop.csv --target kind --logdir run {PRETEXT} {LABELS}")
    summary, printed = read("run/summary.json"), capsys.readouterr().out
    assert (summary["data"]["rows"], summary["pretext_rows"]) == (300, 291)
    assert summary["labels"] == {"used": 51, "held_out": 51, "folds": 2, "test": 9}
    assert all(summary["test"][k]["accuracy"] > 0.8 for k in ("linear_probe", "finetune"))
    assert "no clear difference" in printed and "trainalgo predict and load_run use" in printed
    assert read("run/preprocessing.json")["target"] == "kind"

    run("predict --run run --data shop.csv --out out.csv")
    found = pd.read_csv("out.csv")
    assert (found["prediction"] == table["kind"]).mean() > 0.95
    assert (found["prediction"] == load_run(f"run/{summary['model']}").predict(table, True)).all()

    run("train-pretext --config run --logdir run")
    assert read("run/summary.json") == summary
    with pytest.raises(SystemExit, match=r"labels was 51 and is now 20.*another --logdir"):
        run("train-pretext --config run --logdir run --labels 20")


@pytest.mark.slow
def test_no_target_gives_embeddings_whose_encoder_serves_when_labels_arrive(table):
    Path("methods").mkdir()
    Path("methods/mine.py").write_text(OWN)
    Path("methods/neighbour.py").write_text("NOISE = 0.3")
    table.drop(columns="kind").to_csv("raw.csv", index=False)
    own = "--algo methods/mine.py:Mine --algo-args noise=0.2"
    run(f"train-pretext --data raw.csv --logdir first {own} {PRETEXT}")
    written = pd.read_csv("first/embeddings.csv")
    assert written["id"].tolist() == table["id"].tolist()
    np.testing.assert_allclose(written.iloc[:, 1:], load_run("first").embed(table), atol=1e-5)

    # These rows alone would be scaled in another way.
    table[:80].assign(size=table["size"] + 1).to_csv("later.csv", index=False)
    run(f"train-pretext --data later.csv --from-run first --logdir second {LABELS}")
    columns = [read(f"{name}/preprocessing.json")["columns"] for name in ("first", "second")]
    assert columns[0] == columns[1]
    assert read("second/summary.json")["test"]["linear_probe"]["accuracy"] > 0.8
    run("predict --run second --data raw.csv --embed")
    pd.testing.assert_frame_equal(pd.read_csv("embeddings.csv"), written)
    with pytest.raises(SystemExit, match="leave out --steps"):
        run("train-pretext --data later.csv --from-run first --steps 5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--algo simclear", "Did you mean 'simclr'"),
        ("--algo broken.py:Mine", "broken.py, line 2, raised NameError"),
        ("--algo broken.py", "Name the class too"),
        ("--algo empty.py:Mine", "has no class 'Mine'"),
        ("--algo-args queue=3", "Did you mean 'queue_size'"),
        ("--algo-args seed=3", "seed is not one"),
        ("--labels 500", "at most the 51 labelled rows"),
        ("--unlabelled absent.csv", "--unlabelled '.*absent.csv' is not a file"),
        ("--from-run .", "holds no checkpoint"),
        ("--batch-size 1", "2 or more"),
    ],
)
def test_mistakes_end_in_one_line(flags, message):
    Path("broken.py").write_text("x = 1\ny\n")
    Path("empty.py").touch()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(f"train-pretext --data shop.csv --target kind --logdir run {flags}")
    assert not Path("run").exists()


@pytest.mark.parametrize("flags", ["--config theirs", "--logdir theirs --steps 0"])
def test_code_that_only_a_configuration_names_is_not_run(flags):
    Path("theirs").mkdir()
    Path("theirs/method.py").write_text("open('ran', 'w').close()")
    config = {"data": "shop.csv", "target": "kind", "algo": ["vime", "theirs/method.py:Mine"]}
    Path("theirs/config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"trust it, add --algo vime theirs/method\.py:Mine"):
        run(f"train-pretext {flags}")
    assert not Path("ran").exists()
    with pytest.raises(SystemExit, match="has no class 'Mine'"):
        run(f"train-pretext {flags} --algo vime theirs/method.py:Mine")
    assert Path("ran").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Resuming", "ignore:.*collapsed")
def test_a_paused_comparison_of_format_1_goes_on_with_its_own_encoding():
    shutil.copy(STORED / "dated.csv", ".")
    shutil.copytree(STORED / "paused-1", "run")
    with pytest.raises(SystemExit, match=r"grouping is different.*release 0\.1"):
        run("train-pretext --config run --logdir run --group-by age")
    run("train-pretext --config run --logdir run")
    assert read("run/summary.json")["steps"] == 20
    stored = TablePreprocessing.from_dict(read(STORED / "paused-1" / "preprocessing.json"))
    rows = pd.read_csv("dated.csv")
    assert (load_run("run").preprocessing.transform(rows) == stored.transform(rows)).all()


@pytest.mark.slow
def test_a_comparison_of_two_methods_survives_kills(capsys):
    flags = f"--data shop.csv --target kind --logdir run --algo q_match vime {PRETEXT} {LABELS}"
    command = [sys.executable, ROOT / "scripts" / "train_pretext.py", *flags.split()]
    for landmark in ("q_match/pretext/checkpoints", "vime/linear_probe"):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not Path("run", landmark).exists() and process.poll() is None:
                time.sleep(0.05)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    run(f"train-pretext {flags}")
    methods, printed = read("run/summary.json")["methods"], capsys.readouterr().out
    assert list(methods) == ["q_match", "vime"]
    for name, results in methods.items():
        assert results["validation"]["finetune"]["accuracy"] > 0.85
        assert f"{name} linear probe" in printed


@pytest.mark.slow
def test_every_method_pre_trains_an_encoder_that_tells_the_classes(table):
    """The stages on labels see only an encoder, so a linear model stands in for them."""
    run(f"train-pretext --data shop.csv --target kind --labels 0 --logdir run --algo all {PRETEXT}")
    methods = read("run/summary.json")["methods"]
    assert list(methods) == TABLE_METHODS
    for name, results in methods.items():
        embedded = load_run(f"run/{results['run']}").embed(table)
        assert (
            RidgeClassifier().fit(embedded, table["kind"]).score(embedded, table["kind"]) > 0.85
        ), name


@pytest.mark.slow
@pytest.mark.optimised
def test_pre_training_helps_on_the_default_data():
    """With the default method, encoder and labels, on a smaller budget."""
    assert train_pretext.read_flags([]).labels == 100
    run("train-pretext --steps 1200 --folds 2 --finetune-rates 0.001 --finetune-steps 200")
    test = read(next(Path("runs").glob("*/summary.json")))["test"]
    assert test["linear_probe"]["accuracy"] > max(test["supervised"]["accuracy"], 0.91)


def test_a_configuration_of_release_0_1_with_from_run_asks_for_no_pre_training():
    old = {
        "from_run": "first",
        "model": "mlp",
        "batch_size": 256,
        "schedule": {"warmup_steps": 100},
    }
    Path("old.json").write_text(json.dumps({"format": 1} | old))
    flags = train_pretext.read_flags(["--config", "old.json"])
    assert train_pretext.pretext_arguments(flags, None, None) == {}
