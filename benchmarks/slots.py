"""The figures of slots on generated data.

python benchmarks/slots.py train conditioned --seeds 0 1 2
python benchmarks/slots.py baselines
python benchmarks/slots.py throughput --config savi-movi --clips 128
python benchmarks/slots.py picture runs/conditioned-0 runs/unconditioned-0
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PLAIN = "--model-args invariance=None encoder_mlp=64"
RECIPES = {
    "conditioned": "",
    "conditioned-plain": f"{PLAIN} locality=0 mask_locality=0 moments=False",
    "unconditioned": "--data tetrominoes",
    "unconditioned-video": "--model unconditioned",
    "unconditioned-plain": f"--data tetrominoes {PLAIN} relative_mlp=0 revision=1",
}
SCORES = ("fg_ari", "ari", "miou")


def train(recipe, seeds):
    """Times the whole command, from Python's start to the last evaluation."""
    for seed in seeds:
        logdir = Path("runs", f"{recipe}-{seed}")
        if logdir.exists():
            sys.exit(f"{logdir} exists, and would be resumed rather than timed. Move it away.")
        flags = [*RECIPES[recipe].split(), "--seed", str(seed), "--logdir", str(logdir)]
        before = os.times()
        command = [sys.executable, "-m", "trainalgo.scripts.train_slot_video", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        *_, user, system, wall = np.subtract(os.times(), before)
        test = json.loads((logdir / "summary.json").read_text())["test"]
        scores = "  ".join(f"{name} {test[name]:.3f}" for name in SCORES)
        print(f"{logdir.name}: {scores}  wall {wall:.0f} s  CPU {user + system:.0f} s", flush=True)


def by_colour(video):
    """One group for each colour, however it is shaded: what a perfect k-means would find."""
    pixels = video.astype(int)
    hues = (8 * pixels // np.maximum(pixels.max(-1, keepdims=True), 1)) @ [1, 9, 81]
    return np.unique(hues, return_inverse=True)[1].reshape(hues.shape)


def boxes_held_still(boxes, shape, nearest):
    """The first frame's `boxes`, small over large; with `nearest`, they share out the rest."""
    centres = np.stack(
        np.meshgrid(*((np.arange(n) + 0.5) / n for n in shape[1:]), indexing="ij"), -1
    )
    outside = np.maximum(boxes[:, None, None, :2] - centres, centres - boxes[:, None, None, 2:])
    gaps = np.linalg.norm(outside.clip(0), axis=-1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1)[:, None, None]
    labels = np.where(areas > 0, gaps + 1e-4 * areas, np.inf).argmin(0) + 1
    inside = np.take_along_axis(gaps, labels[None] - 1, 0)[0] == 0
    return np.broadcast_to(labels if nearest else labels * inside, shape)


def build(flags):
    from trainalgo.scripts import train_slot_video as script

    return script.build(*script.load(script.read_flags(flags)), None)


def baselines():
    from trainalgo.algos import adjusted_rand_index, mean_iou

    for recipe in ("conditioned", "unconditioned"):
        flags = [*RECIPES[recipe].split(), "--clips", "256"]
        for seed in range(3):
            algo = build([*flags, "--seed", str(seed)])
            test = algo.evaluate("test")
            print(recipe, "untrained", seed, *(f"{name} {test[name]:.3f}" for name in SCORES))
        data, first = algo.dataset["test"], int(algo.model.conditioned)
        true = data["segmentations"]
        guesses = {"by colour": [by_colour(video) for video in data["features"]]}
        for name in ("boxes held still", "nearest box") if algo.model.conditioned else ():
            guesses[name] = [
                boxes_held_still(boxes[0], true.shape[1:], name == "nearest box")
                for boxes in data["boxes"]
            ]
        for name, guess in guesses.items():
            pair = true[:, first:], np.stack(guess)[:, first:]
            scores = (
                adjusted_rand_index(*pair, foreground=True),
                adjusted_rand_index(*pair),
                mean_iou(*pair, match=name == "by colour"),
            )
            print(
                recipe,
                name,
                *(f"{n} {np.mean(s):.3f}" for n, s in zip(SCORES, scores, strict=True)),
            )


def throughput(flags, steps):
    """Steps of the script's own loop, once it is compiled."""
    import jax

    algo = build([*flags, "--steps-per-epoch", str(steps)])
    algo.train_epoch()
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        loss = algo.train_epoch()["loss"]
        rates.append(steps / (time.perf_counter() - start))
    device = jax.devices()[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    memory = f", peak {peak / 2**30:.1f} GiB" if peak else ""
    print(
        f"{device.device_kind}, JAX {jax.__version__}: {np.round(rates, 2)} steps of "
        f"{algo.batch_size} clips a second{memory}, loss {loss:.1f}"
    )


def picture(video_run, still_run):
    """The first test clips, unpicked: frames, true masks and predicted masks."""
    from PIL import Image

    from trainalgo.algos import load_run, segment_videos
    from trainalgo.algos.slots import drawing
    from trainalgo.data import VideoOptions, load_videos

    strips, colors = [], drawing.palette(5)
    for logdir, name, clips in ((video_run, "sprites", 4), (still_run, "tetrominoes", 12)):
        test = load_videos(name, options=VideoOptions(clips=256))["test"]
        video, true, boxes = (test[key][:clips] for key in ("features", "segmentations", "boxes"))
        labels = segment_videos(load_run(logdir), video, boxes[:, 0])
        rows = np.stack([video, colors[true], colors[labels]])
        rows = drawing.enlarge(rows.reshape(3, -1, 12, *rows.shape[3:]), 2)
        margin = (74 - rows.shape[3]) // 2
        rows = np.pad(rows, [(0, 0)] * 3 + [(margin, margin)] * 2 + [(0, 0)], constant_values=255)
        for part in rows.swapaxes(0, 1):
            strips.append(
                np.pad(drawing.tile(part), [(0, 14), (0, 0), (0, 0)], constant_values=255)
            )
    Image.fromarray(np.concatenate(strips)).save("slots.png", optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("train")
    command.add_argument("recipe", choices=RECIPES)
    command.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    commands.add_parser("baselines")
    commands.add_parser("throughput", allow_abbrev=False).add_argument(
        "--timed-steps", type=int, default=30
    )
    commands.add_parser("picture").add_argument("runs", nargs=2)
    given, script_flags = parser.parse_known_args()
    if given.command == "throughput":
        throughput(script_flags, given.timed_steps)
    elif script_flags:
        parser.error(f"unknown arguments: {' '.join(script_flags)}")
    elif given.command == "train":
        train(given.recipe, given.seeds)
    elif given.command == "picture":
        picture(*given.runs)
    else:
        baselines()
