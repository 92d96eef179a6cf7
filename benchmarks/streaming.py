"""Time and peak resident memory of each streamed source, at some rows and at ten times as many.

python benchmarks/streaming.py [arrays] [shards] [images]

Each measurement is a new process with an empty cache. "first" is an epoch with its compilation,
then an evaluation of every split; "epoch" is one more epoch, which has no fixed cost to hide
behind. It needs 1.2 GB in the temporary folder, and Linux or macOS.
"""

import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

# Enough to fill the prefetch windows and the sample that preprocessing is fitted on.
ROWS = {"arrays": 100_000, "shards": 150_000, "images": 3_000}
BLOCK_ROWS, CLASSES = 50_000, 4


def write_arrays(folder: Path, rows: int, random: np.random.Generator) -> None:
    features = np.lib.format.open_memmap(folder / "features.npy", "w+", np.float32, (rows, 256))
    for start in range(0, rows, BLOCK_ROWS):
        features[start : start + BLOCK_ROWS] = random.random((BLOCK_ROWS, 256), np.float32)
    np.save(folder / "target.npy", features[:, :CLASSES].argmax(1))


def write_shards(folder: Path, rows: int, random: np.random.Generator) -> None:
    import pandas as pd

    for index in range(rows // BLOCK_ROWS):
        values = random.normal(size=(BLOCK_ROWS, 8))
        frame = pd.DataFrame(values).add_prefix("x")
        frame["city"] = random.choice(["Oslo", "Lima", "Pune"], BLOCK_ROWS)
        frame["label"] = np.array(list("abcd"))[values[:, :CLASSES].argmax(1)]
        frame.to_parquet(folder / f"part-{index:03}.parquet")


def write_images(folder: Path, rows: int, random: np.random.Generator) -> None:
    from PIL import Image

    contents = []
    for _ in range(100):
        image = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
        image.resize(random.integers(64, 128, 2).tolist()).save(file := io.BytesIO(), "JPEG")
        contents.append(file.getvalue())
    for label in range(CLASSES):
        (folder / str(label)).mkdir()
    for row in range(rows):
        (folder / str(row % CLASSES) / f"{row}.jpg").write_bytes(contents[row % len(contents)])


def measure(source: str, folder: Path) -> dict[str, float]:
    os.environ["XDG_CACHE_HOME"] = str(folder / ".cache")
    from trainalgo.algos import Execution, SupervisedTraining
    from trainalgo.data import ReadOptions, load_dataset
    from trainalgo.data.images import reader as image_reader  # noqa: F401
    from trainalgo.data.tables.shards import reader as shard_reader  # noqa: F401
    from trainalgo.models import MLP

    started, cpu_started = time.perf_counter(), time.process_time()
    options = ReadOptions(numeric_bins=16) if source == "shards" else ReadOptions()
    data = load_dataset(folder, options=options)
    loaded = time.perf_counter()
    crop = 0.125 if source == "images" else 0.0
    model, quiet = MLP(hidden=(32,), outputs=CLASSES), Execution(progress=False)
    algo = SupervisedTraining(
        folder / ".run", data, 256, model, epochs=1, random_crop=crop, execution=quiet
    )
    algo.run()
    for split in data:
        algo.evaluate(split)
    ran, cpu = time.perf_counter(), time.process_time() - cpu_started
    algo.train_epoch()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "load s": loaded - started,
        "first s": ran - loaded,
        "both s": ran - started,
        "both CPU s": cpu,
        "epoch s": time.perf_counter() - ran,
        "peak MiB": peak / (2**20 if sys.platform == "darwin" else 2**10),
    }


def in_new_process(function, *arguments):
    """Writing too, since a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(source: str) -> None:
    write = {"arrays": write_arrays, "shards": write_shards, "images": write_images}[source]
    found = {}
    for rows in (ROWS[source], 10 * ROWS[source]):
        with tempfile.TemporaryDirectory() as name:
            in_new_process(write, Path(name), rows, np.random.default_rng(0))
            found[f"{rows:,} rows"] = in_new_process(measure, source, Path(name))
    few, many = found.values()
    found["ratio"] = {name: many[name] / few[name] for name in few}
    print(f"{source:16}", *(f"{name:>10}" for name in few))
    for label, values in found.items():
        print(f"{label:>16}", *(f"{value:10.2f}" for value in values.values()), flush=True)


if __name__ == "__main__":
    for source in sys.argv[1:] or ROWS:
        compare(source)
