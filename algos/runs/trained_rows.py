"""Which rows a run's weights were trained on, so that a warm start from it never scores them.

A run keeps a digest of each training row's inputs, with those that its own source kept. Rows are
thus known whatever file, order or split they come in. Pre-training sees no labels, and keeps none.
"""

import base64
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainalgo.data.seen_rows import NO_ROWS, input_digests, without_seen

from ..engine.errors import RunDirectoryError
from ..engine.own_data import data_if_read
from ..engine.storage.run_directory import write_json

if TYPE_CHECKING:
    from ..base import TrainingAlgo
    from .trained_run import TrainedRun

FILE, FORMAT = "trained_rows.json", 1


def read_trained_rows(logdir: Path) -> np.ndarray | None:
    """uint64 `[rows]`, or None for a run that has no such record."""
    if not (path := logdir / FILE).is_file():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']!r}, and {FORMAT} is read")
        return np.frombuffer(base64.b64decode(saved["digests"], validate=True), "<u8")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RunDirectoryError(f"{path} cannot be read ({error}). Restore or delete it.") from None


def _own_rows(algo: "TrainingAlgo") -> np.ndarray:
    dataset = None if getattr(algo, "is_pretext", False) else data_if_read(algo)
    if dataset is None or "target" not in dataset["train"]:
        return NO_ROWS
    digests = input_digests(dataset, "train")
    return NO_ROWS if digests is None else digests


def record_trained_rows(algo: "TrainingAlgo", logdir: Path, data_key: Any, resumed: bool) -> None:
    """When a run begins. A `resumed` one may have been allowed to go on with other data.

    The members of a sweep digest their rows once, if they have the same `data_key`.
    """
    pool, key = algo._engine.pool, (data_key, data_if_read(algo), type(algo))
    if pool.get("trained rows", (None,))[0] != key:
        pool["trained rows"] = key, np.unique(_own_rows(algo))
    earlier = read_trained_rows(logdir) if resumed else None
    digests = pool["trained rows"][1].astype("<u8")
    for more in (algo._engine.inherited_rows, earlier):
        if more is not None and len(more):
            digests = np.union1d(digests, more).astype("<u8")
    if earlier is None or len(digests) > len(earlier):
        text = base64.b64encode(digests.tobytes()).decode()
        write_json(logdir / FILE, {"format": FORMAT, "digests": text})


def trained_rows(run: "TrainedRun", data: str | os.PathLike[str] | None = None) -> Any:
    from .warm_start.trained_rows import trained_rows

    return trained_rows(run, data)


def inherit_rows(algo: "TrainingAlgo", source: "TrainedRun | TrainingAlgo") -> None:
    """Takes the rows that `source` trained on out of the held-out splits of `algo`."""
    engine, dataset = algo._engine, data_if_read(algo)
    if hasattr(source, "_engine"):
        live: Any = source
        seen = np.union1d(_own_rows(live) if live.step else NO_ROWS, live._engine.inherited_rows)
    else:
        seen = trained_rows(source, algo.attachments.get("config.json", {}).get("data"))
    if seen is None:
        engine.reporter.bar.note(
            "The source does not record its training rows, so none could be kept out of the scores."
        )
        return
    engine.inherited_rows = np.union1d(engine.inherited_rows, seen)
    notes: list[str] = []
    if dataset is not None and (rest := without_seen(dataset, seen, notes)) is not dataset:
        algo.dataset = rest
        engine.reporter.bar.note("\n".join(notes))
