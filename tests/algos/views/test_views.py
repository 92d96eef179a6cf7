"""The built-in views against SciPy and their own promises; and views of one's own."""

import colorsys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from support import assert_close

from trainalgo.algos import ConfigError, ImageViews, SeriesViews, SimCLR, SupervisedTraining
from trainalgo.algos import default_views as defaults
from trainalgo.algos.views.drawing import HalfOfRows, draw
from trainalgo.algos.views.images import blurred
from trainalgo.data import Dataset
from trainalgo.models import CNN, MLP, DilatedCNN

RANDOM, KEY = np.random.default_rng(0), jax.random.key(0)
PHOTOS = RANDOM.random((64, 12, 16, 3), np.float32)
STILL = {"crop": 1, "flip": False, "jitter": 0, "grey": 0, "blur": 0}
QUIET = {"crop": 1, "mask": 0, "scale": 0, "jitter": 0}


def viewed(images, **settings):
    return np.asarray(
        jax.jit(ImageViews(**STILL | settings))(KEY, {"features": images})["features"]
    )


def test_an_image_is_kept_mirrored_greyed_or_solarised_as_a_whole():
    in_bytes = (255 * PHOTOS[..., 0]).astype(np.uint8)
    np.testing.assert_array_equal(viewed(in_bytes), in_bytes)
    found = viewed(PHOTOS, flip=True, grey=1, solarize=1)
    grey = (PHOTOS @ [0.299, 0.587, 0.114])[..., None]
    expected = np.minimum(grey, 1 - grey)
    kept, mirrored = (
        abs(found - e).max((1, 2, 3)) < 1e-3 for e in (expected, expected[:, :, ::-1])
    )
    assert (kept ^ mirrored).all() and 20 < kept.sum() < 44


def test_a_crop_keeps_its_share_of_the_area_within_the_image_and_turns_by_its_angle():
    places = np.broadcast_to(np.moveaxis(np.mgrid[:20, :30], 0, -1), (200, 20, 30, 2)).astype("f")
    found = viewed(places, crop=0.25)
    steps = np.stack([found[:, 10, 15, axis] - found[:, 9, 14, axis] for axis in (0, 1)], 1)
    areas, aspects = steps.prod(1), steps[:, 1] / steps[:, 0]
    assert 0.25 <= areas.min() < 0.3 and 0.9 < areas.max() <= 1 + 1e-5
    assert 0.749 < aspects.min() < 0.8 and 1.25 < aspects.max() < 1.334
    assert (np.diff(found[:, 1:-1, 15, 0]) > 0).all()  # no edge is repeated
    along = np.diff(viewed(places, rotation=30)[:, 10, 14:16], axis=1)[:, 0]
    angles = np.degrees(np.arctan2(*along.T))
    assert_close(np.hypot(*along.T), np.ones(200), 1e-4)
    assert -30 <= angles.min() < -27 and 27 < angles.max() <= 30


def test_jitter_moves_the_hue_by_a_quarter_of_its_strength_in_four_images_of_five():
    found = viewed(np.tile(np.float32([0.3, 0.5, 0.5]), (400, 2, 2, 1)), jitter=0.4)[:, 0, 0]
    hues = np.array([colorsys.rgb_to_hsv(*pixel)[0] for pixel in found]) - 0.5
    assert 0.09 < abs(hues).max() < 0.104 and 0.74 < (abs(hues) > 1e-5).mean() < 0.86


def test_the_blur_is_scipys():
    expected = gaussian_filter(PHOTOS[0], (1.2, 1.2, 0), mode="constant", truncate=20)
    expected /= gaussian_filter(np.ones_like(expected), (1.2, 1.2, 0), mode="constant", truncate=20)
    assert_close(jax.jit(blurred)(PHOTOS[0], 1.2), expected)


LENGTHS = np.arange(200, dtype=np.int32) % 40 + 1
REAL = np.arange(40) < LENGTHS[:, None]
RAMPS = np.where(REAL, np.arange(1, 41, dtype=np.float32), np.nan)[..., None]


def test_a_crop_of_a_series_is_a_run_of_its_real_steps_with_their_timesteps():
    batch = {"features": RAMPS, "lengths": LENGTHS, "timesteps": 2 * RAMPS[..., 0]}
    found = jax.device_get(jax.jit(SeriesViews(**QUIET | {"crop": 0.5}))(KEY, batch))
    x, kept = found["features"][..., 0], found["lengths"]
    within = np.arange(40) < kept[:, None]
    np.testing.assert_array_equal(x, (x[:, :1] + np.arange(40)) * within)
    np.testing.assert_array_equal(found["timesteps"][within], 2 * x[within])
    assert (x.max(1) <= LENGTHS).all() and (2 * kept >= LENGTHS).all()
    assert x[:, 0].max() > 10 and (kept / LENGTHS).mean() == pytest.approx(0.78, abs=0.04)


