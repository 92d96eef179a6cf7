"""ListOps and parity, against plain evaluators."""

import statistics

import numpy as np
import pytest
from reader_support import read_new

from trainalgo.data import DataError, ReadOptions, SequenceOptions, load_sequences
from trainalgo.data.tokens import PAD, START

WORDS = [*"....0123456789", "[MIN", "[MAX", "[MED", "[SM", "]"]
OPERATORS = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(statistics.median(values)),
    "[SM": lambda values: sum(values) % 10,
}


def evaluate(words):
    stack = [[]]
    for word in words:
        if word in OPERATORS:
            stack.append([word])
            assert len(stack) <= 10
        elif word == "]":
            operator, *values = stack.pop()
            assert 2 <= len(values) <= 10
            stack[-1].append(OPERATORS[operator](values))
        else:
            stack[-1].append(int(word))
    ((value,),) = stack
    return value


@pytest.mark.parametrize(("length", "examples"), [(5, 50), (128, 1000), (2000, 20)])
def test_listops_targets_are_the_values_of_the_expressions(length, examples):
    data = load_sequences("listops", options=SequenceOptions(length=length, examples=examples))
    train = data["train"]
    assert train["features"].shape == (examples, length)
    assert train["lengths"].min() > length // 4 + 1
    expressions = []
    for row, end, target in zip(train["features"], train["lengths"], train["target"], strict=True):
        assert row[0] == START and (row[end:] == PAD).all()
        expressions.append([WORDS[token] for token in row[1:end]])
        assert evaluate(expressions[-1]) == target
    again = data.preprocessing.transform([" ".join(words) for words in expressions])
    np.testing.assert_array_equal(again["features"], train["features"])


def test_parity_counts_the_plus_ones():
    data = load_sequences("parity")
    assert [data.rows(name) for name in data] == [64_000, 6_400, 6_400]
    test = data["test"]
    assert set(test) == {"features", "target"}
    values = test["features"][:200] - 1
    assert [row.count(1) % 2 for row in values.tolist()] == test["target"][:200].tolist()
    np.testing.assert_allclose(np.bincount(test["features"].ravel()) / 204_800, 1 / 3, atol=0.01)
    assert (data.preprocessing.transform(values)["features"] == test["features"][:200]).all()
    assert (data.preprocessing.vocabulary, data.preprocessing.special_tokens) == (3, 0)
    inputs, _, labels, _ = read_new("parity", data.preprocessing, ReadOptions(), [])
    assert (inputs["features"] == test["features"]).all()
    assert labels.tolist() == list(map(str, test["target"]))


@pytest.mark.parametrize("name", ["listops", "parity"])
def test_the_seed_decides_and_splits_are_drawn_apart(name):
    options = SequenceOptions(examples=20, length=32)
    first, same, other = (load_sequences(name, seed=s, options=options) for s in (1, 1, 2))
    assert (first["train"]["features"] == same["train"]["features"]).all()
    rows = [row.tobytes() for d in (first, other) for split in d for row in d[split]["features"]]
    assert len(set(rows)) == len(rows) == 48


def test_expressions_are_read_from_a_file(tmp_path):
    fitted = load_sequences("listops", options=SequenceOptions(examples=1, length=8)).preprocessing
    path = tmp_path / "new.tsv"
    path.write_text("Source\tTarget\n( ( ( [MAX 2 ) 9 ) ] )\t9\n[SM 1 1]\n")
    inputs, _, labels, _ = read_new(str(path), fitted, ReadOptions(), [])
    assert [WORDS[token] for token in inputs["features"][0, 1:5]] == ["[MAX", "2", "9", "]"]
    assert labels.tolist() == ["9", ""]
    path.write_text("[MAX 1 2 ]\n[MAX 12 3 ]\n")
    with pytest.raises(DataError, match=r"line 2 .* '12' is not a ListOps symbol"):
        read_new(str(path), fitted, ReadOptions(), [])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"length": 4}, "at least 5"),
        ({"length": 9000}, "up to 8,192"),
        ({"examples": 10**9}, "held in memory"),
        ({"test_share": 0.3}, "--test-share is for"),
    ],
)
def test_impossible_requests_are_refused(given, message):
    with pytest.raises(DataError, match=message):
        load_sequences("listops", options=SequenceOptions(**given))
