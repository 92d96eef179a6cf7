"""What release 0.1 stored opens, computes what it computed, and trains on."""

import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_runs
from stored_runs import X
from support import ROOT, assert_close

from trainalgo.algos import RunDirectoryError, load_run, predict_file, segment_videos, sweep
from trainalgo.algos.engine.step import random_bits
from trainalgo.algos.pretext.corruption import Columns
from trainalgo.scripts import cli

STORED = ROOT / "tests" / "fixtures" / "release-0.1"
EXPECTED = dict(np.load(STORED / "expected.npz"))

pytestmark = pytest.mark.filterwarnings("ignore:Resuming")  # under other library versions


@pytest.fixture
def copied(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def masks_of_the_release(monkeypatch):
    """Dropout and corruption draw as 0.1 did, so all else in a resume can be compared with it."""

    def choose(self, key, rows, share):
        bits = jax.random.bits(key, (rows, (self.count + 1) // 2))
        return jnp.concatenate([bits >> 16, bits & 0xFFFF], 1)[:, : self.count] < share * 2**16

    monkeypatch.setattr(random_bits, "THREEFRY", None)  # so `hashed_key` passes every key through
    monkeypatch.setattr(Columns, "_choose", choose)


@pytest.mark.usefixtures("masks_of_the_release")
@pytest.mark.parametrize("name", ["paused", "streamed"])
def test_a_run_paused_inside_an_epoch_predicts_and_resumes(name, copied):
    loaded = load_run(name)
    assert (loaded.step, loaded.finished) == (6, False)
    assert_close(loaded.infer(X[:8]), EXPECTED[name], 1e-4)
    algo = getattr(stored_runs, name)(name)
    algo.run()
    assert_close(algo.infer(X[:8]), EXPECTED[f"{name}_resumed"], 1e-4)


@pytest.mark.usefixtures("masks_of_the_release")
def test_a_pretext_run_embeds_and_trains_on(copied):
    assert_close(load_run("pretext").embed(X[:8]), EXPECTED["pretext"], 1e-4)
    algo = stored_runs.pretext("pretext", epochs=3)
    algo.run()
    assert_close(algo.history["train/loss"].to_numpy(), EXPECTED["pretext_losses"], 1e-3)
    assert_close(algo.embed(X[:8]), EXPECTED["pretext_resumed"], 1e-3)


def test_a_run_whose_training_has_been_corrected_loads_and_is_not_taken_for_a_new_one(copied):
    assert load_run("weighted").finished
    with pytest.raises(RunDirectoryError, match="--warm-start") as refusal:
        stored_runs.weighted("weighted").run()
    for cause in ("class weights", "sample weights", "a frozen batch norm", "this optimiser"):
        assert f"training with {cause} was" in str(refusal.value)


def test_a_sweep_gives_its_table_without_training(copied):
    before = sorted(copied.glob("sweep/*/checkpoints/*"))
    table = sweep(stored_runs.member, "sweep", learning_rate=[0.01, 0.1])
    np.testing.assert_array_equal(table["validation/loss"], EXPECTED["sweep"])
    assert sorted(copied.glob("sweep/*/checkpoints/*")) == before


@pytest.mark.parametrize("name", ["resnet", "adatape"])
def test_an_image_model_keeps_the_padding_and_gate_that_it_was_trained_with(name, copied):
    np.testing.assert_allclose(load_run(name).infer(EXPECTED["images"]), EXPECTED[name], atol=1e-5)
    found = predict_file(name, "pictures").iloc[:, -1].to_numpy()
    np.testing.assert_allclose(found, EXPECTED[f"{name}_file"], atol=1e-5)


def test_a_paused_run_on_a_table_predicts_and_resumes(copied):
    assert_close(predict_file("table", "table.csv").iloc[:, -1].to_numpy(), EXPECTED["table"], 1e-4)
    cli.main(["train-supervised", "--config", "table", "--logdir", "table"])
    resumed = load_run("table")
    assert (resumed.step, resumed.finished) == (15, True)


def test_a_slot_run_segments_as_it_did():
    masks = segment_videos(load_run(STORED / "slots"), EXPECTED["clip"], EXPECTED["boxes"])
    assert (masks == EXPECTED["slots"]).mean() > 0.99


@pytest.mark.parametrize("name", ["classifier", "classifier_nnx", "transformer"])
def test_a_pickled_estimator_computes_what_it_did(name):
    estimator = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    compute = estimator.transform if name == "transformer" else estimator.predict_proba
    assert_close(compute(X[:8]), EXPECTED[name], 1e-4)


def test_a_stored_ensemble_gives_the_values_and_bounds_that_it_gave():
    folder = ROOT / "tests" / "fixtures" / "ensemble-1"
    found = predict_file(folder / "run", folder / "table.csv")[["prediction", "lower", "upper"]]
    assert_close(found.to_numpy()[:12], np.loadtxt(folder / "expected.txt"), 1e-4)


@pytest.mark.parametrize("name", ["mae", "changes", "spectra"])
def test_a_stored_encoder_of_images_or_series_embeds_as_it_did(name):
    folder = ROOT / "tests" / "fixtures" / "views-1"
    rows = np.random.RandomState(0).rand(4, *((8, 8, 1) if name == "mae" else (40, 2)))
    found = load_run(folder / name).embed(rows.astype(np.float32))
    assert_close(found, np.loadtxt(folder / f"{name}.txt"), 1e-4)
