"""Finding copies among examples, so that no split is scored on what another was trained on.

A reader digests each example's inputs, without its label or name, and passes the digests to
`split_rows(copies=...)`. Splits that are given, or made by group or time, go through `unseen_rows`.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trainalgo.data.errors import DataError, counted
from trainalgo.data.lazy_rows import blocks

SPLIT_ORDER = ("train", "validation", "test")
BY_CHANCE = 1 / 3  # of the rows that repeat, which chance must explain in a table of few values
MANY_VALUES, HUGE = 20, 1e100


def mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64's scrambling of each uint64 in `words`."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def row_digests(array: Any, dtype: Any = None) -> np.ndarray:
    """uint64 `[rows]` of `array` `[rows, ...]`, which is read a block at a time.

    Equal rows have equal digests if they are of one type, or are read as `dtype`. Runs store
    these digests, so they must not change.
    """
    digests = np.zeros(len(array), np.uint64)
    for start, block in blocks(array, 1 << 20):
        block = np.asarray(block, dtype)
        if block.dtype.kind == "f":  # -0.0 and NaNs of any sign
            block = np.where(np.isnan(block), np.nan, block + 0).astype(block.dtype)
        content = np.ascontiguousarray(block).reshape(len(block), -1).view(np.uint8)
        words = np.pad(content, ((0, 0), (0, -content.shape[1] % 8))).view("<u8")
        places = mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
        digests[start : start + len(block)] = mixed(words ^ places).sum(1)
    return digests


def digests_of(examples: Iterable[bytes | str | np.ndarray]) -> np.ndarray:
    """uint64 `[rows]` of examples of any size: files' contents, texts or arrays."""
    found = bytearray()
    for example in examples:
        if isinstance(example, np.ndarray):
            example = repr(example.shape).encode() + example.tobytes()
        content = example.encode(errors="surrogatepass") if isinstance(example, str) else example
        found += hashlib.blake2b(content, digest_size=8).digest()
    return np.frombuffer(found, "<u8")


def copy_groups(keys: np.ndarray) -> np.ndarray | None:
    """int64 `[rows]`, numbering the different `keys` as they first appear; None if all differ."""
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    return None if len(first) == len(keys) else np.argsort(np.argsort(first))[codes]


def repeats_by_nature(keys: np.ndarray, columns: Iterable[np.ndarray]) -> bool:
    """Whether equal rows are different cases that agree, as in a table of a few categories.

    They are if `columns`, each `[rows]`, would agree about as often when shuffled apart. A column
    of floats with many values is a measurement, whose repeats are no evidence for themselves.
    """
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    equal = sizes[groups]
    if not (repeated := int((equal > 1).sum())):
        return False
    twins = np.full(len(keys), len(keys) - 1.0)  # expected of each row
    for column in columns:
        values, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        alike = counts[codes]
        if column.dtype.kind == "f" and len(counts) > MANY_VALUES:
            # Values that were rounded to a grid collide as often as they fill it.
            gaps = np.diff(np.nan_to_num(values.astype(float)).clip(-HUGE, HUGE))
            grid = gaps[gaps > 0].min(initial=HUGE)
            filled = grid / np.maximum((np.r_[gaps[0], gaps] + np.r_[gaps, gaps[-1]]) / 2, grid)
            alike = np.maximum(alike - equal, alike * filled[codes])
        twins *= alike / len(keys)
        if -np.expm1(-twins).sum() < BY_CHANCE * repeated:
            return False
    return True


def copies_among(split: Mapping[str, Any]) -> np.ndarray | None:
    """Int64 `[rows]`, equal for rows whose inputs are copies, or None if there are none."""
    inputs = [array for key, array in split.items() if key not in ("target", "sample_weight")]
    if not inputs:
        return None
    keys = row_digests(np.column_stack(list(map(row_digests, inputs))))
    columns = (
        np.concatenate([block[:, *at].copy() for _, block in blocks(array)])
        for array in inputs
        for at in np.ndindex(array.shape[1:])
    )
    # Images and sequences never agree by chance, however much of them is background.
    is_table = all(array.ndim <= 2 for array in inputs)
    return None if is_table and repeats_by_nature(keys, columns) else copy_groups(keys)


def note_copies(keys: np.ndarray, notes: list[str], noun: str = "row") -> None:
    """For the `keys` `[rows]` that were given to `split_rows`."""
    if extra := len(keys) - len(np.unique(keys)):
        notes.append(f"Found {counted(extra, f'repeated {noun}')}; copies stay in one split.")


def unseen_rows(
    keys: Mapping[str, np.ndarray], notes: list[str], noun: str = "row"
) -> dict[str, np.ndarray]:
    """For each split's `keys` `[rows]`, the ascending numbers of the rows to keep.

    Validation loses the copies of training rows, and the test those of either.

    Raises:
        DataError: If that leaves nothing of a split.
    """
    kept = {name: np.arange(len(found)) for name, found in keys.items()}
    names = [name for name in SPLIT_ORDER if name in keys]
    for position, name in enumerate(names[1:], 1):
        seen = np.isin(keys[name], np.concatenate([keys[other] for other in names[:position]]))
        if not seen.any():
            continue
        others = "training or validation" if position > 1 else "training"
        if seen.all():
            raise DataError(
                f"Every {name} {noun} is a copy of a {others} {noun}, so a score would say nothing "
                f"about new ones. Give other {name} data, or none to have a share held out."
            )
        kept[name] = np.flatnonzero(~seen)
        notes.append(
            f"Not scored, as copies of {others} {noun}s: {seen.sum():,} of the "
            f"{counted(len(seen), f'{name} {noun}')}."
        )
    return kept
