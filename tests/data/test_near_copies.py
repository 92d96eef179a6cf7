"""Copies that look like chance or differ in a detail, and repeats that are no copies."""

import itertools

import numpy as np
import pandas as pd
import pytest

from trainalgo.data import Dataset, load_dataset
from trainalgo.data.copies import repeats_by_nature, row_digests
from trainalgo.data.splitting import split_rows

CASES = 240
RANDOM = np.random.default_rng(0)
ANSWERS = pd.DataFrame(RANDOM.integers(2, size=(CASES, 10))).add_prefix("q")
PEOPLE = pd.DataFrame(
    {"age": RANDOM.integers(20, 70, CASES), "town": RANDOM.choice([*"abcdefgh"], CASES)}
)
MEASURED = pd.DataFrame(RANDOM.normal(size=(CASES, 3)), columns=[*"abc"])
MONTHS = pd.date_range("2023-01-01", periods=12, freq="MS").strftime("%Y-%m-%d")


@pytest.fixture(params=["csv", "shards"])
def load(request, tmp_path):
    def load(*frames):
        """Each frame's index, which numbers the cases, is its target unless it has a `y`."""
        frame = pd.concat(frames)
        frame = frame if "y" in frame else frame.assign(y=frame.index + 0.5)
        if request.param == "csv":
            frame.to_csv(tmp_path / "t.csv", index=False)
            return load_dataset(tmp_path / "t.csv", target="y")
        (tmp_path / "t").mkdir()
        frame.to_parquet(tmp_path / "t" / "part-0.parquet", index=False)
        return load_dataset(tmp_path / "t", target="y")

    return load


def assert_apart(data):
    cases = [set(np.asarray(data[name]["target"]).tolist()) for name in data]
    assert len(cases) == 3 and sum(map(len, cases)) == len(set.union(*cases)) == CASES


COPIED = {
    "answers thrice": [ANSWERS] * 3,
    "people twice": [PEOPLE] * 2,
    "dated exports": [MEASURED.assign(saved=month) for month in MONTHS[:3]],
    "dated answers": [ANSWERS.assign(saved=month) for month in MONTHS[:3]],
    "a year of exports": [MEASURED.assign(saved=month) for month in MONTHS],
    "growing exports": [MEASURED[: 20 * (i + 1)].assign(saved=m) for i, m in enumerate(MONTHS)],
    "named exports": [
        MEASURED.assign(file=f, saved=m) for f, m in zip("xyz", MONTHS, strict=False)
    ],
    "float32": [MEASURED, MEASURED.astype("float32").astype("float64")],
    "float32 as text": [MEASURED, MEASURED.astype("float32").astype(str).astype(float)],
    "float32 of decimals": [MEASURED.round(3), MEASURED.round(3).astype("float32").astype(float)],
}


@pytest.mark.parametrize("form", COPIED)
def test_no_case_is_on_both_sides(load, form):
    assert_apart(load(*COPIED[form]))


@pytest.mark.parametrize("form", ["answers thrice", "float32"])
def test_nor_is_one_in_arrays(form):
    frame = pd.concat(COPIED[form])
    assert_apart(Dataset.from_arrays(frame.to_numpy(), frame.index + 0.5, test_share=0.15))


DESIGN = pd.DataFrame(list(itertools.product(range(4), repeat=3)), columns=[*"abc"])
NOT_COPIED = {
    "answers": [ANSWERS],
    "replicates": [DESIGN] * 3,
    "new outcomes": [MEASURED.assign(seen=month) for month in MONTHS[:3]],
}


@pytest.mark.parametrize("form", NOT_COPIED)
def test_rows_with_outcomes_of_their_own_are_drawn_at_random(load, form):
    frame = pd.concat(NOT_COPIED[form])
    data = load(frame.assign(y=np.arange(len(frame))))
    drawn = split_rows(len(frame), validation=0.1, test=0.15, seed=0)
    np.testing.assert_equal(np.asarray(data["test"]["target"]), drawn["test"])


def test_so_are_repeated_measurements_that_differ(load):
    visits = [(MEASURED + i / 100).assign(seen=MONTHS[i]) for i in range(3)]
    drawn = split_rows(3 * CASES, validation=0.1, test=0.15, seed=0)
    np.testing.assert_equal(
        np.asarray(load(*visits)["test"]["target"]), drawn["test"] % CASES + 0.5
    )


@pytest.mark.parametrize("rows", [100, 1000, 5000])
def test_independent_rows_never_look_stacked(rows):
    for seed in range(30):
        answers = np.random.default_rng(seed).random((rows, 9)) < [0.5, 0.3][seed % 2]
        assert repeats_by_nature(row_digests(answers), answers.T)
