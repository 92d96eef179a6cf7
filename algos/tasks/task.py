"""From a supervised model's outputs to classes, probabilities and numbers."""

import abc
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.data import DataError, Dataset, SequencePreprocessing, TablePreprocessing
from trainalgo.data.frame_columns import in_order
from trainalgo.data.images.preprocessing import ImagePreprocessing, holds_images
from trainalgo.data.loaders.batches import comes_from
from trainalgo.data.loaders.streams import Stream, StreamedColumn

from ..engine.adapters.sequence_inputs import sequence_inputs, unwrapped
from ..engine.errors import listed, require

MEMORY_KEY = "supervised"
LABELS = ("target", "sample_weight")
Preprocessing = TablePreprocessing | SequencePreprocessing | ImagePreprocessing


@dataclass(frozen=True)
class Task:
    """What a supervised model was trained to predict.

    Attributes:
        kind: "classification" or "regression".
        feature_shape: of one example.
        target_shape: of one example's target.
        center, spread: a regression model's output is `(target - center) / spread`.
        sigmoid: each class was scored against the rest, not by a softmax.
        inputs: what the model got beside the features, such as "lengths".
        columns: the names of the features, if they came as a DataFrame.
        class_weights: `[classes]`, if training weighted them.
        precise: the targets need more digits than float32 has, so predictions are float64.
    """

    kind: str
    feature_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    center: Any = 0.0
    spread: Any = 1.0
    sigmoid: bool = False
    inputs: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    class_weights: tuple[float, ...] | None = None
    precise: bool = False

    def record(self) -> dict[str, Any]:
        """For `memory`, with the last two fields only where they apply."""
        optional = ("class_weights", "precise")
        return {name: v for name, v in vars(self).items() if name not in optional or v}


def class_logits(outputs: Any) -> jax.Array:
    """`[batch, classes]`. A single output is the log-odds of class 1."""
    outputs = jnp.reshape(outputs, (len(outputs), -1))
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    return jnp.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs


def log_priors(class_weights: Any) -> np.ndarray:
    """What undoes the weights in a log-probability. A class of weight zero is never predicted."""
    weights = np.asarray(class_weights, np.float32)
    return -np.log(np.where(weights > 0, weights, np.finfo(np.float32).max))


def log_probabilities(logits: jax.Array, task: Task) -> jax.Array:
    """`[batch, classes]`, of probabilities that sum to 1.

    Training with class weights multiplies each class's odds by its weight, which this undoes.
    """
    scores = jax.nn.log_sigmoid(logits) if task.sigmoid else logits
    weights = task.class_weights
    return jax.nn.log_softmax(scores if weights is None else scores + log_priors(weights))


def decisions(probabilities: np.ndarray, task: Task) -> np.ndarray:
    """The class numbers `[rows]` that `predict` gives: the likeliest, under the class weights."""
    return (probabilities * np.asarray(task.class_weights or 1.0)).argmax(-1)


def default_threshold(task: Task, positive: int) -> float:
    """Of two classes, the probability from which `positive` is predicted."""
    weights = task.class_weights or (1.0, 1.0)
    return weights[1 - positive] / sum(weights)


def target_values(outputs: Any, task: Task) -> Any:
    """A regression model's outputs, in the target's shape and units."""
    outputs = outputs.reshape(-1, *task.target_shape)
    return (outputs.astype(np.float64) if task.precise else outputs) * task.spread + task.center


