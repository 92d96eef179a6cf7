"""How many steps a run's budget comes to, and whether the run is at its end."""

from trainalgo.data.errors import counted

from .algorithm.interface import Algorithm, Budget
from .progress import EpochLengths, Progress
from .run_state import RunState


def steps_per_epoch(algo: Algorithm, run: RunState) -> int:
    return algo.steps_per_epoch or run.feed().steps_per_pass


def total_steps(algo: Algorithm, run: RunState, lengths: EpochLengths | None = None) -> int:
    """The budget in steps, for epochs of these `lengths`. Default: the run's latest."""
    if algo.steps is not None:
        return algo.steps
    if lengths := lengths or run.progress.stretch:
        return lengths.total_steps(algo.epochs)
    return algo.epochs * steps_per_epoch(algo, run)


def end_reason(algo: Algorithm, progress: Progress, step: int) -> str | None:
    """Why no further epoch should start, if so."""
    patience = algo.early_stopping.patience if algo.early_stopping else None
    if patience is not None and progress.early.waited >= max(patience, 1):
        waited = counted(progress.early.waited, "epoch")
        return f"{progress.early.column} has not improved for {waited}"
    budget = Budget.of(algo)
    if progress.stopped_under == list(budget):
        return "it was asked to stop"
    if (progress.whole_epochs if budget.unit == "epochs" else step) >= budget.limit:
        return f"its budget of {counted(budget.limit, budget.unit[:-1])} is spent"
    return None
