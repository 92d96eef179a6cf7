"""Supervised training on top of a pre-trained encoder."""

import functools
import math
import os
from typing import Any

import numpy as np

from trainalgo.data import Dataset
from trainalgo.data.lazy_rows import select

from .encoders import STANDARDIZATION, EncoderWithHead, Pretrained
from .engine.adapters.sequence_inputs import NAMES
from .engine.errors import require
from .engine.options import Group
from .engine.step.masks import is_frozen
from .engine.step.optimizers import is_opaque
from .engine.step.trees import Batch, named_leaves
from .pretext.base import PretextTrainingAlgo
from .pretrained.embedding import EncodedSplits, cached_blocks, embed_block, weights_tag
from .pretrained.encoder import PretrainedEncoder, pretrained_in
from .runs.run_info import LINEAR_HEAD
from .runs.trained_run import TrainedRun, load_run
from .runs.warm_start.sources import same_encoding
from .supervised import SupervisedTraining
from .tasks import targets

AUGMENTATIONS = ("random_crop", "random_flip", "mixup", "views")
STANDARDIZED_ROWS = 128
# Were every input centred, the bias alone would have to learn that a class is rare, and it is too
# slow for that. With this much left in each, all the weights share the work.
SHARED_OFFSET = 0.25
FULL_RATE, HEAD_FACTOR = 5e-5, 20.0  # published weights forget at the rate that a new head needs


def pretrained_for(source: Any, dataset: Dataset) -> Pretrained:
    """The encoder of a pretext algorithm, a loaded run or a run directory, if it suits the data."""
    if isinstance(source, Pretrained):
        return source
    if encoder := pretrained_in(source):
        require(not encoder.outputs, "This algorithm adds the head itself; leave out outputs=.")
        return Pretrained(source, None, None)
    if isinstance(source, str | os.PathLike):
        source = load_run(source)
    require(
        isinstance(source, PretextTrainingAlgo | TrainedRun),
        "The encoder must come from load_pretrained, a pretext algorithm that has run, its run "
        f"directory, or load_run; got {source!r:.80}. To train a model from scratch, use "
        "SupervisedTraining.",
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
            Or what `load_pretrained` returns, perhaps inside a `LoRA`. Without one, its `groups()`
            train at a default rate of 0.00005, and the head at 20 times that.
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
        head = {"outputs": output_count(data, kind), "frozen": self._frozen}
        head |= {"published": True} if pretrained_in(model) else {}
        whole = EncoderWithHead(source.encoder, **head)  # type: ignore[arg-type]
        is_full = isinstance(model, PretrainedEncoder) and not self._frozen
        if is_full and len(args) < 2 and not is_opaque(kwargs.get("optimizer")):
            kwargs = {"learning_rate": FULL_RATE, "groups": full_groups(model)} | kwargs
        super().__init__(logdir, dataset, batch_size, whole, *args, **kwargs)
        self.run_records[LINEAR_HEAD] = head
        if source.params is not None and not self.weights_given:
            self.params = self.params | {"encoder": source.params}
            self.state = {name: {"encoder": tree} for name, tree in source.state.items()}
        elif whole.published and not self.weights_given:
            self._standardize()

    def _encoder_variables(self) -> dict[str, Any]:
        trees = {"params": self.params, **self.state}
        return {name: tree["encoder"] for name, tree in trees.items() if "encoder" in tree}

    def _cached_embeddings(self, rows: Batch) -> Any:
        """`[rows, width]`, from the encoder as it is now."""
        body, variables = self.model.body, self._encoder_variables()
        inputs = {"features": rows["features"], **self.sequence_inputs(rows)}
        encode = functools.partial(embed_block, body, variables)
        return cached_blocks(encode, inputs, weights_tag(body, variables))

    def _standardize(self) -> None:
        """Sets what the head takes off the embeddings and divides them by, from training rows."""
        sample = self.as_dataset().split("train").sample
        count = len(sample["features"])
        rows = np.random.default_rng(0).permutation(count)[:STANDARDIZED_ROWS]
        some = {name: select(array, np.sort(rows)) for name, array in sample.items()}
        embeddings = np.asarray(self._cached_embeddings(some), float)
        scale = embeddings.var(0).mean() ** 0.5 or 1.0
        origin = embeddings.mean(0) - SHARED_OFFSET * scale
        fitted = {"origin": origin.astype(np.float32), "scale": np.float32(scale)}
        self.state = self.state | {STANDARDIZATION: fitted}

    def embed(self, features: Any) -> np.ndarray:
        """The encoder's output `[rows, width]`, for what `predict` would take."""
        return self._checked_infer(features, self._recorded_task(), method="embed")


def full_groups(encoder: PretrainedEncoder, **decay: float) -> list[Group]:
    """For `FineTuning` of all of `encoder`: its layers' groups, and a faster one for the head."""
    return [*encoder.groups(**decay), Group("head", rate_factor=HEAD_FACTOR)]


class LinearProbe(FineTuning):
    """Trains the head alone. The encoder's weights and statistics are frozen; its dropout is off.

    It takes the arguments of `FineTuning`. The default learning rate is 0.01. An encoder from
    `load_pretrained` sees each row only once, and its embeddings are cached on disk, unless the
    rows are augmented or streamed.
    """

    _frozen = True
    _embeddings: EncodedSplits | None = None

    def __init__(
        self, logdir: Any, dataset: Any, batch_size: int, model: Any, *args: Any, **kwargs: Any
    ) -> None:
        if len(args) < 2 and not is_opaque(kwargs.get("optimizer")):
            kwargs.setdefault("learning_rate", 1e-2)
        super().__init__(logdir, dataset, batch_size, model, *args, **kwargs)
        self.groups = (Group(_in_encoder, frozen=True, name="encoder"), *self.groups)
        if self.model.published:
            self._embeddings = EncodedSplits()

    def fed_split(self, name: str) -> Batch:
        split, known = super().fed_split(name), self._embeddings
        if known is None or not self._embeddings_stay(name):
            return split
        encode = functools.partial(self._cached_embeddings, split)
        embeddings = known.get(name, split["features"], self._encoder_variables(), encode)
        return {key: split[key] for key in split if key not in NAMES} | {"features": embeddings}

    def _embeddings_stay(self, split: str) -> bool:
        is_augmented = split == "train" and any(getattr(self, name) for name in AUGMENTATIONS)
        paths = filter(_in_encoder, named_leaves(self.params))
        return (
            self.as_dataset().split(split).seekable
            and not is_augmented
            and self.length_buckets == 1
            and all(is_frozen(self.groups, path) for path in paths)
        )


def _in_encoder(path: str) -> bool:
    return path.startswith("encoder/")
