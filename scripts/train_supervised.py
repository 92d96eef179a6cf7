"""Train a classifier or a regressor on a table or on images."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from trainalgo import algos
from trainalgo.algos import Schedule
from trainalgo.algos.engine.errors import require
from trainalgo.data import (
    Dataset,
    ImagePreprocessing,
    ReadOptions,
    TablePreprocessing,
    load_dataset,
)
from trainalgo.data.loading import BUILT_IN

from ._shared.command import filled_in, run_command
from ._shared.earlier_encoding import as_first_encoded
from ._shared.flags import LabelFlags
from ._shared.parsing import FLAT, ScheduleFlags, build_model, parse
from ._shared.summary import summarize
from ._shared.supervised_run import build_supervised, epochs_for, read_unseen, warm_source

MODELS = {
    "mlp": "MLP",
    "resmlp": "ResidualMLP",
    "cnn": "CNN",
    "resnet": "ResNet",
    "vit": "ViT",
    "adatape": "AdaTape",
}
PAPERS = ("adatape-imagenet",)
MLP_DEFAULTS = {"hidden": (256, 256), "dropout": 0.1}
DEFAULT_STEPS, FEWEST_EPOCHS = 5000, 8
DEFAULT_CROP = 0.125
SMALL_TABLE_ROWS, SMALL_TABLE_DECAY = 10_000, 3.0

DEFAULT_SCHEDULE = ScheduleFlags(warmup_steps=100)


@dataclass(frozen=True)
class Flags(LabelFlags):
    """Train a classifier or a regressor. The same command on the same --logdir resumes it."""

    data: str = "digits"
    """A table; the built-in 'digits'; or a folder with a sub-folder of images per class, Parquet
    shards, features.npy and target.npy, or IDX files."""
    model: Literal["mlp", "resmlp", "cnn", "resnet", "vit", "adatape"] | None = None
    """mlp and resmlp take tables or images; the others take images. Default: cnn for a folder of
    image files, else mlp."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: hidden=512,512 dropout=0.2"""
    epochs: int | None = None
    """Default: enough for 5,000 steps, but between 8 and 150."""
    batch_size: int = 64
    """Rows per update."""
    eval_batch_size: int = 256
    """Rows per batch of evaluation."""
    learning_rate: float = 3e-3
    """The peak of the schedule."""
    weight_decay: float | None = None
    """Default: 0.05; 0 for adam; 3 for an mlp that classifies a table of under 10,000 rows at the
    default rate."""
    label_smoothing: float | None = None
    """Default: 0.1 for images; 0 for tables, whose probabilities tend to be used."""
    random_crop: float | None = None
    """In training, shift each image by up to this share of its side. Default: 0.125 for a folder
    of image files, unless the model is mlp or resmlp; else 0."""
    random_flip: bool = False
    """In training, mirror half of the images. Good for photographs; wrong for text or digits."""
    config: str | None = None
    """A run's config.json, whose settings become the defaults, or the paper's adatape-imagenet."""
    reading: Annotated[ReadOptions, FLAT] = field(default_factory=ReadOptions)
    schedule: Annotated[ScheduleFlags, FLAT] = DEFAULT_SCHEDULE


def read_flags(argv: list[str] | None) -> Flags:
    return parse(Flags(), argv, "trainalgo train-supervised", PAPERS)


def with_defaults(flags: Flags, dataset: Dataset) -> Flags:
    images = dataset["train"]["features"].ndim > 2
    files = isinstance(dataset.preprocessing, ImagePreprocessing)
    # With little decay, a small table is learnt by heart while the rate is still at its peak.
    table = isinstance(dataset.preprocessing, TablePreprocessing)
    small = table and dataset.classes and dataset.rows("train") < SMALL_TABLE_ROWS
    usual = (flags.model or "mlp", flags.optimizer, flags.warm_start) == ("mlp", "adamw", None)
    # Each step shrinks the weights by the rate times the decay, so that goes with the usual rate.
    usual &= flags.learning_rate == Flags.learning_rate
    decay = SMALL_TABLE_DECAY if small and usual else 0.05
    defaults = {
        "model": "cnn" if files else "mlp",
        # To a model that sees no neighbours, a shifted image is another image.
        "random_crop": DEFAULT_CROP if files and flags.model not in ("mlp", "resmlp") else 0.0,
        "epochs": epochs_for(DEFAULT_STEPS, flags, dataset, FEWEST_EPOCHS),
        "weight_decay": 0.0 if flags.optimizer == "adam" else decay,
        "label_smoothing": 0.1 if images and dataset.classes else 0.0,
    }
    return filled_in(flags, defaults, BUILT_IN)


def load(flags: Flags) -> tuple[Flags, Dataset]:
    source = warm_source(flags)
    earlier = source and source.preprocessing
    target = flags.target or (earlier and earlier.target)

    def read(seed: int) -> Dataset:
        def encoded(fitted: Any) -> Dataset:
            given = {"seed": seed, "options": flags.reading, "preprocessing": fitted}
            return load_dataset(flags.data, flags.test_data, target, **given)

        return as_first_encoded(flags, encoded(earlier), encoded)

    flags, dataset = read_unseen(flags, source, read)
    return with_defaults(flags, dataset), dataset


def build(flags: Flags, dataset: Dataset, logdir: str | None) -> "algos.SupervisedTraining":
    name = flags.model or "mlp"
    defaults: dict[str, Any] = MLP_DEFAULTS if name == "mlp" else {}
    if flags.model == "adatape":
        shape = dataset["train"]["features"].shape
        require(len(shape) == 4, "--model adatape takes images; for a table, use mlp or resmlp.")
        side = min(shape[1:3])  # about 16 input tokens, and a bank of 49 or more
        defaults = {"patch_size": math.ceil(side / 4), "bank_patch_size": max(side // 7, 1)}
    outputs = len(dataset.classes or ()) or math.prod(dataset["train"]["target"].shape[1:])
    model = build_model(flags, MODELS[name], defaults, outputs=outputs)
    algo = build_supervised(
        flags,
        dataset,
        logdir,
        model,
        schedule=Schedule(**vars(flags.schedule)),
        random_crop=flags.random_crop or 0.0,
        random_flip=flags.random_flip,
    )
    if flags.warm_start:
        algo.warm_start(flags.warm_start)
    return algo


def finish(flags: Flags, algo: "algos.SupervisedTraining") -> None:
    summarize(algo)


def main(argv: list[str] | None = None) -> None:
    run_command(argv, read_flags, load, build, finish)


if __name__ == "__main__":
    main()
