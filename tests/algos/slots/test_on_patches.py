"""Slots on a pretrained backbone: the losses, the matching, and the score that goes with them."""

import jax
import numpy as np
import pytest
from encoder_references import FOLDER
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.special import log_softmax, softmax
from sklearn.metrics import adjusted_rand_score, jaccard_score
from support import assert_close, assert_same, differ

from trainalgo.algos import (
    ConfigError,
    SlotAttentionTraining,
    load_pretrained,
    mean_best_overlap,
    mean_iou,
)
from trainalgo.algos.slots import objectives
from trainalgo.data import Dataset
from trainalgo.models import MatchingSlots, SlotModel, VideoSAUR
from trainalgo.models._slots import matching
from trainalgo.models._slots.edges import fit_to_edges

RANDOM = np.random.default_rng(0)
BACKBONE = load_pretrained(FOLDER / "dinov2")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_mbo_is_each_objects_best_jaccard_index_with_any_slot():
    true, predicted = RANDOM.integers(0, 4, (2, 3, 2, 6, 6))
    true[1], true[2], predicted[1] = true[1] % 3, 0, 0
    real = RANDOM.random(true.shape) < 0.8
    expected = [
        np.mean([max(jaccard_score(t[v] == o, p[v] == s) for s in range(4)) for o in {*t[v]} - {0}])
        for t, p, v in zip(true[:2], predicted[:2], real[:2], strict=True)
    ]
    found = mean_best_overlap(true, predicted, real)
    assert_close(found, np.array([*expected, np.nan]))
    assert found[1] > mean_iou(true, predicted, real)[1]  # two objects share the one slot


def test_the_similarity_loss_is_videosaurs():
    logits, (keys, following) = RANDOM.normal(size=(5, 5)), RANDOM.normal(size=(2, 5, 3))
    following[:, 0], keys[0] = abs(following[:, 0]), (-1, 0, 0)  # so all its cosines are negative
    cosines = unit(keys) @ unit(following).T
    target = np.full((5, 5), 0.2)
    for row in np.flatnonzero((cosines >= 0).any(1)):
        target[row] = softmax(np.where(cosines[row] < 0, -np.inf, cosines[row] / 0.15))
    found = objectives.similarity_error(logits, keys, following, np.ones(5, bool), 0.15)
    assert_close(found, -(target * log_softmax(logits, 1)).sum(1).mean())


def test_the_contrast_loss_pools_the_slots_of_the_batch():
    slots, expected = RANDOM.normal(size=(2, 3, 4, 5)), np.zeros((2, 2))
    for clip, frame, slot in np.ndindex(2, 2, 4):
        cosines = unit(slots[:, frame]) @ unit(slots[clip, frame + 1, slot])
        expected[clip, frame] -= log_softmax(cosines / 0.1)[clip, slot] / 4
    assert_close(objectives.contrast_error(slots, np.ones((2, 3), bool)), expected, 1e-4)


def test_parts_merge_as_in_scipys_average_linkage():
    parts, sizes = unit(RANDOM.normal(size=(20, 6))), RANDOM.integers(1, 5, 20)
    sizes[[3, 7]] = 0
    found = np.repeat(matching.merge_parts(parts.astype("f4"), sizes.astype("f4"), 4), sizes)
    tree = linkage(np.repeat(parts, sizes, 0), "average", "cosine")
    assert adjusted_rand_score(fcluster(tree, 4, "maxclust"), found) == 1
    assert (np.diff(np.bincount(found)) <= 0).all()


def moving_objects(frames=6, side=12):
    """The labels and keys of a triangle, and of two squares that look alike and move apart."""
    labels = np.zeros((frames, side, side), int)
    for frame, own in enumerate(labels):
        own[:4, frame : frame + 4] = np.tri(4)
        own[9:11, 2 - frame // 3 : 4 - frame // 3], own[9:11, 8 + frame // 3 : 10 + frame // 3] = (
            2,
            3,
        )
    looks = RANDOM.normal(size=(3, 32))[np.minimum(labels, 2)]
    keys = unit(looks + 0.1 * RANDOM.normal(size=looks.shape)).reshape(frames, -1, 32)
    return labels.reshape(frames, -1), keys.astype("f4")


@jax.jit
def followed(memory, keys):
    def step(memory, frame):
        return matching.match(memory, frame, np.ones(len(frame), "f4"), grid=(12, 12))

    return jax.lax.scan(step, memory, keys)[1].argmax(-1)


