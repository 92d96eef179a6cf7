"""Classification and regression."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainalgo.algos import scores, targets
from trainalgo.algos.augmentation import crop_and_flip
from trainalgo.algos.base import TrainingAlgo
from trainalgo.algos.engine.adapters import LOSSES, REPORTED
from trainalgo.algos.engine.errors import listed, require
from trainalgo.algos.engine.masks import decay_mask
from trainalgo.algos.engine.metrics import Collected, Mean, Total, Variance
from trainalgo.algos.engine.options import check_amount, check_choice, check_count
from trainalgo.algos.engine.own_data import data_of
from trainalgo.algos.engine.sequence_inputs import sequence_inputs
from trainalgo.algos.engine.state import Aux, Context
from trainalgo.algos.engine.trees import Batch, Tree, keep, named_leaves
from trainalgo.algos.predictions import (
    MEMORY_KEY,
    Predicting,
    Preprocessing,
    Task,
    check_tokens,
    class_logits,
    log_probabilities,
)
from trainalgo.data.lazy_rows import lazily
from trainalgo.data.streams import sample_of

TaskName = Literal["auto", "classification", "regression"]
# Beyond this, a confusion matrix and a curve per class cost more than the rest of evaluation.
MOST_DETAILED_CLASSES = 100


class SupervisedTraining(TrainingAlgo, Predicting):
    """Cross-entropy or squared error between the model's output and `target`.

    Anything that the model sows into its "losses" collection is added to the loss, and the mean
    and variance of what it sows into "reported" become metrics. If it has arguments called
    `lengths`, `timesteps`, `padding_mask` or `segments`, it gets those entries of the batch.

    Args:
        *args, **kwargs: as for `TrainingAlgo`.
        task: "auto" classifies integer `[rows]` and one-hot or soft `[rows, classes]` targets,
            and regresses on others.
        label_smoothing: the share of each label that is spread evenly over the classes.
        class_weights: a weight per class, as a list or a dict by label, or "balanced".
        mixup: the a of the Beta(a, a) share with which each batch is blended with its reverse.
        random_crop: in training, shifts each image by up to this share of its height and width.
        random_flip: in training, mirrors half of the images from left to right.
        top_k: with more classes than this, "top_k_accuracy" is reported too.
        sigmoid: score each class against the rest, summed over the classes, in place of a softmax.
        l2_penalty: adds half this times the squares of the weights that decay could reach.
        auxiliary_weight: multiplies the model's own losses.
        standardize_target: regress on the target scaled to zero mean and unit variance.
            Metrics and `predict` stay in the target's units.
    """

    traced_settings = ("label_smoothing", "auxiliary_weight")

    def __init__(
        self,
        *args: Any,
        task: TaskName = "auto",
        label_smoothing: float = 0.0,
        class_weights: Any = None,
        mixup: float = 0.0,
        random_crop: float = 0.0,
        random_flip: bool = False,
        top_k: int = 5,
        sigmoid: bool = False,
        l2_penalty: float = 0.0,
        auxiliary_weight: float = 1.0,
        standardize_target: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.task, self.standardize_target, self.top_k = task, standardize_target, top_k
        self.label_smoothing, self.class_weights, self.mixup = label_smoothing, class_weights, mixup
        self.auxiliary_weight, self.sigmoid, self.l2_penalty = auxiliary_weight, sigmoid, l2_penalty
        self.random_crop, self.random_flip = random_crop, random_flip
        self._traced: tuple[Any, Any, Any] = (None, None, None)  # model, data and output shape
        self.memory[MEMORY_KEY] = vars(self._checked_task())

    def _checked_task(self) -> Task:
        check_choice("task", self.task, TaskName)
        check_amount("label_smoothing", self.label_smoothing, below=1)
        check_amount("mixup", self.mixup)
        check_count("top_k", self.top_k)
        data = data_of(self)
        task = targets.infer_task(data, self.task, self.standardize_target)
        check_amount("l2_penalty", self.l2_penalty)
        train = sample_of(data["train"])
        features, named = train["features"], self._sequence_inputs(train)
        require(
            not (self.mixup and named),
            f"mixup cannot blend rows that have their own {listed(named)}. Set it to 0.",
        )
        require(
            not self.mixup or features.dtype.kind == "f",
            f"mixup blends features, so they must be floats, not {features.dtype}.",
        )
        check_amount("random_crop", self.random_crop, below=1)
        require(
            not (self.random_crop or self.random_flip) or (features.ndim in (3, 4) and not named),
            "random_crop and random_flip are for images [rows, height, width, channels], but the "
            f"features are {'sequences' if named else features.shape}. Leave them off.",
        )
        require(
            not (self.random_crop or self.random_flip) or len(task.target_shape) < 2,
            "random_crop and random_flip would move an image away from its target of shape "
            f"{task.target_shape}. Leave them off.",
        )
        require(
            task.kind == "classification"
            or not (self.label_smoothing or self.sigmoid or self.class_weights is not None),
            "label_smoothing, sigmoid and class_weights are for classification, not regression.",
        )
        if self._traced[0] is not self.model or self._traced[1] is not data:
            for name, split in data.splits.items():
                check_tokens(self.model, lazily(sample_of(split)["features"]), f"{name} features")
            arguments = (self.params, self.state, self.context(False), jnp.asarray(features[:2]))
            first: Any = {name: jnp.asarray(array[:2]) for name, array in named.items()}
            shape = jax.eval_shape(lambda *args: self.apply(*args, **first)[0], *arguments)
            self._traced = (self.model, data, shape)
        output = self._traced[2]
        targets.check_fit(data, task, output)
        if self.class_weights is not None:
            self._weights(max(math.prod(output.shape[1:]), 2))
        # With one logit, the softmax over it and zero is the sigmoid already.
        sigmoid = bool(self.sigmoid) and math.prod(output.shape[1:]) > 1
        columns = data._frame_columns.get("features", ())
        return replace(task, sigmoid=sigmoid, inputs=tuple(named), columns=columns)

    def _check_streamed(self, split: str, rows: Batch) -> None:
        """What `_checked_task` could only look for in the first rows of a stream."""
        check_tokens(self.model, rows["features"], f"{split} features")
        if "target" in rows and self.memory[MEMORY_KEY]["kind"] == "classification":
            width = math.prod(self._traced[2].shape[1:])
            targets.check_targets(split, rows["target"], width, "a later part of ")

    def _sequence_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return sequence_inputs(self.model, batch)

    def _task(self) -> tuple[Task, tuple[str, ...] | None, Preprocessing | None]:
        data = data_of(self)
        return Task(**self.memory[MEMORY_KEY]), data.classes, data.preprocessing

    def _weights(self, classes: int) -> np.ndarray:
        return targets.class_weights(data_of(self), self.class_weights, classes)

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        task, features = Task(**self.memory[MEMORY_KEY]), batch["features"]
        if ctx.training and (self.random_crop or self.random_flip):
            features = crop_and_flip(
                ctx.rng("crop_and_flip"), features, self.random_crop, self.random_flip
            )
        share = None
        if self.mixup and ctx.training:
            share = jax.random.beta(ctx.rng("mixup"), self.mixup, self.mixup)

        def mixed(rows: jax.Array, score: Any = lambda rows: rows) -> jax.Array:
            if share is None:
                return score(rows)
            return share * score(rows) + (1 - share) * score(rows[::-1])

        outputs, state = self.apply(
            params, state, ctx, mixed(features), **self._sequence_inputs(batch)
        )
        if task.kind == "regression":
            loss, weight, metrics = self._regress(task, outputs, mixed(batch["target"]))
        else:
            logits = class_logits(outputs)
            loss, weight, metrics = self._classify(
                task, logits, batch["target"], mixed, ctx.training
            )
        if own := jax.tree.leaves(state.get(LOSSES)):
            auxiliary = sum(jnp.mean(value) for value in own)
            metrics["auxiliary_loss"] = Mean(auxiliary, len(features))
            loss += self.auxiliary_weight * auxiliary
        if self.l2_penalty:
            weights = jax.tree.leaves(keep(params, decay_mask(params, self.weight_decay_mask)))
            loss += self.l2_penalty / 2 * sum(jnp.square(abs(leaf)).sum() for leaf in weights)
        for path, values in named_leaves(state.get(REPORTED, {})).items():
            name = path.removesuffix("/0").replace("/", "_")  # sowing makes tuples
            metrics |= {name: Mean(values), f"{name}_variance": Variance(values)}
        return loss, Aux(state, metrics, weight)

    def _classify(
        self, task: Task, logits: jax.Array, target: jax.Array, mixed: Any, training: bool
    ) -> tuple[jax.Array, Any, dict[str, Any]]:
        """`logits`: `[batch, classes]`. `target`: `[batch]`, or `[batch, classes]`."""
        classes = logits.shape[1]
        if target.size == len(target):
            labels = target.ravel().astype(jnp.int32)
            truth = jax.nn.one_hot(labels, classes)
        else:
            labels, truth = target.argmax(-1), target.astype(jnp.float32)
        log_shares = log_probabilities(logits, task)
        smooth = (1 - self.label_smoothing) * mixed(truth) + self.label_smoothing / classes
        if task.sigmoid:
            terms = optax.sigmoid_binary_cross_entropy(logits, smooth)
        else:
            terms = -smooth * log_shares
        if self.class_weights is None:
            loss, weight = terms.sum(-1).mean(), None
        else:
            weights = self._weights(classes)
            by_row = (mixed(truth) * weights).sum(-1, keepdims=True)
            weight = by_row.sum()
            loss = (terms * (by_row if task.sigmoid else weights)).sum() / weight

        predicted = logits.argmax(-1)
        metrics: dict[str, Any] = {"accuracy": mixed(labels, lambda rows: rows == predicted)}
        if training:
            return loss, weight, metrics
        if classes > self.top_k:
            best = jax.lax.top_k(logits, self.top_k)[1]
            metrics[f"top_{self.top_k}_accuracy"] = (best == labels[:, None]).any(-1)
        if classes <= MOST_DETAILED_CLASSES:
            metrics["confusion_matrix"] = Total(
                jnp.zeros((classes, classes)).at[labels, predicted].add(1)
            )
            metrics["roc_auc"] = Collected(scores.roc_auc, (log_shares, labels))
            metrics["pr_auc"] = Collected(scores.pr_auc, (log_shares, labels))
        return loss, weight, metrics

    def _regress(
        self, task: Task, outputs: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, None, dict[str, Any]]:
        predictions = outputs.reshape(target.shape) * task.spread + task.center
        errors = predictions - target
        pairs = tuple(x.reshape(len(x), -1) for x in (predictions, target))
        metrics = {
            "mae": abs(errors),
            "rmse": Mean(errors**2, finish=math.sqrt),
            "r2": Collected(scores.r2, pairs),
        }
        return jnp.square(errors / task.spread).mean(), None, metrics

    def run(self) -> tuple[Tree, Tree]:
        self.memory[MEMORY_KEY] = vars(self._checked_task())
        return self.fit()
