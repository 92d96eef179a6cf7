"""A table's target column as class numbers or as quantities."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .. import labels
from ..array_checks import FLOAT32_MAX
from ..errors import DataError, counted, listing, shorten
from ..options import ReadOptions
from ..spelling import (
    NO_NUMBER,
    category_key,
    distinct_meanings,
    key_positions,
    padded_twins,
    real_spellings,
    tidy,
)
from .columns import ranges
from .columns.cell_parsing import CellReader, category_keys, distinct_text, locate
from .columns.kinds import chosen, is_declared_categorical, is_numeric, padded_codes, several_units
from .columns.quantities import HOURS, MINUTES
from .formats import limits
from .label_sets import check_one_label

NEEDS_LABELS = "a test needs some. For unlabelled rows, use predict after training."


class Target(NamedTuple):
    keep: np.ndarray  # bool [rows]: which rows have a target
    values: np.ndarray  # [kept rows]: int32 positions in classes, or floats
    classes: tuple[str, ...] | None
    style: str | None = None  # the decimal mark of a regression target
    unit: str | None = None  # and its unit, empty if it has none


def fit_target(frame: pd.DataFrame, name: str, options: ReadOptions, notes: list[str]) -> Target:
    """Decides the task from column `name`, and reads that column."""
    column = frame[name]
    check_one_label(column, options)
    guessed = " (--task overrides this)" if options.task == "auto" else ""
    if options.task == "regression" or (guessed and _is_quantity(frame, name, options)):
        target = _quantities(frame, name, chosen(options.decimal), None, notes)
        target = target._replace(values=target.values.astype(labels.float_type(target.values)))
        low, high = target.values.min(), target.values.max()
        if low == high:
            raise DataError(f"The target {name!r} is always {low:g}; choose another --target.")
        notes.append(f"Regression{guessed}: {name!r} runs from {_shown(low)} to {_shown(high)}.")
        if target.unit in (HOURS, MINUTES):
            notes.append(
                f"The target is read as {target.unit} and predicted in seconds. Where 1:23 means "
                "something else, write hours, minutes and seconds: 0:01:23 or 1:23:00."
            )
        notes.extend(outlier_notes(column[target.keep], target.values))
        return target

    classes = _class_names(column, real_spellings(options.not_missing))
    if len(classes) < 2:
        held = f"only {classes[0]!r}" if classes else "no values"
        hint = _keeping(column[category_keys(column) == ""])
        raise DataError(f"The target {name!r} has {held}; choose another with --target.{hint}")
    if len(classes) > limits.MAX_CLASSES:
        raise DataError(
            f"The target {name!r} has {len(classes):,} different values, and the limit is "
            f"{limits.MAX_CLASSES:,} classes. Check --target and --task, or merge rare ones."
        )
    target = _labels(column, classes, notes)
    if guessed and len(classes) > max(labels.MOST_NUMBERED_CLASSES, len(target.values) / 2):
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


def _shown(value: np.floating) -> str:
    """With the digits that made float64 necessary."""
    return f"{value:.15g}" if value.dtype == np.float64 else f"{value:g}"


def read_target(
    frame: pd.DataFrame, name: str, fitted: Target, options: ReadOptions, notes: list[str]
) -> Target:
    """Reads column `name` of a second table in the terms of the first."""
    if fitted.classes is None:
        mark = fitted.style or chosen(options.decimal)
        target = _quantities(frame, name, mark, fitted.unit, notes)
        return target._replace(values=target.values.astype(fitted.values.dtype))
    return _labels(frame[name], fitted.classes, notes)


def has_labels(column: pd.Series, fitted: Target) -> bool:
    """Whether any row of a second table has a target."""
    if fitted.classes is not None:
        return bool(class_numbers(column, fitted.classes)[0].any())
    if pd.api.types.is_numeric_dtype(column):
        return bool(np.isfinite(column.to_numpy(float, na_value=np.nan)).any())
    return bool((category_keys(column) != "").any())


def note_unlabelled(path: Path, split: str, notes: list[str]) -> None:
    notes.append(f"{path.name} has no labels, so the {split} rows come from the training data.")


def _is_quantity(frame: pd.DataFrame, name: str, options: ReadOptions) -> bool:
    real = real_spellings(options.not_missing)
    if is_declared_categorical(frame[name]) or (
        real and real.intersection(category_keys(frame[name], real).tolist())
    ):
        return False
    cells = CellReader(frame).numbers(name, chosen(options.decimal))
    if not is_numeric(frame[name], cells) or padded_codes(frame[name], cells):
        return False
    values, counts = np.unique(cells.values[np.isfinite(cells.values)], return_counts=True)
    return not labels.are_classes(values, counts, name)


def _quantities(
    frame: pd.DataFrame, name: str, mark: str | None, unit: str | None, notes: list[str]
) -> Target:
    cells = CellReader(frame).numbers(name, mark, unit)
    keep = np.abs(cells.values) <= FLOAT32_MAX
    if not keep.any() or cells.unreadable.mean() > 0.5:
        raise DataError(
            f"Regression needs numbers, but the target {name!r} has {locate(frame[name], ~keep)}. "
            "Check --target and --task."
        )
    if len(units := cells.units_by_use()) > 1:
        raise several_units(frame[name], cells, "or choose another --target")
    ranges.check_unit(frame[name], cells, unit or "", "")
    if cells.guess:
        notes.append(cells.guess)
    return Target(keep, cells.values[keep], None, cells.style, units[0] if units else "")


def outlier_notes(column: pd.Series, values: np.ndarray) -> Iterator[str]:
    """A warning if a regression target, with the `values` `[rows]`, has codes such as -999."""
    if (far := labels.far_out(values)).any():
        yield f"Warning: the target has {locate(column, far)}, {labels.FAR_OUT_ADVICE}"


def _class_names(column: pd.Series, real: frozenset[str]) -> tuple[str, ...]:
    """The commonest spelling of each label; in numeric order if all are whole numbers."""
    codes, text = distinct_text(column)
    counts: Counter[str] = Counter()
    for cell, count in zip(text.tolist(), np.bincount(codes).tolist(), strict=True):
        counts[tidy(cell)] += count
    names: dict[str, str] = {}
    real |= padded_twins(counts)
    for spelling, _ in counts.most_common():
        if key := category_key(spelling, real):
            names.setdefault(key, spelling)
    names = {key: names[key] for key in distinct_meanings(list(names))}
    numbered = all(re.fullmatch("-?[0-9]{1,18}", key) for key in names)
    return tuple(names[key] for key in sorted(sorted(names), key=int if numbered else str))


def class_numbers(column: pd.Series, classes: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a label, and its position in `classes` or -1: both `[rows]`.

    Beside classes that are numbered from 0, the label -1 is none, as in Hugging Face's files.
    """
    real = real_spellings(classes)
    position = key_positions([category_key(label, real) for label in classes])
    keys = category_keys(column, real)
    written = set(keys.tolist()) - {""}
    # With no 0, they may be the two classes -1 and 1.
    if "0" in position and "-1" not in position and ("0" in written or written == {"-1"}):
        keys = np.where(keys == "-1", "", keys)
    return keys != "", np.array([position.get(key, -1) for key in keys.tolist()], np.int32)


def _labels(column: pd.Series, classes: tuple[str, ...], notes: list[str]) -> Target:
    keep, codes = class_numbers(column, classes)
    if (unseen := keep & (codes < 0)).any():
        raise DataError(
            f"The target {column.name!r} has {locate(column, unseen)}, but the training data has "
            f"only {listing(classes, 20)}. Correct or remove those rows."
        )
    if not keep.any():
        raise DataError(f"The target {column.name!r} has no labels; {NEEDS_LABELS}")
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
