"""Find the objects in videos or stills with slot attention."""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from trainalgo import algos
from trainalgo.algos import Optimization, Schedule
from trainalgo.algos.engine.errors import require
from trainalgo.algos.engine.options import check_amount, check_count
from trainalgo.data import Dataset, VideoOptions, load_videos
from trainalgo.data.videos.generated.splits import BUILT_IN

from ._shared.command import attachments, filled_in, run_command, training_arguments
from ._shared.flags import SingleRunFlags
from ._shared.parsing import FLAT, ScheduleFlags, build_model, keyword_values, parse
from ._shared.summary import summarize

PAPERS = ("savi-movi", "isa-tetrominoes", "isa-clevr", "slot-attention-clevr6")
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


class Recipe(NamedTuple):
    """A class of `trainalgo.models`, its fields, and what the flags default to for it."""

    kind: str
    fields: dict[str, Any]
    steps: int
    learning_rate: float
    warmup_steps: int
    optimizer: str = "adam"
    sampled_pixels: int = 0


MODELS = {
    "conditioned": Recipe("SlotModel", {}, 4000, 8e-3, 50, "muon", 256),
    # At twice this rate, attention can saturate before every colour has been noticed.
    "unconditioned": Recipe("InvariantSlotAttention", SMALL_ISA, 5000, 1.5e-3, 200, "muon", 256),
    "slot-attention": Recipe("SlotAttention", {}, 500_000, 4e-4, 10_000),
    "savi": Recipe("SAVi", {}, 100_000, 2e-4, 2500),
    "isa": Recipe("InvariantSlotAttention", {}, 20_000, 4e-4, 5000),
}
STEPS_PER_EPOCH, SLOTS_WITHOUT_BOXES = 500, 6
DEFAULT_OPTIMIZATION = Optimization(clip_norm=0.05)


@dataclass(frozen=True)
class SlotScheduleFlags(ScheduleFlags):
    """How the learning rate moves over the run."""

    warmup_steps: int | None = None  # type: ignore[assignment]
    """Updates over which the rate rises linearly. Default: the model's."""

    def __post_init__(self) -> None:
        """The values are checked once the warm-up is known, when they become a `Schedule`."""


