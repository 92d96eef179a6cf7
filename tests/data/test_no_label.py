"""The label -1, which public data sets give to the rows whose labels they withhold."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainalgo.data import DataError, SequenceOptions, load_dataset, load_sequences

ROWS = 60


def table(seed, labels):
    return pd.DataFrame(
        {"x": np.random.default_rng(seed).normal(size=ROWS), "label": np.resize(labels, ROWS)}
    )


def total(data):
    return sum(map(data.rows, data))


def test_a_column_declared_as_a_class_label_has_gaps_there(tmp_path):
    declared = {"info": {"features": {"label": {"names": ["a", "b"], "_type": "ClassLabel"}}}}
    rows = pa.Table.from_pandas(table(0, [0, 1, -1]))
    path = tmp_path / "t.parquet"
    pq.write_table(rows.replace_schema_metadata({"huggingface": json.dumps(declared)}), path)
    data = load_dataset(path)
    assert data.classes == ("0", "1") and total(data) == 40


def test_elsewhere_in_training_it_is_a_class():
    assert load_dataset(table(0, [0, 1, -1])).classes == ("-1", "0", "1")


def test_such_rows_of_a_test_file_are_not_scored():
    data = load_dataset(table(0, [0, 1]), test_data=table(1, [0, 1, -1]))
    assert data["test"]["target"].tolist() == [0, 1] * 20
    with pytest.raises(DataError, match=r"'label' has no labels.*use predict"):
        load_dataset(table(0, [0, 1]), test_data=table(1, [-1]))


def test_a_test_file_of_minus_one_and_one_is_coded_otherwise():
    with pytest.raises(DataError, match="'-1'"):
        load_dataset(table(0, [0, 1]), test_data=table(1, [-1, 1]))


def shards(folder, frames):
    for split, frame in frames.items():
        frame.to_parquet(folder / f"{split}-00000-of-00001.parquet")
    return load_dataset(folder, target="label")


def texts(folder, frames):
    for split, frame in frames.items():
        words = [f"it measured {x:.4f} that day" for x in frame["x"]]
        frame.assign(x=words).to_csv(folder / f"{split}.csv", index=False)
    return load_sequences(folder, options=SequenceOptions(tokenizer="bytes"))


def series(folder, frames):
    for split, frame in frames.items():
        steps = {f"t{step}": frame["x"] * step for step in range(1, 6)}
        pd.DataFrame(steps).assign(label=frame["label"]).to_csv(
            folder / f"{split}.csv", index=False
        )
    return load_sequences(folder)


@pytest.mark.parametrize("load", [shards, texts, series])
def test_a_folder_whose_test_split_has_no_labels_holds_out_training_rows(tmp_path, load):
    data = load(tmp_path, {"train": table(0, [0, 1]), "test": table(1, [-1])})
    assert data.classes == ("0", "1") and total(data) == ROWS and data.rows("test")
    assert any("has no labels, so the test rows come from" in note for note in data.notes)
