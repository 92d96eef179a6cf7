"""`SupervisedTraining` as a scikit-learn classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, validate_data

from trainalgo.data import DataError, Dataset
from trainalgo.models import MLP

from ..encoders import EncoderWithHead, as_linen
from ..engine.options import Schedule, python_number
from ..engine.step.optimizers import is_opaque
from ..recipes.shared import KEEP_THE_BEST, epochs_for
from ..recipes.supervised import LEARNING_RATE, WARMUP_STEPS, weight_decay_for
from ..supervised import SupervisedTraining
from ..tasks.targets import check_sample_weights
from ..tasks.task import Task
from .base import FLOATS, NetworkEstimator, widths

DEFAULT_STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 2000, 8, 100


def _checked_weights(sample_weight: Any, x: np.ndarray) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64)
    check_consistent_length(x, weights)
    check_sample_weights("train", weights)
    return weights.ravel()


@dataclass(repr=False, eq=False)
class NeuralClassifier(ClassifierMixin, NetworkEstimator):
    """A scikit-learn classifier that trains a network with `SupervisedTraining`.

    Args:
        hidden: the widths of the default MLP's layers; `()` gives a linear model.
        dropout: the share of its hidden units that are dropped in training.
        encoder: a Flax module, Linen or NNX, from `[batch, features]` to `[batch, width]`, in
            place of that MLP. It gets a linear head.
        epochs: default: enough for 2,000 steps, but between 8 and 100.
        steps: overrides `epochs`.
        batch_size: rows per update.
        learning_rate: the peak of a cosine schedule. Default: 0.003.
        weight_decay: default: 3 for the default MLP and rate on under 10,000 rows, else 0.05.
        class_weight: "balanced", or a dict of weights by label. They move `predict`, and are
            undone in `predict_proba`.
        validation_share: the rows held out to choose the best epoch. Default: 0.1, or none of
            fewer than 200.
        standardize: scale each feature to zero mean and unit variance first.
        options: further keywords of `SupervisedTraining`, such as `{"mixup": 0.2}`.
        random_state: a seed, a NumPy `RandomState`, or None for another result at each fit.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        history_: a DataFrame with a row per epoch.
        model_: the Linen module. It takes `(X - mean_) / scale_`.
        params_: its parameters, as NumPy arrays.
        state_: its other collections.
    """

    hidden: Sequence[int] = (256, 256)
    _: KW_ONLY
    dropout: float = 0.1
    encoder: Any = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 64
    learning_rate: Any = None
    weight_decay: float | None = None
    class_weight: str | Mapping[Any, float] | None = None
    validation_share: float | None = None
    standardize: bool = True
    options: Mapping[str, Any] | None = None
    random_state: Any = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains from new weights on numbers `X` `[rows, features]` and labels `y` `[rows]`.

        `sample_weight` `[rows]` weights each row's loss, and a row of weight zero is left out.
        """
        given = self._start_fit("hidden", "dropout")
        x, y = validate_data(self, X, y, dtype=FLOATS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        count = len(self.classes_)
        if count < 2:
            raise DataError(f"y holds one class, {y[0]}; a classifier needs two or more.")
        weights = None if sample_weight is None else _checked_weights(sample_weight, x)
        if self.class_weight is not None:
            given["class_weights"] = self._by_class(y, weights).tolist()
        if weights is not None:
            x, labels, weights = (array[weights > 0] for array in (x, labels, weights))
        data = self._dataset(x, labels.astype(np.int32), given["seed"], weights)
        model = (
            MLP(count, widths(self.hidden), python_number(self.dropout))
            if self.encoder is None
            else EncoderWithHead(as_linen(self.encoder), count)
        )
        settings = self._defaults(data, given) | given
        algo = SupervisedTraining(None, data, python_number(self.batch_size), model, **settings)
        self._keep(model, *algo.run(), algo.history)
        self._sigmoid = algo.sigmoid
        self._class_weights = tuple(given.get("class_weights", ())) or None
        return self

    def _by_class(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """`[classes]`. "balanced" gives each class an equal share of the sample `weights`."""
        if weights is None or self.class_weight != "balanced":
            return compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        totals = np.array([weights[y == label].sum() for label in self.classes_])
        return totals.sum() / len(totals) / np.where(totals > 0, totals, np.inf)

    def _defaults(self, data: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
        rows, optimizer = data.rows("train"), given.get("optimizer") or "adamw"
        per_pass = max(rows // int(self.batch_size), 1)
        epochs = epochs_for(DEFAULT_STEPS, per_pass, FEWEST_EPOCHS, MOST_EPOCHS)
        defaults: dict[str, Any] = {"epochs": epochs}
        if "validation" in data:
            defaults["early_stopping"] = KEEP_THE_BEST
        if is_opaque(optimizer) or callable(self.learning_rate):
            return defaults
        usual_mlp = self.encoder is None and self.learning_rate is None
        steps = given.get("steps") or given.get("epochs", epochs) * per_pass
        return defaults | {
            "learning_rate": LEARNING_RATE,
            "weight_decay": weight_decay_for(optimizer, rows, usual_mlp),
            "schedule": Schedule("cosine", warmup_steps=min(steps // 10, WARMUP_STEPS)),
        }

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, finite even where that rounds to zero."""
        logits = self._outputs(X)
        weights = getattr(self, "_class_weights", None)  # pickles of release 0.1 lack it
        task = Task("classification", (), (), sigmoid=self._sigmoid, class_weights=weights)
        return task.log_probabilities(logits)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities `[rows, classes]`, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels `[rows]` under the class weights, as `y` spelt them."""
        best = self._outputs(X).argmax(1)
        return self.classes_[best]
