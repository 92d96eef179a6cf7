"""Training steps of S5 with each form of the scan, and of FNet against the equal Transformer.

All contenders of a table are compiled first and then take turns. A ratio is the median over the
rounds, with its range.
"""

import argparse
import statistics
import time

from trainalgo.scripts._shared.process import keep_freed_memory

keep_freed_memory()  # as the scripts do, and before JAX starts its threads

import jax  # noqa: E402
import numpy as np  # noqa: E402

from trainalgo.algos import SupervisedTraining  # noqa: E402
from trainalgo.data import Dataset  # noqa: E402
from trainalgo.models import S5, FNet, Transformer  # noqa: E402


def stepper(model, features):
    batch = {"features": features, "target": np.arange(len(features), dtype=np.int32) % 2}
    algo = SupervisedTraining(None, Dataset(batch), len(features), model)
    step, train, batch = algo.get_step_fn(), algo.train_state, jax.device_put(batch)
    return lambda: jax.block_until_ready(step(train, batch))


def compare(title, models, features, rounds):
    """Each model's time per step, and its ratio to the first one's."""
    steps = {name: stepper(model, features) for name, model in models.items()}
    seconds = {name: [] for name in models}
    for index in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if index:  # the first call compiles
                seconds[name].append(time.perf_counter() - start)
    print(title)
    for name, own in seconds.items():
        ratios = np.divide(own, next(iter(seconds.values())))
        print(
            f"  {name:12} {1000 * statistics.median(own):8.1f} ms  {np.median(ratios):5.2f} "
            f"({ratios.min():.2f} to {ratios.max():.2f})",
            flush=True,
        )


def scans(rounds):
    forms = ("sequential", "chunked", "associative")
    for batch, length in (32, 784), (4, 8192):
        features = np.random.default_rng(0).standard_normal((batch, length, 1), np.float32)
        models = {form: S5(2, depth=1, scan=form) for form in forms}
        compare(f"One S5 layer, batch {batch}, length {length}", models, features, rounds)


def mixing(rounds):
    for length, width in (64, 64), (512, 64), (512, 256):
        tokens = np.random.default_rng(0).integers(0, 1000, (8, length))
        fields = {"outputs": 2, "vocabulary": 1000, "width": width, "heads": max(width // 64, 1)}
        models = {form: FNet(**fields, transform=form) for form in ("fft", "matrix")}
        models["Transformer"] = Transformer(**fields)
        compare(f"Two blocks, batch 8, length {length}, width {width}", models, tokens, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("scans", "mixing"))
    parser.add_argument("--rounds", type=int, default=11)
    flags = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for table in (scans, mixing):
        if flags.only in (None, table.__name__):
            table(flags.rounds)
