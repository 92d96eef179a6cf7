"""Sweeps, shared compilation and the range test."""

import json
import runpy
import signal
import threading
import warnings

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from support import (
    ROOT,
    Crash,
    LinenNet,
    NNXNet,
    Regression,
    assert_close,
    assert_same,
    curves,
    differ,
    make,
    regression_data,
)

from trainalgo.algos import (
    ConfigError,
    EarlyStopping,
    Execution,
    RunDirectoryError,
    RunPaused,
    load_run,
    shared_compilation,
    sweep,
)
from trainalgo.algos.sweeps import vmapped

DATA = regression_data()
ways = pytest.mark.parametrize("at_once", [1, 3], ids=["in turn", "vmapped"])


def builder(kind=Regression, **options):
    def build(logdir, seed):
        return make(kind, logdir, data=DATA, model=LinenNet(), seed=seed, **options)

    return build


def alone(build, seed, **values):
    algo = build(None, seed)
    for name, value in values.items():
        setattr(algo, name, value)
    algo.run()
    return algo


@pytest.fixture
def compiled():
    """The names of the programs that are compiled, or read from JAX's cache."""
    names = []

    def listen(event, _seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@ways
def test_members_match_their_solo_runs_on_one_compilation(at_once, tmp_path, compiled):
    stopping = EarlyStopping(patience=1, min_delta=0.05)
    build = builder(epochs=6, early_stopping=stopping, optimizer="momentum", weight_decay=0.1)
    grid = {"learning_rate": [1e-5, 0.02], "scale": [1, 2.0]}
    table = sweep(build, tmp_path, seeds=[0, 5], at_once=at_once, **grid)
    assert sum("many" in name or "lanes" in name for name in compiled) == 1
    assert sum("init" in name for name in compiled) == 1
    assert list(table.index) == [(1e-5, 1), (1e-5, 2), (0.02, 1), (0.02, 2)]

    lengths = set()
    for rate, scale in [(1e-5, 1), (0.02, 2.0)]:
        solos = [alone(build, seed, learning_rate=rate, scale=scale) for seed in (0, 5)]
        row = table.loc[(rate, scale)]
        for solo, folder in zip(solos, row["runs"], strict=True):
            run = load_run(folder)
            assert_close((run.params, run.state), (solo.params, solo.state))
            pd.testing.assert_frame_equal(run.history, solo.history, rtol=1e-4)
            logged = [value for _, value in curves(folder)["validation/loss"]]
            assert logged == pytest.approx(list(solo.history["validation/loss"]), rel=1e-4)
            lengths.add(solo.epoch)
        losses = [solo.evaluate()["loss"] for solo in solos]
        assert row["validation/loss"] == pytest.approx(np.mean(losses), rel=1e-4)
        assert row["validation/loss_std"] == pytest.approx(np.std(losses, ddof=1), rel=1e-2)
    assert len(lengths) > 1, "some members must stop before others"
    record = json.loads((tmp_path / "sweep.json").read_text())
    assert record["format"] == 1
    assert record["members"][-1]["run"] == "learning_rate=0.02,scale=2,seed=5"


@ways
@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_member_that_diverges_leaves_the_others_alone(at_once):
    build = builder(optimizer="sgd", epochs=8)
    with pytest.warns(RuntimeWarning, match=r"1 of 3 runs diverged.*learning_rate=1e\+30"):
        table = sweep(build, at_once=at_once, learning_rate=[0.01, 1e30, 0.02])
    assert list(table["diverged"]) == [0, 1, 0]
    assert list(table["validation/loss"].isna()) == [False, True, False]
    assert_close(table["runs"][0.02][0].params, alone(build, 0, learning_rate=0.02).params)


@ways
@pytest.mark.slow
def test_a_sweep_resumes_bit_for_bit(at_once, tmp_path, at_steps):
    def run(name):
        return sweep(builder(), tmp_path / name, seeds=3, at_once=at_once)

    whole = run("whole")
    for step in (3, 6):
        at_steps[step] = signal.SIGTERM
        with pytest.raises(RunPaused):
            run("cut")
    resumed = run("cut")
    pd.testing.assert_frame_equal(*(t.drop(columns="runs") for t in (whole, resumed)), rtol=0)
    for a, b in zip(whole["runs"][0], resumed["runs"][0], strict=True):
        assert_same(load_run(a).params, load_run(b).params)
    at_steps.update(dict.fromkeys(range(9), Crash))  # nothing is trained again
    assert run("cut")["validation/loss"][0] == whole["validation/loss"][0]


@pytest.mark.slow
def test_max_time_is_the_whole_sweeps_and_always_allows_progress(tmp_path):
    build, pauses = builder(epochs=1, execution=Execution(max_time=1e-6)), 0
    while pauses < 12:
        try:
            table = sweep(build, tmp_path, seeds=2)
            break
        except RunPaused:
            pauses += 1
    assert 1 < pauses < 12
    assert table["seeds"][0] == 2


def test_an_error_in_one_vmapped_member_saves_the_others_and_ends_their_threads(tmp_path):
    def fail(algo, row):
        if algo.seed == 1:
            raise Crash

    with pytest.raises(Crash):
        sweep(builder(epochs=50, callbacks=[fail]), tmp_path, seeds=3, at_once=3)
    assert 0 < load_run(tmp_path / "seed=2").step < 200
    for thread in threading.enumerate():
        if thread.name == "trainalgo-run":
            thread.join(10)
            assert not thread.is_alive()


class Branching(Regression):
    def _loss(self, params, state, batch, ctx):
        loss, aux = super()._loss(params, state, batch, ctx)
        return (2 * loss if self.scale > 1 else loss), aux

    def run(self):
        for _ in self.epoch_loop():
            self.learning_rate *= 0.5
            self.train_epoch()
        return self.params, self.state


@ways
@pytest.mark.slow
def test_a_loop_of_its_own_and_a_setting_that_cannot_be_traced(at_once):
    build = builder(Branching, optimizer="sgd", learning_rate=0.05)
    table = sweep(build, at_once=at_once, scale=[0.5, 1.5])
    for scale in (0.5, 1.5):
        assert_close(table["runs"][scale][0].params, alone(build, 0, scale=scale).params)


def test_build_takes_the_settings_that_it_names():
    def build(logdir, seed, width):
        return make(logdir=logdir, seed=seed, model=nn.Sequential([nn.Dense(width), nn.Dense(1)]))

    table = sweep(build, width=np.array([2, 3]))
    assert [runs[0].params["layers_0"]["bias"].size for runs in table["runs"]] == [2, 3]


WEIGHT = {"value": 1.0}


class Weighted(Regression):
    def _loss(self, params, state, batch, ctx):
        loss, aux = super()._loss(params, state, batch, ctx)
        return WEIGHT["value"] * loss, aux


@pytest.mark.slow
def test_a_setting_that_goes_through_a_global_takes_effect():
    def build(logdir, seed, weight):
        WEIGHT["value"] = weight
        return make(Weighted, logdir, seed=seed, learning_rate=0)

    once, hundredfold = sweep(build, weight=[1.0, 100.0])["validation/loss"]
    assert hundredfold == pytest.approx(100 * once)


def test_a_setting_without_effect_is_reported():
    class Unused(Regression):
        temperature = 1.0

    with pytest.warns(RuntimeWarning, match="Every value of temperature gave the same"):
        sweep(builder(Unused), temperature=[1, 2])
    with pytest.warns(RuntimeWarning, match="It was passed to build"):
        sweep(lambda logdir, seed, width: builder()(logdir, seed), width=[1, 2])


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:1 of 1 runs diverged")
def test_the_losses_are_nan_if_all_diverge():
    table = sweep(builder(optimizer="sgd"), learning_rate=[1e30])
    assert table["validation/loss"].isna().all() and list(table["diverged"]) == [1]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_early_stopping_does_not_hide_a_divergence(capsys):
    build = builder(optimizer="sgd", early_stopping=EarlyStopping(patience=1))
    with pytest.warns(RuntimeWarning, match="1 of 2 runs diverged"):
        sweep(build, learning_rate=[0.01, 1e30])
    assert capsys.readouterr().err.splitlines()[-1].startswith("Took ")


def test_further_values_leave_the_earlier_members_as_they_are(tmp_path, at_steps):
    first = sweep(builder(), tmp_path, scale=[2], weight_decay=[0])
    sweep(builder(), tmp_path, scale=[0.5], weight_decay=[0])
    at_steps.update(dict.fromkeys(range(9), Crash))
    both = sweep(builder(), tmp_path, weight_decay=[0.0], scale=[0.5, 2.0])
    assert both["validation/loss"].iloc[1] == first["validation/loss"].iloc[0]
    assert len(list(tmp_path.glob("*seed=0"))) == 2

    again = builder()(tmp_path / "scale=2,weight_decay=0,seed=0", 0)
    again.scale = 2.0
    with pytest.raises(RunDirectoryError, match=r"traced_settings was \('scale',\) and is now"):
        again.run()
    again = builder()(again.logdir, 0)
    again.scale, again.traced_settings = 2.0, ("scale",)
    again.run()
    assert again.step == 8


def test_a_constructor_that_derives_from_a_setting_is_refused():
    class Stores(Regression):
        def __init__(self, *args, scale=1.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = scale

    class FromArgument(Regression):
        def __init__(self, *args, scale=1.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale, self.half = scale, scale / 2

    class FromAttribute(Stores):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.half = self.scale / 2

    for kind in (FromArgument, FromAttribute):
        with pytest.raises(ConfigError, match="__init__ uses scale"):
            sweep(builder(kind, epochs=1), scale=[4.0])
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        sweep(builder(Stores, epochs=1), scale=[4.0])


def test_text_among_a_numbers_values_is_refused():
    with pytest.raises(ConfigError, match=r"scale is a number.*the text 'O\.3'"):
        sweep(builder(), scale=[0.1, "O.3"])


def test_members_share_a_program_although_build_makes_new_functions(compiled):
    def build(logdir, seed):
        return make(logdir=logdir, seed=seed, optimizer=optax.sgd(0.1))

    sweep(build, seeds=2)
    assert sum("many" in name for name in compiled) == 1


def test_an_accelerator_vmaps_a_run_that_calls_fit(monkeypatch):
    sizes = []
    monkeypatch.setattr(vmapped.VmappedGroup, "run", lambda self, jobs: sizes.append(len(jobs)))
    sweep(builder(), seeds=2)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    sweep(builder(), seeds=2, learning_rate=[0.1, 0.2])
    assert sizes == [4]


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (builder(), {"learning_rat": [1, 2]}, "Did you mean 'learning_rate'"),
        (builder(), {"learning_rate": 0.1}, r"learning_rate=\[0.1\]"),
        (builder(), {"learning_rate": [0.1, -1]}, "0 or more"),
        (builder(), {"learning_rate": [0.1, 0.1]}, "repeats"),
        (builder(), {"learning_rate": []}, "empty"),
        (builder(), {"optimizer": [optax.sgd]}, "Sweep over names"),
        (builder(), {"seed": [1, 2]}, "seeds=3"),
        (builder(), {"seeds": 0}, "1 or more"),
        (lambda logdir: None, {}, r"build\(logdir, seed\)"),
        (lambda logdir, seed: make(), {"seeds": [1]}, "pass its logdir and seed on"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(build, options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        sweep(build, tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


def test_a_single_runs_folder_is_refused(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(RunDirectoryError, match="single run"):
        sweep(builder(), tmp_path)


class Seeded(Regression):
    def _loss(self, params, state, batch, ctx):
        loss, aux = super()._loss(params, state, batch, ctx)
        return loss + self.seed, aux


@pytest.mark.parametrize("model", [LinenNet, NNXNet])
def test_sharing_needs_equal_models_and_lasts_for_the_block(model, compiled):
    def train(dropout=0.2, **options):
        compiled.clear()
        algo = make(model=model(dropout), **options)
        algo.train_epoch()
        return sum("many" in name for name in compiled), algo.params

    with shared_compilation():
        programs, weights = zip(train(), train(seed=1, learning_rate=0.1), train(0.5), strict=True)
    assert programs == (1, 0, 1)
    assert differ(weights[0], weights[2])
    count, unshared = train(seed=1, learning_rate=0.1)
    assert count == 1
    assert_same(weights[1], unshared)


def test_a_loss_that_reads_the_seed_gets_its_own():
    with shared_compilation():
        losses = [make(Seeded, seed=seed).evaluate()["loss"] for seed in (0, 1000)]
    assert losses[0] < 100 < 1000 < losses[1]


class Bowl(Regression):
    """Gradient descent multiplies w by 1 - 10 * rate, so it diverges beyond a rate of 0.2."""

    def _loss(self, params, state, batch, ctx):
        return 5 * params["w"] ** 2, super()._loss(params["net"], state, batch, ctx)[1]


def test_the_range_test_follows_the_closed_form_and_changes_nothing():
    options = {"optimizer": "sgd", "learning_rate": 0.01, "schedule": "cosine", "state": {}}
    algo, twin = (make(Bowl, params={"w": 1.0, "net": make().params}, **options) for _ in "ab")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        found = algo.find_learning_rate(1e-4, 10, steps=60)
    rates = np.geomspace(1e-4, 10, 60)[: len(found.table)]
    expected = 5 * np.cumprod([1, *(1 - 10 * rates[:-1])]) ** 2
    assert len(rates) < 60
    np.testing.assert_allclose(found.table["loss"], expected, rtol=1e-3)
    assert 0.015 < found.suggestion < 0.03
    assert_same(algo.run(), twin.run())
    (axes,) = found.plot().axes
    assert axes.get_xscale() == "log"
    assert axes.lines[-1].get_xdata()[0] == found.suggestion


def test_a_range_test_that_cannot_tell_says_so():
    with pytest.raises(ConfigError, match="learning_rate cannot take effect"):
        make(optimizer=optax.sgd(0.1)).find_learning_rate()
    with pytest.warns(RuntimeWarning, match="hardly fell"):
        make().find_learning_rate(1e-9, 1e-8, steps=40)


@pytest.mark.slow
def test_the_optuna_example_prunes_and_compiles_once(compiled):
    study = runpy.run_path(str(ROOT / "docs/examples/optuna_pruning.py"))["search"](12)
    pruned = [trial for trial in study.trials if trial.state.name == "PRUNED"]
    assert pruned
    assert all(len(trial.intermediate_values) < 15 for trial in pruned)
    assert study.best_value > 0.95
    assert sum("many" in name for name in compiled) == 1
