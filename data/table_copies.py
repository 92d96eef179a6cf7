"""Which of a table's rows are copies, judged by the values that the model is given.

The label, identifiers and ignored columns are not among them, and `1.0` is the same as `1`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from trainalgo.data.copies import mixed, repeats_by_nature
from trainalgo.data.table_features import EncodedTable

FEWEST_ROWS = 20  # for different values in all of them to mean anything
FEW_COLUMNS, SAMPLE_ROWS = 12, 5000


def joined_values(tables: Sequence[EncodedTable]) -> Sequence[np.ndarray]:
    """Each column's values in all of `tables` in turn, `[rows]`."""
    if len(tables) == 1:
        return tables[0].values
    return [np.concatenate(pieces) for pieces in zip(*(t.values for t in tables), strict=True)]


def column_digests(values: Sequence[np.ndarray], chosen: Sequence[int]) -> np.ndarray:
    """uint64 `[rows]` of the `chosen` columns of `values`, each `[rows]`."""
    digests = np.zeros(len(values[0]), np.uint64)
    for index in chosen:
        numbers = np.where(np.isnan(values[index]), np.nan, values[index] + 0.0)
        digests = mixed(digests + np.uint64(1) ^ mixed(numbers.view(np.uint64)))
    return digests


def key_columns(values: Sequence[np.ndarray], own: int | None = None) -> list[int] | None:
    """The columns that tell copies, or None if rows repeat by nature.

    The first `own` rows are the training table's. Rows repeat by nature only if they do among
    those too. Serial numbers that no name gave away are left out.
    """
    every = list(range(len(values)))
    unnumbered = [index for index in every if not _is_serial(values[index][:own])]
    choices = [unnumbered, every] if 0 < len(unnumbered) < len(every) else [every]
    ends = {len(values[0]), own or len(values[0])}
    for chosen in choices:
        if not all(_by_nature([values[index][:end] for index in chosen]) for end in ends):
            return chosen
    return None


def _by_nature(columns: list[np.ndarray]) -> bool:
    keys = column_digests(columns, range(len(columns)))
    return len(pd.unique(keys)) < len(keys) and repeats_by_nature(keys, _independent(keys, columns))


def _is_serial(values: np.ndarray) -> bool:
    if len(values) < FEWEST_ROWS or values.dtype.kind != "f":
        return False
    first = set(values[:FEWEST_ROWS].tolist())  # these settle nearly every column
    if len(first) < FEWEST_ROWS or not all(value.is_integer() for value in first):
        return False
    return bool((values == np.floor(values)).all()) and len(pd.unique(values)) == len(values)


def _independent(keys: np.ndarray, columns: list[np.ndarray]) -> list[np.ndarray]:
    """`columns`, less those that follow from one of few values, as a country does from a town."""
    if len(columns) > FEW_COLUMNS:
        return columns
    rows = np.unique(keys, return_index=True)[1][:SAMPLE_ROWS]
    codes = [pd.factorize(column[rows], use_na_sentinel=False)[0] for column in columns]
    kept: list[int] = []
    for index in sorted(range(len(codes)), key=lambda index: -codes[index].max()):
        few = (codes[other] for other in kept if 2 * (codes[other].max() + 1) <= len(rows))
        if all(len(np.unique(c * len(rows) + codes[index])) > c.max() + 1 for c in few):
            kept.append(index)
    return [columns[index] for index in kept]
