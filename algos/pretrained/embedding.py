"""Applying a large frozen encoder to many rows: in small blocks, and to each row only once."""

import functools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from tqdm import tqdm

from trainalgo.data.copies import digests_of
from trainalgo.data.files.cache import Cache, Tagged, cache_folder, mapped
from trainalgo.data.lazy_rows import JoinedRows, blocks, select

from ..engine.step.trees import Tree
from ..engine.tracing.compiling import PlatformJit
from ..engine.tracing.digests import digest
from ..engine.tracing.snapshots import Opaque, checksum

# The sizes of a block. On a CPU, its activations then stay in the processor's cache.
TOKENS_PER_BLOCK, PIXELS_PER_BLOCK, ACCELERATOR_FACTOR = 1024, 4 * 224 * 224, 16
LENGTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # that texts are padded to
ROWS_PER_ENTRY = 2048  # of the cache, so that an interrupted job keeps most of its work
BLOCKS_AT_ONCE = 2
ADVICE = "Set XDG_CACHE_HOME to another folder."
Rows = Mapping[str, Any]  # "features" [rows, ...], and what the encoder takes by name
Encode = Callable[[dict[str, np.ndarray]], Any]


def named_in(block: Rows) -> dict[str, Any]:
    return {name: array for name, array in block.items() if name != "features"}


@functools.partial(PlatformJit, static_argnums=0)
def embed_block(model: nn.Module, variables: Tree, block: Rows) -> Any:
    return model.apply(variables, block["features"], **named_in(block))


def _plan(arrays: Rows, rows: np.ndarray) -> Iterator[tuple[np.ndarray, int | None, int]]:
    """Groups of `rows` that take one shape, each with its length and the rows of a full block."""
    features = arrays["features"]
    factor = 1 if jax.default_backend() == "cpu" else ACCELERATOR_FACTOR
    if "lengths" not in arrays:
        budget = TOKENS_PER_BLOCK if features.ndim == 2 else PIXELS_PER_BLOCK
        size = factor * budget // math.prod(features.shape[1:3])
        yield np.arange(len(rows)), None, int(np.clip(size, 1, 4 * factor))
        return
    edges = np.array([*LENGTHS, max(features.shape[1], LENGTHS[-1])])
    padded = edges[np.searchsorted(edges, np.asarray(arrays["lengths"])[rows])]
    for length in np.unique(padded).tolist():
        yield np.flatnonzero(padded == length), length, max(factor * TOKENS_PER_BLOCK // length, 1)


def _block(arrays: Rows, rows: np.ndarray, length: int | None) -> dict[str, np.ndarray]:
    block = {name: np.asarray(array[rows]) for name, array in arrays.items()}
    for name, array in block.items():
        if length and array.ndim == 2:
            block[name] = array[:, :length]
    return block


def in_blocks(encode: Encode, arrays: Rows, rows: np.ndarray | None = None) -> np.ndarray:
    """`encode(block)`, which is `[rows of the block, ...]`, for all of `arrays` or some `rows`.

    A block holds texts of like length, without most of their padding. Chosen `rows` always get full
    blocks, so that a row's rounding does not depend on how many others were chosen.
    """
    most = len(arrays["features"]) if rows is None else sys.maxsize
    rows = np.arange(most) if rows is None else rows
    found: np.ndarray | None = None
    bar = tqdm(None, "Encoding", len(rows), unit=" rows", delay=2, leave=False, disable=None)
    # A second block keeps the cores busy during the operations that use only one.
    with bar, ThreadPoolExecutor(min(BLOCKS_AT_ONCE, os.cpu_count() or 1)) as pool:
        for places, length, size in _plan(arrays, rows):
            size = min(size, most)
            pending: deque[tuple[np.ndarray, Future[Any]]] = deque()
            for start in range(0, len(places), size):
                some = places[start : start + size]
                block = _block(arrays, np.resize(rows[some], size), length)
                pending.append((some, pool.submit(lambda b: np.asarray(encode(b)), block)))
                is_last = start + size >= len(places)
                while pending and (len(pending) > BLOCKS_AT_ONCE or is_last or not start):
                    some, result = pending.popleft()
                    values = result.result()[: len(some)]
                    if found is None:
                        found = np.empty((len(rows), *values.shape[1:]), values.dtype)
                    found[some] = values
                    bar.update(len(some))
    assert found is not None
    return found


def _row_digests(arrays: Rows) -> np.ndarray:
    """uint64 `[rows]`, which do not depend on how far a text is padded."""
    others = [np.asarray(arrays[name]) for name in ("segments", "padding_mask") if name in arrays]
    lengths = arrays.get("lengths")

    def contents() -> Iterator[str]:
        for start, block in blocks(arrays["features"]):
            for row, features in enumerate(block, start):
                end = None if lengths is None else lengths[row]
                parts = (features, *(other[row] for other in others))
                yield str([checksum(part[:end]) for part in parts])

    return digests_of(contents())


def weights_tag(model: object, variables: Tree, *more: object) -> str:
    """Tells one function's results in the cache from those of any other."""
    weights = (str(checksum(np.asarray(leaf))) for leaf in jax.tree.leaves(variables))
    return digest([repr((model, *more, jax.default_backend())), *weights])


def cached_blocks(encode: Encode, arrays: Rows, tag: str, per_entry: int = ROWS_PER_ENTRY) -> Any:
    """As `in_blocks`, but a row that was encoded under this `tag` before is read from the disk.

    Results of more than 32 MiB stay there.
    """
    cache = Cache(cache_folder(None, "embeddings"), "embeddings", ADVICE)
    wanted, parts, known = _row_digests(arrays), [], [np.zeros(0, np.uint64)]

    def add(entry: Path, facts: Mapping[str, Any]) -> None:
        if np.isin(digests := np.fromfile(entry / "digests", "<u8"), wanted).any():
            parts.append(mapped(entry / "values", facts["dtype"], tuple(facts["shape"])))
            known.append(digests)

    def write(rows: np.ndarray, entry: Path) -> dict[str, Any]:
        values = in_blocks(encode, arrays, rows)
        (entry / "values").write_bytes(values.data)
        wanted[rows].tofile(entry / "digests")
        return {"dtype": values.dtype.name, "shape": values.shape}

    for found in cache.entries(tag):
        add(*found)
    distinct, first = np.unique(wanted, return_index=True)
    missing = first[~np.isin(distinct, np.concatenate(known))]
    for start in range(0, len(missing), per_entry):
        rows = missing[start : start + per_entry]
        key = Tagged(tag, digest([wanted[rows].data]))
        add(*cache.entry(key, functools.partial(write, rows)))
    digests, places = np.unique(np.concatenate(known), return_index=True)
    return select(JoinedRows(parts), places[np.searchsorted(digests, wanted)])


@dataclass
class EncodedSplits(Opaque):
    """What a frozen encoder gave for each split, for as long as it and the split stay the same."""

    _tag: str = ""
    _known: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def get(self, name: str, features: Any, variables: Tree, encode: Callable[[], Any]) -> Any:
        if (tag := weights_tag(None, variables)) != self._tag:  # as after a warm start
            self._tag, self._known = tag, {}
        if self._known.get(name, (None,))[0] is not features:
            self._known[name] = features, encode()
        return self._known[name][1]
