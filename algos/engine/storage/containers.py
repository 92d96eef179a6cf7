"""The lists, tuples and records around a tree's arrays, as plain values that name no code."""

import functools
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

import jax

from ..step.trees import Tree, path_parts

Outline = dict[str, Any]


def _children(node: Tree) -> list[tuple[Any, Tree]]:
    return jax.tree.leaves_with_path(node, lambda child: child is not node)


def needs_outline(tree: Tree) -> bool:
    """Whether paths alone would lose a container. Flax's boxes are read back as dicts."""
    if type(tree) is dict:
        return any(type(key) is not str or needs_outline(part) for key, part in tree.items())
    return not (jax.tree_util.all_leaves([tree]) or type(tree).__module__.startswith("flax."))


def outline(tree: Tree) -> Outline:
    if tree is None or jax.tree_util.all_leaves([tree]):
        return {"kind": "none" if tree is None else "leaf"}
    children = _children(tree)
    parts = [outline(child) for _, child in children]
    if type(tree) in (list, tuple):
        return {"kind": type(tree).__name__, "parts": parts}
    keys = [getattr(path[0], "key", None) for path, _ in children]
    names = [path_parts(path)[0] for path, _ in children]
    if all(isinstance(path[0], jax.tree_util.GetAttrKey) for path, _ in children) and children:
        return {"kind": "record", "parts": parts, "keys": names}
    keys = [key if type(key) is int else str(name) for key, name in zip(keys, names, strict=True)]
    return {"kind": "dict", "parts": parts, "keys": keys}


def rebuilt(shape: Outline, leaves: Iterator[Any]) -> Tree:
    """The tree that `shape` outlines. Any record becomes a named tuple with its fields."""
    parts = [rebuilt(part, leaves) for part in shape.get("parts", ())]
    match shape["kind"]:
        case "leaf":
            return next(leaves)
        case "list":
            return parts
        case "tuple":
            return tuple(parts)
        case "dict":
            return dict(zip(shape["keys"], parts, strict=True))
        case "record":
            return _record_class(tuple(shape["keys"]))(*parts)
    return None


@functools.cache
def _record_class(names: tuple[str, ...]) -> Any:
    """One class for each set of fields, or two loaded trees would differ in structure."""
    return namedtuple("Record", names, rename=True)
