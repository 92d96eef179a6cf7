"""A linear model and gradient-boosted trees, tuned on the same folds as the networks."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainalgo.algos.comparison.rows import Labelled
from trainalgo.algos.comparison.scoring import Metric
from trainalgo.algos.comparison.stages import Outcome

PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1, 0.01)
LEAVES, ROUNDS = (6, 31), (10, 20, 40, 70, 100)
MOST_FEATURES_PER_SPLIT = 64
FEWEST_VALUES_FOR_THREADS = 1 << 18

Trial = Callable[[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]], Iterator[np.ndarray]]


def _in_all_classes(estimator: Any, found: np.ndarray, rows: Labelled) -> np.ndarray:
    """A fold may lack some classes."""
    if rows.kind == "regression":
        return found[:, None]
    probabilities = np.zeros((len(found), rows.outputs))
    probabilities[:, estimator.classes_] = found
    return probabilities


def _tuned(rows: Labelled, metric: Metric, grid: list[dict[str, Any]], trial: Trial) -> Outcome:
    """`trial(x, y, new_x, settings)` yields the predictions for `new_x` under each setting."""
    x = rows.features.reshape(len(rows.features), -1)

    def attempt(train: Any, new_x: np.ndarray, settings: list[dict[str, Any]]) -> np.ndarray:
        y = rows.target[train]
        if rows.kind == "classification" and not np.ptp(y):  # scikit-learn refuses one class
            return np.tile(np.eye(rows.outputs)[y[0]], (len(settings), len(new_x), 1))
        return np.stack(list(trial(x[train], y, new_x.reshape(len(new_x), -1), settings)))

    candidates = np.concatenate([attempt(rows.trained_on(f), x[f], grid) for f in rows.folds], 1)
    best = metric.best(candidates, rows.held_out_target)
    test = attempt(slice(None), rows.test[0], [grid[best]])[0] if rows.test else np.zeros(0)
    return Outcome(grid[best], candidates[best], test)


def linear_model(rows: Labelled, metric: Metric) -> Outcome:
    """Logistic regression, or ridge regression for numbers."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    def strength(penalty: float) -> dict[str, float]:
        """scikit-learn 1.10 replaces C with its inverse, alpha."""
        return {"alpha": penalty} if hasattr(LogisticRegression(), "alpha") else {"C": 1 / penalty}

    def trial(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, settings: Any) -> Iterator[Any]:
        scale = x.std() or 1.0  # so that the penalties suit arrays in any unit
        for setting in settings:
            if rows.kind == "regression":
                yield Ridge(setting["penalty"]).fit(x / scale, y).predict(new_x / scale)[:, None]
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                model = LogisticRegression(**strength(setting["penalty"]), max_iter=300).fit(
                    x / scale, y
                )
            yield _in_all_classes(model, model.predict_proba(new_x / scale), rows)

    return _tuned(rows, metric, [{"penalty": penalty} for penalty in PENALTIES], trial)


def boosted_trees(rows: Labelled, metric: Metric, seed: int) -> Outcome:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    classifies = rows.kind == "classification"

    def trial(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, settings: Any) -> Iterator[Any]:
        for leaves, group in itertools.groupby(settings, lambda setting: setting["leaves"]):
            rounds = [setting["rounds"] for setting in group]
            model = (
                HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
            )(
                max_iter=max(rounds),
                max_leaf_nodes=leaves,
                min_samples_leaf=int(np.clip(len(x) // 30, 2, 20)),
                max_features=min(1.0, MOST_FEATURES_PER_SPLIT / x.shape[1]),
                max_bins=int(np.clip(len(x) // 16, 16, 255)),
                early_stopping=False,
                random_state=seed,
            ).fit(x, y)
            staged = model.staged_predict_proba if classifies else model.staged_predict
            for done, found in enumerate(staged(new_x), 1):
                if done in rounds:
                    yield _in_all_classes(model, found, rows)

    grid = [{"leaves": leaves, "rounds": rounds} for leaves in LEAVES for rounds in ROUNDS]
    # On few rows OpenMP's threads mostly wait for one another, and on a busy machine they spin.
    with threadpool_limits(1 if rows.features.size < FEWEST_VALUES_FOR_THREADS else None, "openmp"):
        return _tuned(rows, metric, grid, trial)
