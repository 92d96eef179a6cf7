"""Parquet shards, against the same rows read as one table."""

import numpy as np
import pandas as pd
import pytest

from trainalgo.data import DataError, ReadOptions, load_dataset, load_pool
from trainalgo.data.tables.shards import files, reader


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    x = random.normal(size=400)
    return pd.DataFrame(
        {
            "id": np.arange(400),
            "x": np.where(np.arange(400) % 50, x, np.nan),
            "city": random.choice(["Oslo", "Lima", "Pune"], 400),
            "shop": np.arange(400) // 10,
            "vector": list(random.normal(size=(400, 2))),
            "price": np.where(np.arange(400) < 130, np.nan, x + random.normal(size=400)),
            "label": np.where(np.arange(400) % 97, random.choice(["no", "yes"], 400), None),
        }
    )


def write(folder, frame, name="part"):
    folder.mkdir(exist_ok=True)
    for index, start in enumerate(range(0, len(frame), 130)):
        frame[start : start + 130].to_parquet(folder / f"{name}-{index}.parquet", row_group_size=50)
    return folder


@pytest.mark.parametrize(
    ("target", "options"),
    [(None, {}), ("price", {}), ("label", {"group_by": "shop"}), ("city", {"time_by": "shop"})],
)
def test_shards_give_what_one_table_gives(tmp_path, frame, monkeypatch, target, options):
    monkeypatch.setattr(files, "BATCH_ROWS", 100)
    (write(tmp_path, frame) / "_SUCCESS").touch()
    ours, theirs = (
        load_dataset(data, None, target, seed=3, options=ReadOptions(**options))
        for data in (tmp_path, frame)
    )
    assert ours.preprocessing == theirs.preprocessing and ours.description == theirs.description
    assert list(ours) == list(theirs) and "_SUCCESS" in str(ours.notes)
    for split in theirs:
        for key, array in theirs[split].items():
            np.testing.assert_array_equal(ours[split][key], array, strict=True)
    if target is None:
        assert "In all, 5 rows with no usable target are skipped." in ours.notes


def test_the_fit_sees_a_sample_of_training_rows_and_the_classes_all_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "SAMPLE_ROWS", 50)
    monkeypatch.setattr(reader, "TARGET_SAMPLE_ROWS", 20)
    frame = pd.DataFrame({"x": np.arange(390) + 0.5, "y": np.arange(390) % 2})
    frame.loc[333, "y"] = 7
    seen, fit = [], reader.TablePreprocessing.fit
    monkeypatch.setattr(
        reader.TablePreprocessing,
        "fit",
        lambda rows, *args, **kwargs: seen.append(rows) or fit(rows, *args, **kwargs),
    )
    data = load_dataset(write(tmp_path, frame))
    assert data.classes == ("0", "1", "7") and len(seen[0]) == 50
    sample = data.preprocessing.transform(seen[0])[:, 0]
    assert np.isin(sample, data["train"]["features"][:, 0]).all()
    assert seen[0]["x"].min() < 20 and seen[0]["x"].max() > 370


def test_partitions_are_columns_and_names_are_splits(tmp_path, frame):
    frame = frame.dropna(subset="label").drop(columns="vector")
    frame.to_parquet(tmp_path / "hive", partition_cols=["city"])
    data = load_dataset(tmp_path / "hive", None, "city")
    labels = np.concatenate([data[split]["target"] for split in data])
    counts = dict(zip(data.classes, np.bincount(labels), strict=True))
    assert counts == frame["city"].value_counts().to_dict()

    write(tmp_path / "hub", frame[:200], "train")
    write(tmp_path / "hub", frame[200:250][frame.columns[::-1]], "test")
    data = load_dataset(tmp_path / "hub")
    assert [data.rows(split) for split in data] == [180, 20, 50]
    expected = data.preprocessing.transform(frame[200:250])
    np.testing.assert_array_equal(data["test"]["features"], expected)
    frame[-7:].to_parquet(tmp_path / "new.parquet")
    assert load_dataset(tmp_path / "hub", tmp_path / "new.parquet").rows("test") == 7


def test_the_cache_lasts_until_a_shard_changes(tmp_path, frame, monkeypatch):
    frame = frame[["x", "label"]].copy()
    first = load_dataset(write(tmp_path, frame))
    with monkeypatch.context() as patch:
        patch.delattr("trainalgo.data.files.cache.check_room")
        assert load_dataset(tmp_path).notes == first.notes
    frame["x"] = 1e9
    changed = load_dataset(write(tmp_path, frame), preprocessing=first.preprocessing)
    np.testing.assert_allclose(changed["train"]["features"][:, 0], 3)


def test_bad_shards_are_named(tmp_path, frame):
    frame = frame[["x", "label"]]
    for name, spoil, message in [
        ("cut", lambda p: p.write_bytes(p.read_bytes()[:-20]), "part-1.parquet is truncated"),
        ("odd", frame.assign(z=1).to_parquet, "part-1.parquet has the columns 'z'"),
        ("type", frame.assign(x="a").to_parquet, "differ in the type"),
    ]:
        spoil(write(tmp_path / name, frame) / "part-1.parquet")
        with pytest.raises(DataError, match=message):
            load_dataset(tmp_path / name)
    good = write(tmp_path / "good", frame)
    with pytest.raises(DataError, match=r"part-0.parquet: .*'maybe' on rows 1, 2"):
        load_dataset(good, write(tmp_path / "other", frame.assign(label="maybe")))
    with pytest.raises(DataError, match="no column 'label'"):
        load_dataset(good, write(tmp_path / "bare", frame[["x"]]))
    with pytest.raises(DataError, match="Name one file"):
        load_pool(good)


def test_a_later_word_of_the_shards_names_may_give_their_split(tmp_path, frame):
    labelled = frame.dropna(subset="label")
    write(write(tmp_path, labelled[:200], "ads_train"), labelled[200:], "ads_test")
    data = load_dataset(tmp_path)
    assert data.rows("train") + data.rows("validation") == 200 and data.rows("test") == 195


def test_row_numbers_are_no_feature_when_only_a_sample_is_fitted_on(tmp_path, frame, monkeypatch):
    monkeypatch.setattr(reader, "SAMPLE_ROWS", 60)
    write(tmp_path, frame.rename(columns={"id": "n"}))
    assert load_dataset(tmp_path).description["ignored"] == ["n"]
    assert "n" in load_dataset(tmp_path, options=ReadOptions(numeric="n")).description["numeric"]
