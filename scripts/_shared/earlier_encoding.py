"""Resuming a run whose table was encoded in an earlier format than a new run's would be."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainalgo.data import Dataset, TablePreprocessing


def as_first_encoded(
    flags: Any, dataset: Dataset, read: Callable[[TablePreprocessing], Dataset]
) -> Dataset:
    """`dataset`, or `read(preprocessing)` with the older one that `flags.logdir` holds.

    That would hide a changed flag or an added column, so it serves only if there is neither.
    """
    fresh = dataset.preprocessing
    if flags.logdir is None or not isinstance(fresh, TablePreprocessing):
        return dataset
    # What else may be wrong with these files is for the run to report.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved, config = (
            json.loads((Path(flags.logdir).expanduser() / name).read_bytes())
            for name in ("preprocessing.json", "config.json")
        )
        stored = TablePreprocessing.from_dict(saved)
        same = type(flags.reading)(**config["reading"]) == flags.reading
        if stored.format < fresh.format and same and _names(stored) == _names(fresh):
            return read(stored)
    return dataset


def _names(fitted: TablePreprocessing) -> tuple[str | None, set[str]]:
    return fitted.target, {*fitted.column_slices, *fitted.ignored}
