"""NaN in `target` marks a missing label."""

import flax.linen as nn
import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.metrics import r2_score, roc_auc_score

from trainalgo.algos import SupervisedTraining
from trainalgo.data import DataError, Dataset
from trainalgo.data.loaders import streams

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
KNOWN = np.arange(40) % 4 == 0
LABELS = np.where(KNOWN, X[:, 0] > 0, np.nan)


def test_only_the_target_may_hold_nan_and_each_split_gets_labels():
    data = Dataset.from_arrays(X, LABELS, validation_share=0.2)
    assert np.isnan(data["validation"]["target"]).sum() == 6
    assert Dataset((X, LABELS), classes=["no", "yes"]).classes == ("no", "yes")
    with pytest.raises(DataError, match=r"'target'.* has inf in row 1"):
        Dataset((X, np.where(KNOWN, 0, np.inf)))
    with pytest.raises(DataError, match=r"label 2\.0"):
        Dataset((X, LABELS + 1), classes=["no", "yes"])
    with pytest.raises(DataError, match="NaN in every row"):
        SupervisedTraining(None, Dataset((X, LABELS * np.nan)), 8, nn.Dense(1))


@pytest.mark.parametrize("target", [LABELS, np.stack([1 - LABELS, LABELS], 1)])
def test_a_classifier_trains_and_scores_as_on_the_labelled_rows_alone(target):
    data = Dataset((X, target), (X, target), classes=range(2))
    algo = SupervisedTraining(
        None, data, 40, nn.Dense(2), learning_rate=1.0, optimizer="sgd", eval_batch_size=2
    )
    x, y = X[KNOWN], LABELS[KNOWN].astype(int)
    kernel = np.array(algo.params["kernel"])
    logs = log_softmax(x @ kernel, 1)
    found = algo.evaluate()
    assert found["loss"] == pytest.approx(-logs[np.arange(10), y].mean(), 1e-5)
    assert found["accuracy"] == pytest.approx((logs.argmax(1) == y).mean())
    assert found["roc_auc"] == pytest.approx(roc_auc_score(y, logs[:, 1]))
    assert found["confusion_matrix"].sum(1).tolist() == np.bincount(y).tolist()
    algo.train_epoch()
    gradient = x.T @ (np.exp(logs) - np.eye(2)[y]) / 10
    np.testing.assert_allclose(algo.params["kernel"], kernel - gradient, atol=1e-5)


def test_regression_leaves_out_single_entries():
    target = 5 + 3 * X[:, :2].astype(float)
    target[KNOWN, 0] = target[::3, 1] = np.nan
    data = Dataset((X, target), (X, target))
    algo = SupervisedTraining(
        None, data, 40, nn.Dense(2), learning_rate=1.0, optimizer="sgd", standardize_target=True
    )
    kernel, known = np.array(algo.params["kernel"]), ~np.isnan(target)
    spread = np.nanstd(target, 0)
    guess = X @ kernel * spread + np.nanmean(target, 0)
    errors, found = (guess - target) / spread, algo.evaluate()
    assert found["loss"] == pytest.approx(np.nanmean(errors**2), 1e-5)
    assert found["mae"] == pytest.approx(np.nanmean(abs(guess - target)), 1e-5)
    each = [r2_score(target[k, i], guess[k, i]) for i, k in enumerate(known.T)]
    assert found["r2"] == pytest.approx(np.mean(each), 1e-4)
    algo.train_epoch()
    gradient = 2 * X.T @ np.nan_to_num(errors) / known.sum()
    np.testing.assert_allclose(algo.params["kernel"], kernel - gradient, atol=1e-5)


def test_a_stream_may_lack_labels_but_not_begin_to_unannounced(monkeypatch):
    def stream(target):
        return Dataset(lambda: ((X[i : i + 8], target[i : i + 8]) for i in range(0, 40, 8)))

    algo = SupervisedTraining(None, stream(LABELS), 8, nn.Dense(1), epochs=1)
    algo.run()
    assert algo.skipped_steps == 0 and algo.as_dataset()["train"].is_repeatable()
    monkeypatch.setattr(streams, "SAMPLE_ROWS", 8)
    late = stream(np.where(np.arange(40) == 30, np.nan, 1.0))
    algo = SupervisedTraining(None, late, 8, nn.Dense(2), task="classification")
    rows = {"features": X, "target": LABELS}
    for call in (lambda: algo.evaluate(rows), lambda: algo.train_step(rows), algo.train_epoch):
        with pytest.raises(DataError, match="built for data without missing labels"):
            call()
