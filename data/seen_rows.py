"""Keeping the rows that earlier weights were trained on out of a data set's held-out splits."""

import numpy as np

from .copies import input_row_digests, row_digests
from .dataset import Dataset, Holdout
from .errors import counted
from .lazy_rows import select
from .nesting import arrays_under

NO_ROWS = np.zeros(0, np.uint64)


def input_digests(dataset: Dataset, name: str) -> np.ndarray | None:
    """uint64 `[rows]` of a split's inputs; None for a stream, whose rows have no fixed place."""
    split = dataset.split(name)
    if dataset.holdout and name in dataset.holdout.digests:
        return dataset.holdout.digests[name]
    if not (split.seekable and (features := arrays_under(split, "features"))):
        return None
    digests = [input_row_digests(features[key]) for key in sorted(features)]
    return row_digests(np.column_stack(digests)) if digests[1:] else digests[0]


def holds_out_any(dataset: Dataset, seen: np.ndarray) -> bool:
    """Whether a held-out row has one of the digests `seen`, even where rows repeat by chance."""
    found = (input_digests(dataset, name) for name in _held_out(dataset))
    return any(digests is not None and np.isin(digests, seen).any() for digests in found)


def _held_out(dataset: Dataset) -> list[str]:
    return [name for name in dataset if name not in ("train", "unlabelled")]


def without_seen(
    dataset: Dataset, seen: np.ndarray, notes: list[str], although_trained: str | None = None
) -> Dataset:
    """`dataset` less the held-out rows whose digests are in `seen`, and the rest of their groups.

    Without such rows, `dataset` itself is returned. A split that loses every row is left out.
    `although_trained` names the one split to look at, whose rows are in `train` by design.
    """
    held_out = [although_trained] if although_trained else _held_out(dataset)
    if not (len(seen) and held_out):
        return dataset
    # A held-out input that is in `train` too only repeats by chance, and so may still be scored.
    if not although_trained and (trained := input_digests(dataset, "train")) is not None:
        seen = np.setdiff1d(seen, trained)
    holdout, kept = dataset.holdout, {}
    for name in held_out if len(seen) else ():
        if (digests := input_digests(dataset, name)) is None:
            continue
        known = np.isin(digests, seen)
        if holdout and name in holdout.groups:
            known = np.isin(holdout.groups[name], holdout.groups[name][known])
        if known.any():
            kept[name] = np.flatnonzero(~known)
            notes.append(
                f"Not scored, since the warm start was trained on them: {known.sum():,} of the "
                f"{counted(len(known), f'{name} row')}."
            )
    if not kept:
        return dataset
    splits = {
        name: {k: select(a, kept[name]) for k, a in dataset.split(name).items()}
        if name in kept
        else split
        for name, split in dataset.splits.items()
        if name not in kept or len(kept[name])
    }
    if holdout:
        holdout = Holdout(
            *(
                {n: a[kept.get(n, slice(None))] for n, a in by_split.items() if n in splits}
                for by_split in vars(holdout).values()
            )
        )
    return dataset.with_splits(splits, holdout=holdout, notes=notes)
