"""The share of a run's wall time that default checkpoints take when an epoch lasts milliseconds.

The machine's own drift is larger than the effect, so two runs cannot be compared. Instead, all
the time spent on checkpoints is added up within one run, on either thread. That is an upper
bound, since the background thread's time overlaps training.

    python benchmarks/checkpoints.py [--seconds 130]
"""

import argparse
import collections
import dataclasses
import tempfile
import time

from workloads import WORKLOADS

from trainalgo.algos import SupervisedTraining
from trainalgo.algos.engine.loop import saving
from trainalgo.algos.engine.storage import admission, checkpoints
from trainalgo.data import Dataset

spent = collections.Counter()


def count_time(owner, name: str, label: str) -> None:
    function = getattr(owner, name)

    def timed(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent[label] += time.perf_counter() - start

    setattr(owner, name, timed)


def main(seconds: float) -> None:
    work = dataclasses.replace(WORKLOADS["small-mlp"], steps_per_epoch=4)
    start = time.perf_counter()
    count_time(admission, "take_identity", "fingerprinting, with the step's one trace")
    count_time(saving.Saver, "_save_is_due", "asking whether to save")
    count_time(saving.Saver, "save", "encoding")
    count_time(checkpoints.CheckpointFolder, "_write", "writing, in the background")

    def stop_in_time(algo, row) -> None:
        if time.perf_counter() - start > seconds:
            algo.stop()

    with tempfile.TemporaryDirectory() as logdir:
        data, options = Dataset(work.arrays()), {"epochs": 10**8, "callbacks": [stop_in_time]}
        algo = SupervisedTraining(logdir, data, work.batch_size, work.model, **options)
        algo.run()
        wall = time.perf_counter() - start
    print(f"{algo.epoch:,} epochs of {1000 * wall / algo.epoch:.1f} ms in {wall:.0f} s")
    for label, value in [*spent.items(), ("in all", spent.total())]:
        print(f"  {label:44}{value:6.2f} s {value / wall:6.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=130)
    main(parser.parse_args().seconds)
