"""Which rows pre-train, which carry labels, and which are held out in turn."""

import numbers
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from trainalgo.data import DataError, Dataset
from trainalgo.data.lazy_rows import is_on_disk, select
from trainalgo.data.splitting import split_by_group, split_by_rank

from ..engine.errors import listed, require, warn
from ..engine.options import check_count
from ..finetuning import output_count
from ..tasks import targets
from ..tasks.folds import GroupsAndTimes, inputs_of, make_folds, rows_apart
from ..tasks.resampling import trained_on

SPLITS = ("train", "validation", "unlabelled", "test")
VALIDATION_SHARE, FEWEST_VALIDATED, MOST_VALIDATED = 0.05, 32, 2048
FEWEST_LABELS, FEWEST_PER_CLASS_TO_TUNE = 4, 5
DEFAULT_FOLDS, MOST_LABELS_FOR_FOLDS = 5, 2000


def check_splits(dataset: Dataset) -> None:
    require(
        isinstance(dataset, Dataset) and "features" in dataset["train"],
        "dataset must be a trainalgo.data.Dataset of features, such as "
        "Dataset(train=(x, y), unlabelled=more_x, test=(x_test, y_test)).",
    )
    others = [name for name in dataset if name not in SPLITS]
    require(not others, f"The split {listed(others)} has no use here; use {listed(SPLITS)}.")
    for name, split in dataset.splits.items():
        require(
            not any(isinstance(split.get(key), dict) for key in ("features", "target")),
            f"Split {name!r} has a dict as 'features' or 'target'; the comparison takes arrays.",
        )
        require(
            "sample_weight" not in split,
            f"Split {name!r} has a sample_weight, but the comparison counts all rows alike. Leave "
            "it out, or use FineTuning.",
        )


