"""TensorBoard events, read back by TensorBoard; other writers; progress bars; the plan."""

import io
import sys
import types

import flax.linen as nn
import jax
import numpy as np
import pytest
from support import Regression, curves, events, make
from tensorboard.plugins.hparams import metadata

from trainalgo.algos import Aux, Execution, Group, Optimization
from trainalgo.algos.engine.reporting import progress_bar
from trainalgo.algos.engine.tracing.jaxprs import count_flops


def test_epoch_curves_equal_the_history(net, tmp_path):
    algo = make(logdir=tmp_path, model=net(), epochs=3)
    algo.run()
    logged, history = curves(tmp_path), algo.history
    for tag in ("train/loss", "train/mae", "validation/loss", "validation/mae"):
        assert logged[tag] == list(zip(history["step"], history[tag].astype("f4"), strict=True))
    speeds = [np.array(logged[f"speed/{unit}_per_second"])[:, 1] for unit in ("examples", "steps")]
    np.testing.assert_allclose(speeds[0] / speeds[1], 16, rtol=1e-5)


class Slope(Regression):
    def _loss(self, params, state, batch, ctx):
        return params["w"] @ np.array([3.0, 4.0]), Aux()


@pytest.mark.parametrize(("every", "steps"), [(1, [1, 2, 3, 4]), (3, [3, 4])])
def test_norms_and_rates_have_their_closed_forms(tmp_path, every, steps):
    make(
        Slope,
        tmp_path,
        params={"w": np.zeros(2, np.float32)},
        steps=4,
        optimizer="sgd",
        learning_rate=0.5,
        optimization=Optimization(clip_norm=1.0),
        execution=Execution(log_every_steps=every),
    ).run()
    logged, count = curves(tmp_path), len(steps)
    expected = {
        "norms/gradients": [5] * count,
        "norms/clipped_gradients": [1] * count,
        "norms/updates": [0.5] * count,
        "norms/parameters": [step / 2 for step in steps],
        "learning_rate": [0.5] * count,
        "recent/loss": [0, -2.5, -5, -7.5] if every == 1 else [-2.5, -7.5],
    }
    for tag, values in expected.items():
        np.testing.assert_allclose(logged[tag], np.c_[steps, values], atol=1e-5, err_msg=tag)


def test_hyperparameters_and_the_parameter_table_are_in_the_same_run(tmp_path):
    make(logdir=tmp_path, learning_rate=0.25, weight_decay=0.1, groups=[Group("bias")]).run()
    assert [path.parent for path in tmp_path.rglob("events.*")] == [tmp_path]
    content = events(tmp_path).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["learning_rate"].number_value == 0.25
    assert hparams["scale"].number_value == 1
    assert hparams["model"].string_value == "Dense"
    table = curves(tmp_path)["parameters/text_summary"][0][1].decode().splitlines()
    assert table[1].split() == ["bias", "(1,)", "float32", "1", "bias", "no"]
    assert table[2].split() == ["kernel", "(4,", "1)", "float32", "4", "default", "yes"]
    flops = 2 * (2 * 16 * 4)  # the layer, and its kernel's gradient
    assert table[-1].strip() == f"5 parameters, 5 trainable; {flops} FLOPs per step"


def test_a_secret_is_no_hyperparameter(tmp_path):
    algo = make(logdir=tmp_path, epochs=1)
    algo.api_key, algo.service = "hunter2", {"password": "hunter2", "user": "ada"}
    algo.run()
    content = events(tmp_path).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["service.user"].string_value == "ada"
    assert hparams["algorithm"].string_value == "Regression"
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]


def test_no_logdir_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    algo = make()
    algo.run()
    algo.writer.add_scalar("mine", 1, 0)
    assert not list(tmp_path.iterdir())


def test_other_writers_get_the_scalars():
    points = {}
    writers = [
        types.SimpleNamespace(add_scalar=lambda tag, value, step: points.update({tag: step})),
        types.SimpleNamespace(write_scalars=lambda step, v: points.update(dict.fromkeys(v, step))),
    ]
    algo = make(writer=writers[0])
    algo.run()
    assert points["validation/mae"] == points["norms/updates"] == 8
    algo.writer, algo.epochs = writers[1], 3
    algo.run()
    assert points["validation/mae"] == points["norms/updates"] == 12


def test_a_log_file_gets_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress_bar, "SECONDS_BETWEEN_LINES", 1e6)
    make(epochs=30).run()
    devices, line, _ = capsys.readouterr().err.splitlines()
    assert devices.startswith("Devices: ")
    assert line.startswith("epoch 30: 100% 120/120")
    assert "validation/loss=" in line
    make(execution=Execution(progress=False)).run()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_a_terminal_or_notebook_gets_one_live_bar(place, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: place == "terminal"
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress_bar, "in_notebook", lambda: place == "notebook")
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    make().run()
    assert stream.getvalue().count("\n") == 3  # the devices, the bar and the time
    assert "8/8" in stream.getvalue().split("\r")[-1]


def test_a_convolutions_flops_are_counted():
    model, x = nn.Conv(5, (3, 3)), np.ones((2, 8, 8, 3), np.float32)
    convolution = jax.make_jaxpr(model.apply)(jax.eval_shape(model.init, jax.random.key(0), x), x)
    assert count_flops(convolution) == 2 * (2 * 8 * 8 * 5) * (3 * 3 * 3)
