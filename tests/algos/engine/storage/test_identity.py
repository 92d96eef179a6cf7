"""A different run is never answered with the old result, and never overwrites it."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from support import LinenNet, Regression, assert_same, differ, make, regression_data

from trainalgo.algos import (
    Aux,
    Checkpoints,
    Collected,
    ConfigError,
    Execution,
    Optimization,
    RunDirectoryError,
    RunPaused,
    load_run,
)
from trainalgo.algos.engine.storage import identity, run_directory

SHIFT = {"by": 0.0}


class Shifted(Regression):
    def _loss(self, params, state, batch, ctx):
        batch["target"] += jnp.full(1, SHIFT["by"])
        return super()._loss(params, state, batch, ctx)


class Edited(Shifted):
    def _loss(self, params, state, batch, ctx):
        loss, aux = super()._loss(params, state, batch, ctx)
        return loss + 1e-9, aux


class OtherRun(Shifted):
    def run(self):
        self.fit(splits=[])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "run"
    make(Shifted, path, schedule="cosine").run()
    return path


@pytest.fixture
def logdir(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def again(logdir, kind=Shifted, **options):
    return make(kind, logdir, **{"schedule": "cosine"} | options)


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"learning_rate": 0.5}, "learning_rate was 0.001 and is now 0.5"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 8}, "batch_size was 16 and is now 8"),
        ({"optimization": Optimization(clip_norm=1.0)}, "optimization.clip_norm was None"),
        ({"model": LinenNet()}, "model was 'Dense' and is now 'LinenNet'"),
        ({"model": nn.Dense(1, kernel_init=nn.initializers.ones)}, "initial weights"),
        ({"rngs": {"dropout": jax.random.PRNGKey(9)}}, "random keys are different"),
        ({"data": regression_data(seed=1)}, "the data 'train' is different"),
        ({"kind": Edited}, "the step computes something else"),
        ({"kind": type("Scaled", (Shifted,), {"scale": 2.0})}, "scale was 1.0 and is now 2.0"),
        ({"kind": OtherRun}, r"run\(\) was edited"),
        ({"epochs": 1}, "has had 2 epochs, more than the 1 asked for"),
    ],
)
def test_a_difference_is_named_and_nothing_is_touched(logdir, options, difference):
    before = contents(logdir)
    algo = again(logdir, **options)
    algo.attachments["config.json"] = {}
    with pytest.raises(RunDirectoryError, match=f"{difference}.*Choose another logdir"):
        algo.run()
    assert contents(logdir) == before


def test_a_change_that_only_the_trace_shows_is_caught(logdir, monkeypatch, tmp_path):
    monkeypatch.setitem(SHIFT, "by", 1.0)
    with pytest.raises(RunDirectoryError, match="the step computes something else"):
        again(logdir).run()
    make(logdir=tmp_path / "b", optimizer=optax.adam(0.1, b1=0.9)).run()
    with pytest.raises(RunDirectoryError, match="the step computes something else"):
        make(logdir=tmp_path / "b", optimizer=optax.adam(0.1, b1=0.8)).run()


@pytest.mark.filterwarnings("error")
def test_logging_and_the_like_may_change(logdir):
    algo = again(
        logdir,
        eval_batch_size=5,
        execution=Execution("python", log_every_steps=1, device_data_mb=0),
        checkpoints=Checkpoints(every_steps=1, keep=9),
        callbacks=[print],
    )
    assert_same(algo.run()[0], load_run(logdir).params)


def test_a_library_upgrade_strands_nothing_and_hides_no_edit(logdir, monkeypatch):
    versions = identity._versions() | {"jax": "99.0"}
    monkeypatch.setattr(identity, "_versions", lambda _: versions)
    monkeypatch.setattr(identity, "trace_digest", lambda _: "traced in a new way")
    with pytest.raises(RunDirectoryError, match=r"_loss\(\) was edited"):
        again(logdir, Edited).run()
    algo = again(logdir, epochs=3)
    with pytest.warns(RuntimeWarning, match="jax was .* and is now '99.0'"):
        algo.run()
    assert algo.history["step"].tolist() == [4, 8, 12]


def test_an_unfinished_run_goes_on_under_edited_code_only_if_asked_to(tmp_path):
    with pytest.raises(RunPaused):
        again(tmp_path, execution=Execution(max_time=1e-6)).run()
    with pytest.raises(RunDirectoryError, match=r"run\(\) was edited.*'continue' carries on"):
        again(tmp_path, OtherRun).run()
    algo = again(tmp_path, OtherRun, checkpoints=Checkpoints(on_change="continue"))
    with pytest.warns(RuntimeWarning, match=r"although run\(\) was edited"):
        algo.run()
    assert algo.step == 8
    with pytest.warns(RuntimeWarning, match=r"changed on the way: run\(\) was edited at step 1"):
        again(tmp_path, OtherRun).run()


def test_a_changed_notebook_cell_trains_beside_the_old_run(logdir, monkeypatch):
    monkeypatch.setattr(run_directory, "in_notebook", lambda: True)
    before, names = contents(logdir), []
    for rate in (0.5, 0.25, 0.5):
        algo = again(logdir, learning_rate=rate)
        with pytest.warns(RuntimeWarning, match="holds a different run.*Using"):
            algo.run()
        names.append(algo.logdir.name)
    assert names == ["run-2", "run-3", "run-2"]
    assert differ(algo.params, load_run(logdir).params)
    assert contents(logdir) == before


def test_continuing_regardless_uses_the_new_settings(logdir):
    regardless, old = Checkpoints(on_change="continue"), load_run(logdir).params
    with pytest.raises(RunDirectoryError, match="other names or shapes"):
        again(logdir, model=LinenNet(), checkpoints=regardless).run()
    algo = again(logdir, learning_rate=0.0, epochs=3, checkpoints=regardless)
    with pytest.warns(RuntimeWarning, match="although learning_rate was"):
        assert_same(algo.run()[0], old)
    assert algo.step == 12


def test_a_second_live_run_is_refused(tmp_path):
    def intrude(algo, row):
        with pytest.raises(RunDirectoryError, match="Another run is using"):
            make(logdir=tmp_path).run()
        row["refused"] = True

    algo = make(logdir=tmp_path, epochs=1, callbacks=[intrude])
    algo.run()
    assert algo.history["refused"].all()


def test_a_url_that_went_through_a_path_is_refused():
    with pytest.raises(ConfigError, match="is a URL"):
        make(logdir="s3:/bucket/run")


def test_a_refused_object_can_be_put_right(logdir):
    algo = again(logdir, learning_rate=0.5)
    with pytest.raises(RunDirectoryError):
        algo.run()
    algo.learning_rate = 1e-3
    assert_same(algo.run()[0], load_run(logdir).params)


@pytest.mark.parametrize("name", ["learning_rate", "params"])
def test_a_run_that_was_steered_by_hand_is_not_the_constructors(logdir, name):
    steered = again(logdir)
    steered.run()
    setattr(steered, name, jax.tree.map(lambda value: value / 2, getattr(steered, name)))
    steered.epochs = 3
    steered.run()
    with pytest.raises(RunDirectoryError, match=f"changed by hand: {name} at step 8"):
        again(logdir, epochs=3).run()
    algo = again(logdir, epochs=3, checkpoints=Checkpoints(on_change="continue"))
    with pytest.warns(RuntimeWarning, match=f"{name} at step 8"):
        assert_same(algo.run()[0], steered.params)
    assert algo.learning_rate == steered.learning_rate


def test_an_object_that_saves_nothing_keeps_its_own_progress(logdir):
    algo = again(logdir, epochs=3, checkpoints=Checkpoints(keep=0))
    algo.run()
    algo.learning_rate, algo.epochs, held = 0.0, 4, algo.params
    assert_same(algo.run()[0], held)


PROGRAM = """
DECAY = 0.9
class Own(Regression):
    def _loss(self, *args):
        loss, aux = super()._loss(*args)
        return loss, Aux(aux.state, {"top": Collected(lambda x: x.max(), (aux.metrics["mae"],))})
    def decay(self, by):
        self.learning_rate *= DECAY * by * 1.0
    def run(self, by):
        self.decay(by)
        return self.fit()
