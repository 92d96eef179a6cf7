"""What people do in notebooks, under a real kernel: repeat, edit and interrupt cells."""

import ast
import os
from types import SimpleNamespace

import jax
import pytest

pytestmark = pytest.mark.slow

SETUP = """
import gc, glob, os, time, weakref
import flax.linen as nn, jax, numpy as np
from IPython.display import display
from trainalgo.algos import *
from trainalgo.data import Dataset

x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
data = Dataset((x[:64], x[:64, :1]), (x[64:], x[64:, :1]))

def _await_interrupts(algo):
    # So that they arrive at a known point of the run, however slow the machine.
    # Their number is kept in files, since a resume would restore a variable.
    for number, path in enumerate(glob.glob("interrupt-*")):
        os.remove(path)
        print("interrupt me", flush=True)
        while number or not algo._engine.signals.requested:
            time.sleep(0.01)

def outcome(algo):
    return [w.tolist() for w in jax.tree.leaves(algo.params)], algo.history.to_dict("list")
"""
CELL = """
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(x)

class Fit(TrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        return ((out - batch["target"]) ** 2).mean(), Aux(state)

    def run(self):
        for epoch in self.epoch_loop():
            self.learning_rate *= 0.9
            if epoch == 1:
                _await_interrupts(self)
            self.train_epoch()
            self.evaluate("validation")
        return self.params, self.state

algo = Fit("run", data, 8, Net(), learning_rate=0.05, epochs=3, execution=Execution())
algo.run()
algo
"""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, raises=None):
        """The cell's printed `text`, and the MIME bundles that it has `shown`."""
        seen = SimpleNamespace(text="", shown=[])

        def receive(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                seen.text += content["text"]
                if "interrupt me" in content["text"]:
                    self.manager.interrupt_kernel()
            elif message["msg_type"] in ("display_data", "execute_result"):
                seen.shown.append(content["data"])

        options = {"output_hook": receive, "stop_on_error": False, "timeout": 300}
        reply = self.client.execute_interactive(code, **options)["content"]
        assert reply.get("ename") == raises, "\n".join(reply.get("traceback", [seen.text]))
        return seen

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").text)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    from jupyter_client.manager import start_new_kernel

    environment = os.environ | {
        "IPYTHONDIR": str(tmp_path_factory.mktemp("ipython")),
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    manager, client = start_new_kernel(env=environment)
    try:
        kernel = Kernel(manager, client)
        kernel.run(SETUP + CELL.replace('"run"', "None"))
        kernel.undisturbed = kernel.value("outcome(algo)")
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started, tmp_path):
    started.run(f"os.chdir({str(tmp_path)!r})")
    return started


def folders(path):
    return sorted(folder.name for folder in path.iterdir())


def test_a_cell_that_is_run_twice_trains_once(kernel, tmp_path):
    first, second = kernel.run(CELL), kernel.run(CELL + "# and a comment")
    assert "24/24" in first.text and "Nothing to train" in second.text
    assert "Warning" not in first.text + second.text
    assert kernel.value("outcome(algo)") == kernel.undisturbed
    assert folders(tmp_path) == ["run"]
    cards = [seen.shown[-1]["text/html"] for seen in (first, second)]
    assert cards[0] == cards[1] and "epoch 3 of 3, step 24" in cards[0]
    assert "Resuming" in kernel.run(CELL.replace("epochs=3", "epochs=4")).text
    assert kernel.value("algo.step, algo.logdir.name") == (32, "run")


@pytest.mark.parametrize(
    "edit", [("** 2", "** 4"), ("Dense(1)(x)", "Dense(1)(2 * x)"), ("*= 0.9", "*= 0.5")]
)
def test_a_redefined_class_trains_anew_and_the_old_run_stays(kernel, tmp_path, edit):
    kernel.run(CELL + "old = algo")
    assert "holds a different run" in kernel.run(CELL.replace(*edit)).text
    assert kernel.value("outcome(algo)") != kernel.undisturbed
    assert kernel.value("algo.step, algo.logdir.name") == (24, "run-2")
    assert "Nothing to train" in kernel.run("old.run();").text
    assert "Nothing to train" in kernel.run(CELL).text
    assert kernel.value("outcome(old)") == kernel.value("outcome(algo)") == kernel.undisturbed
    assert folders(tmp_path) == ["run", "run-2"]


@pytest.mark.parametrize("again", [CELL, "algo.run();"], ids=["cell", "run"])
@pytest.mark.parametrize("interrupts", [1, 2])
def test_an_interrupted_cell_goes_on_to_the_same_result(kernel, tmp_path, interrupts, again):
    for number in range(interrupts):
        (tmp_path / f"interrupt-{number}").touch()
    seen = kernel.run(CELL, raises="KeyboardInterrupt")
    assert ("Saved in" in seen.text) == (interrupts == 1)
    assert "unfinished, epoch 1 of 3" in kernel.value("repr(algo)")
    assert len(kernel.run("algo.plot()").shown) == 1
    assert "Warning" not in kernel.run(again).text
    assert kernel.value("outcome(algo)") == kernel.undisturbed
    assert folders(tmp_path) == ["run"]
    # The kernel has its own handler back.
    kernel.run("print('interrupt me', flush=True)\nwhile True: pass", raises="KeyboardInterrupt")


def test_a_cell_that_failed_before_a_step_is_mended_in_the_same_folder(kernel, tmp_path):
    kernel.run(CELL.replace('batch["target"]', "typo"), raises="NameError")
    kernel.run(CELL)
    assert kernel.value("outcome(algo)") == kernel.undisturbed
    assert folders(tmp_path) == ["run"]


def test_a_cell_that_failed_after_training_is_mended_in_the_next_folder(kernel, tmp_path):
    kernel.run(CELL.replace("_await_interrupts(self)", "typo"), raises="NameError")
    kernel.run("for _ in algo.epoch_loop():\n    typo", raises="NameError")
    kernel.run(CELL)
    assert kernel.value("outcome(algo)") == kernel.undisturbed
    assert folders(tmp_path) == ["run", "run-2"]


def test_an_object_follows_a_loss_that_autoreload_replaces(kernel, tmp_path):
    module, source = tmp_path / "mine.py", SETUP + CELL.partition("algo = ")[0]
    module.write_text(source)
    kernel.run("%load_ext autoreload\n%autoreload 1\n%aimport mine")
    kernel.run("algo = mine.Fit(None, data, 8, nn.Dense(1))")
    before = kernel.value("algo.evaluate()['loss']")
    module.write_text(source.replace(".mean()", ".mean() + 100"))
    os.utime(module, (0, module.stat().st_mtime + 2))
    assert kernel.value("algo.evaluate()['loss']") == pytest.approx(before + 100)
    kernel.run("%autoreload 0")


def test_running_out_of_time_leaves_the_kernel_alive(kernel):
    seen = kernel.run(CELL.replace("Execution()", "Execution(max_time=1e-9)"), raises="RunPaused")
    assert "Paused by max_time" in seen.text
    kernel.run(CELL)
    assert kernel.value("outcome(algo)") == kernel.undisturbed


def test_each_figure_shows_once_and_is_then_freed(kernel):
    kernel.run(CELL)
    cells = {
        "algo.plot()": 1,
        "algo.plot();": 1,
        "figure = algo.plot()": 1,
        "figure": 1,
        "pass": 0,
        "display(algo.plot())": 1,
        "algo.plot().savefig('curves.png')": 0,
        "algo.plot()\nalgo.plot('train/loss')": 2,
    }
    for backend in ("pass", "%matplotlib inline\nimport matplotlib.pyplot as plt"):
        kernel.run(backend)
        for cell, count in cells.items():
            assert ["image/png" in data for data in kernel.run(cell).shown] == [True] * count, cell
    kernel.run("held = weakref.ref(algo.plot())")
    assert kernel.value("gc.collect(), held(), plt.get_fignums()")[1:] == (None, [])
