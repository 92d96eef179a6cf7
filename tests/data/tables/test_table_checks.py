"""Splits, leaks, labels and awkward values."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from trainalgo.algos.tasks.guessing import against_guessing
from trainalgo.data import DataError, Dataset, ReadOptions, TablePreprocessing, load_dataset
from trainalgo.data.splitting import split_by_group, split_by_time
from trainalgo.scripts import train_supervised

N = 400
RANDOM = np.random.default_rng(0)
X, NOISE, LUCK = RANDOM.normal(size=N), RANDOM.normal(size=N), RANDOM.random(N)
Y = np.where(X + NOISE > 0, "gone", "stays")


def load(columns, test=None, **options):
    data = load_dataset(pd.DataFrame(columns), test, "y", options=ReadOptions(**options))
    return data, "\n".join(data.notes)


def rows_of(data):
    return {name: data[name]["target"].astype(int) for name in data}


def test_groups_stay_together_and_are_no_feature():
    patient = RANDOM.integers(40, size=N)
    columns = {"patient": patient, "x": X, "y": np.arange(N)}
    data, notes = load(columns, group_by="Patient")
    groups = [set(patient[rows]) for rows in rows_of(data).values()]
    assert sum(map(len, groups)) == 40 and abs(data.rows("test") - 60) <= 8
    assert data.description["ignored"] == ["patient"] and "groups of 'patient'" in notes
    assert not load(columns, group_by="patient", categorical="patient")[0].description["ignored"]
    test = pd.DataFrame({"patient": [*patient[:7], 40, 41], "x": NOISE[:9], "y": range(9)})
    data, notes = load(columns, test, group_by="patient")
    assert "7 rows in groups that the training file has too" in notes
    assert rows_of(data)["test"].tolist() == [7, 8]
    with pytest.raises(DataError, match="All its rows are in groups"):
        load(columns, test[:7], group_by="patient")


@pytest.mark.parametrize("seed", range(5))
def test_every_class_keeps_a_group_and_every_split_gets_one(seed):
    groups = np.repeat(range(5), [500, 20, 20, 20, 1])
    parts = split_by_group(groups, validation=0.1, test=0.3, seed=seed, strata=groups // 4)
    assert 4 in groups[parts["train"]] and all(map(len, parts.values()))
    assert sorted(np.concatenate(list(parts.values()))) == list(range(len(groups)))


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%Y-%m", "%Y%m%d"])
def test_the_latest_rows_are_the_test(form):
    order = RANDOM.permutation(100)
    days = pd.date_range("2010-01-31", periods=100, freq="ME")[order].strftime(form)
    columns = {"day": days, "x": X[:100], "y": order}
    data, notes = load(columns, time_by="day")
    assert sorted(rows_of(data)["test"]) == list(range(85, 100))
    assert sorted(rows_of(data)["validation"]) == list(range(75, 85))
    assert f"to {days[order.argmax()]}." in notes
    data, notes = load(columns, pd.DataFrame(columns | {"x": NOISE[:100]}), time_by="day")
    assert "99 rows from before the end" in notes and rows_of(data)["test"].tolist() == [99]


def test_equal_times_stay_together_and_unknown_ones_train():
    parts = split_by_time(np.array([3, 3, 3, np.nan, 1, 2, 2]), validation=0.1, test=0.1)
    assert [rows.tolist() for rows in parts.values()] == [[3, 4], [5, 6], [0, 1, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "x", "time_by": "x"}, "give one"),
        ({"group_by": "sit"}, "--group-by 'sit' is not a column"),
        ({"group_by": "site"}, "too few groups"),
        ({"time_by": "site"}, "--time-by needs dates or numbers"),
        ({"time_by": "year"}, "too few different times"),
    ],
)
def test_impossible_splits(options, message):
    with pytest.raises(DataError, match=message):
        load({"x": X, "site": ["a", "b"] * 200, "year": 2024, "y": Y}, **options)


LEAKS = {
    "a sparse copy": (np.where(LUCK < 0.03, Y, None), Y, "holds the label itself"),
    "other words": (np.where(Y == "gone", "closed", "open"), Y, "tells the class"),
    "a threshold": (X + NOISE, Y, "tells the class"),
    "a sparse code": (np.where(LUCK < 0.2, Y == "gone", np.nan), Y, "filled rows"),
    "filled for some": (np.where((Y == "gone") & (LUCK < 0.3), X, np.nan), Y, "target is 'gone'"),
    "another unit": (np.exp(NOISE), NOISE, "rank correlation is 1.000"),
}


@pytest.mark.parametrize("case", LEAKS)
def test_a_column_that_gives_the_target_away(case):
    leak, y, reason = LEAKS[case]
    data, notes = load({"x": X, "a leak": leak, "y": y})
    restates = case in ("a sparse copy", "filled for some")
    assert reason in notes and data.description["ignored"] == ["a leak"] * restates
    if restates:  # it is left out, unless it is asked for
        kind = "categorical" if case == "a sparse copy" else "numeric"
        data, notes = load({"x": X, "a leak": leak, "y": y}, **{kind: "a leak"})
    assert notes.count("Warning") == 1 and '--ignore "a leak"' in notes
    assert "a leak" in data.preprocessing.column_slices
    assert "Warning" not in load({"x": X, "a leak": leak, "y": y}, ignore="a leak")[1]


@pytest.mark.parametrize("share", [0.5, 0.03])
def test_sparse_noise_and_a_strong_column_are_no_leaks(share):
    random = np.random.default_rng(1)
    y = np.where(np.quantile(X, 1 - share) < X + NOISE / 2, "yes", "no")
    columns = {
        f"c{i}": np.where(random.random(N) < i / 200, random.choice(["yes", "no"], N), None)
        for i in range(1, 30)
    }
    notes = load({"x": X, **columns, "y": y})[1]
    assert "Warning" not in notes
    assert share < 0.5 or "The strongest single column is 'x'" in notes


def test_a_class_or_category_spelt_like_a_missing_value():
    columns = {"home": ["NA", "", "DE"] * 10, "x": [*X[:29], "NA"], "y": ["NA", "EU", "None"] * 10}
    data, notes = load(columns)
    assert data.classes == ("EU", "None") and "--not-missing NA" in notes
    with pytest.raises(DataError, match=r"only 'EU'.*--not-missing NA"):
        load({"x": X, "y": ["NA", "EU"] * 200})
    data, _ = load(columns, pd.DataFrame(columns | {"x": NOISE[:30]}), not_missing="NA")
    assert data.classes == ("EU", "NA", "None") and data.description["numeric"] == ["x"]
    assert data["test"]["target"].tolist() == [1, 0, 2] * 10
    restored = TablePreprocessing.from_dict(data.preprocessing.to_dict())
    assert restored.transform(pd.DataFrame(columns), notes=[])[:3, :3].argmax(1).tolist() == [
        2,
        0,
        1,
    ]
    assert load_dataset(pd.DataFrame(columns), preprocessing=restored).classes == data.classes

    doses = {"x": X[:40], "y": ["0.5", "1.5", "2.5", "None"] * 10}
    assert "--not-missing None" in load(doses)[1]
    assert load(doses, not_missing="none")[0].classes == ("0.5", "1.5", "2.5", "None")


def test_spellings_of_true_and_false_match():
    clean = {"a": ["yes", "no"] * 12, "b": [1, 0, 0] * 8, "y": ["no", "no", "yes", "yes"] * 6}
    other = {"a": ["TRUE", "F"] * 12, "b": ["true", "no", "N"] * 8, "y": [0, 0, 1, 1] * 6}
    expected = load(clean, pd.DataFrame(clean)[:12])[0]["test"]
    mixed = clean | {"a": ["Y", "false", *clean["a"][2:]], "y": ["N", *clean["y"][1:]]}
    for training, test in (clean, other), (mixed, clean):
        found = load(training, pd.DataFrame(test)[:12])[0]["test"]
        assert all((found[key] == expected[key]).all() for key in expected)
    codes = TablePreprocessing.fit(pd.DataFrame({"code": list("TFNY" * 3)}))
    assert codes.width == 4


def test_a_header_of_numbers(tmp_path):
    path = tmp_path / "t.csv"
    body = "".join(f"{i % 7}.5,{i % 5},{i % 2}\n" for i in range(30))
    path.write_text("2019,2020,2021\n" + body)
    with pytest.raises(DataError, match=r"line 1 \('2019'.*--header yes"):
        load_dataset(path)
    (test := tmp_path / "test.csv").write_text(path.read_text().replace(".5", ".25"))
    data = load_dataset(path, test, "2021")
    assert data.description["numeric"] == ["2019", "2020"] and data.rows("test") == 30
    path.write_text(
        "2019,2020,2021\n" + "".join(f"{i * i},{i**3},{999 * i}\n" for i in range(1, 30))
    )
    with pytest.raises(DataError, match="--header yes"):
        load_dataset(path)
    path.write_text("3,1,0\n" + body)
    assert "Line 1 ('3', '1', '0') is read as data" in load_dataset(path).notes[0]


def test_a_test_share_beside_a_test_table_is_reported():
    columns, test = {"x": X, "y": Y}, pd.DataFrame({"x": NOISE, "y": Y})
    assert "--test-share has no effect" in load(columns, test, test_share=0.3)[1]
    assert "--test-share" not in load(columns, test)[1]


def test_flags_keep_identifiers_and_free_text():
    columns = {"id": range(N), "text": [f"one two {i}" for i in range(N)], "x": X, "y": Y}
    assert load(columns)[0].description["ignored"] == ["id", "text"]
    assert load(columns, numeric="id", categorical="text")[0].description["ignored"] == []


def test_a_far_out_target_and_too_many_classes(monkeypatch):
    assert "target has '999999.0' on row 0" in load({"x": X, "y": [999999, *NOISE[1:]]})[1]
    monkeypatch.setattr("trainalgo.data.labels.MAX_CLASSES", 30)
    with pytest.raises(DataError, match="limit is 30 classes"):
        load({"x": X, "y": [f"k{i % 31}" for i in range(N)]})


@pytest.mark.slow
def test_outliers_a_rare_class_and_a_huge_category_train_in_little_memory(tmp_path):
    rows, random = 300_000, np.random.default_rng(0)
    x = random.normal(size=rows)
    y = np.where(x > 0, "up", "down")
    x[:4], y[4:6] = [np.inf, -np.inf, 1e300, -1e30], "rare"
    shop = [f"s{i % 100_000}" for i in range(rows)]
    pd.DataFrame({"x": x, "shop": shop, "y": y}).to_parquet(path := tmp_path / "t.parquet")
    tracemalloc.start()
    data = load_dataset(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.description["categorical"] == ["shop"] and data.preprocessing.width < 170
    assert peak < 600e6 and 1 in data["train"]["target"]
    flags = ["--steps", "200", "--model-args", "hidden=16", "--eval-batch-size", "8192"]
    train_supervised.main(["--data", str(path), "--logdir", str(tmp_path / "run"), *flags])
    assert json.loads((tmp_path / "run/summary.json").read_bytes())["test"]["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("metrics", "verdict"),
    [
        ({"accuracy": np.float32(0.8)}, "no better than always predicting the majority class, 'b'"),
        ({"accuracy": 0.82, "roc_auc": 0.9}, "hardly better"),
        ({"accuracy": 0.9}, None),
        ({"r2": -0.01}, "no better than always predicting the mean"),
        ({"r2": 0.3}, None),
        ({"fg_ari": 0.0}, None),
    ],
)
def test_the_script_says_when_guessing_is_as_good(metrics, verdict):
    rows = X[:100, None], ["a"] * 20 + ["b"] * 80
    for extra in {}, {"confusion_matrix": {"test": np.array([[0, 20], [0, 80]])}}:
        found = against_guessing(Dataset(rows, test=rows), {"test": metrics, **extra})
        assert found is None if verdict is None else verdict in found
