"""`Checkpoints(restart=)` sets a run aside once for each label, and loses nothing."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, assert_same, curves, make, until_done

from trainalgo.algos import (
    Checkpoints,
    ConfigError,
    Execution,
    RunDirectoryError,
    list_runs,
    load_run,
    sweep,
)
from trainalgo.algos.engine.storage.fresh_start import start_afresh
from trainalgo.scripts import train_pretext, train_supervised


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def again(logdir, label="b", **options):
    return make(logdir=logdir, learning_rate=0.1, checkpoints=Checkpoints(restart=label), **options)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    algo = make(logdir=tmp_path_factory.mktemp("first"))
    algo.attachments = {"extra.json": [1]}
    algo.run()
    return algo.logdir


@pytest.fixture
def folder(first, tmp_path):
    return shutil.copytree(first, tmp_path / "run")


def test_a_requeued_job_starts_afresh_once_and_only_the_runs_files_move(first, folder):
    (folder / "notes.json").write_text("mine")
    assert again(folder).evaluate() == again(None).evaluate()
    algo, stops = until_done(lambda: again(folder, epochs=1, execution=Execution(max_time=1e-9)))
    assert stops and stops == sorted({*stops})
    assert_same(algo.run(), again(None, epochs=1).run())
    assert contents(folder / "earlier-1") == contents(first)
    assert (folder / "notes.json").read_text() == "mine" and not (folder / "earlier-2").exists()
    assert [step for step, _ in curves(folder)["train/loss"]] == [4]
    assert load_run(folder / "earlier-1").step == 8


def test_each_new_label_acts_whatever_the_folder_holds_and_no_old_one_does(folder):
    (folder / "checkpoints/000001/manifest.json").write_text('{"format": 99}')
    (folder / "earlier-1").mkdir()  # the user's own
    assert start_afresh(folder, "a") == folder / "earlier-2"
    again(folder, "b").run()
    assert start_afresh(folder, "a") is None
    assert start_afresh(folder, "c") == folder / "earlier-3"


def test_a_record_of_format_1_keeps_its_labels(folder):
    shutil.copy(ROOT / "tests/fixtures/records-1/restarts.json", folder)
    assert start_afresh(folder, "first") is None
    assert start_afresh(folder, "second") == folder / "earlier-1"


@pytest.mark.slow
def test_what_does_not_train_afresh_moves_nothing(folder):
    before = contents(folder)
    with pytest.raises(ConfigError, match="only evaluates"):
        again(folder, steps=0).run()
    again(folder, steps=1, execution=Execution(debug=True)).run()
    trained = make(logdir=folder)
    trained.run()
    trained.checkpoints = Checkpoints(restart="b")
    with pytest.raises(ConfigError, match="Construct a new one"):
        trained.run()
    with pytest.raises(ConfigError, match="must be a label"):
        Checkpoints(restart=True)
    assert contents(folder).items() >= before.items() and not any(folder.glob("earlier*"))


def test_a_move_that_is_cut_short_is_completed(first, folder, monkeypatch):
    rename = Path.rename
    with monkeypatch.context() as patch, pytest.raises(RunDirectoryError):
        patch.setattr(Path, "rename", lambda a, b: rename(a, b / "x" if a.is_dir() else b))
        start_afresh(folder, "b")
    assert load_run(folder).step == 8
    assert contents(start_afresh(folder, "b")) == contents(first)


def test_in_a_folder_of_release_0_1_the_users_files_stay(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2/run", tmp_path / "run")
    before = contents(folder)
    (folder / "notes.json").write_text("mine")
    assert contents(start_afresh(folder, "b")) == before


def test_a_folder_that_no_run_wrote_is_left_alone(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/model.pt").write_text("mine")
    with pytest.raises(RunDirectoryError, match="which no run wrote"):
        again(tmp_path).run()
    assert (tmp_path / "checkpoints/model.pt").exists()


@pytest.mark.slow
def test_by_flag_and_from_a_config(tmp_path):
    flags = f"--logdir {tmp_path} --epochs 1 --model-args hidden=[4]"
    train_supervised.main(flags.split())
    with pytest.raises(SystemExit, match=r"--checkpoints\.restart LABEL"):
        train_supervised.main(f"{flags} --seed 1".split())
    for _ in range(2):
        train_supervised.main(f"{flags} --seed 1 --checkpoints.restart b".split())
    train_supervised.main(f"--logdir {tmp_path} --config {tmp_path}".split())
    assert "restart" not in json.loads((tmp_path / "config.json").read_text())["checkpoints"]
    assert [load_run(path).settings["seed"] for path in tmp_path.glob("earlier*")] == [0]


@pytest.mark.slow
def test_a_comparison_starts_afresh_as_a_whole(folder):
    flags = f"--logdir {folder} --epochs 1 --algo vime --model-args hidden=[4] --labels 30"
    for label in "bb":
        train_pretext.main(f"{flags} --checkpoints.restart {label}".split())
    assert [path.name for path in folder.rglob("earlier*")] == ["earlier-1"]
    names = {path.name for path in start_afresh(folder, "c").iterdir()}
    assert names >= {"comparison.json", "summary.json", "stages", "vime"}
    assert load_run(folder / "earlier-2").finished


@pytest.mark.slow
def test_each_member_of_a_sweep_starts_afresh_once(tmp_path):
    sweep(lambda logdir, seed: make(logdir=logdir, seed=seed), tmp_path, seeds=2)
    for _ in range(2):
        sweep(lambda logdir, seed: again(logdir, seed=seed), tmp_path, seeds=2)
    assert list_runs(tmp_path)["learning_rate"].tolist() == [0.1, 0.001] * 2
