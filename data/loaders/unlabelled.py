"""Hugging Face's label -1, which marks a row of a `ClassLabel` column as unlabelled."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import counted
from .batches import Columns, comes_from, target_column
from .libraries import stated_classes

NO_LABEL = -1


def set_apart(
    given: Mapping[str, Any], columns: Columns | None, notes: list[str]
) -> dict[str, Any]:
    """The splits, with rows that have no label in further ones such as `unlabelled_test`.

    A split without any label keeps its name and loses its target, unless it is validation or test.
    A stream cannot be divided, so `LoaderPasses` passes over the odd unlabelled row in it.
    """
    splits = dict(given)
    for name, source in given.items():
        kinds = getattr(source, "features", None)
        column = target_column(kinds, columns) if isinstance(kinds, dict) else None
        if not stated_classes(source, column):
            continue
        labels = source.with_format(None).select_columns([column])
        if comes_from(source, "datasets", "Dataset"):
            lacking = labels.with_format("numpy")[:][column] == NO_LABEL
            if not lacking.any():
                continue
            rows = counted(int(lacking.sum()), "row")
            if not lacking.all():
                splits[name] = source.select(np.flatnonzero(~lacking))
                source = source.select(np.flatnonzero(lacking))
        elif any(row[column] != NO_LABEL for row in labels):
            continue
        else:
            rows, lacking = "every row", np.array(True)
        stays = lacking.all() and name not in ("validation", "test")
        if lacking.all() and not stays:
            del splits[name]
        home = name if stays else f"unlabelled_{name}"
        splits[home] = source.remove_columns([column])
        notes.append(f"Split {name!r} has the label -1, so {rows} went to {home!r}, unlabelled.")
    return splits
