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


def learned_digests(dataset: Dataset) -> np.ndarray:
    """uint64 `[count]`: the digests of the training rows, and of the names of their groups."""
    if (rows := input_digests(dataset, "train")) is None:
        return NO_ROWS
    names = dataset.holdout.names.get("train", NO_ROWS) if dataset.holdout else NO_ROWS
    return np.concatenate([rows, np.unique(names[names != 0])])


def are_seen(dataset: Dataset, name: str, seen: np.ndarray) -> np.ndarray:
    """Bool `[rows]`: which rows, or their groups, are in `seen`. For a stream it is empty."""
    if (digests := input_digests(dataset, name)) is None:
        return np.zeros(0, bool)
    known, holdout = np.isin(digests, seen), dataset.holdout or Holdout()
    if name in holdout.names:
        known |= np.isin(holdout.names[name], seen)
    if name in holdout.groups:
        known = np.isin(holdout.groups[name], holdout.groups[name][known])
    return known


def holds_out_any(dataset: Dataset, seen: np.ndarray) -> bool:
    """Whether any held-out rows `are_seen`, even where rows repeat by chance."""
    return any(are_seen(dataset, name, seen).any() for name in _held_out(dataset))


def _held_out(dataset: Dataset) -> list[str]:
    return [name for name in dataset if name not in ("train", "unlabelled")]


def without_seen(
    dataset: Dataset, seen: np.ndarray, notes: list[str], although_trained: str | None = None
) -> Dataset:
    """`dataset` less the held-out rows that `are_seen`.

    Without such rows, `dataset` itself is returned. A split that loses every row is left out.
    `although_trained` names the one split to look at, whose rows are in `train` by design.
    """
    held_out = [although_trained] if although_trained else _held_out(dataset)
    if not (len(seen) and held_out):
        return dataset
    # A held-out input that is in `train` too only repeats by chance, and so may still be scored.
    if not although_trained:
        seen = np.setdiff1d(seen, learned_digests(dataset))
    holdout, kept = dataset.holdout, {}
    for name in held_out if len(seen) else ():
        if (known := are_seen(dataset, name, seen)).any():
            kept[name] = np.flatnonzero(~known)
            them = "their groups" if holdout and name in holdout.names else "them"
            notes.append(
                f"Not scored, since the warm start was trained on {them}: {known.sum():,} of the "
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
