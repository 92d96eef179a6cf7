"""Whatever is edited between two runs on one folder, the second is a fresh run's or is refused."""

import datetime
import json
import os
import random
import shutil
import sys
import time
import types

import numpy as np
import pytest
from support import Regression, assert_same, make, regression_data

from trainalgo.algos import RunDirectoryError, SupervisedTraining, load_run
from trainalgo.data import Dataset
from trainalgo.models import MLP

HELPERS = """
RATES = {"slow": [0.5, 0.25]}
def decayed(rate, epoch):
    return rate * RATES["slow"][epoch % 2]
"""

PROGRAM = """
import argparse, functools
import flax.linen as nn, numpy as np
import own_helpers
from support import Regression
from trainalgo.algos import EarlyStopping
from trainalgo.data import Dataset

CFG = {"decay": 0.9, "epochs": 2, "title": "a"}
args = argparse.Namespace(gain=1.0, epochs=CFG["epochs"])
TABLE = np.ones(300_000, np.float32)
x = np.random.default_rng(0).normal(size=(3000, 2)).astype(np.float32)
y = x.sum(1)
y[2500] += 0

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return args.gain * nn.Dense(1)(x)

class Warm:
    def __init__(self, by):
        self.by = by
    def __call__(self):
        return self.by ** 1

def closing_over(factor):
    return lambda algo, row: setattr(algo, "learning_rate", algo.learning_rate * factor)

def shrink(algo, row, by):
    algo.weight_decay += by

def report(algo, row):
    print("epoch", algo.epoch, row["train/loss"])

class Own(Regression):
    power = 1.0
    def __init__(self, *a, **k):
        super().__init__(*a, **k)
        self.warm, self._private = Warm(1.0), 1.00
        self.weights = np.ones(270_000)
        self.weights[-1] = 1
    def epoch_metrics(self):
        return {"validation/mine": float(self.epoch)}
    def run(self):
        "The docstring."
        print("settings:", CFG)
        for epoch in self.epoch_loop():
            self.train_epoch()
            self.gain = (lambda whole: whole.gain)(args)
            print(f"{epoch} of {CFG['epochs']}")
            factor = CFG["decay"] * TABLE[-7] * self.weights[-1] * self.warm() * self._private
            self.learning_rate = own_helpers.decayed(self.learning_rate * factor**Own.power, epoch)
        return self.params, self.state

data = Dataset((x[:2900], y[:2900]), (x[2900:], y[2900:]))
callbacks = [closing_over(0.7), functools.partial(shrink, by=0.1), report]
algo = Own(logdir, data, 725, Net(), learning_rate=0.1, epochs=CFG["epochs"], callbacks=callbacks,
           early_stopping=EarlyStopping("mine", "max"))
algo.run()
print(CFG["title"])
"""

CHANGES = [
    ('"decay": 0.9', '"decay": 0.8'),
    ("gain=1.0", "gain=1.5"),
    ("x = np.random", "TABLE[-7] = 2\nx = np.random"),
    ("y[2500] += 0", "y[2500] += 9"),
    ("y[2900:]))", "-y[2900:]))"),
    ("self.by ** 1", "self.by + 1"),
    ("Warm(1.0)", "Warm(0.5)"),
    (", 1.00", ", 0.50"),
    ("self.weights[-1] = 1", "self.weights[-1] = 2"),
    ("power = 1.0", "power = 2.0"),
    ("float(self.epoch)", "float(-self.epoch)"),
    ("closing_over(0.7)", "closing_over(0.1)"),
    ("by=0.1", "by=0.3"),
    ("+= by", "= by / 2"),
    ("functools.partial(shrink, by=0.1), ", ""),
    ("[0.5, 0.25]", "[0.1, 0.25]"),
    ("return rate * ", "return rate / "),
]
HARMLESS = [
    ("class Net", "# a comment\n\n\nclass Net"),
    ("The docstring.", "Other words."),
    ('"title": "a"', '"title": "b"'),
    ('print(CFG["title"])', "algo.history.describe()"),
    ('"epochs": 2', '"epochs": 3'),
    ('print("epoch",', 'print("done:",'),
    (", report]", "]"),
]


