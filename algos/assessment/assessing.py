"""`assess`: scoring a trained model on the rows that it was not trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainalgo.data import TablePreprocessing

from ..engine.errors import ConfigError, require
from ..engine.reporting.progress_bar import waiting
from ..supervised import SupervisedTraining
from . import importance, rivals
from .held_out import NETWORK, Outputs, Part, Scored, parts_of, sample, table_of
from .result import Assessment
from .scores import score_all
from .wording import doubts

# Each resample costs the scored rows times the outputs, and the baselines hold their features.
FEWEST_SCORED, MOST_SCORED, MOST_PREDICTIONS, MOST_FEATURES = 2000, 200_000, 1e6, 5e7


def score_part(part: Part, total: int, compare: bool, explain: bool) -> Scored:
    """Predicts for one part of `total` held-out rows.

    `compare` adds the baselines, and `explain` the importance of the columns.
    """
    outputs, table, notes = Outputs.of(part.algo), table_of(part.algo), list[str]()
    by_outputs = MOST_PREDICTIONS / outputs.width / len(outputs.names)
    by_features = MOST_FEATURES / len(rivals.are_categories(table, for_trees=False))
    most = int(np.clip(min(by_outputs, by_features), FEWEST_SCORED, MOST_SCORED))
    if total > most:
        notes.append(f"To save time, a random sample of the {total:,} held-out rows is scored.")
        some = sample(len(part.held), len(part.held) * most / total)
        part, total = replace(part, held=part.held.among(some)), most
    held = part.held
    predictions = {NETWORK: held.map(part.predict)}
    if compare:
        predictions |= rivals.rival_predictions(part, outputs, notes)
    scored = Scored(held.truth, held.weights, *held.units(), predictions, notes=notes)
    # The intervals were fitted to the members' errors on these rows, so only a test checks them.
    if outputs.task.intervals and part.member is None:
        try:
            scored = replace(scored, bounds=held.map(part.bounds))
        except ConfigError as error:
            notes.append(f"There are no prediction intervals to check. {error}")
    if explain and len(table.columns) > importance.MOST_COLUMNS:
        notes.append(f"With over {importance.MOST_COLUMNS:,} columns, none is given an importance.")
    elif explain:
        budget = importance.rows_to_shuffle(part)
        some = sample(len(held), max(len(held) * budget / total, 2))
        repeats = int(np.clip(budget // total, 1, importance.MOST_REPEATS))
        found = importance.loss_increases(replace(part, held=held.among(some)), outputs, repeats)
        scored = replace(scored, shuffled=np.isin(np.arange(len(held)), some), increases=found)
    return scored


def score_split(
    algo: SupervisedTraining, split: str, compare: bool, explain: bool
) -> dict[str, Scored]:
    """`{split: its predictions}`, or nothing if there is no such split."""
    parts = parts_of(algo, split)
    total = sum(len(part.held) for part in parts)
    with waiting("Scoring beside the baselines", algo.execution.progress):
        scored = [score_part(part, total, compare, explain) for part in parts]
    return {split: Scored.joined(scored)} if scored else {}


def assessment_of(
    algo: SupervisedTraining,
    splits: dict[str, Scored],
    folds: Sequence[dict[str, Any]] = (),
    notes: Sequence[str] = (),
) -> Assessment:
    """The first of `splits` is the one that the report looks at closely."""
    outputs, summary = Outputs.of(algo), dict[str, Any]()
    notes, usable = [*notes], {}
    for split, scored in splits.items():
        if not np.isfinite(scored.predictions[NETWORK]).all():
            notes.append(
                "The network predicts values that are not finite. Lower the learning rate."
            )
            continue
        usable[split], summary[split] = scored, score_all(scored, outputs)
        notes += [*scored.notes, *doubts(scored, outputs, summary[split])]
        if scored.increases:
            summary["importance"] = importance.importance(scored, outputs)
    if folds and "cross_validation" in summary:
        summary["cross_validation"]["folds"] = list(folds)
    if usable and algo.attachments.get("config.json", {}).get("warm_start"):
        notes.append("The network started from an earlier run, whose data the baselines lack.")
    if not splits:
        notes.append("No rows were held out, so nothing says how the model does on new ones.")
    return Assessment(summary | {"notes": list(dict.fromkeys(notes))}, algo, usable)


def assess(algo: SupervisedTraining) -> Assessment:
    """Scores a model of a table beside a linear model and boosted trees, with 95% intervals.

    The rows are those of `test`, or without that split those of `validation`. If the run has a
    `logdir`, the report is written there as `report.html`.

    Args:
        algo: an algorithm that has run, on a table from `load_dataset`.
    """
    require(
        isinstance(algo, SupervisedTraining)
        and isinstance(algo.as_dataset().preprocessing, TablePreprocessing),
        "assess takes a supervised algorithm with its table, such as "
        "supervised_recipe(logdir, load_dataset(file)), after its run().",
    )
    found = assessed(algo)
    found.write()
    return found


def assessed(algo: SupervisedTraining) -> Assessment:
    """What `assess` returns, with nothing written."""
    splits = score_split(algo, "test", True, True) or score_split(algo, "validation", True, True)
    return assessment_of(algo, splits)
