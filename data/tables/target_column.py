"""One target column as class numbers or as quantities."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from .. import labels
from ..array_checks import FLOAT32_MAX
from ..errors import DataError, counted, listed, listing, shorten
from ..labels import NEEDS_LABELS, Labels
from ..options import ReadOptions
from ..spelling import (
    NO_NUMBER,
    category_key,
    distinct_meanings,
    in_label_order,
    key_positions,
    padded_twins,
    real_spellings,
    tidy,
)
from .columns import ranges
from .columns.cell_parsing import CellReader, category_keys, locate
from .columns.kinds import chosen, is_numeric, padded_codes, several_units
from .columns.quantities import HOURS, MINUTES
from .columns.strings import distinct_strings


def fit_target(frame: pd.DataFrame, name: str, options: ReadOptions, notes: list[str]) -> Labels:
    """Decides the task from column `name`, and reads that column."""
    column = frame[name]
    guessed = options.task == "auto"
    if options.task == "regression" or (guessed and is_quantity(frame, name, options)):
        target = _quantities(frame, name, chosen(options.decimal), None, notes)
        target = target._replace(values=target.values.astype(labels.float_type(target.values)))
        if (low := target.values.min()) == target.values.max():
            raise DataError(f"The target {name!r} is always {low:g}; choose another --target.")
        notes.extend(describe_target(name, target, options))
        if target.unit in (HOURS, MINUTES):
            notes.append(
                f"The target is read as {target.unit} and predicted in seconds. Where 1:23 means "
                "something else, write hours, minutes and seconds: 0:01:23 or 1:23:00."
            )
        if (far := labels.far_out(target.values)).any():
            where = locate(column[target.keep], far)
            notes.append(f"Warning: the target has {where}, {labels.FAR_OUT_ADVICE}")
        return target

    classes = _class_names(column, real_spellings(options.not_missing))
    if len(classes) < 2:
        held = f"only {classes[0]!r}" if classes else "no values"
        hint = _not_missing_hint(column[category_keys(column) == ""])
        raise DataError(f"The target {name!r} has {held}; choose another with --target.{hint}")
    if len(classes) > labels.MAX_CLASSES:
        raise DataError(
            f"The target {name!r} has {len(classes):,} different values, and the limit is "
            f"{labels.MAX_CLASSES:,} classes. Check --target and --task, or merge rare ones."
        )
    target = _labels(column, classes, notes)
    if guessed and len(classes) > max(labels.MOST_NUMBERED_CLASSES, len(target.values) / 2):
        raise DataError(
            f"The target {name!r} has {len(classes):,} different values in {len(column):,} rows "
            f"({listing(classes, 3)}), like an identifier or free text. Choose another column "
            "with --target, or insist with --task classification."
        )
    notes.extend(describe_target(name, target, options))
    return target


def describe_target(name: str, target: Labels, options: ReadOptions) -> Iterator[str]:
    task = labels.task_name(target, options.task)
    if target.classes is None:
        digits = 15 if target.values.dtype == np.float64 else 6  # float32 holds about 6
        low, high = target.values.min(), target.values.max()
        yield f"{task}: {name!r} runs from {low:.{digits}g} to {high:.{digits}g}."
        return
    yield f"{task}: {name!r} has {target.list_counts()}."
    if single := [label for label, count in target.counts().items() if count == 1]:
        yield f"Classes with one row, kept for training (typos?): {listing(single)}."


def read_target(
    frame: pd.DataFrame, name: str, fitted: Labels, options: ReadOptions, notes: list[str]
) -> Labels:
    """Reads column `name` of a second table in the terms of the first."""
    if fitted.classes is None:
        mark = fitted.style or chosen(options.decimal)
        target = _quantities(frame, name, mark, fitted.unit, notes)
        return target._replace(values=target.values.astype(fitted.values.dtype))
    return _labels(frame[name], fitted.classes, notes)


def has_labels(column: pd.Series, fitted: Labels) -> bool:
    """Whether any row of a second table has a target."""
    if fitted.classes is not None:
        return bool(class_numbers(column, fitted.classes)[0].any())
    if pd.api.types.is_numeric_dtype(column):
        return bool(np.isfinite(column.to_numpy(float, na_value=np.nan)).any())
    return bool((category_keys(column) != "").any())


def is_quantity(frame: pd.DataFrame, name: str, options: ReadOptions) -> bool:
    real = real_spellings(options.not_missing)
    if frame[name].dtype == "category" or (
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
) -> Labels:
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
    return Labels(keep, cells.values[keep], None, cells.style, units[0] if units else "")


def _class_names(column: pd.Series, real: frozenset[str]) -> tuple[str, ...]:
    """The commonest spelling of each label; in numeric order if all are whole numbers."""
    codes, text = distinct_strings(column)
    counts: Counter[str] = Counter()
    for cell, count in zip(text, np.bincount(codes).tolist(), strict=True):
        counts[tidy(cell)] += count
    names: dict[str, str] = {}
    real |= padded_twins(counts)
    for spelling, _ in counts.most_common():
        if key := category_key(spelling, real):
            names.setdefault(key, spelling)
    return in_label_order({key: names[key] for key in distinct_meanings(list(names))})


def class_numbers(column: pd.Series, classes: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a label, and its position in `classes` or -1: both `[rows]`.

    Beside classes that are numbered from 0, -1 means no label, as in Hugging Face's files.
    """
    real = real_spellings(classes)
    position = key_positions([category_key(label, real) for label in classes])
    keys = category_keys(column, real)
    written = set(keys.tolist()) - {""}
    # A file without any 0 may have the two classes -1 and 1.
    if "0" in position and "-1" not in position and ("0" in written or written == {"-1"}):
        keys = np.where(keys == "-1", "", keys)
    return keys != "", np.array([position.get(key, -1) for key in keys.tolist()], np.int32)


def _labels(column: pd.Series, classes: tuple[str, ...], notes: list[str]) -> Labels:
    keep, codes = class_numbers(column, classes)
    if (unseen := keep & (codes < 0)).any():
        raise DataError(
            f"The target {column.name!r} has {locate(column, unseen)}, but the training data has "
            f"only {listing(classes, 20)}. Correct or remove those rows."
        )
    if not keep.any():
        raise DataError(f"The target {column.name!r} has no labels; {NEEDS_LABELS}")
    spellings = sorted({tidy(cell) for cell in distinct_strings(column[keep])[1]})
    meant = [classes[code] for code in class_numbers(pd.Series(spellings), classes)[1]]
    pairs = zip(spellings, meant, strict=True)
    if respelt := [
        f"{shorten(cell)!r} as {shorten(name)!r}" for cell, name in pairs if cell != name
    ]:
        notes.append(f"Read the labels {listed(respelt)}.")
    return Labels(keep, codes[keep], classes)


def note_skipped(column: pd.Series, keep: np.ndarray, notes: list[str]) -> None:
    if not keep.all():
        rows = counted(int((~keep).sum()), "row")
        where, hint = locate(column, ~keep), _not_missing_hint(column[~keep])
        notes.append(f"Skipped {rows} with no usable target: {where}.{hint}")


def _not_missing_hint(skipped: pd.Series) -> str:
    """Advice on --not-missing, if a cell among `skipped` could be a label that reads as missing."""
    for cell in map(tidy, distinct_strings(skipped)[1]):
        if cell[:1].isalpha() and cell.casefold() in NO_NUMBER:
            return f" If {cell!r} is a class, add --not-missing {cell}."
    return ""
