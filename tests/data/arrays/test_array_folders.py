import numpy as np

from trainalgo.data import Dataset, ReadOptions, load_dataset
from trainalgo.data.loading import read_new_rows

RANDOM = np.random.default_rng(0)


def save(folder, features):
    folder.mkdir(exist_ok=True)
    np.save(folder / "features.npy", features)
    np.save(folder / "target.npy", np.arange(len(features)) % 2)
    return folder


def test_copies_of_a_row_stay_in_one_split(tmp_path):
    data = load_dataset(save(tmp_path, np.tile(RANDOM.normal(size=(100, 4)), (3, 1))))
    distinct = [set(np.asarray(data[split]["features"])[:, 0]) for split in data]
    assert len(distinct) == 3 and sum(map(len, distinct)) == 100
    assert sum(map(data.rows, data)) == 300


def test_given_test_rows_that_copy_training_rows_are_not_scored(tmp_path):
    features = RANDOM.normal(size=(60, 4))
    save(tmp_path, features[:50])
    save(tmp_path / "test", features[45:].astype(np.float32))
    found = np.asarray(load_dataset(tmp_path)["test"]["features"])
    np.testing.assert_array_equal(found, features[50:].astype(np.float32))


def test_rows_of_a_few_values_repeat_by_nature(tmp_path):
    data = load_dataset(save(tmp_path, RANDOM.integers(0, 2, (200, 3))))
    assert [data.rows(split) for split in ("train", "validation", "test")] == [150, 20, 30]
    assert len(np.unique(np.asarray(data["test"]["features"]), axis=0)) > 5


def test_labels_saved_as_bytes_are_read_as_the_same_strings_are(tmp_path):
    features, names = RANDOM.normal(size=(40, 3)), np.array(["tea", "café"] * 20)
    for kind, target in {"text": names, "bytes": np.char.encode(names, "utf-8")}.items():
        np.save(save(tmp_path / kind, features) / "target.npy", target)
    expected, found = load_dataset(tmp_path / "text"), load_dataset(tmp_path / "bytes")
    assert found.classes == ("café", "tea")
    np.testing.assert_equal(found.splits, expected.splits)
    (new,) = read_new_rows(tmp_path / "bytes", None, ReadOptions(), (), [])
    assert new.labels.tolist() == names.tolist()
    assert Dataset((features, np.char.encode(names, "latin-1"))).classes == (r"caf\xe9", "tea")
