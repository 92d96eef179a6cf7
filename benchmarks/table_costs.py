"""What `load_dataset` costs: the time for a wide table, and the memory for a long one."""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from trainalgo.data import load_dataset

BATCH_ROWS = 256


def write_numbers(path, rows, columns):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.standard_normal((rows, columns)).round(3)).add_prefix("gene")
    frame.assign(label=random.choice(["ill", "well"], rows)).to_csv(path, index=False)


def write_mixed(path, rows, columns):
    """Decimal commas, percentages and categories in turn, all of which pandas leaves as text."""
    random = np.random.default_rng(0)
    kinds = [
        lambda: [f"{value:.3f}".replace(".", ",") for value in random.standard_normal(rows)],
        lambda: [f"{value:.1%}" for value in random.random(rows)],
        lambda: random.choice(["low", "middle", "high"], rows),
    ]
    frame = pd.DataFrame({f"answer{index}": kinds[index % 3]() for index in range(columns)})
    frame.assign(label=random.choice(["ill", "well"], rows)).to_csv(path, index=False)


def write_long(path, rows):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, rows)).round(3)
    town = random.choice([f"t{index}" for index in range(50)], rows)
    label = np.where(x[0] + random.standard_normal(rows) > 0, "yes", "no")
    pd.DataFrame({"a": x[0], "b": x[1], "town": town, "label": label}).to_csv(path, index=False)


def seconds(read, path, repeats):
    """The median, after one call that imports what is needed."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        read(path)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def load_and_read(path):
    """The seconds to load, the features, and this process's peak bytes after a pass in batches."""
    start = time.perf_counter()
    features = load_dataset(path)["train"]["features"]
    took = time.perf_counter() - start
    for first in range(0, len(features), BATCH_ROWS):
        np.asarray(features[first : first + BATCH_ROWS])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return took, features.shape[1], peak * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="*", default=[500, 5000], help="of 300 rows")
    parser.add_argument("--rows", type=int, nargs="*", default=[2_000_000], help="of 4 columns")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        # The long ones first, since a new process starts with the peak of its parent.
        for rows in flags.rows:
            in_new_process(write_long, path, rows)
            took, width, peak = in_new_process(load_and_read, path)
            print(
                f"{rows:,} rows of 4 columns ({path.stat().st_size / 1e6:.0f} MB, {width} "
                f"features): {took:.1f} s, at most {peak / 2**30:.2f} GiB"
            )
        writers = {"numbers": write_numbers, "mixed cells": write_mixed}
        for (kind, write), columns in itertools.product(writers.items(), flags.columns):
            write(path, 300, columns)
            ours, theirs = (seconds(f, path, flags.repeats) for f in (load_dataset, pd.read_csv))
            print(
                f"300 rows of {columns:,} {kind} ({path.stat().st_size / 1e6:.1f} MB): "
                f"{ours:.2f} s, {ours / theirs:.0f} times pandas.read_csv ({theirs:.3f} s)"
            )


if __name__ == "__main__":
    main()
