"""Which rows a saved run was trained on, so that a warm start from it never scores them.

A run records a digest of each training row's inputs. Release 0.1 did not, but drew its splits from
the seed, the shares and the labels alone. For such a run they are drawn again, and believed only
if they match the digests in its checkpoint.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainalgo.data import (
    DataError,
    Dataset,
    ReadOptions,
    SequenceOptions,
    SequencePreprocessing,
    load_dataset,
    load_sequences,
)
from trainalgo.data.lazy_rows import select
from trainalgo.data.seen_rows import NO_ROWS, input_digests
from trainalgo.data.sequences.reader import GENERATORS
from trainalgo.data.splitting import split_by_group, split_by_rank, split_rows

from ...engine.errors import RunDirectoryError
from ...engine.storage.checkpoints import CheckpointFolder
from ...engine.storage.locations import open_file, open_folder
from ...engine.storage.object_store import AccessDenied
from ...engine.storage.trained_rows import read_trained_rows
from ...engine.tracing.digests import array_digest
from ..trained_run import TrainedRun, load_run


def stored_config(run: TrainedRun) -> dict[str, Any]:
    """The flags of the command that made `run`; empty if none did."""
    for folder in (run.logdir, run.logdir.parent):  # pre-training lies inside its run
        with contextlib.suppress(OSError, ValueError, AccessDenied):
            config = json.loads(open_file(folder / "config.json").read_bytes())
            if isinstance(config, dict) and "data" in config:
                return {"data_seed": config.get("seed", 0)} | config
    return {}


def trained_rows(run: TrainedRun, data: str | os.PathLike[str] | None = None) -> np.ndarray | None:
    """The digests, uint64 `[rows]`, or None if they cannot be known.

    For a run without a record, they are rebuilt from its data, or from `data` if that has moved.
    """
    if (recorded := read_trained_rows(run.logdir)) is not None:
        return recorded
    config, saved = stored_config(run), CheckpointFolder(open_folder(run.logdir)).load()
    assert saved is not None
    stored = {name.split("'")[1]: text for name, text in saved["identity"]["data"].items()}
    had_labels = run.info.kind != "pretext" and "target " in stored.get("train", "")
    if not had_labels or config.get("data") in GENERATORS:
        return NO_ROWS
    inherited: np.ndarray | None = NO_ROWS
    if earlier := config.get("warm_start"):
        try:
            source = load_run(earlier)
        except RunDirectoryError:
            return None
        inherited = NO_ROWS if source.logdir == run.logdir else trained_rows(source, data)
    if inherited is None:
        return None
    own = config.get("data")
    places = [own, own and run.logdir.parent / Path(own).name, data]
    for place in dict.fromkeys(filter(None, places)):
        with contextlib.suppress(DataError):
            whole = _undivided(run, config, place)
            train = whole["train"]
            for rows in _possible_rows(whole, config, stored):
                digests = (array_digest(select(train[key], rows)) for key in ("target", "features"))
                if any(digest in stored["train"] for digest in digests):
                    return np.union1d(inherited, input_digests(whole, "train")[rows])  # type: ignore[index]
    return None


def _undivided(run: TrainedRun, config: dict[str, Any], data: Any) -> Dataset:
    """The data as `run` encoded it, with no rows held out but the splits that the data brings."""
    fitted: Any = run.preprocessing
    kind: Any = SequenceOptions if isinstance(fitted, SequencePreprocessing) else ReadOptions
    known = {field.name for field in dataclasses.fields(kind)}
    reading = {name: value for name, value in config.get("reading", {}).items() if name in known}
    reading |= {"validation_share": 0.0, "test_share": 0.0}
    target = None
    if getattr(fitted, "columns", ()):  # a table, whose task must not be guessed again
        target, reading["task"] = fitted.target, "classification" if run.classes else "regression"
    shared = {"options": kind(**reading), "preprocessing": fitted}
    if kind is ReadOptions:
        return load_dataset(data, None, target, **shared)
    return load_sequences(data, None, target, pairs=fitted.pairs, **shared)


def _possible_rows(
    whole: Dataset, config: dict[str, Any], stored: dict[str, str]
) -> Iterator[np.ndarray]:
    """The training rows under each way in which the labels may have been read."""
    reading = config.get("reading", {})
    given = {*whole, "test"} if config.get("test_data") else {*whole}
    shares: dict[str, float] = {
        name: reading.get(f"{name}_share", getattr(ReadOptions, f"{name}_share"))
        for name in ("validation", "test")
        if name in stored and name not in given
    }
    # The file may have grown since, so only as many rows count as the run's splits had.
    count = sum(int(re.findall(r"\[(\d+)", stored[name])[0]) for name in ("train", *shares))
    if count > whole.rows("train"):
        return
    shares = {"validation": 0, "test": 0} | shares
    if reading.get("time_by") and whole.holdout:
        times = whole.holdout.times["train"][:count]
        yield split_by_rank(times, **shares)["train"]
        return
    target, drawn = whole["train"]["target"][:count], {"seed": config.get("data_seed", 0), **shares}
    ways: list[Any] = [target if target.ndim == 1 else target.argmax(-1), None]
    # Release 0.1 compared labels as numbers, so that "0101" and "101" were one class.
    with contextlib.suppress(ValueError, TypeError, IndexError):
        ways.append(np.array(whole.classes, float)[target])
    for strata in ways:
        with contextlib.suppress(DataError, TypeError, IndexError):  # the labels are not classes
            if reading.get("group_by") and whole.holdout:
                groups = whole.holdout.groups["train"][:count]
                yield split_by_group(groups, strata=strata, **drawn)["train"]
            else:
                yield split_rows(count, strata=strata, **drawn)["train"]
