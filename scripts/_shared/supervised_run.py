"""What the commands that train on labels share."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from trainalgo import algos
from trainalgo.algos import Group
from trainalgo.algos.engine.errors import require
from trainalgo.data import Dataset
from trainalgo.data.seen_rows import NO_ROWS, holds_out_any, without_seen
from trainalgo.data.sequences.reader import GENERATORS

from .command import attachments, training_arguments
from .flags import LabelFlags
from .parsing import keyword_values

MOST_EPOCHS = 150
F = TypeVar("F", bound=LabelFlags)


def epoch_steps(flags: Any, dataset: Dataset) -> int:
    return flags.steps_per_epoch or max(dataset.rows("train") // flags.batch_size, 1)


def epochs_for(steps: int, flags: LabelFlags, dataset: Dataset, fewest: int) -> int:
    return min(max(math.ceil(steps / epoch_steps(flags, dataset)), fewest), MOST_EPOCHS)


def warm_source(flags: LabelFlags) -> Any:
    """The run that `--warm-start` names, or None."""
    return algos.load_run(flags.warm_start) if flags.warm_start else None


def read_unseen(
    flags: F, source: "algos.TrainedRun | None", read: Callable[[int], Dataset]
) -> tuple[F, Dataset]:
    """`read(seed)`, less the held-out rows that `source` was trained on. It prints the notes."""
    dataset = read(flags.seed_of_data)
    if source is not None and flags.data not in GENERATORS:
        from trainalgo.algos.runs.rebuilt_rows import stored_config
        from trainalgo.algos.runs.trained_rows import trained_rows

        seen, config = trained_rows(source, flags.data), stored_config(source)
        require(
            seen is not None or flags.new_rows or list(dataset) == ["train"],
            f"--warm-start {source.logdir} does not record which rows it was trained on, and they "
            f"cannot be rebuilt from its data, {config.get('data', 'which it does not name')}, or "
            "from --data. Put that back as it was, or add --new-rows if it has seen none of these.",
        )
        seen, seed = NO_ROWS if seen is None else seen, config.get("data_seed")
        free = flags.data_seed is None and seed not in (None, flags.seed)
        if free and holds_out_any(dataset, seen):
            # The source's own split leaves the most rows to score.
            flags = dataclasses.replace(flags, data_seed=seed)
            dataset = read(flags.seed_of_data)
        dataset = without_seen(dataset, seen, [])
    print(*dataset.notes, sep="\n", flush=True)
    if source is not None and flags.steps == 0:
        print("To score the earlier run itself, with its own classes and scale, use predict.")
    return flags, dataset


def _with_frozen(
    patterns: tuple[str, ...], groups: Sequence[Group], model: Any, dataset: Dataset
) -> list[Group]:
    """The frozen group, then those of `groups` that it leaves a parameter to."""
    if not groups:
        return [Group(patterns, frozen=True)]
    import jax

    from trainalgo.algos.engine.step.masks import matches
    from trainalgo.algos.engine.step.trees import named_leaves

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
