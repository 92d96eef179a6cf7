"""Finding copies among examples, so that no split is scored on what another was trained on.

A reader digests each example's inputs, without its label or name, and passes the digests to
`split_rows(copies=...)`. Splits that are given, or made by group or time, go through `unseen_rows`.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .errors import DataError, counted
from .lazy_rows import blocks
from .nesting import root_of
from .split import SPLIT_ORDER

BY_CHANCE = 1 / 3  # the share of the repeated rows that chance must explain
MANY_VALUES = 20  # a column of floats with more distinct values is a measurement
HUGE = 1e100  # values are clipped to this, so that their differences stay finite
MOST_STACKED = 10  # the most times that a table is suspected to have been written out
SLACK = 1.25  # the noise allowed in a count's square root, whose standard deviation is 0.5
MOST_DISAGREEMENT = 0.2  # between the targets of copies, as a share of that between any rows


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


def input_row_digests(array: Any) -> np.ndarray:
    """`row_digests`, with floats in float32, as a model is given them."""
    with np.errstate(over="ignore"):
        return row_digests(array, np.float32 if array.dtype.kind == "f" else None)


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


def repeats_by_nature(
    keys: np.ndarray, columns: Iterable[np.ndarray], target: np.ndarray | None = None
) -> bool:
    """Whether equal rows are different cases that agree, as in a table of a few categories.

    Rows repeat by nature if `columns`, each `[rows]`, would agree about as often when each is
    shuffled by itself, and the table was not written out several times. A column of floats with
    many values is a measurement, whose own repeats do not count as chance. `target` may cover
    only the first rows.
    """
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    equal = sizes[groups]
    if not (repeated := int((equal > 1).sum())):
        return False
    twins = np.full(len(keys), len(keys) - 1.0)  # the equal rows that each has by chance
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
    return not _is_stacked(keys if target is None else keys[: len(target)], target)


def _is_stacked(keys: np.ndarray, target: np.ndarray | None) -> bool:
    """Whether one size of group stands out among `keys` `[rows]`, as in a table written thrice.

    Rows drawn independently, from any distribution, form numbers `n[k]` of groups of `k` with
    `n[k]**2 <= n[k - 1] * n[k + 1] * (k + 1) / k`, by the Cauchy-Schwarz inequality. An
    experiment's replicates break that too, but each has a `target` of its own.
    """
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    roots = np.sqrt(np.bincount(sizes, minlength=MOST_STACKED + 2))
    k = np.arange(2, MOST_STACKED + 1)
    most = np.sqrt((roots[k - 1] + SLACK) * (roots[k + 1] + SLACK) * np.sqrt((k + 1) / k))
    if not len(peaks := k[roots[k] - SLACK > most]):
        return False
    if target is None:
        return True
    rows = np.flatnonzero(sizes[groups] == peaks[0])
    later, first = repeats(keys[rows])
    return targets_agree(target, rows[later], rows[first])


def repeats(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose `keys` `[rows]` came before, and the first row with each: both `[count]`."""
    _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
    later = np.flatnonzero(first[groups] != np.arange(len(keys)))
    return later, first[groups[later]]


def targets_agree(target: np.ndarray, later: np.ndarray, first: np.ndarray) -> bool:
    """Whether pairs of rows, from `repeats`, share their `target` `[rows]` far beyond chance."""
    shares = np.unique(target, return_counts=True)[1] / len(target)
    disagreement = (target[later] != target[first]).mean()
    return bool(disagreement <= MOST_DISAGREEMENT * (1 - shares @ shares))


def copies_among(split: Mapping[str, Any]) -> np.ndarray | None:
    """Int64 `[rows]`, equal for rows whose inputs are copies, or None if there are none."""
    inputs = [a for key, a in split.items() if root_of(key) not in ("target", "sample_weight")]
    if not inputs:
        return None
    keys = row_digests(np.column_stack([input_row_digests(array) for array in inputs]))
    if (groups := copy_groups(keys)) is None:
        return None
    target = row_digests(split["target"]) if "target" in split else None
    columns = (
        np.concatenate([block[:, *at].copy() for _, block in blocks(array)])
        for array in inputs
        for at in np.ndindex(array.shape[1:])
    )
    # Images and sequences never agree by chance, however much of them is background.
    is_table = all(array.ndim <= 2 for array in inputs)
    return None if is_table and repeats_by_nature(keys, columns, target) else groups


def note_copies(keys: np.ndarray, notes: list[str], noun: str = "row") -> None:
    """Notes how many of the `keys` `[rows]`, which were given to `split_rows`, are repeats."""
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
