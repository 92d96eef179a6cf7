"""`predict_file`: applying a saved run to a file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from trainalgo.data import ReadOptions
from trainalgo.data.assembly import NewRows
from trainalgo.data.loading import read_new_rows
from trainalgo.data.spelling import category_key

from ..engine.errors import ConfigError, nearest, require
from ..engine.options import check_amount
from ..engine.step.trees import Batch
from ..tasks.targets import SAMPLE_WEIGHT
from .forward import map_batches
from .predictor import label_lists
from .result_files import check_output, write_results
from .run_info import RunInfo
from .trained_run import TrainedRun, load_run

if TYPE_CHECKING:  # pandas is slow to import, so it and the table readers load where they are used
    import pandas as pd

    from .file_metrics import Truth

Results: TypeAlias = "tuple[pd.DataFrame, dict[str, float]]"  # the columns, and the metrics
DEFAULT_COVERAGE = 0.9
DENIAL = re.compile(r"(?i)not|non?(\b|_)")  # the start of a label such as "not fraud"
VALUES_PER_BLOCK, MOST_NOTES = 1 << 24, 200


def _applied(
    function: Callable[[Batch], np.ndarray],
    pieces: Iterable[NewRows],
    options: ReadOptions,
    notes: list[str],
) -> tuple[np.ndarray, pd.DataFrame, Truth | None]:
    """Applies `function` to the rows that could be read.

    Returns:
        Its outputs `[readable rows, ...]`; the identifiers of all rows, with a boolean index that
        is true for the readable ones; and their labels, if the data has any.
    """
    import pandas as pd

    from .file_metrics import Truth

    outputs, identifiers, labels, weights = [], [], [], []
    for piece in pieces:
        rows, *shape = piece.inputs["features"].shape
        inputs = {name: array for name, array in piece.inputs.items() if name != SAMPLE_WEIGHT}
        # Images and mapped arrays are read only when sliced, so blocks bound the memory.
        size = max(VALUES_PER_BLOCK // int(np.prod(shape)), 1)
        if rows:
            outputs.append(map_batches(function, inputs, size))
        readable = np.ones(rows, bool) if piece.readable is None else piece.readable
        cells = {name: np.asarray(column, object) for name, column in piece.identifiers.items()}
        identifiers.append(pd.DataFrame(cells, readable, dtype=object))
        if (given := piece.labels) is not None:
            labels.append(given if isinstance(given, pd.DataFrame) else pd.Series(given))
            weights.append(piece.inputs.get(SAMPLE_WEIGHT, np.ones(rows)))
    require(outputs, "The data has no row that can be read.")
    truth = Truth(pd.concat(labels), np.concatenate(weights), options, notes) if labels else None
    values = np.concatenate(outputs)
    is_precise = values.dtype == np.float64  # a target too large for float32
    return values.astype(np.float64 if is_precise else np.float32), pd.concat(identifiers), truth


def _with_bounds(
    run: TrainedRun, coverage: float | None, notes: list[str]
) -> Callable[[Batch], np.ndarray]:
    """Gives predictions `[rows, 1, ...]` or, with lower and upper bounds, `[rows, 3, ...]`."""

    def predict(inputs: Batch) -> np.ndarray:
        parts = [run.predict(inputs)]
        if coverage is not None or run.info.require_task().intervals:
            share = DEFAULT_COVERAGE if coverage is None else coverage
            try:
                parts += run.predict_interval(inputs, share)
                notes.append(
                    f"The bounds lower and upper are to hold {100 * share:g}% of new targets "
                    "(--coverage changes this)."
                )
            except ConfigError as error:
                if coverage is not None:
                    raise
                notes.append(f"There are no bounds at the default --coverage. {error}")
        return np.stack(parts, 1)

    return predict


def positive_class(classes: Sequence[str], threshold: float | None, positive: str | None) -> int:
    require(
        len(classes) == 2 or (threshold is None and positive is None),
        "--threshold and --positive are for a run that chooses between two classes.",
    )
    if positive is None:
        second_denies = len(classes) == 2 and DENIAL.match(classes[1])
        return 0 if second_denies and not DENIAL.match(classes[0]) else 1
    keys = [category_key(label) or label for label in classes]
    key = category_key(str(positive)) or positive
    require(
        key in keys, f"--positive {positive!r} is not a class. {nearest(str(positive), classes)}"
    )
    return keys.index(key)


def _typed(classes: Sequence[str]) -> Any:
    """The labels as integers or booleans if all of them are, as pandas would read them."""
    import pandas as pd

    if set(classes) == {"False", "True"}:
        return pd.array([label == "True" for label in classes], "boolean")
    whole = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", label) for label in classes)
    return pd.array([*map(int, classes)], "Int64") if whole else np.array(classes)


def _value_results(values: np.ndarray, names: Sequence[str], truth: Truth | None) -> Results:
    """`values` are as `_with_bounds` gives them."""
    import pandas as pd

    parts = values.reshape(*values.shape[:2], -1).swapaxes(0, 1)  # [1 or 3, rows, targets]
    names = names if len(names) == parts.shape[2] else [*map(str, range(parts.shape[2]))]
    columns = {
        kind + f"_{name}" * (len(names) > 1): part[:, index]
        for index, name in enumerate(names)
        for kind, part in zip(("prediction", "lower", "upper"), parts, strict=False)
    }
    return pd.DataFrame(columns), truth.of_values(names, parts[0], [*parts[1:]]) if truth else {}


def _label_results(
    info: RunInfo, values: np.ndarray, truth: Truth | None, threshold: float
) -> Results:
    """`values` are probabilities `[rows, labels]`. Choices take the form of the training file."""
    import pandas as pd

    names = info.output_names or tuple(map(str, range(values.shape[1])))
    chosen = values >= threshold
    if isinstance(info.preprocessing and info.preprocessing.target, str):
        results = pd.DataFrame({"prediction": [*map("|".join, label_lists(chosen, names))]})
    else:
        results = pd.DataFrame(chosen, columns=[f"prediction_{n}" for n in names]).astype("Int64")
    shares = pd.DataFrame(values, columns=[f"probability_{name}" for name in names])
    metrics = truth.of_labels(names, values, threshold) if truth else {}
    return pd.concat([results, shares], axis="columns"), metrics


def _class_results(
    info: RunInfo,
    values: np.ndarray,
    truth: Truth | None,
    threshold: float | None,
    positive: int,
    notes: list[str],
) -> Results:
    """`values` are probabilities `[rows, classes]`."""
    import pandas as pd

    task, classes = info.require_task(), info.classes or tuple(map(str, range(values.shape[1])))
    chosen = task.choose(values)
    if threshold is not None:
        chosen = np.where(np.greater_equal(values[:, positive], threshold), positive, 1 - positive)
    results = pd.DataFrame(values, columns=[f"probability_{label}" for label in classes])
    results.insert(0, "prediction", _typed(classes)[chosen])
    metrics = truth.of_classes(classes, values, chosen, positive) if truth else {}
    if len(classes) == 2 and (metrics or threshold is not None or task.class_weights):
        notes.append(
            f"The positive class is {classes[positive]!r}, predicted from a probability of "
            f"{threshold or task.threshold(positive):.3g} (--positive and --threshold change this)."
        )
    return results, metrics


def predict_file(
    run: TrainedRun | str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    threshold: float | None = None,
    positive: str | None = None,
    coverage: float | None = None,
    keep: Sequence[str] = (),
    embed: bool = False,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
) -> pd.DataFrame:
    """A row of results for each example of `data`, in order, read with the run's preprocessing.

    Args:
        run: a run directory, or what `load_run` made of it.
        data: a file or folder of the kind that the run was trained on, or a DataFrame.
        out: a .csv or .tsv file to write the results to.
        threshold: with two classes, the probability from which the positive one is predicted; with
            several labels, each of them.
        positive: that class. Default: the second, unless that is a denial such as "not fraud".
        coverage: the share of targets that an ensemble's bounds are to hold. Default: 0.9.
        keep: a table's columns to copy to the results, beside its identifiers.
        embed: give the embeddings of a pretext run or a pretrained encoder, as a run that had no
            labels always does.

    Returns:
        The identifiers, `prediction`, and `probability_<label>` for each class or label. An
        ensemble's number has `lower` and `upper`. With several targets, these end in `_<target>`.
        Its `attrs` hold "notes" on how the data was read, and "metrics", which are empty if it has
        no labels.
    """
    import pandas as pd

    run = run if isinstance(run, TrainedRun) else load_run(run)
    require(
        run.info.kind in ("supervised", "pretext"),
        f"{run.logdir} is not a run on labels or a pretext run; use its infer() in Python.",
    )
    info, notes = run.info, list[str]()
    kind = "embedding" if embed or info.task is None else info.task.kind
    check_amount("--threshold", threshold, positive=True, below=1)
    check_amount("--coverage", coverage, positive=True, below=1)
    require(
        coverage is None or kind == "regression", "--coverage is for a run that predicts numbers."
    )
    classes = run.classes or () if kind == "classification" else ()
    positive_index = positive_class(classes, None if kind == "multilabel" else threshold, positive)
    if out is not None:
        check_output(out := Path(out).expanduser(), data)
    keep = [keep] if isinstance(keep, str) else keep
    functions = {"embedding": run.embed, "regression": _with_bounds(run, coverage, notes)}
    pieces = read_new_rows(data, run.preprocessing, options, keep, notes)
    function = functions.get(kind, run.predict_proba)
    values, identifiers, truth = _applied(function, pieces, options, notes)

    metrics: dict[str, float] = {}
    if kind == "embedding":
        results = pd.DataFrame(values.reshape(len(values), -1)).add_prefix("embedding_")
    elif kind == "regression":
        results, metrics = _value_results(values, info.output_names, truth)
    elif kind == "multilabel":
        results, metrics = _label_results(info, values, truth, threshold or 0.5)
    else:
        results, metrics = _class_results(info, values, truth, threshold, positive_index, notes)

    results = results.set_axis(np.flatnonzero(identifiers.index)).reindex(range(len(identifiers)))
    for position, (name, cells) in enumerate(identifiers.items()):
        results.insert(position, f"input_{name}" if name in results else name, cells.to_numpy())
    if isinstance(data, pd.DataFrame):
        results.index = data.index
    if out is not None:
        write_results(Path(out), results)
    notes = list(dict.fromkeys(notes))
    if len(notes) > MOST_NOTES:  # each piece of a folder of shards may add its own
        notes[MOST_NOTES - 1 : -1] = [f"And {len(notes) - MOST_NOTES:,} more such notes."]
    results.attrs = {"notes": notes, "metrics": metrics}
    return results
