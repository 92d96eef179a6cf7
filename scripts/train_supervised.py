"""Train a classifier or a regressor on a table or on images."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from trainalgo import algos
from trainalgo.algos import Checkpoints, EarlyStopping, Execution, Group, Optimization, Schedule
from trainalgo.algos.engine.errors import warn
from trainalgo.algos.engine.options import check_count
from trainalgo.data import Dataset, ReadOptions, load_dataset
from trainalgo.scripts.flags import (
    FLAT,
    KEEP_THE_BEST,
    ScheduleFlags,
    build_model,
    keyword_values,
    parse,
    to_config,
    with_full_paths,
)
from trainalgo.scripts.process import as_script, new_logdir
from trainalgo.scripts.summary import summarize

MODELS = {"mlp": "MLP", "resmlp": "ResidualMLP", "cnn": "CNN", "resnet": "ResNet", "vit": "ViT"}
MLP_DEFAULTS = {"hidden": (256, 256), "dropout": 0.1}
DEFAULT_STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 5000, 8, 150

DEFAULT_SCHEDULE = ScheduleFlags(warmup_steps=100)


@dataclass(frozen=True)
class Flags:
    """Train a classifier or a regressor. The same command on the same --logdir resumes it."""

    data: str = "digits"
    """A delimited table, a folder of IDX files, or the built-in 'digits'."""
    test_data: str | None = None
    """A test set. Default: a seeded share of --data."""
    target: str | None = None
    """The column to predict. Default: the last."""
    model: Literal["mlp", "resmlp", "cnn", "resnet", "vit"] = "mlp"
    """mlp and resmlp take tables or images; the others take images."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: hidden=512,512 dropout=0.2"""
    epochs: int | None = None
    """Default: enough for 5,000 steps, but between 8 and 150."""
    steps: int | None = None
    """Overrides --epochs. 0 only evaluates."""
    batch_size: int = 64
    """Rows per update."""
    eval_batch_size: int = 256
    """Rows per batch of evaluation."""
    optimizer: str = "adamw"
    """adamw, adam (no decay), sgd, momentum, rmsprop or lion."""
    learning_rate: float = 3e-3
    """The peak of the schedule."""
    weight_decay: float | None = None
    """Default: 0.05, or 0 for adam."""
    label_smoothing: float | None = None
    """Default: 0.1 for images; 0 for tables, whose probabilities tend to be used."""
    class_weights: tuple[str, ...] = ()
    """'balanced', or LABEL=WEIGHT pairs."""
    mixup: float = 0.0
    """The parameter of mixup's Beta distribution, such as 0.2."""
    top_k: int = 5
    """With more classes than this, top-k accuracy is reported too."""
    warm_start: str | None = None
    """A run directory whose parameters are copied wherever they fit. A table is encoded as it
    was there."""
    freeze: tuple[str, ...] = ()
    """Patterns of parameters that are not trained, such as dense_0."""
    seed: int = 0
    """Decides the splits, the initial weights, the order of the data and dropout."""
    logdir: str | None = None
    """The run directory. Default: a new one under runs/."""
    config: str | None = None
    """A run's config.json, whose settings become the defaults."""
    reading: Annotated[ReadOptions, FLAT] = field(default_factory=ReadOptions)
    schedule: Annotated[ScheduleFlags, FLAT] = DEFAULT_SCHEDULE
    optimization: Annotated[Optimization, FLAT] = field(default_factory=Optimization)
    early_stopping: Annotated[EarlyStopping, FLAT] = KEEP_THE_BEST
    execution: Annotated[Execution, FLAT] = field(default_factory=Execution)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)


def with_defaults(flags: Flags, dataset: Dataset) -> Flags:
    """Fills in what depends on the data, so that config.json repeats the run in any release."""
    check_count("--batch-size", flags.batch_size)
    steps_per_pass = max(dataset.rows("train") // flags.batch_size, 1)
    images = dataset["train"]["features"].ndim > 2
    defaults = {
        "epochs": min(max(math.ceil(DEFAULT_STEPS / steps_per_pass), FEWEST_EPOCHS), MOST_EPOCHS),
        "weight_decay": 0.0 if flags.optimizer == "adam" else 0.05,
        "label_smoothing": 0.1 if images and dataset.classes else 0.0,
    }
    if flags.steps is not None:
        del defaults["epochs"]
        if flags.epochs is not None and flags.steps:
            print(f"steps={flags.steps} overrides epochs={flags.epochs}.")
    changes: dict[str, Any] = {n: v for n, v in defaults.items() if getattr(flags, n) is None}
    flags = with_full_paths(flags, "data", "test_data", "warm_start")
    if flags.test_data == flags.data:
        warn("--test-data is the training file, so the test scores say nothing about new rows.")
    return dataclasses.replace(flags, **changes)


def build(flags: Flags, dataset: Dataset, logdir: str) -> "algos.SupervisedTraining":
    weights: Any = "balanced"
    if flags.class_weights != ("balanced",):
        weights = keyword_values("--class-weights", flags.class_weights) or None
    # With no validation split there is no best epoch to look for, unless the user asks for one.
    stops = "validation" in dataset or flags.early_stopping != KEEP_THE_BEST
    defaults = MLP_DEFAULTS if flags.model == "mlp" else {}
    return algos.SupervisedTraining(
        logdir,
        dataset,
        flags.batch_size,
        build_model(flags, MODELS[flags.model], defaults, outputs=len(dataset.classes or [0])),
        epochs=flags.epochs or 0,
        task="classification" if dataset.classes else "regression",
        standardize_target=not dataset.classes,
        class_weights=weights,
        schedule=Schedule(**vars(flags.schedule)),
        groups=[Group(flags.freeze, frozen=True)] if flags.freeze else [],
        early_stopping=flags.early_stopping if stops else None,
        **{
            name: getattr(flags, name)
            for name in (
                *("steps", "eval_batch_size", "seed", "mixup", "top_k"),
                *("optimizer", "learning_rate", "weight_decay", "label_smoothing"),
                *("optimization", "execution", "checkpoints"),
            )
        },
    )


def main(argv: list[str] | None = None) -> None:
    with as_script():
        flags = parse(Flags(), argv, "trainalgo train-supervised")
        source = algos.load_run(flags.warm_start) if flags.warm_start else None
        dataset = load_dataset(
            flags.data,
            flags.test_data,
            flags.target
            or (source.preprocessing.target if source and source.preprocessing else None),
            seed=flags.seed,
            options=flags.reading,
            preprocessing=source.preprocessing if source else None,
        )
        print(*dataset.notes, sep="\n", flush=True)
        flags = with_defaults(flags, dataset)
        algo = build(flags, dataset, flags.logdir or new_logdir(flags.data))
        if flags.logdir is None:
            print(f"To resume this run, add --logdir {algo.logdir}", flush=True)
        if source:
            algo.warm_start(source)
        # An earlier summary would look like the result of a run that has since gone on.
        algo.attachments = {"config.json": to_config(flags), "summary.json": None}
        if dataset.preprocessing:
            algo.attachments["preprocessing.json"] = dataset.preprocessing.to_dict()
        algo.run()
        summarize(algo)


if __name__ == "__main__":
    main()
