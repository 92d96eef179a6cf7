"""Seeded, optionally stratified, division of rows into splits."""

from numbers import Integral, Real

import numpy as np

from trainalgo.data.errors import DataError, counted


def check_shares(**shares: float) -> None:
    """Raises unless the shares, keyed by the name the user knows, leave rows to train on."""
    for name, share in shares.items():
        if not isinstance(share, Real) or not 0 <= share < 1:
            raise DataError(
                f"{name} is {share!r}, but must be a share of the rows, from 0 up to but not "
                "including 1, such as 0.1."
            )
    if sum(shares.values()) >= 1:
        given = " and ".join(f"{name} ({share})" for name, share in shares.items())
        raise DataError(f"{given} leave no rows to train on; their sum must be below 1.")


def split_rows(
    rows: int, *, validation: float, test: float, seed: int, strata: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Ascending row numbers for `train` and for each split whose share is above zero.

    `strata`: `[rows]`, the class of each row. Each class is then divided in proportion and keeps
    at least one row in `train`. The test rows do not depend on the validation share.
    """
    if not isinstance(seed, Integral) or seed < 0:
        raise DataError(f"seed is {seed!r}, but must be a whole number, 0 or above.")
    rng = np.random.default_rng(seed)
    codes = np.zeros(rows, int) if strata is None else np.unique(strata, return_inverse=True)[1]
    shuffled = rng.permutation(rows)
    by_class = shuffled[np.argsort(codes[shuffled], kind="stable")]
    sizes = np.bincount(codes)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    rank = np.arange(rows) - (np.cumsum(sizes) - sizes)[owner]

    free = np.ones(rows, bool)
    taken = np.zeros(len(sizes), int)
    held_out = {}
    for name, share in (("test", test), ("validation", validation)):
        if share == 0:
            continue
        room = sizes - taken - 1
        if room.sum() < 1:
            raise DataError(
                f"{counted(rows, 'row')} are too few to hold out a {name} split"
                + (f" and keep each of {len(sizes)} classes in training" if len(sizes) > 1 else "")
                + f". Add rows, or set the {name} share to 0."
            )
        quota = _apportion(max(1, round(share * rows)), share * sizes, room, rng)
        chosen = free & (rank < (taken + quota)[owner])
        held_out[name] = np.sort(by_class[chosen])
        free &= ~chosen
        taken += quota
    return {"train": np.sort(by_class[free]), **dict(reversed(held_out.items()))}


def _apportion(
    total: int, ideal: np.ndarray, room: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Whole numbers near `ideal`, at most `room`, that sum to `total` if there is room."""
    quota = np.minimum(np.floor(ideal).astype(int), room)
    tie_break = rng.random(len(ideal))
    while (short := min(total, room.sum()) - quota.sum()) > 0:
        neediest = np.lexsort((tie_break, quota - ideal))
        quota[neediest[(quota < room)[neediest]][:short]] += 1
    return quota
