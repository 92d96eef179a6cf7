"""`predict_file`: applying a saved run to a file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainalgo.data import DataError, ReadOptions
from trainalgo.data.assembly import NewRows
from trainalgo.data.labels import Labels
from trainalgo.data.loading import read_new_rows
from trainalgo.data.spelling import category_key

from ..engine.errors import listed, nearest, require
from ..engine.options import check_amount
from ..engine.step.trees import Batch
from ..tasks.scores import SCORES, scores_of_choices
from .forward import map_batches
from .result_files import check_output, write_results
from .trained_run import TrainedRun, load_run

if TYPE_CHECKING:  # pandas is slow to import, so it and the table readers load where they are used
    import pandas as pd

DENIAL = re.compile(r"(?i)not|non?(\b|_)")  # the start of a label such as "not fraud"
VALUES_PER_BLOCK, MOST_NOTES = 1 << 24, 200


def _applied(
    function: Callable[[Batch], np.ndarray], pieces: Iterable[NewRows]
) -> tuple[np.ndarray, pd.DataFrame, pd.Series | None]:
    """Applies `function` to the rows that could be read.

    Returns:
        Its outputs `[readable rows, ...]`; the identifiers of all rows, with a boolean index that
        is true for the readable ones; and their labels, if the data has any.
    """
    import pandas as pd

    outputs, identifiers, labels = [], [], []
    for piece in pieces:
        rows, *shape = piece.inputs["features"].shape
        # Images and mapped arrays are read only when sliced, so blocks bound the memory.
        size = max(VALUES_PER_BLOCK // int(np.prod(shape)), 1)
        if rows:
            outputs.append(map_batches(function, piece.inputs, size))
        readable = np.ones(rows, bool) if piece.readable is None else piece.readable
        cells = {name: np.asarray(column, object) for name, column in piece.identifiers.items()}
        identifiers.append(pd.DataFrame(cells, readable, dtype=object))
        labels += [] if piece.labels is None else [pd.Series(piece.labels)]
    require(outputs, "The data has no row that can be read.")
    return np.concatenate(outputs), pd.concat(identifiers), pd.concat(labels) if labels else None


def _positive_class(classes: Sequence[str], threshold: float | None, positive: str | None) -> int:
    check_amount("--threshold", threshold, positive=True, below=1)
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


def _class_metrics(
    labels: pd.Series,
    classes: Sequence[str],
    scored: tuple[np.ndarray, np.ndarray],
    positive: int,
    notes: list[str],
) -> dict[str, float]:
    from trainalgo.data.tables.columns.cell_parsing import locate
    from trainalgo.data.tables.target_column import class_numbers

    known, numbers = class_numbers(labels, tuple(classes))
    any_seen = (numbers >= 0).any()
    if (unseen := known & (numbers < 0)).any():
        outcome = "which count as mistakes" if any_seen else "so there are no metrics"
        notes.append(
            f"Some labels are not among {listed(classes)}, {outcome}: {locate(labels, unseen)}."
        )
    if not any_seen:
        return {}
    found = scores_of_choices(scored[0][known], scored[1][known], numbers[known], positive)
    return {"rows": int(known.sum())} | found


def _value_metrics(
    labels: pd.Series, values: np.ndarray, options: ReadOptions, notes: list[str]
) -> dict[str, float]:
    from trainalgo.data.tables.columns.cell_parsing import category_keys, locate
    from trainalgo.data.tables.target_column import read_target

    filled, frame = category_keys(labels) != "", labels.to_frame("target")
    if not filled.any():
        return {}
    try:
        target = read_target(frame, "target", Labels(values, values, None), options, notes)
    except DataError as error:  # the predictions are still useful
        notes.append(f"There are no metrics. {error}")
        return {}
    if (unusable := ~target.keep & filled).any():
        notes.append(f"Left out of the metrics, as no numbers: {locate(labels, unusable)}.")
    scored = values[target.keep, None].astype(float), target.values
    found = {name: SCORES["regression"][name](*scored) for name in ("mae", "rmse", "r2")}
    return {"rows": len(target.values)} | found


def predict_file(
    run: TrainedRun | str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    threshold: float | None = None,
    positive: str | None = None,
    keep: Sequence[str] = (),
    embed: bool = False,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
) -> pd.DataFrame:
    """A row of results for each example of `data`, in order, read with the run's preprocessing.

    Args:
        run: a run directory, or what `load_run` made of it.
        data: a file or folder of the kind that the run was trained on, or a DataFrame.
        out: a .csv or .tsv file to write the results to.
        threshold: with two classes, the probability from which the positive one is predicted.
        positive: that class. Default: the second, unless that is a denial such as "not fraud".
        keep: a table's columns to copy to the results, beside its identifiers.
        embed: give a pretext run's embeddings, as a run that had no labels always does.

    Returns:
        The identifiers, `prediction`, and `probability_<label>` for each class. Its `attrs` hold
        "notes" on how the data was read, and "metrics", which are empty if it has no labels.
    """
    import pandas as pd

    run = run if isinstance(run, TrainedRun) else load_run(run)
    require(
        run.info.kind in ("supervised", "pretext"),
        f"{run.logdir} is not a run on labels or a pretext run; use its infer() in Python.",
    )
    task = None if embed else run.info.task
    classes = run.classes or () if task else ()
    positive_index = _positive_class(classes, threshold, positive)
    if out is not None:
        check_output(out := Path(out).expanduser(), data)
    notes: list[str] = []
    keep = [keep] if isinstance(keep, str) else keep
    regresses = task is not None and task.kind == "regression"
    function = run.embed if task is None else run.predict if regresses else run.predict_proba
    pieces = read_new_rows(data, run.preprocessing, options, keep, notes)
    values, identifiers, labels = _applied(function, pieces)
    precise = regresses and values.dtype == np.float64  # a target too large for float32
    values = values.astype(np.float64 if precise else np.float32).reshape(len(values), -1)

    metrics: dict[str, float] = {}
    if task is None:
        results = pd.DataFrame(values).add_prefix("embedding_")
    elif regresses:
        results = pd.DataFrame(values).add_prefix("prediction_")
        if results.shape[1] == 1:
            results.columns = pd.Index(["prediction"])
            if labels is not None:
                metrics = _value_metrics(labels, values.ravel(), options, notes)
    else:
        classes = classes or tuple(map(str, range(values.shape[1])))
        chosen = task.choose(values)
        if threshold is not None:
            is_positive = np.greater_equal(values[:, positive_index], threshold)
            chosen = np.where(is_positive, positive_index, 1 - positive_index)
        results = pd.DataFrame(values, columns=[f"probability_{label}" for label in classes])
        results.insert(0, "prediction", _typed(classes)[chosen])
        if labels is not None:
            metrics = _class_metrics(labels, classes, (values, chosen), positive_index, notes)
        if len(classes) == 2 and (metrics or threshold is not None or task.class_weights):
            threshold = threshold or task.threshold(positive_index)
            notes.append(
                f"The positive class is {classes[positive_index]!r}, predicted from a probability "
                f"of {threshold:.3g} (--positive and --threshold change this)."
            )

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
