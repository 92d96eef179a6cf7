"""A run's results, as `summary.json` and on standard output."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainalgo import algos
from trainalgo.algos import DivergenceError
from trainalgo.algos.engine.storage.run_directory import SUMMARY_FORMAT, write_json
from trainalgo.algos.tasks.guessing import against_guessing


def summarize(
    algo: "algos.TrainingAlgo", further: Mapping[str, Mapping[str, float]] | None = None
) -> None:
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
