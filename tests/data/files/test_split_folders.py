"""Folders that name their splits are obeyed by every reader alike."""

import wave

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from trainalgo.data import load_dataset, load_sequences, load_videos

ROWS = {"train": 12, "validation": 4, "test": 6}


def _by_class(folder, values, suffix):
    for row, own in enumerate(values):
        (folder / "ab"[row % 2]).mkdir(exist_ok=True)
        yield folder / "ab"[row % 2] / f"{row}.{suffix}", own


def images(folder, values):
    for path, own in _by_class(folder, values, "png"):
        Image.fromarray(own.reshape(8, 8)).save(path)


def recordings(folder, values):
    for path, own in _by_class(folder, values, "wav"):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 1, 8000, 0, "NONE", ""))
            file.writeframes(own.tobytes())


def clips(folder, values):
    for row, own in enumerate(values):
        np.save(folder / f"{row}.npy", own.reshape(1, 8, 8))


def arrays(folder, values):
    np.save(folder / "features.npy", values)
    np.save(folder / "target.npy", np.arange(len(values)) % 2)


def shards(folder, values):
    rows = {"x": values @ np.sqrt(np.arange(64)), "y": np.resize(["a", "b"], len(values))}
    pd.DataFrame(rows).to_parquet(folder / "0.parquet")


READERS = {
    images: load_dataset,
    arrays: load_dataset,
    shards: lambda folder: load_dataset(folder, target="y"),
    recordings: load_sequences,
    clips: load_videos,
}


@pytest.mark.parametrize("write", READERS)
@pytest.mark.parametrize(
    "names",
    ["train dev test", "Training val_set TestSet", "seg_train seg_val seg_test", ". valid test"],
)
def test_each_folder_is_its_split(tmp_path, write, names):
    random, root = np.random.default_rng(0), tmp_path / "all"
    for name, rows in zip(names.split(), ROWS.values(), strict=True):
        (root / name).mkdir(parents=True, exist_ok=True)
        write(root / name, random.integers(256, size=(rows, 64), dtype=np.uint8))
    data = READERS[write](root)
    assert {split: data.rows(split) for split in data} == ROWS
