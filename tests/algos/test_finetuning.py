import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support import NNXNet, assert_close, assert_same, differ

from trainalgo.algos import (
    VIME,
    ConfigError,
    FineTuning,
    LinearProbe,
    Schedule,
    SupervisedTraining,
    load_run,
)
from trainalgo.data import Dataset
from trainalgo.models import MLP

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 4)).astype(np.float32)
Y = (X[:, :3] + RANDOM.normal(size=(200, 3))).argmax(1)


@pytest.fixture(scope="module")
def pretext(tmp_path_factory):
    encoder = MLP(None, (6,), norm="batch", dropout=0.5, activation="tanh")
    algo = VIME(tmp_path_factory.mktemp("pretext"), Dataset(X), 50, encoder, head_width=8)
    algo.run()
    return algo


def encoder_of(algo):
    scope = (lambda t: t["pretext"]) if "pretext" in algo.params else (lambda t: t)
    return scope(algo.params)["encoder"], scope(algo.state["batch_stats"])["encoder"]


def test_a_probe_is_logistic_regression_on_an_encoder_that_never_changes(pretext):
    options = {"schedule": Schedule("cosine")}
    options |= {"steps": 3000, "steps_per_epoch": 3000, "learning_rate": 0.3}
    probe = LinearProbe(None, Dataset((X, Y)), 200, pretext, **options)
    probe.run()
    assert_same(encoder_of(probe), encoder_of(pretext))
    embedding = pretext.embed(X).astype(float)
    peer = LogisticRegression(C=1e9, tol=1e-9, max_iter=10_000).fit(embedding, Y)
    assert_close(probe.predict_proba(X), peer.predict_proba(embedding), 5e-3)


def test_a_probes_encoder_does_not_decay(pretext):
    probe = LinearProbe(None, Dataset((X, Y)), 50, pretext.logdir, epochs=1, weight_decay=1.0)
    probe.run()
    assert probe.learning_rate == 0.01
    assert_same(encoder_of(probe), encoder_of(pretext))


def test_fine_tuning_starts_from_a_copy_and_predicts_numbers_in_their_units(pretext, tmp_path):
    before, target = encoder_of(pretext), 1000 + 50 * X[:, 0]
    data, source = Dataset((X, target)), load_run(pretext.logdir)
    algo = FineTuning(tmp_path, data, 50, source, learning_rate=0.03, epochs=40)
    assert_same(encoder_of(algo), before)
    algo.run()
    assert all(map(differ, encoder_of(algo), before))
    assert_same(encoder_of(pretext), before)
    assert np.abs(algo.predict(X) - target).mean() < 15
    assert_close(load_run(tmp_path).predict(X), algo.predict(X))


@pytest.mark.slow
def test_an_nnx_encoder_is_fine_tuned_and_loaded(tmp_path):
    pretext = VIME(None, Dataset(X), 50, NNXNet(), epochs=1, head_width=8)
    pretext.run()
    algo = FineTuning(tmp_path, Dataset((X, Y)), 50, pretext, epochs=1)
    assert_same(encoder_of(algo), encoder_of(pretext))
    algo.run()
    assert_close(load_run(tmp_path, NNXNet()).predict_proba(X), algo.predict_proba(X))


def test_mistakes_are_named(pretext, tmp_path):
    with pytest.raises(ConfigError, match=r"shape \(4,\), and these have \(3,\)"):
        FineTuning(None, Dataset((X[:, :3], Y)), 50, pretext)
    with pytest.raises(ConfigError, match="random initial weights"):
        LinearProbe(None, Dataset((X, Y)), 50, VIME(None, Dataset(X), 50, MLP(2), head_width=2))
    with pytest.raises(ConfigError, match="use SupervisedTraining"):
        FineTuning(None, Dataset((X, Y)), 50, MLP(3))
    SupervisedTraining(tmp_path, Dataset((X, Y)), 50, MLP(3), epochs=1).run()
    with pytest.raises(ConfigError, match="not a pretext run"):
        LinearProbe(None, Dataset((X, Y)), 50, tmp_path)
    with pytest.raises(ConfigError, match=r"use embed\(\)"):
        load_run(pretext.logdir).predict(X)
