"""What the commands that train on labels share."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any

from trainalgo import algos
from trainalgo.algos import Group
from trainalgo.algos.engine.errors import warn
from trainalgo.data import Dataset
from trainalgo.data.sequences import GENERATORS
from trainalgo.scripts.common_flags import LabelFlags
from trainalgo.scripts.flags import keyword_values
from trainalgo.scripts.single_run import attachments, training_arguments

MOST_EPOCHS = 150


def epoch_steps(flags: Any, dataset: Dataset) -> int:
    return flags.steps_per_epoch or max(dataset.rows("train") // flags.batch_size, 1)


def epochs_for(steps: int, flags: LabelFlags, dataset: Dataset, fewest: int) -> int:
    return min(max(math.ceil(steps / epoch_steps(flags, dataset)), fewest), MOST_EPOCHS)


def warm_source(flags: LabelFlags) -> Any:
    """The run that `--warm-start` names, or None."""
    return algos.load_run(flags.warm_start) if flags.warm_start else None


def comment_on_warm_start(flags: LabelFlags, source: "algos.TrainedRun") -> None:
    if flags.steps == 0:
        print("To score the earlier run itself, with its own classes and scale, use predict.")
    for folder in (source.logdir, source.logdir.parent):  # pre-training lies inside its run
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            config = json.loads((folder / "config.json").read_bytes())
            same_file = config["data"] == flags.data and flags.data not in GENERATORS
            seed = config["data_seed"] if "data_seed" in config else config["seed"]
            if same_file and seed != flags.data_seed:
                warn(
                    "--warm-start was trained on another split of this data, so rows that are "
                    "held out now were among its training rows, and will score too high. Add "
                    f"--data-seed {seed}."
                )
            return


def _with_frozen(
    patterns: tuple[str, ...], groups: Sequence[Group], model: Any, dataset: Dataset
) -> list[Group]:
    """The frozen group, then those of `groups` that it leaves a parameter to."""
    if not groups:
        return [Group(patterns, frozen=True)]
    import jax

    from trainalgo.algos.engine.masks import matches
    from trainalgo.algos.engine.trees import named_leaves

    shapes = jax.eval_shape(model.init, jax.random.key(0), dataset["train"]["features"][:1])
    free = [path for path in named_leaves(shapes["params"]) if not matches(patterns, path)]
    kept = [group for group in groups if any(matches(group.match, path) for path in free)]
    return [Group(patterns, frozen=True, name="frozen"), *kept]


def build_supervised(
    flags: LabelFlags, dataset: Dataset, logdir: str | None, model: Any, **own: Any
) -> "algos.SupervisedTraining":
    """`own` adds or replaces arguments. Its groups come after the frozen one."""
    weights: Any = "balanced"
    if flags.class_weights != ("balanced",):
        weights = keyword_values("--class-weights", flags.class_weights) or None
    groups = own.get("groups", ())
    if flags.freeze:
        groups = _with_frozen(flags.freeze, groups, model, dataset)
    names = ("mixup", "top_k", "sigmoid", "label_smoothing")
    arguments = training_arguments(flags, dataset) | {name: getattr(flags, name) for name in names}
    arguments |= {
        "task": "classification" if dataset.classes else "regression",
        "standardize_target": not dataset.classes,
        "class_weights": weights,
    }
    arguments |= own | {"groups": groups}
    algo = algos.SupervisedTraining(logdir, dataset, model=model, **arguments)
    algo.attachments = attachments(flags, dataset)
    return algo
