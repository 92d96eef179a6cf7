"""Early stopping, decay, collapse, settings and encoders, which all methods share."""

import math
import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    TABLE_METHODS,
    Crash,
    assert_close,
    assert_same,
    assert_same_run,
    curves,
    differ,
    until_done,
)

from trainalgo import algos
from trainalgo.algos import Aux, ConfigError, EarlyStopping, PretextTrainingAlgo, QMatch, load_run
from trainalgo.algos.pretext import METHODS, collapse
from trainalgo.data import DataError, Dataset, load_dataset
from trainalgo.models import MLP

X = np.random.default_rng(0).normal(size=(81, 4)).astype(np.float32)
DATA = Dataset(X[:64], X[64:])  # validation ends on a batch of one row
ENCODER = MLP(None, (8,), norm="batch", dropout=0.1)


class Denoising(PretextTrainingAlgo):
    corruption = 0.3

    def heads(self):
        return {"decoder": nn.Dense(self.columns.features)}

    def _loss(self, params, state, batch, ctx):
        x = batch["features"]
        noisy, _ = self.columns.swap(ctx.rng("swap"), x, self.corruption)
        out, state = self.apply(params, state, ctx, noisy)
        return ((out["decoder"] - x) ** 2).mean(), Aux(state)


def make(kind=Denoising, logdir=None, data=DATA, model=ENCODER, **options):
    return kind(logdir, data, 16, model, **{"epochs": 3} | options)


def scripted(losses, weights):
    def callback(algo, row):
        row["validation/loss"] = losses[row["epoch"] - 1]
        weights.append((algo.params, algo.state))

    return [callback]


def test_it_stops_after_exactly_patience_epochs_with_the_best_weights():
    weights = []
    algo = make(epochs=20, patience=2, callbacks=scripted([3, 1, 1, 2, 0], weights))
    assert algo.best_early_stop_loss == math.inf
    assert_same(algo.run(), weights[1])
    assert (algo.epoch, algo.patience_counter, algo.best_early_stop_loss) == (4, 2, 1)
    assert_same((algo.early_stop_params, algo.early_stop_state), weights[1])
    algo.patience, algo.epochs = 3, 5
    assert_same(algo.run(), weights[4])


def test_a_patience_of_0_stops_at_the_first_epoch_that_does_not_improve():
    weights = []
    algo = make(epochs=20, patience=0, callbacks=scripted([3, 1, 2, 0], weights))
    assert_same(algo.run(), weights[1])
    assert algo.epoch == 3


def test_the_best_weights_start_as_the_first_and_outlive_training():
    algo = make(data=Dataset(X), epochs=1)
    assert_same((algo.early_stop_params, algo.early_stop_state), (algo.params, algo.state))
    algo.params = first = jax.tree.map(lambda p: 2 * np.asarray(p), algo.params)
    assert differ(algo.run()[0], first)
    assert_same(algo.early_stop_params, first)


def test_validation_noise_is_the_same_in_every_epoch():
    algo = make(model=MLP(None, (8,), dropout=0.5), learning_rate=0.0)
    algo.run()
    assert algo.patience == 32
    assert algo.history["validation/loss"].nunique() == 1
    assert algo.history["train/loss"].nunique() == 3


def test_without_validation_the_last_weights_are_returned():
    algo = make(data=Dataset(X))
    assert_same(algo.run()[0], algo.train_state.params)
    assert algo.best_epoch is None


def test_decay_reaches_kernels_under_pretext_and_within_the_users_mask():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(True)(nn.Dense(3, name="pretext_a")(x))
            return nn.Dense(3, name="other")(nn.Dense(3, name="pretext_b")(x))

    class Flat(PretextTrainingAlgo):
        def _loss(self, params, state, batch, ctx):
            return 0 * self.apply(params, state, ctx, batch["features"])[0].sum(), Aux()

    def shrunk(**options):
        algo = make(Flat, model=Net(), weight_decay=0.5, learning_rate=0.1, **options)
        algo.params = jax.tree.map(jnp.ones_like, algo.params)
        after = algo.get_step_fn()(algo.train_state, {"features": X})[0].params
        moved = {f"{a}/{b}": x for a in after for b, x in after[a].items() if (x != 1).any()}
        assert all(np.allclose(x, 0.95) for x in moved.values())
        return sorted(moved)

    assert shrunk() == ["pretext_a/kernel", "pretext_b/kernel"]
    mask = {"pretext_a": False, "pretext_b": True, "other": True, "BatchNorm_0": True}
    assert shrunk(weight_decay_mask=mask) == ["pretext_b/kernel"]
    with pytest.raises(ConfigError, match=r"decays only those under '.pretext.'"):
        make(Flat, model=MLP(3), weight_decay=0.1)


