"""What was set is what runs: wherever a value lies, and however large it is."""

import types

import flax.linen as nn
import jax
import numpy as np
import pytest
from support import Regression, make, regression_data

from trainalgo.algos import (
    Aux,
    ConfigError,
    Execution,
    RunDirectoryError,
    TrainingAlgo,
    shared_compilation,
    sweep,
)
from trainalgo.data import DataError, Dataset

pytestmark = pytest.mark.filterwarnings("ignore:Compiling again", "ignore:The gradient")
config = types.SimpleNamespace(scale=1.0)
GAIN = 1.0


def inner(carry, _):
    return carry * GAIN, None


class Inner(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jax.lax.scan(inner, x, length=1)[0] + self.param("unused", lambda _: 0.0) * 0


class Outer(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Inner()(x)


class Product(TrainingAlgo):
    """Its loss is the product of all that it reads."""

    k = 1.0

    def _loss(self, params, state, batch, ctx):
        out = self.apply(params, state, ctx, batch["features"])[0]
        return out.mean() * Product.k * config.scale * self.w[-1], Aux(state)

    def run(self):
        return self.fit()


def product(logdir=None, seed=0, kind=Product, **options):
    ones = np.ones((8, 1), np.float32)
    algo = kind(logdir, Dataset(ones, ones), 8, Outer(), epochs=2, seed=seed, **options)
    algo.w = np.ones(17_000, np.float32)
    return algo


@pytest.fixture(autouse=True)
def reset(monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    monkeypatch.setattr(Product, "k", 1.0)
    monkeypatch.setattr(config, "scale", 1.0)


SETTERS = {
    "a global of a sub-module": lambda algo, value: globals().update(GAIN=value),
    "a class attribute": lambda algo, value: setattr(Product, "k", value),
    "a configuration": lambda algo, value: setattr(config, "scale", value),
    "a large array": lambda algo, value: algo.w.fill(value),
}


@pytest.mark.parametrize("place", SETTERS)
def test_a_change_takes_effect_on_the_next_step(place):
    algo = product(callbacks=[lambda algo, row: SETTERS[place](algo, 3.0)])
    algo.run()
    assert algo.history["train/loss"].tolist() == [1, 3]
    assert algo.evaluate()["loss"] == 3


@pytest.mark.parametrize("place", SETTERS)
def test_shared_compilation_shares_only_what_is_the_same(place):
    with shared_compilation():
        for value in (2.0, 5.0):
            algo = product()
            SETTERS[place](algo, value)
            assert algo.train_epoch()["loss"] == algo.evaluate()["loss"] == value


def with_gain(logdir, seed, gain):
    globals().update(GAIN=gain)
    return product(logdir, seed)


def test_a_sweep_whose_build_sets_a_global_gives_each_member_its_own():
    assert sweep(with_gain, gain=[2.0, 5.0])["validation/loss"].tolist() == [2, 5]
    with pytest.raises(ConfigError, match="change GAIN, which they share"):
        sweep(with_gain, at_once=2, gain=[2.0, 5.0])


@pytest.mark.parametrize("device_data_mb", [0, 100])
@pytest.mark.parametrize("offset", [0, 4])
def test_data_that_is_changed_in_place_counts_however_it_is_aligned(offset, device_data_mb):
    space = np.zeros(1024, np.uint8)
    target = space[-space.ctypes.data % 64 + offset :][:256].view(np.float32)
    rows = (np.zeros((64, 1), np.float32), target)
    execution = Execution(device_data_mb=device_data_mb)
    algo = make(data=Dataset(rows, rows), learning_rate=0.0, execution=execution)
    assert algo.train_epoch()["loss"] == algo.evaluate()["loss"] == 0
    target += 100
    assert algo.train_epoch()["loss"] == algo.evaluate()["loss"] == 10_000


def test_time_stamps_are_not_narrowed_into_one():
    start = 1.7e9 + 1000.0 * np.arange(64)
    rows = regression_data()["train"] | {"start": start, "end": start + 30}
    with pytest.raises(DataError, match=r"difference of 30.*Subtract an offset"):
        make(data=Dataset(rows)).run()
    rows = regression_data()["train"] | {"start": start.astype(np.int64) * 1000}
    with pytest.raises(ConfigError, match="Subtract an offset"):
        make(data=Dataset(rows)).run()


def test_a_generator_that_reads_the_weights_is_told_why_it_cannot():
    train, algos = regression_data()["train"], []

    def batches():
        shift = sum(algo.params["bias"] for algo in algos)
        yield train["features"], train["target"] + np.float32(shift)

    algos.append(make(Regression, data=Dataset(batches)))
    with pytest.raises(ConfigError, match="runs ahead of training"):
        algos[0].run()


@pytest.mark.parametrize("edited", ["helper", "model"])
def test_a_step_follows_code_that_is_reloaded(edited):
    def doubled(x):
        return 2 * x

    class Net(nn.Module):
        def __call__(self, x):
            return 2 * x

    class Reloaded(Product):
        def _loss(self, params, state, batch, ctx):
            return doubled(self.apply(params, state, ctx, batch["features"])[0].mean()), Aux()

    algo = product(kind=Reloaded)
    algo.model = Net()
    assert algo.evaluate()["loss"] == 4
    if edited == "helper":  # as IPython's autoreload does
        doubled.__code__ = (lambda x: 5 * x).__code__
    else:
        Net.__call__.__wrapped__.__code__ = (lambda self, x: 5 * x).__code__
    assert algo.evaluate()["loss"] == 10


def test_runs_that_share_their_compilation_notice_data_changed_in_place(tmp_path):
    data = regression_data()
    with shared_compilation():
        make(logdir=tmp_path, data=data).run()
        data["train"]["target"][-1] += 1
        with pytest.raises(RunDirectoryError, match="data 'train'"):
            make(logdir=tmp_path, data=data).run()
