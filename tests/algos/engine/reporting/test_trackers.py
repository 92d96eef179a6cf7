"""Several writers at once, and the life of a tracked run, against a tracker in memory."""

import json
import shutil
import types

import numpy as np
import pytest
from support import ROOT, Regression, curves, make

from trainalgo.algos import Checkpoints, ConfigError, Execution, RunPaused
from trainalgo.algos.engine import hosts
from trainalgo.algos.engine.reporting import services, tracker, trackers

EVERY_EPOCH = Checkpoints(every_epochs=1)


@pytest.fixture
def runs(monkeypatch):
    """Puts a tracker in memory in W&B's place, and gives its runs by id."""
    runs = {}

    class InMemory:
        title, spelt = "Memory", staticmethod(str)

        def __init__(self, id, name, trains):
            self.id = id or f"run{len(runs)}"
            new = types.SimpleNamespace(points=[], settings={}, endings=[], batches=0, name=name)
            self.run = runs.setdefault(self.id, new)

        def marks(self):
            return None

        def send(self, points, settings, marks):
            self.run.points += points
            self.run.settings |= settings
            self.run.batches += 1

        def close(self, status):
            self.run.endings.append(status)

    monkeypatch.setitem(services.SERVICES, "wandb", InMemory)
    monkeypatch.setattr(trackers, "find_spec", lambda name: name == "wandb")
    monkeypatch.setattr(tracker, "SECONDS_BETWEEN_BATCHES", 1e4)
    return runs


def curve(run, tag="validation/loss"):
    return [(point.step, point.value) for point in run.points if point.tag == tag]


def expected(algo, tag="validation/loss"):
    return list(zip(algo.history["step"], algo.history[tag], strict=True))


def lose_checkpoints_after(logdir, kept):
    """Leaves the folder as a kill would have, before the later checkpoints were written."""
    for folder in sorted((logdir / "checkpoints").glob("[!.]*"))[kept:]:
        shutil.rmtree(folder)


def test_a_list_reaches_both_styles_beside_tensorboard(tmp_path):
    first, second, pictures = {}, {}, {}
    x_style = types.SimpleNamespace(add_scalar=lambda tag, v, step: first.update({(tag, step): v}))
    clu_style = types.SimpleNamespace(
        write_scalars=lambda step, values: second.update({(t, step): v for t, v in values.items()}),
        write_images=lambda step, images: pictures.update(images),
    )
    algo = make(logdir=tmp_path, writer=[x_style, clu_style])
    algo.run()
    algo.writer.add_scalar("mine", 3.0)
    algo.writer.add_histogram("spread", np.arange(9), 1)
    image = np.random.default_rng(0).random((3, 4, 5), "f4")
    algo.writer.add_image("picture", image, 2)
    assert first == second and first["mine", 8] == 3
    assert [(s, first["validation/loss", s]) for s in (4, 8)] == expected(algo)
    assert [step for step, _ in curves(tmp_path)["validation/loss"]] == [4, 8]
    np.testing.assert_array_equal(pictures["picture"], np.uint8(image.transpose(1, 2, 0) * 255))


def test_own_event_writer_for_logdir_doubles_nothing(tmp_path):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(tmp_path)) as own:
        make(logdir=tmp_path, writer=[own]).run()
    assert len(list(tmp_path.glob("events.*"))) == 1


@pytest.mark.parametrize(
    ("writer", "message"),
    [("wanbd", "wandb"), ("mlflow", r"trainalgo\[mlflow\]"), (["wandb", 3], "add_scalar")],
)
def test_bad_writers_are_refused(runs, writer, message):
    with pytest.raises(ConfigError, match=message):
        make(writer=writer)


def test_steps_taken_again_are_sent_once_and_looking_sends_nothing(runs, tmp_path, capsys):
    def build(**more):
        return make(logdir=tmp_path, writer="wandb", checkpoints=EVERY_EPOCH, **more)

    build(epochs=3).run()
    lose_checkpoints_after(tmp_path, 1)
    algo = build(epochs=4)
    algo.run()
    assert "Memory has steps 5 to 12 already" in capsys.readouterr().err
    build(epochs=4).run()
    build(epochs=0).run()
    (run,) = runs.values()
    assert curve(run) == expected(algo) and run.endings == ["finished"] * 2
    assert run.settings["epochs"] == 4 and len(curves(tmp_path)["validation/loss"]) == 4
    assert json.loads((tmp_path / "tracked-wandb.json").read_text())["format"] == 1


def test_a_record_of_format_1_continues_its_tracked_run(runs, tmp_path):
    make(logdir=tmp_path, writer="wandb", checkpoints=EVERY_EPOCH).run()
    lose_checkpoints_after(tmp_path, 1)
    record = json.loads((ROOT / "tests/fixtures/records-1/tracked-wandb.json").read_text())
    (tmp_path / "tracked-wandb.json").write_text(json.dumps(record | {"id": "stored"}))
    make(logdir=tmp_path, writer="wandb", checkpoints=EVERY_EPOCH, epochs=3).run()
    steps = [step for step, _ in curve(runs["stored"])]
    assert list(runs) == ["run0", "stored"] and steps[-1] == 12 and min(steps) >= 8


@pytest.mark.filterwarnings("ignore:Resuming")
def test_changed_settings_send_the_second_attempt_too(runs, tmp_path):
    policy = Checkpoints(every_epochs=1, on_change="continue")
    for rate, steps in [(0.01, [4, 8]), (0.01, [4, 8]), (0.02, [4, 8, 8])]:
        algo = make(logdir=tmp_path, writer="wandb", checkpoints=policy, learning_rate=rate)
        algo.run()
        lose_checkpoints_after(tmp_path, 1)
        assert [step for step, _ in curve(runs["run0"])] == steps
    assert curve(runs["run0"])[-1] == expected(algo)[-1]


