"""What a new reader gets from the pipeline, and the interfaces that algorithms rely on."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

from trainalgo.algos import predict_file
from trainalgo.data import DataError, Dataset, ReadOptions, load_dataset, load_sequences, loading
from trainalgo.data.arrays import reader as array_reader
from trainalgo.data.assembly import Examples, Reader
from trainalgo.scripts import cli

X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
Y = np.where(X[:, 0] > 0, "high", "low")


class ToyReader(array_reader.ArrayReader):
    def read(self, source, split):
        saved = json.loads(source.read_text())
        return Examples(source, np.array(saved["x"]), saved.get("y"))


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(array_reader, "ToyReader", ToyReader, raising=False)
    monkeypatch.setitem(loading.FILE_READERS, "*.toy", "arrays.reader:ToyReader")

    def write(name, x, y=None):
        labels = {} if y is None else {"y": y.tolist()}
        (tmp_path / name).write_text(json.dumps({"x": x.tolist(), **labels}))
        return tmp_path / name

    return write


def test_every_listed_reader_exists():
    tables = loading.BUILT_IN, loading.FILE_READERS, loading.READERS, loading.SEQUENCE_READERS
    assert all(issubclass(loading._imported(n), Reader) for t in tables for n in t.values())


def test_a_new_format_is_split_as_arrays_in_memory_are(toy):
    x, y = np.concatenate([X, X[:20]]), np.concatenate([Y, Y[:20]])
    data = load_dataset(toy("a.TOY", x, y), seed=3)
    expected = Dataset.from_arrays(x, y, test_share=0.15, seed=3)
    assert data.classes == ("high", "low") and data.description["rows"] == 220
    for name in expected:
        for key, array in expected[name].items():
            np.testing.assert_array_equal(data[name][key], array, strict=True)
    assert "20 repeated rows" in " ".join(data.notes)


def test_a_new_format_takes_a_test_file_and_has_its_mistakes_named(toy):
    train = toy("a.toy", X[:150], Y[:150])
    data = load_dataset(train, toy("b.toy", X[140:], Y[140:]))
    np.testing.assert_array_equal(data["test"]["features"], X[150:])
    for test, message in [
        (toy("c.toy", X[:, :2], Y), r"c\.toy holds float64 rows of shape \(2,\)"),
        (toy("d.toy", X), r"d\.toy has no labels"),
        (toy("e.toy", X, Y[:5]), r"e\.toy: The arrays need the same number of rows"),
        (toy("f.toy", X, np.full(200, "mid")), r"f\.toy has the labels 'mid'"),
    ]:
        with pytest.raises(DataError, match=message):
            load_dataset(train, test)
    with pytest.raises(DataError, match="--group-by is for tables"):
        load_dataset(train, options=ReadOptions(group_by="a"))


def test_a_new_format_trains_and_predicts(toy, tmp_path):
    quick = "--model-args hidden=8 --epochs 20 --learning-rate 0.05 --warmup-steps 0"
    data, run = toy("a.toy", X, Y), tmp_path / "run"
    cli.main(f"train-supervised --data {data} --logdir {run} {quick}".split())
    scored = predict_file(run, data)
    assert scored.attrs["metrics"]["accuracy"] == (scored["prediction"] == Y).mean() > 0.9
    bare = predict_file(run, toy("new.toy", X[:5]))
    assert bare["prediction"].tolist() == scored["prediction"][:5].tolist()


def test_arrays_and_streams_answer_alike_and_arrays_stay_a_pytree():
    y = np.arange(200) % 2
    data = Dataset((X, y), lambda: ((X[i : i + 50], y[i : i + 50]) for i in range(0, 200, 50)))
    data.splits["test"] = {"features": X, "target": y}
    assert [data.split(name).seekable for name in data] == [True, False, True]
    for split in map(data.split, data):
        assert (split.rows(), split.on_disk, split.targets("").tolist()) == (200, False, [*y])
        np.testing.assert_array_equal(split.sample["features"], X)
        assert [len(batch["target"]) for batch in split.batches(80)] == [80, 80, 40]
    assert jax.tree.map(len, data["train"]) == {"features": 200, "target": 200}


def test_a_copy_with_other_splits_keeps_the_meaning_and_checks_the_rows():
    frame = pd.DataFrame(X, columns=[*"abc"])
    data = Dataset((frame, Y))
    twin = data.with_splits({"train": data["train"], "test": (frame[[*"cba"]], Y)}, notes=["New."])
    assert (twin.feature_names, twin.classes, twin.notes) == ((*"abc",), data.classes, ["New."])
    np.testing.assert_array_equal(twin["test"]["features"], X)
    assert list(data) == ["train"] and data.notes == []
    with pytest.raises(DataError, match="label 2"):
        data.with_splits({"train": (X, np.full(200, 2))})


def test_a_saved_preprocessing_of_any_kind_comes_back_and_encodes_raw_examples():
    frame = pd.DataFrame({"a": X[:, 0], "y": np.arange(200) % 2})
    parity = [[1, -1, 0, 0] * 8]
    for data, raw in (load_dataset(frame), frame), (load_sequences("parity"), parity):
        fitted = loading.preprocessing_from_dict(
            json.loads(json.dumps(data.preprocessing.to_dict()))
        )
        assert fitted == data.preprocessing and fitted.accepts(raw) and not fitted.accepts(X)
        assert fitted.to_batch(raw)["features"].shape[1:] == data["train"]["features"].shape[1:]


def test_an_empty_label_is_no_class(toy):
    with pytest.raises(DataError, match=r"a\.toy has an empty label on row 7\b"):
        load_dataset(toy("a.toy", X, np.where(np.arange(200) == 7, " ", Y)))
