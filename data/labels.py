"""Labels: the one rule for whether they are classes, and their encoding as a target. NumPy only.

Labels in a table's cells are parsed by `tables/target_column.py`, which uses the same rule.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .array_checks import has_nan, is_missing
from .errors import DataError, listed, listing, shorten
from .lazy_rows import blocks, select

MAX_CLASSES = 100_000
SAMPLE_ROWS = 100_000  # of a regression target, from which its float type is chosen
NEEDS_LABELS = "a test needs some. For unlabelled rows, use predict after training."
FEW_CLASSES, MOST_NUMBERED_CLASSES, ROWS_PER_CLASS = 10, 20, 5
FEWEST_COUNTS = 6
CLASS_NAME = re.compile(r"(?i)(^|[^a-z])(class|label|category)")
NO_NAME = re.compile(r"(?i)|y|targets?|column_\d+|\d+")
COUNT_NAME = re.compile(
    r"(?i)(^|[^a-z])(counts?|cnt|qty|quantity)($|[^a-z])|^(n|num|number.of)[ _]"
)
ROUNDING = 1e-5  # the most that float32 may round a regression target, in standard deviations
FAR_OUT = 100  # an outlier's distance from the middle 90% of the values, in their ranges
GAP, MOST_STRAYS = 10, 3  # up to 3 distinct values, 10 ranges away from the rest, are outliers too
FAR_OUT_ADVICE = (
    "so far from the rest as to decide the fit. Empty or remove such values if they are codes or "
    "mistakes."
)
NINES = re.compile(r"-9+[78]?|9{3,}[78]?")


class Labels(NamedTuple):
    """The target of one file's rows, and what it takes to encode another file's in its terms."""

    keep: np.ndarray  # bool [rows]: which rows have a label
    values: np.ndarray  # [kept rows, ...]: int32 positions in `classes`, or floats
    classes: tuple[str, ...] | None
    style: str | None = None  # the decimal mark of a table's regression target
    unit: str | None = None  # the unit of a table's regression target; empty if it has none
    distinct: np.ndarray | None = None  # [classes]: the classes as an array file holds them
    names: tuple[str, ...] | None = None  # of labels that are each on or off in `values`
    forms: tuple[tuple[str | None, str | None], ...] = ()  # `style` and `unit` of several targets
    weights: np.ndarray | None = None  # float32 [kept rows]

    @classmethod
    def of_all(cls, values: np.ndarray, classes: tuple[str, ...] | None) -> "Labels":
        return cls(np.broadcast_to(True, len(values)), values, classes)

    @classmethod
    def absent(cls, rows: int) -> "Labels":
        """For data without a target, of which every row is kept."""
        return cls.of_all(np.empty((rows, 0)), None)

    @property
    def present(self) -> bool:
        return self.values.size > 0

    @property
    def strata(self) -> np.ndarray | None:
        """`[kept rows]`: each row's class, or from 1 the rarest of its labels."""
        if not self.names:
            return None if self.classes is None else self.values
        is_on = self.values[:, np.argsort(np.nansum(self.values, 0), kind="stable")] == 1
        return np.where(is_on.any(1), 1 + is_on.argmax(1), 0)

    def of_column(self, index: int) -> "Labels":
        """The terms in which one of several regression targets is read."""
        style, unit = self.forms[index] if self.forms else (None, None)
        return self._replace(style=style, unit=unit)

    def take(self, rows: np.ndarray) -> "Labels":
        """Only the `rows` `[count]`, which are ascending positions among the kept ones."""
        if len(rows) == len(self.values):
            return self
        keep = np.zeros(len(self.keep), bool)
        keep[np.flatnonzero(self.keep)[rows]] = True
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(keep=keep, values=self.values[rows], weights=weights)

    def counts(self) -> dict[str, int]:
        """The rows of each class, or with each label."""
        if self.names:
            return dict(zip(self.names, (self.values == 1).sum(0).tolist(), strict=True))
        classes = self.classes or ()
        counts = np.bincount(self.values, minlength=len(classes)).tolist()
        return dict(zip(classes, counts, strict=True))

    def list_counts(self) -> str:
        """The classes for a note: `'cat' (12), 'dog' (9)`."""
        return listed(self.counts().items(), 20, lambda c: f"{shorten(c[0])!r} ({c[1]:,})")


def task_name(labels: Labels, asked: str) -> str:
    """The start of the note on the task. `asked` is the value of --task."""
    name = "Regression" if labels.classes is None else "Classification"
    name = "Several labels a row" if labels.names else name
    return name + " (--task overrides this)" * (asked == "auto")


