"""`pretrain_and_compare`: from its arguments to a checked plan."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from trainalgo.data import Dataset
from trainalgo.models import MLP

from ..engine import hosts
from ..engine.errors import require
from ..engine.options import Checkpoints, Execution, check_count
from ..engine.storage.run_directory import SUMMARY_FORMAT, local_path
from ..pretext import DEFAULT_ENCODER, DEFAULT_METHOD, FINETUNE_RATES
from ..pretext.registry import find_methods, settings_for
from ..runs.trained_run import load_run
from .identity import of_data, of_encoder
from .networks import NetworkTrainer
from .report import Comparison
from .rows import check_splits, labelled_rows, pretext_data
from .run import ComparisonRun, Encoder
from .scoring import Metric
from .stages import Stages


def pretrain_and_compare(
    logdir: str | os.PathLike[str] | None,
    dataset: Dataset,
    algo: Any = None,
    *,
    model: Any = None,
    from_run: str | os.PathLike[str] | Encoder | None = None,
    labels: int | float | None = None,
    folds: int | None = None,
    metric: str | None = None,
    task: str = "auto",
    finetune_rates: Sequence[float] = FINETUNE_RATES,
    finetune_steps: int | None = None,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    execution: Execution | None = None,
    attachments: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Comparison:
    """Pre-trains, probes and fine-tunes, beside three baselines on the same labels.

    Called again with the same `logdir`, it resumes.

    Args:
        dataset: `train` and `validation` give labels; they and `unlabelled` give the rows to
            pre-train on; `test` is only scored.
        algo: a method's name (default "q_match"), "all", "my_file.py:MyMethod", a subclass of
            `PretextTrainingAlgo`, or a list of these.
        model: the encoder. Default: an MLP of three layers of 256, with batch norm.
        from_run: reuses an earlier encoder: a run directory, a loaded run or a pretext algorithm.
        labels: hides all labels but this many, or this fraction. 0 only pre-trains.
        folds: of the cross-validation; 1 holds out a fifth, or the `validation` split. Default: 5
            for up to 2,000 labels and no such split, otherwise 1. Folds keep copies of a row
            together, and respect the groups and times of `dataset.holdout`.
        metric: what chooses and compares. Default: "accuracy", or "rmse" for numbers.
        task: as for `SupervisedTraining`.
        finetune_rates: tried in fine-tuning and from scratch. The probe tries ten times these.
        finetune_steps: the longest run tried. Default: 20 passes, within 500 to 3,000 steps.
        attachments: JSON files, by name, to write to `logdir`.
        **settings: for the methods' constructors, such as `steps`, `patience` or `corruption`.
    """
    require(
        not hosts.several(),
        "A comparison runs on one host. Pre-train on several with the method's own class, and pass "
        "that run as from_run.",
    )
    check_splits(dataset)
    check_count("seed", seed, least=0)
    rows = labelled_rows(dataset, labels, folds, task, seed)
    trainer = None
    if rows:
        rates = tuple(np.atleast_1d(finetune_rates).tolist())
        trainer = NetworkTrainer(rows, Metric.named(rows.kind, metric), rates, finetune_steps, seed)
    stages = Stages(
        None if logdir is None else local_path(logdir),
        checkpoints or Checkpoints(),
        execution or Execution(),
    )
    run = ComparisonRun(stages, trainer, {"format": SUMMARY_FORMAT, "data": dataset.description})
    run.files = dict(attachments or {}) | {"summary.json": None}  # None removes an earlier summary
    if dataset.preprocessing:
        run.files["preprocessing.json"] = dataset.preprocessing.to_dict()
    identity: dict[str, Any] = {"seed": seed} | of_data(dataset, rows)
    if trainer:
        identity |= {"metric": trainer.metric.name}
        identity |= {"finetune_rates": list(map(float, trainer.rates))}
        identity |= {"finetune_steps": finetune_steps}

    if from_run is not None:
        unused = [*settings, *(["algo"] if algo else [])]
        require(not unused, f"from_run skips pre-training, so leave out {', '.join(unused)}.")
        require(trainer, "from_run reuses an encoder for new labels, but there are none.")
        if isinstance(from_run, str | os.PathLike):
            return run.reuse(load_run(from_run, model), dataset, identity)
        require(model is None, "from_run brings its own encoder; leave out model.")
        return run.reuse(from_run, dataset, identity)

    methods = find_methods(DEFAULT_METHOD if algo is None else algo)
    data = pretext_data(dataset, seed)
    model = MLP(None, **cast(Any, DEFAULT_ENCODER)) if model is None else model
    settings.setdefault("batch_size", 256)
    check_count("batch_size", settings["batch_size"], least=2)
    builders = {
        name: functools.partial(
            method,
            dataset=data,
            model=model,
            seed=seed,
            checkpoints=stages.checkpoints(),
            **settings_for(method, list(methods.values()), settings, data),
        )
        for name, method in methods.items()
    }
    identity |= of_encoder(model)
    run.summary["pretext_rows"] = sum(map(data.rows, data))
    return run.pretrain(builders, identity | {"algo": " ".join(methods)})