@pytest.fixture(scope="module")
def run_edited():
    def run(edits, logdir):
        texts = [HELPERS, PROGRAM]
        for old, new in edits:
            texts = [text.replace(old, new) for text in texts]
        helpers = sys.modules["own_helpers"] = types.ModuleType("own_helpers")
        exec(texts[0], vars(helpers))
        exec(texts[1], names := {"__name__": "__main__", "logdir": logdir})
        return names["algo"]

    yield run
    del sys.modules["own_helpers"]


@pytest.fixture(scope="module")
def finished(run_edited, tmp_path_factory):
    return run_edited([], tmp_path_factory.mktemp("edits") / "run").logdir


@pytest.mark.parametrize("edit", CHANGES, ids=lambda edit: edit[0])
def test_an_edit_that_matters_is_refused(edit, run_edited, finished):
    assert edit[0] in HELPERS + PROGRAM
    with pytest.raises(RunDirectoryError, match="holds a different run"):
        run_edited([edit], finished)


@pytest.mark.parametrize("seed", range(8))
def test_after_random_edits_a_run_is_a_fresh_one_or_is_refused(
    seed, run_edited, finished, tmp_path
):
    draws = random.Random(seed)
    changes = draws.sample(CHANGES, seed % 2 * draws.randint(1, 3))
    edits = changes + draws.sample(HARMLESS, 5)
    try:
        second = run_edited(edits, shutil.copytree(finished, tmp_path / "run"))
    except RunDirectoryError:
        assert changes
    else:
        fresh = run_edited(edits, None)
        assert_same(second.params, fresh.params)
        assert second.history.equals(fresh.history)


def test_other_names_for_the_same_numbers_make_another_run(tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32)

    def run(classes):
        data = Dataset((x, (x[:, 0] > 0).astype(int)), classes=classes)
        SupervisedTraining(tmp_path, data, 16, MLP(2, hidden=()), epochs=1).run()

    run(["low", "high"])
    with pytest.raises(RunDirectoryError, match=r"classes was \['low', 'high'\] and is now"):
        run(["high", "low"])


def loader(changed_row=None, endless=False, noise=lambda: 0):
    x = np.random.default_rng(0).normal(size=(4096, 4)).astype(np.float32)
    y = x.sum(1)
    if changed_row:
        y[changed_row] = 9

    def batches():
        while True:
            for start in range(0, len(x), 512):
                yield x[start : start + 512] + np.float32(noise()), y[start : start + 512]
            if not endless:
                return

    return Dataset(batches)


@pytest.mark.parametrize("budget", [{"epochs": 1}, {"steps": 7, "steps_per_epoch": 7}])
def test_a_late_row_of_a_stream_counts(budget, tmp_path):
    def run(row=None):
        data = loader(row, endless="steps" in budget)
        return make(logdir=tmp_path, data=data, batch_size=512, **budget).run()

    assert_same(run(), run())
    with pytest.raises(RunDirectoryError, match="the data 'train' is different"):
        run(row=3000)


def test_a_random_stream_trains_on_but_gives_no_old_answer(tmp_path):
    def run(epochs):
        data = loader(noise=random.SystemRandom().random)
        return make(logdir=tmp_path, data=data, batch_size=512, epochs=epochs).run()

    run(1)
    with pytest.raises(RunDirectoryError, match="differs at each reading"):
        run(1)
    with pytest.warns(RuntimeWarning, match="differs at each reading"):
        run(2)
    assert load_run(tmp_path).step == 16


def test_the_body_of_a_loop_outside_run_counts(tmp_path):
    def train(decay):
        algo = make(logdir=tmp_path)
        for _ in algo.epoch_loop():
            loss = algo.train_epoch()["loss"]
            algo.learning_rate *= decay + 0 * loss
        return algo.params

    assert_same(train(0.5), train(0.5))
    with pytest.raises(RunDirectoryError, match=r"decay was 0\.5 and is now 0\.1"):
        train(0.1)