def _take(inputs: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {
        key: select(array, rows) if is_on_disk(array) else array[rows]
        for key, array in inputs.items()
    }


def _early_stopping_rows(ties: GroupsAndTimes, rows: int, count: int, seed: int) -> np.ndarray:
    """About `count` row numbers to validate on; none if the groups or times cannot spare them."""
    if ties.groups is None and ties.times is None:
        return np.random.RandomState([seed, 1]).permutation(rows)[:count]
    shares = {"validation": count / rows, "test": 0}
    with suppress(DataError):  # one group, or one time
        if ties.times is not None:
            parts = split_by_rank(ties.times, **shares)
        else:
            parts = split_by_group(np.asarray(ties.groups), seed=seed, strata=None, **shares)
        held = ties.apart_from(parts["train"], parts["validation"])
        if 1 < len(held) <= rows / 2:
            return held
    return np.arange(0)


def pretext_data(dataset: Dataset, seed: int, kind: str = "table") -> Dataset:
    """The inputs of every row but the test's, with a share set aside for early stopping."""
    names = [name for name in SPLITS[:-1] if name in dataset]
    pool, ties = inputs_of(dataset, names), GroupsAndTimes.of(dataset, names, search_tables=True)
    if "unlabelled" in dataset and "test" in dataset:
        first = sum(map(dataset.rows, names[:-1]))
        kept = np.r_[:first, first + rows_apart(dataset, "unlabelled", ["test"])]
        if len(kept) < len(pool["features"]):
            pool, ties = _take(pool, kept), ties.among(kept)
    rows = len(pool["features"])
    count = int(min(max(VALIDATION_SHARE * rows, FEWEST_VALIDATED), MOST_VALIDATED))
    # The loss of images and series says little about when to stop, so few rows are not given up.
    if count > (0.25 if kind == "table" else VALIDATION_SHARE) * rows:
        return dataset.with_splits({"train": pool})
    held = _early_stopping_rows(ties, rows, count, seed)
    parts = {"train": np.setdiff1d(np.arange(rows), held), "validation": held}
    return dataset.with_splits({n: _take(pool, part) for n, part in parts.items() if len(part)})


@dataclass(frozen=True)
class LabelledRows:
    """The rows whose labels may be used. Nothing else picks a rate, a length or a model.

    Attributes:
        data: a data set whose `train` split is these rows.
        outputs: the number of classes, or 1 for regression.
        folds: the row numbers that each fold holds out.
        ties: the groups and times that the folds respect.
        test: `(inputs, target)` of the test rows that copy no labelled row, if there is a test.
        test_groups: `[test rows]`, if some of them belong together.
    """

    data: Dataset
    kind: str
    outputs: int
    folds: list[np.ndarray]
    ties: GroupsAndTimes
    test: tuple[dict[str, np.ndarray], np.ndarray] | None
    test_groups: np.ndarray | None

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        return inputs_of(self.data, ["train"])

    @property
    def target(self) -> np.ndarray:
        return self.data["train"]["target"]

    @property
    def held_out_target(self) -> np.ndarray:
        return self.target[np.concatenate(self.folds)]

    @property
    def classes(self) -> int:
        """Their number, or 0 for regression."""
        return self.outputs if self.kind == "classification" else 0

    @property
    def can_tune(self) -> bool:
        """Whether folds can tell settings apart. With fewer labels they often lack a class."""
        return len(self.target) >= FEWEST_PER_CLASS_TO_TUNE * max(self.classes, 4)

    def trained_on(self, fold: np.ndarray) -> np.ndarray:
        """The row numbers to train on while `fold` is held out: earlier rows, or all others."""
        return trained_on(fold, len(self.target), self.ties.times)


def _label_count(labels: float | None, available: int) -> int:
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


def labelled_rows(
    dataset: Dataset,
    labels: float | None,
    folds: int | None,
    task: str,
    seed: int,
    usual_folds: int = DEFAULT_FOLDS,
) -> LabelledRows | None:
    """Draws the `labels` rows to use, and their folds. None if there are no labels."""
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
    labelled = [name for name in SPLITS[:2] if name in dataset and "target" in dataset[name]]
    target = np.concatenate([dataset[name]["target"].ravel() for name in labelled])
    tested = dataset["test"].get("target", ()) if "test" in dataset else ()
    require(
        not (np.isnan(target).any() or np.isnan(tested).any()),
        "The comparison takes no NaN in 'target'. Put those rows in a split called 'unlabelled'.",
    )
    dtype = np.int32 if kind == "classification" else np.result_type(target, np.float32)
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
    # The draw is not stratified, since that would use the labels that are meant to be hidden.
    rows = np.sort(random.permutation(len(target))[:count])
    target = target[rows].astype(dtype)
    require(np.ptp(target) > 0, f"All {count} labels are the same. Use more labels.")

    outputs = output_count(dataset, kind)
    names = None
    if kind == "classification":
        names = dataset.classes or tuple(map(str, range(outputs)))
        if absent := [name for index, name in enumerate(names) if index not in target]:
            warn(f"None of the {count} labels is {listed(absent)}, so no model will predict that.")
    train = _take(inputs_of(dataset, labelled), rows) | {"target": target}
    data = dataset.with_splits({"train": train}, classes=names)
    ties = GroupsAndTimes.of(dataset, labelled).among(rows)
    if len(labelled) == 2 and labels is None and folds in (None, 1):
        ties = ties._replace(times=None)  # the whole of `train` is trained on
        held = [ties.apart_from(*np.split(np.arange(count), [dataset.rows("train")]))]
        require(
            len(held[0]),
            "Every validation row copies a training row or shares its group. Give other rows, or "
            "pass folds=5.",
        )
    else:
        folds = folds or (usual_folds if count <= MOST_LABELS_FOR_FOLDS else 1)
        held = make_folds(ties, target if kind == "classification" else 0 * rows, folds, random)
    test = test_groups = None
    if "test" in dataset:
        require("target" in dataset["test"], "The test split has no target; call it 'unlabelled'.")
        new = rows_apart(dataset, "test", labelled)
        require(
            len(new),
            "Every test row copies a labelled row or shares its group, so a score would say "
            "nothing about new ones. Give other rows, or no test.",
        )
        truth = dataset["test"]["target"].ravel()[new].astype(dtype)
        test = _take(inputs_of(dataset, ["test"]), new), truth
        test_groups = GroupsAndTimes.of(dataset, ["test"]).among(new).groups
    return LabelledRows(data, kind, outputs, held, ties, test, test_groups)
