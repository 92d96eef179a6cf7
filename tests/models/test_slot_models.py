import dataclasses
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import slot_support as ref
from slot_support import KEY, PLAIN, random_params, tiny
from support import ROOT, assert_close

from trainalgo.models import InvariantSlotAttention, SAVi, SlotAttention, SlotModel
from trainalgo.models._slots.attention import Corrector, Slots
from trainalgo.models._slots.geometry import Pose, fit_pose, make_grid

RANDOM = np.random.default_rng(0)
VIDEO = RANDOM.random((2, 3, 6, 8, 3), np.float32)
BOXES = np.array([[[0.1, 0.1, 0.5, 0.6], [0.4, 0.5, 0.9, 1.0]]] * 2, np.float32)
TOKENS, GRID = RANDOM.normal(size=(1, 20, 5)).astype("f4"), make_grid(4, 5)
VECTORS = RANDOM.normal(size=(1, 3, 8)).astype("f4")
POSE = Pose(*(RANDOM.uniform(0.1, 0.5, (1, 3, *n)).astype("f4") for n in ((2,), (2,), ())))


def applied(module, *inputs, **fixed):
    """Random parameters, and the jitted module with them."""
    params = random_params(module, *inputs)
    call = jax.jit(lambda p, *a, **k: module.apply({"params": p}, *a, **k, **fixed))
    return params, lambda *args, **kwargs: call(params, *args, **kwargs)


@pytest.mark.parametrize("invariance", ["", "t", "ts", "tsr"])
def test_the_corrector_follows_the_papers_equations(invariance):
    slots = Slots(VECTORS, POSE if invariance else None)
    params, correct = applied(
        Corrector(8, 2, 6, invariance, 7 * bool(invariance)), slots, TOKENS, GRID
    )
    (z, pose), attention = correct(slots, TOKENS, GRID)
    start = tuple(part[0] for part in POSE) if invariance else None
    wanted = ref.slot_attention(params, VECTORS[0], start, TOKENS[0], GRID, 2, invariance)
    assert_close((z[0], attention[0]), (wanted[0], wanted[2]), 1e-4)
    if invariance:
        assert_close(tuple(part[0] for part in pose), wanted[1], 1e-4)

    order, shuffle = np.array([2, 0, 1]), RANDOM.permutation(20)
    reordered = jax.tree.map(lambda part: part[:, order], slots)
    assert_close(
        correct(reordered, TOKENS[:, shuffle], GRID[shuffle])[0].vectors, z[:, order], 1e-4
    )
    if invariance:  # only places relative to the slot count, and with "s" only in its scales
        factor = 1.5 if "s" in invariance else 1.0
        moved = POSE._replace(position=factor * POSE.position + 0.3, scale=factor * POSE.scale)
        found, _ = correct(Slots(VECTORS, moved), TOKENS, factor * GRID + 0.3)
        assert_close((found.vectors, found.pose.position), (z, factor * pose.position + 0.3), 1e-4)


def test_masked_tokens_are_as_if_absent():
    module, slots = Corrector(8, 1, 0, "ts", 0, True, 1.0, True), Slots(VECTORS, POSE)
    _, correct = applied(module, slots, TOKENS, GRID)
    masked, attention = correct(slots, TOKENS, GRID, np.arange(20)[None] < 12)
    assert_close(masked, correct(slots, TOKENS[:, :12], GRID[:12])[0])
    assert_close(attention.sum(1)[0], 1.0 * (np.arange(20) < 12))


def test_the_original_epsilon_gives_a_starved_slot_the_mean():
    far = POSE._replace(position=POSE.position + np.array([[0], [0], [99]], "f4"))
    for original, wanted in ((True, 0.5), (False, 0.0)):
        module = Corrector(8, 0, 0, "ts", 0, original, 50.0)
        inputs = (Slots(VECTORS, far), TOKENS, GRID / 100 + 0.5)
        position = applied(module, *inputs)[1](*inputs)[0].pose.position
        np.testing.assert_allclose(position[0, 2], wanted, atol=0.03)


