"""Each recipe trains what its command does, and serves data that no command reads."""

import numpy as np
import pandas as pd
import pytest
from support import assert_same

from trainalgo import algos
from trainalgo.algos import ConfigError, Schedule, load_run
from trainalgo.algos.recipes.shared import epochs_for
from trainalgo.algos.recipes.supervised import weight_decay_for
from trainalgo.data import (
    Dataset,
    SequenceOptions,
    VideoOptions,
    load_dataset,
    load_pool,
    load_sequences,
    load_videos,
)
from trainalgo.scripts import cli

X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    frame = pd.DataFrame(X, columns=[*"abc"]).assign(kind=np.where(X[:, 0] > 0, "up", "down"))
    frame.to_csv("rows.csv", index=False)


def command(text, logdir="run"):
    cli.main([*text.split(), "--logdir", logdir])
    return load_run(logdir)


def pairs(fields):
    return " ".join(f"{name}={value}" for name, value in fields.items())


def assert_trains_as(algo, run):
    assert_same(algo.run(), (run.params, run.state))
    assert algo.step == run.step > 0


@pytest.mark.parametrize(
    ("model", "defaults"),
    [("mlp", (3, 150, 64, 100)), pytest.param(None, (0.3, 100, 32, 50), marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_the_supervised_recipe_is_its_command(model, defaults):
    algo = algos.supervised_recipe(None, load_dataset("rows.csv"), model)
    assert (algo.weight_decay, algo.epochs, algo.batch_size, algo.schedule.warmup_steps) == defaults
    named = f"--model {model}" if model else ""
    assert_trains_as(algo, command(f"train-supervised --data rows.csv --no-report {named}"))


@pytest.mark.slow
def test_a_frozen_warm_start_is_its_command():
    start = (
        "train-supervised --data rows.csv --steps 4 --model mlp --model-args hidden=8 --no-report"
    )
    data = load_dataset("rows.csv", preprocessing=command(start, "first").preprocessing)
    algo = algos.supervised_recipe(
        "second", data, steps=4, model_args={"hidden": 8}, warm_start="first", freeze="dense_0"
    )
    assert_trains_as(algo, command(f"{start} --warm-start first --freeze dense_0"))
    rows = pd.read_csv("rows.csv")
    assert_same(load_run("second").predict_proba(rows), load_run("run").predict_proba(rows))


@pytest.mark.parametrize(("model", "pretrain_steps"), [("s5", 0), ("fnet", 2)])
@pytest.mark.slow
def test_the_sequence_recipe_is_its_command(model, pretrain_steps):
    data = load_sequences("listops", options=SequenceOptions(examples=80, length=16))
    fields = {"width": 8, "depth": 1}
    algo = algos.sequence_recipe(
        None, data, model, model_args=fields, epochs=2, pretrain_steps=pretrain_steps
    )
    flags = f"--data listops --examples 80 --length 16 --model {model} --epochs 2"
    flags += f" --pretrain-steps {pretrain_steps} --model-args {pairs(fields)}"
    assert_trains_as(algo, command(f"train-sequence {flags}"))


@pytest.mark.slow
def test_the_slot_recipe_is_its_command():
    data = load_videos("sprites", options=VideoOptions(image_size=8, frames=2, clips=8))
    fields = {"width": 8, "iterations": 1, "slot_mlp": 0, "predictor_heads": 0, "moments": False}
    fields |= {"encoder_channels": 4, "encoder_strides": 2, "decoder_channels": 8}
    algo = algos.slot_recipe(None, data, model_args=fields, steps=3, pictures=0)
    flags = "--image-size 8 --frames 2 --clips 8 --steps 3 --pictures 0"
    assert_trains_as(algo, command(f"train-slot-video {flags} --model-args {pairs(fields)}"))


@pytest.mark.slow
def test_the_pretext_encoder_gives_its_commands_run():
    fields = {"width": 8, "depth": 1}
    encoder = algos.pretext_encoder("resmlp", fields)
    algos.pretrain_and_compare("python", load_pool("rows.csv"), model=encoder, steps=4)
    flags = f"--data rows.csv --steps 4 --model resmlp --model-args {pairs(fields)}"
    run, python = command(f"train-pretext {flags}"), load_run("python")
    assert_same((python.params, python.state), (run.params, run.state))


@pytest.mark.parametrize(
    ("target", "settings", "task", "outputs"),
    [
        (np.arange(200) % 3, {}, "classification", 3),
        (np.arange(200) % 3, {"task": "regression"}, "regression", 1),
        (X[:, :2], {}, "regression", 2),
    ],
)
def test_arrays_are_classified_if_their_target_is_whole(target, settings, task, outputs):
    algo = algos.supervised_recipe(None, Dataset((X, target)), **settings)
    assert (algo.task, algo.model.outputs, algo.early_stopping) == (task, outputs, None)


def test_a_bare_shape_keeps_the_warm_up_and_a_schedule_is_taken_as_it_is():
    given = ("constant", Schedule("cosine"))
    built = [algos.supervised_recipe(None, Dataset((X, X[:, 0])), schedule=s) for s in given]
    assert [algo.schedule for algo in built] == [Schedule(warmup_steps=100), Schedule("cosine")]


def test_the_default_decay_and_budget():
    cases = [("adamw", 9999, True), ("adamw", 10_000, True), ("adamw", 9, False), ("sgd", 9, True)]
    assert [weight_decay_for(*case) for case in cases] == [3, 0.05, 0.05, 0.05]
    assert weight_decay_for("adam", 9, True) == 0
    assert [epochs_for(5000, per_epoch, 8) for per_epoch in (1, 99, 5000)] == [150, 51, 8]


@pytest.mark.parametrize(
    ("recipe", "data", "settings", "message"),
    [
        ("supervised", Dataset((X, X[:, 0])), {"model": "resnt"}, "Did you mean 'resnet'"),
        ("supervised", Dataset((X, X[:, 0])), {"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ("supervised", Dataset((X, X[:, 0])), {"batch_size": 0}, "batch_size must be"),
        ("supervised", Dataset(X), {}, "a Dataset with a target"),
        ("supervised", "digits", {}, "a Dataset with a target"),
        ("sequence", Dataset((X, X[:, 0])), {}, "load_sequences"),
        ("slot", Dataset(X), {}, "load_videos"),
    ],
)
def test_mistakes_are_named(recipe, data, settings, message):
    with pytest.raises((ConfigError, TypeError), match=message):
        getattr(algos, f"{recipe}_recipe")(None, data, **settings)
