"""Noticing a target that has several labels in a row, which cannot be trained on."""

import re

import numpy as np
import pandas as pd

from ..errors import DataError
from ..options import ReadOptions
from .columns.cell_parsing import locate_first
from .columns.strings import distinct_text, matches

SEPARATORS = ("|", ";", ",", "+", " ")
BRACKETED = r"\[.*\]|\{.*\}|\(.*,.*\)"
FIGURES = re.compile("[0-9]+(?:,[0-9]+| [0-9]{3})+")  # decimals or thousands
MOST_VALUES = 10_000  # the most distinct cells to look at


def check_one_label(column: pd.Series, options: ReadOptions) -> None:
    """Raises if the cells of the target `column` are lists of labels."""
    if column.dtype.kind in "biuf" or options.task == "regression":
        return
    codes, text = distinct_text(column)
    text = text.head(MOST_VALUES).str.strip()
    bracketed = matches(text, BRACKETED).mean() > 0.5
    bare = text.str.replace(r"""[\[\]{}()'"]""", "", regex=True) if bracketed else text
    cells = bare.str.lower().tolist()
    for separator in SEPARATORS:
        lists = [tuple(filter(None, map(str.strip, cell.split(separator)))) for cell in cells]
        several = [labels for labels in lists if len(labels) > 1]
        figures = separator in ", " and all(FIGURES.fullmatch(separator.join(s)) for s in several)
        if not several or (figures and _are_numbers(several, options)):
            continue
        alone = {labels[0] for labels in lists if len(labels) == 1}
        reordered = len(set(several)) > len({tuple(sorted(labels)) for labels in several})
        # "Portland, OR" is one label, since its parts are not labels too.
        made_up = sum(alone.issuperset(labels) for labels in several)
        combined = made_up >= 2 and (
            made_up == len(several) if figures else 2 * made_up >= len(several)
        )
        uneven = (bracketed or separator == "|") and len(set(map(len, lists))) > 1
        if options.task == "classification" and not reordered:
            return
        if combined or uneven or (reordered and not figures and (alone or separator != " ")):
            first = np.isin(codes, lists.index(several[0]))
            raise DataError(
                f"The target {column.name!r} has several labels in a row, such as "
                f"{locate_first(column, first)}, and a model learns one. Make a column of yes and "
                "no for each label, and train on each. "
                + (
                    "If these are decimals, add --decimal comma."
                    if figures
                    else "To make a class of each combination, write its labels in one order and "
                    "add --task classification."
                )
            )


def _are_numbers(several: list[tuple[str, ...]], options: ReadOptions) -> bool:
    """Whether cells like 1,3 are decimals: no list repeats a label, or always ends in one."""
    repeats = any(len(set(labels)) < len(labels) for labels in several)
    return options.decimal != "auto" or repeats or len({labels[-1] for labels in several}) < 2
