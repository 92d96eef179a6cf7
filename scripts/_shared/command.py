"""What the commands that train one model share.

Each is four functions, which `run_command` calls in turn:

    read_flags(argv) -> flags
    load(flags) -> (flags, dataset)        prints the data's notes and fills in the defaults
    build(flags, dataset, logdir) -> algo  ready to run; `logdir` may be None
    finish(flags, algo)                    what follows `run()`

A sweep loads once, and builds many times with other flags. It fills in the defaults of each with
the command's `with_defaults(flags, dataset)`.
"""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

from trainalgo.algos import EarlyStopping
from trainalgo.data import Dataset

from .config import to_config
from .flags import SingleRunFlags
from .parsing import KEEP_THE_BEST, F, with_full_paths
from .process import as_script, join_hosts, new_logdir, prepare_process

# Each has the name of the argument of `TrainingAlgo` that it is.
ARGUMENTS = (
    *("batch_size", "steps", "eval_batch_size", "optimizer", "learning_rate", "weight_decay"),
    *("steps_per_epoch", "seed", "optimization", "execution", "checkpoints"),
)


def run_command(
    argv: list[str] | None,
    read_flags: Callable[[list[str] | None], Any],
    load: Callable[[Any], tuple[Any, Dataset]],
    build: Callable[[Any, Dataset, str], Any],
    finish: Callable[[Any, Any], None],
) -> None:
    with as_script():
        flags = read_flags(argv)
        prepare_process()
        join_hosts(flags)
        flags, dataset = load(flags)
        algo = build(flags, dataset, flags.logdir or new_logdir(flags.data))
        if flags.logdir is None:
            print(f"To resume this run, add --logdir {algo.logdir}", flush=True)
        algo.run()
        finish(flags, algo)


def filled_in(flags: F, defaults: dict[str, Any], built_in: Container[str]) -> F:
    """With `defaults` in place of None, so that config.json repeats the run in any release."""
    given: Any = with_full_paths(flags, built_in)
    defaults = defaults | {"data_seed": given.seed}
    changes = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    if given.steps is not None:
        changes.pop("epochs", None)
        if given.epochs is not None and given.steps:
            print(f"steps={given.steps} overrides epochs={given.epochs}.")
    return dataclasses.replace(given, **changes)


def training_arguments(flags: SingleRunFlags, dataset: Dataset) -> dict[str, Any]:
    """The keywords that every `TrainingAlgo` takes."""
    early_stopping: EarlyStopping | None = flags.early_stopping
    # With no validation split there is no best epoch to look for, unless the user asks for one.
    if "validation" not in dataset and early_stopping == KEEP_THE_BEST:
        early_stopping = None
    named = {name: getattr(flags, name) for name in ARGUMENTS}
    return named | {"epochs": flags.epochs or 0, "early_stopping": early_stopping}


def attachments(flags: SingleRunFlags, dataset: Dataset) -> dict[str, Any]:
    # An earlier summary would look like the result of a run that has since gone on.
    files = {"config.json": to_config(flags), "summary.json": None}
    if dataset.preprocessing:
        files["preprocessing.json"] = dataset.preprocessing.to_dict()
    return files
