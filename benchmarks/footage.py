"""The figures of real footage, on clips with masks in DAVIS's layout.

python benchmarks/footage.py scores TRAIN_FOLDER TEST_FOLDER --seeds 0 1 2 [flags of the command]
python benchmarks/footage.py baselines TEST_FOLDER
python benchmarks/footage.py picture CLIP MASKS_FOLDER [MASKS_FOLDER ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

ENCODER = "facebook/dinov2-small"
SCORES = {"unconditioned": "mbo", "conditioned": "miou"}
SLOTS, NEIGHBOURS, RECENT_FRAMES, RADIUS = 8, 5, 3, 6 / 28  # the last as a share of the width


def scores(train, test, seeds, models, flags):
    """Times the whole command. Only the first one encodes, unless the cache is emptied."""
    for model in models:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as logdir:
                command = [sys.executable, "-m", "trainalgo.scripts.train_slot_video", *flags]
                command += ["--data", train, "--test-data", test, "--pretrained", ENCODER]
                command += ["--model", model, "--seed", str(seed), "--logdir", logdir]
                start = time.perf_counter()
                subprocess.run(command, check=True, capture_output=True)
                seconds = time.perf_counter() - start
                score = json.loads(Path(logdir, "summary.json").read_text())["test"][SCORES[model]]
            print(
                f"{model}, seed {seed}: {SCORES[model]} {score:.3f} in {seconds:.0f} s", flush=True
            )


def enlarged(masks, size):
    """Labels `[T, H, W]` from soft masks `[T, h, w, K]`."""
    import jax

    resize = jax.jit(lambda one: jax.image.resize(one, (*size, one.shape[-1]), "linear").argmax(-1))
    return np.stack([resize(one) for one in masks])


def k_means(features, seed):
    from scipy.special import softmax
    from sklearn.cluster import KMeans

    rows = features.reshape(-1, features.shape[-1])
    centres = KMeans(SLOTS, random_state=seed).fit(rows[::3]).cluster_centers_
    return softmax(20 * (features @ centres.T - np.square(centres).sum(1) / 2), -1)


def box_labels(boxes, size):
    """`[H, W]`, with small boxes over large ones."""
    labels = np.zeros(size, np.uint8)
    for index in np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(1)):
        top, left, bottom, right = np.rint(boxes[index] * np.tile(size, 2)).astype(int)
        labels[top:bottom, left:right] = index + 1
    return labels


def nearest_patches(features, boxes):
    """Each patch copies its nearest ones nearby, in the first frame and the latest."""
    frames, *grid, _ = features.shape
    places, rows = np.indices(grid).reshape(2, -1).T, features.reshape(frames, np.prod(grid), -1)
    far = -9.0 * (abs(places[:, None] - places).max(-1) > RADIUS * grid[1])
    masks = [np.eye(len(boxes) + 1, dtype=np.float32)[box_labels(boxes, grid).ravel()]]
    for frame in range(1, frames):
        earlier = [0, *range(max(frame - RECENT_FRAMES, 1), frame)]
        cosines = np.hstack([rows[frame] @ rows[other].T + far for other in earlier])
        nearest = np.argpartition(-cosines, NEIGHBOURS)[:, :NEIGHBOURS]
        masks.append(np.vstack([masks[other] for other in earlier])[nearest].mean(1))
    return np.reshape(masks, (frames, *grid, -1))


def baselines(test):
    """On the frames that the command sees, and the encoder's features after its last norm."""
    import jax

    from trainalgo.algos import load_pretrained, mean_best_overlap, mean_iou
    from trainalgo.algos.slots.patches import cached_patches
    from trainalgo.data import VideoOptions, load_videos

    encoder, options = load_pretrained(ENCODER), VideoOptions(validation_share=0)
    split = load_videos(test, test, options=options, pretrained=encoder)["test"]
    params, found = jax.device_put(encoder.weights()["params"]), {}
    patches, norm = (
        cached_patches(encoder, params, split["features"]),
        params["network"]["final_norm"],
    )
    for clip, true in enumerate(split["segmentations"]):
        frames = int(split["padding_mask"][clip].any((1, 2)).sum())
        true, boxes, size = true[None, :frames], split["boxes"][clip, 0], true.shape[1:]
        features = jax.nn.standardize(patches[clip, :frames][..., 0, :].astype(np.float32))
        features = np.asarray(features * norm["scale"] + norm["bias"])
        features = features / np.linalg.norm(features, axis=-1, keepdims=True)
        for seed in range(3):
            score = mean_best_overlap(true, enlarged(k_means(features, seed), size)[None])
            found.setdefault(f"k-means, seed {seed}: mbo", []).append(score)
        tracked = {
            "boxes held still": np.broadcast_to(box_labels(boxes, size), true.shape[1:]),
            "nearest patches": enlarged(nearest_patches(features, boxes), size),
        }
        for name, labels in tracked.items():
            score = mean_iou(true[:, 1:], labels[None, 1:], match=False)
            found.setdefault(f"{name}: miou", []).append(score)
    for name, own in found.items():
        print(f"{name} {np.mean(own):.3f}")


def picture(clip, folders):
    """Five evenly spaced frames of `clip`, and below them the masks that `predict` wrote."""
    from trainalgo.algos.slots import drawing
    from trainalgo.data.videos.reader import read_clip

    whole, written = read_clip(clip), sorted(path.stem for path in Path(folders[0]).glob("*.png"))
    chosen = [written[index] for index in np.linspace(0, len(written) - 1, 5).astype(int)]
    named = zip(whole.names, whole.own_frames(), strict=True)
    rows = [[frame for name, frame in named if name in chosen]]
    for folder in folders:
        labels = np.stack([Image.open(Path(folder, f"{name}.png")) for name in chosen])
        rows.append(drawing.overlay(np.stack(rows[0]), labels, drawing.palette(SLOTS)))
    image = Image.fromarray(drawing.tile(rows))
    image.thumbnail((1000, 1000))
    image.save("footage.jpg", quality=85)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("command", choices=("scores", "baselines", "picture"))
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--models", nargs="+", choices=SCORES, default=list(SCORES))
    given, script_flags = parser.parse_known_args()
    if given.command == "scores":
        scores(*given.paths, given.seeds, given.models, script_flags)
    elif given.command == "baselines":
        baselines(*given.paths)
    else:
        picture(given.paths[0], given.paths[1:])
