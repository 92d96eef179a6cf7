"""DataFrames that stand for arrays, whose columns must keep the order of training."""

from collections.abc import Sequence
from typing import Any

from .errors import DataError, listing, suggestion
from .files.reading import is_frame
from .spelling import match_column


def _are_positions(names: Sequence[str]) -> bool:
    return list(names) == list(map(str, range(len(names))))


def column_names(value: Any) -> tuple[str, ...]:
    """The names of a DataFrame's columns; empty for any other `value`."""
    return tuple(map(str, value.columns)) if is_frame(value) else ()


def in_order(value: Any, trained: Sequence[str]) -> Any:
    """`value`, or if it is a DataFrame, its columns in the order `trained`.

    Names match up to case and spacing. Columns that are merely numbered match named ones by
    position, as those of an array do.

    Raises:
        DataError: If the DataFrame has other columns.
    """
    names = column_names(value)
    if not names or not trained or names == tuple(trained):
        return value
    matches = [match_column(name, names) for name in trained]
    if set(matches) == set(names) and len(set(names)) == len(names) == len(trained):
        return value.iloc[:, [names.index(name) for name in matches]]
    if _are_positions(names) or _are_positions(trained):
        return value  # a wrong number of columns is refused by the check of shapes
    lacking = [name for name, match in zip(trained, matches, strict=True) if match is None]
    added = [name for name in names if name not in matches]
    faults = [
        f"{verb} {listing(some)}" for verb, some in (("lacks", lacking), ("adds", added)) if some
    ]
    raise DataError(
        f"Compared with the training data, a DataFrame {' and '.join(faults) or 'repeats a name'}."
        + (suggestion(added[0], lacking) if added else "")
        + " Give it the same columns, or pass its to_numpy() to match them by position."
    )
