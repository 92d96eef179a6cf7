"""A run's history as curves."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.errors import nearest, require
from .figures import PLAIN, add_legend, new_figure, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Row = Mapping[str, Any]
Curves = dict[str, dict[int, float]]  # by column, then by epoch
MOST_PANELS, MOST_COLUMNS, MOST_MARKERS = 12, 3, 30
LOGARITHMIC_FROM = 30  # a loss that varies by more than this factor gets a logarithmic axis
COUNTERS = ("epoch", "step", "skipped_steps")
USUAL_SPLITS = ("train", "validation")


def scalar_metrics(row: Row) -> dict[str, float]:
    """The numbers in a history row, to which callbacks may have added values of any type."""
    return {
        str(name): float(value)
        for name, value in row.items()
        if name not in COUNTERS
        and (isinstance(value, int | float) or getattr(value, "shape", None) == ())
        and np.asarray(value).dtype.kind in "biuf"
    }


def _metric(column: str) -> str:
    return column.partition("/")[2] or column


def _split(column: str) -> str:
    return column.partition("/")[0] if "/" in column else ""


def _panels(curves: Curves, metrics: Sequence[str]) -> dict[str, Curves]:
    """The curves of each panel, by its title."""
    known = dict.fromkeys(map(_metric, curves))
    for name in metrics:
        require(isinstance(name, str), f"Name metrics as in plot('loss', 'mae'); got {name!r:.60}.")
        require(
            name in known or name in curves,
            f"The history has no metric {name!r}. {nearest(name, {*known, *curves})}",
        )
    # A flag that was never raised, such as "embedding/collapsed", is not worth a panel.
    telling = [_metric(column) for column, curve in curves.items() if any(curve.values())]
    panels: dict[str, Curves] = {}
    for name in metrics or sorted(telling or known, key=lambda name: name != "loss"):
        chosen = {c: curve for c, curve in curves.items() if name in (c, _metric(c))}
        panels.setdefault(_metric(next(iter(chosen))), {}).update(chosen)
    return panels


def plot_curves(history: Sequence[Row], kept: int | None, metrics: Sequence[str]) -> "Figure":
    """`kept` is the epoch whose weights early stopping kept."""
    curves: Curves = {}
    for row in history:
        for column, value in scalar_metrics(row).items():
            curve = curves.setdefault(column, {})
            if math.isfinite(value):
                curve[row["epoch"]] = value
    require(
        curves,
        "There are no curves yet: history gets a row at the end of each epoch of fit(), "
        "epoch_loop() or train_epoch(). Run one of those; a loop by hand leaves none.",
    )
    panels = _panels(curves, metrics)
    titles = list(panels) if metrics else list(panels)[:MOST_PANELS]
    rows = math.ceil(len(titles) / MOST_COLUMNS)
    figure, axes = new_figure(rows, math.ceil(len(titles) / rows), width=3.4, height=2.6)
    for unused in axes[len(titles) :]:
        unused.remove()

    splits = list(dict.fromkeys([*USUAL_SPLITS, *map(_split, curves)]))
    handles = {}
    for title, panel in zip(titles, axes, strict=False):
        for column, curve in panels[title].items():
            color = f"C{splits.index(_split(column)) % 10}"
            marker = "." if len(curve) <= MOST_MARKERS else ""
            line = panel.plot(list(curve), list(curve.values()), color=color, marker=marker)
            handles[_split(column)] = line[0]
        if kept is not None:
            handles["kept epoch"] = panel.axvline(kept, color="grey", linestyle=":", zorder=0)
        _label(panel, title, [v for curve in panels[title].values() for v in curve.values()])
    if named := sorted(filter(None, handles), key=lambda name: name not in splits):
        lines = [handles[name] for name in named]
        columns = min(len(named), 2 * math.ceil(len(titles) / rows) + 1)
        add_legend(figure, lines, named, loc="outside upper center", ncols=columns)
    if hidden := len(panels) - len(titles):
        figure.supxlabel(f"{hidden} more metrics are drawn if you name them.", size="small")
    return figure


def _label(panel: "Axes", title: str, values: list[float]) -> None:
    from matplotlib import ticker

    panel.set_title(short(title), size="medium", **PLAIN)
    panel.set_xlabel("epoch")
    panel.locator_params("x", nbins=7, steps=[1, 2, 5], integer=True, min_n_ticks=1)
    panel.grid(alpha=0.25)
    if "loss" in title and values and max(values) > LOGARITHMIC_FROM * min(values) > 0:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
