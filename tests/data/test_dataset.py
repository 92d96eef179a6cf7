import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from trainalgo.data import DataError, Dataset

X = np.arange(12.0).reshape(6, 2)
Y = np.array([0, 1, 2, 0, 1, 2])


def with_value(value, row=4):
    x = X.copy()
    x[row, 1] = value
    return x


def test_import_is_light():
    code = (
        "import sys, trainalgo.data as d; d.ReadOptions();"
        "print(sorted({'jax', 'pandas', 'sklearn', 'pyarrow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_form_of_split():
    data = Dataset(
        (X, Y, {"lengths": Y}),
        {"features": pd.DataFrame(X), "target": pd.Series(Y), "lengths": Y.tolist()},
        unlabelled={"features": X[:2], "lengths": Y[:2]},
    )
    assert list(data) == ["train", "validation", "unlabelled"]
    assert data["train"]["features"] is X
    for key, array in data["train"].items():
        np.testing.assert_array_equal(data["validation"][key], array)
    assert (data.rows("unlabelled"), "test" in data, data.classes) == (2, False, None)
    assert "train=6" in repr(data)
    assert list(Dataset(X)["train"]) == ["features"]
    with pytest.raises(DataError, match=r"'valid'.*Did you mean 'validation'"):
        data["valid"]


def test_memmap_is_kept_and_scanned_past_the_first_block(tmp_path, monkeypatch):
    monkeypatch.setattr("trainalgo.data.array_checks.BLOCK_VALUES", 8)
    x = np.memmap(tmp_path / "x", np.float16, "w+", shape=(50, 4))
    assert Dataset(x)["train"]["features"] is x
    x[37, 2] = np.inf
    with pytest.raises(DataError, match="inf in row 37"):
        Dataset(x)


@pytest.mark.parametrize(
    ("labels", "given", "classes", "codes"),
    [
        (["dog", "cat", "dog"], None, ("cat", "dog"), [1, 0, 1]),
        (["dog", "cat", "dog"], ["dog", "cat", "eel"], ("dog", "cat", "eel"), [0, 1, 0]),
        ([True, False, True], None, ("False", "True"), [1, 0, 1]),
        ([True, False, True], ["ham", "spam"], ("ham", "spam"), [1, 0, 1]),
        (pd.Series(["10", "9", "10"], dtype="category"), None, ("9", "10"), [1, 0, 1]),
    ],
)
def test_named_targets_are_encoded(labels, given, classes, codes):
    data = Dataset((X[:3], labels), classes=given)
    assert data.classes == classes
    assert data["train"]["target"].tolist() == codes
    assert data["train"]["target"].dtype == np.int32


def test_frame_of_floats_and_booleans():
    frame = pd.DataFrame({"a": [0.5, 2.0], "b": [True, False]})
    assert Dataset(frame)["train"]["features"].tolist() == [[0.5, 1], [2, 0]]


def test_sequence_length_may_differ_between_splits():
    Dataset(np.zeros((2, 5, 3)), np.zeros((2, 9, 3)))
    Dataset({"features": np.zeros((6, 5)), "lengths": Y}, {"features": X, "lengths": Y})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": (X, Y[:5])}, "'features' has 6, 'target' has 5"),
        ({"train": X, "test": X[:0]}, "'test' is empty"),
        ({"train": {}}, "'train' is empty"),
        ({"train": "table.csv"}, "load_dataset"),
        ({"train": (X, Y, Y)}, "tuple of 3"),
        ({"train": [[1, 2], [3]]}, "differ in shape"),
        ({"train": pd.DataFrame({"a": [1, 2], "b": [3, "x"]})}, "row 1 has 'x'"),
        ({"train": np.array([["a"]])}, "must hold numbers"),
        ({"train": np.ma.masked_equal(X, 3)}, "masked"),
        ({"train": X, "validation": with_value(np.nan)}, "'validation' has nan in row 4"),
        ({"train": with_value(1e39)}, "row 4, which overflows float32"),
        ({"train": X, "test": X[:, :1]}, r"\(1,\) in split 'test' but \(2,\)"),
        ({"train": np.zeros((2, 5, 3)), "test": np.zeros((2, 5, 4))}, r"\(5, 4\)"),
        ({"train": (X, Y), "validation": X}, "same keys"),
        ({"train": (X, Y), "classes": "ab"}, "list the labels"),
        ({"train": (X, Y), "classes": ["a", "b"]}, "label 2 in row 2"),
        ({"train": (X, Y - 1), "classes": range(3)}, "label -1 in row 0"),
        ({"train": (X, X), "classes": range(3)}, "width 3"),
        ({"train": (X[:2], ["a", float("nan")])}, "no label in row 1"),
        ({"train": (X[:2], ["a", "b"]), "test": (X[:2], ["a", "c"])}, "'c' in row 1"),
        ({"train": (X[:2], ["a", "b"]), "test": (X[:2], [0, 1])}, "names in split 'train'"),
        ({"train": X, "validaton": X}, "Did you mean 'validation'"),
        ({"train": X, "val": X}, "Did you mean 'validation'"),
        ({"train": X, "clases": ["a"]}, "Did you mean 'classes'"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(DataError, match=message):
        Dataset(**arguments)


def test_from_arrays_partitions_in_proportion():
    labels = np.repeat(["a", "b", "rare"], [800, 200, 1])
    data = Dataset.from_arrays(np.arange(1001), labels, validation_share=0.1, test_share=0.2)
    counts = {name: np.bincount(data[name]["target"], minlength=3).tolist() for name in data}
    assert counts == {"train": [560, 140, 1], "validation": [80, 20, 0], "test": [160, 40, 0]}
    assert sorted(np.concatenate([data[name]["features"] for name in data])) == list(range(1001))
    for split in data.splits.values():
        assert np.array(data.classes)[split["target"]].tolist() == list(labels[split["features"]])


def test_from_arrays_follows_the_seed():
    def held_out(**arguments):
        return Dataset.from_arrays(np.arange(100), test_share=0.2, **arguments)["test"]["features"]

    assert held_out(seed=1).tolist() == held_out(seed=1, validation_share=0.3).tolist()
    assert held_out(seed=1).tolist() != held_out(seed=2).tolist()


def test_from_arrays_with_many_small_classes_or_none():
    pairs = Dataset.from_arrays(np.arange(200), np.arange(200) // 2)
    assert pairs.rows("validation") == 20
    assert len(set(pairs["train"]["target"])) == 100
    assert Dataset.from_arrays(np.arange(200), np.arange(200)).rows("validation") == 20
    assert list(Dataset.from_arrays(X, validation_share=0)) == ["train"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"validation_share": 20}, "validation_share is 20, but must be a share of the rows"),
        ({"validation_share": 0.5, "test_share": 0.5}, "no rows to train on"),
        ({"target": list("abcdef")}, "too few"),
        ({"stratify": True}, "needs a target"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_from_arrays_refuses(arguments, message):
    with pytest.raises(DataError, match=message):
        Dataset.from_arrays(X, **arguments)


def test_from_arrays_keeps_copies_together_and_weights_with_their_rows():
    x = np.repeat(np.random.default_rng(0).normal(size=(60, 3)), 3, 0)
    data = Dataset.from_arrays(x, np.arange(180) % 2, test_share=0.2, sample_weight=abs(x[:, 0]))
    seen = [set(data[name]["features"][:, 0]) for name in data]
    assert sum(map(len, seen)) == 60 and data.rows("test") == 36
    assert (data["test"]["sample_weight"] == abs(data["test"]["features"][:, 0])).all()
    assert np.bincount(data.holdout.groups["train"]).max() == 3
    categories = np.random.default_rng(0).integers(3, size=(200, 2))
    assert Dataset.from_arrays(categories).holdout is None


def test_dataframes_match_by_name_or_not_at_all():
    frame = pd.DataFrame(np.arange(12.0).reshape(4, 3), columns=["income", "debt", "age"])
    respelt = frame[["age", "debt", "income"]].rename(columns={"debt": "Debt "})
    numbered = pd.DataFrame(frame.to_numpy())
    for train, other in [(frame, respelt), (numbered, numbered[[2, 0, 1]]), (frame, numbered)]:
        assert (Dataset(train, other)["validation"]["features"] == frame.to_numpy()).all()
    with pytest.raises(DataError, match=r"lacks 'debt' and adds 'debts'. Did you mean 'debt'"):
        Dataset(frame, frame.rename(columns={"debt": "debts"}))