def test_boxes_lose_their_background_and_like_objects_are_kept_apart():
    (labels, keys), valid = moving_objects(), np.ones(144, "f4")
    boxes = np.array([(0, 0, 4, 4), (9, 2, 11, 4), (9, 8, 11, 10), (0, 0, 0, 0)]) / 12
    owners = matching.within_boxes(keys[0], valid, matching.coverage(boxes, 12, 12))
    np.testing.assert_array_equal(owners.argmax(1), labels[0])
    found = followed(matching.remember(keys[0], valid, owners), keys)
    np.testing.assert_array_equal(found[1:], labels[1:])


def test_without_a_prompt_each_look_gets_a_slot():
    labels, keys = moving_objects()
    discover = jax.jit(matching.discover, static_argnums=(3, 4))
    memory = discover(keys, np.ones(labels.shape, "f4"), jax.random.key(0), 3, (12, 12))
    np.testing.assert_array_equal(followed(memory, keys), np.minimum(labels, 2))


def test_masks_move_to_an_edge_that_lies_inside_a_patch():
    frame = np.zeros((20, 40, 3), "f4")
    frame[:, 22:] = (1, 0.5, 0)
    right = np.tile(np.arange(8) >= 4, (4, 1)).astype("f4")  # the edge would be at 20
    labels = jax.jit(fit_to_edges)(np.stack([1 - right, right]), frame).argmax(0)
    np.testing.assert_array_equal(labels, frame[..., 0])


def clips(frames=5):
    video = RANDOM.integers(0, 256, (2, frames, 16, 24, 3), np.uint8)
    labels = RANDOM.integers(0, 3, video.shape[:4], np.uint8)
    boxes = np.tile(np.float32([(0, 0, 0.5, 0.4), (0.5, 0.5, 1, 1)]), (2, frames, 1, 1))
    return {"features": video, "segmentations": labels, "boxes": boxes}


@pytest.mark.slow
def test_slices_and_the_cache_change_no_score_and_the_backbone_stays():
    sizes = {"width": 8, "slots": 3, "encoder_mlp": 8, "predictor_mlp": 8, "mixer_blocks": 1}
    model = VideoSAUR(backbone=BACKBONE, initial="learned", decoder_channels=(8,), **sizes)
    split, options = clips(), {"slice_frames": 2, "contrast_weight": 0.5, "pictures": 0}
    algo = SlotAttentionTraining(None, Dataset(split), 2, model, steps=2, **options)
    before = algo.params
    row = algo.train_epoch()
    assert row["loss"] == pytest.approx(
        row["features_loss"] + row["similarity_loss"] + row["contrast_loss"] / 2, 1e-5
    )
    assert differ(before["corrector"], algo.params["corrector"])
    assert_same(algo.params["backbone"], BACKBONE.weights()["params"])
    sliced, algo.slice_frames = algo.evaluate("train"), 5
    assert_close(algo.evaluate(split), sliced, 1e-2)  # the cache holds float16

    bound = jax.jit(lambda video: (algo.trained_model()(video), algo.trained_model().encode(video)))
    out, patches = bound(split["features"])
    error = np.square(out["features"] - patches[..., 0, :]).mean()
    assert sliced["features_loss"] == pytest.approx(error, 1e-2)


@pytest.mark.slow
def test_matching_learns_the_same_whatever_the_boxes_and_masks():
    split, learned = clips(2), []
    for truth in (
        split,
        split | {"boxes": split["boxes"] / 2, "segmentations": 0 * split["segmentations"]},
    ):
        model = MatchingSlots(backbone=BACKBONE, initial="mask", slots=None)
        algo = SlotAttentionTraining(None, Dataset(truth), 2, model, sampled_pixels=4)
        algo.train_epoch()
        learned.append(algo.params["key_change"])
    assert_same(*learned)
    assert learned[0]["kernel"].any()


def test_padded_patches_do_not_move_the_keys_that_are_matched():
    random = np.random.default_rng(0)
    patches, real = random.normal(size=(1, 1, 2, 2, 2, 16)), np.array([[[True] * 2 + [False] * 2]])
    change = {"params": {"key_change": {"kernel": random.normal(size=(16, 16)).astype("f")}}}
    model = MatchingSlots(backbone=BACKBONE)
    padded, _ = model.apply(change, patches, real, method="_keys")
    assert_close(padded[:, :, :2], model.apply(change, patches[:, :, :1], None, method="_keys")[0])


def test_options_that_need_each_other_are_refused():
    with pytest.raises(ValueError, match="pretrained backbone"):
        MatchingSlots()
    with pytest.raises(ValueError, match="DINOv2 or ViT"):
        MatchingSlots(backbone=load_pretrained(FOLDER / "resnet18"))
    with pytest.raises(ValueError, match="matching=True"):
        SlotModel(initial="mask")
    odd = Dataset({"features": clips()["features"][:, :, :15]})
    with pytest.raises(ConfigError, match="not whole patches of 8"):
        SlotAttentionTraining(None, odd, 2, MatchingSlots(backbone=BACKBONE))
