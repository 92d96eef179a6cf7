"""What all recipes do: fill in defaults, size the budget, and build a model from its name."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainalgo.data import Dataset

from ..engine.errors import nearest, require
from ..engine.options import EarlyStopping, Schedule, check_count

if TYPE_CHECKING:
    import flax.linen as nn

    from ..runs.trained_run import TrainedRun

Settings = dict[str, Any]
"""Keywords of a recipe or an algorithm, or fields of a model, by name."""
Folder = str | os.PathLike[str]

# A cosine schedule does its best work at the end, so by default the budget is used up.
KEEP_THE_BEST = EarlyStopping(patience=None)
MOST_EPOCHS = 150


def filled(settings: Settings, defaults: Settings) -> Settings:
    """`settings`, with `defaults` for those that are None or missing. `steps` replaces `epochs`."""
    unset = {name: value for name, value in defaults.items() if settings.get(name) is None}
    if settings.get("steps") is not None:
        unset.pop("epochs", None)
    return settings | unset


def epoch_steps(dataset: Dataset, settings: Settings) -> int:
    check_count("batch_size", settings["batch_size"])
    one_pass = max(dataset.rows("train") // settings["batch_size"], 1)
    return settings.get("steps_per_epoch") or one_pass


def tenth_of_run(dataset: Dataset, settings: Settings) -> int:
    """In steps, and at least one: the usual length of a warm-up."""
    steps = settings.get("steps") or (settings.get("epochs") or 0) * epoch_steps(dataset, settings)
    return max(steps // 10, 1)


def epochs_for(steps: int, per_epoch: int, fewest: int, most: int = MOST_EPOCHS) -> int:
    """Enough epochs for `steps` updates, within bounds."""
    return min(max(math.ceil(steps / per_epoch), fewest), most)


def schedule_for(
    settings: Settings, warmup_steps: int, unset: int | None = None
) -> Schedule | None:
    """Cosine by default. A bare shape, or one whose warm-up is `unset`, gets `warmup_steps`."""
    schedule: Schedule | str | None = settings.get("schedule", "cosine")
    if schedule is None:
        return None
    fields: Settings = {"shape": schedule} if isinstance(schedule, str) else vars(schedule)
    if fields.get("warmup_steps", unset) == unset:
        fields = fields | {"warmup_steps": warmup_steps}
    return Schedule(**fields)


def stopping_for(dataset: Dataset, settings: Settings) -> EarlyStopping | None:
    """With no validation split there is no best epoch to look for, unless the user asks for one."""
    stopping = settings.get("early_stopping", KEEP_THE_BEST)
    return None if "validation" not in dataset and stopping == KEEP_THE_BEST else stopping


def algo_arguments(dataset: Dataset, settings: Settings) -> Settings:
    """`settings` as keywords of a `TrainingAlgo` that keeps its best epoch."""
    stopping = stopping_for(dataset, settings)
    return settings | {"epochs": settings.get("epochs") or 0, "early_stopping": stopping}


def build_model(
    name: str,
    class_name: str,
    defaults: Settings,
    given: Mapping[str, Any] | None,
    source: TrainedRun | None = None,
    **fixed: Any,
) -> nn.Module:
    """The model that the user calls `name`: a class of `trainalgo.models`, with `given` fields.

    `source` is a warm start's run, whose revision of the architecture the weights need. `fixed`
    fields follow from the data, and cannot be given.
    """
    from trainalgo import models
    from trainalgo.models.revisions import revision_of

    kind, fields = getattr(models, class_name), dict(given or {})
    known = set(kind.__dataclass_fields__) - {*fixed, "parent", "name"}
    for field, value in fields.items():
        require(field in known, f"{name} has no field {field!r}. {nearest(field, known)}")
        if isinstance(getattr(kind, field, None), tuple) and isinstance(value, int):
            fields[field] = (value,)
    if source and "revision" in known:
        defaults = defaults | {"revision": revision_of(source.model)}
    return kind(**defaults | fields | fixed)
