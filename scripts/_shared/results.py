"""What a command prints when its model is trained, and the `summary.json` that it writes."""

import shlex
from collections.abc import Callable

import numpy as np

from trainalgo import algos
from trainalgo.algos import DivergenceError
from trainalgo.algos.engine.storage.run_directory import SUMMARY_FORMAT, write_json
from trainalgo.algos.recipes.shared import Settings
from trainalgo.algos.tasks.guessing import against_guessing

from .process import working

HEADLINE_METRICS = ("accuracy", "roc_auc", "rmse", "r2", "fg_ari", "miou")


def next_command(logdir: object) -> str:
    return f"Next: trainalgo predict --run {shlex.quote(str(logdir))} --data NEW"


def _figures(scores: Settings, separator: str = "  ") -> str:
    return separator.join(f"{name} {value:.4f}" for name, value in scores.items())


def _headline(summary: Settings) -> str:
    """The main scores, on the rows that had the least part in training."""
    split = next(name for name in ("test", "validation", "train") if name in summary)
    names = [name for name in HEADLINE_METRICS if name in summary[split]] or ["loss"]
    figures = _figures({name: summary[split][name] for name in names}, ", ")
    return f"Result on the {split} rows: {figures}."


def _scored(algo: "algos.TrainingAlgo", split: str, summary: Settings) -> str:
    """Adds the metrics of `split` to `summary`, and gives them as a line."""
    from trainalgo.algos.tasks.folds import MEMBER  # imports JAX, which `--help` must not load

    metrics = algo.evaluate(split)
    summary[split] = {name: value for name, value in metrics.items() if np.ndim(value) == 0}
    for name in metrics.keys() - summary[split].keys():
        summary.setdefault(name, {})[split] = metrics[name].round().astype(int)
    line = f"{split:10}  {_figures(summary[split])}"
    if split == "validation" and MEMBER in algo.dataset.split(split).sample:
        summary["out_of_fold"] = True
        return f"{line}  (out of fold)"
    return line


def summarize(
    algo: "algos.TrainingAlgo",
    further: Settings | None = None,
    assess: "Callable[[], algos.Assessment] | None" = None,
    report: bool = False,
) -> None:
    """Evaluates the weights that the run returned on every split, and adds `further` scores.

    `assess` gives the scores with intervals, and `report` has them written as a page too.
    """
    # This imports JAX, which `--help` must not load.
    from trainalgo.algos.pretrained.encoder import encoder_record

    summary: Settings = {
        "format": SUMMARY_FORMAT,
        "steps": algo.step,
        "finished": algo.finished,
        "best_epoch": algo.best_epoch,
        "skipped_steps": algo.skipped_steps,
        "data": algo.dataset.description,
    }
    if record := encoder_record(algo.model, algo.dataset.preprocessing):
        summary["pretrained"] = record
    with working("Scoring", algo):
        lines = [_scored(algo, split, summary) for split in algo.dataset]
    for label, scores in (further or {}).items():
        summary[label] = scores
        lines.append(f"{label}  {_figures(scores)}")
    is_finite = np.isfinite(summary["train"]["loss"])
    is_saved = algo.logdir and not algo.execution.debug
    print(f"\n{_headline(summary)}")
    if is_saved and is_finite:
        print(next_command(algo.logdir))
    print("", *lines, sep="\n", flush=True)
    weighted = getattr(algo, "class_weights", None) is not None
    if verdict := against_guessing(algo.dataset, summary, weighted):
        print(verdict)
    if algo.steps == 0 and algo.step and algo.checkpoints.on_change == "continue":
        print("These scores may be of other data, so the run's summary.json is left as it was.")
    else:
        assessment = None
        if assess and is_finite:
            print(f"\n{(assessment := assess())}\n")
            summary["scores"] = assessment.summary
        if algo.logdir and is_saved:
            write_json(algo.logdir / "summary.json", summary)
            if assessment and report:
                print(f"The report is {assessment.write()}")
            print(f"Results are in {algo.logdir}")
    if not is_finite:
        raise DivergenceError("The model diverged: its loss is not finite. Lower --learning-rate.")
