"""`load_pool` on images, arrays, series and recordings."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import wavfile

from trainalgo.data import DataError, TablePreprocessing, load_dataset, load_pool
from trainalgo.data.loading import POOL_OPTIONS

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def sizes(dataset):
    return {name: dataset.rows(name) for name in dataset}


def pictures(folder, count):
    Path(folder).mkdir(parents=True)
    for index in range(count):
        Image.fromarray(RANDOM.integers(0, 256, (6, 6, 3), np.uint8)).save(f"{folder}/{index}.png")


def test_images_without_a_class_pre_train_unless_the_test_has_them():
    for name, count in {"train/cat": 4, "train/dog": 4, "test/cat": 1, "test/dog": 1}.items():
        pictures(f"pets/{name}", count)
    pictures("pets/train/Unlabeled", 3)
    pictures("pets/more", 5)
    shutil.copy("pets/test/cat/0.png", "pets/more/copy.png")
    data = load_pool("pets", unlabelled="pets/more")
    assert sizes(data) == {"train": 8, "test": 2, "unlabelled": 8} and data.classes == (
        "cat",
        "dog",
    )
    first = data.preprocessing.transform("pets/train/Unlabeled/0.png")
    np.testing.assert_array_equal(data["unlabelled"]["features"][:1], first)
    assert load_dataset("pets").classes == ("cat", "dog")


@pytest.mark.parametrize("folders", [["."], ["images"], ["train", "val"], ["a/train", "a/test"]])
def test_a_folder_without_classes_is_all_to_pre_train_on(folders):
    for name in folders:
        pictures(f"photos/{name}", 3)
    data = load_pool("photos")
    assert sizes(data) == {"train": 3 * len(folders)} and "target" not in data["train"]


def test_arrays_take_more_of_their_own_shape():
    for name, shape in {"some": (20, 4), "more": (7, 4), "other": (7, 5)}.items():
        Path(name).mkdir()
        np.save(f"{name}/features.npy", RANDOM.normal(size=shape))
    np.save("some/target.npy", np.arange(20) % 2)
    assert load_pool("some", unlabelled="more").rows("unlabelled") == 7
    with pytest.raises(DataError, match="Save both alike"):
        load_pool("some", unlabelled="other")


def ts_file(name, labels, offset=0):
    rows = [",".join(map(str, offset + RANDOM.random(10).round(3))) for _ in labels]
    header = "true a b" if any(labels) else "false"
    lines = [f"{row}:{label}" if label else row for row, label in zip(rows, labels, strict=True)]
    Path(name).write_text(f"@problemName x\n@classLabel {header}\n@data\n" + "\n".join(lines))


def test_series_without_labels_count_in_the_scale():
    ts_file("few.ts", "ab" * 10)
    ts_file("more.ts", [""] * 17, offset=10)
    data = load_pool("few.ts", unlabelled="more.ts")
    assert sizes(data) == {"train": 17, "test": 3, "unlabelled": 17}
    assert data.preprocessing.mean[0] == pytest.approx(5.5, abs=0.1)
    assert sizes(load_pool("more.ts")) == {"train": 17}
    with pytest.raises(DataError, match="--ignore is for tables"):
        load_pool("few.ts", options=replace(POOL_OPTIONS, ignore="x"))


def test_a_long_table_holds_series_if_each_has_one_target():
    unit = np.arange(30).repeat(10)
    frame = pd.DataFrame(
        {"machine": unit, "time": np.tile(range(10), 30), "heat": RANDOM.random(300)}
    )
    frame["load"] = RANDOM.random(300)
    frame["fault"] = np.where(unit < 20, np.array(["yes", "no"])[unit % 2], "")
    frame.to_csv("log.csv", index=False)
    data = load_pool("log.csv", target="fault")
    assert sizes(data) == {"train": 17, "test": 3, "unlabelled": 10}
    assert data["train"]["features"].shape[1:] == (10, 2)
    as_rows = load_pool("log.csv", target="fault", options=replace(POOL_OPTIONS, kind="table"))
    for table in as_rows, load_pool("log.csv", target="heat"), load_pool("log.csv"):
        assert isinstance(table.preprocessing, TablePreprocessing)
    assert "add --kind series" in " ".join(table.notes)
    by_row = load_pool(frame.drop(columns="fault")).preprocessing
    for rows in (
        as_rows,
        load_pool("log.csv", target="fault", preprocessing=by_row),
        load_pool("log.csv", target="fault", options=replace(POOL_OPTIONS, ignore="load")),
    ):
        assert sizes(rows) == {"train": 170, "test": 30, "unlabelled": 100}
        assert len(set(rows.holdout.groups["test"])) == 3
    grouped = load_pool(
        "log.csv", target="fault", options=replace(POOL_OPTIONS, group_by="machine")
    )
    assert grouped["train"]["features"].shape[1:] == (10, 2)
    bare = load_pool("log.csv", options=replace(POOL_OPTIONS, kind="series"))
    assert sizes(bare) == {"train": 30} and "target" not in bare["train"]


def test_recordings_pre_train_with_labels_or_without():
    for name in [f"{f}/rec_{i}.wav" for f in ("calls/yes", "calls/no", "more") for i in range(10)]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        wavfile.write(name, 8000, RANDOM.normal(size=100).astype(np.float32))
    assert sizes(load_pool("calls", unlabelled="more")) == {
        "train": 17,
        "test": 3,
        "unlabelled": 10,
    }
    assert sizes(load_pool("more")) == {"train": 10}
    with pytest.raises(DataError, match="--sample-rate is for series and recordings"):
        load_pool("digits", options=replace(POOL_OPTIONS, sample_rate=8000))