@dataclass(frozen=True)
class Flags(SingleRunFlags):
    """Find objects with slot attention. The same command on the same --logdir resumes it."""

    data: str = "sprites"
    """Frames, GIFs, videos, .npz files or TFRecords; or the built-in 'sprites' or 'tetrominoes'."""
    target: tuple[str, ...] = ()  # type: ignore[assignment]
    """Any of rgb, flow and depth, with optional weights: rgb flow=0.5. Default: the model's."""
    model: Literal["auto", "conditioned", "unconditioned", "slot-attention", "savi", "isa"] = "auto"
    """The first two are small, the others the papers'. 'auto' conditions videos that have boxes."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: slots=6 invariance=tsr"""
    epochs: int | None = None
    """A budget in epochs instead of steps."""
    steps: int | None = None
    """Default: 4,000 if conditioned, 5,000 if not, or the paper's. 0 only evaluates."""
    steps_per_epoch: int | None = None
    """Steps between evaluations. Default: 500, or one pass if --epochs is given."""
    batch_size: int | None = None
    """Clips per update. Default: 8 for the conditioned model, else 4 videos or 16 stills."""
    optimizer: str | None = None
    """Such as adam, adamw or muon. Default: muon, or adam for the papers' models."""
    learning_rate: float | None = None
    """The peak of the schedule. Default: the model's."""
    halving_steps: int | None = None
    """Halve the rate smoothly every so many steps. It needs --schedule constant."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""
    window_frames: int = 6
    """Frames that a step takes from each clip."""
    slice_frames: int = 6
    """Frames that evaluation holds at once."""
    sampled_pixels: int | None = None
    """Pixels of each frame that training decodes; 0 for all. Default: 256 for the small models."""
    score_first_frame: bool | None = None
    """Default: yes, unless the slots start from its boxes."""
    pictures: int = 3
    """Clips that TensorBoard shows after each epoch."""
    config: str | None = None
    """A run's config.json, or a paper's settings: savi-movi, isa-tetrominoes, isa-clevr or
    slot-attention-clevr6."""
    reading: Annotated[VideoOptions, FLAT] = field(default_factory=VideoOptions)
    schedule: Annotated[SlotScheduleFlags, FLAT] = field(default_factory=SlotScheduleFlags)
    optimization: Annotated[Optimization, FLAT] = DEFAULT_OPTIMIZATION


def read_flags(argv: list[str] | None) -> Flags:
    return parse(Flags(), argv, "trainalgo train-slot-video", PAPERS)


def with_defaults(flags: Flags, dataset: Dataset) -> Flags:
    """Fills in what depends on the data and the model, so that config.json repeats the run."""
    train, model = dataset["train"], flags.model
    moving = train["features"].shape[1] > 1
    if model == "auto":
        model = "conditioned" if moving and "boxes" in train else "unconditioned"
    recipe = MODELS[model]
    names = ("steps", "learning_rate", "optimizer", "sampled_pixels")
    defaults = {name: getattr(recipe, name) for name in names}
    defaults["batch_size"] = 8 if model == "conditioned" else 4 if moving else 16
    if flags.epochs is None:
        defaults["steps_per_epoch"] = STEPS_PER_EPOCH
    else:
        del defaults["steps"]
    fields = keyword_values("--model-args", flags.model_args)
    if fields.get("decoder_strides"):
        defaults["sampled_pixels"] = 0
    changes: dict[str, Any] = {"model": model}
    if flags.schedule.warmup_steps is None:
        changes["schedule"] = dataclasses.replace(flags.schedule, warmup_steps=recipe.warmup_steps)
    if model == "unconditioned" and "slots" not in fields:
        slots = train["boxes"].shape[2] + 1 if "boxes" in train else SLOTS_WITHOUT_BOXES
        changes["model_args"] = (*flags.model_args, f"slots={slots}")
    return dataclasses.replace(filled_in(flags, defaults, BUILT_IN), **changes)


def load(flags: Flags) -> tuple[Flags, Dataset]:
    seed = flags.seed_of_data
    dataset = load_videos(flags.data, flags.test_data, seed=seed, options=flags.reading)
    flags = with_defaults(flags, dataset)
    print(*dataset.notes, f"The model is {flags.model!r}.", sep="\n", flush=True)
    return flags, dataset


def target_weights(flags: Flags) -> dict[str, Any]:
    return keyword_values("--target", tuple(t if "=" in t else f"{t}=1" for t in flags.target))


def slot_model(flags: Flags) -> Any:
    given = keyword_values("--model-args", flags.model_args)
    require("targets" not in given, "Choose the targets with --target, not --model-args.")
    recipe = MODELS[flags.model]
    targets = {"targets": tuple(target_weights(flags))} if flags.target else {}
    return build_model(flags, recipe.kind, recipe.fields, **targets)


def rate_arguments(flags: Flags) -> dict[str, Any]:
    """The arguments `learning_rate` and `schedule`."""
    schedule = Schedule(**vars(flags.schedule))
    peak, halving = flags.learning_rate, flags.halving_steps
    if halving is None:
        return {"learning_rate": peak, "schedule": schedule}
    import jax.numpy as jnp

    check_count("--halving-steps", halving)
    check_amount("--learning-rate", peak)
    warmup = schedule.warmup_steps
    require(
        schedule == Schedule(warmup_steps=warmup),
        "--halving-steps is a schedule of its own; add --schedule constant.",
    )

    def rate(step: Any) -> Any:
        return peak * 0.5 ** (step / halving) * (jnp.minimum(1, step / warmup) if warmup else 1)

    return {"learning_rate": rate}


def build(flags: Flags, dataset: Dataset, logdir: str | None) -> "algos.SlotAttentionTraining":
    names = ("pictures", "window_frames", "slice_frames", "score_first_frame")
    own = {name: getattr(flags, name) for name in names}
    algo = algos.SlotAttentionTraining(
        logdir,
        dataset,
        model=slot_model(flags),
        target_weights=target_weights(flags),
        sampled_pixels=flags.sampled_pixels or None,
        **training_arguments(flags, dataset) | rate_arguments(flags) | own,
    )
    # So that a clip to be segmented later is read as these were.
    algo.memory["reading"] = {"fit": flags.reading.fit, "frame_step": flags.reading.frame_step}
    algo.memory["levels"] = dataset.description.get("levels")
    algo.attachments = attachments(flags, dataset)
    return algo


def finish(flags: Flags, algo: "algos.SlotAttentionTraining") -> None:
    summarize(algo)


def main(argv: list[str] | None = None) -> None:
    run_command(argv, read_flags, load, build, finish)


if __name__ == "__main__":
    main()
