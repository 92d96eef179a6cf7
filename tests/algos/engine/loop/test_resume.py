"""An interrupted run becomes the same run, bit for bit."""

import argparse
import collections
import os
import signal

import jax
import numpy as np
import optax
import pytest
from support import (
    Crash,
    Regression,
    assert_same,
    assert_same_run,
    curves,
    make,
    until_done,
)

from trainalgo.algos import (
    Checkpoints,
    ConfigError,
    EarlyStopping,
    Execution,
    Group,
    Optimization,
    RunPaused,
    Schedule,
)
from trainalgo.algos.engine.loop import training
from trainalgo.algos.engine.storage.checkpoints import CheckpointFolder

pytestmark = pytest.mark.optimised  # bits must repeat in the programs that users get


def without_speed(logged):
    return {tag: points for tag, points in logged.items() if not tag.startswith("speed/")}


def test_signals_and_crashes_leave_no_trace(net, tmp_path, at_steps):
    def build(name):
        return make(
            logdir=tmp_path / name,
            model=net(),
            epochs=12,
            learning_rate=0.3,
            schedule=Schedule("cosine", 3, plateau_patience=0, plateau_factor=0.9),
            optimization=Optimization(ema_decay=0.5),
            early_stopping=EarlyStopping(patience=3, min_delta=0.3),
            checkpoints=Checkpoints(every_steps=7),
            execution=Execution(log_every_steps=3),
        )

    whole, _ = until_done(lambda: build("whole"))
    assert 16 <= whole.step < 48
    assert whole.best_epoch == whole.epoch - 3
    last = whole.step - 2
    at_steps |= {2: signal.SIGTERM, 4: signal.SIGINT, 13: Crash, last: signal.SIGUSR1}
    resumed, stops = until_done(lambda: build("resumed"))
    assert stops == [2, 4, 13, last]
    assert_same_run(resumed, whole)
    assert without_speed(curves(tmp_path / "resumed")) == without_speed(curves(tmp_path / "whole"))


