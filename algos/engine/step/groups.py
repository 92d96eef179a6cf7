"""Which `Group` a parameter belongs to, and which collections its group freezes."""

from ..options import Group
from .masks import mask_by_path, matches
from .trees import Tree, named_leaves

DEFAULT_GROUP = "default"


def group_name(group: Group) -> str:
    if group.name or isinstance(group.match, str):
        return group.name or str(group.match)
    return "+".join(group.match) if isinstance(group.match, tuple) else group.match.__name__


def group_of(groups: tuple[Group, ...], path: str) -> Group | None:
    return next((group for group in groups if matches(group.match, path)), None)


def frozen_state(groups: tuple[Group, ...], params: Tree, state: Tree) -> Tree:
    """True for the leaves of the collections that belong to frozen layers."""

    def is_frozen(path: str) -> bool:
        return getattr(group_of(groups, path), "frozen", False)

    layers: dict[str, bool] = {}
    for path in named_leaves(params):
        layer = path.rpartition("/")[0]
        layers[layer] = layers.get(layer, True) and is_frozen(path)
    return mask_by_path(
        state, lambda p: is_frozen("/".join(p[1:])) or layers.get("/".join(p[1:-1]), False)
    )
