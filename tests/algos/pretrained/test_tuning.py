"""The three ways to train on a published encoder, and what their runs store."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from encoder_references import FOLDER
from sklearn.linear_model import LogisticRegression
from support import Crash, assert_close, assert_same, assert_same_run, differ, until_done

from trainalgo.algos import (
    Checkpoints,
    ConfigError,
    FineTuning,
    LinearProbe,
    LoRA,
    RunDirectoryError,
    SupervisedTraining,
    load_pretrained,
    load_run,
    merge_lora,
    pretrained_recipe,
)
from trainalgo.algos.engine.step.trees import count_parameters, named_leaves
from trainalgo.algos.pretrained import embedding
from trainalgo.algos.recipes.pretrained import pretrained_settings
from trainalgo.data import Dataset

RANDOM = np.random.default_rng(0)
Y = (np.arange(96) % 6 == 0).astype(np.int32)  # one class is rare
X = (0.7 * RANDOM.random((96, 32, 32, 3)) + 0.3 * Y[:, None, None, None] * [1, 0, 0]).astype("f4")
DATA = Dataset((X[:64], Y[:64]), (X[64:], Y[64:]))
ENCODER = load_pretrained(FOLDER / "dinov2")
PUBLISHED = ENCODER.weights()["params"]


@pytest.fixture
def encoded(monkeypatch):
    """The number of rows in each call of the encoder that the cache could not answer."""
    counts, in_blocks = [], embedding.in_blocks

    def counting(encode, arrays, rows):
        counts.append(len(rows))
        return in_blocks(encode, arrays, rows)

    monkeypatch.setattr(embedding, "in_blocks", counting)
    return counts


def test_a_frozen_encoder_sees_each_row_once_and_its_head_matches_logistic_regression(encoded):
    algo = pretrained_recipe("run", DATA, ENCODER, tuning="frozen", steps=300)
    algo.run()
    assert sum(encoded) == 96
    assert_same(algo.params["encoder"], PUBLISHED)
    assert count_parameters(algo.optimizer_state) < 3 * count_parameters(algo.params["head"])
    run = load_run("run")
    features = run.embed(X)
    assert_close(features, jax.jit(ENCODER.apply)(ENCODER.weights(), X))
    peer = LogisticRegression(C=1e3).fit(features[:64], Y[:64]).score(features[64:], Y[64:])
    accuracy = np.mean(run.predict(X[64:]) == Y[64:])
    assert accuracy == algo.evaluate()["accuracy"] >= peer > 0.9
    assert_close(run.export().call(X[:3]), algo.predict_proba(X[:3]), 1e-4)
    LinearProbe(None, DATA, 16, ENCODER).fed_split("validation")
    assert sum(encoded) == 96


def test_cached_embeddings_follow_the_weights_and_give_way_to_augmentation():
    algo = LinearProbe(None, DATA, 16, ENCODER)
    algo.params = jax.tree.map(lambda leaf: 0.5 * leaf, algo.params)
    assert_close(np.asarray(algo.fed_split("train")["features"]), algo.embed(X[:64]))
    algo.random_flip = True
    assert algo.fed_split("train")["features"].shape == X[:64].shape


@pytest.mark.slow
def test_lora_resumes_exactly_and_stores_the_frozen_weights_once(at_steps):
    def build(logdir):
        saving = Checkpoints(every_steps=2, keep=3)
        return FineTuning(logdir, DATA, 16, LoRA(ENCODER, 2), epochs=2, checkpoints=saving)

    (whole := build(None)).run()
    at_steps[5] = Crash
    resumed, stops = until_done(lambda: build("run"))
    assert stops
    assert_same_run(resumed, whole)
    assert_same(whole.params["encoder"]["lora_base"], PUBLISHED)
    (archive,), own = Path("run").glob("checkpoints/frozen-*"), [*Path("run").glob("*/*/*.npz")]
    assert len(own) == 3 and count_parameters(dict(np.load(archive))) == count_parameters(PUBLISHED)
    assert all((4, 4, 16) not in map(np.shape, np.load(file).values()) for file in own)

    logits = load_run("run").infer(X[:4])
    assert_close(merge_lora(load_run("run"))(X[:4]), logits, 1e-4)
    plain = FineTuning(None, DATA, 16, ENCODER)
    assert not plain.warm_start("run").kept
    assert_close(plain.infer(X[:4]), logits, 1e-4)
    archive.write_bytes(archive.read_bytes()[:-99])
    with pytest.raises(RunDirectoryError, match=archive.name):
        load_run("run")


def test_in_full_fine_tuning_the_rate_falls_by_layer():
    options = {"steps": 2, "schedule": "constant", "optimizer": "sgd", "weight_decay": 0.0}
    moved = []
    for decay in (1.0, 0.5):
        fields = {"model_args": {"layer_decay": decay}, "learning_rate": 0.01}
        algo = pretrained_recipe(None, Dataset((X, Y)), ENCODER, tuning="full", **options, **fields)
        algo.run()  # the head starts at zero, so the encoder first moves in the second step
        moved.append(named_leaves(jax.tree.map(np.subtract, algo.params["encoder"], PUBLISHED)))
    factors = {"embed/kernel": 0.25, "block_0/dense_0/kernel": 0.5, "final_norm/scale": 1}
    for path, factor in factors.items():
        plain, decayed = (np.linalg.norm(own[f"network/{path}"]) for own in moved)
        assert decayed / plain == pytest.approx(factor, 0.02)


@pytest.mark.slow
def test_an_encoder_with_outputs_is_any_algorithms_model_and_its_run_needs_no_folder(tmp_path):
    folder = shutil.copytree(FOLDER / "resnet18", tmp_path / "model")
    algo = SupervisedTraining("run", DATA, 16, model := load_pretrained(folder, 2), epochs=1)
    assert_same(algo.state["batch_stats"], model.weights()["batch_stats"])
    algo.run()
    assert differ(algo.params["network"], model.weights()["params"]["network"])
    shutil.rmtree(folder)
    assert_close(load_run("run").predict_proba(X[:4]), algo.predict_proba(X[:4]))
    assert json.loads(Path("run/checkpoints/000001/manifest.json").read_text())["format"] == 5


def test_a_head_in_the_wrong_place_is_refused():
    headed = load_pretrained(FOLDER / "dinov2", 2)
    with pytest.raises(ConfigError, match="leave out outputs"):
        LinearProbe(None, DATA, 16, headed)
    with pytest.raises(ConfigError, match="FineTuning"):
        LoRA(headed)
    with pytest.raises(ConfigError, match="for --tuning lora"):
        pretrained_recipe(None, DATA, ENCODER, tuning="frozen", model_args={"rank": 2})
    with pytest.raises(ConfigError, match="frozen or full"):
        pretrained_recipe(None, DATA, load_pretrained(FOLDER / "resnet18"), tuning="lora")


def test_a_heads_epoch_is_long_unless_each_step_must_encode():
    assert pretrained_settings(DATA, ENCODER, epochs=20)["steps_per_epoch"] == 100
    assert "steps_per_epoch" not in pretrained_settings(DATA, ENCODER, random_flip=True)
    stream = Dataset(lambda: zip(np.split(X, 3), np.split(Y, 3), strict=True))
    assert "steps_per_epoch" not in pretrained_settings(stream, ENCODER)


def test_none_turns_the_schedule_and_early_stopping_off():
    off = {"schedule": None, "early_stopping": None}
    algo = pretrained_recipe(None, Dataset((X, Y), (X[:4], Y[:4])), ENCODER, tuning="full", **off)
    assert algo.schedule is algo.early_stopping is None
