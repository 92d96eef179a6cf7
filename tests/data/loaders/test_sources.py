"""Functions and lists as splits: their batches, columns and digests, with no algorithm."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_same

from trainalgo.data import DataError, Dataset
from trainalgo.data.loaders import streams

X = np.random.default_rng(0).normal(size=(70, 4)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5, 0])


def in_batches(*arrays, size=10):
    return (tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size))


def order(epoch):
    return np.random.default_rng(epoch).permutation(len(X))


def shuffled(epoch):
    return in_batches(X[order(epoch)], Y[order(epoch)])


def endless():
    return itertools.chain.from_iterable(map(shuffled, itertools.count()))


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    """As for a large source, of which the sample is only the start."""
    monkeypatch.setattr(streams, "SAMPLE_ROWS", 20)


def test_the_rows_that_fill_a_last_batch_are_drawn_evenly():
    stream = Dataset(lambda: in_batches(np.arange(34.0)))["train"]
    last = [list(stream.full_batches(8, index, 0))[-1]["features"] for index in range(400)]
    counts = np.bincount(np.concatenate(last).astype(int))
    assert counts[32:].tolist() == [400, 400]
    assert abs(counts[:32] - 400 * 6 / 32).max() < 30


def test_a_pass_has_one_digest_in_any_order_and_batches():
    def digest(source):
        return Dataset(source)["train"].pass_digest(most_rows=200)

    changed = np.where(np.arange(70) == 69, 0, Y)
    assert digest(shuffled) == digest(lambda: in_batches(X, Y, size=7))
    assert digest(shuffled) != digest(lambda: in_batches(X, changed))
    assert digest(shuffled) != digest(lambda: in_batches(X, Y[::-1]))
    assert digest(endless) is None


def test_a_function_of_the_wrong_kind_is_named():
    with pytest.raises(DataError, match=r"no argument but `epoch`.*'size'"):
        Dataset(lambda size: in_batches(X, Y, size=size))
    with pytest.raises(DataError, match="returned one batch"):
        Dataset(lambda: (X, Y))


def reusing_a_buffer():
    buffer = np.empty(4, np.float32)
    for x, y in zip(X, Y, strict=True):
        buffer[:] = x
        yield buffer, y


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (reusing_a_buffer, {}),
        (lambda: map(list, in_batches(X, Y)), {}),
        ([{"x": x.tolist(), "y": y, "note": "text"} for x, y in zip(X, Y, strict=True)], {}),
        (lambda: (({"pixels": x}, y) for x, y in in_batches(X, Y)), {}),
        (lambda: in_batches(Y, X[:, 0], X[:, 1:]), {"columns": {"features": [1, 2], "target": 0}}),
        (lambda: zip(X, Y[:, None], strict=True), {"batched": False}),
    ],
)
def test_forms_of_batches_and_examples(source, options):
    (found,) = Dataset(source, **options)["train"].batches(100)
    assert found.keys() == {"features", "target"}
    assert_same((found["features"], found["target"].ravel()), (X, Y))


def test_row_weights_are_kept_though_columns_does_not_list_them():
    rows = [{"a": X, "b": Y, "sample_weight": Y**2}]
    data = Dataset(lambda: rows, columns={"features": "a", "target": "b"})
    assert_same(data["train"].sample, {"features": X, "target": Y, "sample_weight": Y**2})


def test_nested_and_boxed_numbers_are_kept():
    def rows():
        for x, y in zip(X, Y, strict=True):
            yield {"x": x, "meta": {"w": y, "file": "a"}, "points": [{"at": y}, {"at": -y}]}

    data = Dataset(rows)
    (found,) = data["train"].batches(100)
    assert_same(found, {"features": X, "meta.w": Y, "points.at": np.stack([Y, -Y], 1)})
    assert "'meta.file'" in data.notes[0]
    boxed = Dataset(lambda: [{"x": X, "age": Y.astype(object)}])
    assert_close(boxed["train"].sample["age"], Y)
