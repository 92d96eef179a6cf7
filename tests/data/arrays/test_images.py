import gzip
import struct

import numpy as np
import pytest
from sklearn.datasets import load_digits

from trainalgo.data import DataError, ReadOptions, load_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 3, 5), np.uint8)
LABELS = (np.arange(40) % 4 + 1).astype(np.uint8)  # numbered from 1, as some IDX sets are
IMAGES_FILE, LABELS_FILE = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS[:30])))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(LABELS[:30]))
    (tmp_path / IMAGES_FILE).write_bytes(idx(PIXELS[30:]))
    (tmp_path / LABELS_FILE).write_bytes(idx(LABELS[30:]))
    return tmp_path


def test_idx_folder(folder):
    data = load_dataset(folder)
    assert [data.rows(name) for name in ("train", "validation", "test")] == [27, 3, 10]
    assert data.classes == ("1", "2", "3", "4")
    assert data.description["rows"] == 30
    test = data["test"]
    assert (test["features"].dtype, test["target"].dtype) == (np.float32, np.int32)
    np.testing.assert_allclose(test["features"], PIXELS[30:, :, :, None] / 255, rtol=1e-6)
    np.testing.assert_array_equal(test["target"], LABELS[30:] - 1)


def test_idx_folder_without_test_files_holds_rows_out(folder):
    (folder / IMAGES_FILE).unlink()
    with pytest.raises(DataError, match=f"{LABELS_FILE} has no images file"):
        load_dataset(folder)
    (folder / LABELS_FILE).unlink()
    assert load_dataset(folder, options=ReadOptions(test_share=0.2)).rows("test") == 6


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (IMAGES_FILE, idx(PIXELS[30:])[:-1], "truncated: .* 166 bytes, but it has 165"),
        (IMAGES_FILE, idx(PIXELS[30:])[:9], "damaged header"),
        (IMAGES_FILE, idx(PIXELS[30:]) + b"\n", "too long"),
        (IMAGES_FILE, gzip.compress(idx(PIXELS[30:]), mtime=0)[:-20], "truncated or damaged"),
        (IMAGES_FILE, b"<html>Not found", "not an IDX file"),
        (IMAGES_FILE, b"", "empty"),
        (IMAGES_FILE, idx(PIXELS[30:, :2]), r"shape \(2, 5, 1\)"),
        (IMAGES_FILE, idx(LABELS[30:]), "images are bytes of shape"),
        (LABELS_FILE, idx(LABELS[31:]), "has 9 labels"),
        (LABELS_FILE, idx(LABELS[30:] + 1), "labels 5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        load_dataset(folder)


def test_digits_match_scikit_learn():
    data, reference = load_dataset("digits"), load_digits()
    assert data["train"]["features"].shape == (1347, 8, 8, 1)
    ours = [
        (*(image.ravel() * 16), label)
        for split in data.splits.values()
        for image, label in zip(split["features"], split["target"], strict=True)
    ]
    assert sorted(ours) == sorted(map(tuple, np.c_[reference.data, reference.target]))


def test_wrong_locations_and_flags(folder):
    (empty := folder / "empty").mkdir()
    for arguments, message in [
        ({"data": "digit"}, "Did you mean 'digits'"),
        ({"data": empty}, "no IDX files"),
        ({"data": folder / IMAGES_FILE}, "name its folder"),
        ({"data": folder, "target": "label"}, "--target"),
        ({"data": folder, "test_data": folder / "absent"}, "--test-data"),
        ({"data": folder, "options": ReadOptions(separator=";")}, "--separator is for tables"),
        ({"data": PIXELS}, "Dataset.from_arrays"),
    ]:
        with pytest.raises(DataError, match=message):
            load_dataset(**arguments)


def test_idx_copies_of_training_images_are_not_scored(folder):
    (folder / IMAGES_FILE).write_bytes(idx(PIXELS[[0, 1, 2, *range(33, 40)]]))
    test = load_dataset(folder)["test"]
    np.testing.assert_allclose(255 * test["features"][..., 0], PIXELS[33:], rtol=1e-6)
