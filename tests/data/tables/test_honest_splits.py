"""Copies, time order and groups in tables and shards: no split is scored on what another holds."""

import numpy as np
import pandas as pd
import pytest

from trainalgo.data import DataError, ReadOptions, load_dataset
from trainalgo.data.splitting import split_rows

ROWS = 200


@pytest.fixture(params=["csv", "shards"])
def load(request, tmp_path):
    """Loads frames through files. Their `y` numbers the rows, so a split can be read off it."""

    def save(frame, name):
        path = tmp_path / name
        if request.param == "csv":
            frame.to_csv(path, index=False)
            return path
        path.mkdir(exist_ok=True)
        for index, rows in enumerate(np.array_split(np.arange(len(frame)), 2)):
            frame.iloc[rows].to_parquet(path / f"part-{index}.parquet", index=False)
        return path

    def load(frame, test=None, seed=0, **options):
        paths = [
            None if part is None else save(part.assign(y=np.arange(len(part))), name)
            for name, part in (("first", frame), ("second", test))
        ]
        return load_dataset(*paths, "y", seed=seed, options=ReadOptions(**options))

    return load


def rows_of(data):
    return {name: np.asarray(data[name]["target"]).astype(int) for name in data}


def measurements(rows=ROWS, columns=3, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, columns)).round(4)
    return pd.DataFrame(values, columns=list("abc"[:columns]))


@pytest.mark.parametrize("form", ["exact", "one column", "named id", "serial number", "ignored"])
def test_copies_stay_in_one_split(load, form):
    case = np.random.default_rng(1).permutation(np.repeat(np.arange(60), 3))
    frame = measurements(60, 1 if form == "one column" else 3).iloc[case]
    shuffled = np.random.default_rng(2).permutation(180)
    extra = {"named id": "order_id", "serial number": "n", "ignored": "note"}.get(form)
    if extra:
        frame = frame.assign(**{extra: shuffled + 0.5 * (form == "ignored")})
    data = load(frame, ignore=["note"] * (form == "ignored"))
    cases = [set(case[rows]) for rows in rows_of(data).values()]
    assert [len(found) for found in cases] == [45, 6, 9] and len(set.union(*cases)) == 60
    assert "Found 120 repeated rows" in str(data.notes)
    groups = data.holdout.groups["train"]
    assert (
        len(set(zip(groups, case[rows_of(data)["train"]], strict=True))) == len(set(groups)) == 45
    )


def test_the_nearest_training_row_is_no_help_with_repeated_coin_flips():
    frame = measurements(600).assign(y=np.random.default_rng(1).choice(["no", "yes"], 600))
    data = load_dataset(pd.concat([frame] * 3, ignore_index=True))
    train, test = data["train"], data["test"]
    distances = ((test["features"][:, None] - train["features"]) ** 2).sum(-1)
    assert 0.35 < (train["target"][distances.argmin(1)] == test["target"]).mean() < 0.65


def test_copies_are_told_by_value_and_not_by_spelling(tmp_path):
    lines = [
        f"{a}{zero},{b},{city},{case}"
        for case, (a, b) in enumerate(measurements(60, 2).to_numpy())
        for zero, city in [("", ["Oslo", "Lima"][case % 2]), ("0", [" OSLO", "lima"][case % 2])]
    ]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,city,y", *lines]))
    data = load_dataset(tmp_path / "t.csv", options=ReadOptions(task="regression"))
    assert sum(len(set(rows)) for rows in rows_of(data).values()) == 60


@pytest.mark.parametrize("form", ["categories", "counts", "one follows from another"])
def test_a_table_of_few_values_repeats_by_nature(load, form):
    codes = np.random.default_rng(0).integers(4, size=(ROWS, 3))
    frame = pd.DataFrame(codes if form == "counts" else np.array(list("wxyz"))[codes])
    frame.columns = ["a", "b", "c"]
    if form == "one follows from another":
        frame["d"] = np.where(codes[:, 0] < 2, "north", "south")
    expected = split_rows(ROWS, validation=0.1, test=0.15, seed=0)
    np.testing.assert_equal(rows_of(load(frame)), expected)
    assert load(frame, frame[:50]).rows("test") == 50


@pytest.mark.parametrize("columns", [1, 3])
def test_rows_of_a_test_file_that_copy_training_rows_are_not_scored(load, columns):
    frame = measurements(columns=columns)
    test = pd.concat([frame[:30], measurements(10, columns, seed=5)])
    data = load(frame, test)
    assert rows_of(data)["test"].tolist() == list(range(30, 40))
    assert "30 of the 40 test rows" in str(data.notes)
    with pytest.raises(DataError, match="Every test row is a copy"):
        load(frame, frame[:30])


