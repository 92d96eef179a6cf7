"""The recipe of `train-slot-video`: small slot models, one for real footage, and the papers'."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trainalgo.data import Dataset, VideoOptions

from ..engine.errors import require
from ..engine.options import Optimization, Schedule, check_amount, check_choice, check_count
from .shared import Folder, Settings, algo_arguments, build_model, filled, schedule_for

if TYPE_CHECKING:
    import jax

    from ..pretrained.encoder import PretrainedEncoder
    from ..slots.training import SlotAttentionTraining

ModelName = Literal[
    "auto",
    "conditioned",
    "unconditioned",
    "slot-attention",
    "savi",
    "isa",
    "dinosaur",
    "videosaur",
    "slotcontrast",
]
SMALL_ISA = {
    "width": 32,
    "slot_mlp": 64,
    "relative_mlp": 32,
    "kernel_size": 3,
    "encoder_channels": (16, 32, 32),
    "encoder_strides": (2, 1, 1),
    "decoder_channels": (64, 64, 64),
    "grid_gain": 5.0,
}


class Preset(NamedTuple):
    """A class of `trainalgo.models`, its fields, and the default settings for training it."""

    class_name: str
    fields: Settings
    steps: int
    learning_rate: float
    warmup_steps: int
    optimizer: str = "adam"
    sampled_pixels: int = 0
    further: Settings = {}  # noqa: RUF012 (never changed)


MODELS = {
    "conditioned": Preset("SlotModel", {}, 4000, 8e-3, 50, "muon", 256),
    # At twice this rate, attention can saturate before every colour has been noticed.
    "unconditioned": Preset("InvariantSlotAttention", SMALL_ISA, 5000, 1.5e-3, 200, "muon", 256),
    "slot-attention": Preset("SlotAttention", {}, 500_000, 4e-4, 10_000),
    "savi": Preset("SAVi", {}, 100_000, 2e-4, 2500),
    "isa": Preset("InvariantSlotAttention", {}, 20_000, 4e-4, 5000),
}
# On a pretrained encoder, a row is large, and may be a whole clip.
ON_PATCHES = {"batch_size": 4, "eval_batch_size": 1, "window_frames": 4, "steps_per_epoch": 100}
MATCHING = Preset("MatchingSlots", {}, 1, 2e-5, 20, "adam", 256, ON_PATCHES | {"batch_size": 2})
PRETRAINED_MODELS = {
    "conditioned": MATCHING._replace(fields={"initial": "boxes", "slots": None}),
    "unconditioned": MATCHING,
    "dinosaur": Preset(
        "DINOSAUR", {}, 500_000, 4e-4, 10_000, "adam", 256, ON_PATCHES | {"window_frames": 1}
    ),
    "videosaur": Preset("VideoSAUR", {}, 100_000, 2e-4, 2500, "adam", 256, ON_PATCHES),
    "slotcontrast": Preset(
        "SlotContrast", {}, 100_000, 4e-4, 2500, "adam", 256, ON_PATCHES | {"contrast_weight": 0.5}
    ),
}
SIMILARITY_WEIGHT = 0.1  # beside the features, unless the user weights the targets
STEPS_PER_EPOCH, SLOTS_WITHOUT_BOXES = 500, 6
CLIPPED = Optimization(clip_norm=0.05)


def preset_of(model: str, pretrained: object) -> Preset:
    presets = PRETRAINED_MODELS if pretrained else MODELS
    require(
        model in presets,
        f"--model {model} learns from pixels; leave out --pretrained, or the model."
        if pretrained
        else f"--model {model} needs an encoder; add --pretrained facebook/dinov2-small.",
    )
    return presets[model]


def slot_settings(
    dataset: Dataset, model: ModelName, pretrained: object = None, **given: Any
) -> Settings:
    """The keywords of `slot_recipe`, with the defaults for `dataset` filled in."""
    check_choice("model", model, ModelName)
    require(
        isinstance(dataset, Dataset) and dataset["train"]["features"].ndim == 5,
        "This recipe takes a Dataset of clips [clips, frames, height, width, 3]; see load_videos.",
    )
    train, fields = dataset["train"], dict(given.get("model_args") or {})
    moving = train["features"].shape[1] > 1
    if model == "auto":
        model = "conditioned" if moving and "boxes" in train else "unconditioned"
    if model == "unconditioned" and not pretrained:
        slots = train["boxes"].shape[2] + 1 if "boxes" in train else SLOTS_WITHOUT_BOXES
        fields = {"slots": slots} | ({"merge_duplicates": True} if moving else {}) | fields
    preset = preset_of(model, pretrained)
    defaults = {
        "window_frames": 6,
        "contrast_weight": 0.0,
        "learning_rate": preset.learning_rate,
        "optimizer": preset.optimizer,
        "optimization": CLIPPED,
        "batch_size": 8 if model == "conditioned" else 4 if moving else 16,
        "sampled_pixels": 0 if fields.get("decoder_strides") else preset.sampled_pixels,
        "steps": preset.steps,
        "steps_per_epoch": STEPS_PER_EPOCH,
    } | preset.further
    if given.get("epochs") is not None:
        del defaults["steps"], defaults["steps_per_epoch"]
    elif preset.class_name == MATCHING.class_name and given.get("steps") is None:
        defaults["learning_rate"] = 0.0  # it does best untrained, and one step saves it as it is
    return filled(given, defaults) | {"model": model, "model_args": fields}


def halving_rate(
    peak: float, halving_steps: int, schedule: Schedule | None
) -> Callable[[jax.Array], jax.Array]:
    """The Slot Attention paper's rate by step: a linear warm-up times an exponential decay."""
    import jax.numpy as jnp

    check_count("--halving-steps", halving_steps)
    check_amount("--learning-rate", peak)
    warmup = schedule.warmup_steps if schedule else 0
    require(
        schedule in (None, Schedule(warmup_steps=warmup)),
        "--halving-steps is a schedule of its own; add --schedule constant.",
    )

    # Keep the names of `rate` and of its captured variables: stored runs are matched by them.
    def rate(step: jax.Array) -> jax.Array:
        decayed = peak * 0.5 ** (step / halving_steps)
        return decayed * (jnp.minimum(1, step / warmup) if warmup else 1)

    return rate


