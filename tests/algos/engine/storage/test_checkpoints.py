"""When checkpoints are written, and what happens when the disk or the files fail."""

import errno
import json
import os
import resource
import shutil
from pathlib import Path

import pytest
from support import assert_same, assert_same_run, make

from trainalgo.algos import Checkpoints, EarlyStopping, RunDirectoryError, load_run
from trainalgo.algos.engine.storage import checkpoints

pytestmark = pytest.mark.optimised  # bits must repeat in the programs that users get

EVERY_EPOCH = Checkpoints(every_epochs=1)


def saved_steps(logdir):
    manifests = sorted(logdir.glob("checkpoints/??????/manifest.json"))
    return [json.loads(path.read_text())["step"] for path in manifests]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (Checkpoints(), [20]),
        (Checkpoints(every_steps=6, keep=9), [6, 12, 18, 20]),
        (Checkpoints(every_epochs=2, keep=9), [8, 16, 20]),
        (Checkpoints(every_epochs=1, keep=2), [16, 20]),
        (Checkpoints(keep=0), []),
    ],
)
def test_cadence_and_retention(tmp_path, options, steps):
    make(logdir=tmp_path, epochs=5, checkpoints=options).run()
    assert saved_steps(tmp_path) == steps


def test_saving_by_time(tmp_path):
    make(logdir=tmp_path, checkpoints=Checkpoints(every_seconds=1e-9, keep=9)).run()
    assert {1, 4, 8} <= set(saved_steps(tmp_path))


def test_the_best_checkpoint_outlives_the_newer_ones(tmp_path):
    stopping = EarlyStopping("loss", "max", patience=None)
    make(logdir=tmp_path, epochs=6, checkpoints=EVERY_EPOCH, early_stopping=stopping).run()
    assert saved_steps(tmp_path) == [4, 16, 20, 24]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    algo = make(logdir=tmp_path_factory.mktemp("original"), epochs=3, checkpoints=EVERY_EPOCH)
    algo.run()
    return algo


@pytest.fixture
def logdir(original, tmp_path):
    return shutil.copytree(original.logdir, tmp_path / "run")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "truncated arrays": lambda d: os.truncate(d / "arrays.npz", 10),
    "flipped bit": lambda d: flip_a_bit(d / "arrays.npz"),
    "missing arrays": lambda d: (d / "arrays.npz").unlink(),
    "edited state": lambda d: replace_text(d / "state.json", '"epoch": 3', '"epoch": 2'),
    "lost history": lambda d: os.truncate(d / "history.jsonl", 0),
    "empty manifest": lambda d: os.truncate(d / "manifest.json", 0),
    "edited manifest": lambda d: replace_text(d / "manifest.json", '"step": 12', '"step": 13'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(original, logdir, damage):
    DAMAGE[damage](logdir / "checkpoints" / "000003")
    algo = make(logdir=logdir, epochs=3)
    with pytest.warns(RuntimeWarning, match="000003 is damaged.*Using checkpoint 000002"):
        algo.run()
    assert_same_run(algo, original)
    assert saved_steps(logdir) == [4, 8, 12]


def test_with_no_whole_checkpoint_the_run_does_not_start_over(logdir):
    for folder in (logdir / "checkpoints").iterdir():
        (folder / "state.json").unlink()
    with pytest.raises(RunDirectoryError, match="No checkpoint is whole"):
        make(logdir=logdir, epochs=3).run()


def test_a_newer_format_is_refused(logdir):
    manifest = logdir / "checkpoints/000003/manifest.json"
    replace_text(manifest, f'"format": {checkpoints.FORMAT}', '"format": 99')
    for action in (make(logdir=logdir, epochs=3).run, lambda: load_run(logdir)):
        with pytest.raises(RunDirectoryError, match=r"has format 99.*Upgrade"):
            action()


def test_what_a_killed_save_left_behind_is_ignored(logdir):
    (logdir / "checkpoints/partial/arrays").mkdir(parents=True)
    make(logdir=logdir, epochs=4).run()
    assert sorted(os.listdir(logdir / "checkpoints")) == ["000002", "000003", "000004"]


@pytest.mark.parametrize("epochs", [4, 500], ids=["final save", "background save"])
def test_a_full_disk_is_reported_and_spares_earlier_checkpoints(
    original, logdir, epochs, monkeypatch
):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    algo = make(logdir=logdir, epochs=epochs, checkpoints=Checkpoints(every_epochs=1, keep=1))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "sync", full)
        with pytest.raises(RunDirectoryError, match=r"No space left.*Free some space"):
            algo.run()
    assert algo.epoch <= 5
    assert sorted(os.listdir(logdir / "checkpoints")) == ["000001", "000002", "000003"]
    assert_same(load_run(logdir).params, original.params)
    algo.epochs = algo.epoch  # with room again, the same object saves what it has
    algo.run()
    assert_same(load_run(logdir).params, algo.params)


@pytest.mark.parametrize("logs", [True, False], ids=["events", "arrays"])
def test_a_write_that_the_system_refuses_is_reported(logdir, logs, capsys):
    algo = make(logdir=logdir, epochs=4, writer=None if logs else make().writer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(RunDirectoryError, match="Cannot write to"):
            algo.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_run(logdir).step == 12


def test_an_unwritable_folder_is_reported_before_training(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(RunDirectoryError, match="Make it a writable folder"):
        make(logdir=tmp_path / "file" / "run").run()

    def read_only(*args, **kwargs):  # permissions would not stop a test that runs as root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    algo = make(logdir=tmp_path / "run")
    monkeypatch.setattr(Path, "mkdir", read_only)
    with pytest.raises(RunDirectoryError, match="Read-only file system"):
        algo.run()
    assert algo.step == 0
