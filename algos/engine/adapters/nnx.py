"""Flax NNX modules behind the same interface as Linen ones."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from ..step.state import Context, Rngs, fold_name, lasting
from ..step.trees import Tree, is_key
from .base import Adapter, Inputs, with_mode
from .convolutions import convolve
from .layers import intercept_nnx, is_intercepting


def _variables(module: nnx.Module) -> list[tuple[tuple[str, ...], nnx.Variable]]:
    """The module's own variable objects, each once, with list indices as strings."""
    return [
        (tuple(map(str, path)), node)
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable)
    ]


def _collection(variable: nnx.Variable) -> str:
    if isinstance(variable, nnx.Param):
        return "params"
    return nnx.variable_name_from_type(type(variable), allow_register=True)


def _collections(module: nnx.Module) -> dict[str, Tree]:
    flat = {
        (_collection(variable), *path): variable.get_value()
        for path, variable in _variables(module)
        if not isinstance(variable, nnx.RngState | nnx.Intermediate)
    }
    return unflatten_dict(flat)


class NNXAdapter(Adapter):
    """Works on copies: the user's module never changes."""

    def __init__(self, model: nnx.Module, eval_model: nnx.Module | None) -> None:
        super().__init__(model, eval_model)
        self._parts = {
            True: nnx.split(nnx.clone(model)),
            False: nnx.split(nnx.clone(model if eval_model is None else eval_model)),
        }

    def _module(self, training: bool, params: Tree, state: Tree) -> Any:
        module = nnx.merge(*self._parts[training], copy=True)
        # Flax's own layers go by other attributes, which these two methods know.
        switch = module.train if training else module.eval
        switch(training=training, is_training=training)
        values = {
            (name, *path): value
            for name, tree in {"params": params, **state}.items()
            for path, value in flatten_dict(tree).items()
        }
        for path, variable in _variables(module):
            if (key := (_collection(variable), *path)) in values:
                variable.set_value(values[key])
        return module

    def init(self, rngs: Rngs, inputs: Inputs, place: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
        return self.own_weights()

    def own_weights(self) -> tuple[Tree, Tree]:
        collections = _collections(self._module(True, {}, {}))
        return collections.pop("params", {}), lasting(collections)

    def plain(self, params: Tree) -> Tree:
        if not isinstance(params, nnx.State):
            return super().plain(params)
        flat = flatten_dict(nnx.to_pure_dict(params))
        return unflatten_dict({tuple(map(str, path)): value for path, value in flat.items()})

    def aliases(self) -> dict[str, str]:
        module = self._module(True, {}, {})
        used = {id(variable): "/".join(path) for path, variable in _variables(module)}
        found = {
            "/".join(map(str, (*path, name))): used[id(value)]
            for path, node in nnx.iter_graph(module)
            if isinstance(node, nnx.Module)
            for name, value in vars(node).items()
            if isinstance(value, nnx.Param)
        }
        return {alias: path for alias, path in found.items() if alias != path}

    def bind(self, params: Tree, state: Tree) -> nnx.Module:
        return self._module(False, params, state)

    def _call(
        self, params: Tree, state: Tree, ctx: Context, args: Any, kwargs: Any, method: Any
    ) -> tuple[Any, Tree]:
        module = self._module(ctx.training, params, state)
        _reseed(module, ctx)
        if any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(params)):
            for _, node in nnx.iter_graph(module):
                # Its float32 statistics would promote all that follows back to float32.
                if isinstance(node, nnx.BatchNorm) and node.dtype is None:
                    node.dtype = jnp.bfloat16
        for _, node in nnx.iter_graph(module) if ctx.training else ():
            if type(node) is nnx.Conv and node.conv_general_dilated is jax.lax.conv_general_dilated:
                node.conv_general_dilated = convolve
        for path, node in list(nnx.iter_graph(module)) if is_intercepting() else ():
            if isinstance(node, nnx.Module) and callable(node):
                intercept_nnx(node, tuple(map(str, path)))
        bound = getattr(module, method) if isinstance(method, str) else method.__get__(module)
        kwargs = with_mode(bound, ctx.training, args, kwargs)
        if "rngs" in list(inspect.signature(bound).parameters)[len(args) :]:
            streams = {name: _typed(key) for name, key in ctx._streams().items()}
            kwargs.setdefault("rngs", nnx.Rngs(_typed(ctx.rng("default")), **streams))
        out = bound(*args, **kwargs)
        collections = _collections(module)
        collections.pop("params", None)
        return out, collections


def _typed(key: jax.Array) -> jax.Array:
    return key if is_key(key) else jax.random.wrap_key_data(key)


def _reseed(module: nnx.Module, ctx: Context) -> None:
    """Draws the module's streams from the step, so that they need no place in a checkpoint."""
    for path, variable in _variables(module):
        if isinstance(variable, nnx.RngCount):
            variable.set_value(jnp.zeros_like(variable.get_value()))
        elif isinstance(variable, nnx.RngKey):
            stream = "dropout" if variable.tag == "default" else variable.tag
            key = _typed(fold_name(ctx.rng(stream), "/".join(path)))
            shape = variable.get_value().shape
            variable.set_value(jax.random.split(key, shape) if shape else key)
