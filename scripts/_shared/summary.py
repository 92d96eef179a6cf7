"""A run's results, as `summary.json` and on standard output."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainalgo.algos.engine.errors import DivergenceError
from trainalgo.algos.engine.storage.run_directory import SUMMARY_FORMAT, write_json


def summarize(algo: Any, further: Mapping[str, Mapping[str, float]] | None = None) -> None:
    """Evaluates the weights that the run returned on every split, and adds `further` scores."""
    summary: dict[str, Any] = {
        "format": SUMMARY_FORMAT,
        "steps": algo.step,
        "finished": algo.finished,
        "best_epoch": algo.best_epoch,
        "skipped_steps": algo.skipped_steps,
        "data": algo.dataset.description,
    }
    for split in algo.dataset:
        metrics = algo.evaluate(split)
        summary[split] = {name: value for name, value in metrics.items() if np.ndim(value) == 0}
        for name in metrics.keys() - summary[split].keys():
            summary.setdefault(name, {})[split] = metrics[name].round().astype(int)
        print(f"{split:10}", *(f"{name} {v:.4f}" for name, v in summary[split].items()), sep="  ")
    for label, scores in (further or {}).items():
        summary[label] = scores
        print(label, *(f"{name} {value:.4f}" for name, value in scores.items()), sep="  ")
    weighted = getattr(algo, "class_weights", None) is not None
    if verdict := against_guessing(algo.dataset, summary, weighted):
        print(verdict)
    if algo.steps == 0 and algo.step and algo.checkpoints.on_change == "continue":
        print("These scores may be of other data, so the run's summary.json is left as it was.")
    elif algo.logdir and not algo.execution.debug:
        write_json(algo.logdir / "summary.json", summary)
        print(f"Results are in {algo.logdir}")
    if not np.isfinite(summary["train"]["loss"]):
        raise DivergenceError("The model diverged: its loss is not finite. Lower --learning-rate.")


def against_guessing(dataset: Any, summary: dict[str, Any], weighted: bool = False) -> str | None:
    """A sentence, if the model does not clearly beat a constant answer on held-out rows."""
    split = next((name for name in ("test", "validation") if name in summary), "train")
    metrics, advice = (
        summary[split],
        "The inputs may say little of the target, or it needs more training.",
    )
    if metrics.get("r2", 1) <= 0:
        return (
            f"The model does no better than always predicting the mean: its {split} R2 is "
            f"{metrics['r2']:.3f}. {advice}"
        )
    if "accuracy" not in metrics or (counts := _class_counts(dataset, summary, split)) is None:
        return None
    rows, commonest = counts.sum(), int(counts.argmax())
    majority, accuracy = counts[commonest] / rows, metrics["accuracy"]
    lead = round(accuracy * rows) - counts[commonest]
    if lead > math.sqrt(rows * majority * (1 - majority)):  # one standard error, in rows
        return None
    label = dataset.classes[commonest] if dataset.classes else commonest
    if metrics.get("roc_auc", 0) >= 0.7:
        advice = f"It does rank the rows (AUC {metrics['roc_auc']:.2f}), so use its probabilities."
    if weighted:
        advice = f"Class weights give up accuracy for the recall of rare classes. {advice}"
    return (
        f"The model does {'no' if lead <= 0 else 'hardly'} better than always predicting the "
        f"majority class, {label!r}: {accuracy:.1%} against {majority:.1%} on {rows:,} {split} "
        f"rows. {advice}"
    )


def _class_counts(dataset: Any, summary: dict[str, Any], split: str) -> np.ndarray | None:
    """How many of a split's targets are in each class; None unless there is one for each row."""
    target, weights = map(dataset[split].get, ("target", "sample_weight"))
    if weights is None and split in summary.get("confusion_matrix", ()):
        return summary["confusion_matrix"][split].sum(1)
    if not (isinstance(target, np.ndarray) and target.ndim == 1 and target.dtype.kind in "iu"):
        return None
    known = target >= 0
    shares = None if weights is None else (weights / weights.mean()).ravel()[known]
    return np.bincount(target[known].astype(np.int64), shares).round().astype(int)
