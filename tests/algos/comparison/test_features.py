"""The rivals' features, and the probe that is solved on embeddings."""

import flax.linen as nn
import numpy as np
import pytest
from scipy.special import softmax
from support import assert_close

from trainalgo.algos import LinearProbe
from trainalgo.algos.comparison import features, probes
from trainalgo.algos.comparison.rows import labelled_rows
from trainalgo.algos.comparison.scoring import Metric
from trainalgo.algos.encoders import Pretrained
from trainalgo.algos.tasks.baselines import linear_predictions, linear_weights
from trainalgo.data import Dataset

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(("classes", "used"), [(0, ()), (2, (0, 1)), (4, (1, 3)), (4, (0, 2, 3))])
def test_a_linear_model_as_a_head_predicts_the_same(classes, used):
    x = 7 * RANDOM.normal(size=(30, 4))
    y = RANDOM.choice(used, 30) if classes else x[:, 0] + 100
    kernel, bias = linear_weights(x, y, classes, 0.5)
    found = softmax(x @ kernel + bias, 1) if classes else x @ kernel + bias
    assert_close(found, linear_predictions(x, y, x, classes, 0.5))


class AsItIs(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("one", nn.initializers.ones, ())


def test_a_standardised_probe_finds_a_small_feature_beside_large_ones():
    x = np.random.default_rng(0).normal(size=(400, 30)).astype(np.float32)
    y = (x[:, 0] > 0).astype(int)
    x = x * np.float32([0.05] + [1] * 29) + 3
    rows = labelled_rows(Dataset((x[:100], y[:100]), test=(x[100:], y[100:])), None, 3, "auto", 0)
    algo = LinearProbe(None, rows.data, 8, Pretrained(AsItIs(), None, None))
    scores = []
    for standardize in False, True:
        outcome, head = probes.solve(algo, rows, Metric.named(rows.kind, None), standardize)
        assert_close(softmax(x[100:] @ head["kernel"] + head["bias"], 1), outcome.test, 1e-3)
        scores.append((outcome.test.argmax(1) == y[100:]).mean())
    assert scores[0] < 0.7 < 0.8 < scores[1]


def test_minirocket_counts_where_its_filters_exceed_their_levels_and_ignores_padding():
    x, lengths = RANDOM.normal(size=(6, 40, 1)).astype(np.float32), np.array([40, 30, 35, 40, 9, 3])
    rocket = features.MiniRocket({"features": x, "lengths": lengths}, 0)
    assert features.KERNELS.shape == (84, 9) and not features.KERNELS.sum(1).any()
    dilation, _, levels = rocket._filters[2]
    spread = np.zeros(8 * dilation + 1)
    spread[::dilation] = features.KERNELS[0]
    filtered = np.correlate(x[1, :30, 0], spread, "same")
    first = sum(found.size for *_, found in rocket._filters[:2])
    expected = (filtered > levels[0]).mean(1)
    assert_close(rocket._shares(x[1, :30])[first : first + len(expected)], expected, 0.04)
    dirty = np.where(np.arange(40)[:, None] < lengths[:, None, None], x, 99)
    found = rocket({"features": dirty, "lengths": lengths})
    assert found.shape == (6, 9996)
    assert_close(found, rocket({"features": x, "lengths": lengths}))


def test_minirocket_tells_the_pitch_of_sound():
    pitch, random = np.arange(12) % 2, np.random.default_rng(0)
    waves = np.sin(np.arange(900) * (0.3 + 0.5 * pitch[:, None]) + random.random((12, 1)) * 6)
    inputs = {"features": (waves + 0.3 * random.normal(size=waves.shape))[..., None]}
    found = features.MiniRocket(inputs, 0, 32)(inputs)
    assert (linear_predictions(found[:6], pitch[:6], found[6:], 2, 1).argmax(1) == pitch[6:]).all()


def test_a_ramp_votes_for_its_own_direction_in_every_cell():
    down, across = np.mgrid[:14, :21] / 21
    found = features.oriented_gradients(
        {"features": np.stack([across, down, -across, down + across])}
    )
    votes = found.reshape(4, 49, 13)[..., :12]
    assert (votes[:3].argmax(2) == [[0], [3], [6]]).all() and (votes[:3] > 1e-3).sum() == 3 * 49
    assert_close(votes[3, :, 1], votes[3, :, 2], 1e-4)  # 45 degrees lie between 30 and 60
