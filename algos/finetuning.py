"""Supervised training on top of a pre-trained encoder."""

import math
import os
from typing import Any

import numpy as np

from trainalgo.data import Dataset

from .encoders import EncoderWithHead, Pretrained
from .engine.errors import require
from .engine.options import Group
from .engine.step.optimizers import is_opaque
from .pretext.base import PretextTrainingAlgo
from .runs.run_info import LINEAR_HEAD
from .runs.trained_run import TrainedRun, load_run
from .runs.warm_start.sources import same_encoding
from .supervised import SupervisedTraining
from .tasks import targets


def pretrained_for(source: Any, dataset: Dataset) -> Pretrained:
    """The encoder of a pretext algorithm, a loaded run or a run directory, if it suits the data."""
    if isinstance(source, Pretrained):
        return source
    if isinstance(source, str | os.PathLike):
        source = load_run(source)
    require(
        isinstance(source, PretextTrainingAlgo | TrainedRun),
        "The encoder must come from a pretext algorithm that has run, its run directory, or "
        f"load_run; got {source!r:.80}. To train a model from scratch, use SupervisedTraining.",
    )
    if isinstance(source, TrainedRun):
        source = source.pretext_run()
        assert source.info.pretext is not None
        shape, preprocessing = source.info.pretext.feature_shape, source.preprocessing
    else:
        earlier = source.as_dataset()
        shape, preprocessing = earlier["train"]["features"].shape[1:], earlier.preprocessing
    given = dataset["train"]["features"].shape[1:]
    # Padded sequences may differ in length, which is their first axis.
    free = int("lengths" in dataset["train"] or "padding_mask" in dataset["train"])
    fits = len(given) == len(shape) and given[free:] == tuple(shape)[free:]
    require(
        fits or preprocessing,
        f"The encoder was trained on features of shape {tuple(shape)}, and these have {given}.",
    )
    require(
        fits and same_encoding(preprocessing, dataset.preprocessing),
        "The encoder was trained on data that was encoded in another way. Load this one with "
        "preprocessing=load_run(logdir).preprocessing.",
    )
    if isinstance(source, PretextTrainingAlgo):
        require(
            source.step or source.weights_given or source.steps == 0,
            "The encoder has its random initial weights. To pre-train it, call its run() first; "
            "for a random encoder as a baseline, construct it with steps=0.",
        )
    return Pretrained.within(source.model, source.params, source.state)


def output_count(dataset: Dataset, kind: str) -> int:
    """The width of the head that the targets call for."""
    target = dataset.split("train").sample["target"]
    if kind == "regression" or target.size != len(target):
        return math.prod(target.shape[1:])
    if dataset.classes:
        return len(dataset.classes)
    fix = "Say how many classes there are, as with Dataset(..., classes=range(10))."
    labels = [dataset.split(name).targets(fix) for name in dataset if "target" in dataset[name]]
    return max(2, *(int(np.nan_to_num(some).max()) + 1 for some in labels))


class FineTuning(SupervisedTraining):
    """Trains a copy of a pre-trained encoder together with a new linear head.

    Args:
        model: a pretext algorithm that has run, its run directory, or what `load_run` made of it.
        *args, **kwargs: as for `SupervisedTraining`. A regression target is standardised.
    """

    _frozen = False

    def __init__(
        self, logdir: Any, dataset: Any, batch_size: int, model: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.dataset = dataset
        data = self.as_dataset()
        kind = targets.infer_task(data, kwargs.get("task", "auto"), False).kind
        kwargs.setdefault("standardize_target", kind == "regression")
        source = pretrained_for(model, data)
        whole = EncoderWithHead(source.encoder, output_count(data, kind), self._frozen)
        super().__init__(logdir, dataset, batch_size, whole, *args, **kwargs)
        self.run_records[LINEAR_HEAD] = {"outputs": whole.outputs, "frozen": whole.frozen}
        if source.params is not None and not self.weights_given:
            self.params = self.params | {"encoder": source.params}
            self.state = {name: {"encoder": tree} for name, tree in source.state.items()}


class LinearProbe(FineTuning):
    """Trains the head alone. The encoder's weights and statistics are frozen; its dropout is off.

    It takes the arguments of `FineTuning`. The default learning rate is 0.01.
    """

    _frozen = True

    def __init__(
        self, logdir: Any, dataset: Any, batch_size: int, model: Any, *args: Any, **kwargs: Any
    ) -> None:
        if len(args) < 2 and not is_opaque(kwargs.get("optimizer")):
            kwargs.setdefault("learning_rate", 1e-2)
        super().__init__(logdir, dataset, batch_size, model, *args, **kwargs)
        self.groups = (Group(_in_encoder, frozen=True, name="encoder"), *self.groups)


def _in_encoder(path: str) -> bool:
    return path.startswith("encoder/")
