"""`train-pretext` on images, series and recordings, from files to predictions."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from encoder_references import FOLDER
from PIL import Image
from scipy.io import wavfile
from support import assert_close, assert_same, differ

from trainalgo.algos import load_pretrained, load_run, predict_file
from trainalgo.data import lazy_rows
from trainalgo.scripts import cli

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*collapsed")]
RANDOM = np.random.default_rng(0)
SHORT = "--folds 2 --finetune-rates 0.02 --finetune-steps 40"
SMALL_DILATED = "--model-args width=8 depth=0 last_width=8 --steps 10"


def run(command):
    cli.main(command.split())


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for index in range(60):
        name = ["red", "blue"][index % 2] if index < 40 else "unlabelled"
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        pixels = RANDOM.integers(0, 120, (16, 16, 3), np.uint8)
        pixels[..., 2 * (index % 2)] += 120
        Image.fromarray(pixels).save(f"photos/{name}/{index}.png")


def test_images_on_disk_stream_through_every_stage(monkeypatch):
    monkeypatch.setattr(lazy_rows, "MOST_BYTES_IN_MEMORY", 30_000)
    monkeypatch.setattr("trainalgo.algos.comparison.search.MOST_BYTES_AT_ONCE", 1)

    def whole(rows, *_, **__):
        assert not lazy_rows.is_on_disk(rows), "every row was read at once"
        return rows[:]

    monkeypatch.setattr(lazy_rows.LazyRows, "__array__", whole)
    flags = f"--model-args channels=4 width=8 --steps 10 --view-args grey=0 {SHORT}"
    run(command := f"train-pretext --data photos --logdir run {flags}")
    summary = summary_of("run")
    assert (summary["algo"], summary["pretext_rows"], summary["labels"]["used"]) == (
        "simclr",
        54,
        34,
    )
    assert set(summary["test"]) == {
        *("linear_probe", "finetune", "supervised", "initial_probe", "logistic_regression", "hog")
    }
    assert summary["test"]["linear_probe"]["accuracy"] == summary["test"]["hog"]["accuracy"] == 1
    stages = (load_run(f"run/{name}").settings for name in ("simclr/finetune", "supervised"))
    views = [{k: v for k, v in own.items() if k.startswith("views")} for own in stages]
    assert views[0] == views[1] != {}
    assert load_run("run/simclr/pretext").history["neighbours/accuracy"].iloc[-1] > 0.9
    found = predict_file("run/simclr/linear_probe", "photos/unlabelled")
    assert (found["prediction"] == ["red", "blue"] * 10).all()
    run(command)
    assert summary_of("run") == summary
    with pytest.raises(SystemExit, match="grey was 0"):
        run(command.replace("grey=0", "grey=0.5"))


def test_a_long_table_pre_trains_first_and_gets_values_later():
    level = RANDOM.random(40)
    waves = np.sin(np.arange(16) + 6 * RANDOM.random((40, 1))) + 5 * level[:, None]
    frame = pd.DataFrame({"machine": np.arange(40).repeat(16), "time": np.tile(range(16), 40)})
    frame["heat"] = waves.ravel()
    frame.to_csv("raw.csv", index=False)
    frame.assign(wear=1000 + 50 * level.repeat(16)).to_csv("worn.csv", index=False)
    run(f"train-pretext --data raw.csv --series-by machine --logdir first {SMALL_DILATED}")
    written = pd.read_csv("first/embeddings.csv")
    assert written["machine"].tolist() == list(range(40))
    run(f"train-pretext --data worn.csv --target wear --from-run first --logdir second {SHORT}")
    summary = summary_of("second")
    assert summary["test"]["linear_probe"]["r2"] > 0.9 and "minirocket" in summary["test"]
    assert predict_file("second/ts2vec/linear_probe", "worn.csv").attrs["metrics"]["r2"] > 0.9
    run("predict --run second --data raw.csv --embed")
    assert_close(pd.read_csv("embeddings.csv").to_numpy(), written.to_numpy())


def test_an_mlp_takes_whole_series_unless_its_run_began_by_row(capsys):
    unit = np.arange(40).repeat(10)
    frame = pd.DataFrame({"machine": unit, "time": np.tile(range(10), 40)})
    frame["heat"], frame["fault"] = RANDOM.random(400), np.array(["yes", "no"])[unit % 2]
    frame.to_csv("log.csv", index=False)
    command = f"train-pretext --data log.csv --target fault --steps 2 {SHORT} --model-args hidden=8"
    run(f"{command} --model mlp --logdir series")
    assert summary_of("series")["labels"]["test"] == 6
    for kind in "--kind table", "":
        run(f"{command} {kind} --logdir rows")
        assert summary_of("rows")["labels"]["test"] == 60


def test_recordings_are_told_by_their_spectra():
    for index in range(24):
        Path("calls", name := ["low", "high"][index % 2]).mkdir(parents=True, exist_ok=True)
        wave = np.sin(np.arange(600 + 9 * index) * (0.3 + index % 2) + index)
        wavfile.write(f"calls/{name}/{index}.wav", 4000, wave.astype(np.float32))
    run(f"train-pretext --data calls --labels 0 --logdir run {SMALL_DILATED}")
    found = pd.read_csv("run/embeddings.csv")
    vectors, is_low = found.iloc[:, 1:].to_numpy(), found["file"].str.startswith("low").to_numpy()
    nearest = np.linalg.norm(vectors[:, None] - vectors, axis=2).argsort(1)[:, 1]
    assert (is_low[nearest] == is_low).all() and load_run("run").model.reads == "spectra"


def test_a_published_encoder_is_adapted_in_its_last_layers_and_judged_against_itself(capsys):
    run(f"train-pretext --data photos --pretrained {FOLDER / 'dinov2'} --steps 4 --logdir run")
    assert "against the published encoder" in capsys.readouterr().out
    assert not {"supervised", "finetune"} & summary_of("run")["test"].keys()
    published = load_pretrained(FOLDER / "dinov2").weights()["params"]["network"]
    adapted = load_run("run/simclr/pretext").params["pretext"]["encoder"]["network"]
    assert_same(load_run("run/initial_probe").params["encoder"]["network"], published)
    assert_same(adapted["block_0"], published["block_0"])
    assert differ(adapted["block_1"], published["block_1"])
    files = sorted(Path("photos/red").iterdir())
    assert (load_run("run").predict(files, True) == "red").mean() > 0.9
    assert_close(load_run("run").embed(files), load_run("run/simclr/pretext").embed(files))


def test_supervised_commands_take_the_same_views():
    small = "--model-args channels=2 --steps 2"
    run(f"train-supervised --data photos --view-args crop=0.5 {small} --logdir run")
    assert load_run("run").settings["views.crop"] == 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--view-args flop=1", "Did you mean 'flip'"),
        ("--view-args crop=2", "between 0 and 1"),
        ("--model mlp --view-args crop=0.5", "are for images and series"),
        ("--algo ts2vec", "dilated, which .* takes series"),
        ("--algo mae --model cnn", "needs a vision transformer"),
        ("--unlabelled photos/red/0.png", "no folder of images"),
    ],
)
def test_mistakes_end_in_one_line(flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(f"train-pretext --data photos --logdir run {flags}")
    assert not Path("run").exists()
