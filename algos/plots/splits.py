"""The rows that a plot shows, and their labels."""

from typing import Any

import numpy as np

from trainalgo.algos.engine.errors import require
from trainalgo.data import DataError, Dataset

Classes = tuple[str, ...] | None


def rows_to_show(source: Any, split: Any) -> tuple[dict[str, np.ndarray], Classes]:
    """The arrays of `split`, and the names of its classes.

    `split` is the name of one of an algorithm's splits, or whatever `Dataset` takes as one. None
    is the validation split, or failing that the training split.
    """
    dataset = getattr(source, "dataset", None)
    classes = getattr(source if dataset is None else dataset, "classes", None)
    if split is None or isinstance(split, str):
        require(
            isinstance(dataset, Dataset),
            "Only an algorithm with a Dataset has splits to choose from. Pass the rows too, such "
            "as data['test'].",
        )
        assert dataset is not None
        default = "validation" if "validation" in dataset else "train"
        return dataset[default if split is None else split], classes
    require(not isinstance(split, Dataset), "Pass one split, such as data['test'], not all.")
    try:
        given = Dataset(split, classes=classes)
    except DataError as error:
        text = str(error).replace("split 'train'", "the split").replace("Split 'train'", "It")
        raise DataError(f"These rows cannot be plotted. {text}") from None
    require("features" in given["train"], f"The split needs 'features', not {[*given['train']]}.")
    return given["train"], given.classes


def class_numbers(target: Any) -> np.ndarray:
    """`[rows]`, from class numbers `[rows]` or `[rows, 1]`, or shares `[rows, classes]`."""
    target = np.asarray(target[:]).reshape(len(target), -1)
    return target[:, 0].astype(int) if target.shape[1] == 1 else target.argmax(-1)


def class_name(number: int, classes: Classes) -> str:
    return classes[number] if classes and number < len(classes) else str(number)
