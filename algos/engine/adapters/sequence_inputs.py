"""The entries of a batch that describe its sequences, for the models that take them by name."""

import inspect
from collections.abc import Mapping
from typing import Any

NAMES = ("lengths", "timesteps", "padding_mask", "segments")


def unwrapped(model: Any) -> Any:
    """The encoder inside whatever puts heads on it, and passes these entries on to it."""
    return unwrapped(model._wrapped()) if hasattr(type(model), "_wrapped") else model


def sequence_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `model` has an argument for."""
    model = unwrapped(model)
    taken = inspect.signature(model.__call__).parameters if callable(model) else ()
    return {name: batch[name] for name in NAMES if name in batch and name in taken}
