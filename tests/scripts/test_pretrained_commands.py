"""--pretrained, from a user's files to predictions, with tiny encoders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from encoder_references import FOLDER, WORDS
from PIL import Image
from support import ROOT, assert_close

from trainalgo.algos import load_pretrained, load_run, predict_file
from trainalgo.scripts import cli

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)


def run(command):
    cli.main(command.split())


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("dinov2", "bert"):
        shutil.copytree(FOLDER / name, name)
    for index in range(40):
        (folder := Path("photos", ["red", "blue"][index % 2])).mkdir(parents=True, exist_ok=True)
        pixels = RANDOM.integers(0, 120, (50, 60 + index, 3), np.uint8)
        pixels[..., 2 * (index % 2)] += 120
        Image.fromarray(pixels).save(folder / f"{index}.png")
    late = np.arange(200) % 2
    texts = [" ".join([*RANDOM.choice(WORDS[:4], 6), *[WORDS[5 - i]] * 6]) for i in late]
    table = pd.DataFrame({"note": texts, "age": RANDOM.normal(size=200).round(2), "mood": late})
    table.to_csv("notes.csv", index=False)


def test_photographs_train_resume_predict_embed_export_and_warm_start(capsys):
    command = "train-supervised --data photos --pretrained dinov2 --logdir run --steps 200"
    run(command)
    summary, source = read("run/summary.json"), str(Path("dinov2").absolute())
    assert summary["test"]["accuracy"] == 1 and read("run/config.json")["pretrained"] == source
    assert summary["pretrained"] == {"source": source, "digest": load_pretrained(source).digest}
    run(command)
    run("train-supervised --config run --logdir again")
    assert read("again/summary.json") == read("run/summary.json") == summary
    run("train-supervised --data photos --warm-start run --tuning lora --logdir lora --steps 0")
    assert read("lora/summary.json")["test"]["loss"] == pytest.approx(summary["test"]["loss"], 1e-2)

    shutil.rmtree("dinov2")
    found = predict_file("run", "photos")
    assert found.attrs["metrics"]["accuracy"] == 1
    assert predict_file("run", "photos", embed=True).filter(like="embedding").shape == (40, 16)
    run("export --run run --out model.jax")
    assert Path("model.jax").exists() and "add --pretrained" not in capsys.readouterr().out


@pytest.mark.parametrize("tuning", ["frozen", "lora", "full"])
def test_texts_are_learned_in_each_way(tuning):
    budget = "" if tuning == "frozen" else "--epochs 8 --learning-rate 0.002 --length-buckets 1"
    run(f"train-sequence --data notes.csv --pretrained bert --tuning {tuning} --logdir r {budget}")
    assert read("r/summary.json")["test"]["accuracy"] == 1
    trained, texts = load_run("r"), list(pd.read_csv("notes.csv")["note"][1:3])
    assert trained.predict(texts).tolist() == [1, 0]
    rows = trained.preprocessing.to_batch(texts)
    named = {name: rows[name] for name in trained.info.task.inputs}
    assert_close(
        trained.export().call(rows["features"], **named), trained.predict_proba(texts), 1e-4
    )


def test_a_tables_text_is_used_beside_its_other_columns(capsys):
    command = "train-supervised --data notes.csv --model mlp --epochs 20"
    run(f"{command} --logdir plain --no-report")
    assert "--pretrained" in capsys.readouterr().out
    run(f"{command} --pretrained bert --logdir run --folds 2")
    summary, table = read("run/summary.json"), pd.read_csv("notes.csv")
    assert summary["data"]["text"] == ["note"] and summary["validation"]["accuracy"] == 1
    raw = load_pretrained("bert").text_embedder()(list(table["note"]))
    run("train-pretext --data notes.csv --pretrained bert --steps 2 --logdir pretext")
    shutil.rmtree("bert")
    assert predict_file("run", "notes.csv").attrs["metrics"]["accuracy"] == 1
    assert len(predict_file("pretext", "notes.csv")) == 200
    centred = [x - x.mean(0) for x in (load_run("run").embed(table), raw)]
    assert_close(*(x / x.std() for x in centred), 1e-3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train-supervised --data photos --pretrained bert", "encodes text"),
        ("train-supervised --data photos --pretrained dinov2 --model cnn", "leave out --model"),
        ("train-supervised --data photos --tuning lora", "--tuning is for"),
        ("train-supervised --data notes.csv --pretrained bert --tuning full", "train-sequence"),
        ("train-sequence --data notes.csv --pretrained dinov2", "encodes images"),
        ("train-sequence --data notes.csv --pretrained bert --model s5", "leave out --model"),
        ("train-sequence --data notes.csv --pretrained bert --pretrain-steps 5", "not for"),
        ("train-pretext --data notes.csv --pretrained dinov2", "encodes images"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(command, message):
    with pytest.raises(SystemExit, match=message):
        run(command)
    assert not Path("runs").exists()


@pytest.mark.filterwarnings("ignore:.*untrained weights")
def test_few_photographs_or_texts_point_to_the_flag(capsys):
    for command in ("train-supervised --data photos", "train-sequence --data notes.csv"):
        run(f"{command} --steps 0")
        assert "add --pretrained" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "data"), [("image", "pictures"), ("text", "notes.csv")])
def test_stored_runs_of_each_format_compute_what_they_did(name, data):
    stored = ROOT / "tests" / "fixtures" / "pretrained-1"
    for kind in (name, "table") if name == "text" else (name,):
        found = predict_file(stored / kind, stored / data).iloc[:, -1].to_numpy()
        assert_close(found, np.loadtxt(stored / f"{kind}.txt"), 1e-4)