def test_only_another_run_gets_another_tracked_run(runs, tmp_path):
    logdir = tmp_path / "a"
    make(logdir=logdir).run()
    looked_at = make(logdir=logdir, writer="wandb")
    looked_at.run()
    looked_at.evaluate("train")
    make(writer="wandb", execution=Execution(debug=True)).writer.add_scalar("mine", 1, 0)
    assert not runs
    make(logdir=logdir, writer="wandb", epochs=3).run()
    with pytest.warns(RuntimeWarning, match="a-2"):
        make(logdir=logdir, writer="wandb", seed=1, checkpoints=Checkpoints(on_change="new")).run()
    assert [run.name.split("/")[1] for run in runs.values()] == ["a", "a-2"]
    assert [run.batches for run in runs.values()] == [1, 1]
    lose_checkpoints_after(logdir, 0)
    make(logdir=logdir).run()
    assert not (logdir / "tracked-wandb.json").exists()


def test_pauses_and_failures_are_marked(runs, tmp_path):
    with pytest.raises(RunPaused):
        make(logdir=tmp_path, writer="wandb", execution=Execution(max_time=1e-9)).run()
    with pytest.raises(ZeroDivisionError):
        make(logdir=tmp_path, writer="wandb", callbacks=[lambda a, row: 1 / (a.step < 8)]).run()
    with pytest.raises(ZeroDivisionError):  # again, with nothing new to log
        make(logdir=tmp_path, writer="wandb", callbacks=[lambda a, row: 1 / (a.step < 8)]).run()
    algo = make(logdir=tmp_path, writer="wandb")
    algo.run()
    assert runs["run0"].endings == ["paused", "failed", "failed", "finished"]
    assert curve(runs["run0"]) == expected(algo)


def test_what_is_logged_before_the_loop_and_after_the_run_joins_it(runs, tmp_path):
    class Introduced(Regression):
        def run(self):
            self.writer.add_text("about", "mine", 0)
            return self.fit()

    for epochs in (1, 2):
        algo = make(Introduced, logdir=tmp_path, writer="wandb", epochs=epochs)
        algo.run()
    with algo.controls().tracking():
        loss = algo.evaluate("train")["loss"]
    (run,) = runs.values()
    assert curve(run, "about") == [(0, "mine")]
    assert curve(run, "train_evaluated/loss") == [(8, loss)]


def test_a_failing_tracker_costs_one_warning(runs, monkeypatch, tmp_path):
    monkeypatch.setattr(services.SERVICES["wandb"], "send", lambda *_: 1 / 0)
    algo = make(logdir=tmp_path, writer="wandb", checkpoints=EVERY_EPOCH)
    with pytest.warns(RuntimeWarning, match="Memory failed.*ZeroDivisionError") as caught:
        algo.run()
    assert len(caught) == 1 and algo.finished
    monkeypatch.setattr(services.SERVICES["wandb"], "__init__", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="Memory failed"):
        make(logdir=tmp_path, writer="wandb", epochs=3).run()
    with pytest.raises(ConfigError, match="could not start"):
        make(writer="wandb").run()


@pytest.mark.slow
def test_each_member_of_a_swept_command_is_tracked(runs, tmp_path):
    from trainalgo.scripts import sweep

    flags = ["--seeds", "2", "--steps", "2", "--logdir", str(tmp_path), "--model-args", "hidden=4"]
    sweep.main([*flags, "--writer", "wandb"])
    assert [(run.endings, len(curve(run, "test/loss"))) for run in runs.values()] == [
        (["finished"], 1)
    ] * 2
    assert "writer" not in json.loads((tmp_path / "seed=0" / "config.json").read_text())


@pytest.mark.slow
def test_the_flag_reaches_a_swept_function_and_pretraining(runs, tmp_path):
    from trainalgo.scripts import sweep, train_pretext

    (file := tmp_path / "mine.py").write_text(
        "from support import make\ndef build(logdir, seed): return make(logdir=logdir, seed=seed)"
    )
    flags = ["--writer", "wandb", "--logdir"]
    sweep.main([f"{file}:build", "--seeds", "2", "--at-once", "2", *flags, str(tmp_path / "a")])
    assert [len(curve(run)) for run in runs.values()] == [2, 2]
    assert len(curves(tmp_path / "a" / "seed=0")["validation/loss"]) == 2
    small = ["--labels", "0", "--steps", "2", "--algo", "vime", "--model-args", "hidden=4"]
    train_pretext.main([*small, *flags, str(tmp_path / "b")])
    assert runs["run2"].name == "vime/pretext" and runs["run2"].endings == ["finished"]


def test_a_url_keeps_the_id_and_a_fresh_start_drops_it(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    logdir = f"memory://{tmp_path.name}/run"
    for epochs, restart in [(1, None), (2, None), (1, "again")]:
        options = {"epochs": epochs, "checkpoints": Checkpoints(restart=restart)}
        make(logdir=logdir, writer="wandb", **options).run()
    assert [[step for step, _ in curve(run)] for run in runs.values()] == [[4, 8], [4]]


def test_other_hosts_log_nothing(runs, monkeypatch):
    monkeypatch.setattr(hosts, "leads", lambda: False)
    algo = make(writer="wandb")
    algo.run()
    algo.writer.add_text("mine", "text", 1)
    assert algo.is_logging and not runs
