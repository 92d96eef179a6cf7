"""Linear models and gradient-boosted trees, tuned on the same folds as the networks."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..recipes.pretext import frame_for
from ..tasks import baselines
from ..views.defaults import Kind
from . import features
from .features import Features
from .rows import LabelledRows
from .scoring import Metric
from .stages import Outcome

PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1, 0.01)
# For learned or designed features, which need less. The first serves if labels are too few to tune.
FEATURE_PENALTIES = (0.1, 3.0, 100.0)
LEAVES, ROUNDS = (6, 31), (10, 20, 40, 70, 100)
MOST_FEATURES_PER_SPLIT = 64

Settings = list[dict[str, Any]]
Trial = Callable[[np.ndarray, np.ndarray, np.ndarray, Settings], np.ndarray]


def _tuned(
    rows: LabelledRows, metric: Metric, grid: list[Settings], trial: Trial, encode: Features
) -> Outcome:
    """Picks the best setting in `grid`. The settings of one inner list share a single fit.

    `trial(x, y, new_x, settings)` gives the predictions for `new_x`, `[settings, rows, outputs]`.

    Fits run side by side, on one thread each.
    """
    from joblib import Parallel, delayed

    x, new_x = encode(rows.inputs), encode(rows.test[0]) if rows.test else None

    def attempt(train: np.ndarray | slice, new_x: np.ndarray, settings: Settings) -> np.ndarray:
        y = rows.target[train]
        if (constant := baselines.only_class(y, rows.classes, len(new_x))) is not None:
            return np.stack([constant] * len(settings))
        with pools.select(user_api="openmp").limit(limits=1):  # each thread has its own limit
            return trial(x[train], y, new_x, settings)

    with baselines.on_one_thread() as pools:
        folds = [(rows.trained_on(fold), x[fold]) for fold in rows.folds]
        jobs = [delayed(attempt)(*fold, settings) for settings in grid for fold in folds]
        found = iter(Parallel(n_jobs=-1, require="sharedmem")(jobs))
        candidates = np.concatenate([np.concatenate([next(found) for _ in folds], 1) for _ in grid])
        best = metric.best(candidates, rows.held_out_target)
        chosen = [*itertools.chain(*grid)][best]
        test = np.zeros(0) if new_x is None else attempt(slice(None), new_x, [chosen])[0]
    return Outcome(chosen, candidates[best], test)


def linear_model(
    rows: LabelledRows,
    metric: Metric,
    encode: Features = features.as_table,
    penalties: Sequence[float] = PENALTIES,
) -> Outcome:
    """Logistic regression, or ridge regression for numbers."""

    def trial(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, settings: Settings) -> np.ndarray:
        penalty = settings[0]["penalty"]
        return baselines.linear_predictions(x, y, new_x, rows.classes, penalty)[None]

    return _tuned(rows, metric, [[{"penalty": penalty}] for penalty in penalties], trial, encode)


def on_features(rows: LabelledRows, metric: Metric, encode: Features) -> Outcome:
    """`linear_model` on features that are learned or designed."""
    return linear_model(rows, metric, encode, FEATURE_PENALTIES[: None if rows.can_tune else 1])


def boosted_trees(rows: LabelledRows, metric: Metric, seed: int) -> Outcome:
    def trial(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, settings: Settings) -> np.ndarray:
        rounds = [setting["rounds"] for setting in settings]
        model = baselines.tree_model(
            len(x),
            rows.classes,
            max_iter=max(rounds),
            max_leaf_nodes=settings[0]["leaves"],
            max_features=min(1.0, MOST_FEATURES_PER_SPLIT / x.shape[1]),
            max_bins=int(np.clip(len(x) // 16, 16, 255)),
            random_state=seed,
        ).fit(x, y)
        staged = baselines.staged_predictions(model, new_x, rows.classes)
        return np.stack([found for done, found in enumerate(staged, 1) if done in rounds])

    grid = [[{"leaves": leaves, "rounds": rounds} for rounds in ROUNDS] for leaves in LEAVES]
    return _tuned(rows, metric, grid, trial, features.as_table)


def _minirocket(rows: LabelledRows, metric: Metric, seed: int) -> Outcome:
    return on_features(rows, metric, features.MiniRocket(rows.inputs, seed, frame_for(rows.data)))


def baselines_for(
    kind: Kind, rows: LabelledRows, metric: Metric, seed: int
) -> dict[str, Callable[[], Outcome]]:
    """A linear model of the values as they are, and a strong rival for the kind of data."""
    linear = "logistic_regression" if rows.classes else "ridge_regression"
    if kind == "table":
        trees = functools.partial(boosted_trees, rows, metric, seed)
        return {linear: functools.partial(linear_model, rows, metric), "boosted_trees": trees}
    plain = {linear: functools.partial(on_features, rows, metric, features.thinned)}
    if kind == "series":
        return plain | {"minirocket": functools.partial(_minirocket, rows, metric, seed)}
    return plain | {
        "hog": functools.partial(on_features, rows, metric, features.oriented_gradients)
    }
