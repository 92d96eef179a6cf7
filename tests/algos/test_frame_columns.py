"""A DataFrame that stands for an array is read by its column names."""

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from support import assert_same

from trainalgo.algos import VIME, SupervisedTraining, load_run
from trainalgo.data import DataError, Dataset
from trainalgo.models import MLP

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
FRAME = pd.DataFrame(X, columns=list("abc"))
TURNED = FRAME[list("cab")]


def test_splits_follow_the_training_split():
    data = Dataset((FRAME, FRAME[["a", "b"]]), (TURNED, FRAME[["b", "a"]]), pool=TURNED)
    assert_same(data["validation"], {"features": X, "target": X[:, :2]})
    assert_same(data["pool"]["features"], X)


def test_a_loaders_batches_follow_the_first():
    data = Dataset(lambda: [(FRAME, Y), (TURNED, Y)], lambda: [(TURNED, Y)], (TURNED, Y))
    assert_same(data["train"]["features"][:80], np.concatenate([X, X]))
    assert_same(data["validation"]["features"][:40], X)
    assert_same(data["test"]["features"], X)


def test_predictions_follow_training_also_in_a_loaded_run(tmp_path):
    algo = SupervisedTraining(tmp_path, Dataset.from_arrays(FRAME, Y), 8, nn.Dense(2), steps=1)
    algo.run()
    for run in (algo, load_run(tmp_path, model=nn.Dense(2))):
        assert_same(run.predict_proba(TURNED), run.predict_proba(X))
        assert_same(run.predict_proba({"features": TURNED}), run.predict_proba(X))
        assert_same(run.predict_proba(TURNED.rename(columns={"c": "C"})), run.predict_proba(X))
        with pytest.raises(DataError, match="lacks 'c' and adds 'z'"):
            run.predict_proba(FRAME.rename(columns={"c": "z"}))


def test_embeddings_do_too(tmp_path):
    algo = VIME(tmp_path, Dataset(FRAME), 8, MLP(None, (4,)), steps=1)
    algo.run()
    for run in (algo, load_run(tmp_path)):
        assert_same(run.embed(TURNED), run.embed(X))
