"""The real `tf.data`. These tests are skipped until `tensorflow-cpu` is installed."""

import signal

import numpy as np
import pytest
from support import assert_same, assert_same_run, make, until_done

from trainalgo.algos import SupervisedTraining
from trainalgo.data import DataError, Dataset
from trainalgo.data.loaders import streams
from trainalgo.models import MLP

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(70, 4)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5, 0])


@pytest.fixture
def slices(monkeypatch):
    monkeypatch.setattr(streams, "SAMPLE_ROWS", 20)
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices


@pytest.mark.parametrize("batched", [False, True])
def test_a_fixed_order_gives_every_row_and_resumes_exactly(slices, batched, tmp_path, at_steps):
    def data():
        rows = slices((X, Y)).shuffle(70, seed=1, reshuffle_each_iteration=False)
        rows = rows.batch(10).prefetch(2) if batched else rows
        return {"train": rows, "validation": rows}

    whole = make(data=data())
    whole.run()
    rows = [np.column_stack([b["features"], b["target"]]) for b in whole.batches("validation")]
    assert sorted(np.concatenate(rows).tolist()) == sorted(np.column_stack([X, Y]).tolist())
    at_steps[6] = signal.SIGTERM
    resumed, stops = until_done(lambda: make(logdir=tmp_path, data=data()))
    assert stops == [6]
    assert_same_run(whole, resumed)


def test_the_default_shuffle_resumes_inside_a_pass(slices, tmp_path, at_steps):
    at_steps[6] = signal.SIGTERM
    with pytest.warns(RuntimeWarning, match="drawn afresh"):
        resumed, stops = until_done(
            lambda: make(logdir=tmp_path, data=slices((X, Y)).shuffle(70).batch(10))
        )
    assert stops == [6] and resumed.history["step"].tolist() == [5, 10]


def test_a_repeated_one_needs_steps_per_epoch(slices):
    endless = slices((X, Y)).repeat().batch(10)
    with pytest.raises(DataError, match=r"is endless.*steps_per_epoch"):
        make(data=endless).run()
    algo = make(data=endless, steps_per_epoch=5)
    algo.run()
    assert algo.step == 10


@pytest.mark.parametrize("batched", [False, True])
def test_string_tensors_are_class_names(slices, batched):
    names = np.where(Y > 0, "süß", "sauer")
    rows = slices({"image": X, "label": names})
    data = Dataset(rows.batch(10) if batched else rows)
    assert data.classes == ("sauer", "süß")
    batch = next(SupervisedTraining(None, data, 16, MLP(2)).batches())
    assert_same(batch["features"], X[:16])
    assert batch["target"].tolist() == (Y[:16] > 0).tolist()
