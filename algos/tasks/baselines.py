"""scikit-learn's linear models and boosted trees, as rivals to a network.

`classes` is their number, or 0 for a numeric target. Features are `[rows, features]`, targets and
weights `[rows]`, and predictions `[rows, classes]` or `[rows, 1]`.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

ABSENT_LOGIT = -1e4  # of a class that training lacked


@contextmanager
def on_one_thread() -> Iterator[Any]:
    """Limits OpenMP and BLAS to one thread within the block, and yields their controller.

    Their threads spin while they wait for one another, so beside any other busy process they take
    many times as long.
    """
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import ThreadpoolController

    pools = ThreadpoolController()
    with pools.limit(limits=1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield pools


def only_class(y: np.ndarray, classes: int, rows: int) -> np.ndarray | None:
    """Predictions for `rows` if `y` has a single class, which scikit-learn refuses; else None."""
    return np.tile(np.eye(classes)[y[0]], (rows, 1)) if classes and not np.ptp(y) else None


def _in_all_classes(estimator: Any, found: np.ndarray, classes: int) -> np.ndarray:
    """Predictions with zeros for the classes that training lacked."""
    if not classes:
        return found[:, None]
    probabilities = np.zeros((len(found), classes))
    probabilities[:, estimator.classes_] = found
    return probabilities


def _fitted_linear(
    x: np.ndarray, y: np.ndarray, classes: int, penalty: float, weights: np.ndarray | None = None
) -> tuple[Any, Any, Any]:
    """The model, the scale that its features are divided by, and the centre of its target."""
    from sklearn.linear_model import LogisticRegression, Ridge

    scale = x.std() or 1.0  # so that the penalties suit arrays in any unit
    if not classes:
        center = y.mean()  # Ridge rounds the target to the features' precision
        return Ridge(penalty).fit(x / scale, y - center, weights), scale, center
    # scikit-learn 1.10 replaces C with its inverse, alpha.
    strength = {"alpha": penalty} if hasattr(LogisticRegression(), "alpha") else {"C": 1 / penalty}
    return LogisticRegression(**strength, max_iter=300).fit(x / scale, y, weights), scale, 0


def linear_predictions(
    x: np.ndarray,
    y: np.ndarray,
    new_x: np.ndarray,
    classes: int,
    penalty: float,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Logistic regression, or ridge regression for numbers."""
    model, scale, center = _fitted_linear(x, y, classes, penalty, weights)
    if not classes:
        return model.predict(new_x / scale)[:, None].astype(y.dtype) + center
    return _in_all_classes(model, model.predict_proba(new_x / scale), classes)


def linear_weights(
    x: np.ndarray, y: np.ndarray, classes: int, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """That model as a kernel `[features, outputs]` and a bias, which give logits or the value."""
    model, scale, center = _fitted_linear(x, y, classes, penalty)
    found = np.atleast_2d(model.coef_).astype(float)
    kernel, bias = np.zeros((x.shape[1], classes or 1)), np.full(classes or 1, ABSENT_LOGIT)
    present = model.classes_ if classes else [0]
    bias[present] = 0
    own = present[-len(found) :]  # of two classes, only the second has weights
    kernel[:, own], bias[own] = found.T / scale, np.float64(center) + model.intercept_
    return kernel, bias


def tree_model(rows: int, classes: int, **settings: Any) -> Any:
    """Histogram boosting for so many training `rows`, not yet fitted."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    return kind(min_samples_leaf=int(np.clip(rows // 30, 2, 20)), early_stopping=False, **settings)


def staged_predictions(trees: Any, new_x: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """The predictions of a fitted `tree_model` after each of its rounds."""
    staged = trees.staged_predict_proba if classes else trees.staged_predict
    return (_in_all_classes(trees, found, classes) for found in staged(new_x))