@pytest.mark.parametrize("degrees", [20, -35, 70])
def test_a_tilted_bar_gives_its_angle_within_45_degrees(degrees):
    grid, tilt = make_grid(101, 101), np.radians(degrees)
    along, across = grid @ [np.sin(tilt), np.cos(tilt)], grid @ [np.cos(tilt), -np.sin(tilt)]
    bar = (abs(along) < 0.6) & (abs(across) < 0.15)
    pose = jax.jit(fit_pose, static_argnums=3)(bar / bar.sum(), grid, POSE, "tsr")
    assert np.degrees(pose.angle) == pytest.approx((degrees + 45) % 90 - 45, abs=0.3)
    sides = np.array([0.15, 0.6] if abs(degrees) < 45 else [0.6, 0.15])
    np.testing.assert_allclose(pose.scale, sides / 3**0.5, rtol=0.02)


def test_discs_diagonals_points_and_nothing_have_finite_gradients():
    grid = make_grid(9, 9)
    shapes = np.stack(
        [(grid**2).sum(1) < 0.5, grid[:, 0] == grid[:, 1], ~grid.any(1), grid[:, 0] > 9]
    )
    weights = shapes / (shapes.sum(1, keepdims=True) + 1e-8)
    total = jax.grad(lambda w: sum(part.sum() for part in fit_pose(w, grid, POSE, "tsr")))
    assert np.isfinite(jax.jit(total)(weights)).all()


@pytest.mark.parametrize("original", [False, True])
def test_savi_follows_the_papers_equations(original):
    model = SAVi(
        **{"targets": ("flow", "depth"), "slots": 4, "width": 8, "original": original},
        **{"encoder_channels": (4, 5), "encoder_strides": (1, 1), "encoder_mlp": 6},
        **{"decoder_channels": (7, 6), "decoder_strides": (), "kernel_size": 5 if original else 3},
    )
    p, call = applied(model, VIDEO, BOXES)
    out, grid = call(VIDEO, BOXES), ref.grid_of(6, 8)
    grid = np.concatenate([(grid + 1) / 2, 1 - (grid + 1) / 2], 1) if original else grid
    z = ref.mlp(p["initial"], np.concatenate([np.zeros((1, 4)), BOXES[1], np.zeros((1, 4))]))
    for time, x in enumerate(VIDEO[1]):
        for name in ("conv_0", "conv_1"):
            x = np.maximum(ref.convolve(p["encoder"][name], x), 0)
        x = x.reshape(48, 5) + ref.dense(p["encoder"]["position"], grid)
        x = ref.mlp(p["encoder"]["mlp"], ref.norm(p["encoder"]["norm"], x))
        z, _, attention = ref.slot_attention(p["corrector"], z, None, x, None, 1)
        masks, mixed = ref.dense_decoder(p["decoder"], z, grid)
        found = {name: a[1, time] for name, a in out.items() if name != "carry"}
        assert_close((found["slots"], found["attention"].reshape(4, 48)), (z, attention), 1e-3)
        assert_close(found["masks"].reshape(4, 48), masks, 1e-3)
        assert_close(np.dstack([found["flow"], found["depth"]]).reshape(48, 4), mixed, 1e-3)
        z = ref.predictor(p["predictor"], z)
    assert_close(out["carry"].vectors[1], z, 1e-3)
    np.testing.assert_array_equal(out["segmentation"], out["masks"].argmax(2))


def test_the_invariant_decoder_sees_each_slots_own_grid():
    fields = {"invariance": "tsr", "learn_poses": True, "relative_mlp": 0}
    model = InvariantSlotAttention(**ref.TINY | fields | {"decoder_channels": (7, 6)})
    p, call = applied(model, VIDEO)
    out = {name: np.asarray(a[0, 2]) for name, a in call(VIDEO).items() if name != "carry"}
    grid = ref.relative(ref.grid_of(6, 8), out["position"], out["scale"], out["angle"], "tsr")
    masks, mixed = ref.dense_decoder(p["decoder"], out["slots"], grid)
    assert_close((out["masks"].reshape(4, 48), out["rgb"].reshape(48, 3)), (masks, mixed), 1e-3)


@pytest.fixture(scope="module")
def small():
    return applied(tiny(predictor_heads=2), VIDEO, BOXES)[1]


def test_a_video_in_two_calls_equals_one_and_no_frame_sees_a_later_one(small):
    whole, first = small(VIDEO, BOXES), small(VIDEO[:, :2], BOXES)
    rest = small(VIDEO[:, 2:], carry=first["carry"])
    assert_close(np.concatenate([first["masks"], rest["masks"]], 1), whole["masks"], 1e-4)
    assert_close(rest["carry"], whole["carry"], 1e-4)


