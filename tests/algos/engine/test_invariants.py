"""The six promises that docs/architecture.md lists."""

import dataclasses
import functools
import gc
import types
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Regression, assert_close, assert_same, assert_same_run, differ, make

from trainalgo.algos import (
    Aux,
    Checkpoints,
    ConfigError,
    EarlyStopping,
    Execution,
    Mean,
    Optimization,
    Schedule,
)
from trainalgo.algos.engine.loop import training
from trainalgo.data import Dataset

pytestmark = pytest.mark.optimised  # bits must repeat in the programs that users get


def test_vmapping_the_step_over_seeds_matches_solo_runs(net):
    algos = [make(model=net(), seed=seed, learning_rate=1e-2) for seed in range(3)]

    def stack(trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    step = jax.vmap(algos[0].get_step_fn())
    states = stack([algo.train_state for algo in algos])
    for _ in range(2):
        for batches in zip(*(algo.batches() for algo in algos), strict=True):
            states, metrics = step(states, stack(batches))
    assert metrics["loss"].shape == (3,)
    for index, algo in enumerate(algos):
        algo.run()
        assert_close(jax.tree.map(lambda x, i=index: x[i], states), algo.train_state)
    assert differ(algos[0].params, algos[1].params)


def test_logging_evaluating_and_saving_never_change_the_result(net, tmp_path, monkeypatch):
    class Nosy(Regression):
        def run(self):
            for _ in self.epoch_loop():
                self.train_epoch()
                self.evaluate("validation")
                self.infer(np.ones((3, 4), np.float32))
            return self.params, self.state

    plain = make(model=net(), epochs=3)
    plain.run()
    monkeypatch.setattr(training, "CHUNK_SECONDS", 0)  # as on a very slow machine
    options = {"execution": Execution(log_every_steps=3), "checkpoints": Checkpoints(every_steps=5)}
    busy = make(Nosy, tmp_path, model=net(), epochs=3, **options)
    busy.run()
    assert_same_run(plain, busy)


@pytest.mark.parametrize("loop", ["compiled", "python"])
def test_data_that_is_prefetched_trains_like_data_on_the_device(loop, monkeypatch):
    monkeypatch.setattr("trainalgo.algos.engine.devices.feeds.WINDOW_STEPS", 3)
    resident = make(epochs=3, learning_rate=0.1)
    streamed = make(epochs=3, learning_rate=0.1, execution=Execution(loop, device_data_mb=0))
    assert_close(resident.run(), streamed.run(), 1e-6)
    np.testing.assert_allclose(resident.history, streamed.history, rtol=1e-5)


def test_the_host_reads_from_the_device_per_epoch_and_not_per_step(monkeypatch):
    algo = make(steps_per_epoch=400, batch_size=1, execution=Execution(log_every_steps=1000))
    algo.train_epoch()
    reads, dispatches = [], []

    def counting(function, calls):
        return lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs)

    for name in ("asarray", "array"):
        monkeypatch.setattr(np, name, counting(getattr(np, name), reads))
    advance = counting(training.StepProgram.advance, dispatches)
    monkeypatch.setattr(training.StepProgram, "advance", advance)
    monkeypatch.setattr(training, "CHUNK_SECONDS", 1e6)
    algo.train_epoch()
    assert algo.step == 800
    assert len(reads) < 400 / 4
    assert len(dispatches) <= 8  # one for each pass over the 64 rows


class Given(Regression):
    """Each row's loss is its feature."""

    def _loss(self, params, state, batch, ctx):
        x = batch["features"][:, 0]
        metrics = {"rows": x, "scalar": x.mean(), "large": Mean(x, weights=x > 1)}
        return x.mean() + 0 * params["bias"].sum(), Aux(state, metrics)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_means_ignore_the_batch_size(size):
    rows = np.array([[1.0], [2.0], [9.0]])
    metrics = make(Given, data=Dataset(rows, rows), eval_batch_size=size).evaluate()
    assert metrics == {"loss": 4, "rows": 4, "scalar": 4, "large": 5.5}


def test_sums_keep_counting_past_the_precision_of_float32():
    rows = np.array([[2.0**24]] + [[1.0]] * 100)
    metrics = make(Given, data=Dataset(rows, rows), eval_batch_size=1).evaluate()
    assert metrics["loss"] == (2**24 + 100) / 101


class Counted(Regression):
    traced_settings = ("scale",)
    traces = 0

    def _loss(self, *args):
        self.traces += 1
        return super()._loss(*args)


def test_the_loss_is_traced_three_times_however_long_the_run(net, tmp_path):
    algo = make(Counted, tmp_path, model=net(), epochs=6, early_stopping=EarlyStopping())
    algo.run()
    assert algo.traces == 3  # training, a full evaluation batch, and the short last one


def test_rates_budgets_and_declared_settings_trace_nothing():
    algo = make(Counted, schedule=Schedule("cosine"), weight_decay=0.1)
    algo.run()
    traces, loss, before = algo.traces, algo.evaluate()["loss"], algo.params
    algo.learning_rate, algo.weight_decay, algo.scale, algo.epochs = 0, 0.5, 2, 4
    algo.run()
    assert algo.step == 16
    assert_same(algo.params, before)
    assert algo.evaluate()["loss"] == pytest.approx(2 * loss)
    assert algo.traces == traces


@dataclasses.dataclass
class Settings:
    factor: float = 1.0