def slot_recipe(
    logdir: Folder | None,
    dataset: Dataset,
    model: ModelName = "auto",
    *,
    pretrained: PretrainedEncoder | None = None,
    model_args: Settings | None = None,
    target: Mapping[str, float] | None = None,
    halving_steps: int | None = None,
    reading: VideoOptions | None = None,
    attachments: Settings | None = None,
    **settings: Any,
) -> SlotAttentionTraining:
    """What `trainalgo train-slot-video` would train on `dataset`, ready to `run()`.

    Args:
        model: "auto" is "conditioned" for videos that have boxes, else "unconditioned".
        pretrained: the backbone, from `load_pretrained`. Those two are then `MatchingSlots`.
        model_args: fields of the model, such as `{"slots": 6}`.
        target: what to reconstruct, with weights, as `{"rgb": 1, "flow": 0.5}`. Default: the
            model's own targets.
        halving_steps: halve the rate smoothly every so many steps. It needs `schedule="constant"`.
        reading: the options that `load_videos` got, so that `predict` reads new clips alike.
        attachments: JSON files, by name, to write to `logdir`.
        **settings: keywords of `SlotAttentionTraining`, in place of the command's defaults.
    """
    from ..slots.training import SlotAttentionTraining

    settings = slot_settings(dataset, model, pretrained, model_args=model_args, **settings)
    name, fields = settings.pop("model"), settings.pop("model_args")
    require("targets" not in fields, "Choose the targets with --target, not --model-args.")
    preset = preset_of(name, pretrained)
    fixed: Settings = {"backbone": pretrained} | ({"targets": tuple(target)} if target else {})
    settings["model"] = build_model(name, preset.class_name, preset.fields, fields, **fixed)
    if not target and "similarity" in settings["model"].targets:
        target = {"similarity": SIMILARITY_WEIGHT}
    settings["schedule"] = schedule_for(settings, preset.warmup_steps)
    if halving_steps is not None:
        peak = settings["learning_rate"]
        settings["learning_rate"] = halving_rate(peak, halving_steps, settings.pop("schedule"))
    settings["sampled_pixels"] = settings["sampled_pixels"] or None
    settings.setdefault("target_weights", target)
    algo = SlotAttentionTraining(logdir, dataset, **algo_arguments(dataset, settings))
    algo.record_reading(reading or VideoOptions())
    algo.attachments = attachments or {}
    return algo