def checked_inputs(
    given: Any,
    trained: tuple[int, ...],
    preprocessing: Preprocessing | None,
    columns: Sequence[str],
) -> dict[str, np.ndarray]:
    """Arrays `[rows, ...]` by name, for a model of examples shaped `trained`.

    An array holds features as they were in training, and a dict a whole split. A DataFrame, or for
    sequences a list, holds raw examples for the preprocessing; without one, a DataFrame's
    columns are put in the order `columns`.
    """
    is_loader = comes_from(given, "torch", "DataLoader") or inspect.isfunction(given)
    require(
        preprocessing or not (is_loader or isinstance(given, Stream | StreamedColumn)),
        "Predictions take arrays, not a loader or a streamed split. Pass one batch at a time.",
    )
    is_raw = hasattr(given, "columns") or (
        isinstance(preprocessing, SequencePreprocessing) and isinstance(given, list | tuple | str)
    )
    is_raw |= isinstance(preprocessing, ImagePreprocessing) and holds_images(given)
    if preprocessing is not None and is_raw:
        given = preprocessing.transform(given)
    if isinstance(given, Mapping):
        require("features" in given, f"A dict of inputs needs 'features'; it has {list(given)}.")
        given = {name: array for name, array in given.items() if name not in LABELS}
        given["features"] = in_order(given["features"], columns)
    else:
        given = in_order(given, columns)
    try:
        inputs = Dataset(given)["train"]  # the same checks as for training
    except DataError as error:
        raise DataError(
            str(error).replace(" of split 'train'", "").replace("Split 'train'", "features")
        ) from None
    features = inputs["features"]
    shape = features.shape[1:]
    # Images and sequences may vary in size, where the model allows; channels may not.
    ends_in_time = "lengths" in inputs and len(shape) == inputs["lengths"].ndim
    if len(shape) != len(trained) or (shape[-1:] != trained[-1:] and not ends_in_time):
        raise DataError(
            f"The model was trained on examples of shape {trained}, so features must be "
            f"[rows, {', '.join(map(str, trained))}]; got {features.shape}."
        )
    return inputs


def check_tokens(model: Any, features: np.ndarray, where: str = "features") -> None:
    """An embedding gives NaN for an id beyond its table, and a one-hot vector zeros."""
    vocabulary = getattr(unwrapped(model), "vocabulary", None)
    if isinstance(vocabulary, int) and features.dtype.kind in "iu":
        low, high = features.min(), features.max()
        if low < 0 or high >= vocabulary:
            raise DataError(
                f"The {where} hold token ids from {low} to {high}, but the model's vocabulary is "
                f"{vocabulary}. Number the tokens and the padding from 0, or raise vocabulary."
            )


class Predicting(abc.ABC):
    """`predict` and `predict_proba`, for an algorithm and for a loaded run alike."""

    model: Any

    @abc.abstractmethod
    def infer(self, *inputs: Any, method: str = "__call__", **named: Any) -> Any: ...

    @abc.abstractmethod
    def _task(self) -> tuple[Task, tuple[str, ...] | None, Preprocessing | None]: ...

    def _outputs(self, features: Any) -> np.ndarray:
        task, _, preprocessing = self._task()
        inputs = checked_inputs(features, task.feature_shape, preprocessing, task.columns)
        check_tokens(self.model, inputs["features"])
        missing = [name for name in task.inputs if name not in inputs]
        require(
            not missing,
            f"The model was trained with {listed(missing)}, and these rows have none. Pass a dict "
            "with 'features' and those, such as a split. Rows without padding have their full "
            "length as 'lengths'.",
        )
        return self.infer(inputs["features"], **sequence_inputs(self.model, inputs))

    def predict_proba(self, features: Any) -> np.ndarray:
        """Class probabilities `[rows, classes]`, for the same inputs as `predict`.

        Class weights are undone, so these are the classes' real chances. `predict` keeps them.
        """
        task = self._task()[0]
        require(task.kind == "classification", "Regression has no probabilities.")
        return np.asarray(jnp.exp(log_probabilities(class_logits(self._outputs(features)), task)))

    def predict(self, features: Any, as_labels: bool = False) -> np.ndarray:
        """Class numbers `[rows]`, or for regression values in the target's shape and units.

        `features` is an array `[rows, ...]` or a dict like a split. If the data came from a file,
        it may also be raw: a DataFrame, or a list of texts or series. `as_labels` gives the classes
        in the data set's own spelling.
        """
        task, classes, _ = self._task()
        if task.kind == "regression":
            return target_values(self._outputs(features), task)
        numbers = np.asarray(class_logits(self._outputs(features))).argmax(-1)
        return np.array(classes)[numbers] if as_labels and classes else numbers