def test_the_measures_of_collapse_have_their_closed_forms():
    axes = np.concatenate([np.eye(6)[:4], -np.eye(6)[:4]])
    assert collapse.effective_rank(axes + 5) == pytest.approx(4)
    assert collapse.effective_rank(np.array([[3, 0], [-3, 0], [0, 1], [0, -1]])) == pytest.approx(
        math.exp(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    )
    assert collapse.spread(7 * axes) == pytest.approx(1)
    assert collapse.spread(np.array([[1, 0], [0, 2]])) == pytest.approx(math.sqrt(0.5))
    assert collapse.effective_rank(np.ones((5, 3))) == collapse.spread(np.zeros((5, 3))) == 0


@pytest.mark.parametrize(
    ("features", "embedding", "expected"),
    [
        (X, X, 0),
        (X, 1e-4 * X, 0),
        (X, X + 1000, 1),  # one direction
        (X, X[:, :1] * [1, 2, 3], 1),  # one dimension
        (X[:, :1], X[:, :1] * [1, 2, 3], 0),  # which is all that the data has
        (X[:, :1], np.zeros((81, 3)), 1),
        (X, X[:, :1], 0),
        (X, X * np.nan, 1),
    ],
)
def test_what_counts_as_collapse(features, embedding, expected):
    assert collapse.measure(features, {"embedding": embedding})["embedding/collapsed"] == expected


def test_a_collapsed_epoch_has_the_lowest_loss_and_is_not_the_best(tmp_path):
    class Agreeing(PretextTrainingAlgo):
        """Nothing keeps the rows apart."""

        def _loss(self, params, state, batch, ctx):
            out, state = self.apply(params, state, ctx, batch["features"])
            return ((out - 1) ** 2).mean(), Aux(state)

    algo = make(Agreeing, tmp_path, model=MLP(6, ()), optimizer="sgd", learning_rate=0.5, epochs=12)
    with pytest.warns(RuntimeWarning, match="have collapsed at epoch") as caught:
        algo.run()
    history = algo.history.set_index("epoch")
    healthy = history[history["embedding/collapsed"] == 0]
    assert len(caught) == 1 and 0 < len(healthy) < 12
    assert algo.best_epoch == healthy["validation/loss"].idxmin()
    assert algo.best_epoch != history["validation/loss"].idxmin()
    assert not algo.collapsed and collapse.spread(load_run(tmp_path).embed(X)) >= 0.05
    assert curves(tmp_path)["embedding/effective_rank"][0][1] > 3


@pytest.mark.slow
def test_q_match_stuck_at_log_k_is_noticed_in_its_projections():
    class Uncentered(QMatch):
        centered, temperature, queue_size = False, 0.2, 128

        def heads(self):
            return {"projector": MLP(128, (64,), norm="layer")}

    encoder, data = MLP(None, (64, 64), norm="layer"), load_dataset("digits")
    algo = Uncentered(None, data, 64, encoder, learning_rate=3e-3, epochs=2, steps_per_epoch=100)
    with pytest.warns(RuntimeWarning) as caught:
        algo.run()
    assert algo.history["validation/loss"][1] == pytest.approx(math.log(128), abs=0.01)
    assert "The weights that are returned have collapsed" in str(caught[-1].message)
    assert algo.best_epoch is None and algo.collapsed


@pytest.mark.filterwarnings("error")
def test_a_loop_by_hand_can_use_the_early_stopping_members():
    class ByHand(PretextTrainingAlgo):
        def _loss(self, params, x):
            return (self.model.apply({"params": params}, x) ** 2).mean(), None

        def run(self):
            for loss in (3.0, 1.0, 2.0, 2.0, 0.0):
                self.params = jax.tree.map(lambda x: x + 1, self.params)
                if loss < self.best_early_stop_loss:
                    self.best_early_stop_loss, self.patience_counter = loss, 0
                    self.early_stop_params, self.early_stop_state = self.params, self.state
                else:
                    self.patience_counter += 1
                if self.patience_counter >= self.patience:
                    break
            return self.early_stop_params, self.early_stop_state

    algo = make(ByHand, model=nn.Dense(2), patience=2)
    assert algo.run()[0]["bias"].tolist() == [2, 2]
    assert algo.params["bias"].tolist() == [4, 4]


@pytest.mark.slow
def test_stopping_by_hand_inside_the_epoch_loop_takes_over_and_resumes(tmp_path, at_steps):
    class Own(Denoising):
        def run(self):
            for epoch in self.epoch_loop():
                self.train_epoch()
                if (loss := [3.0, 1.0, 2.0, 2.0, 0.0][epoch]) < self.best_early_stop_loss:
                    self.best_early_stop_loss, self.patience_counter = loss, 0
                    self.early_stop_params, self.early_stop_state = self.params, self.state
                else:
                    self.patience_counter += 1
                if self.patience_counter >= self.patience:
                    break
            return self.early_stop_params, self.early_stop_state

    at_steps |= {10: signal.SIGTERM}
    algo, stops = until_done(lambda: make(Own, tmp_path, epochs=5, patience=2))
    assert (stops, algo.epoch, algo.best_epoch, algo.patience_counter) == ([10], 4, 2, 2)
    two_epochs = make(data=Dataset(X[:64]), epochs=2).run()[0]
    assert_same(algo.early_stop_params, two_epochs)
    assert_same(load_run(tmp_path).params, two_epochs)


@pytest.mark.parametrize(
    "name",
    [n if n == "q_match" else pytest.param(n, marks=pytest.mark.slow) for n in TABLE_METHODS],
)
def test_each_method_trains_and_resumes_bit_for_bit(name, tmp_path, at_steps):
    def build(folder="cut"):
        kind = getattr(algos, METHODS[name])
        narrow = {"head_width": 8} if hasattr(kind, "head_width") else {}
        return make(kind, tmp_path / folder, weight_decay=0.1, learning_rate=0.01, **narrow)

    whole = build("whole")
    first = whole.params
    whole.run()
    assert np.isfinite(whole.history.to_numpy(float)).all() and not whole.skipped_steps
    assert differ(whole.params["pretext"]["encoder"], first["pretext"]["encoder"])
    at_steps |= {6: signal.SIGTERM, 10: Crash}
    resumed, stops = until_done(build)
    assert stops == [6, 10]
    assert_same_run(resumed, whole)


def test_any_encoder_trains_with_its_own_modes_and_is_loaded_again(net, tmp_path):
    algo = make(logdir=tmp_path, model=net())
    before = algo.state
    algo.run()
    assert differ(algo.state, before)
    assert algo.params["pretext"]["encoder"].keys() == {"hidden", "bn", "head"}
    p, stats = algo.params["pretext"]["encoder"], algo.state["batch_stats"]["pretext"]["encoder"]
    x = (X @ p["hidden"]["kernel"] - stats["bn"]["mean"]) / np.sqrt(stats["bn"]["var"] + 1e-5)
    x = np.tanh(x * p["bn"]["scale"] + p["bn"]["bias"])
    assert_close(algo.embed(X), x @ p["head"]["kernel"] + p["head"]["bias"])
    with pytest.raises(ConfigError, match="model=MyModel"):
        load_run(tmp_path).embed(X)
    assert_close(load_run(tmp_path, model=net()).embed(X), algo.embed(X))


def test_an_encoder_that_takes_its_mode_as_a_field_is_switched():
    class Net(nn.Module):
        training: bool = True

        @nn.compact
        def __call__(self, x):
            return {"encoded": nn.Dropout(0.5, deterministic=not self.training)(x)}

    assert_same(make(model=Net()).embed(X), X)


def test_embeddings_reach_the_projector_once_with_their_labels(tmp_path):
    from tensorboard.plugins.projector.projector_plugin import _read_tensor_tsv_file

    data = Dataset(X[:64], (X[64:], ["a\tb", "c\n"] * 8 + ["d"]))
    for _ in range(2):
        algo = make(logdir=tmp_path, data=data)
        algo.run()
    assert (tmp_path / "projector_config.pbtxt").read_text().count("tensor_path") == 1
    folder = tmp_path / "00012" / "embedding"
    assert (folder / "metadata.tsv").read_text().splitlines() == ["a b", "c"] * 8 + ["d"]
    assert_close(_read_tensor_tsv_file(str(folder / "tensors.tsv")), algo.embed(X[64:]), 1e-4)


def test_a_setting_takes_effect_or_raises():
    algo = make(QMatch, temperature=0.5, queue_size=4)
    first = algo.evaluate()["loss"]
    algo.temperature = 1e6
    assert algo.evaluate()["loss"] == pytest.approx(math.log(4), abs=1e-4) != first
    with pytest.raises(ConfigError, match="Pass queue_size= to the constructor"):
        algo.queue_size = 8
    with pytest.raises(ConfigError, match="between 0 and 1"):
        algo.corruption = 30
    assert make(corruption=0.9).corruption == 0.9 and QMatch.queue_size == 512


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temprature": 1}, TypeError, "Did you mean 'temperature'"),
        ({"patiense": 1}, TypeError, "Did you mean 'patience'"),
        ({"temperature": 0}, ConfigError, "above 0"),
        ({"temperature": "hot"}, ConfigError, "must be a number"),
        ({"centered": "no"}, ConfigError, "True or False"),
        ({"queue_size": 0.5}, ConfigError, "whole number"),
        ({"patience": -1}, ConfigError, "whole number"),
        ({"patience": 32, "early_stopping": EarlyStopping()}, ConfigError, "not both"),
        ({"column_widths": [2, 3]}, ConfigError, "add up to 5"),
        ({"model": None}, ConfigError, "pass an encoder"),
        ({"data": Dataset({"x": X})}, DataError, "needs 'features'"),
        ({"data": Dataset(X[:1])}, ConfigError, "2 or more"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        make(QMatch, **options).run()


def test_patience_is_no_class_attribute():
    with pytest.raises(TypeError, match="pass patience="):
        type("Impatient", (Denoising,), {"patience": 1})
