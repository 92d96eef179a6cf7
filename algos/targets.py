"""What a data set's targets are, and whether a model's output can match them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainalgo.algos.engine.errors import nearest, require
from trainalgo.algos.predictions import Task
from trainalgo.data import DataError, Dataset
from trainalgo.data.arrays import first_bad_label
from trainalgo.data.lazy_rows import blocks, is_streamed
from trainalgo.data.streams import all_targets, sample_of


def _is_distribution(target: np.ndarray) -> bool:
    if target.ndim != 2 or target.shape[1] < 2:
        return False
    return all(b.min() >= 0 and np.allclose(b.sum(1), 1, atol=1e-3) for _, b in blocks(target))


def _moments(target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation over the rows, in float64."""
    if not is_streamed(target):
        return target.mean(0, dtype=np.float64), target.std(0, dtype=np.float64)
    mean: Any = sum(block.sum(0, dtype=np.float64) for _, block in blocks(target)) / len(target)
    squares = sum(np.square(block - mean).sum(0) for _, block in blocks(target))
    return mean, np.sqrt(squares / len(target))


def _is_one_per_row(target: np.ndarray) -> bool:
    return target.size == len(target)


def infer_task(dataset: Any, kind: str, standardize: bool) -> Task:
    require(
        isinstance(dataset, Dataset),
        f"dataset is a {type(dataset).__name__}; pass trainalgo.data.Dataset.from_arrays(x, y).",
    )
    if missing := {"features", "target"} - dataset["train"].keys():
        raise DataError(
            f"Supervised training needs {min(missing)!r}: pass splits as (x, y), or name a "
            "loader's columns with Dataset(..., columns={'features': ..., 'target': ...})."
        )
    target = sample_of(dataset["train"])["target"]
    if kind == "auto":
        labelled = _is_one_per_row(target) and (target.dtype.kind in "biu" or dataset.classes)
        kind = "classification" if labelled or _is_distribution(target) else "regression"
    shapes = (dataset["train"]["features"].shape[1:], target.shape[1:])
    if not standardize:
        return Task(kind, *shapes)
    require(kind == "regression", "standardize_target is for regression; this is classification.")
    center, spread = _moments(all_targets(dataset["train"], "Pass standardize_target=False."))
    center, spread = (np.asarray(x, np.float32) for x in (center, spread + (spread == 0)))
    return Task(kind, *shapes, center, spread)


def check_fit(dataset: Dataset, task: Task, output: Any) -> None:
    """`output` has the shape of the model's result for a batch."""
    require(hasattr(output, "shape"), "The model must return one array, [batch, outputs].")
    width = math.prod(output.shape[1:])
    if task.kind == "regression":
        require(
            width == math.prod(task.target_shape),
            f"The model has {width} outputs, but each float target holds "
            f"{math.prod(task.target_shape)}. Change the model, or if these are class numbers, "
            "pass task='classification'.",
        )
        return
    require(output.ndim <= 2, f"The model must return [batch, classes], not {output.shape}.")
    classes = max(width, 2)
    require(
        dataset.classes is None or len(dataset.classes) == classes,
        f"The model has {width} outputs, but there are {len(dataset.classes or ())} classes.",
    )
    for name, split in dataset.splits.items():
        if "target" in split:
            check_targets(name, sample_of(split)["target"], width)


def check_targets(name: str, target: np.ndarray, width: int, within: str = "") -> None:
    """Raises unless a classifier with `width` outputs can learn `target`."""
    classes = max(width, 2)
    if not _is_one_per_row(target):
        if target.shape[1:] != (classes,) or not _is_distribution(target):
            raise DataError(
                f"The {name} targets have shape {target.shape}. For a model with {width} "
                f"outputs they must be class numbers [rows], or [rows, {classes}] with rows "
                "that sum to 1."
            )
    elif bad := first_bad_label(target, classes):
        raise DataError(
            f"Row {bad[0]} of {within}the {name} split has the label {bad[1]}, but a "
            f"model with {width} outputs takes whole numbers from 0 to {classes - 1}. Number "
            "the classes from 0, give the model more outputs, or pass task='regression'."
        )


def class_weights(dataset: Dataset, chosen: Any, classes: int) -> np.ndarray:
    """Float32 `[classes]`. "balanced" gives each class of the training split an equal share."""
    if isinstance(chosen, str):
        require(chosen == "balanced", f"class_weights cannot be {chosen!r}; try 'balanced'.")
        target = all_targets(dataset["train"], "Pass class_weights as numbers.")
        per_row = _is_one_per_row(target)
        counts: Any = sum(
            np.bincount(part.ravel().astype(int), minlength=classes) if per_row else part.sum(0)
            for _, part in (blocks(target) if is_streamed(target) else [(0, target)])
        )
        return (len(target) / classes / np.where(counts > 0, counts, np.inf)).astype(np.float32)
    if isinstance(chosen, Mapping):
        names = list(dataset.classes or map(str, range(classes)))
        for label in map(str, chosen):
            require(
                label in names, f"class_weights names no class {label!r}. {nearest(label, names)}"
            )
        by_name = {str(label): weight for label, weight in chosen.items()}
        chosen = [by_name.get(name, 1.0) for name in names]
    try:
        weights = np.asarray(chosen, np.float32)
    except (TypeError, ValueError):
        weights = np.zeros(0, np.float32)
    require(
        weights.shape == (classes,)
        and np.isfinite(weights).all()
        and 0 <= weights.min() < weights.sum(),
        f"class_weights must be {classes} numbers, none negative and not all zero; got {chosen}.",
    )
    return weights
