"""Checks of the models' fields and inputs, so that mistakes surface with their remedy.

A field is checked by its annotation: a `Literal` lists its choices, and `RULES` covers the rest.
A plain `int` is a count, and so must be at least 1.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import flax.linen as nn
import jax

CountOrZero = Annotated[int, "at least 0"]
Positive = Annotated[float, "above 0"]
NonNegative = Annotated[float, "at least 0"]
Share = Annotated[float, "at least 0 and below 1"]
SizesOrEmpty = Annotated[Sequence[int], "may be empty"]
Positions = Annotated[Sequence[int], "each at least 0"]


class Rule(NamedTuple):
    accepts: Callable[[Any], object]
    remedy: str
    # JSON cannot hold NumPy's numbers, and hands back lists, which would make a model unhashable.
    stored_as: Callable[[Any], object]


def _is_count(value: object, minimum: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _are_sizes(value: object, minimum: int = 1) -> bool:
    return isinstance(value, tuple | list) and all(_is_count(size, minimum) for size in value)


def _as_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, sizes))


RULES: dict[object, Rule] = {
    bool: Rule(lambda value: isinstance(value, bool), "True or False", bool),
    int: Rule(_is_count, "an integer of at least 1", int),
    CountOrZero: Rule(lambda value: _is_count(value, 0), "an integer of at least 0", int),
    float: Rule(_is_finite, "a finite number", float),
    Positive: Rule(lambda value: _is_finite(value) and value > 0, "a finite number above 0", float),
    NonNegative: Rule(
        lambda value: _is_finite(value) and value >= 0, "a finite number of at least 0", float
    ),
    Share: Rule(
        lambda value: _is_finite(value) and 0 <= value < 1,
        "the share of units to drop, at least 0 and below 1",
        float,
    ),
    Sequence[int]: Rule(
        lambda value: _are_sizes(value) and value,
        "a non-empty tuple of positive integers",
        _as_sizes,
    ),
    SizesOrEmpty: Rule(_are_sizes, "a tuple of positive integers", _as_sizes),
    Positions: Rule(lambda value: _are_sizes(value, 0), "a tuple of integers from 0", _as_sizes),
}


def require(model: nn.Module, condition: object, field: str, remedy: str) -> None:
    if not condition:
        value = getattr(model, field)
        raise ValueError(f"{type(model).__name__} got {field}={value!r}; use {remedy}.")


def check_field(model: nn.Module, field: str, kind: object) -> None:
    """Checks a field against the annotation `kind`, and stores it as a plain Python value."""
    value, choices = getattr(model, field), get_args(kind)
    if kind == int | None and value is not None:
        kind = int
    if get_origin(kind) is Literal:
        require(model, value in choices, field, f"one of {', '.join(map(repr, choices))}")
    elif rule := RULES.get(kind):
        require(model, rule.accepts(value), field, rule.remedy)
        object.__setattr__(model, field, rule.stored_as(value))


def check_fields(model: nn.Module, declared_by: type) -> None:
    """Checks the fields of the class `declared_by`, and none that a user's subclass adds."""
    for field, kind in declared_by.__annotations__.items():
        check_field(model, field, kind)


def check_heads(model: nn.Module) -> None:
    if model.width % model.heads:
        raise ValueError(
            f"{type(model).__name__} cannot split width={model.width} across heads={model.heads}; "
            f"use a multiple of heads, such as width={model.width + -model.width % model.heads}."
        )


def as_rows(model: nn.Module, x: jax.Array) -> jax.Array:
    """Flatten `[batch, ...]` to `[batch, features]`."""
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise ValueError(
            f"{type(model).__name__} expects [batch, features] but got shape {x.shape}; "
            "use x[None] for one example, or x[:, None] for one feature."
        )
    return jax.lax.collapse(x, 1)


def as_images(model: nn.Module, x: jax.Array) -> jax.Array:
    """Give `[batch, height, width]` a channel axis; pass `[batch, height, width, channels]`."""
    if x.ndim not in (3, 4) or 0 in x.shape[1:]:
        raise ValueError(
            f"{type(model).__name__} expects images, [batch, height, width, channels] or "
            f"[batch, height, width], but got shape {x.shape}; reshape the input to one of "
            "these, or use MLP for flat features."
        )
    channels_first = x.ndim == 4 and x.shape[1] in (1, 3) and min(x.shape[2:]) >= 8
    if channels_first and model.is_initializing():  # stored weights keep the layout that they had
        raise ValueError(
            f"{type(model).__name__} takes the channels last, but images of shape {x.shape[1:]} "
            "have them first, as in PyTorch; use np.moveaxis(images, 1, -1). If they really are "
            f"{x.shape[1]} high with {x.shape[3]} channels, use np.swapaxes(images, 1, 2)."
        )
    return x[..., None] if x.ndim == 3 else x
