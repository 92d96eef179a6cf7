"""Small operations on parameter trees."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict, unfreeze

from ..errors import ConfigError, listed, require

Tree = Any
Batch = dict[str, Any]
SMALL_LEAF = 1 << 14


def path_parts(path: tuple[Any, ...]) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def path_name(path: tuple[Any, ...]) -> str:
    return "/".join(path_parts(path))


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Leaves by path, such as "encoder/Dense_0/kernel", in flattening order."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def thaw(tree: Tree) -> Tree:
    """Plain dicts in place of FrozenDicts, which JAX counts as a different structure."""
    if isinstance(tree, FrozenDict):
        return unfreeze(tree)
    if type(tree) is dict:
        return {key: thaw(v) if isinstance(v, Mapping) else v for key, v in tree.items()}
    return tree


def new_containers(tree: Tree) -> Tree:
    """The same leaves in new dicts, since the user may assign into those that they are handed."""
    return jax.tree.map(lambda leaf: leaf, tree)


def keep(tree: Tree, mask: Tree) -> Tree:
    """`tree` with None wherever the boolean tree `mask` is false."""
    return jax.tree.map(lambda chosen, leaf: leaf if chosen else None, mask, tree)


def fill(base: Tree, part: Tree) -> Tree:
    """`base` with the leaves that `part`, a result of `keep`, holds."""
    return jax.tree.map(lambda old, new: old if new is None else new, base, part)


def choose(condition: Any, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), new, old)


def global_norm(tree: Tree) -> jax.Array:
    """The float32 L2 norm over all leaves, real or complex."""
    parts = [
        part.astype(jnp.float32).ravel()
        for leaf in jax.tree.leaves(tree)
        for part in ((leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,))
    ]
    # Each sum is a few kernels to compile and launch, which costs more than copying a small leaf.
    if small := [part for part in parts if part.size < SMALL_LEAF]:
        parts = [jnp.concatenate(small), *(part for part in parts if part.size >= SMALL_LEAF)]
    return jnp.sqrt(sum((jnp.square(part).sum() for part in parts), start=jnp.float32(0)))


def count_parameters(tree: Tree) -> int:
    """The number of real values; a complex one counts twice."""
    return sum(x.size * (2 if jnp.iscomplexobj(x) else 1) for x in jax.tree.leaves(tree))


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def detached(value: Any) -> Any:
    """A PyTorch tensor in a form that NumPy can read. Any other value as it is."""
    return value.detach().cpu() if hasattr(value, "detach") else value


def to_host(leaf: Any) -> np.ndarray:
    """An array's values. If it is divided among hosts, all of them must call this together."""
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def as_arrays(tree: Tree) -> Tree:
    """Device arrays with fixed types, so that a step's outputs match its inputs."""

    def convert(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and not getattr(leaf, "weak_type", False):
            return leaf
        return jax.device_put(np.array(leaf))

    return jax.tree.map(convert, tree)


def shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    return {name: jnp.shape(leaf) for name, leaf in named_leaves(tree).items()}


def same_structure(a: Tree, b: Tree) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def same_leaves(a: Tree, b: Tree) -> bool:
    """Whether the trees hold the very same objects."""
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


def with_leaves(like: Tree, leaves: list[Any]) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def row_count(batch: Batch) -> int:
    """The rows of the batch's own arrays, rather than of a nested batch. 1 if it has none."""
    own = [a for a in batch.values() if hasattr(a, "shape")] if isinstance(batch, dict) else []
    sized = (leaf for leaf in (*own, *jax.tree.leaves(batch)) if getattr(leaf, "shape", ()))
    return next((leaf.shape[0] for leaf in sized), 1)


@jax.jit
def copy_tree(tree: Tree) -> Tree:
    return jax.tree.map(jnp.copy, tree)


def l2_normalize(x: jax.Array, axis: int = -1, epsilon: float = 1e-12) -> jax.Array:
    """`x / max(norm(x), epsilon)` along `axis`, with a finite gradient at zero."""
    x = jnp.asarray(x)
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))  # float16 cannot hold epsilon
    squares = (wide * jnp.conj(wide)).real.sum(axis, keepdims=True)
    large = squares > epsilon**2
    # The inner where keeps the square root's infinite slope at zero out of the gradient.
    norm = jnp.where(large, jnp.sqrt(jnp.where(large, squares, 1.0)), epsilon)
    return (wide / norm).astype(jnp.result_type(x, 1.0))


def conform(name: str, new: Tree, old: Tree, fix: str) -> Tree:
    """`new` in the types of `old`. A compiled step cannot change the structure of its state."""
    before, after = shapes(old), shapes(new)
    if before != after or not same_structure(new, old):
        changed = sorted(set(before.items()) ^ set(after.items()))
        where = listed(f"{path} {shape}" for path, shape in changed) or "its containers"
        raise ConfigError(f"{name} changed its structure or shapes in: {where}. {fix}")
    return jax.tree.map(
        lambda a, b: a if a is b or not hasattr(b, "astype") else _as_type(a, b.dtype), new, old
    )


def _as_type(value: Any, dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return value
    require(
        jnp.issubdtype(dtype, jnp.inexact)
        or not jnp.issubdtype(jnp.result_type(value), jnp.inexact),
        f"A piece of state starts as {dtype} and is updated with fractions, which would be cut "
        "off. Start it as a float: 0.0, not 0.",
    )
    return jnp.asarray(value, dtype)
