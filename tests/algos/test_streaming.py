"""Training from disk, and crops and flips."""

import json
import threading

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from support import Crash, assert_same_run, differ, until_done

from trainalgo.algos import Checkpoints, Execution, SupervisedTraining, load_run
from trainalgo.algos.engine.devices import array_feeds, feeds
from trainalgo.algos.engine.devices.placement import Placement
from trainalgo.algos.engine.loop import evaluation
from trainalgo.algos.views.images import crop_and_flip
from trainalgo.data import Dataset, lazy_rows, load_dataset
from trainalgo.models import MLP
from trainalgo.scripts import train_supervised

PIXELS = np.random.default_rng(0).integers(0, 128, (60, 6, 6, 3), np.uint8)
PIXELS[30:, ..., 0] += 127
LABELS = np.arange(60, dtype=np.int32) // 30


@pytest.fixture(autouse=True)
def everything_streams(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(lazy_rows, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(feeds, "WINDOW_STEPS", 2)


def write(kind, folder):
    """Writes the files, and returns the same data as read without them."""
    folder.mkdir()
    if kind == "shards":
        frame = pd.DataFrame({"a": PIXELS[:, 0, 0, 0] / 7, "b": PIXELS[:, 0, 0, 1], "y": LABELS})
        frame[:25].to_parquet(folder / "0.parquet")
        frame[25:].to_parquet(folder / "1.parquet")
        return load_dataset(frame)
    if kind == "arrays":
        np.save(folder / "features.npy", PIXELS)
        np.save(folder / "target.npy", LABELS)
    else:
        for row, label in enumerate(LABELS):
            (folder / str(label)).mkdir(exist_ok=True)
            Image.fromarray(PIXELS[row]).save(folder / str(label) / f"{row:02}.png")
    return Dataset.from_arrays(PIXELS / np.float32(255), LABELS, test_share=0.15)


def build(data, logdir=None, **options):
    options |= {"execution": Execution(progress=False), "checkpoints": Checkpoints(every_steps=1)}
    return SupervisedTraining(logdir, data, 8, MLP(hidden=(), outputs=2), epochs=2, **options)


@pytest.mark.parametrize(
    "kind", ["images", *(pytest.param(k, marks=pytest.mark.slow) for k in ("arrays", "shards"))]
)
def test_a_stream_that_crashes_ends_as_the_run_in_memory(tmp_path, at_steps, monkeypatch, kind):
    options = {} if kind == "shards" else {"random_crop": 0.2, "random_flip": True}
    in_memory = build(write(kind, tmp_path / kind), **options)
    in_memory.run()

    reads, read = [], lazy_rows.MappedRows._read

    def noted(self, rows):
        reads.append((threading.current_thread().name, len(rows)))
        return read(self, rows)

    monkeypatch.setattr(lazy_rows.MappedRows, "_read", noted)
    at_steps[8] = Crash  # inside the second epoch, and inside a window
    streamed, stops = until_done(
        lambda: build(load_dataset(tmp_path / kind), tmp_path / "run", **options)
    )
    assert len(stops) == 1 and not streamed._engine.run.feed().resident
    assert max(rows for name, rows in reads if name.startswith("trainalgo-prefetch")) == 16
    assert_same_run(streamed, in_memory)


def test_the_shuffle_is_the_released_one():
    settings = feeds.FeedSettings(5, 1, Placement(), seed=3)
    order = array_feeds.ArrayTrainFeed({"features": np.arange(50)}, settings, {})._order(10)
    assert order.ravel().tolist() == np.random.RandomState([3, 1]).permutation(50).tolist()


def test_each_image_becomes_one_of_its_windows_or_their_mirrors():
    image = np.arange(4 * 8 * 2, dtype=np.float32).reshape(4, 8, 2)
    padded = np.pad(image, [(1, 1), (2, 2), (0, 0)], "edge")
    windows = [padded[y : y + 4, x : x + 8] for y in range(3) for x in range(5)]
    change = jax.jit(crop_and_flip, static_argnums=(2, 3))
    for crop, flip, expected in [
        (0.25, False, windows),
        (0.25, True, windows + [window[:, ::-1] for window in windows]),
        (0.0, True, [image, image[:, ::-1]]),
    ]:
        found = np.asarray(change(jax.random.key(0), np.stack([image] * 400), crop, flip))
        assert {x.tobytes() for x in found} == {x.tobytes() for x in expected}


def test_crops_and_flips_are_for_training_on_images_only():
    data = Dataset((PIXELS / np.float32(255), LABELS))
    plain, changed = build(data), build(data, random_crop=0.2, random_flip=True)
    batch = next(plain.batches())
    for training in (False, True):
        losses = [
            algo.loss(algo.params, algo.state, batch, algo.context(training))[0]
            for algo in (plain, changed)
        ]
        assert differ(*losses) == training
    with pytest.raises(ValueError, match="are for images"):
        build(Dataset((PIXELS[:, 0, 0], LABELS)), random_flip=True)
    with pytest.raises(ValueError, match="random_crop"):
        build(data, random_crop=4)


@pytest.mark.slow
def test_the_script_trains_on_a_folder_and_the_run_reads_files(tmp_path):
    write("images", folder := tmp_path / "images")
    command = ["--data", str(folder), "--steps", "60", "--batch-size", "8"]
    train_supervised.main([*command, "--logdir", str(tmp_path / "run"), "--image-size", "8"])
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert (config["model"], config["random_crop"], config["random_flip"]) == ("cnn", 0.125, False)
    run = load_run(tmp_path / "run")
    assert run.preprocessing.shape == (8, 8, 3)
    with Image.open(folder / "1/59.png") as image:
        assert run.predict([folder / "0/00.png", image], as_labels=True).tolist() == ["0", "1"]
    warm = ["--warm-start", str(tmp_path / "run"), "--logdir", str(tmp_path / "warm")]
    train_supervised.main([*command, *warm])
    assert load_run(tmp_path / "warm").preprocessing == run.preprocessing


def test_the_defaults_for_digits_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = train_supervised.with_defaults(train_supervised.Flags(), load_dataset("digits"))
    assert (flags.model, flags.random_crop, flags.random_flip) == ("mlp", 0, False)


def test_only_the_areas_of_a_streamed_train_split_rest_on_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_COLLECTED_ROWS", 30)
    np.save(tmp_path / "x.npy", PIXELS[..., 1] / np.float32(255))
    split = (np.load(tmp_path / "x.npy", mmap_mode="r"), LABELS)
    algo = build(Dataset(split, test=split), eval_batch_size=20)
    train, test, shares = (
        algo.evaluate("train"),
        algo.evaluate("test"),
        algo.predict_proba(split[0]),
    )
    assert train["loss"] == test["loss"]
    assert test["roc_auc"] == pytest.approx(roc_auc_score(LABELS, shares[:, 1]))
    assert 0 < abs(train["roc_auc"] - test["roc_auc"]) < 0.2
