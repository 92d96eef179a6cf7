"""A pretext method as a scikit-learn transformer."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import validate_data

from trainalgo.data import Dataset
from trainalgo.models import MLP

from ..encoders import Pretrained
from ..engine.errors import require
from ..engine.tracing.sharing import lasting_compilation
from ..pretext import DEFAULT_METHODS
from ..pretext.defaults import settings_for
from ..pretext.registry import find_methods
from .base import FLOATS, NetworkEstimator, widths

DEFAULT_STEPS, EVAL_BATCH_SIZE = 2000, 1024


@dataclass(repr=False, eq=False)
class PretextTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """A scikit-learn transformer that pre-trains an encoder without labels, and embeds rows.

    Args:
        algo: a method's name, such as "vime", or a subclass of `PretextTrainingAlgo`.
        hidden: the widths of the default encoder, an MLP with batch norm. The last is the number
            of columns that come out.
        encoder: a Flax module, Linen or NNX, from `[batch, features]` to `[batch, width]`, in
            place of that MLP.
        epochs: passes over the rows.
        steps: overrides `epochs`. With neither, 2,000.
        batch_size: rows per update.
        learning_rate: the peak of a cosine schedule. Default: 0.005.
        weight_decay: default: 0.1.
        validation_share: the rows held out to stop early and choose the best epoch. Default: 0.1,
            or none of fewer than 200.
        standardize: scale each feature to zero mean and unit variance first.
        options: further keywords of the method, such as `{"corruption": 0.3}`.
        random_state: a seed, a NumPy `RandomState`, or None for another result at each fit.

    Attributes:
        history_: a DataFrame with a row per epoch.
        model_: the encoder, as a Linen module. It takes `(X - mean_) / scale_`.
        params_: its parameters, as NumPy arrays.
        state_: its other collections.
    """

    algo: Any = DEFAULT_METHODS["table"]
    _: KW_ONLY
    hidden: Sequence[int] = (256, 256)
    encoder: Any = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 128
    learning_rate: Any = None
    weight_decay: float | None = None
    validation_share: float | None = None
    standardize: bool = True
    options: Mapping[str, Any] | None = None
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains from new weights on numbers `X` `[rows, features]`. `y` is ignored."""
        given = {"eval_batch_size": EVAL_BATCH_SIZE} | self._start_fit("hidden")
        method, *others = find_methods(self.algo).values()
        require(not others, "algo names one method. To compare several, search over it.")
        x = self._fit_scale(validate_data(self, X, dtype=FLOATS, ensure_min_samples=2))
        share = self._validation_share(len(x))
        data = Dataset.from_arrays(x, validation_share=share, seed=given["seed"])
        if self.epochs is None:
            given.setdefault("steps", DEFAULT_STEPS)
        if callable(self.learning_rate):
            given.setdefault("schedule", None)
        encoder = self.encoder
        encoder = MLP(None, widths(self.hidden), norm="batch") if encoder is None else encoder
        with lasting_compilation():
            algo = method(
                None, data, model=encoder, **settings_for(method, [method], given, data, encoder)
            )
            self._keep(*Pretrained.within(algo.model, *algo.run()), algo.history)
        self._n_features_out = self._in_blocks(x[:1]).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The encoder's output `[rows, width]`."""
        return self._outputs(X)
