"""A target whose cells list several labels, such as `a|b`, `1,3` or `['a', 'b']`."""

import ast
import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from ..errors import DataError, counted, listing
from ..labels import NEEDS_LABELS, Labels
from ..options import ReadOptions
from ..spelling import category_key, in_label_order, padded_twins, real_spellings, tidy
from .columns.cell_parsing import locate, locate_first
from .columns.strings import distinct_strings

MARKS = ("|", ";", ",")
SEPARATORS = (*MARKS, "+", " ")  # the last two are often part of a label
BRACKETED = re.compile(r"\[.*\]|\{.*\}|\((.*,.*)?\)")
QUOTED = re.compile(r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' """, re.VERBOSE)
FIGURES = re.compile("[0-9]+(?:,[0-9]+| [0-9]{3})+")  # decimals or thousands
NUMBER = re.compile(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?|true|false")
MOST_VALUES = 10_000  # the most distinct cells that decide whether they are lists
MOST_LABELS = 5000  # each is a float in every row


def _unquoted(item: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return ast.literal_eval(item)
    except (ValueError, SyntaxError):
        return item[1:-1]


def _items(cell: str, separator: str) -> list[str]:
    """The labels in a tidy cell, as they are spelt. Quotes within brackets decide first."""
    if BRACKETED.fullmatch(cell):
        cell = cell[1:-1]
        if not QUOTED.sub("", cell).strip(" ,;"):
            return [*filter(None, (tidy(_unquoted(item)) for item in QUOTED.findall(cell)))]
    return [*filter(None, (item.strip(" '\"") for item in cell.split(separator)))]


def _key(label: str, real: frozenset[str]) -> str:
    """As `category_key`, for which the list 1,0 would be the number 1."""
    return label.casefold() if "," in label else category_key(label, real)


def find_separator(column: pd.Series, options: ReadOptions) -> str | None:
    """What lies between the labels in the cells of `column`; None if each cell is one label."""
    asked = options.task == "multilabel"
    if column.dtype.kind in "biuf" or options.task == "regression":
        return MARKS[0] if asked else None
    codes, text = distinct_strings(column)
    cells = [tidy(cell).lower() for cell in text[:MOST_VALUES]]
    filled = [cell for cell in cells if category_key(cell)]
    bracketed = _are_bracketed(filled)
    quoted = bracketed and any(map(QUOTED.match, (cell[1:] for cell in filled)))
    for separator in SEPARATORS:
        lists = [tuple(_items(cell, separator)) for cell in filled]
        several = [labels for labels in lists if len(labels) > 1]
        if not several:
            continue
        if bracketed and _are_vectors(lists):
            raise DataError(
                f"The target {column.name!r} holds vectors, such as {filled[0]!r:.60}. Give each "
                "position a column, and name them all: --target a,b,c."
            )
        figures = separator in ", " and all(FIGURES.fullmatch(separator.join(s)) for s in several)
        if asked:
            return separator
        if figures and not bracketed and _are_numbers(several, options):
            continue
        alone = {labels[0] for labels in lists if len(labels) == 1}
        reordered = len(set(several)) > len({tuple(sorted(labels)) for labels in several})
        # The parts of a list also occur alone. Those of the single label "Portland, OR" do not.
        made_up = sum(alone.issuperset(labels) for labels in several)
        combined = made_up >= 2 and (
            made_up == len(several) if figures else 2 * made_up >= len(several)
        )
        uneven = (bracketed or separator == "|") and len(set(map(len, lists))) > 1
        if options.task == "classification" and not reordered:
            return None
        reordered = reordered and not figures and bool(alone or separator != " ")
        if not (quoted or combined or uneven or reordered):
            continue
        if options.task == "classification":
            first = codes == cells.index(filled[lists.index(several[0])])
            raise DataError(
                f"The target {column.name!r} has several labels in a row, such as "
                f"{locate_first(column, first)}. To make a class of each combination, write its "
                "labels in one order; to learn each label, leave out --task."
            )
        return separator
    some_have_none = bracketed and "[]" in filled and options.task == "auto"
    return MARKS[0] if asked or some_have_none else None


def _are_bracketed(cells: list[str]) -> bool:
    """Whether most of `cells` are in brackets."""
    return 2 * sum(map(bool, map(BRACKETED.fullmatch, cells))) > len(cells)


def _are_vectors(lists: list[tuple[str, ...]]) -> bool:
    """Whether `lists` are like [1, 0, 1], where a value's position matters."""
    repeats = any(len(set(items)) < len(items) for items in lists)
    numbers = all(NUMBER.fullmatch(item) for items in lists for item in items)
    return repeats and numbers and len(set(map(len, lists))) == 1


def _are_numbers(several: list[tuple[str, ...]], options: ReadOptions) -> bool:
    """Whether cells like 1,3 are decimals. Lists of labels have no repeats, and end variously."""
    repeats = any(len(set(labels)) < len(labels) for labels in several)
    return options.decimal != "auto" or repeats or len({labels[-1] for labels in several}) < 2


def refuse_lists(column: pd.Series, options: ReadOptions, who: str) -> None:
    """Raises if the cells of `column` list labels, for a reader `who` that takes one a row."""
    if (separator := find_separator(column, options)) is None:
        return
    codes, text = distinct_strings(column)
    several = np.array([len(_items(tidy(cell), separator)) != 1 for cell in text])[codes]
    raise DataError(
        f"The target {column.name!r} has several labels in a row, such as "
        f"{locate_first(column, several)}, and {who} takes one. Make a column of yes and no for "
        "each label, and train on each. If these are decimals, add --decimal comma. To make a "
        "class of each combination, add --task classification."
    )


def _finder(
    names: Iterable[str], real: frozenset[str], separators: Sequence[str]
) -> Callable[[str], list[int] | None]:
    """A function from a tidy cell to the positions of its labels; None if one is not in `names`.

    Any separator will do that leaves only known labels, so a second file may use another.
    """
    position = {_key(name, real): index for index, name in enumerate(names)}

    @functools.cache
    def find(cell: str) -> list[int] | None:
        if (key := _key(cell, real)) in position or not key:
            return [position[key]] if key else []
        for separator in separators:
            if (items := _items(cell, separator)) != [cell]:
                found = [find(item) for item in items]
                if None not in found:
                    return [index for some in found for index in some or ()]
        return None

    return find


def fit_lists(column: pd.Series, separator: str, options: ReadOptions, notes: list[str]) -> Labels:
    """Finds the labels in `column`, each in its commonest spelling, and reads it."""
    codes, text = distinct_strings(column)
    counts: Counter[str] = Counter()
    for cell, count in zip(text, np.bincount(codes).tolist(), strict=True):
        counts.update(dict.fromkeys(_items(tidy(cell), separator), count))
    real, names = real_spellings(options.not_missing) | padded_twins(counts), dict[str, str]()
    for spelling, _ in counts.most_common():
        names.setdefault(_key(spelling, real), spelling)
    names.pop("", None)
    # A few cells may use another mark, as `a; b` does among those like `a|b`.
    plain = [name for name in names.values() if not any(mark in name for mark in MARKS)]
    is_list = _finder(plain, real, MARKS)
    labels = in_label_order({k: name for k, name in names.items() if len(is_list(name) or ()) < 2})
    most = MOST_LABELS if options.task != "auto" else min(MOST_LABELS, max(len(column) // 2, 20))
    if not 0 < len(labels) <= most:
        raise DataError(
            f"The target {column.name!r} lists {counted(len(labels), 'different label')} in "
            f"{len(column):,} rows ({listing(labels, 3)}), and 1 to {most:,} can be learned. "
            "Check --target, or merge rare ones."
        )
    return read_lists(column, labels, notes)


def label_rows(
    column: pd.Series, labels: Sequence[str], notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """0 or 1 in float32 `[rows, labels]`, and which rows `[rows]` have a label not among those.

    Such rows are NaN, and so are missing ones. An empty cell is a row with no label, unless the
    column has brackets, and so could say [], or has nothing at all.
    """
    codes, text = distinct_strings(column)
    cells, real = [tidy(cell) for cell in text], real_spellings(labels)
    find, filled = _finder(labels, real, SEPARATORS), [cell for cell in cells if _key(cell, real)]
    blank_is_none = bool(filled) and not _are_bracketed(filled)
    values = np.full((len(cells), len(labels)), np.nan, np.float32)
    unseen = np.zeros(len(cells), bool)
    for index, cell in enumerate(cells):
        if (found := find(cell)) is None:
            unseen[index] = True
        elif _key(cell, real) or (blank_is_none and not cell):
            values[index] = 0
            values[index, found] = 1
    if blank_is_none and (blank := np.array([not cell for cell in cells])[codes]).any():
        notes.append(
            f"An empty target is a row with none of the labels: {locate(column, blank)}. Write NA "
            "where the labels are not known."
        )
    return values[codes], unseen[codes]


def read_lists(column: pd.Series, labels: tuple[str, ...], notes: list[str]) -> Labels:
    values, unseen = label_rows(column, labels, notes)
    if unseen.any():
        raise DataError(
            f"The target {column.name!r} has {locate(column, unseen)}, but the training data has "
            f"only the labels {listing(labels, 20)}. Correct or remove those rows."
        )
    if not (keep := ~np.isnan(values[:, 0])).any():
        raise DataError(f"The target {column.name!r} has no labels; {NEEDS_LABELS}")
    return Labels(keep, values[keep], None, names=labels)
