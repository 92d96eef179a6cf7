"""The metrics of predictions for a file that has labels."""

import numpy as np

from . import scores


def of_classes(
    probabilities: np.ndarray, chosen: np.ndarray, labels: np.ndarray, positive: int
) -> dict[str, float]:
    """`probabilities`: `[rows, classes]`. `chosen` and `labels`: class numbers `[rows]`.

    A label of -1 is a class that training never saw, so its row is always wrong. With two classes,
    precision, recall and `pr_auc` are of the class `positive`.
    """
    right = chosen == labels
    metrics = {
        "accuracy": right.mean(),
        "balanced_accuracy": np.mean([right[labels == c].mean() for c in np.unique(labels)]),
    }
    if probabilities.shape[1] == 2:
        hits, called, true = (
            (right & (labels == positive)).sum(),
            chosen == positive,
            labels == positive,
        )
        with np.errstate(invalid="ignore"):
            metrics["precision"], metrics["recall"] = hits / called.sum(), hits / true.sum()
            metrics["f1"] = 2 * hits / (called.sum() + true.sum())
        probabilities, labels = probabilities[:, [1 - positive, positive]], true.astype(int)
    else:
        known = labels >= 0
        probabilities, labels = probabilities[known], labels[known]
    metrics["roc_auc"] = scores.roc_auc(probabilities, labels)
    metrics["pr_auc"] = scores.pr_auc(probabilities, labels)
    return {name: float(value) for name, value in metrics.items()}


def of_values(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Both `[rows]`."""
    errors = predicted.astype(float) - true
    return {
        "mae": float(abs(errors).mean()),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "r2": scores.r2(predicted[:, None], true[:, None]),
    }
