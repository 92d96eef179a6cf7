"""A run replaces and deletes only what a run wrote."""

import numpy as np
import pytest
from support import make

from trainalgo.algos import EarlyStopping, RunDirectoryError, Schedule, load_run, sweep


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def with_attachments(logdir, **options):
    algo = make(logdir=logdir, **options)
    algo.attachments |= {"config.json": {"format": 1}, "summary.json": None}
    return algo


@pytest.mark.parametrize(
    "name", ["config.json", "summary.json", "checkpoints/partial/model.pt", "checkpoints/7/a.pt"]
)
def test_a_users_file_is_neither_replaced_nor_deleted(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"format": 1}')
    before = contents(tmp_path)
    with pytest.raises(RunDirectoryError, match=name.partition("/")[0]):
        with_attachments(tmp_path).run()
    assert contents(tmp_path) == before


def test_a_file_that_is_added_to_a_runs_folder_stays_the_users(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "checkpoints").mkdir()
    make(logdir=tmp_path).run()
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(RunDirectoryError, match=r"holds config\.json, which no run wrote"):
        with_attachments(tmp_path, epochs=3).run()
    assert (tmp_path / "config.json").read_text() == (tmp_path / "notes.txt").read_text() == "mine"


def test_a_run_that_was_copied_without_hidden_files_is_still_a_run(tmp_path):
    with_attachments(tmp_path).run()
    (tmp_path / ".trainalgo").unlink()
    with_attachments(tmp_path, epochs=3).run()
    assert load_run(tmp_path).step == 12


def test_a_sweep_leaves_a_users_sweep_json_alone(tmp_path):
    (tmp_path / "sweep.json").write_text('{"method": "grid"}')
    with pytest.raises(RunDirectoryError, match=r"holds sweep\.json"):
        sweep(lambda logdir, seed: make(logdir=logdir, seed=seed), tmp_path)
    assert (tmp_path / "sweep.json").read_text() == '{"method": "grid"}'


def test_numpy_scalars_serve_as_settings(tmp_path):
    def build(number):
        return make(
            logdir=tmp_path,
            batch_size=number(16),
            epochs=number(2),
            eval_batch_size={"validation": number(7)},
            schedule=Schedule("cosine", number(2)),
            early_stopping=EarlyStopping(patience=number(3)),
        )

    first = build(np.int64).run()[0]
    np.testing.assert_array_equal(build(int).run()[0]["kernel"], first["kernel"])
