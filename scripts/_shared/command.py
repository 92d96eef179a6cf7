"""The steps that the training commands take, from their flags to their results."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any, Generic, TypeVar

from trainalgo import algos
from trainalgo.algos.engine.errors import nearest, require
from trainalgo.algos.engine.storage.locations import mirrored
from trainalgo.algos.recipes.earlier_runs import read_unseen
from trainalgo.algos.recipes.pretrained import MODEL as PRETRAINED
from trainalgo.algos.recipes.pretrained import encoder_for, hint_for
from trainalgo.algos.recipes.shared import Settings
from trainalgo.data import Dataset

from .config import to_config
from .flags import CommonFlags, LabelFlags, SingleRunFlags
from .parsing import keyword_values, with_full_paths
from .process import as_script, join_hosts, new_logdir, prepare_process, working

C = TypeVar("C", bound=CommonFlags)
S = TypeVar("S", bound=SingleRunFlags)
L = TypeVar("L", bound=LabelFlags)
A = TypeVar("A", bound="algos.TrainingAlgo")
# The settings of a --config that go back to their defaults when --tuning overrides it.
FOLLOW_TUNING = (
    *("model_args", "epochs", "steps_per_epoch", "batch_size", "learning_rate", "weight_decay"),
    "schedule",
)


def say_how_to_resume(flags: CommonFlags, logdir: object) -> None:
    if flags.logdir is None:
        print(f"To resume this run, add --logdir {logdir}", flush=True)


@dataclasses.dataclass(frozen=True)
class Command(Generic[S, A]):
    """A command that trains one model. A sweep loads once, and takes the later steps per member."""

    read_flags: Callable[[list[str] | None], S]
    load: Callable[[S], tuple[S, Dataset]]
    """Reads the data, prints its notes, and applies `with_defaults`."""
    with_defaults: Callable[[S, Dataset], S]
    """Fills in the flags whose defaults depend on the data or on other flags."""
    build: Callable[[S, Dataset, str | None], A]
    """The algorithm for a run directory, ready to run."""
    finish: Callable[[S, A], None]
    """Reports on the algorithm after `run()`."""

    def main(self, argv: list[str] | None = None) -> None:
        with as_script():
            flags = self.read_flags(argv)
            prepare_process()
            join_hosts(flags.hosts, flags.logdir)
            with working("Reading the data", flags):
                flags, dataset = self.load(flags)
            algo = self.build(flags, dataset, flags.logdir or new_logdir(flags.data))
            say_how_to_resume(flags, algo.logdir)
            with mirrored(algo.logdir), algo.controls().tracking():
                algo.run()
                self.finish(flags, algo)


def filled_in(flags: S, settings: Settings, built_in: Container[str]) -> S:
    """`flags` with a recipe's `settings` for each None, so that config.json pins the defaults."""
    if flags.steps and flags.epochs is not None:
        print(f"steps={flags.steps} overrides epochs={flags.epochs}.")
    changes: Settings = {n: settings.get(n) for n, value in vars(flags).items() if value is None}
    changes["data_seed"] = flags.seed_of_data
    return dataclasses.replace(with_full_paths(flags, built_in), **changes)


def with_encoder(
    flags: C, source: "algos.TrainedRun | None" = None, image_size: int | None = None
) -> "tuple[C, algos.PretrainedEncoder | None]":
    """The encoder of --pretrained or of the warm start `source`, and `flags` that pin it."""
    encoder = encoder_for(flags.pretrained, source, flags.resumed, image_size)
    if encoder is None:
        return flags, None
    print(f"The encoder is {encoder.source}.", flush=True)
    return dataclasses.replace(flags, pretrained=encoder.source), encoder


def check_tuning(flags: LabelFlags) -> None:
    """For flags whose model is settled."""
    require(
        flags.model != PRETRAINED or flags.pretrained,
        "--model pretrained needs --pretrained NAME, such as facebook/dinov2-small.",
    )
    require(
        flags.tuning is None or flags.pretrained,
        "--tuning is for a --pretrained encoder; name one, or leave it out.",
    )


def read_labelled(
    flags: L, source: "algos.TrainedRun | None", read: Callable[..., Dataset]
) -> tuple[L, Dataset]:
    """`read_unseen` for the run `source` that --warm-start names. It prints the data's notes."""
    fixed = flags.data_seed is not None
    dataset, seed = read_unseen(
        read, flags.data, source, flags.seed_of_data, seed_is_fixed=fixed, new_rows=flags.new_rows
    )
    print(*dataset.notes, sep="\n", flush=True)
    if source is None and flags.pretrained is None and (hint := hint_for(dataset)):
        print(hint, flush=True)
    if source is not None and flags.steps == 0:
        print("To score the earlier run itself, with its own classes and scale, use predict.")
    return dataclasses.replace(flags, data_seed=seed), dataset


def recipe_keywords(flags: SingleRunFlags, dataset: Dataset, *without: str) -> Settings:
    """A flag is the recipe's keyword of its name, unless it concerns the data or the process."""
    data = ("data", "test_data", "target", "data_seed", "reading", "new_rows")
    left_out = (*data, "logdir", "config", "hosts", "pretrained", "tuning", "view_args", *without)
    keywords = {name: value for name, value in vars(flags).items() if name not in left_out}
    keywords["model_args"] = keyword_values("--model-args", flags.model_args)
    if not isinstance(flags, LabelFlags):
        return keywords
    if flags.class_weights == ("balanced",):
        keywords["class_weights"] = "balanced"
    else:
        keywords["class_weights"] = keyword_values("--class-weights", flags.class_weights) or None
    wants_views = flags.views or flags.view_args
    keywords["views"] = views_of(flags.view_args, dataset) if wants_views else None
    return keywords


def views_of(pairs: tuple[str, ...], dataset: Dataset, model: object = None) -> Any:
    """The default views for the data and the model, with the changes that --view-args names."""
    views, changes = algos.default_views(dataset, model), keyword_values("--view-args", pairs)
    require(
        views,
        "--views and --view-args are for images and series. These rows are taken as a table, as "
        "any are under an MLP, so leave them out.",
    )
    for name in changes:
        hint = nearest(name, vars(views))
        require(name in vars(views), f"{type(views).__name__} has no setting {name!r}. {hint}")
    return dataclasses.replace(views, **changes)  # type: ignore[type-var]


def attachments(flags: SingleRunFlags, dataset: Dataset) -> Settings:
    """The JSON files of the run directory, by name."""
    # None deletes an earlier summary, which would pass for the result of the continued run.
    files = {"config.json": to_config(flags), "summary.json": None}
    if dataset.preprocessing:
        files["preprocessing.json"] = dataset.preprocessing.to_dict()
    return files


def with_new_head(
    flags: LabelFlags,
    dataset: Dataset,
    logdir: str | None,
    keywords: Settings,
    size: int | None = None,
) -> "algos.SupervisedTraining":
    """`pretrained_recipe` for `--model pretrained`. `size` is the side of its images."""
    encoder = algos.load_pretrained(str(flags.pretrained), image_size=size)
    keywords = {name: value for name, value in keywords.items() if name != "model"}
    files = attachments(flags, dataset)
    return algos.pretrained_recipe(
        logdir, dataset, encoder, tuning=flags.tuning, attachments=files, **keywords
    )
