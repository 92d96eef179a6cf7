"""`Predictor`: from a user's rows to predictions or embeddings, for live and loaded runs alike."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..encoders import require_embedding
from ..engine.adapters.sequence_inputs import sequence_inputs
from ..engine.errors import listed, require
from ..engine.step.trees import Batch, Tree
from ..tasks.inputs import check_tokens, checked_inputs
from ..tasks.task import Task, class_logits
from .run_info import PretextRecord, RunInfo


@dataclass(frozen=True)
class Predictor:
    """Checks and encodes rows as in training, applies the model, and decodes its outputs.

    Attributes:
        outputs: the model's outputs for checked arrays `[rows, ...]`, given by name.
    """

    model: Any
    info: RunInfo
    outputs: Callable[[Batch], Tree]

    @property
    def task(self) -> Task:
        return self.info.require_task()

    def decoded(self, features: Any) -> np.ndarray:
        """Probabilities `[rows, classes]`, or for regression values in the target's units."""
        return np.asarray(self.task.decode(self._task_outputs(features)))

    def class_numbers(self, features: Any) -> np.ndarray:
        """The likeliest classes `[rows]`. The logits hold the effect of any class weights."""
        return np.asarray(class_logits(self._task_outputs(features))).argmax(-1)

    def embed(self, features: Any) -> np.ndarray:
        """A pretext run's embeddings `[rows, width]`."""
        assert self.info.pretext is not None
        return require_embedding(self.outputs(self._inputs(features, self.info.pretext)))

    def _task_outputs(self, features: Any) -> np.ndarray:
        inputs = self._inputs(features, self.task)
        check_tokens(self.model, inputs["features"])
        return self.outputs(inputs)

    def _inputs(self, features: Any, trained: Task | PretextRecord) -> Batch:
        shape = tuple(trained.feature_shape)
        inputs = checked_inputs(features, shape, self.info.preprocessing, trained.columns)
        missing = [name for name in trained.inputs if name not in inputs]
        require(
            not missing,
            f"The model was trained with {listed(missing)}, and these rows have none, so any "
            "padding would count as data. Pass a dict with 'features' and those, such as a split. "
            "Rows without padding have their full length as 'lengths'.",
        )
        return inputs


class Predicting(abc.ABC):
    """The public `predict` and `predict_proba` of a supervised algorithm and of a loaded run."""

    model: Any

    @abc.abstractmethod
    def infer(self, *inputs: Any, method: str = "__call__", **named: Any) -> Any: ...

    @abc.abstractmethod
    def _run_info(self) -> RunInfo: ...

    def _make_predictor(self) -> Predictor:
        def outputs(inputs: Batch) -> Tree:
            return self.infer(inputs["features"], **sequence_inputs(self.model, inputs))

        return Predictor(self.model, self._run_info(), outputs)

    def predict_proba(self, features: Any) -> np.ndarray:
        """Class probabilities `[rows, classes]`, for the same inputs as `predict`.

        Class weights are undone, so these are the classes' real chances. `predict` keeps them.
        """
        predictor = self._make_predictor()
        require(predictor.task.kind == "classification", "Regression has no probabilities.")
        return predictor.decoded(features)

    def predict(self, features: Any, as_labels: bool = False) -> np.ndarray:
        """Class numbers `[rows]`, or for regression values in the target's shape and units.

        `features` is an array `[rows, ...]` or a dict like a split. If the data came from a file,
        it may also be raw: a DataFrame, or a list of texts or series. `as_labels` gives the classes
        in the data set's own spelling.
        """
        predictor = self._make_predictor()
        if predictor.task.kind == "regression":
            return predictor.decoded(features)
        numbers, classes = predictor.class_numbers(features), predictor.info.classes
        return np.array(classes)[numbers] if as_labels and classes else numbers
