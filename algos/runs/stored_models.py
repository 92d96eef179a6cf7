"""Making a saved run's model again, from the recipe in its checkpoint or from the user's module."""

from typing import Any

import flax.linen as nn

from ..encoders import EncoderWithHead, PretextModel, TokenModel, as_linen
from .run_info import RunInfo

WRAPPERS = {kind.__name__: kind for kind in (PretextModel, TokenModel, EncoderWithHead)}


def _built_in_model(recipe: dict[str, Any] | None) -> nn.Module | None:
    """None unless the recipe, and every recipe among its fields, names a class of trainalgo's."""
    from trainalgo import models

    kinds: dict[str, Any] = {name: getattr(models, name) for name in models.__all__} | WRAPPERS
    if not recipe or recipe["package"] != "trainalgo" or recipe["class"] not in kinds:
        return None
    given = {n: tuple(v) if isinstance(v, list) else v for n, v in recipe["fields"].items()}
    for name, value in given.items():
        if isinstance(value, dict) and value.keys() == recipe.keys():
            if (inner := _built_in_model(value)) is None:
                return None
            given[name] = inner
    return kinds[recipe["class"]](**given)


def _wrapped_as_trained(model: Any, info: RunInfo) -> Any:
    """The user's encoder inside the wrapper that fine-tuning or a pretext method had given it."""
    if isinstance(model, PretextModel | EncoderWithHead):
        return model
    if info.head:
        return EncoderWithHead(as_linen(model), *info.head)
    return PretextModel(as_linen(model)) if info.pretext and info.pretext.has_heads else model


def stored_model(described: dict[str, Any], given: Any, info: RunInfo) -> tuple[Any, int | None]:
    """The model as it was trained, and the revision of the built-in models within it.

    `described` is the checkpoint's description, and `given` the model passed to `load_run`.
    """
    from trainalgo.models.revisions import FIRST, at_revision, default_revision

    revision = described.get("revision", FIRST)
    if given is None:
        with default_revision(FIRST):  # the recipes of later releases state their revision
            return _built_in_model(described["model"]), revision
    return _wrapped_as_trained(at_revision(given, revision) if revision else given, info), revision
