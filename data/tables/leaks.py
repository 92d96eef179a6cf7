"""Finding a column that gives the target away.

A column that restates the target is left out. A column that only predicts it suspiciously well may
be a real cause, since values cannot show when they became known, and so it gets a warning.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ..errors import counted
from ..options import ReadOptions
from ..spelling import TRUTH, category_key, match_column, real_spellings
from .columns.encoders import CategoricalColumn
from .features import EncodedTable
from .preprocessing import TablePreprocessing

MOST_ROWS, FEWEST_ROWS, MOST_CELLS = 20_000, 500, 2_000_000
MOST_WARNINGS, MOST_OUTPUTS = 5, 20
ERRORS_LEFT = 0.03  # a leak's errors, as a share of those of guessing the commonest class
LEAST_CORRELATION = 0.995
CHANCE = 1e-3  # the chance of a false warning of each kind, over all of a table's columns
STRONG_AUC, BINS, MOST_RANKED = 0.75, 16, 200
OTHER = "\0"  # the key of the rare categories, which share one feature


def without_leaks(
    fitted: TablePreprocessing,
    table: EncodedTable,
    rows: np.ndarray,
    target: np.ndarray,
    options: ReadOptions | None,
    notes: list[str],
    units: np.ndarray | None = None,
) -> tuple[TablePreprocessing, EncodedTable]:
    """`fitted` and its `table`, less columns that restate the target and `options` do not name.

    Columns are judged by the `rows` `[count]` of `table`, whose labels are `target` `[rows]`
    or `[rows, outputs]`.
    Without `options` no column is left out, as an earlier run's model needs them all.
    `units` `[rows]` have one target each. A unit's age then tells its other rows' target and is no
    leak, so a warning counts one row of each.
    """
    columns = fitted.columns
    count = min(MOST_ROWS, max(FEWEST_ROWS, MOST_CELLS // len(columns)))
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:count]]

    def evidence(rows: np.ndarray) -> tuple[dict[str, str], dict[str, str], dict[str, float]]:
        if target.ndim == 1:
            return _evidence(table, rows, target[rows], fitted.classes, CHANCE)
        return *_evidence_of_each(table, rows, target[rows], fitted), {}

    restating, leaks, strengths = evidence(rows)
    if units is not None:
        _, leaks, strengths = evidence(rows[np.sort(np.unique(units[rows], return_index=True)[1])])
        leaks = {name: why for name, why in leaks.items() if name not in restating}
    if options is None or len(restating) == len(columns):
        leaks, restating = restating | leaks, {}
    for name in (*options.numeric, *options.categorical) if options else ():
        if (kept := match_column(name, restating)) is not None:
            leaks[kept] = restating.pop(kept)
    notes.extend(f"{name!r} gives the target away: {why}." for name, why in restating.items())
    notes.extend(_warnings(leaks, strengths))
    used = [index for index, column in enumerate(columns) if column.name not in restating]
    fitted = dataclasses.replace(
        fitted,
        columns=tuple(columns[index] for index in used),
        ignored=fitted.ignored | dict.fromkeys(restating, "gives the target away"),
    )
    return fitted, EncodedTable([table.columns[i] for i in used], [table.values[i] for i in used])


def _evidence(
    table: EncodedTable,
    rows: np.ndarray,
    target: np.ndarray,
    classes: tuple[str, ...] | None,
    chance: float,
) -> tuple[dict[str, str], dict[str, str], dict[str, float]]:
    """By column: why it restates `target` `[count]`, why it may leak it, or else its AUC."""
    columns, log_limit = table.columns, math.log(chance / len(table.columns))
    ranked = classes and len(classes) == 2 and len(rows) >= 100 and len(columns) <= MOST_RANKED
    restating, leaks, strengths = dict[str, str](), dict[str, str](), dict[str, float]()
    for column, values in zip(columns, (whole[rows] for whole in table.values), strict=True):
        if column.kind == "text":  # its values are digests
            continue
        keys, name, ordered = None, column.name, not isinstance(column, CategoricalColumn)
        if isinstance(column, CategoricalColumn):
            keys = np.array([*column.categories, OTHER], object)[values]
            values = np.where(keys == "", np.nan, values)
        if classes is None:
            restates = _repeats_values(values, target) if ordered else None
            reason = restates or _tracks_quantity(values, ordered, target)
        else:
            restates = None if keys is None else _repeats_labels(keys, target, classes, log_limit)
            restates = restates or _marks_one_class(~np.isnan(values), target, classes, log_limit)
            reason = restates or _decides_class(values, ordered, target, log_limit)
        if reason:
            (restating if restates else leaks)[name] = reason
        elif ranked:
            strengths[name] = _auc(values, ordered, target)
    return restating, leaks, strengths


def _evidence_of_each(
    table: EncodedTable, rows: np.ndarray, target: np.ndarray, fitted: TablePreprocessing
) -> tuple[dict[str, str], dict[str, str]]:
    """`_evidence` for each output of `target` `[count, outputs]`, or for the commonest labels."""
    sizes = (target == 1).sum(0) if fitted.labels else np.zeros(target.shape[1])
    outputs = np.argsort(-sizes, kind="stable")[:MOST_OUTPUTS]
    classes, found = fitted.labels and ("no", "yes"), (dict[str, str](), dict[str, str]())
    for output in outputs:
        known = ~np.isnan(target[:, output])
        if len(np.unique(values := target[known, output])) < 2:
            continue
        values = values.astype(int) if classes else values
        own = _evidence(table, rows[known], values, classes or None, CHANCE / len(outputs))
        for reasons, more in zip(found, own[:2], strict=True):
            for name, reason in more.items():
                reasons.setdefault(name, f"for {fitted.output_names[output]!r}, {reason}")
    return found[0], {name: why for name, why in found[1].items() if name not in found[0]}


def _warnings(leaks: dict[str, str], strengths: dict[str, float]) -> Iterator[str]:
    for name, reason in list(leaks.items())[:MOST_WARNINGS]:
        argument = name if name.replace(".", "_").isidentifier() else f'"{name}"'
        yield (
            f"Warning: {name!r} gives the target away: {reason}. Unless it is known before the "
            f"target is, add --ignore {argument}. If it names a machine, a patient or the like "
            f"that has several rows, add --group-by {argument} instead."
        )
    if len(leaks) > MOST_WARNINGS:
        yield f"Warning: the same holds for {counted(len(leaks) - MOST_WARNINGS, 'more column')}."
    ranked = sorted(strengths, key=strengths.__getitem__, reverse=True)
    if not leaks and len(ranked) > 1 and strengths[ranked[0]] >= STRONG_AUC:
        best, second = ranked[:2]
        yield (
            f"The strongest single column is {best!r} (AUC {strengths[best]:.2f}; next {second!r}, "
            f"{strengths[second]:.2f}). If it is only known after the target, --ignore it."
        )


def _log_chance(target: np.ndarray, chosen: np.ndarray) -> float:
    """The log-probability of drawing the classes of the `chosen` rows at random."""
    return float(np.log(np.bincount(target)[target[chosen]] / len(target)).sum())


def _repeats_labels(
    keys: np.ndarray, target: np.ndarray, classes: tuple[str, ...], log_limit: float
) -> str | None:
    real = real_spellings(classes)
    labels = np.array([category_key(label, real) for label in classes], object)
    filled, same = keys != "", keys == labels[target]
    if same.sum() < max(5, (1 - ERRORS_LEFT) * filled.sum()) or not np.ptp(target[same]):
        return None
    # Any column may hold yes and no, or 0 and 1. Other labels are not there by accident.
    common = all(label in TRUTH or label.isdigit() or len(label) == 1 for label in labels)
    misses = int((filled & ~same).sum())
    surprise = _log_chance(target, same) + misses * math.log(filled.sum())
    beyond_commonest = same.sum() - np.bincount(target[same]).max()
    if (common and surprise > log_limit) or 2 * misses >= beyond_commonest:
        return None
    return (
        f"it holds the label itself in {same.sum():,} of the {filled.sum():,} filled rows checked"
    )


def _repeats_values(values: np.ndarray, target: np.ndarray) -> str | None:
    """Evidence that a column equals the target, or None. The commonest value does not count."""
    distinct, counts = np.unique(target, return_counts=True)
    telling = ~np.isnan(values) & (target != distinct[counts.argmax()])
    same = int(np.isclose(values[telling], target[telling], 1e-7, 0).sum())
    if same < max(20, (1 - ERRORS_LEFT) * telling.sum()):
        return None
    return f"it holds the target itself in {same:,} of the {telling.sum():,} rows checked"


def _marks_one_class(
    filled: np.ndarray, target: np.ndarray, classes: tuple[str, ...], log_limit: float
) -> str | None:
    if filled.all() or filled.sum() < 10:
        return None
    label = int(np.bincount(target[filled]).argmax())
    hits, share = filled & (target == label), (target == label).mean()
    misses, expected = int(filled.sum() - hits.sum()), filled.sum() * (1 - share)
    if misses > ERRORS_LEFT * expected or _log_chance(target, hits) > 2 * log_limit:
        return None
    return (
        f"where it is filled the target is {classes[label]!r}, in {hits.sum():,} of the "
        f"{filled.sum():,} such rows checked"
    )


def _decides_class(
    values: np.ndarray, ordered: bool, target: np.ndarray, log_limit: float
) -> str | None:
    """Evidence that a column alone tells the class of all rows or of its filled ones, or None."""
    filled = ~np.isnan(values)
    trials = {"rows": np.ones_like(filled)} | ({} if filled.all() else {"filled rows": filled})
    for which, rows in trials.items():
        if rows.sum() < 20:
            continue
        truth = target[rows]
        guessing = len(truth) - np.bincount(truth).max()
        in_order = truth[np.argsort(values[rows])]
        if (in_order[1:] != in_order[:-1]).sum() > 0.7 * guessing:  # the classes are mixed
            continue
        errors = int((_looked_up(values[rows], ordered, truth) != truth).sum())
        # An extra error is counted, so that a near miss needs many rows to be a leak.
        if guessing > -log_limit and (not errors or errors + 1 <= ERRORS_LEFT * guessing):
            right = len(truth) - errors
            return f"alone it tells the class of {right:,} of the {len(truth):,} {which} checked"
    return None


def _looked_up(values: np.ndarray, ordered: bool, target: np.ndarray) -> np.ndarray:
    """Predicts each half of the rows as the other half's commonest class at the nearest value."""
    known = np.nan_to_num(np.clip(values, -1e100, 1e100), nan=1e200)
    found, first = np.empty_like(target), np.arange(len(target)) % 2 == 0
    base = int(target.max()) + 1
    for seen in first, ~first:
        distinct, codes = np.unique(known[seen], return_inverse=True)
        pairs, counts = np.unique(codes * base + target[seen], return_counts=True)
        answers = np.empty(len(distinct), target.dtype)
        pairs = pairs[np.argsort(counts, kind="stable")]
        answers[pairs // base] = pairs % base  # the commonest is written last
        nearest = np.searchsorted((distinct[1:] + distinct[:-1]) / 2, known[~seen])
        usable = ordered | (distinct[nearest] == known[~seen])
        found[~seen] = np.where(usable, answers[nearest], np.bincount(target[seen]).argmax())
    return found


def _others_mean(codes: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Predicts each half of the rows as the other half's mean target at the same code."""
    found, first = np.empty(len(target)), np.arange(len(target)) % 2 == 0
    for seen in first, ~first:
        counts = np.bincount(codes[seen], minlength=codes.max() + 1)
        sums = np.bincount(codes[seen], target[seen], len(counts))
        means = np.where(counts, sums / np.maximum(counts, 1), target[seen].mean())
        found[~seen] = means[codes[~seen]]
    return found


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1, averaged among ties; NaN stays NaN."""
    _, at, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (np.cumsum(counts) - (counts - 1) / 2)[at])


def _tracks_quantity(values: np.ndarray, ordered: bool, target: np.ndarray) -> str | None:
    filled = ~np.isnan(values)
    if filled.sum() < 20:
        return None
    values, truth = values[filled], _ranks(target[filled])
    guess = _ranks(values) if ordered else _others_mean(values.astype(int), truth)
    if not (np.ptp(guess) and np.ptp(truth)):
        return None
    correlation = float(np.corrcoef(guess, truth)[0, 1])
    if (abs(correlation) if ordered else correlation) < LEAST_CORRELATION:
        return None
    return (
        f"their rank correlation is {correlation:.3f} over the {len(truth):,} filled rows checked"
    )


def _auc(values: np.ndarray, ordered: bool, target: np.ndarray) -> float:
    """The AUC of a column's categories, or of its quantile bins, for the classes 0 and 1."""
    if ordered:
        values = np.ceil(_ranks(values) * BINS / len(values))
    scores = _others_mean(np.nan_to_num(values, nan=-1).astype(int) + 1, target)
    ones = int(target.sum())
    if min(ones, len(target) - ones) < 20:
        return 0.5
    return float((_ranks(scores)[target == 1].mean() - (ones + 1) / 2) / (len(target) - ones))
