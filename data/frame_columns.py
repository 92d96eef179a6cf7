"""DataFrames that stand for arrays, whose columns must keep the order of training."""

import warnings
from collections.abc import Sequence
from typing import Any

from trainalgo.data.errors import listing
from trainalgo.data.files import is_frame


def column_names(value: Any) -> tuple[str, ...]:
    """Empty, unless `value` is a DataFrame whose columns have distinct names."""
    names = tuple(value.columns) if is_frame(value) else ()
    named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return tuple(map(str, names)) if named else ()


def in_order(value: Any, trained: Sequence[str]) -> Any:
    """`value`, with its columns in the order `trained` if it has those."""
    names = column_names(value) if trained else ()
    if len(names) != len(trained) or names == tuple(trained):  # another width is refused later
        return value
    if set(names) == set(trained):
        return value[list(trained)]
    warnings.warn(
        f"A DataFrame has {listing(n for n in names if n not in trained)} where the training data "
        f"has {listing(n for n in trained if n not in names)}, so its columns are matched by "
        "position. Rename them, or pass its to_numpy() if that is meant.",
        RuntimeWarning,
        stacklevel=2,
    )
    return value
