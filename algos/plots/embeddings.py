"""Embeddings as points in a plane."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..display.figures import PLAIN, add_legend, new_figure
from ..engine.errors import require
from ..engine.options import check_choice
from ..tasks.targets import is_distribution
from .splits import Classes, class_name, class_numbers, rows_to_show

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Method = Literal["tsne", "pca"]
MOST_POINTS, MOST_COLORS, PERPLEXITY = 2000, 10, 30
MOST_EXACT = 300  # up to this many points, exact t-SNE is quicker than Barnes-Hut


def plot_embeddings(source: Any, split: Any = None, *, method: Method = "tsne") -> "Figure":
    """Up to 2,000 evenly spaced rows, embedded and coloured by their `target` if they have one.

    Args:
        source: a pretext algorithm, a run of one from `load_run`, or any function from features
            `[rows, ...]` to `[rows, width]`.
        split: the name of one of the algorithm's splits, a dict like one, `(features, target)` or
            features alone. Default: "validation", or "train" if there is none.
        method: "tsne" keeps neighbours together; "pca" is linear, and quicker.
    """
    check_choice("method", method, Method)
    require(
        hasattr(source, "embed") or callable(source),
        "Embeddings come from a pretext algorithm, what load_run returns for one, or a function "
        f"such as algo.infer; got a {type(source).__name__}.",
    )
    arrays, classes = rows_to_show(getattr(source, "__self__", source), split)
    count = len(arrays["features"])
    require(count >= 3, f"A plot of embeddings needs 3 rows or more; got {count}.")
    rows = np.linspace(0, count - 1, min(count, MOST_POINTS)).round().astype(int)
    some = {name: np.asarray(array[rows]) for name, array in arrays.items()}
    embedded = source.embed(some) if hasattr(source, "embed") else source(some["features"])
    require(
        getattr(embedded, "shape", ())[:1] == rows.shape,
        f"The function must return one array [{len(rows)}, width]; got {embedded!r:.60}.",
    )
    embedded = np.asarray(embedded, np.float64).reshape(len(rows), -1)
    require(
        np.isfinite(embedded).all(),
        "The embeddings are not all finite, so training has diverged. Lower the learning rate.",
    )
    points, title = _flatten(embedded, method)

    figure, (panel,) = new_figure(width=5.2, height=4)
    _scatter(panel, points, some.get("target"), classes)
    panel.set(xticks=[], yticks=[])
    panel.spines[:].set_visible(False)
    panel.set_title(title, size="medium", **PLAIN)
    return figure


def _flatten(embedded: np.ndarray, method: Method) -> tuple[np.ndarray, str]:
    """Points `[rows, 2]`, and a title that says how they were made."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    rows, width = embedded.shape
    if not np.ptp(embedded, axis=0).any():
        return np.zeros((rows, 2)), f"All {rows:,} embeddings are equal"
    if width <= 2:
        return np.pad(embedded, [(0, 0), (0, 2 - width)]), f"{rows:,} embeddings"
    with threadpool_limits(1):  # on a busy machine, more threads spin waiting for one another
        if method == "tsne":
            kind = "exact" if rows <= MOST_EXACT else "barnes_hut"
            tsne = TSNE(perplexity=min(PERPLEXITY, (rows - 1) / 3), method=kind, random_state=0)
            return tsne.fit_transform(embedded), f"t-SNE of {rows:,} embeddings"
        pca = PCA(2, random_state=0)
        points, share = pca.fit_transform(embedded), pca.explained_variance_ratio_.sum()
    return points, f"PCA of {rows:,} embeddings: {share:.0%} of the variance"


def _scatter(
    panel: "Axes", points: np.ndarray, target: np.ndarray | None, classes: Classes
) -> None:
    style: dict[str, Any] = {"s": 16 if len(points) <= 500 else 7, "linewidths": 0}
    if target is None:
        panel.scatter(*points.T, **style)
        return
    if (missing := np.isnan(target[:]).reshape(len(target), -1).any(1)).any():
        panel.scatter(*points[missing].T, color="0.85", **style)
        if missing.all():
            return
        points, target = points[~missing], target[:][~missing]
    is_number, is_whole = target.size == len(target), target.dtype.kind in "iub"
    if is_number and not (is_whole or classes):
        dots = panel.scatter(points[:, 0], points[:, 1], c=target.ravel(), **style)
        panel.figure.colorbar(dots, ax=panel, label="target")
    elif is_number or is_distribution(target):
        labels = class_numbers(target)
        present, counts = np.unique(labels, return_counts=True)
        # More colours could not be told apart, so the rarer classes share a grey.
        colored = np.sort(present[np.argsort(-counts, kind="stable")[:MOST_COLORS]])
        names = [class_name(number, classes) for number in colored]
        handles = [
            panel.scatter(*points[labels == number].T, color=f"C{index}", **style)
            for index, number in enumerate(colored)
        ]
        if (rest := ~np.isin(labels, colored)).any():
            handles.append(panel.scatter(*points[rest].T, color="0.85", zorder=0, **style))
            names.append(f"{len(present) - len(colored):,} others")
        add_legend(panel.figure, handles, names, loc="outside right center", markerscale=1.5)
    else:  # a target of several values gives no colour
        panel.scatter(*points.T, **style)
