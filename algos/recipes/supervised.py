"""The recipe of `train-supervised`, for tables and images."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

from trainalgo.data import Dataset, ImagePreprocessing, TablePreprocessing

from ..engine.errors import require
from ..engine.options import check_choice
from . import tables
from .earlier_runs import began_as_mlp
from .labelled import class_count, loaded, output_width, supervised_training
from .shared import (
    Folder,
    Settings,
    build_model,
    epoch_steps,
    epochs_for,
    filled,
    schedule_for,
    tenth_of_run,
)

if TYPE_CHECKING:
    from ..runs.trained_run import TrainedRun
    from ..supervised import SupervisedTraining

ModelName = Literal["ensemble", "mlp", "resmlp", "cnn", "resnet", "vit", "adatape"]
MODELS = {
    "ensemble": "FoldEnsemble",
    "mlp": "MLP",
    "resmlp": "ResidualMLP",
    "cnn": "CNN",
    "resnet": "ResNet",
    "vit": "ViT",
    "adatape": "AdaTape",
}
MLP_FIELDS = {"hidden": (256, 256), "dropout": 0.1}
BATCH_SIZE, EVAL_BATCH_SIZE = 64, 256
LEARNING_RATE, WEIGHT_DECAY, WARMUP_STEPS = 3e-3, 0.05, 100
STEPS, FEWEST_EPOCHS = 5000, 8
SMALL_TABLE_ROWS, SMALL_TABLE_DECAY = 10_000, 3.0
RANDOM_CROP = 0.125


def weight_decay_for(optimizer: object, rows: int, usual_mlp: bool) -> float:
    """`usual_mlp` says that an MLP classifies a table from new weights, at `LEARNING_RATE`.

    With little decay, such a model learns a small table by heart while the rate is still at its
    peak. Each step shrinks the weights by the rate times the decay, so another rate would need
    another decay.
    """
    if usual_mlp and optimizer == "adamw" and rows < SMALL_TABLE_ROWS:
        return SMALL_TABLE_DECAY
    return 0.0 if optimizer == "adam" else WEIGHT_DECAY


def short_warmup(dataset: Dataset, settings: Settings) -> int:
    """`WARMUP_STEPS`, or a tenth of the run if that is less."""
    return int(min(tenth_of_run(dataset, settings), WARMUP_STEPS))


def warmup_for(dataset: Dataset, settings: Settings) -> int:
    """The default steps of warm-up. `settings` are those of `supervised_settings`."""
    from ..tasks.folds import pooled

    schedule = schedule_for(settings, WARMUP_STEPS)
    # Under another shape, a run can be extended, so its warm-up must not follow its budget.
    is_short = settings["model"] == "ensemble" and schedule and schedule.follows_budget
    return short_warmup(pooled(dataset), settings) if is_short else WARMUP_STEPS


def default_model(
    dataset: Dataset, source: TrainedRun | None, resumed: Folder | None = None
) -> ModelName:
    """`source` is a warm start's run, and `resumed` a folder whose run is to go on."""
    if isinstance(dataset.preprocessing, ImagePreprocessing):
        return "cnn"
    if source is not None:
        return "ensemble" if tables.is_ensemble(source) else "mlp"
    is_table = isinstance(dataset.preprocessing, TablePreprocessing)
    return "ensemble" if is_table and not (resumed and began_as_mlp(resumed)) else "mlp"


def supervised_settings(dataset: Dataset, **given: Any) -> Settings:
    """The keywords of `supervised_recipe`, with the defaults for `dataset` filled in."""
    classifies = class_count(dataset, given) > 0
    model = given.get("model") or default_model(dataset, loaded(given.get("warm_start")))
    settings = {"optimizer": "adamw"} | given | {"model": model}
    if model == "ensemble":
        settings = tables.ensemble_settings(dataset, settings)
    sizes = {"batch_size": BATCH_SIZE, "eval_batch_size": EVAL_BATCH_SIZE}
    settings = filled(settings, sizes | {"learning_rate": LEARNING_RATE})
    images = dataset["train"]["features"].ndim > 2
    image_files = isinstance(dataset.preprocessing, ImagePreprocessing)
    usual_mlp = (
        classifies
        and isinstance(dataset.preprocessing, TablePreprocessing)
        and model == "mlp"
        and settings["learning_rate"] == LEARNING_RATE
        and given.get("warm_start") is None
    )
    defaults = {
        # An MLP knows nothing of neighbouring pixels, so a shifted image is a new one to it.
        "random_crop": RANDOM_CROP if image_files and model not in ("mlp", "resmlp") else 0.0,
        "epochs": epochs_for(STEPS, epoch_steps(dataset, settings), FEWEST_EPOCHS),
        "weight_decay": weight_decay_for(settings["optimizer"], dataset.rows("train"), usual_mlp),
        "label_smoothing": 0.1 if images and classifies else 0.0,
    }
    return filled(settings, defaults)


def _model_defaults(model: ModelName, shape: tuple[int, ...]) -> Settings:
    if model != "adatape":
        return MLP_FIELDS if model == "mlp" else {}
    require(len(shape) == 4, "--model adatape takes images; for a table, use mlp or resmlp.")
    side = min(shape[1:3])  # about 16 input tokens, and a bank of 49 or more
    return {"patch_size": math.ceil(side / 4), "bank_patch_size": max(side // 7, 1)}


def supervised_recipe(
    logdir: Folder | None,
    dataset: Dataset,
    model: ModelName | None = None,
    *,
    model_args: Settings | None = None,
    warm_start: Folder | TrainedRun | None = None,
    **settings: Any,
) -> SupervisedTraining:
    """What `trainalgo train-supervised` would train on `dataset`, ready to `run()`.

    Args:
        model: default: "ensemble" for a table, "cnn" for a folder of image files, else "mlp".
        model_args: fields of the model, such as `{"hidden": (512, 512)}`.
        warm_start: a run whose parameters are copied wherever they fit.
        **settings: keywords of `SupervisedTraining`, in place of the command's defaults;
            `freeze`, patterns of parameters that are not trained; and `attachments`.
    """
    source = loaded(warm_start)
    settings = supervised_settings(dataset, model=model, warm_start=source, **settings)
    warmup = warmup_for(dataset, settings)
    settings["schedule"] = schedule_for(settings, warmup)
    name, outputs = settings.pop("model"), output_width(dataset, settings)
    check_choice("model", name, ModelName)
    fields = _model_defaults(name, dataset["train"]["features"].shape)
    if name == "ensemble":
        fields = tables.ensemble_fields(dataset, settings, source)
    network = build_model(name, MODELS[name], fields, model_args, source, outputs=outputs)
    return supervised_training(logdir, dataset, network, **settings)
