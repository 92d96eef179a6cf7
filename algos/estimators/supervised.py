"""What the classifier and the regressor share: the recipe of `train-supervised` behind `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from trainalgo.data import DataError, Dataset, ReadOptions
from trainalgo.data.labels import strata_of
from trainalgo.data.lazy_rows import select
from trainalgo.data.splitting import split_by_rank, split_rows

from ..encoders import EncoderWithHead, as_linen
from ..engine.errors import require
from ..engine.options import check_choice, python_number
from ..engine.step.optimizers import is_opaque
from ..engine.tracing.sharing import lasting_compilation
from ..recipes import supervised as recipe
from ..recipes.labelled import output_width, supervised_training
from ..recipes.shared import Settings, schedule_for
from ..runs.run_info import TASK
from ..supervised import SupervisedTraining
from ..tasks.folds import GroupsAndTimes
from ..tasks.targets import SAMPLE_WEIGHT, check_sample_weights
from . import tables
from .base import FLOATS, NetworkEstimator, widths


def checked_weights(sample_weight: Any, y: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64)
    check_consistent_length(y, weights)
    check_sample_weights("train", weights)
    return weights.ravel()


def _group_numbers(groups: Any) -> np.ndarray:
    """`[rows]`. A row with no group is one by itself."""
    numbers = pd.factorize(column_or_1d(np.asarray(groups, object)))[0]
    if not numbers.any():
        raise DataError("groups has one value, so no group can be held out. Leave it out.")
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)


def _varying_column(target: np.ndarray) -> np.ndarray:
    """`[rows]`: the first of the targets `[rows, ...]` that is not constant."""
    columns = target.reshape(len(target), -1)
    if not (varies := np.ptp(columns, axis=0) > 0).any():
        rows = "1 sample" if len(target) == 1 else "one class or value in all rows that have weight"
        raise DataError(f"y has {rows}, so there is nothing to learn.")
    return columns[:, varies.argmax()]


def _with_validation(data: Dataset, share: float, seed: int) -> Dataset:
    """`data` with a `share` of its rows held out, by time or by group if it has those."""
    if not share:
        return data
    train, ties = data["train"], GroupsAndTimes.of(data, ["train"])
    if ties.times is None:
        strata = strata_of(train["target"], sure=bool(data.classes) and train["target"].ndim == 1)
        drawn = split_rows(
            data.rows("train"),
            validation=share,
            test=0,
            seed=seed,
            strata=strata,
            copies=ties.groups,
        )
    else:
        drawn = split_by_rank(ties.times, validation=share, test=0)
        drawn["validation"] = ties.apart_from(drawn["train"], drawn["validation"])
    return data.with_splits(
        {
            n: {k: select(a, rows) for k, a in train.items()}
            for n, rows in drawn.items()
            if len(rows)
        }
    )


def _with_own_rate(given: Settings) -> Settings:
    """`given`, such that the recipe adds no schedule or decay to an Optax object that has them."""
    if callable(given.get("learning_rate")):
        return {"schedule": None} | given
    optimizer = given.get("optimizer")
    if is_opaque(optimizer) and given.keys().isdisjoint(
        ("learning_rate", "weight_decay", "schedule")
    ):
        return given | {"optimizer": lambda _: optimizer, "weight_decay": 0.0, "schedule": None}
    return given


@dataclass(repr=False, eq=False)
class SupervisedEstimator(NetworkEstimator):
    """The parameters are described in `NeuralClassifier`. None means the recipe's default."""

    hidden: Sequence[int] | None = None
    _: KW_ONLY
    model: recipe.ModelName | None = None
    model_args: Mapping[str, Any] | None = None
    dropout: float | None = None
    encoder: Any = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: Any = None
    weight_decay: float | None = None
    validation_share: float | None = None
    standardize: bool | None = None
    read_options: ReadOptions | None = None
    options: Mapping[str, Any] | None = None
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.string = inputs.categorical = self._reads_tables()
        return tags

    def _reads_tables(self) -> bool:
        """An encoder is built for the columns of `X`, so it cannot take their encodings."""
        return self.standardize is None and self.encoder is None

    def _start(self) -> Settings:
        """Forgets an earlier fit, checks the parameters, and returns the recipe's keywords."""
        given = self._start_fit("hidden", "dropout", "model", "model_args")
        is_single = self.encoder is not None or self.validation_share is not None
        model = ("mlp" if is_single else "ensemble") if self.model is None else self.model
        check_choice("model", model, recipe.ModelName)
        require(
            model != "ensemble" or self.validation_share is None,
            "An ensemble validates on its folds, so validation_share would have no effect. Leave "
            "it out, or pass model='mlp'.",
        )
        require(
            self._reads_tables() or self.read_options is None,
            "With encoder or standardize, X is taken as numbers, so read_options would have no "
            "effect. Leave it out.",
        )
        fields = {} if self.model_args is None else self.model_args
        require(
            isinstance(fields, Mapping),
            f"model_args must be a dict of the model's fields; got {fields!r:.80}.",
        )
        own = {n: getattr(self, n) for n in ("hidden", "dropout") if getattr(self, n) is not None}
        for name in own:
            require(name not in fields, f"{name} is in model_args too; give it once.")
        fields = {name: widths(value) for name, value in {**fields, **own}.items()}
        return _with_own_rate(given) | {"model": python_number(model), "model_args": fields}

    def _checked_y(self, y: Any) -> np.ndarray:
        """`[rows]` or `[rows, targets]`, of the type that `y` has."""
        if isinstance(y, pd.Series | pd.DataFrame):
            if (gaps := np.argwhere(y.isna().to_numpy())).size:
                raise DataError(f"y contains NaN in row {gaps[0, 0]}. Drop the rows that lack it.")
            y = y.to_numpy()  # scikit-learn would turn nullable integers and booleans into floats
        return validate_data(self, y=y.toarray() if sparse.issparse(y) else y, multi_output=True)

    def _dataset(
        self, X: Any, target: np.ndarray, weights: np.ndarray | None, groups: Any, classes: Any
    ) -> Dataset:
        """Fits the encoding of `X`, and puts each row that has some weight into `train`."""
        options, is_table = tables.checked_options(self.read_options), self._reads_tables()
        x: Any  # a DataFrame or an array
        x = tables.as_frame(self, X, True) if is_table else validate_data(self, X, dtype=FLOATS)
        groups = None if groups is None else _group_numbers(groups)
        check_consistent_length(x, target, groups)
        if weights is not None:
            kept = weights > 0
            x, target, weights = x[kept], target[kept], weights[kept]
            groups = None if groups is None else groups[kept]
        train = {"target": target} | ({} if weights is None else {SAMPLE_WEIGHT: weights})
        column = _varying_column(target)
        self.preprocessing_: Any = None
        self.notes_: list[str] = []
        if not is_table:
            data = Dataset({"features": self._fit_scale(x, weights)} | train, classes=classes)
            if groups is not None:  # the reader joins the groups that share a copy
                frame = pd.DataFrame(x).add_prefix("x")
                options = tables.keeping_numbers(frame, options)
                data.holdout = tables.read_table(frame, column, groups, options).holdout
            return data
        if not hasattr(self, "feature_names_in_"):
            options = tables.keeping_numbers(x, options)
        data = tables.read_table(x, column, groups, options)
        self.preprocessing_, self.notes_ = data.preprocessing, data.notes
        tables.warn_of_unused(self.preprocessing_, options)
        splits = {"train": data["train"] | train}
        return data.with_splits(splits, classes=classes, holdout=data.holdout)

    def _algo(self, data: Dataset, given: Settings) -> SupervisedTraining:
        settings = recipe.supervised_settings(data, **given)
        warmup = recipe.short_warmup(data, settings)
        settings["schedule"] = schedule_for(settings, warmup)
        if self.encoder is None:
            return recipe.supervised_recipe(None, data, **settings)
        del settings["model"], settings["model_args"]
        model = EncoderWithHead(as_linen(self.encoder), output_width(data, settings))
        return supervised_training(None, data, model, warm_start=None, **settings)

    def _train(self, data: Dataset, given: Settings) -> None:
        if given["model"] != "ensemble":
            data = _with_validation(data, self._validation_share(data.rows("train")), given["seed"])
        with lasting_compilation():
            algo = self._algo(data, given)
            params, state = algo.run()
        self._task = dict(algo.run_records[TASK])
        self._keep(algo.model, params, state, algo.history)

    def _outputs(self, X: Any, method: str = "__call__") -> np.ndarray:
        check_is_fitted(self)
        if self.preprocessing_ is None:
            return super()._outputs(X, method)
        options, frame = tables.checked_options(self.read_options), tables.as_frame(self, X, False)
        features = tables.encode(self.preprocessing_, frame, options)
        return self._in_blocks(features, method).astype(np.float64)
