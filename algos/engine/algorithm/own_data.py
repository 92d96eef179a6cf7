"""The `Dataset` that the engine reads. `algo.dataset` stays the object that the user gave."""

import functools
from typing import Any

from trainalgo.data import Dataset
from trainalgo.data.as_dataset import as_dataset

from ..errors import ConfigError
from ..tracing.snapshots import Opaque

NO_DATA = Dataset.empty()


class _Converted(Opaque):
    """Opaque, or a loader's changing insides would retrace the step. A loop by hand needs none."""

    def __init__(self, given: Any, pretext: bool) -> None:
        self.given, self._pretext = given, pretext

    @functools.cached_property
    def dataset(self) -> Dataset | None:
        return as_dataset(self.given, self._pretext)


def take_dataset(algo: Any, given: Any) -> None:
    held = vars(algo).get("_converted")
    if not isinstance(given, Dataset) and (held is None or held.given is not given):
        vars(algo)["_converted"] = _Converted(given, getattr(algo, "is_pretext", False))
    vars(algo)["dataset"] = given


def data_or_none(algo: Any) -> Dataset | None:
    return algo.dataset if isinstance(vars(algo)["dataset"], Dataset) else algo._converted.dataset


def data_if_read(algo: Any) -> Dataset | None:
    """For a look that must not start a loader."""
    given = vars(algo)["dataset"]
    return given if isinstance(given, Dataset) else vars(algo._converted).get("dataset")


def data_of(algo: Any) -> Dataset:
    # `algo.dataset` is read last: a trace that read a loader would be redone whenever it changed.
    if (dataset := data_or_none(algo)) is not None:
        return dataset
    if algo.dataset is None:
        return NO_DATA
    raise ConfigError(
        f"dataset is a {type(algo.dataset).__name__}, and the engine needs a "
        "trainalgo.data.Dataset, such as Dataset(train=(x, y)) or Dataset.from_arrays(x, y), "
        "a loader, a dict of splits, or an object with get_train_ds or get_pretext_ds."
    )
