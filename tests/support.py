"""Small models, data and algorithms that many tests share."""

import runpy
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from flax import nnx
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from trainalgo.algos import Aux, RunPaused, TrainingAlgo
from trainalgo.algos.pretext import METHODS
from trainalgo.data import Dataset

ROOT = Path(__file__).parents[1]


class LinenNet(nn.Module):
    dropout: float = 0.2

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(8, use_bias=False, name="hidden")(x)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9, name="bn")(x)
        return nn.Dense(1, name="head")(
            nn.Dropout(self.dropout, deterministic=not train)(nn.tanh(x))
        )


class NNXNet(nnx.Module):
    def __init__(self, dropout=0.2):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(4, 8, use_bias=False, rngs=rngs)
        self.bn = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.tanh(self.bn(self.hidden(x)))))


class Regression(TrainingAlgo):
    scale = 1.0

    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        error = out[:, 0] - batch["target"]
        return self.scale * (error**2).mean(), Aux(state, {"mae": abs(error)})

    def run(self):
        return self.fit()


def regression_data(rows=64, seed=0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows + 21, 4)).astype(np.float32)
    y = (x @ [1.0, -2.0, 0.5, 0.0] + 0.1 * random.standard_normal(len(x))).astype(np.float32)
    return Dataset((x[:rows], y[:rows]), (x[rows:], y[rows:]))


def make(kind=Regression, logdir=None, *, model=None, data=None, batch_size=16, **options):
    """By default a linear model, on four steps an epoch."""
    model = nn.Dense(1) if model is None else model
    options.setdefault("epochs", 2)
    return kind(logdir, data or regression_data(), batch_size, model, **options)


def assert_same(a, b):
    """Bit for bit."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


def assert_close(a, b, tolerance=1e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), a, b)


def differ(a, b):
    return not all(jax.tree.leaves(jax.tree.map(np.array_equal, a, b)))


def assert_same_run(a, b):
    assert_same(a.train_state, b.train_state)
    assert_same((a.params, a.state), (b.params, b.state))
    pd.testing.assert_frame_equal(a.history, b.history, check_exact=True)


class Crash(Exception):
    pass


def until_done(build):
    """Constructs and runs until a run ends by itself. Returns it, and where the others stopped."""
    stops = []
    while True:
        algo = build()
        try:
            algo.run()
            return algo, stops
        except (RunPaused, KeyboardInterrupt, Crash):
            stops.append(algo.step)


def events(logdir):
    """The reader that TensorBoard's own server uses."""
    reader = EventAccumulator(str(logdir), size_guidance={"tensors": 0})
    reader.Reload()
    return reader


def curves(logdir):
    reader = events(logdir)
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).ravel()[0]) for e in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
        if not tag.startswith("_hparams_")
    }


def example(name):
    """The `build` function of one of the manual's examples."""
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))["build"]


TABLE_METHODS = [name for name in METHODS if name not in ("mae", "ts2vec")]
