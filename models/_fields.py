"""Checks of the models' fields and inputs, so that mistakes surface with their remedy."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real

import flax.linen as nn
import jax

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "silu": nn.silu,
    "elu": nn.elu,
    "leaky_relu": nn.leaky_relu,
    "tanh": nn.tanh,
}


def _is_count(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def bad_field(model: nn.Module, field: str, remedy: str) -> ValueError:
    value = getattr(model, field)
    return ValueError(f"{type(model).__name__} got {field}={value!r}; use {remedy}.")


def check_counts(model: nn.Module, *fields: str, minimum: int = 1) -> None:
    """Require integer fields, and store NumPy integers as plain ones, which JSON can hold."""
    for field in fields:
        value = getattr(model, field)
        if not _is_count(value, minimum):
            raise bad_field(model, field, f"an integer of at least {minimum}")
        object.__setattr__(model, field, int(value))


def check_sizes(model: nn.Module, field: str, *, allow_empty: bool = False) -> None:
    """Require a sequence of positive integers, and store it as a tuple.

    JSON hands back lists, which would make the model unhashable and unequal to the saved one.
    """
    sizes = getattr(model, field)
    if not (
        isinstance(sizes, tuple | list)
        and (sizes or allow_empty)
        and all(_is_count(size, 1) for size in sizes)
    ):
        kind = "a tuple" if allow_empty else "a non-empty tuple"
        raise bad_field(model, field, f"{kind} of positive integers")
    object.__setattr__(model, field, tuple(int(size) for size in sizes))


def check_choice(model: nn.Module, field: str, choices: Collection[object]) -> None:
    if getattr(model, field) not in list(choices):
        raise bad_field(model, field, f"one of {', '.join(map(repr, choices))}")


def check_optional_counts(model: nn.Module, *fields: str) -> None:
    check_counts(model, *(field for field in fields if getattr(model, field) is not None))


def check_flags(model: nn.Module, *fields: str) -> None:
    for field in fields:
        if not isinstance(getattr(model, field), bool):
            raise bad_field(model, field, "True or False")


def check_numbers(
    model: nn.Module, *fields: str, least: float = -math.inf, positive: bool = False
) -> None:
    for field in fields:
        value = getattr(model, field)
        finite = isinstance(value, Real) and math.isfinite(value)
        if not (finite and value >= least and (value > 0 or not positive)):
            bound = " above 0" if positive else f" of at least {least:g}" * (least > -math.inf)
            raise bad_field(model, field, f"a finite number{bound}")
        object.__setattr__(model, field, float(value))


def check_dropout(model: nn.Module, field: str = "dropout") -> None:
    rate = getattr(model, field)
    if not (isinstance(rate, Real) and 0 <= float(rate) < 1):
        raise bad_field(model, field, "the share of units to drop, at least 0 and below 1")
    object.__setattr__(model, field, float(rate))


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
