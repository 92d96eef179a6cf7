"""Which rows pre-train, which carry labels, and which are held out in turn."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainalgo.algos import targets
from trainalgo.algos.downstream import output_count
from trainalgo.algos.engine.errors import listed, require, warn
from trainalgo.algos.engine.options import check_count
from trainalgo.data import Dataset

SPLITS = ("train", "validation", "unlabelled", "test")
WATCHED_SHARE, FEWEST_WATCHED, MOST_WATCHED = 0.05, 32, 2048
FEWEST_LABELS = 5
DEFAULT_FOLDS, MOST_LABELS_FOR_FOLDS = 5, 2000
HELD_OUT_SHARE = 0.2


def check_splits(dataset: Any) -> None:
    require(
        isinstance(dataset, Dataset) and "features" in dataset["train"],
        "dataset must be a trainalgo.data.Dataset of features, such as "
        "Dataset(train=(x, y), unlabelled=more_x, test=(x_test, y_test)).",
    )
    others = [name for name in dataset if name not in SPLITS]
    require(not others, f"The split {listed(others)} has no use here; use {listed(SPLITS)}.")


def like(dataset: Dataset, **splits: Any) -> Dataset:
    twin = Dataset(**splits, classes=dataset.classes)
    twin.preprocessing, twin._frame_columns = dataset.preprocessing, dataset._frame_columns
    return twin


def pretext_data(dataset: Dataset, seed: int) -> Dataset:
    """The features of every row but the test's, with a share set aside for early stopping."""
    parts = [dataset[name]["features"] for name in SPLITS[:-1] if name in dataset]
    pool = parts[0] if len(parts) == 1 else np.concatenate(parts)
    count = int(min(max(WATCHED_SHARE * len(pool), FEWEST_WATCHED), MOST_WATCHED))
    if len(pool) < 4 * count:
        return like(dataset, train=pool)
    order = np.random.RandomState([seed, 1]).permutation(len(pool))
    return like(dataset, train=pool[np.sort(order[count:])], validation=pool[order[:count]])


@dataclass(frozen=True)
class Labelled:
    """The rows whose labels may be used. Nothing else picks a rate, a length or a model.

    Attributes:
        data: they are its `train` split.
        outputs: the number of classes, or 1 for regression.
        folds: the row numbers that each fold holds out.
        test: `(features, target)`, if there are test rows.
    """

    data: Dataset
    kind: str
    outputs: int
    folds: list[np.ndarray]
    test: tuple[np.ndarray, np.ndarray] | None

    @property
    def features(self) -> np.ndarray:
        return self.data["train"]["features"]

    @property
    def target(self) -> np.ndarray:
        return self.data["train"]["target"]

    @property
    def held_out_target(self) -> np.ndarray:
        return self.target[np.concatenate(self.folds)]

    def trained_on(self, fold: np.ndarray) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.target)), fold)


def _label_count(labels: Any, available: int) -> int:
    if labels is None:
        return available
    whole = isinstance(labels, numbers.Integral)
    require(
        isinstance(labels, numbers.Real)
        and not isinstance(labels, bool)
        and 0 <= float(labels) <= (available if whole else 1),
        f"labels must be a count of at most the {available:,} labelled rows outside the test, or a "
        f"fraction of them such as 0.01; got {labels!r}.",
    )
    return int(labels) if whole else int(labels * available + 1e-9)


def _folds(strata: np.ndarray, folds: int, random: np.random.RandomState) -> list[np.ndarray]:
    """Dealt like cards from rows sorted by class, so that each fold gets its share of each."""
    order = random.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    hands = folds if folds > 1 else round(1 / HELD_OUT_SHARE)
    return [np.sort(order[start::hands]) for start in range(folds)]


def labelled_rows(
    dataset: Dataset, labels: Any, folds: int | None, task: str, seed: int
) -> Labelled | None:
    """None if there are no labels to use."""
    check_count("folds", folds, optional=True)
    if "target" not in dataset["train"]:
        require(not labels, f"labels={labels} cannot be met: the training rows have no target.")
        return None
    if labels == 0:
        return None
    kind = targets.infer_task(dataset, task, False).kind
    require(
        dataset["train"]["target"].size == dataset.rows("train"),
        "The comparison takes one class number or one value per row, but the target has shape "
        f"{dataset['train']['target'].shape}. Use FineTuning for other targets.",
    )
    parts = [dataset[name] for name in SPLITS[:2] if name in dataset and "target" in dataset[name]]
    dtype = np.int32 if kind == "classification" else np.float32
    target = np.concatenate([part["target"].ravel() for part in parts])
    require(
        kind == "regression" or (target.min() >= 0 and not (target % 1).any()),
        "Classes must be names, or whole numbers from 0. Rows without a label go in a split "
        "called 'unlabelled'; for quantities, pass task='regression'.",
    )
    count = _label_count(labels, len(target))
    require(
        count >= FEWEST_LABELS,
        f"At least {FEWEST_LABELS} labels are needed, not {count}. Use more, or else 0.",
    )
    require(count >= (folds or 0), f"{count} labels cannot fill {folds} folds. Use fewer folds.")
    random = np.random.RandomState([seed, 2])
    # Not stratified, since that would draw on the labels that are meant to be hidden.
    rows = np.sort(random.permutation(len(target))[:count])
    target = target[rows].astype(dtype)
    features = np.concatenate([part["features"] for part in parts])[rows]
    require(np.ptp(target) > 0, f"All {count} labels are the same. Use more labels.")

    outputs = output_count(dataset, kind)
    names = dataset.classes or tuple(map(str, range(outputs)))
    data = like(dataset, train=(features, target))
    if kind == "classification":
        data.classes = names
        if absent := [name for index, name in enumerate(names) if index not in target]:
            warn(f"None of the {count} labels is {listed(absent)}, so no model will predict that.")
    if len(parts) == 2 and labels is None and folds in (None, 1):
        held = [np.arange(dataset.rows("train"), count)]
    else:
        folds = folds or (DEFAULT_FOLDS if count <= MOST_LABELS_FOR_FOLDS else 1)
        held = _folds(target if kind == "classification" else np.zeros(count), folds, random)
    test = None
    if "test" in dataset:
        require("target" in dataset["test"], "The test split has no target; call it 'unlabelled'.")
        test = dataset["test"]["features"], dataset["test"]["target"].ravel().astype(dtype)
    return Labelled(data, kind, outputs, held, test)