def test_spans_scales_and_noise_follow_each_rows_own_length():
    @jax.jit
    def each(batch):
        changes = {"mask": 0.6}, {"scale": 0.3}, {"jitter": 0.1}
        return [SeriesViews(**QUIET | one)(KEY, batch)["features"][..., 0] for one in changes]

    masked, scaled, noisy = jax.device_get(each({"features": RAMPS, "padding_mask": REAL}))
    assert not any(x[~REAL].any() for x in (masked, scaled, noisy))
    hidden = ((masked == 0) & REAL).sum(1) / LENGTHS
    assert 0.4 < hidden.max() <= 0.6
    assert np.log(scaled[:, 0]).std() == pytest.approx(0.3, rel=0.15)
    long = LENGTHS > 1
    noise = (noisy - RAMPS[..., 0])[long] / np.nanstd(RAMPS[long], 1)
    assert np.nanstd(noise) == pytest.approx(0.1, rel=0.05)


def test_the_default_follows_the_data_and_the_encoder():
    photos, series = Dataset(PHOTOS), Dataset(PHOTOS[:, :, :2, 0])
    assert defaults(photos) == ImageViews() and defaults(series) == SeriesViews()
    assert defaults(photos, MLP(None)) is defaults(Dataset(PHOTOS[:, 0, 0])) is None
    for grey in PHOTOS[..., :1], PHOTOS[..., :1].repeat(3, 3), PHOTOS[:, :, :12, 0]:
        assert not defaults(Dataset(grey)).flip
    standardised = defaults(Dataset(PHOTOS - 0.5))
    assert standardised.flip and not standardised.jitter
    square = Dataset(PHOTOS[:, :, :12, 0])
    assert defaults(square, DilatedCNN(None)) == SeriesViews()


def test_a_method_takes_views_in_turn_or_else_the_corruption_that_is_set():
    def build(**settings):
        return SimCLR(None, Dataset(PHOTOS), 8, CNN(None, (2,), 2), head_width=2, **settings)

    algo, batch = build(), {"features": PHOTOS[:8]}
    assert algo.views == ImageViews()
    with pytest.raises(ConfigError, match="views replace"):
        algo.corruption = 0.1
    algo.views = [
        lambda key, rows: rows["features"] + 1,
        lambda key, rows: {"features": 0 * PHOTOS[:8]},
    ]
    found = [view["features"] for view in algo.draw_views(batch, algo.context(), 3)]
    assert_close(found, [PHOTOS[:8] + 1, 0 * PHOTOS[:8], PHOTOS[:8] + 1])
    assert build(corruption=0.2).views is None
    for settings, message in [
        ({"views": ImageViews(), "corruption": 0.2}, "set only one"),
        ({"views": ImageViews}, "call it"),
        ({"views": "crop"}, "must be a function"),
    ]:
        with pytest.raises(ConfigError, match=message):
            build(**settings)
    with pytest.raises(ConfigError, match="as many rows"):
        draw(lambda key, rows: rows["features"][0], KEY, batch)


def test_supervised_training_sees_views_and_is_evaluated_without():
    x, y = PHOTOS[:, 0, :, 0], np.arange(64) % 2

    def trained(features, **settings):
        algo = SupervisedTraining(
            None, Dataset((features, y)), 16, MLP(2, ()), epochs=1, **settings
        )
        algo.run()
        return algo

    with_views, plain = trained(x, views=lambda key, batch: 1 - batch["features"]), trained(1 - x)
    assert_close(with_views.params, plain.params)
    assert with_views.evaluate("train")["loss"] == pytest.approx(plain.evaluate((x, y))["loss"])


def test_half_of_the_rows_stay_whole():
    batch = {"features": jnp.ones((6, 40, 1)), "target": jnp.arange(6)}
    half = HalfOfRows(SeriesViews(**QUIET | {"crop": 0.1}))
    found = jax.jit(lambda batch: draw(half, KEY, batch))(batch)
    assert (found["lengths"][3:] == 40).all() and found["lengths"][:3].min() < 40
    np.testing.assert_array_equal(found["features"].sum((1, 2)), found["lengths"])
    np.testing.assert_array_equal(found["target"], range(6))
