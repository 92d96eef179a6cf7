"""A loader's ready-made batches: graphs, and sequences padded to each batch's longest."""

import itertools
import signal
import warnings
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, assert_same_run

from trainalgo.algos import (
    Aux,
    ConfigError,
    Optimization,
    RunDirectoryError,
    RunPaused,
    SupervisedTraining,
    TrainingAlgo,
)
from trainalgo.data import DataError, Dataset


class Graphs(NamedTuple):
    nodes: np.ndarray  # [nodes, 2]
    owner: np.ndarray  # [nodes]
    value: np.ndarray  # [graphs]


def graphs(epoch=0, sizes=((5, 2), (7, 3), (5, 2), (7, 3))):
    random = np.random.default_rng(epoch)
    for nodes, count in sizes:
        x = random.normal(size=(nodes, 2)).astype(np.float32)
        yield Graphs(x, np.arange(nodes, dtype=np.int32) % count, x[:count, 0] * 2)


def pooled(batch):
    return np.stack([batch.nodes[batch.owner == i].sum(0) for i in range(len(batch.value))])


class Pooling(TrainingAlgo):
    def model_inputs(self, batch):
        return (batch.nodes,)

    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch.nodes)
        sums = jax.ops.segment_sum(out[:, 0], batch.owner, len(batch.value))
        return ((sums - batch.value) ** 2).mean(), Aux(state, weight=len(batch.value))

    def run(self):
        return self.fit()


def pooling(logdir=None, source=graphs, **settings):
    data = Dataset(source, list(graphs(9)), batched="whole")
    model = nn.Dense(1, use_bias=False)
    return Pooling(logdir, data, None, model, learning_rate=0.05, optimizer="sgd", **settings)


def test_each_batch_makes_one_step_and_each_shape_one_compilation():
    algo = pooling()
    kernel = np.array(algo.params["kernel"])[:, 0]
    assert_same(list(algo.first_batches(2)), list(graphs())[:2])
    assert_same(list(algo.batches("validation")), list(graphs(9)))
    with warnings.catch_warnings(action="error"):
        algo.train_epoch()
        algo.train_steps(2)
    for batch in [*graphs(0), *graphs(1)][:6]:
        x = pooled(batch)
        kernel = kernel - 0.05 * 2 * x.T @ (x @ kernel - batch.value) / len(x)
    np.testing.assert_allclose(algo.params["kernel"][:, 0], kernel, atol=1e-5)
    assert [len(v.programs) for v in algo._engine.programs.training._variants] == [2]
    squares = [(pooled(batch) @ kernel - batch.value) ** 2 for batch in graphs(9)]
    for found, some in (
        (algo.evaluate(), squares),
        (algo.evaluate(batches=3), squares[:3]),
        (algo.evaluate(list(graphs(9))[:1]), squares[:1]),
    ):
        assert found["loss"] == pytest.approx(np.concatenate(some).mean(), 1e-4)


def test_a_run_resumes_in_the_middle_of_a_pass_and_knows_its_batches(tmp_path, at_steps):
    whole = pooling(epochs=2)
    whole.run()
    at_steps[6] = signal.SIGTERM
    with pytest.raises(RunPaused):
        pooling(tmp_path, epochs=2).run()
    other = [*list(graphs())[:3], next(graphs(5))]
    with pytest.raises(RunDirectoryError):
        pooling(tmp_path, other, epochs=2).run()
    resumed = pooling(tmp_path, epochs=2)
    resumed.run()
    assert_same_run(resumed, whole)


@pytest.mark.slow
def test_an_endless_source_of_many_shapes_warns():
    def growing():
        return graphs(0, ((nodes, 2) for nodes in itertools.count(2)))

    algo = pooling(None, growing, steps=9, steps_per_epoch=9)
    with pytest.warns(RuntimeWarning, match="shape number 9"):
        algo.run()
    assert "loss" in algo.check().passed


class MeanOverTime(nn.Module):
    @nn.compact
    def __call__(self, x, lengths):
        real = jnp.arange(x.shape[1]) < lengths[:, None]
        return nn.Dense(2)((x * real[..., None]).sum(1) / lengths[:, None])


def test_supervised_training_takes_batches_padded_to_their_own_longest():
    random = np.random.default_rng(0)
    batches = [
        (random.normal(size=(rows, time, 2)), np.arange(rows) % 2, np.full(rows, time))
        for rows, time in ((4, 3), (2, 5))
    ]
    with pytest.raises(DataError, match="batched='whole'"):
        Dataset(batches, columns={"features": 0, "target": 1})
    columns = {"features": 0, "target": 1, "lengths": 2}
    data = Dataset(batches, batches, batched="whole", columns=columns)
    algo = SupervisedTraining(None, data, 4, MeanOverTime(), epochs=1, class_weights="balanced")
    algo.run()
    right = [algo.predict({"features": x, "lengths": n}) == y for x, y, n in batches]
    assert algo.history["validation/accuracy"][0] == pytest.approx(np.concatenate(right).mean())


def test_what_cannot_work_on_whole_batches_is_refused():
    with pytest.raises(ConfigError, match="divide a batch by rows"):
        pooling(optimization=Optimization(microbatches=2)).train_epoch()
    with pytest.raises(DataError, match=r"'name'.*pytree of numbers"):
        Dataset([{"x": np.ones(2), "name": "a"}], batched="whole")
    with pytest.raises(DataError, match="a list of batches"):
        Dataset(np.ones(3), batched="whole")


@pytest.mark.parametrize("labels", [[0, 1, 1], [0.0, np.nan, 1.0]])
def test_supervised_means_count_the_labelled_graphs_and_not_their_nodes(labels):
    class Summing(nn.Module):
        @nn.compact
        def __call__(self, x, lengths):
            return nn.Dense(2)(x.sum(0) * lengths[:, None])

    batches = [
        {"features": np.ones((nodes, 1)), "lengths": np.ones(len(y)), "target": np.array(y)}
        for nodes, y in ((1, labels[:2]), (4, labels[2:]))
    ]
    data = Dataset(batches, batched="whole", classes=range(2))
    algo = SupervisedTraining(None, data, None, Summing(), learning_rate=1e-12)
    logits = np.array([[1], [1], [4]]) * np.array(algo.params["Dense_0"]["kernel"])
    losses = np.logaddexp(*logits.T) - logits[:, 0] - labels * (logits[:, 1] - logits[:, 0])
    assert algo.train_epoch()["loss"] == pytest.approx(np.nanmean(losses), 1e-5)