def test_swapping_boxes_swaps_masks(small):
    out, swapped = small(VIDEO, BOXES), small(VIDEO, BOXES[:, ::-1])
    assert_close(
        (swapped["masks"][:, :, [0, 2, 1]], swapped["rgb"]), (out["masks"], out["rgb"]), 1e-4
    )


def test_some_pixels_of_bytes_decode_as_the_whole_frame_of_floats_does(small):
    video, pixels = (255 * VIDEO).astype(np.uint8), np.array([47, 3, 20])
    whole = small(video.astype("f4") / 255, BOXES)["rgb"].reshape(2, 3, 48, 3)
    assert_close(small(video, BOXES, pixels=pixels)["rgb"], whole[:, :, pixels], 1e-4)


def test_padding_is_not_seen_and_slots_wait_through_it(small):
    valid = np.ones(VIDEO.shape[:4], bool)
    valid[0, :, 4:], valid[1, 2] = False, False
    out = small(VIDEO, BOXES, valid)
    assert_close(small(np.where(valid[..., None], VIDEO, np.nan), BOXES, valid), out, 0)
    assert not out["attention"][0, :, :, 2:].any()
    second = jax.tree.map(lambda a: a[1], (out["carry"], small(VIDEO[:, :2], BOXES)["carry"]))
    assert_close(*second, 1e-4)


def start(model, params, batch=2, boxes=None, seed=0):
    video, rngs = np.zeros((batch, 1, 2, 2, 3), "f4"), {"slots": jax.random.key(seed)}
    call = jax.jit(lambda p: model.apply({"params": p}, video, boxes, rngs=rngs, method="start"))
    return jax.tree.map(np.asarray, call(params))


def test_initial_slots():
    learned = tiny(initial="learned", slots=3)
    params = random_params(learned, VIDEO)
    z, (position, scale, angle) = start(learned, params, 4000)
    assert (z == params["initial_slots"]).all()
    assert_close((position.mean(), position.std(), abs(angle).max()), (0, 3**-0.5, np.pi / 4), 0.02)
    assert (scale.min(), np.median(scale)) == pytest.approx((0.001, 0.1), abs=0.003)

    gaussian = tiny(initial="gaussian", slots=3, **PLAIN)
    params = random_params(gaussian, VIDEO)
    z = start(gaussian, params, 4000).vectors.reshape(-1, 8)
    wanted = (params["initial_mean"], np.exp(params["initial_log_spread"]))
    assert_close((z.mean(0), z.std(0)), wanted, 0.04)
    z = start(gaussian.clone(initial="normal"), params, 4000).vectors
    assert_close((z.mean(), z.std()), (0, 1), 0.02)


def test_boxes_give_poses_and_centres_hide_their_size():
    boxes = np.array([[[0.0, 0.25, 0.5, 0.75], [0.125, 0.375, 0.375, 0.625]]], "f4")
    model = tiny(slots=4)
    z, pose = start(model, random_params(model, VIDEO, BOXES), 1, boxes)
    assert_close(pose.position[0], np.array([[0, 0], [-0.5, 0], [-0.5, 0], [0, 0]]))
    assert_close(pose.scale[0, :, 0] * 3**0.5, np.array([1, 0.5, 0.25, 1]))
    assert (z[0, 0] == z[0, 3]).all() and (z[0, 1] != z[0, 2]).any()
    model = tiny(initial="box_centers")
    slots = start(model, random_params(model, VIDEO, BOXES), 1, boxes)
    assert_close(*(jax.tree.map(lambda a, k=k: a[0, k], slots) for k in (1, 2)))


def layers(*sizes, kernel=1):
    return sum(kernel**2 * a * b + b for a, b in itertools.pairwise(sizes))


