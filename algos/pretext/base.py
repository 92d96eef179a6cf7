"""`PretextTrainingAlgo`, the class that self-supervised methods extend."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import numpy as np

from trainalgo.data import DataError
from trainalgo.data.loaders.whole import WholeBatches
from trainalgo.data.nesting import arrays_under, flat, nested

from ..base import TrainingAlgo
from ..encoders import EMBEDDING, PretextModel, as_linen, embedding_in, require_embedding
from ..engine.adapters.sequence_inputs import sequence_inputs
from ..engine.algorithm.settings import reject_keywords
from ..engine.errors import listed, require, warn
from ..engine.options import EarlyStopping, Rule, check_count
from ..engine.reporting.writers import takes_embeddings, takes_images, write_embedding, write_image
from ..engine.step.state import Context
from ..engine.step.trees import Batch, Tree
from ..engine.tracing.snapshots import Opaque
from ..runs.predictor import checked_inputs
from ..runs.run_info import PRETEXT, PretextRecord
from ..views.defaults import default_views, kind_of
from ..views.drawing import Views, are_views, draw
from ..views.pictures import picture_of
from . import collapse, neighbours, settings
from .corruption import Columns, real_features

PROJECTOR = "projector"
ROWS_PROJECTED, USUAL_CORRUPTION = 2000, 0.4
ONE_KIND_OF_VIEW = "corruption is the share of swapped cells, which views replace; set only one."


class _Unset(int):
    """Tells the default patience from the same number passed on purpose."""


_DEFAULT_PATIENCE = _Unset(32)


class _Labelled(Opaque):
    """Holds rows that are only scored. `Opaque` keeps them out of the run's state."""

    def __init__(self, rows: Mapping[str, Any] | None) -> None:
        self.rows = rows


def _best(field: str) -> Any:
    return property(
        lambda algo: algo.early_stopping_state.best(field),
        lambda algo, value: algo.early_stopping_state.keep(field, value),
        doc=f"The {field} of the best epoch so far; until then, the first.",
    )


