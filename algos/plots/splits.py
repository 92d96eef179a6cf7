"""The rows that a plot shows, and their labels."""

from typing import Any

import numpy as np

from trainalgo.data import DataError, Dataset
from trainalgo.data.loaders.streams import StreamSplit
from trainalgo.data.loaders.whole import WholeBatches
from trainalgo.data.nesting import nested
from trainalgo.data.split import Batch, join, rows_in

from ..base import TrainingAlgo
from ..engine.errors import ConfigError, require, warn

Classes = tuple[str, ...] | None
MOST_STREAMED_ROWS, MOST_STREAMED_BYTES = 100_000, 512 << 20


def rows_to_show(source: object, split: Any) -> tuple[Batch, Classes]:
    """The arrays of `split`, and the names of its classes.

    `split` is the name of one of an algorithm's splits, or whatever `Dataset` takes as one. None
    is the validation split, or failing that the training split.
    """
    dataset = source.as_dataset(required=False) if isinstance(source, TrainingAlgo) else None
    classes = getattr(source if dataset is None else dataset, "classes", None)
    if split is None or isinstance(split, str):
        if dataset is None:
            raise ConfigError(
                "Only an algorithm with a Dataset has splits to choose from. Pass the rows too, "
                "such as data['test']."
            )
        default = "validation" if "validation" in dataset else "train"
        return _as_arrays(dataset[default if split is None else split]), classes
    require(not isinstance(split, Dataset), "Pass one split, such as data['test'], not all.")
    if isinstance(split, StreamSplit):
        return _as_arrays(split), classes
    try:
        given = Dataset(split, classes=classes)
    except DataError as error:
        text = str(error).replace("split 'train'", "the split").replace("Split 'train'", "It")
        raise DataError(f"These rows cannot be plotted. {text}") from None
    require("features" in given["train"], f"The split needs 'features', not {[*given['train']]}.")
    return _as_arrays(given["train"]), given.classes


def _as_arrays(split: Batch) -> Batch:
    """Reads a streamed split into memory, up to a limit."""
    if not isinstance(split, StreamSplit):
        return split
    require(
        not isinstance(split, WholeBatches), "A plot takes rows, not whole batches. Pass arrays."
    )
    taken, rows, size = [], 0, 0
    for batch in split.batches(256):
        if rows >= MOST_STREAMED_ROWS or size >= MOST_STREAMED_BYTES:
            warn(f"The plot is of the first {rows:,} rows of the streamed split {split.name!r}.")
            break
        taken.append(batch)
        rows, size = rows + rows_in(batch), size + sum(array.nbytes for array in batch.values())
    return nested(join(taken))


def class_numbers(target: np.ndarray) -> np.ndarray:
    """`[rows]`, from class numbers `[rows]` or `[rows, 1]`, or shares `[rows, classes]`."""
    target = np.asarray(target[:]).reshape(len(target), -1)
    return target[:, 0].astype(int) if target.shape[1] == 1 else target.argmax(-1)


def class_name(number: int, classes: Classes) -> str:
    return classes[number] if classes and number < len(classes) else str(number)
