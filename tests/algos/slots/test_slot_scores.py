import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score

from trainalgo.algos import ConfigError, adjusted_rand_index, mean_iou
from trainalgo.algos.slots.scores import ari_of_counts

ari = jax.jit(adjusted_rand_index, static_argnames=("foreground", "per_frame"))


def noisy_labels(shape=(6, 3, 5, 7), slots=4):
    random = np.random.default_rng(0)
    true = random.choice([0, 1, 2, 3, 4, 255], shape).astype(np.uint8)
    predicted = np.where(
        random.random(shape) < 0.6, true % slots, random.integers(slots, size=shape)
    )
    return true, predicted, random.random(shape) < 0.8


@pytest.mark.parametrize("foreground", [False, True])
@pytest.mark.parametrize("per_frame", [False, True])
def test_ari_is_scikit_learns(foreground, per_frame):
    true, predicted, valid = noisy_labels()
    found = ari(true, predicted, valid, foreground=foreground, per_frame=per_frame)
    assert found.shape == true.shape[: 1 + per_frame]
    counted = valid & (true > 0) if foreground else valid
    for i in np.ndindex(found.shape):
        wanted = adjusted_rand_score(true[i][counted[i]], predicted[i][counted[i]])
        assert found[i] == pytest.approx(wanted, abs=1e-6)


def test_every_labelling_of_up_to_four_pixels_is_scored_as_by_scikit_learn():
    """So every degenerate case: no pixel, one pixel, one cluster, and all singletons."""
    ways = [np.array(w) for w in np.ndindex(1, 2, 3, 4)]
    ways = [w for w in ways if (np.diff(np.maximum.accumulate(w)) <= 1).all()]
    cases = {
        (*a[:n], *b[:n]): (a, b, np.arange(4) < n) for a in ways for b in ways for n in range(5)
    }
    wanted = [adjusted_rand_score(a[valid], b[valid]) for a, b, valid in cases.values()]
    found = adjusted_rand_index(*map(np.stack, zip(*cases.values(), strict=True)))
    np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize(
    "counts",
    [[[2_000_000_000, 3], [5, 40]], [[10**9, 1], [1, 0]], [[7 * 10**8, 10**8], [5, 10**9]]],
)
def test_ari_keeps_its_precision_for_a_billion_pixels(counts):
    exact = np.array(counts, object)  # Python's integers do not round
    both, true, predicted, every = (
        int(np.sum(x * (x - 1), dtype=object))
        for x in (exact, exact.sum(1), exact.sum(0), exact.sum(keepdims=True))
    )
    wanted = (
        2 * (both * every - true * predicted) / ((true + predicted) * every - 2 * true * predicted)
    )
    assert jax.jit(ari_of_counts)(np.array(counts, np.int32)) == pytest.approx(wanted, abs=1e-6)


def test_swapping_identities_midway_costs_only_the_score_per_video():
    true = np.tile([1, 1, 2, 2], (1, 4, 1))
    predicted = np.concatenate([true[:, :2], 3 - true[:, 2:]], 1)
    assert ari(true, 7 - true) == 1
    assert ari(true, predicted) < 0
    assert (ari(true, predicted, per_frame=True) == 1).all()


@pytest.mark.parametrize("slots", [3, 7])
def test_matched_iou_is_the_best_assignment(slots):
    true, predicted, valid = noisy_labels(slots=slots)
    found = mean_iou(true, (predicted + 1) % slots, valid)
    for score, a, b, counted in zip(found, true, predicted, valid, strict=True):
        objects = [a[counted] == label for label in np.unique(a[counted]) if label]
        masks = [b[counted] == slot for slot in range(slots)]
        iou = np.array([[(o & m).sum() / (o | m).sum() for m in masks] for o in objects])
        assert score == pytest.approx(iou[linear_sum_assignment(-iou)].sum() / len(objects), 1e-5)


def test_paired_iou_by_hand():
    true = np.array([[0, 1, 1, 3, 3, 3], [0, 1, 1, 2, 2, 2], [0, 0, 0, 0, 0, 0]])
    predicted = np.array([[1, 1, 1, 2, 2, 2], [0, 1, 1, 2, 2, 2], [0, 0, 0, 1, 1, 1]])
    np.testing.assert_allclose(mean_iou(true, predicted, match=False), [1 / 3, 1, np.nan], 1e-6)


@pytest.mark.parametrize(
    ("predicted", "message"),
    [
        (np.zeros((2, 4), int), "share one shape"),
        (np.zeros((2, 3)), "argmax"),
        (np.full((2, 3), 256), "from 0 to 255"),
        (np.full((2, 3), -1), "from 0 to 255"),
    ],
)
def test_bad_labels_are_refused(predicted, message):
    with pytest.raises(ConfigError, match=message):
        adjusted_rand_index(np.zeros((2, 3), int), predicted)
