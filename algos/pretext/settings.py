"""A method's settings: class attributes that its constructor takes as keywords."""

import functools
import inspect
import numbers
from typing import Annotated, Any, get_origin

from ..engine.errors import require
from ..engine.options import check_amount, check_count
from ..views.drawing import Views, check_share, check_views

FIXED = "fixed"
Share = Annotated[float, check_share]
ViewSetting = Annotated[Views | None, check_views]
Amount = Annotated[float, check_amount]
Positive = Annotated[float, functools.partial(check_amount, positive=True)]
Size = Annotated[int, check_count, FIXED]
"""A count that shapes the parameters or the state, and so cannot change after construction."""


def declared(kind: type, base: type) -> dict[str, Any]:
    """The plain values that `kind` and its parents add to `base`, by name."""
    values: dict[str, Any] = {}
    for parent in reversed(kind.__mro__):
        values |= vars(parent)
    return {
        name: value
        for name, value in values.items()
        if not name.startswith("_")
        and not hasattr(base, name)
        and (name == "views" or isinstance(value, bool | int | float | str | tuple | None))
    }


def _marks(kind: type, name: str) -> tuple[Any, ...]:
    """The checks and flags in the `Annotated` type of the setting `name`."""
    for parent in kind.__mro__:
        if get_origin(hint := inspect.get_annotations(parent).get(name)) is Annotated:
            return hint.__metadata__  # type: ignore[union-attr]
    return ()


def check(kind: type, name: str, value: Any, constructed: bool) -> None:
    """Raises unless `value` suits the default and the annotation of the setting `name`."""
    marks, default = _marks(kind, name), getattr(kind, name, None)
    if isinstance(default, bool) and not constructed:
        require(isinstance(value, bool), f"{name} must be True or False; got {value!r}.")
    elif isinstance(default, numbers.Real) and (marks or not constructed):
        is_number = isinstance(value, numbers.Real) or hasattr(value, "dtype")
        require(is_number, f"{name} must be a number, such as {default}; got {value!r}.")
    for rule in filter(callable, marks):
        rule(name, value)
    require(
        not (constructed and FIXED in marks),
        f"{name} cannot change once the model is built. Pass {name}= to the constructor.",
    )