def test_the_papers_models_have_the_layers_of_their_tables():
    def count(model, size, *boxes):
        video = jax.ShapeDtypeStruct((1, 1, size, size, 3), jnp.uint8)
        out, variables = jax.eval_shape(model.init_with_output, KEY, video, *boxes)
        assert out["masks"].shape == (1, 1, model.slots, size, size)
        return sum(leaf.size for leaf in jax.tree.leaves(variables))

    def attention(tokens, d):  # two norms, three projections and a GRU
        return 2 * tokens + 2 * d + (2 * tokens + d) * d + 6 * d * d + 4 * d

    encoder = layers(3, 32, 32, 32, 32, kernel=5) + layers(2, 32) + 64 + layers(32, 64, 32)
    predictor = 4 * layers(128, 128) + 4 * 128 + layers(128, 256, 128)
    decoder = layers(2, 128) + layers(128, 64, 64, 64, 64, kernel=5) + layers(64, 4)
    wanted = encoder + layers(4, 256, 128) + attention(32, 128) + predictor + decoder
    assert count(SAVi(), 64, BOXES[:1]) == wanted

    normed_mlp = 128 + layers(64, 128, 64)
    shared = layers(3, 64, 64, 64, 64, kernel=5) + attention(64, 64) + normed_mlp
    decoder = layers(2, 64, *[256] * 6, 4)
    assert (
        count(InvariantSlotAttention(), 35)
        == shared + 4 * 64 + layers(2, 64) + normed_mlp + decoder
    )
    decoder = layers(*[64] * 6, kernel=5) + layers(64, 4)
    wanted = shared + 2 * 64 + 2 * layers(4, 64) + 128 + layers(64, 64, 64) + decoder
    assert count(SlotAttention(), 128) == count(SlotAttention(), 50) == wanted


@pytest.mark.parametrize("kind", [SlotModel, SlotAttention, SAVi, InvariantSlotAttention])
def test_fields_survive_json_and_the_manual_lists_their_defaults(kind):
    fields = {
        f.name: f.default
        for f in dataclasses.fields(kind)
        if f.name not in ("parent", "name", "revision")
    }
    assert kind(**json.loads(json.dumps(fields))) == kind()
    manual = (ROOT / "docs" / "slots.md").read_text().partition("## Slot models")[2]
    rows = [
        [cell.strip(" `") for cell in row.split("|")] for row in re.findall(r"^\|.*", manual, re.M)
    ]
    listed = {row[1]: row[rows[0].index(kind.__name__)] for row in rows if row[1] in fields}
    assert {name: eval(text) for name, text in listed.items()} == fields


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"targets": "rgb"}, "a tuple of one or more"),
        ({"targets": ("rgb", "rgb")}, "at most once"),
        ({"initial": "gaussian"}, "slots=None; use an integer"),
        ({"slots": 300}, "at most 256"),
        ({"invariance": None}, "locality=0.0, mask_locality=0.0, moments=False"),
        ({"encoder_strides": (1,)}, "each of the 2 encoder_channels"),
        ({"predictor_heads": 5}, "a divisor of width=32"),
        ({"learn_poses": True}, "the boxes give the poses"),
        ({"locality": float("nan")}, "a finite number"),
        ({"moments": "no"}, "True or False"),
    ],
)
def test_a_bad_field_names_its_remedy(fields, message):
    with pytest.raises(ValueError, match=message):
        SlotModel(**fields)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((VIDEO[0], BOXES), r"images\[:, None\]"),
        ((VIDEO,), "needs the first frame's boxes"),
        ((VIDEO, np.tile(BOXES, (1, 2, 1))), "3 slots, too few for 4 boxes"),
        ((VIDEO, BOXES, VIDEO > 0), "without its channels"),
    ],
)
def test_a_bad_input_names_its_remedy(inputs, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(tiny(slots=3).init, KEY, *inputs)


def test_duplicates_give_their_masks_to_the_first_of_them():
    attention = np.array([(0.5, 0.4, 0, 0), (0, 0.1, 1, 1), (0.5, 0.5, 0, 0), (0, 0, 0, 0)])
    masks = np.array([(0.3, 0.1), (0.4, 0.7), (0.3, 0.1), (0, 0.1)])
    out = {"attention": attention.reshape(1, 1, 4, 2, 2), "masks": masks[None, None]}
    merged = tiny(merge_duplicates=True)._merged(out)
    expected = [(0.6, 0.2), (0.4, 0.7), (0, 0), (0, 0.1)]
    np.testing.assert_allclose(merged["masks"][0, 0], expected, atol=1e-6)
    assert merged["segmentation"].tolist() == [[[0, 1]]]
