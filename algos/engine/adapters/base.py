"""The one place where the engine touches a model: initialise it, and apply it."""

import abc
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import flax.linen as nn
from flax.core import DenyList
from flax.errors import ModifyScopeVariableError

from ..errors import ConfigError, require
from ..step.state import Context, Rngs
from ..step.trees import Tree, thaw
from ..tracing.sharing import active_pool, shared_jit
from ..tracing.snapshots import Opaque
from . import convolutions
from .layers import MODE_FLAGS
from .precision import in_precision

LOSSES, REPORTED = "losses", "reported"
Inputs = Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]


def lasting(state: Tree) -> Tree:
    """The collections that carry over to the next step."""
    passing = ("intermediates", LOSSES, REPORTED)
    return {name: value for name, value in state.items() if name not in passing}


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


def _recipe(model: Any) -> dict[str, Any]:
    """One level of it. A field whose metadata says `"recipe": False` is only for training."""
    if not isinstance(model, nn.Module):
        raise TypeError
    fields = {
        name: getattr(model, name)
        for name, field in model.__dataclass_fields__.items()
        if name not in ("parent", "name") and field.metadata.get("recipe", True)
    }
    kind = type(model)
    return {"package": kind.__module__.partition(".")[0], "class": kind.__name__, "fields": fields}


def in_mode(model: nn.Module, training: bool) -> dict[str, bool]:
    """The fields to change in a model that takes its mode as a field."""
    fields = model.__dataclass_fields__.keys() & MODE_FLAGS.keys()
    return {n: MODE_FLAGS[n] == training for n in fields if isinstance(getattr(model, n), bool)}


class LinenAdapter(Adapter):
    def __init__(self, model: nn.Module, eval_model: nn.Module | None) -> None:
        super().__init__(model, eval_model)
        self._trained, self._evaluated = model, eval_model or model
        if eval_model is None:
            modes: Any = (in_mode(model, training) for training in (True, False))
            self._trained, self._evaluated = (model.clone(**mode) for mode in modes)

    def init(self, rngs: Rngs, inputs: Inputs, place: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
        args, named = inputs()
        mode = with_mode(self._trained.__call__, True, args, {})

        def init(rngs: Rngs, args: Any, named: Any) -> tuple[Tree, Tree]:
            variables = thaw(self._trained.init(rngs, *args, **named, **mode))
            return place(variables.pop("params", {})), lasting(variables)

        return shared_jit(init, active_pool())(rngs, args, named)

    def recipe(self) -> dict[str, Any] | None:
        try:
            return json.loads(json.dumps(self._evaluated, default=_recipe))
        except TypeError:
            return None

    def bind(self, params: Tree, state: Tree) -> nn.Module:
        return self._evaluated.bind({"params": params, **state})

    def _call(
        self, params: Tree, state: Tree, ctx: Context, args: Any, kwargs: Any, method: Any
    ) -> tuple[Any, Tree]:
        model = self._trained if ctx.training else self._evaluated
        bound = getattr(model, method if isinstance(method, str) else method.__name__, None)
        if bound is not None:
            kwargs = with_mode(bound, ctx.training, args, kwargs)

        variables, rngs = {"params": params, **state}, ctx._streams() | kwargs.pop("rngs", {})

        def call(mutable: Any) -> tuple[Any, Tree]:
            out, changed = model.apply(
                variables, *args, rngs=rngs, mutable=mutable, method=method, **kwargs
            )
            return out, state | thaw(changed)

        if not ctx.training:
            # Some models tell their mode from what is mutable; others always write.
            try:
                return call([LOSSES, REPORTED])
            except ModifyScopeVariableError:
                pass
        with nn.intercept_methods(convolutions.intercept) if ctx.training else nullcontext():
            return call(DenyList(["params", "intermediates"]))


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


def adapt(model: Any, eval_model: Any = None) -> Adapter:
    if model is None:
        return NoModel(None, None)
    if isinstance(model, nn.Module) and isinstance(eval_model, nn.Module | None):
        return LinenAdapter(model, eval_model)
    # NNX takes a while to import, and Linen users need not wait for it.
    from .nnx import NNXAdapter, nnx

    require(
        isinstance(model, nnx.Module) and isinstance(eval_model, nnx.Module | None),
        "model and eval_model must be instances of Flax modules, both Linen or both NNX, such as "
        f"MLP(hidden=(64,), outputs=10); got {model!r:.80} and {eval_model!r:.80}.",
    )
    return NNXAdapter(model, eval_model)