def constant(value):
    return nn.Dense(1).bind({"params": {"kernel": jnp.zeros((1, 1)), "bias": jnp.full(1, value)}})


HOLDERS = {
    "number": (1.0, lambda v: v, lambda a: setattr(a, "held", 3.0)),
    "dict": ({"f": [1.0]}, lambda v: v["f"][0], lambda a: a.held["f"].__setitem__(0, 3.0)),
    "dataclass": (Settings(), lambda v: v.factor, lambda a: setattr(a.held, "factor", 3.0)),
    "namespace": (types.SimpleNamespace(f=1), lambda v: v.f, lambda a: setattr(a.held, "f", 3)),
    "numpy": (np.ones(1), lambda v: v[0], lambda a: a.held.fill(3)),
    "jax": (jnp.ones(1), lambda v: v[0], lambda a: setattr(a, "held", jnp.full(1, 3.0))),
    "partial": (
        functools.partial(int, 1),
        lambda v: v(),
        lambda a: setattr(a, "held", functools.partial(int, 3)),
    ),
    "bound module": (
        constant(1.0),
        lambda v: v(jnp.zeros(1))[0],
        lambda a: setattr(a, "held", constant(3.0)),
    ),
    "function": (lambda: 1, lambda v: v(), lambda a: setattr(a, "held", lambda: 3)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_the_loss_reads_is_current(holder):
    first, read, change = HOLDERS[holder]

    class Reads(Regression):
        scale = property(lambda self: read(self.held))

    algo = make(Reads, learning_rate=0.0)
    algo.held = first
    before = algo.train_epoch()["loss"], algo.evaluate()["loss"]
    change(algo)
    after = algo.train_epoch()["loss"], algo.evaluate()["loss"]
    assert after == pytest.approx([3 * value for value in before], rel=1e-5)


def test_an_attribute_that_did_not_exist_is_noticed():
    class Optional(Regression):
        scale = property(lambda self: getattr(self, "extra", 1.0))

    algo = make(Optional)
    before = algo.evaluate()["loss"]
    algo.extra = 2.0
    assert algo.evaluate()["loss"] == pytest.approx(2 * before)


def test_self_is_current_inside_a_chunk_of_steps():
    class ReadsStep(Regression):
        def _loss(self, params, state, batch, ctx):
            loss, _ = super()._loss(params, state, batch, ctx)
            behind = abs(self.params["kernel"] - params["kernel"]).sum()
            return loss, Aux(state, {"step": self.step, "behind": behind})

    metrics = make(ReadsStep).train_epoch()
    assert (metrics["step"], metrics["behind"]) == (1.5, 0)


def test_what_cannot_take_effect_raises():
    with pytest.raises(ConfigError, match="learning_rate cannot take effect"):
        make(optimizer=optax.sgd(0.1), learning_rate=1e-3)
    algo = make(optimizer=optax.sgd(0.1))
    for name, value in [("learning_rate", 1), ("weight_decay", 0.1), ("schedule", "cosine")]:
        before = getattr(algo, name)
        with pytest.raises(ConfigError, match=f"{name} cannot take effect"):
            setattr(algo, name, value)
        assert getattr(algo, name) == before
    for name in ("seed", "logdir"):
        with pytest.raises(ConfigError, match="cannot change"):
            setattr(algo, name, 1)


def test_arrays_passed_in_or_handed_out_survive_donation(net):
    donor = make(model=net())
    given = (donor.params, donor.state, donor.rngs)
    held = [given]
    algo = make(
        model=net(),
        params=given[0],
        state=given[1],
        rngs=given[2],
        optimization=Optimization(ema_decay=0.5),
        early_stopping=EarlyStopping(),
        callbacks=[lambda a, _: held.append((a.params, a.state, a.optimizer_state, a.rngs))],
    )
    held += [algo.train_state, algo.run(), algo.best_weights]
    copies = jax.tree.map(np.array, held)
    algo.epochs = 4
    algo.run()
    assert_same(held[: len(copies)], copies)


def test_mistakes_in_the_constructor_are_named():
    with pytest.raises(TypeError, match="Did you mean 'learning_rate'"):
        make(learnign_rate=0.1)
    with pytest.raises(TypeError, match=r"optimization=Optimization\(clip_norm="):
        make(clip_norm=1.0)
    with pytest.raises(ConfigError, match="batch_size must be a whole number"):
        make(batch_size=0)
    with pytest.raises(ConfigError, match="learning_rate must be a finite number"):
        make(learning_rate=float("nan"))
    with pytest.raises(ConfigError, match="whole variables dict"):
        make(params={"params": {}})
    with pytest.raises(TypeError, match="would clash"):
        type("Shadow", (Regression,), {"learning_rate": 0.1})


def test_a_dropped_algorithm_is_freed(net, tmp_path):
    algo = make(logdir=tmp_path, model=net())
    algo.run()
    algo.loss(algo.params, algo.state, next(algo.batches()), algo.context())
    reference = weakref.ref(algo)
    del algo
    gc.collect()
    assert reference() is None


def test_metrics_keep_double_precision_when_jax_does():
    rows = np.full((3, 1), 1 + 1e-10)
    with jax.enable_x64(True):
        assert make(Given, data=Dataset(rows, rows)).evaluate()["rows"] == pytest.approx(
            1 + 1e-10, abs=1e-14
        )
