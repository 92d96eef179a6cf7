"""Between an Equinox module with its `State`, and the engine's nested dicts.

Floating-point arrays are the parameters. Other arrays are the collection "buffers", and what each
`StateIndex` refers to is in "batch_stats". All lie under the paths of the module's own fields.
"""

import re
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from ..errors import ConfigError, require
from ..step.trees import Tree, path_parts
from .layers import STATISTICS

Path = tuple[str, ...]
BUFFERS = "buffers"
NORM_CLASS = re.compile(r"Norm(alization|alisation)?(\d[dD])?$")
MOMENTS = ("mean", "var")
# Stands for the starting value that `make_with_state` takes out of each `StateIndex`.
_TAKEN_OUT = type(eqx.nn.delete_init_state(eqx.nn.StateIndex(0)).init)


def _is_module(node: Any) -> bool:
    return isinstance(node, eqx.Module)


def _children(module: Any) -> list[tuple[Path, Any]]:
    """The modules and leaves in `module`'s fields, also those inside lists and dicts."""
    found = jax.tree.leaves_with_path(module, lambda node: node is not module and _is_module(node))
    return [(tuple(path_parts(path)), node) for path, node in found]


def modules(module: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """`module` and each module within it."""
    yield path, module
    for within, child in _children(module):
        if _is_module(child) and not isinstance(child, eqx.nn.StateIndex):
            yield from modules(child, (*path, *within))


def indices(module: Any) -> Iterator[tuple[Path, Any, Path, Any]]:
    """For each `StateIndex`: its layer's path, the layer, its path in the layer, and itself."""
    for path, layer in modules(module):
        for within, child in _children(layer):
            if isinstance(child, eqx.nn.StateIndex):
                yield path, layer, within, child


def _usual_name(layer: Any, name: str) -> str:
    """Flax's name for a gain or a bias, by which weight decay knows to leave it alone."""
    usual = name
    if name in ("weight", "g") and any(NORM_CLASS.search(k.__name__) for k in type(layer).__mro__):
        usual = "scale"
    elif name.startswith("bias_"):
        usual = f"{name.removeprefix('bias_')}_bias"
    return name if hasattr(layer, usual) else usual


def _array_paths(module: Any) -> dict[Path, Path]:
    """From the path of each array in the module to its collection and its path there."""
    found = {}
    for path, layer in modules(module):
        for within, leaf in _children(layer):
            if eqx.is_array(leaf):
                kind = "params" if eqx.is_inexact_array(leaf) else BUFFERS
                found[*path, *within] = (kind, *path, _usual_name(layer, within[0]), *within[1:])
    return found


def arrays_of(module: Any) -> Tree:
    """The collections "params" and "buffers", if the module has any."""
    paths = _array_paths(module)
    leaves = {tuple(path_parts(path)): leaf for path, leaf in jax.tree.leaves_with_path(module)}
    return unflatten_dict({there: leaves[here] for here, there in paths.items()})


def with_arrays(module: Any, collections: Tree) -> Any:
    """A copy of `module`, all of whose layers are new objects, with the arrays in `collections`."""
    paths, values = _array_paths(module), flatten_dict(collections)

    def value(path: Any, leaf: Any) -> Any:
        if (there := paths.get(tuple(path_parts(path)))) is None:
            return leaf
        require(
            there in values or there[0] == BUFFERS,
            f"params has no {'/'.join(there[1:])}, so it is not of this {type(module).__name__}.",
        )
        return values.get(there, leaf)

    return jax.tree.map_with_path(value, module)


def _is_moments(layer: Any, within: Path) -> bool:
    return isinstance(layer, eqx.nn.BatchNorm) and within[0].endswith("state_index")


def first_values(module: Any, state: Any) -> dict[Path, Any]:
    """By each `StateIndex`'s path, its value in `state`, or else any that it holds itself."""
    found = {}
    for path, _, within, index in indices(module):
        if state is not None:
            try:
                found[*path, *within] = state.get(index)
            except KeyError:
                raise ConfigError(
                    f"The State has nothing for {'/'.join((*path, *within))}. Pass the one that "
                    "eqx.nn.make_with_state returned together with this module."
                ) from None
        elif not isinstance(index.init, _TAKEN_OUT):
            found[*path, *within] = index.init
    return found


def statistics_of(module: Any, values: dict[Path, Any]) -> Tree:
    """The collection "batch_stats" for `values`, a result of `first_values`; empty without any."""
    flat = {}
    for path, layer, within, _ in indices(module):
        for inner, leaf in jax.tree.leaves_with_path(values.get((*path, *within))):
            name = (*within, *path_parts(inner))
            if _is_moments(layer, within):
                name = (MOMENTS[int(name[-1])],)
            flat[STATISTICS, *path, *name] = leaf
    return unflatten_dict(flat)


def _as_tuples(tree: Tree) -> Tree:
    if not isinstance(tree, dict):
        return tree
    places = [str(place) for place in range(len(tree))]
    if tree.keys() == set(places):
        return tuple(_as_tuples(tree[place]) for place in places)
    return {name: _as_tuples(part) for name, part in tree.items()}


def _at(tree: Tree, path: Any) -> Tree:
    for part in path:
        tree = tree[part]
    return tree


def state_for(module: Any, collections: Tree, like: dict[Path, Any]) -> Any:
    """The `eqx.nn.State` of `module`, from `collections`. None if it has no stateful layer.

    A value gets the containers of its entry in `like`; without one, tuples and dicts.
    """
    filled = []
    for path, layer, within, index in indices(module):
        try:
            held = _at(collections[STATISTICS], path)
            if _is_moments(layer, within):
                value = tuple(held[name] for name in MOMENTS)
            elif (first := like.get((*path, *within))) is None:
                value = _as_tuples(_at(held, within))
            else:
                own = _at(held, within)
                value = jax.tree.map_with_path(lambda p, _, t=own: _at(t, path_parts(p)), first)  # type: ignore[misc]
        except KeyError:
            value = None
        require(
            value is not None,
            f"{'/'.join((*path, *within))} of this {type(module).__name__} has no state. Pass both "
            "results of eqx.nn.make_with_state, as model=(module, state).",
        )
        filled.append(eqx.tree_at(lambda i: i.init, index, value))
    return eqx.nn.State(filled) if filled else None


def tied(module: Any) -> dict[str, str]:
    """For each array that an `eqx.nn.Shared` fills in, the path of the one that it copies."""
    found, paths = {}, _array_paths(module)
    for path, layer in modules(module):
        if isinstance(layer, eqx.nn.Shared):
            held, whole = (
                {(*path, "pytree", *path_parts(p)): x for p, x in jax.tree.leaves_with_path(tree)}
                for tree in (layer.pytree, layer())
            )
            sources = {id(leaf): paths[at] for at, leaf in held.items() if at in paths}
            for at, leaf in whole.items():
                if at not in paths and id(leaf) in sources:
                    found["/".join(at)] = "/".join(sources[id(leaf)][1:])
    return found
