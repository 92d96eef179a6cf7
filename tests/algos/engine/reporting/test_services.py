"""MLflow's local store and W&B's offline files, read back after a kill and a resume."""

import json
import os
import signal
import struct
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (find_spec("mlflow") and find_spec("wandb")), reason="needs both"),
]

PROGRAM = """
import json, os, signal, sys
import numpy as np
from trainalgo.algos import Checkpoints, SupervisedTraining
from trainalgo.data import Dataset
from trainalgo.models import MLP

def callback(algo, row):
    algo.writer.add_image("../seen", np.full((3, 4, 5), 5 * algo.step, "u1"), algo.step)
    algo.writer.add_text("note", "<b>bold</b>", algo.step)
    algo.writer.add_scalar("top@5", float("nan"), algo.step)
    stop, step = os.environ["STOP"].split()
    if algo.step == int(step):
        algo.writer.flush()
        os.kill(os.getpid(), getattr(signal, stop))

x = np.random.default_rng(0).normal(size=(64, 4))
algo = SupervisedTraining(
    "run", Dataset((x, x[:, 0] > 0)), 16, MLP(2, hidden=(4,)), epochs=int(os.environ["EPOCHS"]),
    writer=["mlflow", "wandb"], checkpoints=Checkpoints(every_epochs=2), callbacks=[callback],
)
algo.run()
loss = algo.evaluate("train")["loss"]
print(json.dumps([algo.history["train/loss"].tolist(), float(loss)]))
"""
STEPS = list(range(4, 29, 4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Keeps both libraries on the disk, with their telemetry and error reports off."""
    folder = tmp_path_factory.mktemp("tracked")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
            patch.delenv(name)
        for name, value in {
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
            "MLFLOW_EXPERIMENT_NAME": "trial",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "OTEL_SDK_DISABLED": "true",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            **{f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
        }.items():
            patch.setenv(name, value)
        yield folder


@pytest.fixture(scope="module")
def results(folder):
    """The losses of a run that was killed, resumed, paused, and resumed with a longer budget."""
    (folder / "program.py").write_text(PROGRAM)
    for stop, epochs, status in [
        ("SIGKILL 16", 6, -signal.SIGKILL),
        ("SIGTERM 20", 6, 75),
        ("SIGTERM 99", 7, 0),
    ]:
        done = subprocess.run(
            [sys.executable, "program.py"],
            cwd=folder,
            env=os.environ | {"STOP": stop, "EPOCHS": str(epochs)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status and "may have gaps" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def test_mlflow_holds_one_run_with_each_step_once(folder, results):
    import mlflow

    client, (losses, final) = mlflow.MlflowClient(), results
    (run,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    id = run.info.run_id
    history = sorted((m.step, m.value) for m in client.get_metric_history(id, "train/loss"))
    assert history == list(zip(STEPS, losses, strict=True))
    assert sorted(m.step for m in client.get_metric_history(id, "top_5")) == STEPS
    assert run.data.metrics["train_evaluated/loss"] == final and run.info.status == "FINISHED"
    assert (run.data.params["batch_size"], run.data.tags["changed.epochs"]) == ("16", "7")
    picture = mlflow.artifacts.load_image(f"{run.info.artifact_uri}/images/_/seen/00000008.png")
    np.testing.assert_array_equal(picture, np.full((4, 5, 3), 40))
    text = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/text/note/00000008.txt")
    assert text == "<b>bold</b>"
    assert "sqlite" not in (folder / "run" / "tracked-mlflow.json").read_text()


def wandb_records(path):
    """The records of a .wandb file: LevelDB's log format, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts, block = path.read_bytes(), 7, b"", 32768
    while at + 7 <= len(data):
        if block - at % block < 7:
            at += block - at % block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):  # a whole record, or the last part of one
            yield Record.FromString(parts)
            parts = b""


def test_wandb_holds_one_run_with_each_step_once(folder, results):
    files, (losses, final) = sorted(folder.glob("wandb/offline-run-*/*.wandb")), results
    records = [record for file in files for record in wandb_records(file)]

    def values(items):
        return {i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items}

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    id = json.loads((folder / "run" / "tracked-wandb.json").read_text())["id"]
    assert {run.run_id for run in of("run")} == {id}
    rows = [values(history.item) for history in of("history")]
    history = [(row["global_step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert history == list(zip(STEPS, losses, strict=True))
    assert rows[-1]["train_evaluated/loss"] == final
    assert [ending.exit_code for ending in of("exit")][-3:] == [75, 0, 0] and of("preempting")
    assert any(values(config.update).get("batch_size") == 16 for config in of("config"))
    pictures = folder.glob("wandb/offline-run-*/files/**/*.png")
    assert {np.asarray(Image.open(path)).max() for path in pictures} >= {5 * step for step in STEPS}
    pages = [path.read_text() for path in folder.glob("wandb/offline-run-*/files/**/*.html")]
    assert "<pre>&lt;b&gt;bold&lt;/b&gt;</pre>" in pages
