"""A table's target column as class numbers or as quantities."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from trainalgo.data import table_limits
from trainalgo.data.arrays import FLOAT32_MAX
from trainalgo.data.cells import CellReader, category_keys, distinct_text, locate
from trainalgo.data.errors import DataError, counted, listing, shorten
from trainalgo.data.kinds import chosen, is_declared_categorical, is_numeric
from trainalgo.data.options import ReadOptions
from trainalgo.data.spelling import (
    NO_NUMBER,
    category_key,
    distinct_meanings,
    real_spellings,
    tidy,
    truth_aliases,
)

MAX_NUMBERED_CLASSES = 20
FAR_OUT = 100  # times the range of the middle 90% of a regression target
CLASS_NAME = re.compile(r"(?i)(^|[^a-z])(class|label|category)")


class Target(NamedTuple):
    keep: np.ndarray  # bool [rows]: which rows have a target
    values: np.ndarray  # [kept rows]: int32 positions in classes, or float32
    classes: tuple[str, ...] | None
    style: str | None = None  # the decimal mark of a regression target


def fit_target(frame: pd.DataFrame, name: str, options: ReadOptions, notes: list[str]) -> Target:
    """Decides the task from column `name`, and reads that column."""
    column = frame[name]
    guessed = " (--task overrides this)" if options.task == "auto" else ""
    if options.task == "regression" or (guessed and _is_quantity(frame, name, options)):
        target = _quantities(frame, name, chosen(options.decimal), notes)
        low, high = target.values.min(), target.values.max()
        if low == high:
            raise DataError(f"The target {name!r} is always {low:g}; choose another --target.")
        notes.append(f"Regression{guessed}: {name!r} runs from {low:g} to {high:g}.")
        _note_outliers(column[target.keep], target.values, notes)
        return target

    classes = _class_names(column, real_spellings(options.not_missing))
    if len(classes) < 2:
        held = f"only {classes[0]!r}" if classes else "no values"
        hint = _keeping(column[category_keys(column) == ""])
        raise DataError(f"The target {name!r} has {held}; choose another with --target.{hint}")
    if len(classes) > table_limits.MAX_CLASSES:
        raise DataError(
            f"The target {name!r} has {len(classes):,} different values, and the limit is "
            f"{table_limits.MAX_CLASSES:,} classes. Check --target and --task, or merge rare ones."
        )
    target = _labels(column, classes, notes)
    if guessed and len(classes) > max(MAX_NUMBERED_CLASSES, len(target.values) / 2):
        raise DataError(
            f"The target {name!r} has {len(classes):,} different values in {len(column):,} rows "
            f"({listing(classes, 3)}), like an identifier or free text. Choose another column "
            "with --target, or insist with --task classification."
        )
    counts = np.bincount(target.values)
    shown = [
        f"{shorten(label)!r} ({count:,})" for label, count in zip(classes, counts, strict=True)
    ]
    more = f" and {len(shown) - 20:,} more" if len(shown) > 20 else ""
    notes.append(f"Classification{guessed}: {name!r} has {', '.join(shown[:20])}{more}.")
    if single := [label for label, count in zip(classes, counts, strict=True) if count == 1]:
        notes.append(f"Classes with one row, kept for training (typos?): {listing(single)}.")
    return target


def read_target(
    frame: pd.DataFrame, name: str, fitted: Target, options: ReadOptions, notes: list[str]
) -> Target:
    """Reads column `name` of a second table in the terms of the first."""
    if fitted.classes is None:
        return _quantities(frame, name, fitted.style or chosen(options.decimal), notes)
    return _labels(frame[name], fitted.classes, notes)


def _is_quantity(frame: pd.DataFrame, name: str, options: ReadOptions) -> bool:
    real = real_spellings(options.not_missing)
    if is_declared_categorical(frame[name]) or (
        real and real.intersection(category_keys(frame[name], real).tolist())
    ):
        return False
    cells = CellReader(frame).numbers(name, chosen(options.decimal))
    numbers = cells.values[np.isfinite(cells.values)]
    distinct = np.unique(numbers)
    if not is_numeric(frame[name], cells) or len(distinct) <= 2:
        return False
    few = len(distinct) <= MAX_NUMBERED_CLASSES or CLASS_NAME.search(name)
    return bool((distinct % 1).any() or not few or 2 * len(distinct) > len(numbers))


def _quantities(frame: pd.DataFrame, name: str, mark: str | None, notes: list[str]) -> Target:
    cells = CellReader(frame).numbers(name, mark)
    keep = np.abs(cells.values) <= FLOAT32_MAX
    if not keep.any() or cells.unreadable.mean() > 0.5:
        raise DataError(
            f"Regression needs numbers, but the target {name!r} has {locate(frame[name], ~keep)}. "
            "Check --target and --task."
        )
    if cells.guess:
        notes.append(cells.guess)
    return Target(keep, cells.values[keep].astype(np.float32), None, cells.style)


def _note_outliers(column: pd.Series, values: np.ndarray, notes: list[str]) -> None:
    values = values.astype(float)
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    far = np.maximum(low - values, values - high) > FAR_OUT * (high - low)
    if high > low and far.any():
        notes.append(
            f"Warning: the target has {locate(column, far)}, so far from the rest as to decide the "
            "fit. Empty such cells if they are codes or mistakes, or predict the logarithm."
        )


def _class_names(column: pd.Series, real: frozenset[str]) -> tuple[str, ...]:
    """The commonest spelling of each label; in numeric order if all are whole numbers."""
    codes, text = distinct_text(column)
    counts: Counter[str] = Counter()
    for cell, count in zip(text.tolist(), np.bincount(codes).tolist(), strict=True):
        counts[tidy(cell)] += count
    names: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        if key := category_key(spelling, real):
            names.setdefault(key, spelling)
    names = {key: names[key] for key in distinct_meanings(list(names))}
    numbered = all(re.fullmatch("-?[0-9]{1,18}", key) for key in names)
    return tuple(names[key] for key in (sorted(names, key=int) if numbered else sorted(names)))


def class_numbers(column: pd.Series, classes: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a label, and its position in `classes` or -1: both `[rows]`."""
    real = real_spellings(classes)
    position = {category_key(label, real): index for index, label in enumerate(classes)}
    position |= {word: position[key] for word, key in truth_aliases(position).items()}
    keys = category_keys(column, real)
    return keys != "", np.array([position.get(key, -1) for key in keys.tolist()], np.int32)


