"""What float32 may round, and what it must not."""

import numpy as np
import pytest

from trainalgo.data import DataError
from trainalgo.data.narrowing import check_narrowing

RANDOM = np.random.default_rng(0)
START = 1.7e9 + RANDOM.uniform(0, 3e8, 20_000)
NORMAL = RANDOM.normal(size=(20_000, 5))

LOSSY = {
    "two arrays": {"start": START, "end": START + 30},
    "two columns": {"features": np.column_stack([NORMAL, START, START + 600])},
    "one row": {"features": np.array([[1.7e9, 1.7e9 + 30]])},
    "a log": {"time": 1.7e9 + 60.0 * np.arange(100_000)},
    "series": {"timesteps": START[:, None] + np.arange(50)},
    "days": {"features": 2_459_000.5 + RANDOM.uniform(0, 5, (500, 1))},
}
ORDINARY = {
    "normal": NORMAL,
    "revenues": RANDOM.lognormal(20, 1, (20_000, 50)),
    "round sums": 1e6 * RANDOM.integers(20, 900, (20_000, 3)).astype(float),
    "latitudes": 40.7 + 0.03 * NORMAL,
    "dates": 86_400.0 * RANDOM.integers(19_000, 20_000, (20_000, 2)),
    "a grid": np.linspace(0, 1, 5_000_000),
    "shares that sum to one": RANDOM.dirichlet(np.ones(9), 5000).sum(1),
    "saturated": 1 / (1 + np.exp(-100 * abs(NORMAL))),
    "one value computed twice": np.column_stack([START, START / 3 * 3])[:200],
}


@pytest.mark.parametrize("name", LOSSY)
def test_lost_differences_are_refused_by_name(name):
    with pytest.raises(DataError, match=rf"'{next(iter(LOSSY[name]))}' has values such as"):
        check_narrowing(LOSSY[name])


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_passes(name):
    assert check_narrowing({"features": ORDINARY[name]}) is None
