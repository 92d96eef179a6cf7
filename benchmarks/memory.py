"""Resident memory over one long run, and over many algorithm objects made and dropped.

python benchmarks/memory.py
"""

import gc
import tempfile

import jax
import psutil
from workloads import WORKLOADS

from trainalgo.algos import Checkpoints, EarlyStopping, Execution, SupervisedTraining
from trainalgo.data import Dataset

WORK = WORKLOADS["small-mlp"]


def build(logdir: str, **options) -> SupervisedTraining:
    features, labels = WORK.arrays()
    data = Dataset((features, labels), (features[:1000], labels[:1000]))
    options |= {
        "early_stopping": EarlyStopping(patience=None),
        "execution": Execution(progress=False),
    }
    return SupervisedTraining(logdir, data, WORK.batch_size, WORK.model, **options)


def measure() -> tuple[float, int]:
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20, len(jax.live_arrays())


def report(unit: str, readings: dict[int, tuple[float, int]], start: int) -> None:
    for count, (megabytes, arrays) in readings.items():
        print(f"  after {count:7,} {unit}: {megabytes:5.0f} MiB, {arrays} live arrays")
    end = max(readings)
    print(f"  {end:,} against {start:,} {unit}: {readings[end][0] / readings[start][0]:.3f}")


def long_run() -> None:
    readings = {}

    def read(algo, row) -> None:
        if row["step"] % 20_000 == 0:
            readings[row["step"]] = measure()

    with tempfile.TemporaryDirectory() as logdir:
        options = {"checkpoints": Checkpoints(every_steps=3000), "callbacks": [read]}
        build(logdir, steps=100_000, steps_per_epoch=500, **options).run()
    report("steps", readings, 20_000)


def many_objects() -> None:
    readings = {}
    for count in range(1, 51):
        with tempfile.TemporaryDirectory() as logdir:
            build(logdir, steps=50).run()
        reading = measure()
        if count % 10 == 0:
            readings[count] = reading
    report("objects", readings, 10)


if __name__ == "__main__":
    long_run()
    many_objects()