DAYS = pd.date_range("2021-01-13", periods=ROWS, freq="D")
MONTHS = pd.period_range("2001-01", periods=ROWS, freq="M")
IN_TIME_ORDER = {
    "dates": {"when": DAYS},
    "day first": {"when": DAYS.strftime("%d/%m/%Y")},
    "unix seconds": {"timestamp": DAYS.as_unit("s").astype(int)},
    "months": {"period": MONTHS.astype(str)},
    "quarters": {"period": pd.period_range("1970", periods=ROWS, freq="Q").astype(str)},
    "parts": {"Year": DAYS.year, "Month": DAYS.month, "Day": DAYS.day},
    "named months": {"Year": DAYS.year, "Month": DAYS.strftime("%b"), "Day": DAYS.day},
    "no day": {"yr": MONTHS.year - 2001, "mnth": MONTHS.month, "hr": np.arange(ROWS) * 7 % 24},
    "weekdays": {"year": MONTHS.year, "month": MONTHS.strftime("%B"), "day": DAYS.day_name()},
    "a second date": {"born": DAYS[np.random.default_rng(0).permutation(ROWS)], "when": DAYS},
}


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("form", IN_TIME_ORDER)
def test_a_file_in_time_order_is_held_out_by_time(load, form, newest_first):
    frame = measurements().assign(**IN_TIME_ORDER[form])
    data = load(frame[::-1] if newest_first else frame)
    ages = {n: sorted(ROWS - 1 - r if newest_first else r) for n, r in rows_of(data).items()}
    assert ages["test"] == list(range(170, 200)) and ages["validation"] == list(range(150, 170))
    assert "the latest are held out (--split random" in str(data.notes)
    assert data.holdout.times["train"].max() < data.holdout.times["test"].min()


def test_a_log_with_late_entries_is_held_out_by_time(load):
    hours = np.arange(ROWS) + np.random.default_rng(0).uniform(0, 4, ROWS)
    when = DAYS[0] + pd.to_timedelta(hours, "h").round("s")
    assert set(rows_of(load(measurements().assign(when=when)))["test"]) == set(
        hours.argsort()[170:]
    )


def test_the_note_gives_every_part_of_the_dates(load):
    notes = str(load(measurements().assign(**IN_TIME_ORDER["named months"])).notes)
    assert "'Year', 'Month', 'Day': train from 2021-Jan-13 to 2021-Jun-11;" in notes


def test_a_flag_or_a_shuffled_file_gives_another_split(load):
    frame = measurements().assign(when=DAYS, shop=np.arange(ROWS) % 20)
    drawn = split_rows(ROWS, validation=0.1, test=0.15, seed=0)
    np.testing.assert_equal(rows_of(load(frame, split="random")), drawn)
    np.testing.assert_equal(rows_of(load(frame.sample(frac=1, random_state=0))), drawn)
    assert len(set(rows_of(load(frame, group_by="shop"))["test"] % 20)) == 3


def test_a_stray_date_and_a_missing_one_leave_the_order(load):
    when = pd.Series(DAYS)
    when[20], when[190] = DAYS[5], pd.NaT
    rows = rows_of(load(measurements().assign(when=when)))
    assert rows["test"].min() == 169 and 190 in rows["train"]


def test_beside_a_test_file_the_latest_rows_are_the_validation(load):
    later = measurements(20, seed=1).assign(when=DAYS[:20] + pd.Timedelta(days=ROWS))
    rows = rows_of(load(measurements().assign(when=DAYS), later))
    assert rows["validation"].tolist() == list(range(180, 200)) and len(rows["test"]) == 20


def test_copies_in_another_group_are_not_scored(load):
    frame = pd.concat([measurements(), measurements()[:50]]).assign(shop=np.arange(250) // 5)
    data = load(frame, group_by="shop")
    cases = [set(rows % ROWS) for rows in rows_of(data).values()]
    assert sum(map(len, cases)) == ROWS and "Not scored" in str(data.notes)


@pytest.mark.parametrize("load", ["shards"], indirect=True)
def test_the_cache_of_shards_does_not_grow_with_the_seeds(load, cache):
    sizes = []
    for seed in range(6):
        load(measurements(2000), seed=seed)
        sizes.append(sum(f.stat().st_size for f in cache.parent.rglob("*") if f.is_file()))
    assert sizes[-1] < 1.05 * sizes[2] < 4 * sizes[0]
