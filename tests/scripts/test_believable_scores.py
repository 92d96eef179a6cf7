"""A second command on an earlier run: warm starts, corrected labels and runs of release 0.1."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT

from trainalgo.data import load_dataset
from trainalgo.scripts import cli, train_sequence, train_supervised

pytestmark = pytest.mark.slow
QUICK = "--model mlp --model-args hidden=[8] --steps 2 --no-report"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    cli.main(command.split())


def loaded(flags, script=train_supervised):
    return script.load(script.read_flags(flags.split()))[1]


def scored(data):
    return {int(y) for name in data if name != "train" for y in data[name]["target"]}


def trained(data):
    return set(data["train"]["target"].astype(int).tolist())


def numbered(rows):
    """`y` numbers the rows."""
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 2)), columns=["a", "b"])
    return frame.assign(y=range(rows))


def test_a_warm_start_is_never_scored_on_its_sources_training_rows():
    numbered(100).to_csv("t.csv", index=False)
    run(f"train-supervised --data t.csv --logdir a {QUICK}")
    seen = trained(loaded("--data t.csv"))
    assert scored(loaded("--data t.csv --seed 1")) & seen
    unseen = set(range(100)) - seen
    assert scored(loaded("--data t.csv --warm-start a --seed 1")) == unseen
    assert set() < scored(loaded("--data t.csv --warm-start a --data-seed 1")) < unseen
    numbered(200)[::-1].to_csv("grown.csv", index=False)
    assert not scored(loaded("--data grown.csv --warm-start a")) & seen

    # A second generation answers for the first one's rows too.
    numbered(200)[100:].to_csv("later.csv", index=False)
    run(f"train-supervised --data later.csv --warm-start a --logdir b {QUICK}")
    seen |= trained(loaded("--data later.csv"))
    assert set() < scored(loaded("--data grown.csv --warm-start b")) < set(range(200)) - seen


def test_an_ensemble_s_validation_rows_count_as_trained_on():
    numbered(100).to_csv("t.csv", index=False)
    run(f"train-supervised --data t.csv --logdir a {QUICK} --model ensemble")
    test = set(loaded("--data t.csv")["test"]["target"].astype(int).tolist())
    assert scored(loaded("--data t.csv --warm-start a --seed 1")) == test
    assert scored(loaded("--data t.csv --warm-start a --data-seed 1")) < test


def test_a_warm_start_keeps_the_split_of_a_table_that_repeats_by_nature():
    numbered(200).assign(a=[*"pq"] * 100, b=[*"xxyy"] * 50).to_csv("t.csv", index=False)
    run(f"train-supervised --data t.csv --logdir a {QUICK}")
    assert scored(loaded("--data t.csv --warm-start a --seed 1")) == scored(loaded("--data t.csv"))


def test_a_warm_start_on_texts_is_not_scored_on_seen_ones_at_any_length():
    texts = [f"{n} is the number of this story" for n in range(60)]
    pd.DataFrame({"body": texts, "y": range(60)}).to_csv("t.csv", index=False)
    start = "--data t.csv --model fnet --tokenizer bytes"
    run(f"train-sequence {start} --logdir a --steps 1 --model-args width=8 depth=1")
    again = loaded(f"{start} --warm-start a --data-seed 1 --max-length 9", train_sequence)
    assert set() < scored(again) < scored(loaded(start, train_sequence))


@pytest.fixture
def released():
    """A run of release 0.1, which has no record of its rows, and its table."""
    stored = ROOT / "tests/fixtures/release-0.1"
    shutil.copytree(stored / "table", "old")
    shutil.copy(stored / "table.csv", "table.csv")
    return pd.read_csv("table.csv")


def test_the_rows_of_a_source_without_a_record_are_rebuilt_or_it_is_refused(released):
    own = loaded("--config old --logdir old")
    again = loaded("--data table.csv --warm-start old --seed 5")
    np.testing.assert_array_equal(again["test"]["features"], own["test"]["features"])
    Path("table.csv").unlink()
    released[:-9].to_csv("fewer.csv", index=False)
    with pytest.raises(SystemExit, match=r"does not record which rows.*--new-rows"):
        run("train-supervised --data fewer.csv --warm-start old")
    assert "test" in loaded("--data fewer.csv --warm-start old --new-rows")


def test_an_older_encoding_is_kept_only_for_the_same_question(released):
    assert loaded("--config old --logdir old").preprocessing.format == 1
    fresh = load_dataset("table.csv").preprocessing.format
    assert loaded("--config old --logdir old --numeric-bins 3").preprocessing.format == fresh > 1
    released.insert(0, "extra", np.cos(released.index))
    released.to_csv("table.csv", index=False)
    assert "extra" in loaded("--config old --logdir old").description["numeric"]


def test_corrected_labels_reach_predict():
    frame = numbered(200)
    command = "train-supervised --data t.csv --logdir run --model-args hidden=[8] --steps 60"
    command += " --learning-rate 0.05 --model mlp --no-report"
    frame.assign(y=np.where(frame["a"] > 0, "low", "medium")).to_csv("t.csv", index=False)
    run(command)
    right = np.where(frame["a"] > 0, "high", "low")  # the same class numbers under other names
    frame.assign(y=right).to_csv("t.csv", index=False)
    with pytest.raises(SystemExit, match="classes"):
        run(command)
    assert json.loads(Path("run/summary.json").read_text())["data"]["classes"] == ["low", "medium"]
    run(f"{command} --logdir again")
    run("predict --run again --data t.csv")
    assert (pd.read_csv("predictions.csv")["prediction"] == right).mean() > 0.9