def are_classes(values: np.ndarray, counts: np.ndarray, name: str = "") -> bool:
    """Whether a target numbers classes. `values` are ascending, and each has `counts` rows.

    Whole numbers that repeat are classes, unless they thin out towards an end, as counts and
    measurements do. Many classes must also be numbered from 0 or 1 without a gap, under a `name`
    that says nothing else.
    """
    distinct, rows = len(values), counts.sum()
    if distinct <= 2:
        return True
    if (values % 1).any() or 2 * distinct > rows:
        return False
    if CLASS_NAME.search(name) or COUNT_NAME.search(name):
        return bool(CLASS_NAME.search(name))
    fifth, steps = max(round(distinct / 5), 1), np.diff(values.astype(float))
    thin_start, thin_end = (
        3 * end.mean() < counts.mean() for end in (counts[:fifth], counts[-fifth:])
    )
    if distinct > MOST_NUMBERED_CLASSES:
        numbered = values[0] in (0, 1) and (steps == 1).all() and rows >= ROWS_PER_CLASS * distinct
        return bool(numbered and NO_NAME.fullmatch(name) and not (thin_start or thin_end))
    if np.median(steps) > 1:  # codes, such as 200, 301 and 404
        return True
    if distinct > FEW_CLASSES:
        return not (thin_start or thin_end)
    return not (distinct >= FEWEST_COUNTS and values[0] == 0 and thin_end and _has_one_peak(counts))


def _has_one_peak(counts: np.ndarray) -> bool:
    """Whether `counts` rise to one peak and fall from it, up to the noise of counting."""
    noise = 2 * np.sqrt(counts[1:] + counts[:-1])
    towards_peak = np.where(np.arange(len(counts) - 1) < counts.argmax(), 1, -1)
    return bool((towards_peak * np.diff(counts) >= -noise).all())


def float_type(values: np.ndarray) -> type[np.floating]:
    """Float32, unless that would round the regression target `values` `[rows, ...]` coarsely."""
    values = values.astype(np.float64, copy=False)
    error = np.abs(values.astype(np.float32) - values).max(0)
    return np.float64 if np.any(error > ROUNDING * values.std(0)) else np.float32


def far_out(values: np.ndarray) -> np.ndarray:
    """Which of `values` `[rows]` are so far from the rest as to be codes, such as -999."""
    values = values.astype(np.float64)
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    far = (np.maximum(low - values, values - high) > FAR_OUT * (high - low)) & (high > low)
    # A code may fill many rows, or stand among zeros, so this looks at the distinct values.
    distinct = np.unique(values)
    for below in range(MOST_STRAYS + 1):
        for above in range(MOST_STRAYS + 1 - below):
            if len(rest := distinct[below : len(distinct) - above]) <= below + above:
                continue
            for stray in *distinct[:below], *distinct[len(distinct) - above :]:
                gap = max(rest[0] - stray, stray - rest[-1]) / np.ptp(rest)
                is_code = NINES.fullmatch(f"{stray:.15g}".partition(".")[0]) and gap > 1
                if is_code or (gap > GAP and len(rest) >= 5):
                    far |= values == stray
    return far


def one_per_row(given: ArrayLike) -> np.ndarray:
    """Labels as `[rows]` if they are `[rows, 1]` or one-hot; any others in their own shape.

    Bytes, as HDF5 files hold names, become strings.
    """
    target = np.asanyarray(given)
    if target.dtype == object:
        target = np.array(target.tolist())
    if target.dtype.kind == "S":
        target = np.char.decode(target, "utf-8", "backslashreplace")
    if target.size == len(target):
        return target.reshape(-1)
    classes = _one_hot_classes(target) if target.ndim == 2 and target.dtype.kind in "biuf" else None
    return target if classes is None else classes