def halve(algo, row):
    algo.learning_rate *= 0.5
algo = make(Own, logdir, epochs=1, callbacks=[halve])
algo.run(1)
"""


def run_program(text, logdir):
    known = {"Regression": Regression, "Aux": Aux, "Collected": Collected, "make": make}
    exec(text, {"__name__": "program", "logdir": logdir, **known})


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("by * 1.0", "by * 0.1", r"decay\(\) was edited"),
        ("DECAY = 0.9", "DECAY = 0.1", "DECAY was 0.9 and is now 0.1"),
        ("algo.run(1)", "algo.run(2)", "other arguments"),
        ("x.max()", "x.min()", r"_loss\(\) was edited"),
        ("*= 0.5", "*= 0.25", r"halve\(\) was edited"),
    ],
)
def test_edits_outside_the_step_make_a_finished_run_another(tmp_path, old, new, difference):
    run_program(PROGRAM, tmp_path)
    harmless = "# a comment\nlearning_rate = 7  # only named like an attribute\nclass"
    run_program(PROGRAM.replace("class", harmless), tmp_path)
    with pytest.raises(RunDirectoryError, match=difference):
        run_program(PROGRAM.replace(old, new), tmp_path)


def test_evaluating_a_folder_without_a_run_says_so(tmp_path):
    with pytest.warns(RuntimeWarning, match="untrained weights"):
        make(logdir=tmp_path, steps=0).run()
