"""A loop of the user's own resumes with all of its state, or is refused by name."""

import collections
import dataclasses
import random
import signal
import types

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from flax.core import freeze
from matplotlib.figure import Figure
from sklearn.preprocessing import StandardScaler
from support import Crash, Regression, assert_same, assert_same_run, make, until_done

from trainalgo.algos import Checkpoints, ConfigError, RunDirectoryError, load_run
from trainalgo.data import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:Compiling again", "ignore:The gradient")
OUTSIDE = types.SimpleNamespace()
FAILURES = set()


class Scheduler:
    def __init__(self):
        self.calls, self.shape = 0, lambda calls: 0.9**calls

    def step(self):
        self.calls += 1
        return self.shape(self.calls)


@dataclasses.dataclass
class Entry:
    epoch: int
    loss: float


def fail_once(place):
    if place in FAILURES:
        FAILURES.remove(place)
        raise Crash


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, algo, row):
        self.calls += 1
        algo.params = jax.tree.map(lambda p: p + 0.01 * self.calls, algo.params)
        fail_once(("callback", row["epoch"] - 1))


class Everything(Regression):
    """Keeps state wherever Python lets it, and makes the weights depend on all of it."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, callbacks=[Counting()], **kwargs)
        self.score, self.long = np.zeros(270_000), [[0] for _ in range(100)]
        self.scheduler, self.entries, self.scaler = Scheduler(), [], StandardScaler()
        self.table = pd.DataFrame(columns=["loss", "name"])
        self.before = self.score  # an alias at first, and a copy later
        OUTSIDE.gain = 1.0
        np.random.seed(0)

    def run(self):
        best, draws, log = np.inf, random.Random(0), self.memory.setdefault("log", [])
        for epoch in self.epoch_loop():
            self.before = self.score.copy()
            self.score += 1
            fail_once(("start", epoch))
            self.long[-1][0] += 1
            loss = self.train_epoch()["loss"]
            self.params = jax.tree.map(lambda p: 0.9 * p, self.params)
            fail_once(("middle", epoch))
            best = min(best, self.evaluate()["loss"])
            self.entries.append(Entry(epoch, loss))
            self.scaler.partial_fit([[loss]])
            self.teacher = freeze(self.params)
            OUTSIDE.gain *= 1.1
            self.table.loc[epoch] = [loss, f"epoch {epoch}"]
            passing = iter([loss])  # it cannot be saved, and need not be
            parts = [self.score[-1], self.before[0], self.long[-1][0], best, draws.random()]
            parts += [np.random.rand(), self.scaler.mean_[0], self.entries[0].loss, next(passing)]
            log.append([float(part) for part in parts])
            self.learning_rate = self.scheduler.step() * OUTSIDE.gain / sum(parts)
            self.params = jax.tree.map(lambda p: 1.01 * p, self.params)
            fail_once(("end", epoch))
        self.memory["best"] = best
        return self.params, self.state


@pytest.fixture(scope="module")
def undisturbed():
    return until_done(lambda: make(Everything, epochs=4))[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_loop_that_is_interrupted_at_random_is_undisturbed(seed, undisturbed, tmp_path, at_steps):
    draws = random.Random(seed)
    places = ("start", "middle", "end", "callback")
    FAILURES.update(draws.sample([(place, epoch) for place in places for epoch in range(4)], 3))
    at_steps |= {draws.randint(1, 15): event for event in (signal.SIGTERM, Crash)}
    same = make(Everything, tmp_path, epochs=4)
    resumed, stops = until_done(lambda: same if seed % 2 else make(Everything, tmp_path, epochs=4))
    assert len(stops) >= 4
    for algo in (resumed, until_done(lambda: make(Everything, tmp_path, epochs=4))[0]):
        assert_same_run(algo, undisturbed)
        assert (algo.memory, algo.entries) == (undisturbed.memory, undisturbed.entries)
        assert (algo.score == 4).all()
        assert algo.table.equals(undisturbed.table)
        assert_same(algo.teacher, undisturbed.teacher)


def test_an_exception_keeps_the_epochs_before_it(tmp_path):
    def fail(algo, row):
        row["ratio"] = 1 / (5 - row["epoch"])

    with pytest.raises(ZeroDivisionError):
        make(logdir=tmp_path, epochs=9, callbacks=[fail]).run()
    assert_same(load_run(tmp_path).params, make(epochs=5).run()[0])


class Switching(Regression):
    def run(self):
        for epoch in self.epoch_loop():
            if epoch == 1:
                self.optimizer = optax.lbfgs()
            self.train_epoch()
            if epoch == 2:
                train = self.dataset["train"]
                self.dataset = Dataset((train["features"][:48], -train["target"][:48]))
        return self.params, self.state


def switch(algo, row):
    if row["epoch"] == 1:
        algo.optimizer = optax.sgd(0.01, momentum=0.9)


class Stages(Regression):
    def run(self):
        self.epochs = 2
        first = self.fit()[0]
        self.epochs, self.optimizer = 5, optax.rmsprop(0.01)
        self.fit()
        return jax.tree.map(lambda a, b: a + b, first, self.params), self.state


@pytest.mark.parametrize(
    "options",
    [{"kind": Switching}, {"callbacks": [switch]}, {"kind": Stages, "callbacks": [switch]}],
)
@pytest.mark.slow
def test_what_only_code_can_make_is_made_again(options, tmp_path, at_steps):
    whole = make(epochs=5, **options)
    expected = whole.run()
    at_steps |= dict.fromkeys([6, 14], signal.SIGTERM)
    resumed, stops = until_done(lambda: make(logdir=tmp_path, epochs=5, **options))
    assert stops == [6, 14]
    assert_same_run(resumed, whole)
    assert_same(make(logdir=tmp_path, epochs=5, **options).run(), expected)


def test_labels_that_the_loop_rewrites_are_saved(tmp_path, at_steps):
    class Relabelling(Regression):
        def run(self):
            for _ in self.epoch_loop():
                self.train_epoch()
                self.dataset["train"]["target"][::2] += 1

    whole, _ = until_done(lambda: make(Relabelling, epochs=3))
    at_steps[10] = signal.SIGTERM
    assert_same_run(until_done(lambda: make(Relabelling, tmp_path, epochs=3))[0], whole)


class Iterating(Regression):
    def run(self):
        rates = (0.1 / n for n in range(1, 99))
        for _ in self.epoch_loop():
            self.learning_rate = next(rates)
            self.train_epoch()


class Listing(Regression):
    def run(self):
        self.names = np.empty(50, object)
        for epoch in self.epoch_loop():
            self.names[epoch] = self.train_epoch()


@pytest.mark.parametrize(("kind", "name"), [(Iterating, r"rates in run\(\)"), (Listing, "names")])
def test_state_that_cannot_be_saved_is_refused_after_one_epoch(kind, name, tmp_path):
    algo = make(kind, tmp_path / "a", epochs=50)
    with pytest.raises(ConfigError, match=f"cannot hold .*{name}.*keep=0"):
        algo.run()
    assert load_run(tmp_path / "a").step == 4
    make(kind, tmp_path / "b", checkpoints=Checkpoints(keep=0)).run()


def test_a_loop_outside_run_keeps_its_variables(tmp_path, at_steps):
    def train(logdir):
        algo, total, recent = make(logdir=logdir, epochs=3), 0.0, collections.deque(maxlen=2)
        for _ in algo.epoch_loop():
            total += algo.train_epoch()["loss"]
            recent.append(total)
            algo.learning_rate = 1 / sum(recent)
        return algo.params, total

    at_steps[10] = signal.SIGINT
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert_same(train(tmp_path), train(None))


def test_a_count_that_wraps_the_loop_is_refused_before_training(tmp_path):
    algo = make(logdir=tmp_path)
    with pytest.raises(ConfigError, match=r"how far enumerate\(\) has come"):
        for _ in enumerate(algo.epoch_loop(), 1):
            algo.train_epoch()
    assert algo.step == 0


class Taught(Regression):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = nnx.Linear(4, 1, rngs=nnx.Rngs(self.seed))

    def _loss(self, params, state, batch, ctx):
        batch["target"] += self.teacher(batch["features"])[:, 0]
        return super()._loss(params, state, batch, ctx)

    def run(self):
        for _ in self.epoch_loop():
            self.train_epoch()
            self.teacher.kernel[...] += self.params["kernel"]


def test_an_nnx_module_that_changes_in_place_is_saved_and_compared(tmp_path, at_steps):
    whole, _ = until_done(lambda: make(Taught, epochs=3))
    at_steps[10] = signal.SIGTERM
    assert_same_run(until_done(lambda: make(Taught, tmp_path, epochs=3))[0], whole)
    other = make(Taught, tmp_path, epochs=3)
    other.teacher.bias[...] += 1
    with pytest.raises(RunDirectoryError, match="teacher"):
        other.run()


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_a_source_that_the_loop_changes_is_not_read_ahead(steps_per_epoch, tmp_path, at_steps):
    def build(logdir):
        source = types.SimpleNamespace(level=0.0)

        def batches():
            for _ in range(4):
                yield np.zeros((16, 4), np.float32), np.full(16, source.level, np.float32)

        def raise_level(algo, row):
            source.level += 1

        options = {"steps_per_epoch": steps_per_epoch, "epochs": 4, "learning_rate": 0.0}
        return make(logdir=logdir, data=Dataset(batches), callbacks=[raise_level], **options)

    at_steps |= dict.fromkeys([6, 8, 9], signal.SIGTERM)
    assert until_done(lambda: build(tmp_path))[0].history["train/loss"].tolist() == [0, 1, 4, 9]


@pytest.mark.slow
def test_pytorchs_tensors_and_global_generator_are_saved(tmp_path, at_steps):
    torch = pytest.importorskip("torch")

    class Drawing(Regression):
        def run(self):
            torch.manual_seed(0)
            layer = torch.nn.Linear(1, 1)
            for _ in self.epoch_loop():
                layer.weight.data.mul_(0.5)
                self.learning_rate = (torch.rand(()) * layer.weight.abs()).item()
                self.train_epoch()

    whole, _ = until_done(lambda: make(Drawing, epochs=3))
    at_steps[10] = signal.SIGTERM
    assert_same_run(until_done(lambda: make(Drawing, tmp_path, epochs=3))[0], whole)


def test_a_finished_run_still_has_the_figure_that_its_loop_made(tmp_path):
    class Plotting(Regression):
        def run(self):
            for epoch in self.epoch_loop():
                self.train_epoch()
                figure = Figure()
                figure.suptitle(f"epoch {epoch}")
            return figure.get_suptitle()

    assert [make(Plotting, tmp_path, epochs=3).run() for _ in range(2)] == ["epoch 2"] * 2
