"""A linear model and gradient-boosted trees, tuned on the same folds as the networks."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ..pretext.corruption import real_features
from .rows import LabelledRows
from .scoring import Metric
from .stages import Outcome

PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1, 0.01)
LEAVES, ROUNDS = (6, 31), (10, 20, 40, 70, 100)
MOST_FEATURES_PER_SPLIT = 64

Settings = list[dict[str, Any]]
Trial = Callable[[np.ndarray, np.ndarray, np.ndarray, Settings], np.ndarray]


def _in_all_classes(estimator: Any, found: np.ndarray, rows: LabelledRows) -> np.ndarray:
    """Predictions `[rows, outputs]`, with zeros for the classes that a fold's training lacked."""
    if rows.kind == "regression":
        return found[:, None]
    probabilities = np.zeros((len(found), rows.outputs))
    probabilities[:, estimator.classes_] = found
    return probabilities


def _as_table(inputs: dict[str, np.ndarray]) -> np.ndarray:
    """`[rows, features]`, with zeros for any padding."""
    x = np.asarray(inputs["features"])
    real, x = real_features(x.shape, inputs), x.reshape(len(x), -1)
    return x if real is None else np.where(real, x, 0)


def _tuned(rows: LabelledRows, metric: Metric, grid: list[Settings], trial: Trial) -> Outcome:
    """Picks the best setting in `grid`. The settings of one inner list share a single fit.

    `trial(x, y, new_x, settings)` gives the predictions for `new_x`, `[settings, rows, outputs]`.

    Fits run side by side, on one thread each. The threads of OpenMP and BLAS spin while they wait
    for one another, so beside any other busy process they take many times as long.
    """
    from joblib import Parallel, delayed
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import ThreadpoolController

    x, pools = _as_table(rows.inputs), ThreadpoolController()

    def attempt(train: np.ndarray | slice, new_x: np.ndarray, settings: Settings) -> np.ndarray:
        y = rows.target[train]
        if rows.kind == "classification" and not np.ptp(y):  # scikit-learn refuses one class
            return np.tile(np.eye(rows.outputs)[y[0]], (len(settings), len(new_x), 1))
        with pools.select(user_api="openmp").limit(limits=1):  # each thread has its own limit
            return trial(x[train], y, new_x, settings)

    with pools.limit(limits=1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        folds = [(rows.trained_on(fold), x[fold]) for fold in rows.folds]
        jobs = [delayed(attempt)(*fold, settings) for settings in grid for fold in folds]
        found = iter(Parallel(n_jobs=-1, require="sharedmem")(jobs))
        candidates = np.concatenate([np.concatenate([next(found) for _ in folds], 1) for _ in grid])
        best = metric.best(candidates, rows.held_out_target)
        chosen, test = [*itertools.chain(*grid)][best], np.zeros(0)
        if rows.test:
            test = attempt(slice(None), _as_table(rows.test[0]), [chosen])[0]
    return Outcome(chosen, candidates[best], test)


def linear_model(rows: LabelledRows, metric: Metric) -> Outcome:
    """Logistic regression, or ridge regression for numbers."""
    from sklearn.linear_model import LogisticRegression, Ridge

    def strength(penalty: float) -> dict[str, float]:
        """scikit-learn 1.10 replaces C with its inverse, alpha."""
        return {"alpha": penalty} if hasattr(LogisticRegression(), "alpha") else {"C": 1 / penalty}

    def trial(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, settings: Settings) -> np.ndarray:
        scale = x.std() or 1.0  # so that the penalties suit arrays in any unit
        x, new_x, penalty = x / scale, new_x / scale, settings[0]["penalty"]
        if rows.kind == "regression":
            center = y.mean()  # Ridge rounds the target to the features' precision
            offsets = Ridge(penalty).fit(x, y - center).predict(new_x)
            return offsets[None, :, None].astype(y.dtype) + center
        model = LogisticRegression(**strength(penalty), max_iter=300).fit(x, y)
        return _in_all_classes(model, model.predict_proba(new_x), rows)[None]

    return _tuned(rows, metric, [[{"penalty": penalty}] for penalty in PENALTIES], trial)


def boosted_trees(rows: LabelledRows, metric: Metric, seed: int) -> Outcome:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    classifies = rows.kind == "classification"

    def trial(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, settings: Settings) -> np.ndarray:
        rounds = [setting["rounds"] for setting in settings]
        model = (HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor)(
            max_iter=max(rounds),
            max_leaf_nodes=settings[0]["leaves"],
            min_samples_leaf=int(np.clip(len(x) // 30, 2, 20)),
            max_features=min(1.0, MOST_FEATURES_PER_SPLIT / x.shape[1]),
            max_bins=int(np.clip(len(x) // 16, 16, 255)),
            early_stopping=False,
            random_state=seed,
        ).fit(x, y)
        staged = model.staged_predict_proba if classifies else model.staged_predict
        wanted = (found for done, found in enumerate(staged(new_x), 1) if done in rounds)
        return np.stack([_in_all_classes(model, found, rows) for found in wanted])

    grid = [[{"leaves": leaves, "rounds": rounds} for rounds in ROUNDS] for leaves in LEAVES]
    return _tuned(rows, metric, grid, trial)