def test_a_timer_and_a_switch_that_only_crashes_are_no_part_of_a_run(tmp_path):
    class Timed(Regression):
        def run(self):
            for epoch in self.epoch_loop():
                self.train_epoch()
                if epoch == self.crash_at:
                    raise OSError("planned")
                (tmp_path / self.name).write_text(str(time.time() - self.started))
            return self.params, self.state

    def run(crash_at, logdir=tmp_path):
        algo = make(Timed, logdir)
        algo.crash_at, algo.started = crash_at, time.time()
        algo.name = datetime.datetime.now().strftime("%b%d_%H-%M-%S.%f.log")
        return algo.run()

    with pytest.raises(OSError, match="planned"):
        run(1)
    assert_same(run(None), run(None, logdir=None))


def test_a_file_that_run_reads_counts(tmp_path):
    class Configured(Regression):
        def run(self):
            decay = json.loads((tmp_path / "settings.json").read_text())["decay"]
            for _ in self.epoch_loop():
                self.train_epoch()
                self.learning_rate *= decay
            return self.params, self.state

    def run(decay):
        (tmp_path / "settings.json").write_text(json.dumps({"decay": decay}))
        return make(Configured, tmp_path / "run").run()

    assert_same(run(0.5), run(0.5))
    with pytest.raises(RunDirectoryError, match=r"settings\.json, which run\(\) reads"):
        run(0.1)


def test_files_of_one_name_count_each(tmp_path):
    files = [tmp_path / folder / "factor.txt" for folder in ("rate", "decay")]

    class Configured(Regression):
        def run(self):
            factor = float(files[0].read_text()) * float(files[1].read_text())
            for _ in self.epoch_loop():
                self.train_epoch()
                self.learning_rate *= factor
            return self.params, self.state

    def run(*factors):
        for file, factor in zip(files, factors, strict=True):
            file.parent.mkdir(exist_ok=True)
            file.write_text(str(factor))
        return make(Configured, tmp_path / "run").run()

    assert_same(run(0.5, 0.5), run(0.5, 0.5))
    with pytest.raises(RunDirectoryError, match=r"the file rate/factor\.txt, which"):
        run(0.1, 0.5)
    with pytest.raises(RunDirectoryError, match=r"the file factor\.txt, which"):
        run(0.5, 0.1)


@pytest.mark.parametrize("changed", ["numpy", "random", "GAIN"])
def test_global_seeds_and_the_environment_count(changed, tmp_path, monkeypatch):
    def jitter(algo, row):
        algo.learning_rate *= np.random.rand() * random.random() * float(os.getenv("GAIN"))

    def run(other=None):
        np.random.seed(int(other == "numpy"))
        random.seed(int(other == "random"))
        monkeypatch.setenv("GAIN", "2" if other == "GAIN" else "1")
        return make(logdir=tmp_path, callbacks=[jitter]).run()

    assert_same(run(), run())
    with pytest.raises(RunDirectoryError, match=f"{changed}.* is different"):
        run(changed)


def test_a_secret_that_the_code_reads_is_not_stored(tmp_path):
    api_key = "sesame"

    def upload(algo, row):
        row["sent"] = len(api_key)

    make(logdir=tmp_path, callbacks=[upload]).run()
    assert b"sesame" not in (tmp_path / "checkpoints/000001/state.json").read_bytes()


def test_before_run_a_saved_run_answers_with_its_own_weights(net, tmp_path):
    x = regression_data()["validation"]["features"]
    first = make(logdir=tmp_path, model=net(), learning_rate=0.1)
    first.run()
    second = make(logdir=tmp_path, model=net(), learning_rate=0.1, epochs=3)
    assert second.evaluate() == first.evaluate()
    assert_same(second.infer(x), first.infer(x))
    assert_same(second.trained_model()(x), first.trained_model()(x))
    assert_same(second.run(), make(model=net(), learning_rate=0.1, epochs=3).run())
    with pytest.raises(RunDirectoryError, match=r"learning_rate was 0\.1"):
        make(logdir=tmp_path, model=net(), epochs=3).evaluate()


def test_weights_that_are_handed_over_are_the_ones_evaluated(tmp_path):
    make(logdir=tmp_path).run()
    zeros = {"kernel": np.zeros((4, 1), np.float32), "bias": np.zeros(1, np.float32)}
    expected = np.square(regression_data()["validation"]["target"]).mean()
    assert make(logdir=tmp_path, params=zeros).evaluate()["loss"] == pytest.approx(expected)
