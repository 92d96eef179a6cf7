"""The entries of a batch that describe its sequences, for the models that take them by name."""

import inspect
from collections.abc import Mapping
from typing import Any

NAMES = ("lengths", "timesteps", "padding_mask", "segments")


class Wrapper:
    """A module around an encoder, to which it passes on the entries in `NAMES`."""

    def wrapped(self) -> Any:
        raise NotImplementedError


def unwrapped(model: Any) -> Any:
    """The encoder inside any number of `Wrapper`s; any other model as it is."""
    if type(model) is tuple and model:  # an Equinox module with its State
        return model[0]
    return unwrapped(model.wrapped()) if isinstance(model, Wrapper) else model


def sequence_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `batch` among `NAMES` that `model` has an argument for."""
    model = unwrapped(model)
    taken = inspect.signature(model.__call__).parameters if callable(model) else ()
    return {name: batch[name] for name in NAMES if name in batch and name in taken}