def fit_array(path: Path, target: np.ndarray, task: str, of_images: bool) -> Labels:
    """The labels `[rows, ...]` of a training file, as classes or quantities. `task` is --task."""
    distinct = _distinct_classes(path, target, task, of_images)
    if distinct is not None:
        return encode_array(path, target, distinct)
    sample = np.asarray(target[:: len(target) // SAMPLE_ROWS + 1])
    return encode_array(path, target, None, float_type(sample))


def _distinct_classes(
    path: Path, target: np.ndarray, task: str, of_images: bool
) -> np.ndarray | None:
    """The distinct labels in order, or None for regression. A large file is read in blocks."""
    text = target.dtype.kind == "U"
    if text and (task == "regression" or target.ndim > 1):
        raise DataError(f"{path} holds text, so it must be one class name per row; check --task.")
    if task == "regression" or (target.ndim > 1 and task == "auto"):
        return None
    if target.ndim > 1:
        raise DataError(
            f"{path} has shape {target.shape}; save one label per row, or one-hot rows."
        )
    guessing = task == "auto" and not text
    most = min(MAX_CLASSES, max(len(target) // 2, 2))
    values = np.array(target[:0])
    counts: np.ndarray = np.zeros(0)
    for _, block in blocks(target):
        values, found = np.unique(np.concatenate([values, block]), return_inverse=True)
        counts = np.bincount(found, np.concatenate([counts, np.ones(len(block))]))
        if guessing and len(values) > most:
            return None
        if len(values) > MAX_CLASSES:
            raise DataError(
                f"{path} has more than {MAX_CLASSES:,} different values, which is the limit on "
                "classes. Check --task, or merge rare ones."
            )
    if len(values) < 2:
        raise DataError(f"{path} is always {values[0].item()!r}, so there is nothing to learn.")
    # The array has no name to go by, but the whole numbers that come with images are labels.
    if guessing and not are_classes(values, counts, "label" * of_images):
        return None
    return values


def encode_array(
    path: Path, target: np.ndarray, distinct: np.ndarray | None, dtype: DTypeLike = np.float32
) -> Labels:
    """`target` `[rows, ...]` as positions in the sorted `distinct`, or without it as `dtype`."""
    if (target.dtype.kind == "U") != (distinct is not None and distinct.dtype.kind == "U"):
        raise DataError(
            f"{path} holds {target.dtype}, unlike the training target; save both alike."
        )
    if distinct is None:
        return Labels.of_all(select(target, None, dtype), None)
    codes = np.empty(target.shape, np.int32)
    for start, block in blocks(target):
        found = np.searchsorted(distinct, block).clip(max=len(distinct) - 1)
        if (unseen := distinct[found] != block).any():
            raise DataError(
                f"{path} has the labels {listing(np.unique(block[unseen]).tolist())}, which the "
                "training target never has. Correct or remove those rows."
            )
        codes[start : start + len(block)] = found
    classes = tuple(map(_class_name, distinct.tolist()))
    return Labels.of_all(codes, classes)._replace(distinct=distinct)


def _class_name(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def holds_names(target: np.ndarray) -> bool:
    """Whether a target spells its classes out, and so has to be encoded."""
    if target.dtype.kind == "b":
        return target.ndim == 1  # with more axes it is one-hot or a mask
    if target.dtype.kind == "O":  # fractions are a regression target, however they are stored
        return not all(isinstance(value, float) for value in target.flat)
    return target.dtype.kind in "UST"


def _spellings(name: str, target: np.ndarray) -> list[str]:
    spellings = []
    for index, value in enumerate(target.ravel().tolist()):
        if is_missing(value):
            row = index // (target.size // len(target))
            raise DataError(
                f"'target' of split {name!r} has no label in row {row}; drop or label that row. "
                "To keep it unlabelled, give the class numbers as floats, with NaN there."
            )
        is_bytes = isinstance(value, bytes)
        spellings.append(value.decode(errors="backslashreplace") if is_bytes else str(value))
    return spellings


def class_names(name: str, target: np.ndarray) -> tuple[str, ...]:
    """The distinct labels in `target`, sorted; by value if all are whole numbers."""
    names = sorted(set(_spellings(name, target)))
    if all(label.removeprefix("-").isdecimal() for label in names):
        names.sort(key=int)
    return tuple(names)


def encode_target(name: str, target: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Int32 positions in `classes`. Booleans stand for 0 and 1 if the classes have other names."""
    if target.dtype == bool and not {"False", "True"} & set(classes):
        return target.astype(np.int32)
    position = {label: index for index, label in enumerate(classes)}
    spellings = _spellings(name, target)
    codes = np.array([position.get(label, -1) for label in spellings], np.int32)
    if codes.min() < 0:
        first = int(np.argmin(codes))
        raise DataError(
            f"'target' of split {name!r} has the label {spellings[first]!r} in row "
            f"{first // (target.size // len(target))}, which is not among the classes "
            f"{listing(classes)}. Correct it, or list every label in classes=."
        )
    return codes.reshape(target.shape)


def _one_hot_classes(target: np.ndarray) -> np.ndarray | None:
    """The class of each row, `[rows]`, if `target` `[rows, classes]` is one-hot."""
    found = []
    for _, block in blocks(target):
        if not (((block == 0) | (block == 1)).all() and (block.sum(1) == 1).all()):
            return None
        found.append(block.argmax(1))
    return np.concatenate(found)


def strata_of(target: np.ndarray | None, sure: bool) -> np.ndarray | None:
    """The class of each row, `[rows]`, or None if `target` does not look like classes."""
    if target is None or target.ndim > 2:
        return None
    if has_nan(target):  # rows without a label are a stratum too, so that each split gets labels
        values = np.asarray(target[:])
        known = ~np.isnan(values).reshape(len(values), -1).all(1)
        labelled, strata = values[known], known.astype(int)
        is_whole = known.any() and (labelled == labelled.round()).all()
        if is_whole and (classes := strata_of(labelled.astype(int), sure)) is not None:
            strata[known] += np.unique(classes, return_inverse=True)[1]
        return strata
    if target.ndim == 2 and target.shape[1] > 1:
        return _one_hot_classes(target)
    target = target.ravel()
    # Counts and prices are integers too, but most of their values occur once.
    repeats = target.dtype.kind in "biu" and 2 * len(np.unique(target)) <= len(target)
    return target if sure or repeats else None
