"""The one place where the engine touches a model: initialise it, and apply it."""

import abc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import ConfigError, require
from ..step.state import Context, Rngs, lasting
from ..step.trees import Tree, thaw
from ..tracing.snapshots import Opaque
from .layers import MODE_FLAGS
from .precision import in_precision

Inputs = Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]


def with_mode(
    function: Callable[..., Any], training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """`kwargs` and whichever mode flag the bound method `function` takes and was not given."""
    open_names = list(inspect.signature(function).parameters)[len(args) :]
    flags = {name: on == training for name, on in MODE_FLAGS.items() if name in open_names}
    return flags | kwargs


class Adapter(Opaque, abc.ABC):
    """A model and its evaluation twin, seen as functions of plain nested dicts."""

    def __init__(self, model: Any, eval_model: Any) -> None:
        self.model, self.eval_model = model, eval_model
        self._outputs: list[Any] | None = None

    def _compared(self) -> dict[str, Any]:
        return {"model": self.model, "eval_model": self.eval_model}

    @contextmanager
    def spying(self, outputs: list[Any]) -> Iterator[None]:
        """Within the block, what each call of the model returns is also appended to `outputs`."""
        self._outputs = outputs
        try:
            yield
        finally:
            self._outputs = None

    def plain(self, params: Tree) -> Tree:
        """Parameters as the user gave them, as nested dicts."""
        return thaw(params)

    def own_weights(self) -> tuple[Tree, Tree] | None:
        """The `(params, state)` that the module itself holds, if it does."""
        return None

    def aliases(self) -> dict[str, str]:
        """For tied parameters: from each further path to the one that is used."""
        return {}

    def recipe(self) -> dict[str, Any] | None:
        """The class and fields that make the evaluation model again, if they are plain values."""
        return None

    @abc.abstractmethod
    def init(self, rngs: Rngs, inputs: Inputs, place: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
        """Fresh `(params, state)`. `place` says where the parameters are to be made."""

    @abc.abstractmethod
    def bind(self, params: Tree, state: Tree) -> Any:
        """A module that holds these weights and can be called."""

    @abc.abstractmethod
    def _call(
        self, params: Tree, state: Tree, ctx: Context, args: Any, kwargs: Any, method: Any
    ) -> tuple[Any, Tree]: ...

    def apply(
        self,
        params: Tree,
        state: Tree,
        ctx: Context,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        precision: str = "float32",
    ) -> tuple[Any, Tree]:
        """The model's output and its new collections."""
        require(
            isinstance(ctx, Context),
            f"apply takes (params, state, ctx, *inputs), but its third argument is a "
            f"{type(ctx).__name__}. Pass the ctx given to _loss, or self.context() in a hand loop.",
        )
        kwargs, ctx = dict(kwargs), ctx._next_call()
        method = kwargs.pop("method", "__call__")
        params, state = thaw(params), lasting(thaw(state or {}))

        def call(params: Tree, args: Any, kwargs: Any) -> tuple[Any, Tree]:
            return self._call(params, state, ctx, args, kwargs, method)

        result = in_precision(precision, call, params, args, kwargs)
        if self._outputs is not None:
            self._outputs.append(result)
        return result


class NoModel(Adapter):
    """For a loss that is a plain function of the parameters."""

    def init(self, rngs: Rngs, inputs: Inputs, place: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
        return {}, {}

    def bind(self, params: Tree, state: Tree) -> Any:
        raise ConfigError("There is no model: pass a Flax module as `model`.")

    def _call(
        self, params: Tree, state: Tree, ctx: Context, args: Any, kwargs: Any, method: Any
    ) -> tuple[Any, Tree]:
        return self.bind(params, state)
