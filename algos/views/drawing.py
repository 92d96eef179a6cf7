"""Calling a view, whoever wrote it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ..engine.adapters.sequence_inputs import NAMES
from ..engine.errors import require
from ..engine.options import check_amount
from ..engine.step.trees import Batch

View = Callable[[jax.Array, Batch], Any]
Views = View | Sequence[View]
"""One view, or several that are used in turn."""


def check_share(name: str, value: Any) -> None:
    check_amount(name, value)
    require(value <= 1, f"{name} must be between 0 and 1; got {value!r}.")


def in_turn(views: Any) -> tuple[View, ...]:
    return tuple(views) if isinstance(views, list | tuple) else (views,)


def are_views(value: Any) -> bool:
    return bool(in_turn(value)) and all(map(callable, in_turn(value)))


def check_views(name: str, views: Any) -> None:
    require(
        views is None or are_views(views),
        f"{name} must be a function (key, batch), such as ImageViews(), or a list of them; got "
        f"{views!r:.80}.",
    )
    for view in in_turn(views):
        require(not isinstance(view, type), f"{name} got a class; call it, as in ImageViews().")


def draw(views: Views, key: jax.Array, batch: Batch, index: int = 0) -> Batch:
    """`batch` with the entries that its view number `index` replaces."""
    view = in_turn(views)[index % len(in_turn(views))]
    found = view(key, dict(batch))
    changed = {**batch, **(found if isinstance(found, Mapping) else {"features": found})}
    rows = {len(leaf) for leaf in jax.tree.leaves(batch["features"])}
    require(
        found is not None
        and {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(changed["features"])} == {(*rows,)},
        "A view must return the batch, or its features, with as many rows as it was given.",
    )
    return changed


@dataclass(frozen=True)
class HalfOfRows:
    """Views of a batch's first half, beside the other rows as they are.

    Views that are strong enough to pre-train on look unlike the rows that a model is tested on.
    """

    views: Views

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        half, features = len(batch["features"]) // 2, batch["features"]
        if not half:
            return batch
        viewed = draw(self.views, key, {name: rows[:half] for name, rows in batch.items()})
        if viewed["features"].shape[1:] != features.shape[1:]:
            return batch  # views of another size cannot share a batch with whole rows
        whole = {"lengths": jnp.full(len(features), features.shape[1])} | dict(batch)
        names = [
            name for name in viewed if name in whole and name in ("features", "target", *NAMES)
        ]
        return {name: jnp.concatenate([viewed[name], whole[name][half:]]) for name in names}
