"""Series as people keep them: long and wide tables, the UCR archive's files and relational ARFF."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reader_support import read_new
from support import ROOT

from trainalgo.data import (
    DataError,
    ReadOptions,
    SequenceOptions,
    SequencePreprocessing,
    load_dataset,
    load_sequences,
)

UNITS, STEPS = 20, 6
VALUES = np.random.default_rng(0).normal(size=(UNITS, STEPS, 2)).round(3)
LABELS = np.array(["slow", "fast"] * 10)
NAMES = [f"u{unit:02}" for unit in range(UNITS)]
LONG = pd.DataFrame(
    {
        "unit": np.repeat(NAMES, STEPS),
        "step": np.tile(range(STEPS), UNITS),
        "speed": VALUES[..., 0].ravel(),
        "load": VALUES[..., 1].ravel(),
        "kind": np.repeat(LABELS, STEPS),
    }
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(frame, name="t.csv", **how):
    Path(name).parent.mkdir(exist_ok=True)
    frame.to_csv(name, index=False, **how)
    return name


def load(path, *more, **options):
    options = {"validation_share": 0, "test_share": 0} | options
    return load_sequences(path, *more, options=SequenceOptions(**options))


def raw(data, features=None):
    features = data["train"]["features"] if features is None else features
    return features * data.preprocessing.scale + data.preprocessing.mean


def assert_holds(data, values=VALUES, labels=LABELS):
    np.testing.assert_allclose(raw(data), values, atol=1e-5)
    assert [data.classes[number] for number in data["train"]["target"]] == list(labels)
    assert set(data["train"]) == {"features", "target"}


def units_of(data):
    """Which series each split has, told by their first values."""
    first = {name: raw(data, data[name]["features"])[:, :1, 0] for name in data}
    return {name: np.abs(v - VALUES[:, 0, 0]).argmin(1).tolist() for name, v in first.items()}


HOURS = pd.Timestamp("2024-02-28 21:00") + pd.to_timedelta(LONG["step"], "h")
LONG_FORMS = {
    "as it is": LONG,
    "by step": LONG.sort_values(["step", "unit"]),
    "newest first": LONG.sort_values(["unit", "step"], ascending=[True, False]),
    "other columns first": LONG[["kind", "step", "speed", "load", "unit"]],
    "dates": LONG.assign(step=HOURS).rename(columns={"step": "seen"}),
    "numbered units": LONG.assign(unit=np.repeat(range(UNITS), STEPS)),
    "no steps": LONG.drop(columns="step"),
    "a row number": LONG.assign(id=range(len(LONG))),
    "a repeated row": pd.concat([LONG, LONG[7:8]]),
    "the label once": LONG.assign(kind=LONG["kind"].where(LONG["step"] == 0)),
    "two names": LONG.drop(columns="unit").assign(
        subject=np.repeat(range(5), 4 * STEPS), trial=np.tile(np.repeat(range(4), STEPS), 5)
    ),
    "numbered channels": LONG.rename(columns={"speed": "sensor_1", "load": "sensor_2"}),
}


@pytest.mark.parametrize("form", LONG_FORMS)
def test_a_long_table_has_a_series_for_each_unit(form):
    assert_holds(load(save(LONG_FORMS[form])))


TIDY = LONG.melt(["unit", "step", "kind"], var_name="sensor")[
    ["unit", "step", "sensor", "value", "kind"]
]


@pytest.mark.parametrize("order", [["sensor", "unit", "step"], ["unit", "step", "sensor"]])
def test_a_column_may_name_the_channel_of_each_row(order):
    assert_holds(load(save(TIDY.sort_values(order))), VALUES[..., ::-1])  # load, then speed


def test_new_rows_must_name_each_channel():
    fitted = load(save(TIDY)).preprocessing
    with pytest.raises(DataError, match="'sensor' never names 'load'"):
        read_new(save(TIDY[: len(LONG)], "new.csv"), fitted, ReadOptions(), [])


def test_the_trials_of_a_subject_with_one_label_stay_together():
    number = np.repeat(range(UNITS), STEPS)
    frame = LONG.drop(columns="unit").assign(
        subject=number // 2, trial=number % 2, kind=LABELS[number // 2]
    )
    drawn = units_of(load(save(frame), None, "kind", validation_share=0.1, test_share=0.2))
    assert [len({unit // 2 for unit in units}) for units in drawn.values()] == [7, 1, 2]


def test_a_long_table_in_other_formats():
    assert_holds(load(save(LONG, sep=";", decimal=",", encoding="utf-16")))
    LONG.to_parquet("t.parquet")
    assert_holds(load("t.parquet"))
    LONG.to_json("t.jsonl", orient="records", lines=True)
    assert_holds(load("t.jsonl"))


def test_flags_name_the_layout():
    frame = LONG.set_axis(["a", "b", "c", "d", "e"], axis="columns")[::-1]
    data = load(save(frame), series_by="a", step_by="b", channels="d")
    assert_holds(data, VALUES[::-1, :, 1:], LABELS[::-1])


def test_uneven_steps_become_timesteps_or_a_channel():
    path = save(LONG.assign(step=np.tile([0, 2, 4, 6, 7, 15], UNITS)))
    gaps = [1, 1, 1, 1, 0.5, 4]
    assert load(path)["train"]["timesteps"][0].tolist() == gaps
    features = load_sequences(path, gaps="channel")["train"]["features"]
    np.testing.assert_allclose(features[0, :, 2], np.log(gaps), atol=1e-6)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (LONG.assign(kind=["fast", *LONG["kind"][1:]]), "same throughout a series.* lines 2, 3"),
        (pd.concat([LONG, LONG[:1].assign(load=9)]), "different values for one time.* 2, 122"),
        (LONG.assign(load=["high", *LONG["load"][1:]]), "'high' on line 2"),
        (LONG.assign(unit=["", *LONG["unit"][1:]]), "tells the series apart.* line 2"),
    ],
)
def test_a_faulty_long_table_is_refused_by_line(frame, message):
    with pytest.raises(DataError, match=message):
        load(save(frame), None, "kind")


@pytest.mark.parametrize(
    "names",
    [
        [f"t{step}" for step in range(7, 13)],
        [f"week {step}" for step in range(STEPS)],
        ["Apr", "May", "Jun", "Jul", "Aug", "Sep"],
        [f"2024-01-{day}" for day in range(10, 16)],
    ],
)
def test_a_wide_table_has_a_series_in_each_row(names):
    frame = pd.DataFrame(VALUES[..., 0], columns=names).assign(kind=LABELS)
    frame.insert(0, "id", NAMES)
    assert_holds(load(save(frame)), VALUES[..., :1])


def wide():
    columns = {f"{n}_{t + 8}": VALUES[:, t, c] for c, n in enumerate("xy") for t in range(STEPS)}
    return pd.DataFrame({"id": NAMES, **dict(sorted(columns.items())), "kind": LABELS})


def test_a_wide_table_of_two_channels_whose_columns_were_sorted_as_text():
    assert_holds(load(save(wide())))


@pytest.mark.parametrize(("suffix", "separator"), [("tsv", "\t"), ("txt", " "), ("csv", ",")])
def test_a_folder_of_the_ucr_archive(suffix, separator):
    values, labels = VALUES[..., 0].copy(), np.tile([-1, 1], 10)
    values[3, 4:] = np.nan
    frame = pd.DataFrame(values)
    frame.insert(0, "label", labels)
    for split, rows in ("TRAIN", frame[:14]), ("TEST", frame[14:]):
        save(rows, f"Toy/Toy_{split}.{suffix}", sep=separator, header=False, na_rep="NaN")
    Path("Toy/README.md").write_text("About")
    data = load("Toy")
    assert data.classes == ("-1", "1") and data["test"]["target"].tolist() == [0, 1] * 3
    assert data["train"]["lengths"][2:5].tolist() == [6, 4, 6]
    np.testing.assert_allclose(raw(data, data["test"]["features"])[..., 0], values[14:], atol=1e-5)


def test_flat_and_relational_arff():
    steps = [f"@attribute att{step} numeric" for step in range(STEPS)]
    end = ["@attribute target {slow,fast}", "@data"]
    rows = [[",".join(map(str, channel)) for channel in series.T] for series in VALUES]
    flat = [f"{row[0]},{label}" for row, label in zip(rows, LABELS, strict=True)]
    Path("flat.arff").write_text("\n".join(["@relation r", *steps, *end, *flat]))
    assert_holds(load("flat.arff"), VALUES[..., :1])
    nested = [f"'{a}\\n{b}',{label}" for (a, b), label in zip(rows, LABELS, strict=True)]
    header = ["% about", "@relation r", "@attribute bag relational", *steps, "@end bag", *end]
    Path("nested.arff").write_text("\n".join([*header, *nested]))
    assert_holds(load("nested.arff"))
    Path("mac.arff").write_bytes("\r".join([*header, *nested]).encode("utf-16"))
    assert_holds(load("mac.arff"))
    with pytest.raises(DataError, match="use train-sequence"):
        load_dataset("nested.arff")
    Path("nested.arff").write_text("\n".join([*header, *nested, "'1,2\\n3',slow"]))
    with pytest.raises(DataError, match="line 33 has channels that differ"):
        load("nested.arff")


def test_units_groups_times_and_copies_decide_the_splits():
    shares = {"validation_share": 0.1, "test_share": 0.2}
    number = np.repeat(range(UNITS), STEPS)
    days = pd.date_range("2024-01-01", periods=UNITS)[number * 7 % UNITS]
    path = save(LONG.assign(site=number // 2, started=days))
    drawn = units_of(load(path, None, "kind", **shares))
    assert sorted(np.concatenate(list(drawn.values()))) == list(range(UNITS))
    grouped = units_of(load(path, None, "kind", group_by="site", **shares))
    assert [len({unit // 2 for unit in units}) for units in grouped.values()] == [7, 1, 2]
    timed = units_of(load(path, None, "kind", time_by="started", **shares))
    assert sorted(unit * 7 % UNITS for unit in timed["test"]) == [16, 17, 18, 19]
    twice = save(pd.concat([LONG, LONG.assign(unit=LONG["unit"] + "b")]))
    assert [len(set(units)) for units in units_of(load(twice, **shares)).values()] == [14, 2, 4]


@pytest.mark.parametrize("table", [LONG, TIDY, wide()])
def test_new_series_are_read_as_in_training(table):
    data = load(save(table))
    fitted = SequencePreprocessing.from_dict(json.loads(json.dumps(data.preprocessing.to_dict())))
    new = table[table.columns[::-1]].drop(columns="kind").rename(columns=str.upper)
    rows = read_new(save(new, "new.csv"), fitted, ReadOptions(), [])
    np.testing.assert_array_equal(rows.inputs["features"], data["train"]["features"])
    assert [names.tolist() for names in rows.identifiers.values()] == [NAMES]


def test_a_channel_in_other_units_or_at_another_rate_is_refused():
    fitted = load(save(LONG)).preprocessing
    for change, cause in ({"load": LONG["load"] * 1e3}, "'load'"), ({"step": HOURS}, "rose by 1"):
        path = save(LONG.assign(**change), "new.csv")
        with pytest.raises(DataError, match=f"{cause}.*--extrapolate"):
            read_new(path, fitted, ReadOptions(), [])
        rows = read_new(path, fitted, ReadOptions(extrapolate=True), [])
        assert rows.inputs["features"].shape == VALUES.shape


def test_a_stored_preprocessing_of_format_2_encodes_as_it_did():
    stored = ROOT / "tests/fixtures/sequence-preprocessing-2"
    fitted = SequencePreprocessing.from_dict(json.loads((stored / "fitted.json").read_text()))
    rows = read_new(str(stored / "long.csv"), fitted, ReadOptions(), [])
    # Readings of mean 4 and deviation 2, and then the logarithm of each gap over the median.
    expected = [[[-1, 0], [-1, 0], [1, np.log(3)]], [[1, 0], [1, 0], [-1, 0]]]
    np.testing.assert_allclose(rows.inputs["features"], expected, atol=1e-6)