class Busy(Regression):
    """Does, around its engine calls, everything that must not happen twice."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen, self.own_state = [], optax.scale_by_adam().init(np.zeros(1, np.float32))

    def run(self):
        self.memory["log"] = []
        for epoch in self.epoch_loop():
            self.learning_rate *= 0.9
            self.scale = 1 + (epoch > 0)
            rate, before = self.learning_rate, self.evaluate()["loss"]
            self.params = jax.tree.map(lambda p: p * 0.5, self.params)
            self.train_epoch()
            self.seen.append(epoch)
            self.own_state = self.own_state._replace(count=self.own_state.count + 1)
            self.train_epoch()
            getattr(self, "_hook", lambda _: None)(epoch)
            self.memory["log"].append((rate, before - self.evaluate()["loss"]))
            self.learning_rate *= 0.5
        return self.params, self.state


def assert_same_busy(a, b):
    assert_same_run(a, b)
    assert (a.learning_rate, a.memory, a.seen) == (b.learning_rate, b.memory, b.seen)
    assert a.own_state.count == b.own_state.count == 3


@pytest.fixture(scope="module")
def busy():
    algo = make(Busy, epochs=3, learning_rate=0.1)
    algo.run()
    assert algo.learning_rate == pytest.approx(0.1 * 0.45**3)
    return algo


@pytest.mark.parametrize("same_object", [False, True])
def test_the_body_of_an_interrupted_epoch_applies_once(busy, tmp_path, at_steps, same_object):
    def build():
        return make(Busy, tmp_path, epochs=3, learning_rate=0.1)

    at_steps |= dict.fromkeys([2, 4, 10, 14, 16], signal.SIGINT)
    algo = build()
    resumed, stops = until_done((lambda: algo) if same_object else build)
    assert len(stops) == 5
    assert_same_busy(resumed, busy)


def test_an_exception_in_the_body_or_a_callback_can_be_run_past(busy):
    algo = make(Busy, epochs=3, learning_rate=0.1)
    failures = {"body": 1, "callback": 2}

    def fail(place, epoch):
        if failures.get(place) == epoch:
            del failures[place]
            raise Crash

    algo._hook = lambda epoch: fail("body", epoch)
    algo.callbacks = [lambda _, row: fail("callback", row["epoch"])]
    assert until_done(lambda: algo)[1] == [16, 16]
    assert_same_busy(algo, busy)


def test_a_run_with_two_loops_resumes_in_the_right_one(tmp_path, at_steps):
    class Stages(Regression):
        def run(self):
            self.epochs = 2
            self.fit()
            self.epochs, self.groups = 4, [Group("bias", frozen=True)]
            self.params = jax.tree.map(lambda p: -p, self.params)
            return self.fit()

    whole, _ = until_done(lambda: make(Stages))
    at_steps |= dict.fromkeys([3, 8, 11], signal.SIGTERM)
    resumed, stops = until_done(lambda: make(Stages, tmp_path))
    assert len(stops) == 3
    assert_same_run(resumed, whole)


def test_after_an_interrupt_the_object_can_be_inspected_changed_and_run(net, at_steps):
    algo = make(model=net(), epochs=3)
    at_steps[6], handler = signal.SIGINT, signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        algo.run()
    assert signal.getsignal(signal.SIGINT) is handler
    assert (algo.step, len(algo.history)) == (6, 1)
    assert np.isfinite(algo.evaluate()["loss"])
    held, algo.learning_rate = algo.params, 0.0
    assert_same(algo.run()[0], held)
    assert algo.history["step"].tolist() == [4, 8, 12]


def test_a_second_ctrl_c_does_not_wait_to_save_yet_keeps_the_object_whole(tmp_path, at_steps):
    whole, _ = until_done(make)
    algo = make(logdir=tmp_path)
    at_steps[3] = [signal.SIGINT, signal.SIGINT]
    with pytest.raises(KeyboardInterrupt):
        algo.run()
    assert not list(tmp_path.glob("checkpoints/*"))
    algo.run()
    assert_same_run(algo, whole)


def test_a_signal_in_the_last_epoch_is_not_swallowed(tmp_path):
    algo = make(
        logdir=tmp_path, epochs=1, callbacks=[lambda *_: os.kill(os.getpid(), signal.SIGTERM)]
    )
    with pytest.raises(RunPaused) as paused:
        algo.run()
    assert paused.value.code == 75
    assert_same(make(logdir=tmp_path, epochs=1).run()[0], algo.params)


def test_max_time_always_makes_progress(tmp_path):
    whole, _ = until_done(lambda: make(steps=3))
    execution = Execution(max_time=1e-6)
    resumed, stops = until_done(lambda: make(logdir=tmp_path, steps=3, execution=execution))
    assert stops[:2] == [1, 2]
    assert_same_run(resumed, whole)


def test_a_finished_run_returns_at_once_and_a_larger_budget_continues(net, tmp_path, monkeypatch):
    def build(logdir, epochs):
        stopping = EarlyStopping("loss", "max")  # so that the best weights are not the last
        return make(logdir=logdir, model=net(), epochs=epochs, early_stopping=stopping)

    first, _ = until_done(lambda: build(tmp_path, 2))
    with monkeypatch.context() as patch:
        patch.delattr(training.Trainer, "train_until")
        patch.delattr(CheckpointFolder, "save")
        assert_same_run(until_done(lambda: build(tmp_path, 2))[0], first)
        looked, _ = until_done(lambda: build(tmp_path, 0))
        assert_same(looked.params, first.params)
    assert_same_run(*(until_done(lambda d=d: build(d, 4))[0] for d in (tmp_path, None)))


def test_the_plan_is_kept_across_a_resume(tmp_path):
    make(logdir=tmp_path, execution=Execution(loop="python")).run()
    algo = make(logdir=tmp_path, epochs=3)
    algo.run()
    assert algo._engine.run.plan == "python"


def test_memory_holds_plain_values_and_arrays(tmp_path):
    values = {
        "nested": {"a": [1, 2.5, None, "é", (True, {3})], 7: float("inf"), "$": "x"},
        "arrays": [np.arange(3), np.zeros((0, 2)), np.float64(0.1), jax.numpy.ones(2, "bfloat16")],
    }
    first = make(logdir=tmp_path)
    first.memory |= values | {"key": jax.random.key(3)}
    first.run()
    second = make(logdir=tmp_path)
    second.run()
    assert second.memory.pop("key") == jax.random.key(3)
    assert repr(second.memory) == repr(values)


def test_what_cannot_be_saved_is_reported(tmp_path):
    algo = make(logdir=tmp_path / "a", epochs=50)
    algo.memory["file"] = object()
    with pytest.raises(ConfigError, match=r"memory\['file'\] cannot be saved"):
        algo.run()
    assert algo.step == 4


class LooksBack(Regression):
    """Its body branches on the step, and holds on to things across its engine calls."""

    def run(self):
        log = self.memory.setdefault("log", [])
        self.recent, self.random = collections.deque(maxlen=2), np.random.default_rng(0)
        for epoch in self.epoch_loop():
            if self.step >= 10:
                break
            if self.step == 0:
                self.evaluate()
            before = self.params
            self.recent.append(self.train_epoch()["loss"])
            self.writer.add_scalar("mine", epoch, self.step)
            self.params = jax.tree.map(lambda a, b: (a + b) / 2, before, self.params)
            log.append(self.evaluate()["loss"])
            self.learning_rate = self.random.uniform() / sum(self.recent)
        return self.params, self.state


def test_a_body_that_is_entered_again_sees_what_it_saw_before(tmp_path, at_steps):
    whole, _ = until_done(lambda: make(LooksBack, tmp_path / "whole", epochs=9))
    at_steps |= dict.fromkeys([2, 8, 11], signal.SIGTERM)
    resumed, stops = until_done(lambda: make(LooksBack, tmp_path / "resumed", epochs=9))
    assert stops == [2, 8, 11]
    assert_same_run(resumed, whole)
    assert resumed.memory == whole.memory
    assert curves(resumed.logdir)["mine"] == [(4, 0), (8, 1), (12, 2)]


def test_an_epoch_that_steps_cut_short_is_finished_by_a_budget_in_epochs(tmp_path):
    make(logdir=tmp_path, steps=6).run()
    assert_same(make(logdir=tmp_path, epochs=2).run(), make(epochs=2).run())


def test_epochs_outside_a_loop_leave_a_saved_run_alone(tmp_path):
    make(logdir=tmp_path).run()
    before = curves(tmp_path)
    with pytest.warns(RuntimeWarning, match="does not resume it"):
        make(logdir=tmp_path, learning_rate=0.5).train_epoch()
    assert curves(tmp_path) == before


def test_containers_that_change_in_place_keep_their_type_and_contents(tmp_path, at_steps):
    class Logs(Regression):
        def run(self):
            self.log, self.counts = collections.defaultdict(list), collections.Counter()
            self.settings = argparse.Namespace(seen=[])
            for epoch in self.epoch_loop():
                self.log[epoch % 2].append(epoch)
                self.counts["epochs"] += 1
                self.train_epoch()
                self.settings.seen.append(epoch)

    at_steps |= dict.fromkeys([2, 10], signal.SIGTERM)
    algo, _ = until_done(lambda: make(Logs, tmp_path, epochs=4))
    assert (algo.log, algo.counts) == ({0: [0, 2], 1: [1, 3]}, {"epochs": 4})
    assert algo.settings.seen == [0, 1, 2, 3]
