"""Classification, with one class or several labels a row, and regression."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainalgo.data import DataError
from trainalgo.data.array_checks import has_nan
from trainalgo.data.loaders.whole import WholeBatches
from trainalgo.data.nesting import nested

from .base import TrainingAlgo
from .engine.adapters.sequence_inputs import sequence_inputs
from .engine.errors import listed, require
from .engine.options import check_amount, check_choice, check_count
from .engine.step.masks import decay_mask
from .engine.step.metrics import Mean, Total, Variance
from .engine.step.random_bits import symmetric_beta
from .engine.step.state import LOSSES, REPORTED, Aux, Context
from .engine.step.trees import Batch, Tree, detached, keep, named_leaves
from .engine.tracing.snapshots import Opaque
from .runs.predictor import Predictor
from .runs.run_info import TASK
from .tasks import scores, targets
from .tasks.row_weights import LABELLED, RowWeights, without_missing
from .tasks.task import Task, class_logits
from .views.drawing import Views, check_views, draw, in_turn
from .views.images import ImageViews, crop_and_flip
from .views.series import SeriesViews

TaskName = Literal["auto", "classification", "regression", "multilabel"]
# With more classes, a confusion matrix and a curve per class cost more than all other metrics.
MOST_DETAILED_CLASSES = 100


class _OutputCache(Opaque):
    """Caches the shape of `model`'s output on `data`. `Opaque` keeps it out of the run's state."""

    model: Any = None
    data: Any = None
    output: Any = None

    @property
    def width(self) -> int:
        return math.prod(self.output.shape[1:])


class SupervisedTraining(TrainingAlgo, Predictor):
    """Cross-entropy or squared error between the model's output and `target`.

    Anything that the model sows into its "losses" collection is added to the loss, and the mean
    and variance of what it sows into "reported" become metrics. If it has arguments called
    `lengths`, `timesteps`, `padding_mask` or `segments`, it gets those entries of the batch. An
    entry `sample_weight` `[rows]` weights the loss and the metrics, which leave out any target that
    is NaN. `features` may be a dict, for a model that takes one.

    Args:
        *args, **kwargs: as for `TrainingAlgo`.
        task: "auto" classifies integer `[rows]` and one-hot or soft `[rows, classes]` targets,
            and regresses on others. "multilabel" takes 0 or 1 in `[rows, labels]`, and gives each
            label a probability of its own. A table that `load_dataset` read says which it is.
        label_smoothing: the share of each label that is spread evenly over the classes.
        class_weights: a weight per class, as a list or a dict by label, or "balanced". They
            move `predict`, and are undone in `predict_proba`.
        mixup: the a of the Beta(a, a) share with which each batch is blended with its reverse.
        random_crop: in training, shifts each image by up to this share of its height and width.
        random_flip: in training, mirrors half of the images from left to right.
        views: in training, a function `(key, batch)` that changes each batch, such as
            `ImageViews()` or `SeriesViews()`.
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
        views: Views | None = None,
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
        self.random_crop, self.random_flip, self.views = random_crop, random_flip, views
        self._output_cache = _OutputCache()
        self.run_records[TASK] = self._checked_task().record()

    def _checked_task(self) -> Task:
        """Checks the settings, the model and the data against each other."""
        check_choice("task", self.task, TaskName)
        check_amount("label_smoothing", self.label_smoothing, below=1)
        check_amount("mixup", self.mixup)
        check_count("top_k", self.top_k)
        data = self.as_dataset()
        task = targets.infer_task(data, self.task, self.standardize_target)
        check_amount("l2_penalty", self.l2_penalty)
        train = nested(data.split("train").sample)
        features, named = train["features"], self.sequence_inputs(train)
        self._check_augmentation(task, features, named)
        require(
            task.kind != "regression"
            or not (self.label_smoothing or self.sigmoid or self.class_weights is not None),
            "label_smoothing, sigmoid and class_weights are for classification, not regression.",
        )
        require(
            task.kind != "multilabel" or self.class_weights is None,
            "class_weights are for one class a row. With several labels, leave them out, and "
            "choose a threshold for the probabilities.",
        )
        cache, splits = self._output_cache, {name: data.split(name) for name in data}
        if cache.model is not self.model or cache.data is not data:
            for name, split in splits.items():
                tokens = split.sample.get("features")
                targets.check_tokens(self.model, tokens, f"{name} features")
            if isinstance(whole := data["train"], WholeBatches):
                some, first = jax.tree.map(jnp.asarray, (whole.first.tree["features"], named))
            else:
                some, first = jax.device_put(jax.tree.map(lambda a: a[:2], (features, named)))
            arguments = (self.params, self.state, self.context(False), some)
            cache.output = jax.eval_shape(lambda *args: self.apply(*args, **first)[0], *arguments)
            cache.model, cache.data = self.model, data
        targets.check_fit(data, task, cache.output)
        for name, split in splits.items():
            if type(self)._loss is SupervisedTraining._loss:  # another loss may read any key
                targets.check_weight_name(name, split)
            if (weights := split.sample.get(targets.SAMPLE_WEIGHT)) is not None:
                targets.check_sample_weights(name, weights, whole=split.seekable)
        return replace(
            task,
            # A single logit is paired with zero, and their softmax is already its sigmoid.
            sigmoid=bool(self.sigmoid) and cache.width > 1,
            inputs=tuple(named),
            columns=data.feature_names,
            class_weights=self._recorded_weights(),
        )

    def _check_augmentation(self, task: Task, features: Any, named: Batch) -> None:
        check_views("views", self.views)
        views = in_turn(self.views)
        require(len(views) == 1, "Supervised training draws one view of a row; pass one, no list.")
        moves = any(isinstance(view, ImageViews | SeriesViews) for view in views)
        require(
            not (moves and (task.feature_parts or len(task.target_shape) > 1)),
            "The built-in views need one array as 'features', and would move it away from a target "
            "for each pixel or step. Write a view that changes the batch as a whole.",
        )
        if task.feature_parts:
            require(
                not (self.mixup or self.random_crop or self.random_flip),
                "mixup, random_crop and random_flip need one array as 'features', and this is a "
                "dict. Leave them off.",
            )
            return
        require(
            not (self.mixup and named),
            f"mixup cannot blend rows that have their own {listed(named)}. Set it to 0.",
        )
        require(
            not self.mixup or features.dtype.kind == "f",
            f"mixup blends features, so they must be floats, not {features.dtype}.",
        )
        check_amount("random_crop", self.random_crop, below=1)
        if self.random_crop or self.random_flip:
            require(
                features.ndim in (3, 4) and not named,
                "random_crop and random_flip are for images [rows, height, width, channels], but "
                f"the features are {'sequences' if named else features.shape}. Leave them off.",
            )
            require(
                len(task.target_shape) < 2,
                "random_crop and random_flip would move an image away from its target of shape "
                f"{task.target_shape}. Leave them off.",
            )

    def fed_split(self, name: str) -> Batch:
        data = self.as_dataset()
        if TASK in self.run_records and targets.lacks_labels(data, name):  # of a new `dataset` too
            self.run_records[TASK] = replace(self._recorded_task(), missing_labels=True).record()
        return targets.with_remainder(data, name)

    def check_streamed(self, split: str, rows: Batch) -> None:
        """Checks the tokens, weights and labels in later rows of a streamed split."""
        if TASK not in self.run_records:  # still constructing; `_checked_task` checks these rows
            return
        targets.check_tokens(self.model, rows["features"], f"{split} features")
        self._check_labelled(f"split {split!r}", rows)
        if targets.SAMPLE_WEIGHT in rows:
            targets.check_sample_weights(split, rows[targets.SAMPLE_WEIGHT], whole=False)
        if "target" in rows and self._recorded_task().kind == "multilabel":
            targets.check_labels(split, rows["target"], self._output_cache.width)
        if "target" in rows and self._recorded_task().kind == "classification":
            within = "a later part of " * (split in self.as_dataset())
            targets.check_targets(split, rows["target"], self._output_cache.width, within)

    def _check_labelled(self, where: str, rows: Batch) -> None:
        if (
            "target" in rows
            and not self._recorded_task().missing_labels
            and has_nan(rows["target"])
        ):
            raise DataError(
                f"'target' of {where} has NaN, but the loss was built for data without missing "
                "labels. Drop those rows, or let the Dataset show one: in any split of arrays, or "
                "in the first 2,048 rows of a stream."
            )

    def train_step(self, batch: Tree) -> dict[str, jax.Array]:
        # A NaN class number would count as class 0. In regression, it makes the step non-finite.
        is_labelled = isinstance(batch, Mapping) and "target" in batch
        if is_labelled and self._recorded_task().kind == "classification":
            target = batch["target"]
            if not isinstance(target, jax.Array) or jnp.issubdtype(target.dtype, jnp.floating):
                self._check_labelled("the batch", {"target": np.asarray(detached(target))})
        return super().train_step(batch)

    def sequence_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return sequence_inputs(self.model, batch)

    def _recorded_task(self) -> Task:
        return Task(**self.run_records[TASK])

    def _weights(self, classes: int) -> np.ndarray:
        return targets.class_weights(self.as_dataset(), self.class_weights, classes)

    def _recorded_weights(self) -> tuple[float, ...] | None:
        if self.class_weights is None:
            return None
        return tuple(self._weights(max(self._output_cache.width, 2)).tolist())

    def train_epoch(self) -> dict[str, Any]:
        # `run` may change `class_weights` between epochs, and `predict_proba` must undo the latest.
        task = replace(self._recorded_task(), class_weights=self._recorded_weights())
        self.run_records[TASK] = task.record()
        return super().train_epoch()

    def _loss(self, params: Tree, state: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, Aux]:
        if ctx.training and self.views:
            batch = draw(self.views, ctx.rng("views"), batch)
        task, features = self._recorded_task(), batch["features"]
        if ctx.training and (self.random_crop or self.random_flip):
            key = ctx.rng("crop_and_flip")
            features = crop_and_flip(key, features, self.random_crop, self.random_flip)
        share = None
        if self.mixup and ctx.training:
            share = symmetric_beta(ctx.rng("mixup"), self.mixup)

        scored, given = batch, batch.get(targets.SAMPLE_WEIGHT)
        if task.missing_labels:
            scored, given = without_missing(task, batch)
        rows = RowWeights(share, given)
        outputs, state = self._outputs(params, state, ctx, rows.mixed(features), batch)
        loss, weight, metrics = self._score(task, outputs, scored, rows, ctx.training)
        if own := jax.tree.leaves(state.get(LOSSES)):
            auxiliary = sum(jnp.mean(value) for value in own)
            metrics["auxiliary_loss"] = Mean(auxiliary, len(batch["target"]))
            loss += self.auxiliary_weight * auxiliary
        if self.l2_penalty:
            weights = jax.tree.leaves(keep(params, decay_mask(params, self.weight_decay_mask)))
            loss += self.l2_penalty / 2 * sum(jnp.square(abs(leaf)).sum() for leaf in weights)
        for path, values in named_leaves(state.get(REPORTED, {})).items():
            name = path.removesuffix("/0").replace("/", "_")  # `sow` stores a tuple
            require(name not in metrics, f"The model reports {name!r}, which is taken. Rename it.")
            metrics |= {name: Mean(values), f"{name}_variance": Variance(values)}
        # The targets are counted, since the features of a whole batch may be a graph's nodes.
        return loss, Aux(state, metrics, len(batch["target"]) if weight is None else weight)

    def _outputs(
        self, params: Tree, state: Tree, ctx: Context, features: Any, batch: Batch
    ) -> tuple[jax.Array, Tree]:
        return self.apply(params, state, ctx, features, **self.sequence_inputs(batch))

    def _score(
        self, task: Task, outputs: jax.Array, batch: Batch, rows: RowWeights, training: bool
    ) -> tuple[jax.Array, Any, dict[str, Any]]:
        """The loss, its weight and the metrics."""
        by_kind = {"regression": self._regress, "multilabel": self._label}
        return by_kind.get(task.kind, self._classify)(task, outputs, batch, rows, training)

    def _weighted_mean(
        self, total: jax.Array, weights: jax.Array, by_class: np.ndarray | None, training: bool
    ) -> tuple[jax.Array, Any]:
        """The loss and its `Aux.weight`, from a weighted sum over rows of `weights` `[batch]`."""
        # Of whole batches only the first is at hand, which is too little to tell a mean weight.
        if not training or isinstance(self.as_dataset()["train"], WholeBatches):
            return total / weights.sum(), weights.sum()
        # Training divides by the split's mean weight: the batch's own sum would mute a heavy row.
        mean_weight = targets.mean_weight(self.as_dataset().split("train"), by_class)
        return total / (len(weights) * mean_weight), None

    def _smoothing(self, training: bool) -> Any:
        return self.label_smoothing

    def _classify(
        self, task: Task, outputs: jax.Array, batch: Batch, rows: RowWeights, training: bool
    ) -> tuple[jax.Array, Any, dict[str, Any]]:
        """The target is `[batch]` or `[batch, classes]`."""
        logits, target = class_logits(outputs), batch["target"]
        classes = logits.shape[1]
        if target.size == len(target):
            labels = target.ravel().astype(jnp.int32)
            truth = jax.nn.one_hot(labels, classes)
        else:
            labels, truth = target.argmax(-1), target.astype(jnp.float32)
        log_shares = replace(task, class_weights=None).log_probabilities(logits)
        smoothing = self._smoothing(training)
        smooth = (1 - smoothing) * rows.labels(truth) + smoothing / classes
        if task.sigmoid:
            terms = optax.sigmoid_binary_cross_entropy(logits, smooth)
        else:
            terms = -smooth * log_shares
        if self.class_weights is None and rows.given is None:
            loss, weight = terms.sum(-1).mean(), None
        else:
            by_class = None if self.class_weights is None else self._weights(classes)
            factors = rows.weights(truth) * (1.0 if by_class is None else by_class)
            by_row = (rows.labels(truth) * factors).sum(-1)
            total = (terms * (by_row[:, None] if task.sigmoid else factors)).sum()
            loss, weight = self._weighted_mean(total, by_row, by_class, training)

        predicted = logits.argmax(-1)
        right = rows.labels(labels, lambda some: some == predicted)
        metrics: dict[str, Any] = {"accuracy": rows.mean(right)}
        if training:
            return loss, weight, metrics
        if classes > self.top_k:
            best = jax.lax.top_k(logits, self.top_k)[1]
            metrics[f"top_{self.top_k}_accuracy"] = rows.mean((best == labels[:, None]).any(-1))
        if classes <= MOST_DETAILED_CLASSES:
            confusion = (
                jnp.zeros((classes, classes)).at[labels, predicted].add(batch.get(LABELLED, 1))
            )
            metrics["confusion_matrix"] = Total(confusion)
            if task.class_weights is not None:
                log_shares = task.log_probabilities(logits)
            metrics["roc_auc"] = rows.collected(scores.roc_auc, log_shares, labels)
            metrics["pr_auc"] = rows.collected(scores.pr_auc, log_shares, labels)
        return loss, weight, metrics

    def _regress(
        self, task: Task, outputs: jax.Array, batch: Batch, rows: RowWeights, training: bool
    ) -> tuple[jax.Array, Any, dict[str, Any]]:
        if task.floor is not None and not training:
            lowest = (task.floor - task.center) / task.spread
            outputs = jnp.maximum(outputs.reshape(-1, *task.target_shape), lowest)
        if targets.REMAINDER in batch:  # float32 has enough digits for offsets from the centre
            target = rows.labels(batch["target"] - task.center + batch[targets.REMAINDER])
            predictions = outputs.reshape(target.shape) * task.spread
        else:
            target = rows.labels(batch["target"])
            predictions = outputs.reshape(target.shape) * task.spread + task.center
        errors = predictions - target
        pairs = tuple(x.reshape(len(x), -1) for x in (predictions, target))
        metrics = {
            "mae": rows.mean(abs(errors)),
            "rmse": Mean(errors**2, rows.weights(errors), math.sqrt),
            "r2": rows.collected(scores.r2, *pairs),
        }
        return *self._mean_of(jnp.square(errors / task.spread), rows, training), metrics

    def _label(
        self, task: Task, outputs: jax.Array, batch: Batch, rows: RowWeights, training: bool
    ) -> tuple[jax.Array, Any, dict[str, Any]]:
        """The target is 0 or 1 in `[batch, labels]`."""
        target = batch["target"].astype(jnp.float32)
        logits = outputs.reshape(target.shape).astype(jnp.promote_types(outputs.dtype, jnp.float32))
        truth, smoothing = rows.labels(target), self._smoothing(training)
        smooth = (1 - smoothing) * truth + smoothing / 2
        terms = optax.sigmoid_binary_cross_entropy(logits, smooth)
        metrics: dict[str, Any] = {
            "label_accuracy": rows.mean(jnp.where(logits >= 0, truth, 1 - truth))
        }
        if not training:
            for name, score in scores.LABEL_SCORES.items():
                metrics[name] = rows.collected(score, logits, logits >= 0, target > 0)
        return *self._mean_of(terms, rows, training), metrics

    def _mean_of(self, terms: jax.Array, rows: RowWeights, training: bool) -> tuple[jax.Array, Any]:
        """The loss and its `Aux.weight`, from a term for each target entry, `[batch, ...]`."""
        if rows.given is None:
            return terms.mean(), None
        if rows.by_entry:
            each = rows.weights(terms).reshape(len(terms), -1)
            total = (terms.reshape(each.shape) * each).mean(-1).sum()
            return self._weighted_mean(total, each.mean(-1), None, training)
        by_row = terms.reshape(len(terms), -1).mean(-1)
        weights = rows.weights(by_row)
        return self._weighted_mean((by_row * weights).sum(), weights, None, training)

    def run(self) -> tuple[Tree, Tree]:
        self.run_records[TASK] = self._checked_task().record()
        return self.fit()
