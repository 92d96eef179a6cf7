"""Which rows a run's weights were trained on, so that a warm start from it never scores them.

A run stores a digest of each training row's inputs and of each group's name, and inherits those of
its own warm start. A row or a patient is thus recognised in any file, order or split. Pre-training
sees no labels, so it stores none.
"""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

from trainalgo.data.seen_rows import NO_ROWS, learned_digests

from ..algorithm.interface import Algorithm
from ..algorithm.own_data import data_if_read
from ..errors import RunDirectoryError
from ..tracing.sharing import Pool
from .locations import TRAINED_ROWS, open_file
from .run_directory import write_json

FILE, FORMAT = TRAINED_ROWS, 1


def read_trained_rows(logdir: Path) -> np.ndarray | None:
    """uint64 `[rows]`, or None for a run that has no such record."""
    if not (path := open_file(logdir / FILE)).is_file():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']!r}, and {FORMAT} is read")
        return np.frombuffer(base64.b64decode(saved["digests"], validate=True), "<u8")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RunDirectoryError(f"{path} cannot be read ({error}). Restore or delete it.") from None


class TrainedRows:
    """The rows that one algorithm trains on, as digests: uint64 `[rows]`."""

    def __init__(self, algo: Algorithm, pool: Pool) -> None:
        self._algo, self._pool = algo, pool
        self.inherited = NO_ROWS  # the rows that the source of a warm start was trained on

    def own(self) -> np.ndarray:
        dataset = None if self._algo.is_pretext else data_if_read(self._algo)
        if dataset is None or "target" not in dataset["train"]:
            return NO_ROWS
        return learned_digests(dataset)

    def record(self, logdir: Path, data_key: Any, resumed: bool) -> None:
        """Writes the digests as a run begins, adding to those of a `resumed` run's earlier data.

        The members of a sweep digest their rows once, if they have the same `data_key`.
        """
        pool, key = self._pool, (data_key, data_if_read(self._algo), type(self._algo))
        if pool.get("trained rows", (None,))[0] != key:
            pool["trained rows"] = key, np.unique(self.own())
        earlier = read_trained_rows(logdir) if resumed else None
        digests = pool["trained rows"][1].astype("<u8")
        for more in (self.inherited, earlier):
            if more is not None and len(more):
                digests = np.union1d(digests, more).astype("<u8")
        if earlier is None or len(digests) > len(earlier):
            text = base64.b64encode(digests.tobytes()).decode()
            write_json(logdir / FILE, {"format": FORMAT, "digests": text})
