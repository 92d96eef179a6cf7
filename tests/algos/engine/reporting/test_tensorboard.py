"""The default writer's files, read back by TensorBoard, and what importing tensorboardX loads."""

import subprocess
import sys

import numpy as np
from google.protobuf import text_format
from support import curves, events
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from trainalgo.algos.engine.reporting.tensorboard import EventWriter


def test_events_are_in_the_file_as_given_when_the_call_returns(tmp_path, caplog):
    writer = EventWriter(tmp_path)
    assert not list(tmp_path.iterdir())
    writer.write_scalars(2**40, {"top@5": 0.25, "b": 1e300})
    writer.write_texts(0, {"note": "ü" * 200, "file": "caf\udce9"})
    writer.write_hparams(
        {"rate": 0.1, "big": 2**70, "mixed": False, "modèle": "\udce9", "c": np.inf}
    )
    found = curves(tmp_path)
    assert found["top@5"] == [(2**40, 0.25)] and found["b"] == [(2**40, np.inf)]
    assert found["note/text_summary"] == [(0, "ü".encode() * 200)]
    assert found["file/text_summary"] == [(0, b"caf?")]
    content = events(tmp_path).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    values = {name: getattr(v, v.WhichOneof("kind")) for name, v in hparams.items()}
    assert values == {"rate": 0.1, "big": 2**70, "mixed": False, "modèle": "?", "c": "inf"}
    assert values["mixed"] is False
    assert not caplog.records


def test_any_tag_gives_a_valid_projector_entry_inside_the_run(tmp_path):
    writer, tags = EventWriter(tmp_path), ["..", 'a/"b"', "é"]
    for tag in tags * 2:
        writer.write_embedding(3, tag, np.eye(2), ["x", "y"])
    config = text_format.Parse((tmp_path / "projector_config.pbtxt").read_text(), ProjectorConfig())
    assert [entry.tensor_name for entry in config.embeddings] == [f"{tag}:00003" for tag in tags]
    for entry in config.embeddings:
        assert (tmp_path / entry.tensor_path).resolve().parents[1] == tmp_path / "00003"
        assert np.loadtxt(tmp_path / entry.tensor_path).tolist() == [[1, 0], [0, 1]]
        assert (tmp_path / entry.metadata_path).read_text() == "x\ny\n"


def test_pytorch_is_not_loaded_and_stays_importable_on_every_thread(tmp_path):
    (tmp_path / "torch.py").write_text("class Tensor: ...")
    program = """
import sys, threading
from trainalgo.algos.engine.reporting import tensorboard
assert "tensorboardX" in sys.modules and "torch" not in sys.modules
finders = list(sys.meta_path)
with tensorboard._WithoutTorch():
    thread = threading.Thread(target=__import__, args=["torch"])
    thread.start()
    thread.join()
assert sys.modules.pop("torch").Tensor and sys.meta_path == finders
import torch
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
