import numpy as np
import pandas as pd
import pytest

from trainalgo.data import DataError, ReadOptions, load_dataset, load_pool


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [f"c{i}" for i in range(100)], "kind": ["a", "b"] * 20 + [""] * 60})
    frame["size"] = random.normal(size=100).round(3)
    frame["city"] = ["Oslo", "Lima"] * 45 + ["Rome"] * 10
    frame.to_csv("some.csv", index=False)
    return frame


def test_rows_without_a_target_are_the_pool_and_shape_the_preprocessing(frame):
    data = load_pool("some.csv", target="kind")
    assert {name: data.rows(name) for name in data} == {"train": 34, "test": 6, "unlabelled": 60}
    assert data.description["rows"] == 100 and "Skipped" not in " ".join(data.notes)
    assert data.preprocessing.columns[1].categories == ("lima", "oslo", "rome")
    assert (data["unlabelled"]["features"] == data.preprocessing.transform(frame[40:])).all()
    assert "unlabelled" not in load_dataset("some.csv", target="kind")


def test_test_rows_do_not_shape_it(frame):
    data = load_pool("some.csv", target="kind")
    encoded = data.preprocessing.transform(frame)[:, 0]
    tested = np.isin(encoded, data["test"]["features"][:, 0])
    assert tested.sum() == 6
    assert data.preprocessing.columns[0].centre == pytest.approx(frame["size"][~tested].median())


def test_a_second_file_joins_by_name_or_by_position(frame):
    more = pd.DataFrame({"CITY": ["Kyiv", "Oslo"] * 10, "Size": np.linspace(0, 1, 20)})
    more.to_csv("named.csv", index=False)
    data = load_pool("some.csv", target="kind", unlabelled="named.csv")
    assert data.description["ignored"] == ["id"]
    assert "kyiv" in data.preprocessing.columns[1].categories
    assert (data["unlabelled"]["features"][60:] == data.preprocessing.transform(more)).all()

    frame.drop(columns="kind").to_csv("bare.csv", index=False, header=False)
    data = load_pool("some.csv", target="kind", unlabelled="bare.csv")
    encoded = data.preprocessing.transform(frame)
    untested = encoded[~np.isin(encoded[:, 0], data["test"]["features"][:, 0])]
    assert (data["unlabelled"]["features"][60:] == untested).all()

    more[["CITY"]].assign(other=1).to_csv("lacking.csv", index=False)
    with pytest.raises(DataError, match=r"lacking.csv: The table lacks 1 column.*'size'"):
        load_pool("some.csv", target="kind", unlabelled="lacking.csv")


def test_without_a_target_every_column_is_a_feature_unless_one_is_needed(frame):
    data = load_pool("some.csv")
    assert list(data) == ["train"] and list(data["train"]) == ["features"]
    assert data.description["categorical"] == ["kind", "city"] and data.rows("train") == 100
    assert load_pool("some.csv", needs_target=True).preprocessing.target == "city"
    assert (
        load_pool("some.csv", frame.assign(size=frame["size"] + 0.0005)).preprocessing.target
        == "city"
    )


def test_a_validation_share_is_honoured_and_the_digits_take_no_second_file():
    assert "validation" in load_pool("some.csv", target="kind", options=ReadOptions())
    assert list(load_pool("digits")) == ["train", "test"]
    with pytest.raises(DataError, match="hide labels with --labels"):
        load_pool("digits", unlabelled="some.csv")


def test_test_rows_in_the_second_file_are_left_out_of_the_pool():
    data = load_pool("some.csv", target="kind", unlabelled="some.csv")
    assert data.rows("unlabelled") == 60 + 100 - 6
    assert not np.isin(data["test"]["features"][:, 0], data["unlabelled"]["features"][:, 0]).any()


def test_an_empty_target_is_no_feature(frame):
    frame.assign(kind="").to_csv("none.csv", index=False)
    data = load_pool("none.csv", target="kind")
    assert list(data["train"]) == ["features"] and data.preprocessing.target == "kind"