def _labels(column: pd.Series, classes: tuple[str, ...], notes: list[str]) -> Target:
    keep, codes = class_numbers(column, classes)
    if (unseen := keep & (codes < 0)).any():
        raise DataError(
            f"The target {column.name!r} has {locate(column, unseen)}, but the training data has "
            f"only {listing(classes, 20)}. Correct or remove those rows."
        )
    if not keep.any():
        raise DataError(f"The target {column.name!r} has no values; a test needs labelled rows.")
    spellings = sorted({tidy(cell) for cell in distinct_text(column[keep])[1].tolist()})
    respelt = [
        f"{shorten(spelling)!r} as {shorten(classes[code])!r}"
        for spelling, code in zip(
            spellings, class_numbers(pd.Series(spellings), classes)[1], strict=True
        )
        if classes[code] != spelling
    ]
    if respelt:
        more = f" and {len(respelt) - 8:,} more alike" if len(respelt) > 8 else ""
        notes.append(f"Read the labels {', '.join(respelt[:8])}{more}.")
    return Target(keep, codes[keep], classes)


def note_skipped(column: pd.Series, keep: np.ndarray, notes: list[str]) -> None:
    if not keep.all():
        rows = counted(int((~keep).sum()), "row")
        where = locate(column, ~keep)
        notes.append(f"Skipped {rows} with no usable target: {where}.{_keeping(column[~keep])}")


def _keeping(skipped: pd.Series) -> str:
    """How to keep a label that was read as missing, if any of the cells `skipped` could be one."""
    for cell in map(tidy, distinct_text(skipped)[1].tolist()):
        if cell[:1].isalpha() and cell.casefold() in NO_NUMBER:
            return f" If {cell!r} is a class, add --not-missing {cell}."
    return ""
