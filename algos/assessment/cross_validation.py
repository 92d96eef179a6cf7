"""`cross_validate`: a run for each fold of a table, each with its own preprocessing."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainalgo.data import Dataset, ReadOptions, TablePreprocessing, load_dataset
from trainalgo.data.encoder_inputs import PretrainedInputs
from trainalgo.data.labels import strata_of
from trainalgo.data.loading import Source, load_rows
from trainalgo.data.seen_rows import are_seen
from trainalgo.data.splitting import RowsBySplit, split_by_group, split_by_rank, split_rows

from ..engine.errors import require
from ..engine.options import Checkpoints, Execution, check_count
from ..engine.reporting.progress_bar import Bar, waiting
from ..engine.storage.locations import mirrored
from ..engine.storage.run_directory import REPORT, RunDirectory
from ..engine.tracing.sharing import shared_compilation
from ..recipes.labelled import loaded
from ..recipes.shared import Settings
from ..recipes.supervised import supervised_recipe, supervised_settings
from ..runs.trained_run import TrainedRun
from ..runs.warm_start.trained_rows import trained_rows
from ..supervised import SupervisedTraining
from ..tasks.folds import GroupsAndTimes, make_folds
from ..tasks.resampling import trained_on
from .assessing import assessment_of, score_part, score_split
from .held_out import Outputs, Scored, parts_of
from .result import Assessment
from .scores import main_scores

FOLDER = "folds"


@dataclass(frozen=True)
class Folds:
    """A table's labelled rows, divided for cross-validation before anything trains.

    Attributes:
        rows: for each fold, the row numbers of its splits.
        notes: sentences on the rows that are not scored.
    """

    data: Source
    target: Any
    options: ReadOptions
    earlier: TrainedRun | None
    rows: list[RowsBySplit]
    notes: list[str]
    pretrained: PretrainedInputs | None = None

    @classmethod
    def of(
        cls,
        data: Source,
        target: Any,
        options: ReadOptions,
        folds: int,
        seed: int,
        settings: Settings,
        new_rows: bool = False,
        pretrained: PretrainedInputs | None = None,
    ) -> "Folds":
        """Raises if the scores would not be sound. `settings` are the recipe's keywords."""
        check_count("--folds", folds, least=2)
        require(
            not options.sets_share("test"),
            "--folds scores every row, so it draws no test share. Leave out --test-share.",
        )
        require(
            (settings.get("checkpoints") or Checkpoints()).on_change != "continue",
            "--folds cannot continue from a different run, whose folds may have learned the rows "
            "that are now held out. Leave out on-change 'continue', and use a new --logdir.",
        )
        earlier = loaded(settings.get("warm_start"))
        undivided = replace(options, validation_share=0.0, test_share=0.0)
        fitted = earlier.preprocessing if earlier else None
        target = target or getattr(fitted, "target", None)
        whole = load_dataset(
            data, None, target, options=undivided, preprocessing=fitted, pretrained=pretrained
        )
        require(
            isinstance(whole.preprocessing, TablePreprocessing),
            "--folds is for tables. For other data, hold out a --test-share.",
        )
        require(
            "validation" not in whole,
            "--folds divides the training rows, but the folder has validation shards of its own. "
            "Move them to the training shards, or leave out --folds.",
        )
        ties, count = GroupsAndTimes.of(whole, ["train"]), whole.rows("train")
        require(folds <= count, f"--folds is {folds}, but there are only {count:,} labelled rows.")
        strata = (
            strata_of(np.asarray(whole["train"]["target"]), sure=True) if whole.classes else None
        )
        dealt = np.zeros(count) if strata is None else strata
        held, notes = make_folds(ties, dealt, folds, np.random.RandomState(seed)), []
        if len(held) < folds:
            notes.append(f"The groups or times allow only {len(held)} of the {folds} folds.")
        if ties.times is not None:
            notes.append("Each fold learns only from earlier rows, so the earliest are not scored.")
        if earlier:
            held = _unseen(held, whole, ties, earlier, data, new_rows, notes)
        share = options.validation_share
        rows = [_splits(fold, count, ties, strata, share, seed) for fold in held]
        return cls(data, target, options, earlier, rows, notes, pretrained)

    def _runs(self, final: SupervisedTraining, settings: Settings) -> Iterator[SupervisedTraining]:
        """Trains or resumes each fold in turn, within what is left of `max_time`."""
        execution: Execution = final.execution
        started = time.monotonic() - sum(final.timings.values())
        home: Path | None = None if execution.debug or not final.logdir else final.logdir / FOLDER
        folders = [home and home / f"{n + 1}-of-{len(self.rows)}" for n in range(len(self.rows))]
        if final.steps == 0:
            require(
                all(folder and (folder / "checkpoints").exists() for folder in folders),
                "--steps 0 only evaluates, and these folds have not been trained. Give a budget.",
            )
        elif home:
            RunDirectory(home.parent).reserve([FOLDER])
        # A restart has moved all the folds aside already, and trackers follow only the final run.
        own: Settings = {"checkpoints": replace(final.checkpoints, restart=None), "writer": None}
        fitted = self.earlier.preprocessing if self.earlier else None
        for number, (rows, folder) in enumerate(zip(self.rows, folders, strict=True), 1):
            Bar(lambda: execution.progress).note(f"Fold {number} of {len(self.rows)}.")
            dataset = load_rows(self.data, self.target, rows, self.options, fitted, self.pretrained)
            limit = execution.max_time
            left = limit and max(limit - (time.monotonic() - started), 1e-3)
            own |= {"execution": replace(execution, max_time=left), "warm_start": self.earlier}
            algo = supervised_recipe(folder, dataset, **settings | own)
            algo.run()
            yield algo

    def assess(self, final: SupervisedTraining, settings: Settings, report: bool) -> Assessment:
        """Trains the folds inside the folder of the run `final`, with the recipe's `settings`."""
        total, scored, folds = sum(len(rows["test"]) for rows in self.rows), [], []
        with mirrored(final.logdir), shared_compilation():
            for number, algo in enumerate(self._runs(final, settings), 1):
                for part in parts_of(algo, "test"):
                    with waiting("Scoring the fold", algo.execution.progress):
                        scored.append(own := score_part(part, total, report, report))
                    scores = main_scores(own, Outputs.of(algo))
                    folds.append({"fold": number, "rows": len(own.truth)} | scores)
        splits = {"cross_validation": Scored.joined(scored)} if scored else {}
        splits |= score_split(final, "test", report, explain=False)
        return assessment_of(final, splits, folds, self.notes)


