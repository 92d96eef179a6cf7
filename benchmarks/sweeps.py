"""A sweep against the same runs built one by one, and against the same sweep vmapped.

Sixteen members (four rates, four seeds) of the small MLP take 2,000 steps each, with validation,
logging and checkpoints. Each way gets a new process with no compilation cache, and is timed from
after its imports, so compiling counts. The ways take turns; ratios are medians over the repeats.

    python benchmarks/sweeps.py [--repeats 3]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

RATES, SEEDS, STEPS = (3e-4, 1e-3, 3e-3, 1e-2), 4, 2000
WAYS = {"one by one": None, "sweep": None, "sweep, vmapped": len(RATES) * SEEDS}


def train(way: str, folder: str) -> dict[str, object]:
    from workloads import WORKLOADS

    from trainalgo.algos import Execution, SupervisedTraining, sweep
    from trainalgo.data import Dataset

    work = WORKLOADS["small-mlp"]
    data = Dataset.from_arrays(*work.arrays(), validation_share=0.02)

    def build(logdir, seed, learning_rate):
        settings = {"learning_rate": learning_rate, "steps": STEPS, "seed": seed}
        quiet = Execution(progress=False)
        return SupervisedTraining(
            logdir, data, work.batch_size, work.model, execution=quiet, **settings
        )

    def alone(rate, seed):
        algo = build(f"{folder}/{rate}-{seed}", seed, rate)
        algo.run()
        return algo.history["validation/loss"].iloc[-1]

    start = time.perf_counter()
    if way == "one by one":
        losses = [np.mean([alone(rate, seed) for seed in range(SEEDS)]) for rate in RATES]
    else:
        table = sweep(build, folder, seeds=SEEDS, at_once=WAYS[way], learning_rate=RATES)
        losses = table["validation/loss"].tolist()
    return {"seconds": time.perf_counter() - start, "losses": losses}


def compare(repeats: int) -> None:
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    results = {way: [] for way in WAYS}
    for _ in range(repeats):
        for way, found in results.items():
            command = [sys.executable, __file__, "--way", way]
            found.append(json.loads(subprocess.check_output(command, env=environment)))
    baseline = np.array([result["seconds"] for result in results["one by one"]])
    for way, found in results.items():
        seconds = np.array([result["seconds"] for result in found])
        ratios, losses = baseline / seconds, np.round(found[0]["losses"], 4)
        print(
            f"{way:15} {np.median(seconds):5.1f} s, {np.median(ratios):.2f} times sooner "
            f"({ratios.min():.2f} to {ratios.max():.2f}); validation losses {losses}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--way", choices=WAYS, help="time only this one, in this process")
    flags = parser.parse_args()
    if flags.way:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(train(flags.way, folder)))
    else:
        compare(flags.repeats)
