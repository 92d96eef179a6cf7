"""What the parser of a table format is asked for, and what it returns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...options import ReadOptions
from ...spelling import name_key


class ParseRequest(NamedTuple):
    """The arguments of `detect.parse_table` that every parser shares."""

    options: ReadOptions
    known_names: Sequence[str]
    keep_ragged: bool

    @property
    def known_keys(self) -> set[str]:
        return set(map(name_key, self.known_names))


class ParsedTable(NamedTuple):
    """The data rows of a table file.

    Attributes:
        frame: Indexed by line, or by position from 1 if the file has no lines. Columns are text,
            or numbers or categories where the file says so. Without a header they are labelled
            0, 1 and so on.
        ragged: The index of each row that could not be read, and was kept with empty cells.
        not_missing: Categories that the file declares, though they look missing, such as "none".
    """

    frame: pd.DataFrame
    ragged: Sequence[int] = ()
    not_missing: tuple[str, ...] = ()

    @property
    def readable(self) -> np.ndarray:
        """Which rows are not ragged: bool `[rows]`."""
        return ~self.frame.index.isin(self.ragged)
