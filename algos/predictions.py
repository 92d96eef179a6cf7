"""From a supervised model's outputs to classes, probabilities and numbers."""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.algos.engine.errors import require
from trainalgo.data import DataError, Dataset, TablePreprocessing

MEMORY_KEY = "supervised"


@dataclass(frozen=True)
class Task:
    """What a supervised model was trained to predict.

    Attributes:
        kind: "classification" or "regression".
        feature_shape: of one example.
        target_shape: of one example's target.
        center, spread: a regression model's output is `(target - center) / spread`.
    """

    kind: str
    feature_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    center: Any = 0.0
    spread: Any = 1.0


def class_logits(outputs: Any) -> jax.Array:
    """`[batch, classes]`. A single output is the log-odds of class 1."""
    outputs = jnp.reshape(outputs, (len(outputs), -1))
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    return jnp.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs


def checked_features(
    features: Any, trained: tuple[int, ...], preprocessing: TablePreprocessing | None
) -> np.ndarray:
    """An array or a DataFrame as `[rows, ...]`, for a model of examples shaped `trained`."""
    if preprocessing is not None and hasattr(features, "columns"):
        features = preprocessing.transform(features)
    try:
        features = Dataset(features)["train"]["features"]  # the same checks as for training
    except DataError as error:
        raise DataError(
            str(error).replace(" of split 'train'", "").replace("Split 'train'", "features")
        ) from None
    shape = features.shape[1:]
    # Images and sequences may vary in size, where the model allows; channels may not.
    if len(shape) != len(trained) or shape[-1:] != trained[-1:]:
        raise DataError(
            f"The model was trained on examples of shape {trained}, so features must be "
            f"[rows, {', '.join(map(str, trained))}]; got {features.shape}."
        )
    return features


class Predicting(abc.ABC):
    """`predict` and `predict_proba`, for an algorithm and for a loaded run alike."""

    @abc.abstractmethod
    def infer(self, *inputs: Any, method: str = "__call__") -> Any: ...

    @abc.abstractmethod
    def _task(self) -> tuple[Task, tuple[str, ...] | None, TablePreprocessing | None]: ...

    def _outputs(self, features: Any) -> np.ndarray:
        task, _, preprocessing = self._task()
        return self.infer(checked_features(features, task.feature_shape, preprocessing))

    def predict_proba(self, features: Any) -> np.ndarray:
        """Class probabilities `[rows, classes]`, for features `[rows, ...]` or a DataFrame."""
        require(self._task()[0].kind == "classification", "Regression has no probabilities.")
        return np.asarray(jax.nn.softmax(class_logits(self._outputs(features))))

    def predict(self, features: Any, as_labels: bool = False) -> np.ndarray:
        """Class numbers `[rows]`, or for regression values in the target's shape and units.

        `features` is an array `[rows, ...]`, or a DataFrame if the data came from a table.
        `as_labels` gives the classes in the data set's own spelling.
        """
        task, classes, _ = self._task()
        if task.kind == "regression":
            outputs = self._outputs(features)
            return outputs.reshape(-1, *task.target_shape) * task.spread + task.center
        numbers = np.asarray(class_logits(self._outputs(features))).argmax(-1)
        return np.array(classes)[numbers] if as_labels and classes else numbers
