"""The features and digests of every row of some shards, made in batches and kept in the cache."""

from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from ...files.cache import Cache, cache_folder, fingerprint
from ...files.reading import about
from ..copies import column_digests
from ..features import EncodedTable
from ..preprocessing import TablePreprocessing
from . import files
from .files import Shard

ENCODED_BYTES = 16 << 20
MOST_NOTES = 20
CACHE_ADVICE = (
    "Set XDG_CACHE_HOME to another folder, or need less room with --numeric-bins 0 or --ignore."
)


def batches(
    shards: Sequence[Shard], fitted: TablePreprocessing, most_rows: int | None = None
) -> Iterator[tuple[Shard, EncodedTable, list[str]]]:
    """Every row in order, a batch at a time, with its shard and the notes on its cells."""
    known = list(fitted.column_slices)
    for shard, frame in files.frames(shards, known, most_rows):
        with about(shard.path, []) as found:
            table = fitted.encode(frame, notes=found)
        yield shard, table, found


def _cache_and_key(shards: Sequence[Shard], fitted: TablePreprocessing) -> tuple[Cache, list]:
    """The cache of encoded rows, and a key that starts with the fingerprint of the files."""
    content = fingerprint(lambda: (shard.path for shard in shards))
    key = [content, [shard.partition for shard in shards], fitted.to_dict()]
    return Cache(cache_folder(None, "tables"), "rows", CACHE_ADVICE), key


def features(shards: Sequence[Shard], fitted: TablePreprocessing, notes: list[str]) -> np.ndarray:
    """The features of every row, as a memory map: float32 `[rows, width]`."""
    rows = files.count_rows(shards)

    def blocks(kept: list[str]) -> Iterator[np.ndarray]:
        by_topic: dict[str, str] = {}
        most_rows = max(ENCODED_BYTES // (4 * fitted.width), 1)
        with tqdm(None, "Encoding", rows, unit=" rows", delay=2, leave=False, disable=None) as bar:
            for shard, table, found in batches(shards, fitted, most_rows):
                yield table.widen()
                for note in found:  # the first note of each kind on a column stands for the rest
                    topic = f"{note.split(' has ')[0]} {note.partition(';')[2]}"
                    by_topic.setdefault(topic, f"{shard.path.name}: {note}")
                bar.update(len(table))
        kept += by_topic.values()

    cache, key = _cache_and_key(shards, fitted)
    shape = (rows, fitted.width)
    array, entry, found = cache.array(key, "features", np.float32, shape, blocks, family=key[0])
    notes.extend(found[:MOST_NOTES])
    if found:
        left = f"; {len(found) - MOST_NOTES:,} more are left out" * (len(found) > MOST_NOTES)
        notes.append(f"Those are the first such cells of each column{left}.")
    notes.append(f"Encoded rows are kept in {entry} ({array.nbytes / 1e6:,.1f} MB).")
    return array


def digests(shards: Sequence[Shard], fitted: TablePreprocessing, chosen: list[int]) -> np.ndarray:
    """uint64 `[rows]`: the `column_digests` of the `chosen` columns."""

    def blocks(_: list[str]) -> Iterator[np.ndarray]:
        return (column_digests(table, chosen) for _, table, _ in batches(shards, fitted))

    cache, key = _cache_and_key(shards, fitted)
    shape, family = (files.count_rows(shards),), f"digests of {key[0]}"
    kept = cache.array([*key, chosen], "digests", np.uint64, shape, blocks, family)
    return np.asarray(kept.array)
