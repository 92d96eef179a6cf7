"""Length buckets: less padding, few traces, every row, and the same exact resume."""

import itertools
import signal

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_run, until_done

from trainalgo.algos import Aux, ConfigError, Execution, Total, TrainingAlgo, Variance
from trainalgo.algos.engine.devices.length_buckets import Buckets
from trainalgo.data import Dataset

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(1, 21, 48)
SPLIT = {"features": RANDOM.standard_normal((48, 24)), "lengths": LENGTHS, "row": np.arange(48)}


class Level(TrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        x, lengths = batch["features"], batch["lengths"]
        self._widths.append(x.shape[1])
        real = jnp.arange(x.shape[1]) < lengths[:, None]
        metrics = {
            "seen": Total(jnp.zeros(48).at[batch["row"]].add(real.sum(1))),
            "width": float(x.shape[1]),
            "spread": Variance(lengths),
        }
        return ((x - params["level"]) ** 2 * real).sum() / real.sum(), Aux(state, metrics)

    def run(self):
        return self.fit()


def level(logdir=None, split=SPLIT, **options):
    options = {"length_buckets": 3, "epochs": 2, "params": {"level": 1.0}} | options
    algo = Level(logdir, Dataset(split), 4, None, **options)
    algo._widths = []
    return algo


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_edges_leave_the_least_padding(count):
    def computed(edges):
        return np.array(edges)[np.searchsorted(edges, LENGTHS)].sum()

    choices = itertools.combinations(range(1, LENGTHS.max()), count - 1)
    least = min(computed((*edges, LENGTHS.max())) for edges in choices)
    assert computed(Buckets(SPLIT, count).edges) == least


def test_every_step_of_every_row_is_seen_at_a_few_lengths():
    algo = level()
    found = algo.train_epoch()
    np.testing.assert_array_equal(found["seen"], LENGTHS)
    assert found["width"] < 16
    assert found["spread"] == pytest.approx(LENGTHS.var())
    algo.train_epoch()
    assert sorted(algo._widths) == [*Buckets(SPLIT, 3).edges, 24]
    orders = [[batch["row"].tolist() for batch in algo.batches()] for _ in range(2)]
    assert sorted(map(sorted, orders[0])) != sorted(map(sorted, orders[1]))


def test_cutting_changes_no_result():
    cut, whole = level(epochs=1), level(epochs=1)
    cut.run()
    train, step = whole.train_state, whole.get_step_fn()
    for batch in whole.batches():
        train, _ = step(train, batch)
    assert_close(cut.params, train.params)


@pytest.mark.slow
def test_it_resumes_exactly_from_prefetched_windows(tmp_path, at_steps):
    whole = level()
    whole.run()
    at_steps[17] = signal.SIGTERM
    resumed, stops = until_done(lambda: level(tmp_path, execution=Execution(device_data_mb=0)))
    assert stops
    assert_same_run(whole, resumed)


def test_buckets_need_lengths():
    with pytest.raises(ConfigError, match="length_buckets needs"):
        level(split={"features": SPLIT["features"]}).run()
