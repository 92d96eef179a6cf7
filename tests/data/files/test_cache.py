import numpy as np

from trainalgo.data.files.cache import Cache

X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)


def test_a_cached_array_is_made_once_and_keeps_its_notes(tmp_path):
    def blocks(notes):
        yield from (X[:120], X[120:])
        notes.append("Made.")

    cache = Cache(tmp_path, "rows", "")
    for make in blocks, None:
        array, _, notes = cache.array("key", "x", np.float64, X.shape, make)
        np.testing.assert_array_equal(array, X.astype(np.float64), strict=True)
        assert notes == ["Made."]
