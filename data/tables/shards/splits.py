"""The groups, times and copies among the rows of Parquet shards, which are never held whole."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import DataError
from ...files.cache import cache_folder, cached, fingerprint
from ...options import ReadOptions
from ...spelling import find_column, match_column
from ...splitting import SAME_DATA
from ..copies import column_digests, joined, key_columns
from ..features import EncodedTable
from ..formats.detect import about
from ..preprocessing import TablePreprocessing
from ..splits import Rule, find_rule, rows_apart
from ..target_column import Target
from ..times import in_time_order, joint_times, time_columns
from . import files
from .files import Shard


def _columns(shards: Sequence[Shard], labels: Target, names: Sequence[str]) -> pd.DataFrame:
    """The labelled rows of the columns `names`."""
    rows = np.flatnonzero(labels.keep)
    frames = [files.as_frame(files.take(shards, rows, n), [n], rows, []) for n in names]
    return pd.concat(frames, axis="columns") if frames else pd.DataFrame(index=range(len(rows)))


def find_shard_rule(
    shards: Sequence[Shard], labels: Target, target: str, options: ReadOptions, notes: list[str]
) -> Rule:
    """As `find_rule`. Only the columns that the first batch is in the order of are read whole."""
    names: list[str] = []
    if (wanted := options.group_by or options.time_by) is not None:
        flag = "--group-by" if options.group_by else "--time-by"
        names = [find_column(wanted, shards[0].columns, flag)]
    elif options.split == "auto":
        _, _, table = next(files.batches(shards))
        head = files.as_frame(table, [target], np.arange(len(table)), [])
        for some in time_columns(head, target):
            with contextlib.suppress(DataError):
                if in_time_order(joint_times(head, some, options), fewest=0):
                    names += [name for name in some if name in shards[0].columns]
    return find_rule(_columns(shards, labels, list(dict.fromkeys(names))), target, options, notes)


def shard_rows_apart(
    rule: Rule, shards: Sequence[Shard], labels: Target, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """As `rows_apart`, among the labelled rows."""
    name = match_column(options.group_by or options.time_by or "", shards[0].columns)
    return rows_apart(rule, _columns(shards, labels, [name] if name else []), options, notes)


def shard_copies(
    parts: Mapping[str, Sequence[Shard]],
    labels: Mapping[str, Target],
    fitted: TablePreprocessing,
    sample: tuple[pd.DataFrame, np.ndarray],
    notes: list[str],
) -> dict[str, np.ndarray]:
    """By split, a key for each labelled row; nothing if the rows repeat by nature.

    `sample`: some training rows, which that is judged by, and their target.
    """
    if [shard.path.resolve() for shard in parts.get("test", ())] == [
        shard.path.resolve() for shard in parts["train"]
    ]:
        raise DataError(SAME_DATA)
    frame, target = sample
    tables = [fitted.encode(frame, notes=[])]
    tables += [next(_encoded(shards, fitted)) for name, shards in parts.items() if name != "train"]
    if (found := key_columns(joined(tables), len(frame), target, notes)) is None:
        return {}
    return {s: _digests(shards, fitted, found[0])[labels[s].keep] for s, shards in parts.items()}


def _encoded(shards: Sequence[Shard], fitted: TablePreprocessing) -> Iterator[EncodedTable]:
    for shard, start, table in files.batches(shards):
        with about(shard.path, []):
            rows = start + np.arange(len(table))
            frame = files.as_frame(table, list(fitted.column_slices), rows, [])
            encoded = fitted.encode(frame, notes=[])
        yield encoded


def _digests(shards: Sequence[Shard], fitted: TablePreprocessing, chosen: list[int]) -> np.ndarray:
    def write(entry: Path) -> None:
        with (entry / "digests").open("wb") as file:
            for table in _encoded(shards, fitted):
                file.write(column_digests(table, chosen).data)

    content = fingerprint(lambda: (shard.path for shard in shards))
    key = [content, [shard.partition for shard in shards], fitted.to_dict(), chosen]
    advice, family = "Set XDG_CACHE_HOME to another folder.", f"digests of {content}"
    entry, _ = cached(cache_folder(None, "tables"), key, write, "rows", advice, family=family)
    return np.fromfile(entry / "digests", np.uint64)
