"""The default model for a table: a `FoldEnsemble`, and the settings that it is trained with."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from trainalgo.data import Dataset, TablePreprocessing
from trainalgo.data.tables.columns.encoders import NumericColumn

from .labelled import task_of
from .shared import Settings, epoch_steps, epochs_for, filled

if TYPE_CHECKING:
    from ..runs.trained_run import TrainedRun

LEARNING_RATE, WEIGHT_DECAY, EVAL_BATCH_SIZE = 8e-3, 0.3, 512
# By the number of rows from which each applies. A small table can afford more members, and gains
# most from the larger share of its rows that each then learns.
BATCH_SIZES, MEMBERS = {0: 32, 500: 64, 1500: 128, 5000: 256, 100_000: 512}, {0: 10, 5000: 5}
STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 4000, 8, 100
WIDEST_EMBEDDING, EMBEDDED_IN_ALL = 4, 160  # so that a wide table's step stays cheap


def _for_rows(choices: dict[int, int], dataset: Dataset) -> int:
    return choices[max(least for least in choices if least <= dataset.rows("train"))]


def is_ensemble(source: TrainedRun) -> bool:
    from trainalgo.models import FoldEnsemble

    return isinstance(source.model, FoldEnsemble)


def ensemble_settings(dataset: Dataset, given: Settings) -> Settings:
    """`given`, with the ensemble's defaults for `dataset` filled in."""
    from ..tasks.folds import pooled

    dataset = pooled(dataset)
    settings = filled(given, {"batch_size": _for_rows(BATCH_SIZES, dataset)})
    defaults = {
        "eval_batch_size": EVAL_BATCH_SIZE,
        "learning_rate": LEARNING_RATE,
        "weight_decay": 0.0 if settings["optimizer"] == "adam" else WEIGHT_DECAY,
        "epochs": epochs_for(STEPS, epoch_steps(dataset, settings), FEWEST_EPOCHS, MOST_EPOCHS),
    }
    return filled(settings, defaults)


def ensemble_fields(dataset: Dataset, settings: Settings, source: TrainedRun | None) -> Settings:
    """The fields of a `FoldEnsemble` that follow from the data."""
    from ..ensemble import link_for
    from ..tasks.folds import pooled

    dataset, table = pooled(dataset), dataset.preprocessing
    link = link_for(dataset, task_of(dataset, settings), bool(settings.get("sigmoid")))
    fields: Settings = {"link": link, "members": _for_rows(MEMBERS, dataset)}
    numbers = math.prod(dataset["train"]["features"].shape[1:])
    if isinstance(table, TablePreprocessing):
        numeric = [c for c in table.columns if isinstance(c, NumericColumn)]
        slices = table.column_slices
        fields["numbers"] = tuple(slices[column.name].start for column in numeric)
        fields["ramps"] = tuple(max(len(column.edges) - 1, 0) for column in numeric)
        numbers = len(numeric)
    width = min(EMBEDDED_IN_ALL // max(numbers, 1), WIDEST_EMBEDDING)
    fields |= {"embedding": width, "frequencies": 4 * width}
    if source and is_ensemble(source):  # its weights need these as they were
        fields["members"] = source.model.members
        if {link, source.model.link} == {"identity", "log"}:
            fields["link"] = source.model.link
    return fields