def _unseen(
    held: list[np.ndarray],
    whole: Dataset,
    ties: GroupsAndTimes,
    earlier: TrainedRun,
    data: Source,
    new_rows: bool,
    notes: list[str],
) -> list[np.ndarray]:
    """The folds `held`, less the rows that the warm start learned and the rest of their groups."""
    seen = trained_rows(earlier, data if isinstance(data, str | os.PathLike) else None)
    if seen is None:
        require(
            new_rows,
            f"--warm-start {earlier.logdir} does not record which rows it was trained on, so no "
            "fold can be scored. Add --new-rows if it has seen none of these.",
        )
        return held
    known = np.flatnonzero(are_seen(whole, "train", seen))
    rest = [ties.apart_from(known, np.setdiff1d(fold, known)) for fold in held]
    require(
        any(map(len, rest)),
        f"--warm-start {earlier.logdir} was trained on all the rows that the folds would score. "
        "Leave out --folds or --warm-start, or add new rows.",
    )
    if lost := sum(map(len, held)) - sum(map(len, rest)):
        notes.append(f"Not scored, since the warm start was trained on them: {lost:,} rows.")
    return [fold for fold in rest if len(fold)]


def _splits(
    fold: np.ndarray,
    count: int,
    ties: GroupsAndTimes,
    strata: np.ndarray | None,
    share: float,
    seed: int,
) -> RowsBySplit:
    """`fold` as the test, and a `share` of the rows that it trains on as the validation split."""
    rows = trained_on(fold, count, ties.times)
    own, strata = ties.among(rows), None if strata is None else strata[rows]
    shares: Settings = {"validation": share, "test": 0}
    if own.times is not None:
        drawn = split_by_rank(own.times, **shares)
    elif own.groups is not None:
        drawn = split_by_group(own.groups, seed=seed, strata=strata, **shares)
    else:
        drawn = split_rows(len(rows), seed=seed, strata=strata, **shares)
    return {name: rows[places] for name, places in drawn.items()} | {"test": fold}


def cross_validate(
    logdir: str | os.PathLike[str] | None,
    data: Source,
    test_data: "Source | None" = None,
    target: Any = None,
    *,
    folds: int = 5,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
    data_seed: int | None = None,
    report: bool = True,
    new_rows: bool = False,
    pretrained: PretrainedInputs | None = None,
    **settings: Any,
) -> Assessment:
    """Trains a model on a whole table, and scores the same pipeline by cross-validation.

    Folds keep groups and copies whole, and in time learn only from earlier rows. Called again with
    the same `logdir`, it resumes.

    Args:
        logdir: the final model's run directory. The folds are runs inside it.
        data, target, options, pretrained: as for `load_dataset`. No test share is drawn.
        test_data: a further table, which the final model is scored on.
        data_seed: decides the folds. Default: `seed`.
        report: False leaves out the baselines, the importances and `report.html`.
        new_rows: vouches that a warm start with no record of its rows has seen none of these.
        **settings: keywords of `supervised_recipe`, such as `model`, `epochs` or `warm_start`.
    """
    seed = settings.get("seed", 0) if data_seed is None else data_seed
    settings["warm_start"] = earlier = loaded(settings.get("warm_start"))
    fitted = earlier.preprocessing if earlier else None
    plan = Folds.of(data, target, options, folds, seed, settings, new_rows, pretrained)
    reading = replace(options, test_share=0.0)
    dataset = load_dataset(
        data,
        test_data,
        plan.target,
        seed=seed,
        options=reading,
        preprocessing=fitted,
        pretrained=pretrained,
    )
    # The defaults follow the size of the table, and the folds are to try the final model's.
    settings = supervised_settings(dataset, **settings)
    files = {REPORT: None} | (settings.pop("attachments", None) or {})
    final = supervised_recipe(logdir, dataset, attachments=files, **settings)
    with mirrored(final.logdir):
        final.run()
        found = plan.assess(final, settings, report)
        if report:
            found.write()
    return found
