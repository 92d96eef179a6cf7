"""Checking and encoding the rows that a trained model is applied to."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainalgo.data import DataError, Dataset
from trainalgo.data.frame_columns import in_order
from trainalgo.data.loaders.batches import comes_from
from trainalgo.data.loaders.streams import StreamedColumn, StreamSplit
from trainalgo.data.preprocessing import Preprocessing

from ..engine.adapters.sequence_inputs import unwrapped
from ..engine.errors import require

LABELS = ("target", "sample_weight")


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
        preprocessing or not (is_loader or isinstance(given, StreamSplit | StreamedColumn)),
        "Predictions take arrays, not a loader or a streamed split. Pass one batch at a time.",
    )
    if preprocessing is not None and preprocessing.accepts(given):
        given = preprocessing.to_batch(given)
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
    """Raises for token ids outside the model's vocabulary, which would embed as NaN or zeros."""
    vocabulary = getattr(unwrapped(model), "vocabulary", None)
    if isinstance(vocabulary, int) and features.dtype.kind in "iu":
        low, high = features.min(), features.max()
        if low < 0 or high >= vocabulary:
            raise DataError(
                f"The {where} hold token ids from {low} to {high}, but the model's vocabulary is "
                f"{vocabulary}. Number the tokens and the padding from 0, or raise vocabulary."
            )
