import numpy as np
import pytest

from trainalgo.data import DataError
from trainalgo.data.copies import digests_of, repeats_by_nature, row_digests, unseen_rows
from trainalgo.data.splitting import split_rows

SHARES = {"validation": 0.1, "test": 0.2, "seed": 3}


def test_keys_that_all_differ_change_nothing():
    strata = np.arange(200) % 3
    plain = split_rows(200, strata=strata, **SHARES)
    keyed = split_rows(200, strata=strata, copies=digests_of(map(str, range(200))), **SHARES)
    assert list(plain) == list(keyed)
    assert all(np.array_equal(plain[name], keyed[name]) for name in plain)


def test_copies_stay_together_and_classes_in_proportion():
    keys = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 3))
    parts = split_rows(300, strata=keys < 20, copies=keys, **SHARES)
    assert [len(set(keys[rows])) for rows in parts.values()] == [70, 10, 20]
    assert [len(rows) for rows in parts.values()] == [210, 30, 60]
    assert [(keys[rows] < 20).mean() for rows in parts.values()] == [0.2, 0.2, 0.2]


def test_a_row_with_very_many_copies_is_never_held_out():
    keys = np.maximum(np.arange(150), 99)
    for seed in range(20):
        parts = split_rows(150, copies=keys, validation=0.3, test=0.3, seed=seed)
        assert set(range(100)) <= set(parts["train"])


def test_too_few_different_rows_are_named_as_the_cause():
    with pytest.raises(DataError, match="Only 2 of the 40 rows differ"):
        split_rows(40, copies=np.arange(40) % 2, **SHARES)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
def test_row_digests_agree_with_numpy_on_which_rows_are_equal(dtype):
    rows = np.random.default_rng(0).integers(0, 2, (3000, 3, 3)).astype(dtype)
    expected = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
    digests = row_digests(rows)
    assert len(set(digests)) == len(set(zip(digests, expected, strict=True))) == expected.max() + 1


def test_zeros_and_gaps_of_either_sign_are_equal():
    assert len(set(row_digests(np.array([[0.0, np.nan], [-0.0, -np.nan]])))) == 1


def test_held_out_copies_are_dropped():
    keys = {"test": np.array([1, 5, 7]), "train": np.array([1, 2]), "validation": np.array([2, 5])}
    kept = unseen_rows(keys, notes := [])
    assert {name: rows.tolist() for name, rows in kept.items()} == {
        "train": [0, 1],
        "validation": [1],
        "test": [2],
    }
    assert "2 of the 3 test rows" in notes[1]
    with pytest.raises(DataError, match="Every test image is a copy"):
        unseen_rows({"train": keys["train"], "test": keys["train"]}, [], "image")


@pytest.mark.parametrize(
    ("levels", "times", "natural"),
    [
        ((2, 3, 4), 1, True),
        ((10, 10, 10, 10), 1, True),
        ((40,), 1, True),
        ((2,) * 20, 3, False),
        ((10,) * 6, 2, False),
        ((10**6, 2), 3, False),
    ],
)
def test_chance_tells_natural_repeats_from_copies(levels, times, natural):
    rows = np.random.default_rng(0).integers(0, levels, (600, len(levels))).astype(float)
    rows = np.tile(rows, (times, 1))
    assert repeats_by_nature(row_digests(rows), rows.T) == natural
