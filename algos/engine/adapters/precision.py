"""Computing in bfloat16, without rounding the inputs that its 8 significant bits would confuse.

Of 1,000 time steps, bfloat16 tells about half apart. So only the bulk of a model's inputs, such as
the images, is cast down. The others stay float32 up to the first layer, whose output is cast.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxprs_in_params

from ..step.trees import Tree
from .layers import Layer, intercepting

# Release 0.1 cast every input down, and its stored runs compute as they did.
ROUNDED_INPUTS = "bfloat16 with rounded inputs"
MOST_COORDINATES = 3
PRODUCTS = ("dot_general", "conv_general_dilated")
# Primitives whose result depends on the last digits of a large argument.
MAGNIFYING = ("sin", "cos", "tan", "rem", "floor", "ceil", "round")
CAST_LAYERS = (
    *("Dense", "DenseGeneral", "Linear", "LinearGeneral", "Einsum", "Conv", "ConvTranspose"),
    *("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"),
)


def cast(tree: Tree, source: Any, target: Any) -> Tree:
    return jax.tree.map(
        lambda leaf: leaf.astype(target) if getattr(leaf, "dtype", None) == source else leaf, tree
    )


def _is_float32(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) == jnp.float32


def _magnifies(jaxpr: Any, raw: list[bool]) -> bool:
    """Whether the last digits of the arguments flagged in `raw` matter before any weights apply."""
    reached = {variable for variable, is_raw in zip(jaxpr.invars, raw, strict=True) if is_raw}
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        given = [isinstance(v, Var) and v in reached for v in equation.invars]
        if not any(given) or name in PRODUCTS:
            continue
        to_index = jnp.issubdtype(equation.params.get("new_dtype", float), jnp.integer)
        if name in MAGNIFYING or to_index or (name == "sub" and all(given)):
            return True
        inner = [j for j in jaxprs_in_params(equation.params) if len(j.invars) == len(given)]
        if any(_magnifies(body, given) for body in inner):
            return True
        reached.update(equation.outvars)
    return False


def _is_bulk(array: Any, call: Callable[[Any], Any]) -> bool:
    """Whether `array` is to be rounded. Times and coordinates are not: they have few values to a
    row or step, or `call` magnifies their last digits."""
    if not _is_float32(array):
        return False
    if array.ndim < 2 or (array.ndim < 4 and array.shape[-1] <= MOST_COORDINATES):
        return False
    with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # a model being debugged
        return not _magnifies(jax.make_jaxpr(lambda x: (call(x), None)[1])(array).jaxpr, [True])
    return True


def _cast_output(layer: Layer, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    kind, output = type(layer.module), call(*args, **kwargs)
    is_stock = any(k.__module__[:5] == "flax." and k.__name__ in CAST_LAYERS for k in kind.__mro__)
    if is_stock and layer.module.dtype is None:
        return cast(output, jnp.float32, jnp.bfloat16)
    return output


def stored_precision(description: Mapping[str, Any]) -> str:
    """A checkpoint's precision. Release 0.1's checkpoints are those with no model revision."""
    is_old = description["precision"] == "bfloat16" and "revision" not in description
    return ROUNDED_INPUTS if is_old else description["precision"]


def in_precision(
    precision: str, call: Callable[[Tree, Any, Any], Any], params: Tree, args: Any, kwargs: Any
) -> Any:
    """`call(params, args, kwargs)`, with float32 for any bfloat16 in its result."""
    if precision == "float32":
        return call(params, args, kwargs)
    if precision == ROUNDED_INPUTS:
        args, kwargs = cast((args, kwargs), jnp.float32, jnp.bfloat16)
    params = cast(params, jnp.float32, jnp.bfloat16)
    leaves, structure = jax.tree.flatten((args, kwargs))
    largest = max(range(len(leaves)), key=lambda i: getattr(leaves[i], "size", 0), default=None)

    def call_with(array: Any) -> Any:
        given = [array if i == largest else leaf for i, leaf in enumerate(leaves)]
        return call(params, *jax.tree.unflatten(structure, given))

    if largest is not None and _is_bulk(leaves[largest], call_with):
        leaves[largest] = leaves[largest].astype(jnp.bfloat16)
    with intercepting(_cast_output if any(map(_is_float32, leaves)) else None):
        return cast(call(params, *jax.tree.unflatten(structure, leaves)), jnp.bfloat16, jnp.float32)
