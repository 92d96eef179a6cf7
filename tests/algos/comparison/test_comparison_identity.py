"""A comparison's folder answers the same question from what it holds, and no other."""

import json
import shutil

import flax.linen as nn
import pytest
from flax import nnx
from stored_comparison import compare
from stored_runs import X, Y
from support import ROOT

from trainalgo.algos import VIME, Checkpoints, RunDirectoryError, load_run, pretrain_and_compare
from trainalgo.algos.comparison import baselines
from trainalgo.algos.comparison.identity import of_encoder
from trainalgo.algos.comparison.networks import NetworkTrainer
from trainalgo.data import Dataset

STORED = ROOT / "tests" / "fixtures" / "comparisons"
CONTINUE = Checkpoints(on_change="continue")

pytestmark = pytest.mark.filterwarnings("ignore:Resuming", "ignore:.*collapsed")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "format-1", tmp_path / "run")


@pytest.mark.parametrize("version", [1, 2])
def test_finished_stages_of_each_format_are_reused(version, stored, monkeypatch):
    before = json.loads((stored / "summary.json").read_text())
    if version == 2:
        shutil.copy(STORED / "format-2.json", stored / "comparison.json")
    for owner, name in (NetworkTrainer, "_build"), (baselines, "_tuned"):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("A stage ran again."))
    result = compare(stored)
    assert result.summary["settings"] == before["settings"]
    for name, entry in before["test"].items():
        assert result.summary["test"][name]["loss"] == pytest.approx(entry["loss"])


def test_corrected_class_names_are_refused(stored):
    before = contents(stored)
    with pytest.raises(RunDirectoryError, match="classes is different"):
        compare(stored, classes=("yes", "no"))
    assert contents(stored) == before


@pytest.mark.slow
def test_going_on_with_corrected_class_names_predicts_them(stored):
    compare(stored, classes=("low", "high"), checkpoints=CONTINUE)
    assert load_run(stored).classes == ("low", "high")


@pytest.mark.parametrize(
    "name",
    ["summary.json", "comparison.json", "config.json", "stages/a", "supervised/a", "vime/a"],
)
def test_a_file_of_the_users_own_is_left_alone(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(RunDirectoryError, match=name.partition("/")[0]):
        compare(tmp_path, attachments={"config.json": {}})
    assert contents(tmp_path) == before


SLOPE = {"value": 0.1}


def leak(x):
    return nn.leaky_relu(x, SLOPE["value"])


class Leaky(nn.Module):
    @nn.compact
    def __call__(self, x):
        return leak(nn.Dense(3)(x))


class LeakyNNX(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return leak(self.dense(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Leaky, LeakyNNX])
def test_an_edited_encoder_gets_no_old_scores(kind, tmp_path, monkeypatch):
    """With `from_run`, no pre-training is there to notice the edit."""
    VIME(tmp_path / "first", Dataset(X), 8, kind(), steps=4, head_width=2).run()

    def reuse():
        data = Dataset((X[:40], Y[:40]), test=(X[40:], Y[40:]))
        labels = {"folds": 2, "finetune_rates": [0.01], "finetune_steps": 20}
        source = {"from_run": tmp_path / "first", "model": kind()}
        return pretrain_and_compare(tmp_path / "run", data, **source, **labels)

    assert reuse().summary == reuse().summary
    before = contents(tmp_path)
    monkeypatch.setitem(SLOPE, "value", 0.5)
    with pytest.raises(RunDirectoryError, match="code of the encoder is different"):
        reuse()
    assert contents(tmp_path) == before


def test_a_librarys_function_in_an_encoder_counts():
    relu, same, gelu = (nn.Sequential([nn.Dense(3), f]) for f in (nn.relu, nn.relu, nn.gelu))
    assert of_encoder(relu) == of_encoder(same) != of_encoder(gelu)