class PretextTrainingAlgo(TrainingAlgo):
    """Self-supervised training. Write `_loss`, and `heads` if `model` is to be a bare encoder.

        class Denoising(PretextTrainingAlgo):
            corruption = 0.3

            def heads(self):
                return {"decoder": MLP(self.columns.features)}

            def _loss(self, params, state, batch, ctx):
                x = batch["features"]
                noisy, _ = self.columns.swap(ctx.rng("swap"), x, self.corruption)
                out, state = self.apply(params, state, ctx, noisy)
                return ((out["decoder"] - x) ** 2).mean(), Aux(state)

    `run` stops early on the validation loss, passes over epochs whose embeddings have collapsed,
    and returns the best weights. Without a validation split it returns the last.

    Args:
        *args, **kwargs: as for `TrainingAlgo`. A keyword may also name a class attribute of the
            subclass, such as `corruption` above.
        patience: epochs in a row without improvement after which training stops. None: never.
        column_widths: how many consecutive features make up each column that is corrupted as
            one. Default: a table's own columns; for arrays, one per feature.
        labelled: "features" and "target" of rows whose nearest neighbours are scored after each
            epoch. Default: the training rows, if they have a target. It affects no weights.
    """

    decay_scope: Rule = "*pretext*"
    is_pretext = True
    _input_names: tuple[str, ...] = ()

    def __init__(
        self,
        logdir: Any,
        dataset: Any,
        batch_size: int,
        model: Any,
        eval_model: Any = None,
        *args: Any,
        patience: int | None = _DEFAULT_PATIENCE,
        column_widths: Sequence[int] | None = None,
        labelled: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        check_count("patience", patience, least=0, optional=True)
        require(
            labelled is None
            or (isinstance(labelled, Mapping) and {*labelled} >= {"features", "target"}),
            "labelled must be a dict of 'features' and 'target'.",
        )
        self._labelled = _Labelled(labelled)
        self._take_settings(kwargs)
        self._patience = None if patience is None else int(patience)
        self._columns = None if column_widths is None else Columns(tuple(column_widths))
        self.dataset = dataset  # `heads` may need its shape
        try:
            data = self.as_dataset(required=False)
        except DataError:  # a loop by hand may cope with such data, and `fit` raises this again
            data = None
        if data is not None and set(arrays_under(data["train"], "features")) - {"features"}:
            raise DataError("Pretext training needs one array as 'features', not a dict of them.")
        if data is not None and "features" not in data["train"]:
            raise DataError("Pretext training needs 'features': pass Dataset(train=x).")
        if data is not None and isinstance(data["train"], WholeBatches):
            raise DataError("Pretext training compares rows of one shape; drop batched='whole'.")
        if data is not None:
            self._settle_views(model)
        asked = kwargs.get("early_stopping") is not None
        require(
            not asked or patience is _DEFAULT_PATIENCE,
            "Pass patience or early_stopping, not both: EarlyStopping has a patience of its own.",
        )
        if data is not None and "validation" in data:
            kwargs.setdefault("early_stopping", EarlyStopping(patience=self._patience))
        models = (self._with_heads(model), eval_model and self._with_heads(eval_model))
        super().__init__(logdir, dataset, batch_size, *models, *args, **kwargs)
        if not asked:
            self.early_stopping_state.mark_as_default()
        self.early_stopping_state.note_first_weights()
        if data is not None:
            self._record_inputs()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(vars(cls).get("patience"), int):
            raise TypeError(f"{cls.__name__}.patience would be ignored; pass patience= instead.")

    def _take_settings(self, keywords: dict[str, Any]) -> None:
        own = settings.declared(type(self), PretextTrainingAlgo)
        for name, default in own.items():
            if name in keywords:
                setattr(self, name, keywords.pop(name))
            else:
                settings.check(type(self), name, default, constructed=False)
        shared = inspect.signature(TrainingAlgo).parameters
        reject_keywords(type(self), {n: v for n, v in keywords.items() if n not in shared}, own)

    @property
    def _views(self) -> Views | None:
        return views if are_views(views := getattr(self, "views", None)) else None

    def _settle_views(self, model: Any) -> None:
        """Gives a method that takes views the default ones, unless the user set its corruption."""
        require(not (self._views and "corruption" in vars(self)), ONE_KIND_OF_VIEW)
        # A second owner is the instance, or a subclass that overrides its method's share.
        is_set = sum("corruption" in vars(owner) for owner in (self, *type(self).__mro__)) > 1
        if hasattr(self, "views") and self.views is None and not is_set:
            self.views: Any = self._default_views(model)

    def _default_views(self, model: Any) -> Views | None:
        return default_views(self.as_dataset(), model)

    if not TYPE_CHECKING:  # it would make assigning to any name valid to mypy

        def __setattr__(self, name, value):
            settings.check(type(self), name, value, constructed=self.is_constructed)
            if name == "corruption" and self.is_constructed and self._views:
                require(value == self.corruption, f"{ONE_KIND_OF_VIEW} Set views to None first.")
            if name in ("model", "eval_model") and value is not None:
                value = self._with_heads(value)
            super().__setattr__(name, value)
            if name in ("params", "state"):  # new first weights, as from a warm start
                self.early_stopping_state.note_first_weights()

    def heads(self) -> Mapping[str, nn.Module] | None:
        """Linen modules, by name, to put on the encoder.

        `apply` then returns a dict: "embedding", `[batch, width]`, and each head's output. A head
        called "projector" is watched for collapse too. None uses `model` as it is.
        """
        return None

    def _with_heads(self, model: Any) -> Any:
        heads = self.heads()
        if heads is None or isinstance(model, PretextModel):
            return model
        require(
            isinstance(heads, Mapping)
            and all(isinstance(head, nn.Module) for head in heads.values())
            and not {EMBEDDING, "encoder"} & heads.keys(),
            "heads() must return Linen modules by name, such as {'decoder': MLP(10)}, and none may "
            f"be called {EMBEDDING!r} or 'encoder'; got {heads!r:.80}.",
        )
        return PretextModel(as_linen(model), tuple(heads.items()))

    @property
    def columns(self) -> Columns:
        """The data's columns, with the corruptions `swap`, `hide` and `redraw`."""
        require(
            self._columns or self.as_dataset(required=False) is not None,
            "The data is no trainalgo.data.Dataset, so pass column_widths= to describe a row.",
        )
        return self._columns or Columns.of(self.as_dataset())

    def sequence_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `batch` that the encoder takes by name, such as `lengths`."""
        return sequence_inputs(self.model, batch)

    def real_features(self, batch: Mapping[str, Any]) -> Any:
        """Bool `[batch, features]`, false for what the encoder takes as padding; or None."""
        return real_features(batch["features"].shape, self.sequence_inputs(batch))

    def columns_of(self, batch: Mapping[str, Any]) -> Columns:
        """`columns`, whose corruptions neither touch nor copy the padding of `batch`."""
        real = self.real_features(batch)
        return self.columns if real is None else replace(self.columns, real=real)

    def draw_views(self, batch: Batch, ctx: Context, count: int = 2) -> list[Batch]:
        """Independent views of `batch`: by `views`, or without any by swapping cells."""
        return [self.draw_view(batch, ctx.rng(f"view_{index}"), index) for index in range(count)]

    def draw_view(self, batch: Batch, key: jax.Array, index: int = 0) -> Batch:
        """One view. `index` picks it from a list of `views`."""
        if views := self._views:
            return draw(views, key, batch, index)
        return {**batch, "features": self._corrupted(key, batch)}

    def _corrupted(self, key: jax.Array, batch: Batch) -> jax.Array:
        share = getattr(self, "corruption", USUAL_CORRUPTION)
        return self.columns_of(batch).swap(key, batch["features"], share)[0]

    def apply(
        self, params: Tree, state: Tree, ctx: Context, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tree]:
        """As for `TrainingAlgo`, but the data's `sequence_inputs` must be passed on."""
        missing = [name for name in self._input_names if name not in kwargs]
        require(
            not missing or len(args) != 1 or kwargs.get("method", "__call__") != "__call__",
            f"The data has {listed(missing)}, which the encoder takes, but this call has none. "
            "Add **self.sequence_inputs(batch) to it, or pass None for each that is not wanted.",
        )
        return super().apply(params, state, ctx, *args, **kwargs)

    def _record_inputs(self) -> None:
        shape = self.as_dataset()["train"]["features"].shape[1:]
        require(
            self.columns.features == np.prod(shape),
            f"The columns' widths add up to {self.columns.features}, but a row has the shape "
            f"{shape}. Correct column_widths.",
        )
        self._input_names = tuple(self.sequence_inputs(self.as_dataset()["train"]))
        self.run_records[PRETEXT] = self._pretext_record()._asdict()

    def _pretext_record(self) -> PretextRecord:
        data, has_heads = self.as_dataset(), isinstance(self.model, PretextModel)
        shape = data["train"]["features"].shape[1:]
        return PretextRecord(shape, has_heads, self._input_names, data.feature_names)

    def run(self) -> tuple[Tree, Tree]:
        require(
            min(self.batch_size, len(self.as_dataset().split("train").sample["features"])) > 1,
            "Pretext training compares and swaps rows, so it needs a batch_size of 2 or more, and "
            "as many rows.",
        )
        self._record_inputs()
        result = self.fit()
        if self.collapsed:
            warn(
                "The weights that are returned have collapsed: they give all rows nearly the same "
                "embedding. Lower the learning rate, or use an encoder with batch norm."
            )
        monitored = self._monitored_rows()
        labels = monitored["target"] if monitored.get("target", np.zeros(())).ndim == 1 else None
        self.project(monitored, labels)
        return result

    def _show_views(self) -> None:
        views, data = self._views, self.as_dataset()
        kind = kind_of(data, self.model)
        if views and kind != "table" and self.is_logging and takes_images(self.writer):
            picture = picture_of(views, data.split("train").sample, kind == "images")
            write_image(self.writer, "views", picture, self.step)

    def _neighbour_metrics(self) -> dict[str, float]:
        data = self.as_dataset()
        labelled = self._labelled.rows or data.split("train").sample
        rows, target = neighbours.scored_rows(labelled, bool(data.classes))
        embedding = embedding_in(self._output(labelled, rows)) if len(rows) > 1 else None
        return {} if embedding is None else neighbours.score(embedding, target)

    def _monitored_rows(self) -> Mapping[str, np.ndarray]:
        data = self.as_dataset()
        return data.split("validation" if "validation" in data else "train").sample

    def _output(self, inputs: Mapping[str, np.ndarray], rows: Any = slice(None)) -> Any:
        batch = nested({name: array[rows] for name, array in flat(inputs).items()})
        args = self.model_inputs(batch)
        return self.infer(*args, **self.sequence_inputs(batch) if len(args) == 1 else {})

    def _collapse_metrics(self) -> dict[str, float]:
        monitored = self._monitored_rows()
        rows = _spaced(len(monitored["features"]), collapse.ROWS_MEASURED)
        features, output = monitored["features"][rows], self._output(monitored, rows)
        if (embedding := embedding_in(output)) is None:
            return {}
        outputs = {"embedding": embedding}
        projection = output.get(PROJECTOR) if isinstance(output, Mapping) else None
        if projection is not None:  # a head with several outputs gives its projection first
            outputs["projection"] = projection[0] if isinstance(projection, tuple) else projection
        return collapse.measure(features, outputs)

    def epoch_metrics(self) -> dict[str, float]:
        measured, history = self._collapse_metrics(), self.history_rows
        # The last row of `history` is this epoch's, and only a new collapse is worth a warning.
        is_new = len(history) == 1 or (history and not history[-2].get("embedding/collapsed"))
        if measured.get("embedding/collapsed") and is_new:
            figures = ", ".join(f"{k} {v:.3g}" for k, v in measured.items() if "collapsed" not in k)
            kept = " Such an epoch is never kept as the best." if self.early_stopping else ""
            warn(f"The embeddings have collapsed at epoch {self.epoch} ({figures}).{kept}")
        if len(history) == 1:
            self._show_views()
        return measured | self._neighbour_metrics()

    def can_be_best(self, row: Mapping[str, Any]) -> bool:
        return not row.get("embedding/collapsed")

    @property
    def collapsed(self) -> bool:
        """Whether the current weights give nearly the same embedding for every row."""
        return bool(self._collapse_metrics().get("embedding/collapsed"))

    def embed(self, features: Any) -> np.ndarray:
        """The encoder's output `[rows, width]`, for whatever `predict` would take."""
        inputs = checked_inputs(features, self._pretext_record(), self.as_dataset().preprocessing)
        return require_embedding(self._output(inputs))

    def project(self, features: Any, labels: Any = None, tag: str = "embedding") -> None:
        """Sends the embeddings of up to 2,000 of the rows to TensorBoard's projector.

        `labels`, `[rows]`, colour the points; class numbers are shown by their names.
        """
        writer = self.controls().destination
        if not (self.is_logging and takes_embeddings(writer)):
            return
        inputs = features if isinstance(features, Mapping) else {"features": features}
        rows = _spaced(len(inputs["features"]), ROWS_PROJECTED)
        embedding = embedding_in(self._output(inputs, rows))
        if labels is not None:
            labels, classes = np.asarray(labels)[rows], self.as_dataset().classes
            names = np.array(classes)[labels] if classes and labels.dtype.kind in "iu" else labels
            labels = [" ".join(str(name).split()) or "?" for name in names]  # no line breaks
        if embedding is not None:
            write_embedding(writer, tag, embedding, labels, self.step)

    # The engine's early stopping, as attributes that a loop by hand can read and assign too.

    early_stop_params = _best("params")
    early_stop_state = _best("state")

    @property
    def patience(self) -> int | None:
        """Epochs in a row without improvement after which training stops. None: never."""
        return self.early_stopping.patience if self.early_stopping else self._patience

    @patience.setter
    def patience(self, patience: int | None) -> None:
        check_count("patience", patience, least=0, optional=True)
        self._patience = patience
        if self.early_stopping:
            self.early_stopping = replace(self.early_stopping, patience=patience)

    @property
    def patience_counter(self) -> int:
        """Epochs since the best one."""
        return self.early_stopping_state.counters.waited

    @patience_counter.setter
    def patience_counter(self, waited: int) -> None:
        check_count("patience_counter", waited, least=0)
        self.early_stopping_state.counters.waited = waited

    @property
    def best_early_stop_loss(self) -> float:
        """The watched metric at the best epoch; infinite until there is one."""
        best = self.early_stopping_state.counters.best
        return math.inf if best is None else best

    @best_early_stop_loss.setter
    def best_early_stop_loss(self, loss: Any) -> None:
        require(loss is not None, "best_early_stop_loss must be a number; math.inf resets it.")
        self.early_stopping_state.counters.best = float(loss) if math.isfinite(loss) else None


def _spaced(rows: int, most: int) -> np.ndarray:
    """Evenly spaced row numbers, since a file may be sorted."""
    return np.linspace(0, rows - 1, min(rows, most)).round().astype(int)
