"""The report's closer look at one output.

`predictions` are the network's, `[rows, width]`. `truth` and `weights`, of mean 1, are `[rows]`.
"""

import math
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from . import diagnostics
from .held_out import Outputs, sample
from .markup import Plot, span_of, table, tag
from .wording import number

THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
MOST_IN_MATRIX, MOST_MISTAKES = 20, 15
HALF_PAGE, WHOLE_PAGE = 45, 95  # in characters
ROWS_FOR_TEN_BINS, MOST_DOTS = 300, 1500


def _percent(share: float) -> str:
    return f"{share:.1%}" if math.isfinite(share) else "-"


def _count(weight: float) -> str:
    return f"{weight:,.1f}".removesuffix(".0")


def _calibration(
    chances: np.ndarray, came_true: np.ndarray, weights: np.ndarray, of: Any
) -> Element:
    plot = Plot((-0.02, 1.02), (-0.02, 1.02), "Stated probability", "Share that came true")
    plot.line((0, 0), (1, 1), "ideal")
    bins = 10 if len(chances) >= ROWS_FOR_TEN_BINS else 5
    for stated, observed, low, high, rows in diagnostics.calibration(
        chances, came_true, weights, bins
    ):
        hint = f"{rows:,} rows: {stated:.1%} stated, {observed:.1%} came true"
        plot.line((stated, low), (stated, high), "whisker")
        plot.dot(stated, observed, 2.5 + 4 * math.sqrt(rows / len(chances)), "own", hint)
    caption = (
        ". Near the dashed line, a probability can be taken at its word. Larger dots hold more "
        "rows, and the bars are 95% intervals."
    )
    return plot.figure(["Rows grouped by the probability of ", of, caption])


def _matrix_width(classes: tuple[str, ...]) -> int:
    sizes = np.clip([*map(len, classes)], 3, 14) + 2
    return sizes.sum() + max(sizes.max(), 10)


def _matrix(cells: np.ndarray, classes: tuple[str, ...]) -> Iterator[Any]:
    if len(classes) > MOST_IN_MATRIX:
        mistakes = cells * (1 - np.eye(len(cells)))
        order = np.argsort(-mistakes, None, stable=True)[:MOST_MISTAKES]
        rows = [
            [classes[t], classes[c], _count(cells[t, c]), _percent(cells[t, c] / cells[t].sum())]
            for t, c in zip(*np.unravel_index(order, cells.shape), strict=True)
            if mistakes[t, c]
        ]
        yield tag("p", "The commonest mistakes:" if rows else "No held-out row got a wrong class.")
        yield (
            table(["True class", "Predicted", "Rows", "Share of the class"], rows) if rows else None
        )
        return

    def row(label: str, own: np.ndarray) -> Element:
        shares = own / (own.sum() or 1)
        shades = (f"background: rgb(31 99 181 / {0.5 * share:.2f})" for share in shares)
        pairs = zip(own, shades, strict=True)
        counts = (tag("td", _count(n), style=s, class_=None if n else "soft") for n, s in pairs)
        return tag("tr", tag("th", label, scope="row"), counts)

    kind = "matrix many" if _matrix_width(classes) > WHOLE_PAGE else "matrix"
    yield table(
        [[tag("small", "predicted →"), tag("small", "true ↓")], *classes],
        map(row, classes, cells),
        kind,
    )
    yield tag(
        "p",
        "Rows on the diagonal got the right class. Shades are shares of the true class.",
        class_="soft",
    )


