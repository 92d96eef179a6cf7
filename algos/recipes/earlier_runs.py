"""Reading data for a run that resumes an earlier one, or starts from its weights."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainalgo.data import Dataset, ReadOptions, TablePreprocessing
from trainalgo.data.loading import preprocessing_from_dict
from trainalgo.data.preprocessing import Preprocessing
from trainalgo.data.seen_rows import NO_ROWS, holds_out_any, without_seen
from trainalgo.data.sequences.reader import GENERATORS

from ..engine.errors import require
from ..engine.storage.locations import local_path, open_file
from .shared import Folder
from .tables import is_ensemble

if TYPE_CHECKING:
    from ..runs.trained_run import TrainedRun


def _stored(folder: Folder, name: str) -> Any:
    return json.loads(open_file(local_path(folder) / name).read_bytes())


def as_first_encoded(
    read: Callable[..., Dataset],
    preprocessing: Preprocessing | None,
    logdir: Folder | None,
    options: ReadOptions,
) -> Dataset:
    """`read(preprocessing=...)`, but with the run's own if `logdir` has an older table format.

    The stored preprocessing would hide a change in `options` or an added column, so it is used
    only if there is neither.
    """
    dataset = read(preprocessing=preprocessing)
    fresh = dataset.preprocessing
    if logdir is None or not isinstance(fresh, TablePreprocessing):
        return dataset
    # Missing or damaged files are left for the run itself to report.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        config = _stored(logdir, "config.json")
        stored = TablePreprocessing.from_dict(_stored(logdir, "preprocessing.json"))
        same = type(options)(**config["reading"]) == options and _names(stored) == _names(fresh)
        if stored.format < fresh.format and same:
            return read(preprocessing=stored)
    return dataset


def recorded_flag(folder: Folder, name: str) -> object:
    """What the config.json in `folder` has for a flag; None if that cannot be read."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return _stored(folder, "config.json")[name]
    return None


def began_as_mlp(folder: Folder) -> bool:
    """Whether `folder` has a run of "mlp", which release 0.1 chose for more kinds of data."""
    return recorded_flag(folder, "model") == "mlp"


def began_by_row(folder: Folder) -> bool:
    """Whether `folder` has a run on single rows, as release 0.1 read a table of series too."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = _stored(folder, "preprocessing.json")
        return isinstance(preprocessing_from_dict(saved), TablePreprocessing)
    return False


def _names(fitted: TablePreprocessing) -> tuple[tuple[str, ...], set[str]]:
    return fitted.target_columns, {*fitted.column_slices, *fitted.ignored}


def read_unseen(
    read: Callable[..., Dataset],
    data: str,
    source: TrainedRun | None,
    seed: int,
    *,
    seed_is_fixed: bool,
    new_rows: bool,
) -> tuple[Dataset, int]:
    """`read(seed=seed)`, less the held-out rows that the warm start `source` was trained on.

    Unless `seed_is_fixed`, the source's own data is split with the source's seed, which leaves the
    most rows to score. Returns the seed that was used too. `new_rows` vouches that a source with no
    record of its rows has seen none of `data`.
    """
    if source is None or data in GENERATORS:
        return read(seed=seed), seed
    from ..runs.warm_start.trained_rows import stored_config, trained_rows
    from ..tasks.folds import pooled

    def split(seed: int) -> Dataset:
        """An ensemble learns from its validation rows, and knows which of them it may score."""
        return pooled(read(seed=seed)) if is_ensemble(source) else read(seed=seed)

    dataset = split(seed)

    seen, config = trained_rows(source, data), stored_config(source)
    require(
        seen is not None or new_rows or list(dataset) == ["train"],
        f"--warm-start {source.logdir} does not record which rows it was trained on, and they "
        f"cannot be rebuilt from its data, {config.get('data', 'which it does not name')}, or "
        "from --data. Put that back as it was, or add --new-rows if it has seen none of these.",
    )
    seen = NO_ROWS if seen is None else seen
    may_switch = not seed_is_fixed and config.get("data_seed") not in (None, seed)
    if may_switch and holds_out_any(dataset, seen):
        seed = config["data_seed"]
        dataset = split(seed)
    return without_seen(dataset, seen, []), seed
