"""Find the objects in videos or stills with slot attention."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from trainalgo import algos
from trainalgo.algos import Optimization
from trainalgo.algos.recipes import slots as recipe
from trainalgo.data import Dataset, VideoOptions, load_videos
from trainalgo.data.videos.generated.splits import BUILT_IN
from trainalgo.data.videos.options import SEEN_CLIPS
from trainalgo.scripts._shared import command
from trainalgo.scripts._shared.command import filled_in, recipe_keywords
from trainalgo.scripts._shared.flags import FLAT, ModelScheduleFlags, SingleRunFlags
from trainalgo.scripts._shared.parsing import keyword_values, parse
from trainalgo.scripts._shared.results import summarize

PAPERS = (
    "savi-movi",
    "isa-tetrominoes",
    "isa-clevr",
    "slot-attention-clevr6",
    "dinosaur-movi-c",
    "videosaur-ytvis",
    "slotcontrast-movi-c",
)


@dataclass(frozen=True)
class Flags(SingleRunFlags):
    """Find the objects in videos or stills, with slot attention.

      trainalgo train-slot-video --logdir runs/sprites
      trainalgo train-slot-video --data my_clips/ --pretrained facebook/dinov2-small

    The same command on the same --logdir resumes it.
    """

    FIRST = (
        "--data --pretrained --logdir --test-data --frame-step --frames --image-size "
        "--model --model-args --steps --config --seed"
    )

    data: str = "sprites"
    """Frames, GIFs, videos, .npz files or TFRecords; or the built-in 'sprites' or 'tetrominoes'."""
    target: tuple[str, ...] = ()  # type: ignore[assignment]
    """Any of rgb, flow and depth, with optional weights: rgb flow=0.5. With --pretrained: features
    and similarity. Default: the model's."""
    model: recipe.ModelName = "auto"
    """The first two are small, the others the papers'. 'auto' conditions videos that have boxes.
    The last three need --pretrained, with which the first two match its patches."""
    pretrained: str | None = None
    """For real footage: a frozen DINOv2 or ViT, such as facebook/dinov2-small."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: slots=6 invariance=tsr"""
    epochs: int | None = None
    """A budget in epochs instead of steps."""
    steps: int | None = None
    """Default: 4,000 if conditioned, 5,000 if not, or the paper's. 0 only evaluates. Matching
    does best untrained, so its default is 1, at a rate of 0, which saves the run."""
    steps_per_epoch: int | None = None
    """Steps between evaluations. Default: 500; 100 with --pretrained; one pass with --epochs."""
    batch_size: int | None = None
    """Clips per update. Default: 8 for the conditioned model, else 4 videos or 16 stills; 2 for
    matching."""
    optimizer: str | None = None
    """Such as adam, adamw or muon. Default: muon, or adam for the papers' models."""
    learning_rate: float | None = None
    """The peak of the schedule. Default: the model's."""
    halving_steps: int | None = None
    """Halve the rate smoothly every so many steps. It needs --schedule constant."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""
    contrast_weight: float | None = None
    """Of the loss that keeps slots alike over time. Default: 0.5 for slotcontrast, else 0."""
    temperature: float = 0.15
    """Of the target similarity."""
    window_frames: int | None = None
    """Frames that a step takes from each clip. Default: 6; 4 with --pretrained."""
    slice_frames: int = 6
    """Frames that evaluation holds at once."""
    sampled_pixels: int | None = None
    """Pixels of each frame that training decodes; 0 for all. Default: 256 for the small models."""
    score_first_frame: bool | None = None
    """Default: yes, unless the slots start from its boxes."""
    pictures: int = 3
    """Clips that TensorBoard shows after each epoch."""
    config: str | None = None
    """A run's config.json, or a paper's settings: savi-movi, isa-tetrominoes, isa-clevr,
    slot-attention-clevr6, dinosaur-movi-c, videosaur-ytvis or slotcontrast-movi-c."""
    reading: Annotated[VideoOptions, FLAT] = field(default_factory=VideoOptions)
    schedule: Annotated[ModelScheduleFlags, FLAT] = field(default_factory=ModelScheduleFlags)
    optimization: Annotated[Optimization, FLAT] = recipe.CLIPPED


def read_flags(argv: list[str] | None) -> Flags:
    return parse(Flags(), argv, "trainalgo train-slot-video", PAPERS)


def with_defaults(flags: Flags, dataset: Dataset) -> Flags:
    given = recipe_keywords(flags, dataset)
    settings = recipe.slot_settings(dataset, pretrained=flags.pretrained, **given)
    added = [f"{n}={v}" for n, v in settings["model_args"].items() if n not in given["model_args"]]
    flags = replace(flags, model=settings["model"], model_args=(*flags.model_args, *added))
    warmup = recipe.preset_of(flags.model, flags.pretrained).warmup_steps
    flags = replace(flags, schedule=flags.schedule.filled(warmup))
    return filled_in(flags, settings, BUILT_IN)


def load(flags: Flags) -> tuple[Flags, Dataset]:
    if flags.model != "auto":
        recipe.preset_of(flags.model, flags.pretrained)  # refuses a mismatch before any decoding
    flags, encoder = command.with_encoder(flags)
    dataset = load_videos(
        flags.data,
        flags.test_data,
        seed=flags.seed_of_data,
        options=flags.reading,
        pretrained=encoder,
    )
    flags = with_defaults(flags, dataset)
    print(*dataset.notes, f"The model is {flags.model!r}.", sep="\n", flush=True)
    return flags, dataset


def build(flags: Flags, dataset: Dataset, logdir: str | None) -> "algos.SlotAttentionTraining":
    weights = tuple(name if "=" in name else f"{name}=1" for name in flags.target)
    return algos.slot_recipe(
        logdir,
        dataset,
        pretrained=algos.load_pretrained(flags.pretrained) if flags.pretrained else None,
        target=keyword_values("--target", weights),
        reading=flags.reading,
        attachments=command.attachments(flags, dataset),
        **recipe_keywords(flags, dataset),
    )


def finish(flags: Flags, algo: "algos.SlotAttentionTraining") -> None:
    summarize(algo)
    if algo.model.matching and not flags.learning_rate:
        print("Matching does best untrained, so no weight was changed; --steps would train it.")
    elif algo.dataset.description.get(SEEN_CLIPS):
        print("The test clips are among those of --data, so training saw their frames.")


COMMAND = command.Command(read_flags, load, with_defaults, build, finish)
main = COMMAND.main

if __name__ == "__main__":
    main()