def _thresholds(
    outputs: Outputs, chances: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> Iterator[Any]:
    usual = (
        outputs.task.threshold(outputs.positive) if outputs.task.kind == "classification" else 0.5
    )
    rows = []
    for found in diagnostics.thresholds(
        chances, is_positive, weights, sorted({*THRESHOLDS, usual})
    ):
        if 0 < found.share < 1 - 1e-9 or found.value == usual:
            label = f"{found.value:.3g}" + " (default)" * (found.value == usual)
            cells = _count(found.flagged), *map(_percent, found[2:])
            kind = "marked" if found.value == usual else None
            rows.append(
                tag("tr", tag("th", label, scope="row"), (tag("td", c) for c in cells), class_=kind)
            )
    yield tag("h3", "Choosing a threshold")
    yield tag(
        "p",
        "A row is flagged if its probability of ",
        tag("bdi", repr(outputs.classes[outputs.positive])),
        f" is at least the threshold. {_percent(weights @ is_positive / len(weights))} of the rows "
        "truly are that. Precision is the share of flagged rows that are; recall is the share of "
        "them that get flagged; false alarms are the share of the others that get flagged; and F1 "
        "balances precision and recall.",
    )
    header = [
        "Threshold",
        "Rows flagged",
        "Share flagged",
        "Precision",
        "Recall",
        "False alarms",
        "F1",
    ]
    yield table(header, rows)


def of_classes(
    outputs: Outputs, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
) -> Iterator[Any]:
    classes, positive = outputs.classes, outputs.positive
    cells = diagnostics.confusion(outputs.choose(predictions), truth, weights, len(classes))
    commonest = cells.sum(1).argmax()
    yield tag(
        "p",
        f"The network is right on {_percent(cells.trace() / cells.sum())} of the held-out rows. "
        "Always answering ",
        tag("bdi", repr(classes[commonest])),
        f" would be right on {_percent(cells[commonest].sum() / cells.sum())}.",
    )
    if len(classes) == 2:
        stated = predictions[:, positive], truth == positive
        of = tag("bdi", repr(classes[positive]))
    else:
        stated = predictions.max(1), truth == predictions.argmax(1)
        of = tag("span", "the likeliest class")
    yield tag(
        "div",
        tag("div", tag("h3", "Calibration"), _calibration(*stated, weights, of)),
        tag("div", tag("h3", "Confusion matrix"), _matrix(cells, classes)),
        class_="pair" if _matrix_width(classes) <= HALF_PAGE else None,
    )
    if len(classes) == 2:
        yield _thresholds(outputs, *stated, weights)


def of_numbers(predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> Iterator[Any]:
    values = predictions[:, 0]
    residuals, drawn = truth - values, sample(len(truth), MOST_DOTS)
    both = span_of(values[drawn], truth[drawn])
    spread = span_of(residuals[drawn], -residuals[drawn])
    fit = Plot(both, both, "Predicted", "True")
    errors = Plot(across := span_of(values[drawn]), spread, "Predicted", "True minus predicted")
    for row in drawn:
        radius = (2.0 if len(drawn) > 300 else 3.0) * np.sqrt(weights[row]).clip(0.4, 3)
        fit.dot(values[row], truth[row], radius, "row")
        errors.dot(values[row], residuals[row], radius, "row")
    fit.line((both[0], both[0]), (both[1], both[1]), "ideal")
    errors.line((across[0], 0), (across[1], 0), "ideal")
    some = f" A random {MOST_DOTS:,} of the rows are drawn." * (len(drawn) < len(truth))
    yield tag(
        "div",
        fit.figure(
            f"Each dot is a held-out row. On the dashed line, the prediction is exact.{some}"
        ),
        errors.figure(
            "The residuals. A curve or a funnel shows where the model is off, or less sure."
        ),
        class_="pair",
    )
    half, most = np.quantile(abs(residuals), [0.5, 0.9], weights=weights, method="inverted_cdf")
    bias = np.average(residuals, weights=weights)
    side = "low" if bias > 0 else "high"
    yield tag(
        "p",
        f"Half of the predictions are within {number(half)} of the truth, and nine in ten within "
        f"{number(most)}. On average they are {number(abs(bias))} too {side}.",
    )
    if len(truth) >= ROWS_FOR_TEN_BINS:
        yield tag("p", "The mean in each tenth of the rows, from the lowest predictions up:")
        means = diagnostics.means_by_tenth(values, truth, weights)
        rows = (
            [str(n), *(number(m, abs(means).max()) for m in pair)]
            for n, pair in enumerate(means, 1)
        )
        yield table(["Tenth", "Predicted", "True"], rows)
