import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from trainalgo.algos import ConfigError
from trainalgo.algos.pretext.corruption import Columns
from trainalgo.data import load_pool

KEY = jax.random.PRNGKey(0)
COLUMNS = Columns((1, 3, 1, 2, 1))
OWNER = np.repeat(np.arange(5), COLUMNS.widths)


def cells(rows):
    """A value tells its row and its feature."""
    return 100.0 * np.arange(rows)[:, None] + np.arange(8)


def test_a_share_of_zero_changes_nothing():
    x = cells(9)
    pool = (jnp.asarray(x),)
    for corrupt, extra in ((COLUMNS.swap, ()), (COLUMNS.hide, ()), (COLUMNS.redraw, pool)):
        noisy, mask = corrupt(KEY, x, 0.0, *extra)
        assert (noisy == x).all() and not mask.any()


def test_swapping_everything_permutes_each_column_on_its_own():
    x = cells(50)
    noisy, mask = COLUMNS.swap(KEY, x, 1.0)
    assert mask.all() and (np.sort(noisy, axis=0) == x).all()
    assert len(set((noisy[0] // 100).tolist())) > 2


@pytest.mark.parametrize("kind", ["swap", "redraw"])
def test_a_columns_features_come_from_one_row_and_stay_in_place(kind):
    x = cells(2000)
    extra = (jnp.asarray(x),) if kind == "redraw" else ()
    noisy, mask = map(np.asarray, getattr(COLUMNS, kind)(KEY, x, 0.4, *extra))
    assert (noisy % 100 == np.arange(8)).all()
    assert all(np.ptp(noisy[:, column == OWNER] // 100, axis=1).max() == 0 for column in range(5))
    assert (noisy == x)[~mask[:, OWNER]].all()
    np.testing.assert_allclose(mask.mean(0), 0.4, atol=0.04)


def test_cells_are_chosen_independently_and_donors_uniformly():
    mask = COLUMNS.hide(KEY, cells(20_000), 0.3)[1]
    np.testing.assert_allclose(np.corrcoef(mask.T), np.eye(5), atol=0.03)
    keys = jax.random.split(KEY, 4000)
    donors = jax.vmap(lambda key: COLUMNS.swap(key, cells(4), 1.0)[0][1, ::7] // 100)(keys)
    pairs = np.bincount((4 * donors[:, 0] + donors[:, 1]).astype(int), minlength=16)
    np.testing.assert_allclose(pairs / 4000, 1 / 16, atol=0.015)


def test_hiding_zeroes_whole_columns_of_any_shape():
    x = 1 + cells(30).reshape(30, 2, 4)
    hidden, mask = COLUMNS.hide(KEY, x, 0.5)
    assert (hidden == x * ~mask[:, OWNER].reshape(x.shape)).all()


@pytest.mark.parametrize(("count", "expected"), [(5, 3), (14, 8), (784, 470), (1, 0)])
def test_redrawing_takes_exactly_the_floor_from_the_pool(count, expected):
    redraw = jax.jit(Columns((1,) * count).redraw)
    noisy, mask = redraw(KEY, np.zeros((6, count)), 0.6, np.ones((3, count)))
    assert (mask.sum(1) == expected).all() and (noisy == mask).all()


def test_a_tables_category_stays_one_hot(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.normal(size=60), "colour": random.choice([*"rgb"], 60)})
    frame.to_csv(tmp_path / "shop.csv", index=False)
    data = load_pool(tmp_path / "shop.csv")
    columns = Columns.of(data)
    assert columns.widths == (1, 3)
    assert (columns.swap(KEY, data["train"]["features"], 0.5)[0][:, 1:].sum(1) == 1).all()


def test_widths_must_be_counts():
    with pytest.raises(ConfigError, match="number of features"):
        Columns((2, 0))
