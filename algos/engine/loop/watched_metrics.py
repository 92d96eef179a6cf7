"""The history columns that early stopping and the plateau schedule watch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..algorithm.interface import Algorithm
from ..errors import require
from ..progress import column_name, direction, missing_metric
from ..run_state import RunState

MetricNames = Callable[[str], tuple[list[str], list[str]]]
"""From a split's name to those of its summed metrics, and of its `Collected` ones."""


def _watched(algo: Algorithm) -> list[tuple[str, str]]:
    """Each metric, with its mode."""
    stopping, schedule = algo.early_stopping, algo.schedule
    found: list[tuple[str, str]] = [(stopping.metric, stopping.mode)] if stopping else []
    if schedule and schedule.plateau_patience is not None:
        found.append((schedule.plateau_metric, schedule.plateau_mode))
    return found


def watched_columns(algo: Algorithm) -> list[str]:
    return [column_name(metric) for metric, _ in _watched(algo)]


def check_directions(algo: Algorithm) -> None:
    for metric, mode in _watched(algo):
        direction(metric, mode)


def check_columns_exist(algo: Algorithm, names_in: MetricNames) -> None:
    """Raises before training, rather than after the first epoch."""
    watched = watched_columns(algo)
    own = algo.epoch_metrics() if watched else {}
    for column in (column for column in watched if column not in own):
        split = column.partition("/")[0]
        require(
            split in algo.as_dataset(),
            f"{column!r} is to be watched, but the data has no {split!r} split. Add one, or "
            "watch another metric, such as 'train/loss'.",
        )
        summed, collected = ([f"{split}/{name}" for name in names] for names in names_in(split))
        # The keys of a Collected's dict are known only once it has run.
        is_entry = column.startswith(tuple(f"{name}_" for name in collected))
        if not is_entry and column not in summed + collected:
            raise missing_metric(column, summed + collected)


def judge(algo: Algorithm, run: RunState, row: dict[str, Any]) -> None:
    """Counts the epoch of `row`, and keeps its weights if it is the best. An error counts none."""
    progress, stopping, schedule = run.progress, algo.early_stopping, algo.schedule
    early, plateau = replace(progress.early), replace(progress.plateau)
    is_best = stopping and early.consider(
        row, stopping.metric, stopping.mode, stopping.min_delta, algo.can_be_best(row)
    )
    if schedule and schedule.plateau_patience is not None:
        plateau.consider(row, schedule.plateau_metric, schedule.plateau_mode)
        if plateau.waited > schedule.plateau_patience:
            plateau.waited = 0
            progress.plateau_scale *= schedule.plateau_factor
    progress.early, progress.plateau = early, plateau
    if is_best:
        run.best = run.held_weights()
