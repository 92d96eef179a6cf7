"""A run's typed records, the forward pass, and the decoding of outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics
from support import ROOT, assert_close

from trainalgo.algos import ConfigError, load_run
from trainalgo.algos.engine.adapters import adapt
from trainalgo.algos.runs.forward import compile_forward, in_batches, map_batches
from trainalgo.algos.runs.run_info import RunInfo
from trainalgo.algos.tasks.scores import SCORES, scores_of_choices
from trainalgo.algos.tasks.task import Task
from trainalgo.models import MLP

STORED = ROOT / "tests" / "fixtures" / "release-0.1"
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "kind"), [("table", "supervised"), ("pretext", "pretext"), ("slots", "slots")]
)
def test_a_stored_run_knows_its_kind(name, kind):
    run = load_run(STORED / name)
    assert (run.info.kind, run.info.classes) == (kind, run.classes)
    if kind != "supervised":
        with pytest.raises(ConfigError, match="embed" if kind == "pretext" else "infer"):
            run.info.require_task()


def test_only_clips_that_were_read_without_levels_predate_them():
    def predates(**more):
        return RunInfo.from_records(
            {"slot_attention": {"size": [8, 8]}} | more
        ).clips.predates_levels

    assert predates(reading={"fit": "pad"})
    assert not predates(reading={"fit": "pad"}, levels=None) and not predates()
    assert RunInfo.from_records({"reading": 1}).kind == "other"


def test_the_forward_pass_in_batches_is_the_model_without_dropout():
    model, x = MLP(3, (5,), dropout=0.5), RANDOM.normal(size=(7, 4)).astype(np.float32)
    params = model.init(jax.random.key(0), x)["params"]
    forward = compile_forward(adapt(model))
    found = in_batches(lambda _, rows: forward(params, {}, rows), (x,), 3)
    assert isinstance(found, np.ndarray)
    assert_close(found, model.apply({"params": params}, x, train=False))


def test_batches_keep_their_order_and_the_last_is_short():
    def sized(batch):
        return {"sum": batch["a"] + batch["b"], "size": np.array([len(batch["a"])])}

    found = map_batches(sized, {"a": np.arange(5), "b": 10 * np.arange(5)}, 2)
    assert found["sum"].tolist() == [0, 11, 22, 33, 44] and found["size"].tolist() == [2, 2, 1]


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_probabilities_undo_class_weights_on_the_host_and_the_device(as_array, sigmoid):
    logits, weights = RANDOM.normal(size=(6, 3)), (1.0, 4.0, 0.5)
    odds = (expit(logits) if sigmoid else np.exp(logits)) / weights
    task = Task("classification", (), (), sigmoid=sigmoid, class_weights=weights)
    found = task.log_probabilities(as_array(logits))
    assert found.dtype == as_array(logits).dtype
    np.testing.assert_allclose(np.exp(found), odds / odds.sum(1, keepdims=True), rtol=1e-5)
    assert (task.choose(np.asarray(task.decode(logits))) == logits.argmax(1)).all()


def test_a_precise_regression_decodes_to_digits_that_float32_lacks():
    task = Task("regression", (1,), (), np.float32(2**30), np.float32(2), precise=True)
    assert task.decode(np.float32([[0.5], [-1.5]])).tolist() == [2**30 + 1, 2**30 - 3]


def test_the_scores_are_scikit_learns():
    shares, labels = RANDOM.dirichlet([1, 1], 60), RANDOM.integers(2, size=60)
    chosen = (shares[:, 1] > 0.3).astype(int)
    assert scores_of_choices(shares, chosen, labels, 0) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, chosen),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, chosen),
            "precision": metrics.precision_score(labels, chosen, pos_label=0),
            "recall": metrics.recall_score(labels, chosen, pos_label=0),
            "f1": metrics.f1_score(labels, chosen, pos_label=0),
            "roc_auc": metrics.roc_auc_score(labels == 0, shares[:, 0]),
            "pr_auc": metrics.average_precision_score(labels == 0, shares[:, 0]),
        }
    )
    guess, truth = RANDOM.normal(size=(2, 60))
    assert {n: f(guess[:, None], truth) for n, f in SCORES["regression"].items()} == pytest.approx(
        {
            "rmse": metrics.mean_squared_error(truth, guess) ** 0.5,
            "mae": metrics.mean_absolute_error(truth, guess),
            "r2": metrics.r2_score(truth, guess),
        }
    )


def test_a_label_that_training_never_saw_counts_as_a_class_that_is_always_missed():
    labels = np.array([0, 1, 2, -1])
    found = scores_of_choices(np.eye(3)[[0, 1, 2, 0]], np.array([0, 1, 2, 0]), labels, 1)
    assert (found["accuracy"], found["balanced_accuracy"], found["roc_auc"]) == (0.75, 0.75, 1)
