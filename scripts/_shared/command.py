"""The steps that the training commands take, from their flags to their results."""

import dataclasses
from collections.abc import Callable, Container
from typing import Generic, TypeVar

from trainalgo import algos
from trainalgo.algos.recipes.earlier_runs import read_unseen
from trainalgo.algos.recipes.shared import Settings
from trainalgo.data import Dataset

from .config import to_config
from .flags import CommonFlags, LabelFlags, SingleRunFlags
from .parsing import keyword_values, with_full_paths
from .process import as_script, join_hosts, new_logdir, prepare_process
from .summary import summarize

F = TypeVar("F", bound=CommonFlags)
S = TypeVar("S", bound=SingleRunFlags)
L = TypeVar("L", bound=LabelFlags)
A = TypeVar("A", bound="algos.TrainingAlgo")


def run_command(
    argv: list[str] | None,
    read_flags: Callable[[list[str] | None], F],
    load: Callable[[F], tuple[F, Dataset]],
    train: Callable[[F, Dataset, str], None],
    farewell: str = "",
) -> None:
    """The `main` of every training command. `train` gets the run directory last."""
    with as_script(farewell):
        flags = read_flags(argv)
        prepare_process()
        if isinstance(flags, SingleRunFlags):
            join_hosts(flags.hosts, flags.logdir)
        flags, dataset = load(flags)
        train(flags, dataset, flags.logdir or new_logdir(flags.data))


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
    finish: Callable[[S, A], None] = lambda flags, algo: summarize(algo)
    """Reports on the algorithm after `run()`."""

    def main(self, argv: list[str] | None = None) -> None:
        run_command(argv, self.read_flags, self.load, self._train)

    def _train(self, flags: S, dataset: Dataset, logdir: str) -> None:
        algo = self.build(flags, dataset, logdir)
        say_how_to_resume(flags, algo.logdir)
        algo.run()
        self.finish(flags, algo)


def filled_in(flags: S, settings: Settings, built_in: Container[str]) -> S:
    """With a recipe's `settings` in place of None, so that config.json holds in any release."""
    if flags.steps and flags.epochs is not None:
        print(f"steps={flags.steps} overrides epochs={flags.epochs}.")
    changes: Settings = {n: settings.get(n) for n, value in vars(flags).items() if value is None}
    changes["data_seed"] = flags.seed_of_data
    return dataclasses.replace(with_full_paths(flags, built_in), **changes)


def read_labelled(
    flags: L, source: "algos.TrainedRun | None", read: Callable[..., Dataset]
) -> tuple[L, Dataset]:
    """`read_unseen` for the run `source` that --warm-start names. It prints the data's notes."""
    fixed = flags.data_seed is not None
    dataset, seed = read_unseen(
        read, flags.data, source, flags.seed_of_data, seed_is_fixed=fixed, new_rows=flags.new_rows
    )
    print(*dataset.notes, sep="\n", flush=True)
    if source is not None and flags.steps == 0:
        print("To score the earlier run itself, with its own classes and scale, use predict.")
    return dataclasses.replace(flags, data_seed=seed), dataset


def recipe_keywords(flags: SingleRunFlags, *without: str) -> Settings:
    """A flag is the recipe's keyword of its name, unless it concerns the data or the process."""
    data = ("data", "test_data", "target", "data_seed", "reading", "new_rows")
    left_out = (*data, "logdir", "config", "hosts", *without)
    keywords = {name: value for name, value in vars(flags).items() if name not in left_out}
    keywords["model_args"] = keyword_values("--model-args", flags.model_args)
    if keywords.get("class_weights") == ("balanced",):
        keywords["class_weights"] = "balanced"
    elif isinstance(flags, LabelFlags):
        keywords["class_weights"] = keyword_values("--class-weights", flags.class_weights) or None
    return keywords


def attachments(flags: SingleRunFlags, dataset: Dataset) -> Settings:
    """The JSON files of the run directory, by name."""
    # None deletes an earlier summary, which would pass for the result of the continued run.
    files = {"config.json": to_config(flags), "summary.json": None}
    if dataset.preprocessing:
        files["preprocessing.json"] = dataset.preprocessing.to_dict()
    return files
