"""`load_videos`: clips and stills, with whatever ground truth they have."""

import os

from trainalgo.data.dataset import Dataset
from trainalgo.data.errors import DataError, listing
from trainalgo.data.video_built_in import BUILT_IN, generate_splits
from trainalgo.data.video_options import VideoOptions


def load_videos(
    data: str | os.PathLike[str],
    test_data: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    options: VideoOptions = VideoOptions(),  # noqa: B008 (frozen)
) -> Dataset:
    """Generates clips and divides them into `train`, `validation` and `test`."""
    if not isinstance(data, str) or data not in BUILT_IN or test_data is not None:
        raise DataError(f"--data is {data!r}; choose from {listing(BUILT_IN)}.")
    splits = generate_splits(data, seed, options)
    dataset = Dataset(splits["train"], splits.get("validation"), splits.get("test"))
    train = dataset["train"]
    dataset.description = {
        "rows": sum(map(dataset.rows, dataset)),
        "frames": train["features"].shape[1],
        "size": train["features"].shape[2],
        "max_objects": train["boxes"].shape[2] if "boxes" in train else None,
        "arrays": list(train),
    }
    sizes = ", ".join(f"{dataset.rows(name):,} {name}" for name in dataset)
    dataset.notes.append(f"Rows per split, with seed {seed}: {sizes}.")
    return dataset
