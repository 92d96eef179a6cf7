"""The kind of data that an encoder is given, and the views that suit it."""

import inspect
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from trainalgo import models
from trainalgo.data import Dataset, SequencePreprocessing

from ..engine.adapters.sequence_inputs import unwrapped
from .images import ImageViews
from .series import SeriesViews

Kind = Literal["table", "images", "series"]
SMALLEST_IMAGE = 12  # a crop of a smaller one loses what it shows
ROWS_INSPECTED = 64
# Digits, scans and X-rays have a left and a right, and fill their frame.
GREY_VIEWS = ImageViews(crop=0.5, rotation=15, flip=False, jitter=0.6, grey=0, blur=0)


def kind_of(dataset: Dataset, model: Any = None) -> Kind:
    """What the rows are to `model`, or to the default encoder. An MLP makes a table of anything."""
    x, encoder, fitted = dataset["train"]["features"], unwrapped(model), dataset.preprocessing
    if isinstance(fitted, SequencePreprocessing) and fitted.kind not in ("series", "audio"):
        return "table"
    is_measured = x.ndim in (3, 4) and (x.dtype == np.uint8 or x.dtype.kind not in "biu")
    if not is_measured or isinstance(encoder, models.MLP | models.ResidualMLP):
        return "table"
    if x.ndim == 3 and x.dtype != np.uint8 and not _takes_images(encoder):
        is_square = x.shape[1] == x.shape[2] >= SMALLEST_IMAGE
        if fitted or "lengths" in dataset["train"] or _takes_lengths(encoder) or not is_square:
            return "series"
    return "images" if model is not None or min(x.shape[1:3]) >= SMALLEST_IMAGE else "table"


def _takes_images(encoder: Any) -> bool:
    return isinstance(encoder, models.CNN | models.ResNet | models.ViT)


def _takes_lengths(encoder: Any) -> bool:
    return callable(encoder) and "lengths" in inspect.signature(encoder.__call__).parameters


def default_views(dataset: Dataset, model: Any = None) -> ImageViews | SeriesViews | None:
    """The views for this data and encoder; None for a table, whose cells are swapped instead."""
    kind = kind_of(dataset, model)
    if kind != "images":
        return SeriesViews() if kind == "series" else None
    sample = dataset.split("train").sample["features"]
    some = np.asarray(sample[:: max(len(sample) // ROWS_INSPECTED, 1)])
    is_colour = some.shape[3:] == (3,) and np.ptp(some, axis=3).any()
    views = ImageViews() if is_colour else GREY_VIEWS
    if some.dtype != np.uint8 and (some.min() < 0 or some.max() > 1):  # standardised, so no colours
        return replace(views, jitter=0, grey=0)
    return views
