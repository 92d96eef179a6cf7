"""The recipe of `--pretrained` for images and texts: a new head on a published encoder."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal

from trainalgo.data import Dataset, ImagePreprocessing, SequencePreprocessing

from ..engine.errors import nearest, require
from ..engine.options import check_choice
from .earlier_runs import recorded_flag
from .labelled import loaded, supervised_training
from .shared import Folder, Settings, epoch_steps, epochs_for, filled, schedule_for, tenth_of_run

if TYPE_CHECKING:
    from ..pretrained.encoder import PretrainedEncoder
    from ..runs.trained_run import TrainedRun
    from ..supervised import SupervisedTraining

MODEL = "pretrained"  # what the commands call it, as a --model
Tuning = Literal["frozen", "lora", "full"]
FIELDS = {"frozen": (), "lora": ("rank", "match"), "full": ("layer_decay",)}
# A head's step costs next to nothing, so its epoch has at least so many.
HEAD_EPOCHS, HEAD_EPOCH_STEPS, HEAD_BATCH_SIZE, HEAD_RATE, HEAD_DECAY = 10, 100, 128, 1e-2, 0.05
# With a small epsilon, Adam gives weak features as much weight as telling ones, and scores lower.
HEAD_EPSILON = 1e-2
OFF_WHEN_NONE = ("schedule", "early_stopping")  # for the others, None asks for the default
LORA_RATE = 1e-3
BATCH_SIZE, STEPS, FEWEST_EPOCHS, MOST_EPOCHS, WEIGHT_DECAY, BUCKETS = 32, 300, 4, 20, 0.01, 3
FEW_IMAGES, FEW_TEXTS, SMALLEST_PHOTOGRAPH = 20_000, 20_000, 48


def encoder_for(
    name: str | None,
    source: TrainedRun | None = None,
    resumed: Folder | None = None,
    image_size: int | None = None,
) -> PretrainedEncoder | None:
    """The encoder that `name` means, or else that of the warm start `source`, if it has one.

    A name without a revision means the one that the run in `resumed` began with.
    """
    from ..pretrained.encoder import load_pretrained, pretrained_in

    earlier = pretrained_in(source.model) if source else None
    if name is None:
        return earlier
    pinned = None if resumed is None else recorded_flag(resumed, "pretrained")
    if isinstance(pinned, str) and pinned.rpartition("@")[0] == name:
        name = pinned
    return load_pretrained(name, image_size=image_size or getattr(earlier, "image_size", None))


def hint_for(dataset: Dataset) -> str | None:
    """Advice for a run that is about to learn photographs or texts from too few of them."""
    fitted, rows = dataset.preprocessing, dataset.rows("train")
    advice = "are few to learn from. An encoder that was trained on millions does far better:"
    if isinstance(fitted, ImagePreprocessing) and rows < FEW_IMAGES:
        if fitted.channels == 3 and fitted.size >= SMALLEST_PHOTOGRAPH:
            return f"{rows:,} photographs {advice} add --pretrained facebook/dinov2-small."
    elif isinstance(fitted, SequencePreprocessing) and fitted.kind == "text" and rows < FEW_TEXTS:
        return f"{rows:,} texts {advice} add --pretrained sentence-transformers/all-MiniLM-L6-v2."
    return None


def pretrained_settings(
    dataset: Dataset, pretrained: PretrainedEncoder | None, **given: Any
) -> Settings:
    """The keywords of `pretrained_recipe`, with the defaults for `dataset` filled in."""
    import jax

    from ..finetuning import AUGMENTATIONS, FULL_RATE

    has_dense = not hasattr(getattr(pretrained, "network", None), "stages")
    usual = "lora" if has_dense and jax.default_backend() != "cpu" else "frozen"
    settings = filled(given, {"tuning": usual, "optimizer": "adamw", "label_smoothing": 0.0})
    check_choice("tuning", tuning := settings["tuning"], Tuning)
    require(
        has_dense or tuning != "lora",
        "A ResNet has no dense layers for LoRA to adapt. Choose --tuning frozen or full.",
    )
    is_augmented = any(settings.get(name) for name in AUGMENTATIONS)
    is_cached = tuning == "frozen" and not is_augmented and dataset.split("train").seekable
    fitted = dataset.preprocessing
    settings = filled(settings, {"batch_size": HEAD_BATCH_SIZE if is_cached else BATCH_SIZE})
    per_epoch, decays = epoch_steps(dataset, settings), settings["optimizer"] != "adam"
    is_ragged = isinstance(fitted, SequencePreprocessing) and fitted.ragged
    defaults: Settings = {
        "learning_rate": {"frozen": HEAD_RATE, "lora": LORA_RATE, "full": FULL_RATE}[tuning],
        "weight_decay": decays * (HEAD_DECAY if tuning == "frozen" else WEIGHT_DECAY),
        "epochs": epochs_for(STEPS, per_epoch, FEWEST_EPOCHS, MOST_EPOCHS),
        "length_buckets": BUCKETS if is_ragged and not is_cached else None,
    }
    if is_cached:
        defaults |= {"epochs": HEAD_EPOCHS, "steps_per_epoch": max(per_epoch, HEAD_EPOCH_STEPS)}
    return filled(settings, defaults)


def pretrained_recipe(
    logdir: Folder | None,
    dataset: Dataset,
    pretrained: PretrainedEncoder,
    *,
    tuning: Tuning | None = None,
    model_args: Settings | None = None,
    warm_start: Folder | TrainedRun | None = None,
    **settings: Any,
) -> SupervisedTraining:
    """What the commands would train with `--pretrained` on images or texts, ready to `run()`.

    Args:
        dataset: as it was loaded with `pretrained=`.
        pretrained: from `load_pretrained`.
        tuning: the head alone, which is the default on a CPU; "lora"; or all weights.
        model_args: `rank` and `match` for "lora", and `layer_decay` for "full".
        **settings: as for `supervised_recipe`.
    """
    import optax

    from ..finetuning import FineTuning, LinearProbe, full_groups
    from ..lora import LoRA
    from ..pretrained.encoder import PretrainedEncoder

    require(isinstance(pretrained, PretrainedEncoder), "Pass what load_pretrained(name) returns.")
    settings = pretrained_settings(dataset, pretrained, tuning=tuning, **settings)
    fields = model_args or {}
    tuning, warmup = settings.pop("tuning"), tenth_of_run(dataset, settings)
    for name in fields.keys() - FIELDS[tuning]:
        home = [other for other, own in FIELDS.items() if name in own]
        hint = f"It is for --tuning {home[0]}." if home else nearest(name, sum(FIELDS.values(), ()))
        require(False, f"--tuning {tuning} has no field {name!r}. {hint}")
    settings = {n: v for n, v in settings.items() if v is not None or n in OFF_WHEN_NONE}
    settings["schedule"] = schedule_for(settings, warmup)
    require(
        not settings.pop("freeze", None),
        "With --pretrained, --tuning says what is frozen; leave out --freeze.",
    )
    if tuning == "frozen" and settings["optimizer"] == "adamw":  # the engine adds the decay
        settings["optimizer"] = functools.partial(optax.adam, eps=HEAD_EPSILON)
    if tuning == "full":
        settings["groups"] = (*settings.get("groups", ()), *full_groups(pretrained, **fields))
    model = LoRA(pretrained, **fields) if tuning == "lora" else pretrained
    kind = LinearProbe if tuning == "frozen" else FineTuning
    return supervised_training(
        logdir, dataset, model, kind=kind, warm_start=loaded(warm_start), **settings
    )
