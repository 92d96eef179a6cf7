import colorsys

import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import adjusted_rand_score

from trainalgo.data.videos.generated import sprites, tetrominoes

each_generator = pytest.mark.parametrize("generator", [sprites, tetrominoes])


@each_generator
def test_the_seed_decides_everything(generator):
    first, again, other = (generator.generate(4, seed=seed) for seed in (1, 1, 2))
    for name, array in first.items():
        assert (array == again[name]).all() and (array != other[name]).any()


@each_generator
def test_boxes_bound_the_masks(generator):
    clips = generator.generate(20, seed=0, size=21)
    for labels, boxes in zip(
        *map(np.concatenate, (clips["segmentations"], clips["boxes"])), strict=True
    ):
        for box, found in zip(boxes, ndimage.find_objects(labels, len(boxes)), strict=True):
            edges = [s.start for s in found] + [s.stop for s in found] if found else [0] * 4
            np.testing.assert_allclose(21 * box, edges, atol=1e-4)


@each_generator
def test_grouping_by_colour_does_not_solve_it(generator):
    clips, scores = generator.generate(200, seed=0), []
    for video, labels in zip(clips["features"], clips["segmentations"], strict=True):
        pixels = video[labels > 0].astype(int)
        hues = (8 * pixels // pixels.max(1, keepdims=True)) @ [1, 9, 81]  # blind to the bevels
        assert len(set(hues)) <= len(generator.COLORS)
        scores.append(adjusted_rand_score(labels[labels > 0], hues))
    assert 0.6 < np.mean(scores) < 0.76


def test_sprites_are_two_to_four_and_hide_one_another():
    clips = sprites.generate(200, seed=0)
    assert clips["features"].shape == (200, 6, 32, 32, 3)
    areas = (clips["segmentations"][..., None] == np.arange(1, 5)).sum((2, 3))
    assert set((areas[:, 0] > 0).sum(1)) == {2, 3, 4}
    assert (areas.min(1) < 0.7 * areas.max(1)).any(1).mean() > 0.2
    assert (clips["depth"][..., 0] < 8).sum() == areas.sum()


def test_flow_points_to_where_a_sprite_was():
    clips, checked = sprites.generate(12, seed=0, size=128, frames=3), 0
    assert (clips["flow"][clips["segmentations"] == 0] == 255).all()
    for labels, flow, depth in zip(
        clips["segmentations"], clips["flow"], clips["depth"], strict=True
    ):
        front = labels[2].flat[depth[2].argmin()]
        move = np.subtract(*(ndimage.center_of_mass(labels[t] == front) for t in (1, 2)))
        if np.hypot(*move) > 2:
            hue, saturation, _ = colorsys.rgb_to_hsv(*flow[2][labels[2] == front][0] / 255)
            assert np.cos(np.pi * (2 * hue - 1) - np.arctan2(move[1], move[0])) > 0.9
            assert saturation == pytest.approx(min(1, 50 * np.hypot(*move) / 181), abs=0.2)
            checked += 1
    assert checked > 5


def test_tetrominoes_are_three_whole_pieces_of_19_shapes():
    shapes = set()
    for labels in tetrominoes.generate(100, seed=0)["segmentations"][:, 0]:
        assert np.bincount(labels.ravel())[1:].tolist() == [100, 100, 100]
        for label, place in enumerate(ndimage.find_objects(labels), 1):
            shapes.add(str(labels[place][::5, ::5] == label))
    assert len(shapes) == 19


def test_impossible_requests_are_refused():
    with pytest.raises(ValueError, match="size of 8 or more"):
        sprites.generate(1, seed=0, size=4)
    with pytest.raises(ValueError, match="stills"):
        tetrominoes.generate(1, seed=0, frames=6)
